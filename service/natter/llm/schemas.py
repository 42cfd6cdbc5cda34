"""A tool's schema as providers accept it. Arguments are still checked against the original."""

from typing import Any

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "enum", "not", "$ref")


def acceptable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """A plain object at the top, with `properties` on every object and `items` on every array."""
    top = {key: value for key, value in schema.items() if key not in _REFUSED_AT_THE_TOP} | {"type": "object"}
    for branch, binding in _branches(schema):
        top["properties"] = _field(branch, "properties", dict) | _field(top, "properties", dict)
        if binding and (required := [name for name in _field(branch, "required", list) if isinstance(name, str)]):
            top["required"] = list(dict.fromkeys([*top.get("required", ()), *required]))
    completed: dict[str, Any] = _completed(top)
    return completed


def _branches(schema: dict[str, Any]) -> list[tuple[dict[str, Any], bool]]:
    """The schemas that the top one is made of, and whether each must hold."""
    branches = [(branch, key == "allOf") for key in _COMBINATORS for branch in schema.get(key, ())]
    if "$ref" in schema:
        branches.append((schema, True))
    return [(_resolved(branch, schema), binding) for branch, binding in branches if isinstance(branch, dict)]


def _resolved(branch: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    match str(branch.get("$ref")).split("/"):
        case ["#", "$defs" | "definitions" as section, name] if isinstance(_field(root, section, dict).get(name), dict):
            return dict(root[section][name])
    return branch


def _field(schema: dict[str, Any], key: str, kind: type) -> Any:
    """Empty if it is of another type, as it may be where a validator does not look."""
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _completed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_completed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            result[key] = {name: _completed(child) for name, child in value.items()}
        elif key in _CHILDREN:
            result[key] = _completed(value)
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "object" in types:
        result.setdefault("properties", {})
    if "array" in types:
        result.setdefault("items", {})
    return result
