"""Keeps a user's own credentials out of what a tool server answers, as that is stored and shown."""

import re
from collections.abc import Mapping

import msgspec

_SECRET_NAME = re.compile("auth|token|key|secret|cookie|password|credential|session|jwt|signature", re.IGNORECASE)
_SEPARATORS = re.compile(r"[\s;,=\"]+")
_MIN_CHARS = 8  # a shorter word, such as "Bearer", is no secret, and may stand in any text


def secrets_in(headers: Mapping[str, str]) -> list[bytes]:
    """Each long word of the headers that are named like credentials, in the ways that JSON may spell it."""
    values = [value for name, value in headers.items() if _SECRET_NAME.search(name)]
    words = [word for value in values for word in _SEPARATORS.split(value) if len(word) >= _MIN_CHARS]
    spelt = [msgspec.json.encode(word)[1:-1] for word in words]
    return sorted({*spelt, *[word.replace(b"/", b"\\/") for word in spelt]}, key=len, reverse=True)


def hide(data: bytes, secrets: list[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, b"[hidden]")
    return data
