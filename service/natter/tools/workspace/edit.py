"""Replaces one passage of a file. It works on bytes, so that all the rest stays exactly as it was."""

import codecs
import difflib
import re

from natter.agent.errors import ToolError
from natter.agent.text import encoding_of
from natter.tools.workspace.matching import find_passage
from natter.tools.workspace.pages import MAX_LINES, is_binary, line_start

_CONTEXT_LINES = 3
_CONVERT = "convert the file to UTF-8 first, for example with iconv"
_UNDECODED = re.compile("[\udc80-\udcff]")
_HUNK = re.compile(r"^@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@")


def replace_once(data: bytes, old_text: str, new_text: str, path: str) -> tuple[bytes, str]:
    """The new content and a unified diff. LF and CRLF match each other, and the new lines end like the old."""
    if is_binary(data) or encoding_of(data) != "utf-8":
        raise ToolError(f"The file is not UTF-8 text. If it is text, {_CONVERT}.")
    text, old_text, new_text = _with_lf(data), old_text.replace("\r\n", "\n"), new_text.replace("\r\n", "\n")
    if old_text == new_text:
        raise ToolError("old_text and new_text are the same.")
    found, old, new = _locate(text, old_text, new_text)
    start, end = _in_original(data, text, found), _in_original(data, text, found + len(old))
    edited = data[:start] + new.replace(b"\n", _line_ending(data, start)) + data[end:]
    diff = _diff(text, found, found + len(old), new, path)
    if old != old_text.encode():
        diff = f"[old_text matched apart from look-alike characters. Unchanged text keeps the file's own.]\n{diff}"
    return edited, diff


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _locate(text: bytes, old_text: str, new_text: str) -> tuple[int, bytes, bytes]:
    """Where the passage is, its bytes, and those to put in its place."""
    decoded = text.decode(errors="surrogateescape")
    foreign = _UNDECODED.search(decoded)
    if foreign and not (new_text.isascii() and (old_text.isascii() or old_text in decoded)):
        line = decoded.count("\n", 0, foreign.start()) + 1
        raise ToolError(
            f"Line {line} of the file is not UTF-8, and an edit must not mix encodings. "
            f"Use only ASCII in old_text and new_text, or {_CONVERT}."
        )
    at, old, new = find_passage(decoded, old_text, new_text)
    before = decoded[:at].encode(errors="surrogateescape")
    # In Shift JIS, GBK and Big5, a byte from `@` on can be the second half of a character.
    if foreign and not before.removeprefix(codecs.BOM_UTF8)[-1:].isascii() and old[0] >= "@" and old[0] != new[:1]:
        raise ToolError(f"The file is not UTF-8, and old_text may start inside a character. To be safe, {_CONVERT}.")
    return len(before), old.encode(), new.encode()


def _in_original(data: bytes, text: bytes, position: int) -> int:
    column = position - (text.rfind(b"\n", 0, position) + 1)
    return line_start(data, text.count(b"\n", 0, position)) + column


def _line_ending(data: bytes, position: int) -> bytes:
    """Of the line at the position, or else of the one before."""
    if (end := data.find(b"\n", position)) < 0:
        end = data.rfind(b"\n")
    return b"\r\n" if end > 0 and data[end - 1 : end] == b"\r" else b"\n"


def _diff(text: bytes, start: int, end: int, new: bytes, path: str) -> str:
    """Compares only the lines around the change."""
    skipped = max(0, text.count(b"\n", 0, start) - _CONTEXT_LINES)
    first, last = line_start(text, skipped), line_start(text, _CONTEXT_LINES + 1, end)
    before, after = _lines(text[first:last]), _lines(text[first:start] + new + text[end:last])
    if len(before) + len(after) > MAX_LINES:
        return f"Changed {path}. The diff is too long to show; read the file with offset={skipped + 1}."

    def renumber(hunk: re.Match[str]) -> str:
        return f"@@ -{int(hunk[1]) + skipped}{hunk[2] or ''} +{int(hunk[3]) + skipped}{hunk[4] or ''} @@"

    lines = [_HUNK.sub(renumber, line) for line in difflib.unified_diff(before, after, path, path, n=_CONTEXT_LINES)]
    return "".join([line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines])


def _lines(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="replace"))
