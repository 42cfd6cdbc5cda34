"""Prompt templates: `name.md` makes `/name arguments`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from natter.resources.document import read_document
from natter.resources.search import Search, lookup_name

# An apostrophe inside a word and the inch mark of 12" open nothing. Phones type the curly quotes.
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
        """One pass, so what is inserted is not expanded again. With no place for it, the text follows the body."""
        if not _PLACEHOLDER.search(self.body):
            return f"{self.body}\n\n{text}".rstrip()
        arguments = list(_ARGUMENT.finditer(text))
        return _PLACEHOLDER.sub(lambda placeholder: _value(placeholder, text, arguments), self.body)


def find_templates(roots: Iterable[Path], search: Search) -> dict[str, Template]:
    """By name."""
    files = []
    for path in [path for root in roots for path in search.files(root, recursive=False)]:
        if path.suffix.lower() == ".md":
            files.append(path)
        else:
            search.leave_out(path, "a template's file name must end in .md")
    return search.load(files, lambda path: _read_template(path, search))


def split_arguments(text: str) -> list[str]:
    """A quote that is never closed is an ordinary character."""
    return [_unquoted(word) for word in _ARGUMENT.findall(text)]


def _unquoted(word: str) -> str:
    grouped = _GROUPED.fullmatch(word)
    return f"{grouped[1] or ''}{grouped[2][1:-1]}{grouped[3]}" if grouped else word


def _value(placeholder: re.Match[str], text: str, arguments: list[re.Match[str]]) -> str:
    """One argument without its quotes, or a range of them as it was typed."""
    if number := int(placeholder["number"] or 0):
        return _unquoted(arguments[number - 1][0]) if number <= len(arguments) else ""
    first = max(0, int(placeholder["start"] or 1) - 1)
    stop = min(len(arguments), first + int(placeholder["length"] or len(arguments)))
    if first >= stop:
        return ""
    start = arguments[first].start()
    margin = text.rfind("\n", 0, start) + 1
    return text[margin if text[margin:start].isspace() else start : arguments[stop - 1].end()]


def _read_template(path: Path, search: Search) -> Template:
    if " " in path.stem or not path.stem.isprintable() or path.stem.startswith("skill:"):
        raise ValueError("a template's file name must be one word, and not start with `skill:`")
    document, warn = read_document(path), partial(search.complain, path)
    if not document.body:
        raise ValueError("the template has no text")
    description, hint = document.prose("description", warn), document.prose("argument-hint", warn)
    return Template(lookup_name(path.stem), description, hint, document.body)
