"""Replaces one passage of a file. It works on bytes, so that all the rest stays exactly as it was."""

import difflib
import re

from natter.agent.errors import ToolError
from natter.tools.workspace.pages import MAX_LINES, is_binary, line_start

_CONTEXT_LINES = 3
_HUNK = re.compile(r"^@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@")


def replace_once(data: bytes, old_text: str, new_text: str, path: str) -> tuple[bytes, str]:
    """The new content and a unified diff. LF and CRLF match each other, and the new lines end like the old."""
    if is_binary(data):
        raise ToolError("The file is not UTF-8 text.")
    text, old, new = _with_lf(data), _with_lf(old_text.encode()), _with_lf(new_text.encode())
    if old == new:
        raise ToolError("old_text and new_text are the same.")
    found = _find_once(text, old)
    start, end = _in_original(data, text, found), _in_original(data, text, found + len(old))
    edited = data[:start] + new.replace(b"\n", _line_ending(data, start)) + data[end:]
    return edited, _diff(text, found, found + len(old), new, path)


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _find_once(text: bytes, old: bytes) -> int:
    if (first := text.find(old)) < 0:
        raise ToolError("old_text is not in the file. It must match exactly, white space included.")
    if (second := text.find(old, first + 1)) >= 0:
        one, other = (text.count(b"\n", 0, at) + 1 for at in (first, second))
        raise ToolError(f"old_text occurs more than once (lines {one} and {other}). Include more of what surrounds it.")
    return first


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
