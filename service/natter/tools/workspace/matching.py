"""Finds the passage that an edit means, though a model may type `'` for a curly quote, or says why there is none."""

import bisect
import difflib
import re
import unicodedata
from collections.abc import Iterator

from natter.agent.errors import ToolError

# One character for one, so that a position in the folded text is the same in the file.
_LOOK_ALIKES = {
    "'": "\u2018\u2019\u201a\u201b\u02bc\u2032",
    '"': "\u201c\u201d\u201e\u201f\u2033",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
    " ": "\xa0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000",
}
_WORD = re.compile(r"\w+|.", re.DOTALL)
_MAX_LOOSE_CHARS = 10_000  # comparing the old words with the new takes more than linear time
_TELLING_CHARS = 12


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
    if max(head, tail) >= min(_TELLING_CHARS, len(old) / 2) and 0 <= at < len(text):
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
