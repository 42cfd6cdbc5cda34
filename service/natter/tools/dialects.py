"""Reads the dialects of JSON Schema that servers send, and gives a schema that the validator can compile."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from natter.agent.text import cut, plain

Schema = dict[str, Any]

_HOLD_ONE = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "contentSchema", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_HOLD_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_MAP = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_MAY_REFUSE_NULL = ("$ref", "allOf", "anyOf", "oneOf", "not", "const")
_REFERENCES = ("$ref", "$dynamicRef")
_TYPES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean", "list": "array", "dict": "object"}

_ESCAPE = r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPu]\{[^}]*\}|\\u[0-9a-fA-F]{4}|\\k<\w+>|\\."
_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*\]|{_ESCAPE}|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SHORTHAND = re.compile(r"\\[dDsSwWpP]")


class NormalisedSchema:
    """`schema` is a copy that `validator` was compiled from. `unchecked` names the keywords that had to go.

    Taking a keyword away only ever lets more through. Raises `ValueError` if even that leaves no schema.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema: Schema = plain(schema)
        self.unchecked: list[str] = []
        self._loosened: list[Schema] = []
        for node in subschemas(self.schema):
            if node is not self.schema:
                _allow_null(node)
            self._repair_patterns(node)
        try:
            self.validator = compile_schema(self.schema)
        except ValueError:
            self._repair()
            self.validator = compile_schema(self.schema)
        if self._loosened:
            self._relax_negations()
            self.validator = compile_schema(self.schema)

    def _repair(self) -> None:
        for node in subschemas(self.schema):
            _upgrade(node)
            for key in [key for key in node if key not in _REFERENCES]:
                self._drop_if_broken(node, key)
        # Each reference is tried with the others taken out, so that a bad one does not condemn them.
        nodes = list(subschemas(self.schema))
        references = [(node, key, node.pop(key)) for node in nodes for key in _REFERENCES if key in node]
        resolved = [self._resolves(key, reference) for _, key, reference in references]
        for (node, key, reference), resolves in zip(references, resolved, strict=True):
            node[key] = reference
            if not resolves:
                self._drop(node, key)

    def _resolves(self, key: str, reference: Any) -> bool:
        if isinstance(reference, str) and reference.startswith("#/"):
            return isinstance(target_of(self.schema, reference), dict | bool)
        return _compiles({**self.schema, key: reference})

    def _drop_if_broken(self, node: Schema, key: str) -> None:
        value = node[key]
        if key in _HOLD_MAP and isinstance(value, dict):
            for name, child in value.items():
                if not isinstance(child, dict) and not _compiles({key: {name: child}}):
                    value[name] = {}
                    self._note(node, f"{key}.{name}", child)
            return
        if key in _HOLD_ONE and isinstance(value, dict):
            return
        if key in _HOLD_LIST and isinstance(value, list):
            value = [{} if isinstance(child, dict) else child for child in value]  # they get their own turn
        if not _compiles({key: value}):
            self._drop(node, key)

    def _repair_patterns(self, node: Schema) -> None:
        if isinstance(pattern := node.get("pattern"), str):
            if (usable := _usable(pattern)) is None:
                self._drop(node, "pattern")
                node["description"] = f"{node.get('description') or ''} Must match {pattern}".lstrip()
            else:
                node["pattern"] = usable
        if isinstance(by_pattern := node.get("patternProperties"), dict):
            for pattern in list(by_pattern):
                child = by_pattern.pop(pattern)
                if (usable := _usable(pattern)) is None:
                    self._note(node, "patternProperties", pattern)
                    node.pop("additionalProperties", None)  # it would now apply to the names that match
                else:
                    by_pattern[usable] = child

    def _relax_negations(self) -> None:
        """Beneath these keywords, a schema that accepts too much would refuse good arguments."""
        loosened = {id(node) for node in self._loosened}
        for node in list(subschemas(self.schema)):
            for key in ("not", "if", "oneOf", "maxContains", "unevaluatedProperties", "unevaluatedItems"):
                if key not in node:
                    continue
                scope: Schema = {key: node[key]} if key in ("not", "if", "oneOf") else node
                if any(id(inner) in loosened for inner in subschemas(scope, self.schema)):
                    value = node.pop(key)
                    loosened.add(id(node))
                    if key == "oneOf" and "anyOf" not in node:
                        node["anyOf"] = value

    def _drop(self, node: Schema, key: str) -> None:
        self._note(node, key, node.pop(key))

    def _note(self, node: Schema, key: str, value: Any) -> None:
        self._loosened.append(node)
        self.unchecked.append(cut(f"{key}: {value}", 200))


def subschemas(schema: Schema, root: Schema | None = None) -> Iterator[Schema]:
    """The schema and all that it holds or points to, once each. The caller may change the one that it is given."""
    waiting: list[Any] = [schema]
    seen: dict[int, Schema] = {}
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node
        for key, value in node.items():
            if key in _HOLD_MAP and isinstance(value, dict):
                waiting += value.values()
            elif key in _HOLD_ONE or key in _HOLD_LIST:
                waiting += value if isinstance(value, list) else [value]
            elif key == "$ref" and isinstance(value, str) and value.startswith("#/"):
                waiting.append(target_of(root or schema, value))


def target_of(root: Schema, reference: str) -> Any:
    found: Any = root
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found
    return None


def compile_schema(schema: Schema, mask: str | None = "the value", **options: Any) -> "jsonschema_rs.Validator":
    """Fetches no other document. `mask` stands for the value in errors. Raises `ValueError`, with one line."""
    try:
        return jsonschema_rs.validator_for(schema, offline=True, mask=mask, **options)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(cut(str(error).partition("\n")[0], 300)) from None


def _compiles(schema: Schema) -> bool:
    try:
        compile_schema(schema)
    except ValueError:
        return False
    return True


def _allow_null(node: Schema) -> None:
    """Spells out OpenAPI's `nullable` and Swagger's `x-nullable`."""
    if True not in [node.pop(key) for key in ("nullable", "x-nullable") if key in node]:
        return
    if "type" in node:
        types = node["type"] if isinstance(node["type"], list) else [node["type"]]
        node["type"] = types if "null" in types else [*types, "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    if others := {key: node.pop(key) for key in _MAY_REFUSE_NULL if key in node}:
        node["anyOf"] = [others, {"type": "null"}]


def _upgrade(node: Schema) -> None:
    """Puts the keywords of drafts 3 to 2019-09, and common slips, as draft 2020-12 has them."""
    node.pop("$schema", None)
    if isinstance(identifier := node.get("$id"), str) and identifier.startswith("#"):
        del node["$id"]
        if not identifier.startswith("#/") and identifier != "#":
            node["$anchor"] = identifier[1:]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if "divisibleBy" in node:
        node["multipleOf"] = node.pop("divisibleBy")
    types: list[Any] = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "any" in types:
        del node["type"]
    elif types and all(isinstance(name, str) for name in types):
        types = list(dict.fromkeys([_TYPES.get(name.lower(), name.lower()) for name in types]))
        node["type"] = types if len(types) > 1 else types[0]
    _upgrade_required(node)


def _upgrade_required(node: Schema) -> None:
    """Draft 3 has `required: true` on the property itself."""
    if isinstance(node.get("required"), bool | None):
        node.pop("required", None)
    properties, names = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(names, list) and all(isinstance(name, str) for name in names):
        marked = [name for name, one in properties.items() if isinstance(one, dict) and one.get("required") is True]
        if names or marked:
            node["required"] = list(dict.fromkeys([*names, *marked]))


def _usable(pattern: str) -> str | None:
    """The pattern as the validator reads it, or None. To the validator, `\\<` and `\\>` are word boundaries."""
    if not re.search(r"\\[<>]", pattern) and _compiles({"pattern": pattern}):
        return pattern
    strict = "".join(map(_strict_token, _TOKEN.findall(pattern)))
    return strict if _compiles({"pattern": strict}) else None


def _strict_token(token: str) -> str:
    """JavaScript without its `u` flag reads as a literal much that stricter engines refuse."""
    if token in ("{", "}", "]"):
        return f"\\{token}"
    if token in ("[^]", "[]"):
        return r"[\s\S]" if token == "[^]" else r"[^\s\S]"
    if not token.startswith("[") or len(token) == 1:
        return {r"\Z": "$", r"\z": "$", r"\A": "^"}.get(token) or _strict_escape(token)  # anchors outside JavaScript
    inner = _CLASS_TOKEN.findall(token[1:-1])
    for index, part in enumerate(inner):
        if part == "[" or (part == "-" and any(map(_SHORTHAND.match, inner[max(index - 1, 0) : index + 2]))):
            inner[index] = f"\\{part}"
    return f"[{''.join(map(_strict_escape, inner))}]"


def _strict_escape(token: str) -> str:
    if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", token):
        return bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be")
    # A letter stays escaped: in another dialect, `\h` or `\Q` has a meaning that must not be guessed.
    needless = len(token) == 2 and token[0] == "\\" and not re.match(r"[A-Za-z0-9^$\\.*+?()[\]{}|/-]", token[1])
    return token[1] if needless else token
