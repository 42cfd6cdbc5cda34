"""Cuts files and output down to what one result may hold."""

from typing import Annotated

from msgspec import Meta

from natter.agent.errors import ToolError
from natter.agent.messages import Image, image_type
from natter.agent.text import decode_text
from natter.agent.tool import ToolResult

Offset = Annotated[int, Meta(ge=1), "The line to start at"]
Skip = Annotated[int, Meta(ge=0), "Bytes to skip in that line; only for a line that was cut"]

MAX_LINES = 2000
_MAX_BYTES = 50 << 10
_NOTICE_CHARS = 500
_STRIDE = 1 << 16


def page_bytes(max_result_chars: int) -> int:
    """Leaves room for the notice, which the loop's own cut would otherwise take off."""
    return max(4, min(_MAX_BYTES, max_result_chars - _NOTICE_CHARS))


def show(data: bytes, max_bytes: int, offset: int = 1, skip: int = 0, limit: int = MAX_LINES) -> ToolResult:
    """A file as an image, or as a page of text."""
    if media_type := image_type(data):
        return ToolResult([Image.from_bytes(data, media_type)])
    if is_binary(text := decode_text(data, "replace").encode()):
        raise ToolError(f"The file ({len(data)} bytes) is neither text nor a PNG, JPEG, GIF or WebP image.")
    return ToolResult.text(_page(text, max_bytes, offset, skip, min(limit, MAX_LINES)) if text else "(empty file)")


def tail(data: bytes, max_bytes: int) -> bytes:
    """The end of the data, in whole lines unless the last alone is too long."""
    start = max(0, len(data) - max_bytes)
    if start:
        start = data.find(b"\n", start - 1, -1) + 1 or _character_start(data, start + 3)
    end = data[start:]
    return end[line_start(end, count_lines(end) - MAX_LINES) :]


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8192]


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data[-1:] not in (b"", b"\n"))


def line_start(data: bytes, lines: int, position: int = 0) -> int:
    """Where the data goes on after that many line ends, or its length. A list of all lines could be huge."""
    while position < len(data) and (passed := data.count(b"\n", position, position + _STRIDE)) < lines:
        position, lines = position + _STRIDE, lines - passed
    while position < len(data) and lines > 0:
        position, lines = data.find(b"\n", position) + 1 or len(data), lines - 1
    return min(position, len(data))


def _page(data: bytes, max_bytes: int, offset: int, skip: int, limit: int) -> str:
    total = count_lines(data)
    if offset > total:
        raise ToolError(f"offset: {offset} is past the end; the last line is {total}.")
    first = line_start(data, offset - 1)
    start = first + skip
    if start >= line_start(data, 1, first):
        raise ToolError(f"skip: {skip} is past the end of line {offset}.")
    end = line_start(data, limit, start)
    if end - start > max_bytes:
        end = data.rfind(b"\n", start, start + max_bytes) + 1 or _character_start(data, start + max_bytes)
    text = data[start:end].decode(errors="replace")
    if end == len(data):
        return text
    if not text.endswith("\n"):
        return f"{text}\n\n[Line {offset} of {total} is cut. For the rest, use offset={offset}, skip={end - first}.]"
    following = offset + text.count("\n")
    return f"{text}\n[Lines {offset}-{following - 1} of {total}. For the rest, use offset={following}.]"


def _character_start(data: bytes, position: int) -> int:
    """The nearest place at or before the position that is not inside a UTF-8 character."""
    return next((at for at in range(position, position - 4, -1) if data[at] & 0xC0 != 0x80), position)
