"""Prompt templates: `name.md` makes `/name arguments`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from natter.resources.document import read_document
from natter.resources.search import Search

# An apostrophe inside a word opens and closes nothing. Phones type the curly quotes.
_QUOTED = re.compile(r""""[^"]*+"|“[^“”]*+”|(?<!\w)'[^']*+'(?!\w)""")
_ARGUMENT = re.compile(rf"(?:{_QUOTED.pattern}|\S)++")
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
        arguments = split_arguments(text)
        return _PLACEHOLDER.sub(lambda placeholder: " ".join(arguments[_span(placeholder)]), self.body)


def find_templates(roots: Iterable[Path], search: Search) -> dict[str, Template]:
    files = [path for root in roots for path in search.files(root, recursive=False)]
    return search.load([path for path in files if path.suffix.lower() == ".md"], _read_template)


def split_arguments(text: str) -> list[str]:
    """A quote that is never closed is an ordinary character."""
    words = _ARGUMENT.findall(text)
    return [word if word.isalnum() else _QUOTED.sub(lambda quoted: quoted[0][1:-1], word) for word in words]


def _span(placeholder: re.Match[str]) -> slice:
    if number := placeholder["number"]:
        return slice(int(number) - 1, int(number))
    start = max(0, int(placeholder["start"] or 1) - 1)
    return slice(start, start + int(placeholder["length"]) if placeholder["length"] else None)


def _read_template(path: Path) -> Template:
    if " " in path.stem or not path.stem.isprintable() or path.stem.startswith("skill:"):
        raise ValueError("a template's file name must be one word, and not start with `skill:`")
    document = read_document(path)
    if not document.body:
        raise ValueError("the template has no text")
    return Template(path.stem, document.text("description", 1024), document.text("argument-hint", 1024), document.body)
