"""A tool's JSON Schema: checks and repairs a model's arguments."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import structlog
from jsonschema_rs import ValidationError, ValidationErrorKind

from natter.agent.errors import ToolError
from natter.agent.text import cut, parse_json, plain
from natter.tools.dialects import NormalisedSchema

log = structlog.get_logger()

_Path = tuple[str | int, ...]
_Fixes = dict[_Path, Any]

_DROP: Any = object()
_MAX_ROUNDS = 4  # repairing a value can uncover another, as with "3" inside JSON inside a string
_MAX_FIXES = 1000
_MAX_ERRORS = 5
_MAX_LOGGED = 10
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class ArgumentSchema:
    """A schema, compiled once. A keyword that cannot be checked is logged, and left out of `schema`.

    Raises `ValueError` if it does not describe an object.
    """

    def __init__(self, schema: dict[str, Any], tool_name: str | None = None) -> None:
        types = schema.get("type") or "object"
        if "object" not in [str(name).lower() for name in (types if isinstance(types, list) else [types])]:
            raise ValueError("the schema's type is not 'object'")
        standard = NormalisedSchema({**schema, "type": "object", "properties": schema.get("properties") or {}})
        self.schema, self._validator = standard.schema, standard.validator
        self.schema.setdefault("properties", {})
        if standard.unchecked:
            log.warning("tool_keywords_unchecked", tool_name=tool_name, keywords=standard.unchecked[:_MAX_LOGGED])

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments, or a `ToolError` that names the wrong ones. What it is given stays as it is."""
        try:
            if self._validator.is_valid(arguments):
                return arguments
        except ValueError:
            pass  # not JSON, which `plain` puts right
        try:
            return repaired(arguments, self._validator.iter_errors)
        except ValueError as error:
            raise ToolError(f"Invalid arguments: {error}") from None

    async def prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """`check` in the form of `Tool.prepare`."""
        return self.check(arguments)


def repaired(arguments: dict[str, Any], errors_in: Callable[[Any], Iterable[ValidationError]]) -> dict[str, Any]:
    """A valid copy, or a `ValueError` that names the wrong arguments."""
    copy: dict[str, Any] = plain(arguments)
    for _ in range(_MAX_ROUNDS):
        errors = itertools.islice(errors_in(copy), _MAX_FIXES)
        fixes = {path: value for error in errors for path, value in _fixes_for(error).items()}
        if not fixes:
            break
        _apply(fixes, copy)
    if text := "; ".join(itertools.islice(_error_messages(errors_in(copy)), _MAX_ERRORS)):
        raise ValueError(text)
    return copy


def _branches(error: ValidationError) -> list[list[ValidationError]]:
    """The errors of each alternative of a union."""
    if isinstance(error.kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
        return error.kind.context
    return []


def _fixes_for(error: ValidationError) -> _Fixes:
    """New values by path; none unless there is exactly one way to repair the error."""
    path = tuple(error.instance_path)
    if not path and not _branches(error):
        return {}
    if error.instance is None:
        return {path: _DROP} if isinstance(path[-1], str) else {}
    ways = [{path: value} for value in _readings(error)]
    for branch in _branches(error):
        fixes = [_fixes_for(inner) for inner in branch]
        if all(fixes):
            ways.append({path: value for fix in fixes for path, value in fix.items()})
    return ways[0] if ways and all(way == ways[0] for way in ways) else {}


def _readings(error: ValidationError) -> list[Any]:
    """What the value may have meant, of all that the failed keyword accepts."""
    value = error.instance
    match error.kind:
        case ValidationErrorKind.Type(types=names):
            accepted = {*names, "integer"} if "number" in names else names
            return [other for other in _respellings(value) if _TYPE_NAMES.get(type(other), "string") in accepted]
        case ValidationErrorKind.Enum(options=options):
            others = [_folded(other) for other in (value, *_respellings(value))]
            return [option for option in options if _folded(option) in others]
    return []


def _respellings(value: Any) -> list[Any]:
    if type(value) is int:
        return [str(value)]
    if not isinstance(value, str):
        return []
    if value in _PYTHON_WORDS:
        return [_PYTHON_WORDS[value]]
    try:
        parsed = parse_json(value.encode())
    except msgspec.DecodeError:
        return []
    return [int(parsed) if isinstance(parsed, float) and parsed.is_integer() and abs(parsed) < 2**53 else parsed]


def _folded(value: Any) -> tuple[type, Any]:
    """The type keeps `true` apart from 1."""
    return type(value), value.casefold() if isinstance(value, str) else value


def _apply(fixes: _Fixes, arguments: dict[str, Any]) -> None:
    for (*parents, last), value in fixes.items():
        # A path spells odd keys such as "" and "00" ambiguously. Where it leads astray, the error stays.
        with contextlib.suppress(LookupError, TypeError):
            holder: Any = arguments
            for step in parents:
                holder = holder[_as_key(holder, step)]
            key = _as_key(holder, last)
            if isinstance(holder[key], dict | list):
                continue
            if value is _DROP:
                del holder[key]
            else:
                holder[key] = value


def _as_key(holder: Any, step: str | int) -> str | int:
    """An error's path gives a key made of digits as a number."""
    return str(step) if isinstance(holder, dict) else step


def _error_messages(errors: Iterable[ValidationError]) -> Iterator[str]:
    for error in errors:
        branches = _branches(error)
        meant = [branch for branch in branches if not any(_is_other_type(inner, error) for inner in branch)]
        if len(meant) == 1:
            yield from _error_messages(meant[0])
            continue
        reasons = dict.fromkeys([inner.message for branch in meant or branches for inner in branch[:1]])
        message = cut(", and ".join(reasons) or error.message, 400)
        yield f"{_format_path(error.instance_path)}: {message}" if error.instance_path else message


def _is_other_type(inner: ValidationError, union: ValidationError) -> bool:
    return isinstance(inner.kind, ValidationErrorKind.Type) and inner.instance_path == union.instance_path


def _format_path(path: Iterable[str | int]) -> str:
    return cut("".join([f"[{step}]" if isinstance(step, int) else f".{step}" for step in path]).removeprefix("."), 200)
