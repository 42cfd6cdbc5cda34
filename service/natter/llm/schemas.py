"""A tool's schema as providers accept it. Arguments are still checked against the original.

A rule that cannot be sent as a keyword goes into the description, where the model still reads it.
"""

import hashlib
import json
import math
import re
import urllib.parse
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal

Schema = dict[str, Any]
SchemaForm = Literal["full", "grammar", "plain"]
"""Draft 2020-12; what llama.cpp can make a grammar of; and what Gemini takes and Ollama passes on."""

_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_LISTS = ("prefixItems", *_COMBINATORS)
_CHILDREN = (
    "items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties",
    "not", "if", "then", "else",
)  # fmt: skip
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IDENTIFIERS = ("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary")
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "enum", "const", "not", "$ref")

_PLAIN = ("type", "description", "enum", "items", "anyOf", "properties", "required")
_KEPT = {"plain": _PLAIN, "grammar": (*_PLAIN, "additionalProperties", "default", "minimum", "maximum")}
_NOT_WORTH_A_NOTE = ("title", "$comment", "discriminator", *_DEFINITIONS)
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}

_MAX_DEPTH = 32
_MAX_COPIES = 200  # references that each use the next twice would otherwise grow without bound
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[\w.-]+")
# Unicode classes, back-references, lookaround and named groups: each provider's engine lacks some of them.
_UNPORTABLE = re.compile(r"\\[0-9pPkAZ]|\(\?[^:]")
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def acceptable_schema(schema: Schema, form: SchemaForm = "full") -> Schema:
    """A plain object at the top, with `properties` on every object and `items` on every array."""
    rewritten = _Rewriter(schema, keeps_references=form == "full").rewrite(schema, ("#",), 0)
    top = _one_object(rewritten, rewritten, ())
    return top if form == "full" else _reduced(top, form, is_top=True)


def inlined(schema: Schema) -> Schema:
    """In the form "grammar", but with whatever is at the top left there."""
    return _reduced(_Rewriter(schema, keeps_references=False).rewrite(schema, ("#",), 0), "grammar")


def acceptable_argument(name: str) -> str:
    """Claude refuses names such as `$filter` and `ids[]`. The digest keeps their stand-ins apart."""
    if _ARGUMENT_NAME.fullmatch(name):
        return name
    readable = "_".join(_ARGUMENT_NAME.findall(name))[:57]
    return f"{readable}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def with_acceptable_arguments(top: Schema) -> tuple[Schema, dict[str, str]]:
    """Takes an acceptable schema. Also returns the true name of each argument that it renamed."""
    renamed = {sent: name for name in top["properties"] if (sent := acceptable_argument(name)) != name}
    if not renamed:
        return top, {}
    properties = {
        (sent := acceptable_argument(name)): _noted(child, {"title": name}) if sent in renamed else child
        for name, child in top["properties"].items()
    }
    required = [acceptable_argument(name) for name in top.get("required", ())]
    return top | {"properties": properties, "required": required}, renamed


def is_simple(schema: Schema) -> bool:
    """Whether it has only plainly named strings, numbers and booleans, with no further rules."""
    return schema.keys() <= {"type", "title", "description", "properties", "required", "additionalProperties"} and all(
        _ARGUMENT_NAME.fullmatch(name)
        and isinstance(child, dict)
        and child.get("type") in _TYPE_NAMES.values()
        and child.keys() <= {"type", "title", "description", "default"}
        for name, child in _field(schema, "properties", dict).items()
    )


class _Rewriter:
    """Rewrites any draft as 2020-12. Any reference but a plain one to a definition is replaced by its target."""

    def __init__(self, root: Schema, *, keeps_references: bool) -> None:
        self._root = root
        self._keeps_references = keeps_references
        self._copies = 0

    def rewrite(self, schema: Any, within: tuple[str, ...], depth: int) -> Any:
        """`within` holds the references that led here."""
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        if depth > _MAX_DEPTH:
            return _outline(schema)
        result = _modern(schema)
        for key, value in list(result.items()):
            if key in _DEFINITIONS and (depth or not self._keeps_references):
                del result[key]
            elif key in _MAPS:
                result[key] = {name: self.rewrite(child, within, depth + 1) for name, child in value.items()}
            elif key in _LISTS:
                result[key] = [self.rewrite(child, within, depth + 1) for child in value]
            elif key in _CHILDREN:
                result[key] = self.rewrite(value, within, depth + 1)
        for key in _REFERENCES:
            if key in result:
                result = _merged(self._followed(str(result.pop(key)), within, depth), result)
        return _completed(_with_portable_patterns(result))

    def _followed(self, reference: str, within: tuple[str, ...], depth: int) -> Schema:
        target = _target(reference, self._root)
        if target and self._keeps_references and _DEFINITION.fullmatch(reference):
            return {"$ref": reference}
        if reference in within:
            return _described(_outline(target), "(Nested: it has the same form as the value of its kind around it.)")
        if self._copies >= _MAX_COPIES:
            return _outline(target)
        self._copies += 1
        copy: Schema = self.rewrite(target, (*within, reference), depth + 1)
        return copy


def _target(reference: str, root: Schema) -> Schema:
    """Empty, which allows any value, if there is none."""
    document, _, fragment = urllib.parse.unquote(reference).partition("#")
    found: Any = _named(root, document) if document else root
    if fragment and not fragment.startswith("/"):
        return _named(found, fragment)
    for step in fragment.split("/")[1:]:
        children = {str(index): child for index, child in enumerate(found)} if isinstance(found, list) else found
        found = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return found if isinstance(found, dict) else {}


def _named(root: Schema, name: str) -> Schema:
    for schema in _objects(root):
        if any(re.search(rf"(^|[#/]){re.escape(name)}#?$", _field(schema, key, str)) for key in _IDENTIFIERS[1:]):
            return schema
    return {}


def _objects(root: Schema) -> Iterator[Schema]:
    waiting: list[Any] = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _modern(schema: Schema) -> Schema:
    """A copy with the older drafts' spellings changed, and without what is malformed where no validator looked."""
    result = {key: value for key, value in schema.items() if key not in _IDENTIFIERS and _is_well_formed(key, value)}
    if isinstance(result.get("items"), list):
        positions, result["items"] = result["items"], result.pop("additionalItems", {})
        result |= {"prefixItems": positions} if positions else {}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(result.get(exclusive), bool) and result.pop(exclusive) and bound in result:
            result[exclusive] = result.pop(bound)
    if "required" in result:
        result["required"] = _unique(name for name in result["required"] if isinstance(name, str))
    return result


def _is_well_formed(key: str, value: Any) -> bool:
    if key in _MAPS:
        return isinstance(value, dict)
    if key in _LISTS or key == "required":
        return isinstance(value, list) and (bool(value) or key == "required")
    if key == "type":
        return all(isinstance(name, str) for name in (value if isinstance(value, list) else [value]))
    if isinstance(value, float):
        return math.isfinite(value)  # JSON would have null for it
    return value is not None or key in ("default", "const")


def _with_portable_patterns(schema: Schema) -> Schema:
    if "pattern" in schema and not _is_portable(schema["pattern"]):
        schema = moved_to_a_note(schema, ["pattern"])
    if not all(map(_is_portable, schema.get("patternProperties", ()))):
        # Without the patterns, the other rule would forbid the very properties that they allow.
        schema = moved_to_a_note(schema, ["patternProperties", "additionalProperties"])
    return schema


def _is_portable(pattern: Any) -> bool:
    if not isinstance(pattern, str) or _UNPORTABLE.search(pattern):
        return False
    try:
        with warnings.catch_warnings(action="error"):  # of what engines read differently, such as [[:alpha:]]
            re.compile(pattern)
    except (re.error, Warning, OverflowError, RecursionError):
        return False
    return True


def _completed(schema: Schema) -> Schema:
    types = _types(schema)
    if "object" in types:
        schema.setdefault("properties", {})
    if positions := schema.get("prefixItems"):
        if schema.get("items") is False:
            schema.setdefault("maxItems", len(positions))
        if schema.get("items") is False or schema.get("maxItems") == len(positions):
            schema["items"] = _either(positions)  # for those that read only this keyword
    if "array" in types:
        schema.setdefault("items", {})
    return schema


def _one_object(schema: Schema, root: Schema, within: tuple[str, ...]) -> Schema:
    """The schemas that the top one is made of, joined. An argument that alternatives differ on takes either form."""

    def parts(key: str) -> list[Schema]:
        return [_one_object(part, root, within) for part in schema.get(key, ()) if isinstance(part, dict)]

    top = {key: value for key, value in schema.items() if key not in _REFUSED_AT_THE_TOP}
    top = top | {"type": "object", "properties": top.get("properties", {})}
    binding, alternatives = parts("allOf"), parts("anyOf") + parts("oneOf")
    if "$ref" in schema and schema["$ref"] not in within and len(within) < 4:
        binding.append(_one_object(_target(schema["$ref"], root), root, (*within, schema["$ref"])))
    for part in binding:
        top = _merged({key: part[key] for key in ("description", "properties", "required") if key in part}, top)
    forms: dict[str, list[Any]] = {}
    for part in alternatives:
        for name, child in part["properties"].items():
            forms.setdefault(name, []).append(child)
    top["properties"] = {name: _either(children) for name, children in forms.items()} | top["properties"]
    if len(alternatives) > 1 and any(part.get("required") for part in alternatives):
        top = _noted(top, {"anyOf": [_condition(part) for part in alternatives]})
    return top


def _condition(alternative: Schema) -> Schema:
    """What tells an alternative from the others."""
    children = {name: child for name, child in alternative["properties"].items() if isinstance(child, dict)}
    tags = {name: {key: child[key]} for name, child in children.items() for key in ("const", "enum") if key in child}
    return ({"properties": tags} if tags else {}) | {"required": alternative.get("required", [])}


def _reduced(schema: Any, form: SchemaForm, *, is_top: bool = False) -> Schema:
    """Takes a rewritten schema with no references, and keeps only the keywords of the form."""
    result = _joined(schema)
    if "const" in result:
        result["enum"] = [result.pop("const")]
    if "type" not in result and "anyOf" not in result and (implied := _implied_type(result)):
        result = _completed(result | {"type": implied})
    if form == "plain":
        result = _with_one_type(result)
    elif not is_top and result.get("properties") == {}:
        result.setdefault("additionalProperties", True)  # or the grammar allows only {}

    noted = [key for key in result if key not in _KEPT[form]]
    if form == "plain" and not all(isinstance(value, str) and value for value in _field(result, "enum", list)):
        noted.append("enum")
    for key in list(noted):
        if key in _NOT_WORTH_A_NOTE or (key == "additionalProperties" and isinstance(result[key], bool)):
            del result[key]
    result = moved_to_a_note(result, noted)

    if "properties" in result:
        children = result["properties"].items()
        result["properties"] = {name: _reduced(child, form) for name, child in children if child is not False}
    if "required" in result:
        result["required"] = [name for name in result["required"] if name in result.get("properties", ())]
    if "anyOf" in result:
        result["anyOf"] = [_reduced(child, form) for child in result["anyOf"]]
    if "items" in result:
        result["items"] = _reduced(result["items"], form)
    if isinstance(others := result.get("additionalProperties"), dict):
        result["additionalProperties"] = _reduced(others, form) or True
    return result


def _joined(schema: Any) -> Schema:
    """A copy whose only combinator is `anyOf`, with more than one alternative."""
    result = dict(schema) if isinstance(schema, dict) else {}
    for part in result.pop("allOf", ()):
        result = _merged(_joined(part), result)
    if "anyOf" not in result and "oneOf" in result:
        result["anyOf"] = result.pop("oneOf")
    # Zod writes "may be absent" as an alternative that nothing matches.
    alternatives = [part for part in result.pop("anyOf", ()) if part not in (False, {"not": {}})]
    if len(alternatives) == 1:
        return _merged(_joined(alternatives[0]), result)
    if alternatives and result.get("properties"):  # They only add conditions, and would hide the properties.
        return _noted(result, {"anyOf": alternatives})
    return result | {"anyOf": alternatives} if alternatives else result


def _with_one_type(schema: Schema) -> Schema:
    """Null becomes a note, and several other types become alternatives."""
    null = {"type": "null"}
    if null in schema.get("anyOf", ()):
        others = [part for part in schema["anyOf"] if part != null]
        schema = _joined(schema | {"anyOf": others, "nullable": True})
    if not isinstance(schema.get("type"), list):
        return schema
    types = [name for name in schema["type"] if name != "null"] or ["null"]
    if types != schema["type"]:
        schema |= {"nullable": True}
        if "enum" in schema:
            schema["enum"] = [value for value in _field(schema, "enum", list) if value is not None]
    if len(types) == 1:
        return schema | {"type": types[0]}
    del schema["type"]
    own = {"array": ("items",), "object": ("properties", "required")}
    parts = [{"type": name} | {key: schema.pop(key) for key in own.get(name, ()) if key in schema} for name in types]
    return {"anyOf": parts} | schema


def _implied_type(schema: Schema) -> str | None:
    if "properties" in schema or "items" in schema:
        return "object" if "properties" in schema else "array"
    names = {_TYPE_NAMES.get(type(value)) for value in _field(schema, "enum", list)}
    return names.pop() if len(names) == 1 else None


def _merged(base: Schema, schema: Schema) -> Schema:
    """Both at once, as near as one schema can say. Where they differ, `schema` holds."""
    result = base | schema
    if "properties" in base and "properties" in schema:
        result["properties"] = base["properties"] | schema["properties"]
        for name, child in base["properties"].items():
            if isinstance(child, dict) and isinstance(other := schema["properties"].get(name), dict):
                result["properties"][name] = _merged(child, other)
    if "required" in base and "required" in schema:
        result["required"] = _unique([*schema["required"], *base["required"]])
    if schema.get("items") == {} and "items" in base:
        result["items"] = base["items"]
    if "description" in base and base["description"] != result["description"]:
        result = _described(result, _field(base, "description", str))
    return result


def _either(schemas: list[Any]) -> Any:
    unique = _unique(schemas)
    return unique[0] if len(unique) == 1 else {"anyOf": unique}


def _unique(values: Iterable[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _outline(schema: Schema) -> Schema:
    return _completed(_modern({key: schema[key] for key in ("type", "description") if key in schema}))


def moved_to_a_note(schema: Schema, keys: list[str]) -> Schema:
    rest = {key: value for key, value in schema.items() if key not in keys}
    return _noted(rest, {key: schema[key] for key in keys if key in schema})


def _noted(schema: Any, rules: Schema) -> Schema:
    # A pattern is given as it is, since JSON would double its backslashes.
    spelt = {
        key: value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in rules.items()
    }
    note = "; ".join(f"{key}: {value}" for key, value in spelt.items())
    schema = schema if isinstance(schema, dict) else {}
    return _described(schema, f"({note})") if note else schema


def _described(schema: Schema, text: str) -> Schema:
    return schema | {"description": f"{_field(schema, 'description', str)} {text}".strip()}


def _types(schema: Schema) -> list[Any]:
    return _field(schema, "type", list) or [schema.get("type")]


def _field(schema: Schema, key: str, kind: type) -> Any:
    """Empty if it is of another type, as it may be where a validator does not look."""
    return schema[key] if isinstance(schema.get(key), kind) else kind()
