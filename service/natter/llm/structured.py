"""Structured answers: whether a provider can hold an answer to a schema, and the form of the schema that it takes."""

import collections
import dataclasses
import hashlib
import re

from natter.agent.model import ModelRequest
from natter.llm.api import Api, encode
from natter.llm.schemas import Schema, inlined, moved_to_a_note

_MAX_REMEMBERED = 1024
_ABOUT_THE_FORMAT = re.compile(
    r"schema|grammar|response.?format|(text|output|output_config)[._]format|structured.output|json.mode|mime.type",
    re.IGNORECASE,
)
_OLDER_CLAUDE = re.compile(r"claude-3|claude-[a-z]+-4(?![-.]([5-9]|\d\d)(?!\d))")  # before 4.5
_OLDER_GPT = re.compile(r"gpt-3|gpt-4(?![o.])")
# With tools, these refuse a format, or apply it from the first token so that no call can be written.
_ONLY_WITHOUT_TOOLS = ("gemini", "mistral", "ollama", "llama.cpp", "vllm", "lmstudio")
_REQUIRE_EVERY_PROPERTY = ("openai", "azure", "groq", "openrouter")
_SHOW_THE_SCHEMA = ("openai", "azure", "anthropic")  # A mere grammar tells the model nothing of what is wanted.


class OutputFormats:
    """Puts the schema of an answer into one API's requests, and remembers the schemas that the server refused."""

    def __init__(self, api: Api) -> None:
        self._settings, self._provider = api.settings, api.dialect.name
        self._refused: collections.deque[bytes] = collections.deque(maxlen=_MAX_REMEMBERED)

    def native(self, schema: Schema, *, with_tools: bool) -> Schema | None:
        """The schema as the provider takes it, or None if the provider cannot hold an answer to it."""
        if not self._is_supported(with_tools) or _digest(schema, with_tools) in self._refused:
            return None
        top = inlined(schema)
        if top.get("type") != "object":
            return None
        try:
            return _closed(top, all_required=self._provider in _REQUIRE_EVERY_PROPERTY)
        except _TooOpen:
            return None

    def applied(self, request: ModelRequest, *, natively: bool = True) -> ModelRequest:
        """The request as it is sent. A schema that the provider will not show the model goes into the prompt."""
        if request.output_schema is None:
            return request
        native = self.native(request.output_schema, with_tools=bool(request.tools)) if natively else None
        prompt = request.system_prompt
        if native is None or self._provider not in _SHOW_THE_SCHEMA:
            schema = encode(request.output_schema).decode()
            prompt = f"{prompt}\n\nGive your final answer as JSON alone, fitting this JSON Schema: {schema}".lstrip()
        return dataclasses.replace(request, system_prompt=prompt, output_schema=native)

    def note_refused(self, request: ModelRequest) -> None:
        """Takes a request that was answered only once its format was left out."""
        self._refused.append(_digest(request.output_schema, bool(request.tools)))

    def _is_supported(self, with_tools: bool) -> bool:
        settings = self._settings
        if settings.structured_output != "auto":
            return settings.structured_output == "native"
        if settings.api == "anthropic":
            return self._provider == "anthropic" and not _OLDER_CLAUDE.search(settings.model)
        if self._provider in ("openai", "azure"):
            return not _OLDER_GPT.search(settings.model)
        return settings.api == "openai" and self._provider in _ONLY_WITHOUT_TOOLS and not with_tools


def blames_format(complaint: str) -> bool:
    """Whether a refusal may be about the format of the answer."""
    return bool(_ABOUT_THE_FORMAT.search(complaint))


class _TooOpen(Exception):
    """Closing the schema would rule out answers that its author wants, or demand values that the model must invent."""


def _closed(schema: Schema, *, all_required: bool) -> Schema:
    """Constrained output wants a type for each value and a name for each property."""
    result = moved_to_a_note(schema, ["default", "minimum", "maximum"])
    if "anyOf" in result:
        result.pop("type", None)
        return result | {"anyOf": [_closed(part, all_required=all_required) for part in result["anyOf"]]}
    types = _types(result)
    if not types:
        raise _TooOpen
    if "array" in types:
        result["items"] = _closed(result.get("items", {}), all_required=all_required)
    if "object" in types:
        properties, others = result.get("properties", {}), result.get("additionalProperties", True)
        if isinstance(others, dict) or (others and not properties):  # a map, or the place where a schema recurs
            raise _TooOpen
        if all_required:
            if not all(name in result.get("required", ()) or _has_a_blank(each) for name, each in properties.items()):
                raise _TooOpen
            result["required"] = list(properties)
        result["properties"] = {name: _closed(each, all_required=all_required) for name, each in properties.items()}
        result["additionalProperties"] = False
    return result


def _has_a_blank(schema: Schema) -> bool:
    """Whether there is a value to give in place of leaving the property out."""
    return "default" in schema or any("null" in _types(part) for part in (schema, *schema.get("anyOf", ())))


def _types(schema: Schema) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def _digest(schema: Schema | None, with_tools: bool) -> bytes:
    return hashlib.sha256(encode([schema, with_tools])).digest()
