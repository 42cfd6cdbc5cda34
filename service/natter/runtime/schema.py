"""JSON Schema made from the types that natter reads and writes with."""

from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.events import AnyEvent, Reply
from natter.protocol import responses
from natter.protocol.inputs import Command
from natter.protocol.parser import Address, NativeMessage
from natter.runtime.views import About, Page, ThreadPage

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_QUERIES: dict[str, tuple[type[Struct] | None, type[Struct]]] = {
    "History": (Page, responses.History),
    "State": (About, responses.SessionState),
    "Stats": (About, responses.Stats),
    "Schedules": (About, responses.Schedules),
    "Threads": (ThreadPage, responses.Threads),
    "Memory": (None, responses.MemoryList),
}

Schema = dict[str, Any]


def schema_of(kind: Any, title: str) -> Schema:
    """A document whose root is this type."""
    [root], definitions = msgspec.json.schema_components([kind])
    return _document(title, definitions.pop(root["$ref"].rpartition("/")[2]), definitions)


def protocol_schema() -> Schema:
    """The root takes any message of the protocol. Each kind has a definition to refer to."""
    named: dict[str, Any] = {"Message": NativeMessage, "Command": Command, "Event": AnyEvent, "Reply": Reply}
    for name, (request, response) in _QUERIES.items():
        named |= ({f"{name}Request": request} if request else {}) | {f"{name}Response": response}
    named["ErrorResponse"] = responses.ApiError
    (address, *schemas), definitions = msgspec.json.schema_components([Address, *named.values()])
    shared = definitions.pop(address["$ref"].rpartition("/")[2])["properties"]
    for one in (schemas[0], *schemas[1]["anyOf"]):
        definition = definitions[one["$ref"].rpartition("/")[2]]
        definition["properties"] = shared | definition["properties"]
    for name, schema in zip(named, schemas, strict=True):
        assert schema.get("$ref") == f"#/$defs/{name}" or name not in definitions, name
        definitions.setdefault(name, schema)
    definitions["NativeMessage"]["anyOf"] = [{"required": ["content"]}, {"required": ["text"]}]
    root = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in named if not name.endswith("Request")]}
    return _document("natter's protocol", root, definitions)


def _document(title: str, root: Schema, definitions: Schema) -> Schema:
    public = {name.lstrip("_"): schema for name, schema in definitions.items()}
    assert len(public) == len(definitions)
    document: Schema = _portable({"$schema": _DIALECT, **root, "title": title, "$defs": public})
    return document


def _portable(value: Any) -> Any:
    """JSON Schema's patterns are JavaScript's, and `discriminator` is OpenAPI's, which strict validators refuse."""
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(pattern := value.get("pattern"), str):
        value = value | {"pattern": pattern.replace(r"\A", "^").replace(r"\Z", "$")}
    if isinstance(reference := value.get("$ref"), str):
        value = value | {"$ref": reference.replace("/_", "/")}
    return {key: _portable(item) for key, item in value.items() if key != "discriminator"}
