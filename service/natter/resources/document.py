"""Reads a Markdown file with optional YAML front matter, however an editor saved it."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from natter.agent.text import decode_text, well_formed
from natter.tools.workspace.folder import read_file

_MAX_BYTES = 1 << 20
_FENCE = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
_MAX_PROSE_CHARS = 4096
# A key at the margin, and its value with the indented lines that continue it.
_ENTRY = re.compile(r"""^(?P<key>["']?[\w-]++["']?)[ \t]*+:(?P<value>(?!\S).*+(?:\n++[ \t].*+)*+)""", re.MULTILINE)
_PROSE_KEYS = ("description", "argument-hint")
_YAML_SYNTAX = re.compile(r"""["'\[{]|[|>][-+\d]*[ \t]*(?:#.*)?(?:\n|$)|&\w|\*[\w-]+$|!!""")
_BARE_COLON = re.compile(r"^(?P<key> *[\w-]+):(?P<value> +\w.*:(?: .*)?)$", re.MULTILINE)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "": False}


@dataclass(frozen=True, slots=True)
class Document:
    fields: dict[str, Any]
    body: str

    def text(self, key: str, max_chars: int = _MAX_BYTES) -> str:
        """Empty if the key is missing."""
        value = self.fields.get(key, "")
        if not isinstance(value, str):
            raise ValueError(f"`{key}` must be text; put it in quotes")
        if len(value := value.strip()) > max_chars:
            raise ValueError(f"`{key}` has {len(value)} characters, and the limit is {max_chars}")
        return well_formed(value)

    def prose(self, key: str, warn: Callable[[str], None]) -> str:
        """Text that is still of use when it has to be shortened."""
        if len(value := self.text(key)) <= _MAX_PROSE_CHARS:
            return value
        warn(f"loaded, but `{key}` has {len(value)} characters and is cut to {_MAX_PROSE_CHARS}")
        return f"{value[: _MAX_PROSE_CHARS - 1]}…"

    def flag(self, key: str) -> bool:
        value = self.fields.get(key, "")
        if not isinstance(value, str) or value.lower() not in _FLAGS:
            raise ValueError(f"`{key}` must be true or false")
        return _FLAGS[value.lower()]


def read_document(path: Path) -> Document:
    """Raises a `ValueError` that says what is wrong with the file."""
    text = read_text(path)
    if not (opening := _FENCE.match(text, len(text) - len(text.lstrip()))):
        return Document({}, text.strip())
    if not (closing := _FENCE.search(text, opening.end())):
        raise ValueError("the front matter has no closing `---`")
    # The blank lines keep the line numbers in errors right.
    front_matter = "\n" * text.count("\n", 0, opening.end()) + text[opening.end() : closing.start()]
    return Document(_fields(front_matter), text[closing.end() :].strip())


def read_text(path: Path) -> str:
    try:
        text = decode_text(read_file(path, _MAX_BYTES))
    except OSError as error:
        raise ValueError(error.strerror) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _fields(front_matter: str) -> dict[str, Any]:
    """Files made for other agents often leave out quotes that YAML needs, so these are put in first."""
    # Text pasted from a web page has no-break spaces, which YAML does not count as spaces.
    front_matter = _ENTRY.sub(_quote_prose, textwrap.dedent(front_matter.replace("\xa0", " ")))
    try:
        fields = _parse(front_matter)
    except ValueError:
        fields = _parse(_ENTRY.sub(_repair_if_invalid, front_matter))
    if not isinstance(fields, dict):
        raise ValueError("the front matter must be `key: value` lines")
    return {_plain_key(key): value for key, value in fields.items()}


def _plain_key(key: str) -> str:
    return key.strip("\"'").lower().replace("_", "-")


def _quote_prose(entry: re.Match[str]) -> str:
    """YAML would end unquoted text at ` #` with no error, and take `argument-hint: [dish]` for a list."""
    key, value = _plain_key(entry["key"]), entry["value"].strip()
    is_bare = not _YAML_SYNTAX.match(value) or (key == "argument-hint" and value.startswith(("[", "{")))
    return _quoted(entry) if key in _PROSE_KEYS and is_bare else entry[0]


def _repair_if_invalid(entry: re.Match[str]) -> str:
    """For text that only starts like YAML, as `"Dry" wines` does, and for `: ` and tabs in other values."""
    try:
        _parse(entry[0])
    except ValueError:
        is_prose = _plain_key(entry["key"]) in _PROSE_KEYS
        return _quoted(entry) if is_prose else _BARE_COLON.sub(_quoted, entry[0].expandtabs(4))
    return entry[0]


def _parse(front_matter: str) -> Any:
    """This loader builds only strings, lists and mappings, so `name: 2024` and `description: no` stay text."""
    try:
        return yaml.load(front_matter, yaml.BaseLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"the front matter is not valid YAML{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"the front matter is not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ValueError("the front matter is nested too deeply") from None


def _quoted(entry: re.Match[str]) -> str:
    """Single quotes join lines as unquoted text does, and keep the line numbers."""
    value = entry["value"].strip(" \t").replace("'", "''")
    return f"{entry['key']}: '{value}'"
