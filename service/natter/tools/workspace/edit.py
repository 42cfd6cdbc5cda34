"""Replaces one passage of a file. It works on bytes, so that all the rest stays exactly as it was."""

import bisect
import codecs
import difflib
import re
import unicodedata
from collections.abc import Iterator

from natter.agent.errors import ToolError
from natter.agent.text import encoding_of
from natter.tools.workspace.pages import MAX_LINES, is_binary, line_start

_CONTEXT_LINES = 3
_CONVERT = "convert the file to UTF-8 first, for example with iconv"
_UNDECODED = re.compile("[\udc80-\udcff]")
_HUNK = re.compile(r"^@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@")


# One character for one, so that a position in the folded text is the same in the file.
_LOOK_ALIKES = {
    "'": "\u2018\u2019\u201a\u201b\u02bc\u2032",
    '"': "\u201c\u201d\u201e\u201f\u2033",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
    " ": "\xa0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000",
}
_WORD = re.compile(r"\w+|.", re.DOTALL)
_MAX_LOOSE_CHARS = 10_000  # comparing the old words with the new takes more than linear time
_MIN_MATCH_CHARS = 12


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


def find_passage(text: str, old: str, new: str) -> tuple[int, str, str]:
    """Where `old` is, how the text spells it, and `new` in that spelling. An exact match comes first."""
    if (at := _find_once(text, old)) is not None:
        return at, old, new
    if max(len(old), len(new)) > _MAX_LOOSE_CHARS:
        raise _not_found(text, old, text, old)
    folded = _fold(text)
    for typed, replacement in _spellings(old, new):
        if (at := _find_once(folded, _fold(typed))) is not None:
            actual = text[at : at + len(typed)]
            if (replacement := _respell(replacement, typed, actual)) == actual:
                raise ToolError("The file already has new_text there. It differs from old_text only in look-alikes.")
            return at, actual, replacement
    raise _not_found(text, old, folded, _fold(old))


def _find_once(text: str, old: str) -> int | None:
    if (first := text.find(old)) < 0:
        return None
    if (second := text.find(old, first + 1)) >= 0:
        one, other = _line(text, first), _line(text, second)
        raise ToolError(f"old_text occurs more than once (lines {one} and {other}). Include more of what surrounds it.")
    return first


def _fold(text: str) -> str:
    """`str.translate` is many times slower on a large file."""
    for plain, others in _LOOK_ALIKES.items():
        for other in others:
            text = text.replace(other, plain)
    return text


def _spellings(old: str, new: str) -> Iterator[tuple[str, str]]:
    """As typed, then with accented letters as one character, and as two."""
    yield old, new
    for form in ("NFC", "NFD"):
        if (normalized := unicodedata.normalize(form, old)) != old:
            yield normalized, unicodedata.normalize(form, new)


def _respell(new: str, typed: str, actual: str) -> str:
    """What `new` repeats of the typed passage is taken from the file, so that only the intended change is made."""
    old_words, new_words = _WORD.findall(typed), _WORD.findall(new)
    parts, start = [], 0
    for kind, old_from, old_to, new_from, new_to in difflib.SequenceMatcher(None, old_words, new_words).get_opcodes():
        end = start + sum(map(len, old_words[old_from:old_to]))
        parts.append(actual[start:end] if kind == "equal" else "".join(new_words[new_from:new_to]))
        start = end
    return "".join(parts)


def _not_found(text: str, old: str, folded_text: str, folded_old: str) -> ToolError:
    """Names the character at which the longest matching start or end of `old` stops matching."""
    lengths = range(1, len(old))
    head = bisect.bisect(lengths, False, key=lambda length: folded_old[:length] not in folded_text)
    tail = bisect.bisect(lengths, False, key=lambda length: folded_old[-length:] not in folded_text)
    if head >= tail:
        at, typed = folded_text.find(folded_old[:head]) + head, old[head]
    else:
        at, typed = folded_text.find(folded_old[-tail:]) - 1, old[-tail - 1]
    message = "old_text is not in the file. It must match exactly, white space included."
    if max(head, tail) >= min(_MIN_MATCH_CHARS, len(old) / 2) and 0 <= at < len(text):
        message += (
            f" The nearest passage differs in line {_line(text, at)}, after {text[max(0, at - 20) : at]!r}:"
            f" the file has {_named(text[at])} where old_text has {_named(typed)}."
        )
    return ToolError(message)


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _named(character: str) -> str:
    if character.isascii():
        return repr(character)
    if unicodedata.category(character) == "Cs":
        return "a byte that is not UTF-8"
    return f"{character!r} (U+{ord(character):04X} {unicodedata.name(character, 'unnamed')})"
