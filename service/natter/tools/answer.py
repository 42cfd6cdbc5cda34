"""The schema of a structured answer: reads a model's answer against it, and offers it as a tool."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import jsonschema_rs
import msgspec

from natter.agent.errors import ToolError
from natter.agent.text import cut, parse_json, plain
from natter.agent.tool import FINAL_ANSWER, Tool, ToolContext, ToolResult
from natter.tools.dialects import Schema, compile_schema, subschemas, target_of
from natter.tools.schema import repaired

_DESCRIPTION = (
    "Gives the user your final answer, which must be in this form and not in text. "
    "Call it alone and last, once you have all that you need."
)
_VALUE = "value"
_AT_THE_TOP = ("$schema", "$id", "$defs", "definitions")
_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)

# Any sender may bring a schema, and a few lines of one can keep a validator busy for years.
_MAX_STEPS = 200_000
_STEPS_FOR_A_PATTERN = 50
_MAX_PATTERNS = 32
_PATTERN_LIMITS = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000, size_limit=1 << 20)
_OF_UNKNOWN_COST = ("$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems")


class AnswerSchema:
    """Raises `ValueError` for what is no JSON Schema, or could not be checked in full.

    Providers take only objects, so in `schema` any other answer is the property `value` of one.
    """

    def __init__(self, given: Schema) -> None:
        _check_keywords(given)
        self._is_wrapped = given.get("type", "object" if "properties" in given else None) != "object"
        self.schema = _wrapped(given) if self._is_wrapped else {**given, "type": "object"}
        self._validator = compile_schema(self.schema, validate_formats=True, pattern_options=_PATTERN_LIMITS)
        parameters = {"properties": {}, **self.schema}
        self.tool = Tool(FINAL_ANSWER, _DESCRIPTION, parameters, _deliver, self._prepare, "Answer", read_only=True)

    def from_arguments(self, arguments: dict[str, Any]) -> Any:
        """The data, repaired as a tool's arguments are. Raises `ValueError` with all that is wrong."""
        checked = repaired(arguments, self._errors)
        return checked[_VALUE] if self._is_wrapped else checked

    def from_text(self, text: str) -> Any:
        """Likewise, for JSON that may stand in a code block or between sentences."""
        value = _json_in(text)
        if not self._is_wrapped:
            if not isinstance(value, dict):
                raise ValueError("it is not a JSON object")
            return self.from_arguments(value)
        if isinstance(value, dict) and list(value) == [_VALUE]:
            with contextlib.suppress(ValueError):
                return self.from_arguments(value)
        return self.from_arguments({_VALUE: value})

    def as_text(self, data: Any) -> str:
        """What `from_text` reads back as this data."""
        return msgspec.json.encode({_VALUE: data} if self._is_wrapped else data).decode()

    async def _prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return repaired(arguments, self._errors)
        except ValueError as error:
            raise ToolError(f"Invalid arguments: {error}") from None

    def _errors(self, value: dict[str, Any]) -> Iterator[jsonschema_rs.ValidationError]:
        _check_cost(self.schema, value)
        return self._validator.iter_errors(value)


def answer_schema(given: Schema) -> AnswerSchema:
    """The same object for the same schema, as providers know a tool by its identity."""
    return _compiled(msgspec.json.encode(given))


@functools.lru_cache(maxsize=64)
def _compiled(encoded: bytes) -> AnswerSchema:
    return AnswerSchema(parse_json(encoded))


async def _deliver(_: dict[str, Any], __: ToolContext) -> ToolResult:
    return ToolResult.text("The answer is in the right form.", terminate=True)


def _json_in(text: str) -> Any:
    candidates = [text, *_FENCED.findall(text)[-1:]]
    spans = sorted((text.find(first), text.rfind(last) + 1) for first, last in ("{}", "[]") if first in text)
    for candidate in (*candidates, *(text[start:end] for start, end in spans[:1])):
        with contextlib.suppress(msgspec.DecodeError):
            return parse_json(candidate.encode())
    raise ValueError("it is not JSON")


def _wrapped(given: Schema) -> Schema:
    inner: Schema = plain(given)
    for node in list(subschemas(inner)):
        if "$ref" in node and not node["$ref"].startswith(("#/$defs/", "#/definitions/")):
            node["$ref"] = f"#/properties/{_VALUE}{node['$ref'][1:]}"
    top = {key: inner.pop(key) for key in _AT_THE_TOP if key in inner}
    return top | {"type": "object", "properties": {_VALUE: inner}, "required": [_VALUE], "additionalProperties": False}


def _check_keywords(schema: Schema) -> None:
    patterns = 0
    for node in subschemas(schema):
        if unknown := [key for key in _OF_UNKNOWN_COST if key in node]:
            raise ValueError(f"{unknown[0]} is not supported")
        if node is not schema and ("$id" in node or "id" in node):  # it would change what references mean
            raise ValueError("an $id below the top is not supported")
        reference = str(node.get("$ref", "#"))
        if not (re.match(r"#(/|\Z)", reference) and isinstance(target_of(schema, reference), dict | bool)):
            raise ValueError(f"the $ref {cut(reference, 100)!r} is not a path in the schema, such as #/$defs/Wine")
        by_name = node.get("patternProperties")
        patterns += ("pattern" in node) + (len(by_name) if isinstance(by_name, dict) else 0)
    if patterns > _MAX_PATTERNS:
        raise ValueError(f"it has more than {_MAX_PATTERNS} patterns")


def _check_cost(schema: Schema, data: Any) -> None:
    """Goes through every pair of a subschema and a value that the validator might, and gives up in its place."""
    waiting, steps = [(schema, data)], 0
    while waiting:
        node, value = waiting.pop()
        pairs = list(_applied(schema, node, value))
        keys = len(value) if isinstance(value, dict) else 0
        patterns = ("pattern" in node and isinstance(value, str)) + keys * len(node.get("patternProperties", ()))
        if (steps := steps + 1 + len(pairs) + patterns * _STEPS_FOR_A_PATTERN) > _MAX_STEPS:
            raise ValueError("it would take too long to check against this schema")
        waiting += [pair for pair in pairs if isinstance(pair[0], dict)]


def _applied(root: Schema, node: Schema, value: Any) -> Iterator[tuple[Any, Any]]:
    if "$ref" in node:
        yield target_of(root, node["$ref"]), value
    for child in _held(node, "allOf", "anyOf", "oneOf", "not", "if", "then", "else"):
        yield child, value
    if isinstance(value, list):
        for child in _held(node, "items", "prefixItems", "additionalItems", "contains"):
            yield from ((child, item) for item in value)
    elif isinstance(value, dict):
        for child in (*node.get("dependentSchemas", {}).values(), *node.get("dependencies", {}).values()):
            yield child, value
        for name, item in value.items():
            yield node.get("properties", {}).get(name, node.get("additionalProperties")), item
            yield from ((child, item) for child in node.get("patternProperties", {}).values())
            yield from ((child, name) for child in _held(node, "propertyNames"))


def _held(node: Schema, *keys: str) -> Iterator[Any]:
    for key in filter(node.__contains__, keys):
        yield from node[key] if isinstance(node[key], list) else [node[key]]
