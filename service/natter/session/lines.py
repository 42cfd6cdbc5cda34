"""The JSONL format: a header line, then an item a line."""

import codecs
import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from natter.agent.errors import UnreadableSession
from natter.agent.text import cut, decode_json
from natter.session.entries import FORMAT_VERSION
from natter.session.notes import Header, Item

# JSON allows these as they are, but terminals act on them and some readers end a line there.
_HAZARD = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


class _AnyHeader(Struct):
    """What the first line has in every version."""

    type: str
    version: int
    id: str = ""


_ANY_HEADER = msgspec.json.Decoder(_AnyHeader)
_ITEM = msgspec.json.Decoder(Item)
_JSON = msgspec.json.Decoder(msgspec.Raw)


def encode_lines(items: Iterable[Item]) -> bytes:
    data = b"".join([msgspec.json.encode(item) + b"\n" for item in items])
    return _HAZARD.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)


def decode_lines(data: bytes) -> Iterator[tuple[int, int, Item]]:
    """Each item, after the number of its line and the offset at which that ends."""
    end, has_header = 0, False
    for number, line in enumerate(data.split(b"\n"), 1):
        end = min(end + len(line) + 1, len(data))
        if line := _bare(line):
            if not has_header:
                _check_header(line, number)
            item = _decode(line, number)
            if has_header and isinstance(item, Header):
                raise UnreadableSession(f"line {number} is a second header; a file holds one session")
            has_header = True
            yield number, end, item


def whole_length(data: bytes) -> int:
    """The length without a last line that a crash cut short. A header is written whole or not at all."""
    start = data.rfind(b"\n") + 1
    if start:
        try:
            _JSON.decode(data[start:])
        except (msgspec.DecodeError, RecursionError):
            return start
    return len(data)


def session_id_in(line: bytes) -> str | None:
    """None unless the line is a header, of whatever version."""
    header = _any_header(_bare(line))
    return header.id if header else None


def _bare(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _any_header(line: bytes) -> _AnyHeader | None:
    try:
        header = decode_json(line, _ANY_HEADER)
    except msgspec.DecodeError:
        return None
    return header if header.type == "session" else None


def _check_header(line: bytes, number: int) -> None:
    header = _any_header(line)
    if header is None:
        expected = '{"type": "session", "version": 1, ...} in UTF-8, on one line'
        raise UnreadableSession(f"line {number} is not a session header: expected {expected}")
    if header.version > FORMAT_VERSION:
        raise UnreadableSession(f"written by a newer natter (format {header.version}; this one reads {FORMAT_VERSION})")


def _decode(line: bytes, number: int) -> Item:
    try:
        line.decode()
        item: Item = decode_json(line, _ITEM)
    except UnicodeDecodeError:
        raise UnreadableSession(f"line {number} is not UTF-8; save the file as UTF-8") from None
    except msgspec.DecodeError as error:
        raise UnreadableSession(f"line {number} is damaged: {cut(str(error), 300)}") from None
    return item
