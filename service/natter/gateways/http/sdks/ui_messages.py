"""A thread's history as the AI SDK's UI messages, with the IDs and parts that its streams gave them."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.messages import AssistantMessage, Content, Text, ToolCall, ToolMessage, UserMessage, text_of
from natter.client.client import Client
from natter.gateways.http.sdks.transcript import (
    Record,
    Wait,
    is_aside,
    is_denial,
    part_to_show,
    prompt_id,
    question_of,
    reached,
    read_back,
    results_in,
    said_in,
    waits_for_user,
)
from natter.protocol.responses import PendingApproval


class Page(Struct):
    """Oldest first. If there are earlier messages, pass `before` to get them."""

    messages: list[dict[str, Any]]
    before: str | None


def answer_id(question_id: str) -> str:
    return f"{question_id}-answer"


def call_for(wait: Wait) -> ToolCall:
    """A tool's question is shown as the call of a frontend tool."""
    if question := question_of(wait):
        return ToolCall(prompt_id(wait), "natter_question", msgspec.to_builtins(question))
    return ToolCall(wait.call_id, wait.tool_name, wait.arguments)


def outcome_of(result: ToolMessage) -> tuple[str, dict[str, Any]]:
    """A finished tool part's state and fields. Text that is a JSON object or array is parsed."""
    text = text_of(result.content)
    if result.is_error:
        return "output-error", {"errorText": text}
    if not all(isinstance(part, Text) for part in result.content):
        return "output-available", {"output": [_part(part) for part in result.content]}
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return "output-available", {"output": msgspec.json.decode(text, type=dict | list)}
    return "output-available", {"output": text}


async def read_page(client: Client, before: str | None, limit: int) -> Page:
    """`limit` counts exchanges, so that no page starts within an answer."""
    counted = itertools.count(1)
    records = await read_back(client, lambda record: record.starts_exchange and next(counted) == limit, before)
    has_more = records and records[0].parent_id and (await client.history(before=records[0].entry_id, limit=1)).entries
    waits = {key: wait for key, wait in waits_for_user(await client.state()).items() if not (before and is_aside(key))}
    return Page(_messages(records, waits), records[0].entry_id if has_more else None)


def _messages(records: Sequence[Record], waits: Mapping[str, Wait]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    results, current_id = results_in(records), ""
    for record in records:
        message = record.message
        if record.starts_exchange or not current_id:
            current_id = answer_id(record.id)
        if isinstance(message, UserMessage):
            messages.append({"id": record.id, "role": "user", "parts": [_part(part) for part in message.content]})
        elif isinstance(message, AssistantMessage):
            if not messages or messages[-1]["id"] != current_id:
                messages.append({"id": current_id, "role": "assistant", "parts": []})
            calls = reached(message.calls, results, waits)
            messages[-1]["parts"] += [
                {"type": "step-start"},
                *({"type": kind, "text": text, "state": "done"} for kind, text in said_in(message).items() if text),
                *(_tool_part(call, results.get(call.id), waits.get(call.id)) for call in calls),
            ]
    if messages and (asides := [_tool_part(call_for(waits[key]), None, waits[key]) for key in waits if is_aside(key)]):
        messages[-1]["parts"] += [{"type": "step-start"}, *asides] if messages[-1]["role"] == "assistant" else []
    return messages


def _part(part: Content) -> dict[str, Any]:
    if isinstance(shown := part_to_show(part), str):
        return {"type": "text", "text": shown}
    url, media_type, filename = shown
    return {"type": "file", "mediaType": media_type, "url": url} | ({"filename": filename} if filename else {})


def _tool_part(call: ToolCall, result: ToolMessage | None, wait: Wait | None) -> dict[str, Any]:
    part = {"type": f"tool-{call.name}", "toolCallId": call.id, "input": call.arguments, "providerExecuted": True}
    if isinstance(wait, PendingApproval):
        approval = {"id": call.id} | ({"requestReason": wait.reason} if wait.reason else {})
        return part | {"state": "approval-requested", "approval": approval, "input": wait.arguments}
    if wait or not result:
        return part | {"state": "input-available", "providerExecuted": not wait}
    if is_denial(result):
        return part | {"state": "output-denied", "approval": {"id": call.id, "approved": False}}
    state, fields = outcome_of(result)
    return part | {"state": state, **fields}
