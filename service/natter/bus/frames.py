"""A publish as the bytes that go to the server, checked so that no subject or header can pass for a command."""

import re
from collections.abc import Mapping

from natter.agent.errors import NotSent, PayloadTooLarge

Headers = Mapping[str, str]

_ENDS_A_SUBJECT = re.compile(r"[ \t\r\n]")
_HEADER_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")


def frame(subject: str, data: bytes, reply: str, headers: Headers | None, max_payload: int) -> bytes:
    """Raises `NotSent` for what the server would drop the connection over. Headers count toward `max_payload`."""
    if not subject or _ENDS_A_SUBJECT.search(subject + reply):
        raise NotSent(f"a subject is empty or holds white space: {subject!r}, {reply!r}")
    try:
        if headers:
            block = _header_block(headers)
            size = len(block) + len(data)
            head = f"HPUB {subject} {reply} {len(block)} {size}\r\n".encode() + block
        else:
            size = len(data)
            head = f"PUB {subject} {reply} {size}\r\n".encode()
    except UnicodeEncodeError:
        raise NotSent("a subject or a header is not valid Unicode") from None
    if size > max_payload:
        raise PayloadTooLarge(f"a message of {size} bytes is over the NATS limit of {max_payload}")
    return b"".join((head, data, b"\r\n"))


def _header_block(headers: Headers) -> bytes:
    block = "NATS/1.0\r\n"
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise NotSent(f"{name!r} cannot be the name of a header")
        one_line = value.strip().replace("\r", " ").replace("\n", " ")
        block += f"{name}: {one_line}\r\n"
    return f"{block}\r\n".encode()
