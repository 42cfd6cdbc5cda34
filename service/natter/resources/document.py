"""Reads a Markdown file with optional YAML front matter, however an editor saved it."""

import codecs
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from natter.agent.text import well_formed
from natter.tools.workspace.folder import read_file

_MAX_BYTES = 1 << 20
_FENCE = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
# Files made for other agents often leave out quotes that YAML needs: `argument-hint: [a] [b]`, `description: Use: …`.
_BARE_HINT = re.compile(r"^(argument-hint): +(\[.*)$", re.MULTILINE)
_BARE_COLON = re.compile(r"^([\w-]+): +(\w.*: .*)$", re.MULTILINE)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "": False}


@dataclass(frozen=True, slots=True)
class Document:
    fields: dict[str, Any]
    body: str

    def text(self, key: str, max_chars: int) -> str:
        """Empty if the key is missing."""
        value = self.fields.get(key, "")
        if not isinstance(value, str):
            raise ValueError(f"`{key}` must be text; put it in quotes")
        if len(value := value.strip()) > max_chars:
            raise ValueError(f"`{key}` has {len(value)} characters, and the limit is {max_chars}")
        return well_formed(value)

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
        data = read_file(path, _MAX_BYTES)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL characters; save the file as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _fields(front_matter: str) -> dict[str, Any]:
    # Text pasted from a web page has no-break spaces, which YAML does not count as spaces.
    front_matter = _BARE_HINT.sub(_quoted, front_matter.replace("\xa0", " "))
    try:
        fields = _parse(front_matter)
    except ValueError:
        fields = _parse(_BARE_COLON.sub(_quoted, front_matter))
    if not isinstance(fields, dict):
        raise ValueError("the front matter must be `key: value` lines")
    return {key.lower().replace("_", "-"): value for key, value in fields.items()}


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


def _quoted(line: re.Match[str]) -> str:
    return f"{line[1]}: {json.dumps(line[2], ensure_ascii=False)}"
