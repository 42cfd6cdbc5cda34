"""Reads and shapes a list of messages."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from natter.agent.messages import (
    AssistantMessage,
    CustomMessage,
    Message,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from natter.agent.text import plain

M = TypeVar("M", bound=Message)


def last_batch(messages: Sequence[Message]) -> tuple[AssistantMessage | None, list[ToolMessage]]:
    """The assistant message and the results that the history ends with, if it ends that way."""
    results: list[ToolMessage] = []
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return message, results[::-1]
        if not isinstance(message, ToolMessage):
            break
        results.append(message)
    return None, []


def open_calls(messages: Sequence[Message]) -> list[ToolCall]:
    assistant, results = last_batch(messages)
    if assistant is None:
        return []
    answered = {result.call_id for result in results}
    return [call for call in assistant.calls if call.id not in answered]


def last_prompts(messages: Sequence[Message]) -> list[int]:
    """Where the messages stand that the model was given since it last finished an answer."""
    found = []
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, UserMessage | CustomMessage):
            found.append(index)
        elif isinstance(message, AssistantMessage) and not message.calls and not message.is_empty:
            break
    return found[::-1]


def since_last_prompt(messages: Sequence[Message]) -> Sequence[Message]:
    """The model's messages and the results that the history ends with."""
    start = len(messages)
    while start and isinstance(messages[start - 1], AssistantMessage | ToolMessage):
        start -= 1
    return messages[start:]


def for_model(messages: Sequence[Message]) -> list[ModelMessage]:
    return [
        UserMessage(message.content) if type(message) is CustomMessage else message  # type: ignore[misc]
        for message in messages
        if type(message) is not CustomMessage or message.content
    ]


def paired(messages: Sequence[Message]) -> list[Message]:
    """Mends a history that was pruned or written by hand: each call gets its result next, and no result is alone."""
    results = {message.call_id: message for message in messages if isinstance(message, ToolMessage)}
    mended: list[Message] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            mended += [message, *(results.get(call.id) or _missing(call) for call in message.calls)]
        elif not isinstance(message, ToolMessage):
            mended.append(message)
    return mended


def _missing(call: ToolCall) -> ToolMessage:
    return ToolMessage(call.id, call.name, [Text("[The result is no longer available.]")])


def storable(message: M) -> M:
    """A copy of a message from users' code that will read back the same, or a `ValueError`."""
    try:
        fields = msgspec.to_builtins(message, enc_hook=repr, str_keys=True)
        checked: M = msgspec.convert(plain(fields), Message)
    except (TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"not a valid message: {error}") from None
    return checked


def visible(message: M, show_reasoning: bool) -> M:
    """The message as frontends may see it."""
    if not isinstance(message, AssistantMessage):
        return message
    if message.replay is None and all(_is_public(part) for part in message.content):
        return message
    content = [
        part if isinstance(part, Text) else replace(part, replay=None)
        for part in message.content
        if show_reasoning or not isinstance(part, Reasoning)
    ]
    return replace(message, content=content, replay=None)


def _is_public(part: Text | Reasoning | ToolCall) -> bool:
    return isinstance(part, Text) or (isinstance(part, ToolCall) and part.replay is None)
