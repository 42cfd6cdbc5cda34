"""Prompt templates: `name.md` makes `/name arguments`."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from natter.resources.document import read_document
from natter.resources.search import Search, lookup_name

# An apostrophe inside a word and the inch mark of 12" open nothing, nor does a quote that is never closed.
# Phones type the curly quotes.
_QUOTED = re.compile(r"""(?<!\d)"[^"]*+"|“[^“”]*+”|(?<!\w)'[^']*+'(?!\w)""")
_ARGUMENT = re.compile(rf"(?:{_QUOTED.pattern}|\S)++")
# Other quotes, such as those in JSON or code, are part of the argument.
_GROUPED = re.compile(rf"([\w-]++[=:])?({_QUOTED.pattern})([.,;:!?]*)")
_PLACEHOLDER = re.compile(
    r"\$(?:(?P<number>[1-9][0-9]{0,8})|@|ARGUMENTS|\{@:(?P<start>[0-9]{1,9})(?::(?P<length>[0-9]{1,9}))?\})"
)


@dataclass(frozen=True, slots=True)
class Template:
    name: str
    description: str
    argument_hint: str
    body: str

    def fill(self, text: str) -> str:
        """One pass, so what is inserted is not expanded again. Text past the last argument used follows the body."""
        if not _PLACEHOLDER.search(self.body):
            return f"{self.body}\n\n{text}".rstrip()
        arguments = list(_ARGUMENT.finditer(text))
        filled = _PLACEHOLDER.sub(lambda placeholder: _value(placeholder, text, arguments), self.body)
        taken = [_taken(placeholder, arguments) for placeholder in _PLACEHOLDER.finditer(self.body)]
        used = max((one.stop for one in taken if one), default=0)
        rest = _as_typed(text, arguments, range(used, len(arguments)))
        return f"{filled}\n\n{rest}" if rest else filled


def find_templates(roots: Iterable[Path], search: Search) -> dict[str, Template]:
    """By name."""
    files = []
    for path in [path for root in roots for path in search.files(root, recursive=False)]:
        if path.suffix.lower() == ".md":
            files.append(path)
        else:
            search.leave_out(path, "a template's file name must end in .md")
    return search.load(files, lambda path: _read_template(path, search))


def named_arguments(text: str, names: list[str]) -> tuple[dict[str, str], str]:
    """The values of these arguments, given as `name=value` or in order, and the text that none of them took.

    The last one takes all the words that are left.
    """
    values: dict[str, str] = {}
    words = []
    for word in _ARGUMENT.finditer(text):
        name, equals, value = _unquoted(word[0]).partition("=")
        if equals and name in names and name not in values:
            values[name] = value
        else:
            words.append(word)
    unnamed = [name for name in names if name not in values]
    values |= {name: _unquoted(word[0]) for name, word in zip(unnamed, words, strict=False)}
    if len(words) <= len(unnamed):
        return values, ""
    rest = words[max(len(unnamed) - 1, 0) :]
    has_gaps = any(text[one.end() : after.start()].strip() for one, after in itertools.pairwise(rest))
    typed = " ".join([word[0] for word in rest]) if has_gaps else text[rest[0].start() : rest[-1].end()]
    return (values | {unnamed[-1]: typed}, "") if unnamed else (values, typed)


def _unquoted(word: str) -> str:
    grouped = _GROUPED.fullmatch(word)
    return f"{grouped[1] or ''}{grouped[2][1:-1]}{grouped[3]}" if grouped else word


def _value(placeholder: re.Match[str], text: str, arguments: list[re.Match[str]]) -> str:
    """One argument without its quotes, or a range of them as it was typed."""
    taken = _taken(placeholder, arguments)
    return _unquoted(arguments[taken[0]][0]) if taken and placeholder["number"] else _as_typed(text, arguments, taken)


def _taken(placeholder: re.Match[str], arguments: list[re.Match[str]]) -> range:
    first = max(0, int(placeholder["number"] or placeholder["start"] or 1) - 1)
    length = 1 if placeholder["number"] else int(placeholder["length"] or len(arguments))
    return range(first, min(len(arguments), first + length))


def _as_typed(text: str, arguments: list[re.Match[str]], taken: range) -> str:
    if not taken:
        return ""
    start = arguments[taken[0]].start()
    margin = text.rfind("\n", 0, start) + 1
    return text[margin if text[margin:start].isspace() else start : arguments[taken[-1]].end()]


def _read_template(path: Path, search: Search) -> Template:
    if " " in path.stem or not path.stem.isprintable() or path.stem.startswith("skill:"):
        raise ValueError("a template's file name must be one word, and not start with `skill:`")
    document, warn = read_document(path), partial(search.warn, path)
    if not document.body:
        raise ValueError("the template has no text")
    description, hint = document.prose("description", warn), document.prose("argument-hint", warn)
    return Template(lookup_name(path.stem), description, hint, document.body)
