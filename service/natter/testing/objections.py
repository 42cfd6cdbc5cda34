"""What real providers refuse in a chat-completions request, and how they count it."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from natter.agent.messages import image_type

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_IMAGE_TOKENS = 800


def objection_to(request: Any) -> str | None:
    """Why a strict provider would answer 400, if it would."""
    try:
        return next(_objections(request), None)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return f"malformed request: {error!r}"


def count_tokens(request: dict[str, Any]) -> int:
    """About a token for 4 characters, and a flat rate for an image."""
    characters = len(json.dumps(request["tools"])) if "tools" in request else 0
    for message in request["messages"]:
        characters += sum(len(part["text"]) if "text" in part else 4 * _IMAGE_TOKENS for part in _parts(message))
        characters += sum(len(json.dumps(call["function"])) for call in message.get("tool_calls", ()))
    return (characters + 3) // 4


def _objections(request: dict[str, Any]) -> Iterator[str]:
    if not request["messages"]:
        yield "messages is empty"
    if request.get("tools") == []:
        yield "tools is an empty array"
    functions = [tool["function"] for tool in request.get("tools", ())]
    if len({function["name"] for function in functions}) < len(functions):
        yield "tool names must be unique"
    for function in functions:
        yield from _to_name(function["name"])
        yield from _to_schema(function["parameters"])
    yield from _to_pairing(request["messages"])
    for message in request["messages"]:
        yield from _to_message(message)


def _to_name(name: str) -> Iterator[str]:
    if not _TOOL_NAME.fullmatch(name):
        yield f"invalid tool name {name!r}"


def _to_schema(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if schema.get("type") == "object" and "properties" not in schema:
        yield "object schema missing properties"
    if schema.get("type") == "array" and "items" not in schema:
        yield "array schema missing items"
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in (*named, *schema.get("anyOf", ()), schema.get("items")):
        yield from _to_schema(child)


def _to_pairing(messages: list[dict[str, Any]]) -> Iterator[str]:
    seen: set[str] = set()
    unanswered: set[str] = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                yield "a tool message does not follow its call"
            unanswered.discard(message["tool_call_id"])
        elif unanswered:
            yield "a tool call is not followed by its result"
        for call in message.get("tool_calls", ()):
            if not call["id"] or call["id"] in seen:
                yield "tool call IDs must be present and unique"
            seen.add(call["id"])
            unanswered.add(call["id"])


def _to_message(message: dict[str, Any]) -> Iterator[str]:
    role, parts = message["role"], _parts(message)
    if not (parts or message.get("tool_calls")) or any(part.get("text") == "" for part in parts):
        yield f"empty {role} message"
    for url in [part["image_url"]["url"] for part in parts if part["type"] != "text"]:
        if role != "user":
            yield f"an image in a {role} message"
        if url.startswith("data:") and not image_type(base64.b64decode(url.partition(",")[2][:24])):
            yield "invalid image data"
    for call in message.get("tool_calls", ()):
        yield from _to_name(call["function"]["name"])
        if not isinstance(json.loads(call["function"]["arguments"]), dict):
            yield "tool call arguments must be a JSON object"


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
