"""The file of cases: its types, and how it is read."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from natter.agent.errors import ConfigError, ErrorCode
from natter.agent.text import decode_text, well_formed
from natter.tools.dialects import compile_schema
from natter.tools.schema import ArgumentSchema

Words = Annotated[str, Meta(pattern=r"\S")]

_SUFFIXES = (".yaml", ".yml", ".json")
_FREE_FORM = {"arguments", "schema", "data", "data_schema", "result", "metadata", "output_schema", "parameters"}
_NUMBERS = {"max_turns"}
_SWITCHES = {"approve", "is_error", "terminate"}
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_MERGE = "tag:yaml.org,2002:merge"
_MAX_VALUES = 1_000_000


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _check_schema(schema: dict[str, Any] | None, key: str) -> None:
    try:
        compile_schema(schema or {}, mask=None)
    except ValueError as error:
        raise ValueError(f"`{key}` is not a JSON Schema: {error}") from None


class _Part(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Recording(_Part, frozen=True):
    """What a tool answers to a call that has these `arguments`, among others. A `result` that is no text is JSON."""

    tool: Words
    result: Any
    arguments: dict[str, Any] = {}
    is_error: bool = False
    terminate: bool = False


class Definition(_Part, frozen=True):
    """A tool of an MCP server, for a run without the server."""

    name: Words
    description: str = ""
    parameters: dict[str, Any] = {}

    def __post_init__(self) -> None:
        ArgumentSchema(self.parameters, self.name)


class ExpectedCall(_Part, frozen=True):
    """A call that has these `arguments`, among others, and whose arguments fit `schema`."""

    tool: Words
    arguments: dict[str, Any] = {}
    schema: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _check_schema(self.schema, "schema")


class Expect(_Part, frozen=True):
    """Checks, all of which must hold. A tool's name alone stands for any call of it."""

    calls: list[Words | ExpectedCall] = []
    not_calls: list[Words | ExpectedCall] = []
    contains: Words | list[Words] = []
    not_contains: Words | list[Words] = []
    matches: Words | list[Words] = []
    data: Any = None
    data_schema: dict[str, Any] | None = None
    agent: Words | None = None
    error: ErrorCode | None = None
    judge: Words | list[Words] = []

    def __post_init__(self) -> None:
        _check_schema(self.data_schema, "data_schema")
        for pattern in listed(self.matches):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"`matches` is not a regular expression: {error}") from None


class Turn(_Part, frozen=True):
    """A message from the sender, and the checks on what follows from it. `note` is for the file's readers."""

    say: Words
    note: str = ""
    metadata: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    approve: bool | None = None
    tools: list[Recording] = []
    expect: Expect = Expect()


class Customer(_Part, frozen=True):
    """A model plays the sender, until it says that the goal is reached."""

    persona: Words
    goal: Words
    max_turns: Annotated[int, Meta(ge=1, le=100)] = 6


class Case(_Part, frozen=True):
    """One conversation: its `turns`, and then the `customer`'s. `expect` checks it as a whole."""

    name: Words
    note: str = ""
    sender: Annotated[str, Meta(min_length=1, max_length=256)] = "eval"
    metadata: dict[str, Any] | None = None
    approve: bool = True
    tools: list[Recording] = []
    turns: list[Turn] = []
    customer: Customer | None = None
    expect: Expect = Expect()

    def __post_init__(self) -> None:
        if not (self.turns or self.customer):
            raise ValueError("a case needs `turns`, a `customer`, or both")


class Suite(_Part, frozen=True):
    """A file of cases. `live` names read-only tools that really run. With `definitions`, no MCP server is asked."""

    cases: Annotated[list[Case], Meta(min_length=1)]
    tools: list[Recording] = []
    live: list[Words] = []
    definitions: list[Definition] | None = None

    def __post_init__(self) -> None:
        names = [case.name for case in self.cases]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two cases are named {twice[0]!r}")


def find_files(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the files of cases in it, at any depth."""
    files: list[Path] = []
    for path in paths:
        found = sorted(one for one in path.rglob("*") if _is_suite(one, path)) if path.is_dir() else [path]
        if not found:
            raise ConfigError(f"{path} has no file that ends in {', '.join(_SUFFIXES)}")
        files += found
    return list(dict.fromkeys(files))


def _is_suite(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.suffix.lower() in _SUFFIXES and not is_hidden and not file.name.endswith(".schema.json")


def load_suite(path: Path) -> Suite:
    """Raises `ConfigError`, with the line."""
    reader = _Reader()
    is_json = path.suffix.lower() == ".json"  # its tabs are white space, which YAML does not allow
    try:
        text = decode_text(path.read_bytes())
        root = yaml.compose(text.replace("\t", " ") if is_json else text, yaml.SafeLoader)
        if root is None:
            raise ValueError("the file is empty")
        return msgspec.convert(reader.read(root, "$", "", is_free=False), Suite)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid {'JSON' if is_json else 'YAML'}: {error.problem}") from None
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}, {reader.located(str(error))}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply, or an alias contains itself") from None


def dump_suite(suite: Suite) -> str:
    return yaml.dump(msgspec.to_builtins(suite), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Reader:
    """YAML would take `say: No` for false, and `10:30` for 630. Here text stays text, and other values are JSON's."""

    def __init__(self) -> None:
        self._lines: dict[str, int] = {}
        self._values = 0

    def read(self, node: yaml.Node, place: str, key: str, *, is_free: bool) -> Any:
        self._lines[place] = node.start_mark.line + 1
        self._values += 1
        if self._values > _MAX_VALUES:
            raise ValueError(f"it has more than {_MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(one, f"{place}[{at}]", key, is_free=is_free) for at, one in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, key, is_free)
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value in node.value:
            if name_node.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise ValueError(f"line {name_node.start_mark.line + 1}: `<<` takes a mapping, or several")
                    merged = self.read(source, place, key, is_free=is_free) | merged
                continue
            if not isinstance(name := name_node.value, str) or name in mapping:
                raise ValueError(f"line {name_node.start_mark.line + 1} repeats a key, or its key is not text")
            mapping[name] = self.read(value, f"{place}.{name}", name, is_free=is_free or name in _FREE_FORM)
            self._lines[f"{place}.{name}"] = name_node.start_mark.line + 1
        return merged | mapping

    def located(self, error: str) -> str:
        problem, _, place = error.partition(" - at `")
        place = place.removesuffix("`") or "$"
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            place, problem = f"{place}.{unknown[1]}", "unknown key"
        elif "regex" in problem:
            problem = "it is empty"
        elif "`str`" in problem and problem.endswith("got `object`"):
            problem += '; put text that has ": " in quotes'
        return f"line {self._lines.get(place, 1)}: {place.removeprefix('$').lstrip('.') or 'the file'}: {problem}"


def _scalar(node: yaml.ScalarNode, key: str, is_free: bool) -> Any:
    text: str = well_formed(node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))  # JSON's pairs
    if node.style:
        return text
    if text in ("", "null"):
        return None
    if is_free or key in _NUMBERS:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(text.lower(), type=bool | int | float)
    return _BOOLEANS.get(text.lower(), text) if key in _SWITCHES and not is_free else text


class _Dumper(yaml.SafeDumper):
    """Quotes all that `_Reader` would not take for text, and writes long text as blocks."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if re.search("[\x85\u2028\u2029]", text):  # line breaks to YAML, unless they are escaped
            return self.represent_scalar("tag:yaml.org,2002:str", text, '"')
        is_plain = _scalar(yaml.ScalarNode("", text), "", is_free=True) == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None if is_plain else "'")

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
