"""Puts what an input says before the guards, before any of it is stored or acted on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.errors import AgentError, Blocked
from natter.agent.guards import checked
from natter.agent.hooks import HookChain, RunInfo
from natter.agent.messages import (
    AssistantMessage,
    Content,
    CustomMessage,
    File,
    Image,
    Text,
    ToolMessage,
    is_blank,
    text_of,
)
from natter.agent.text import parse_json
from natter.conversation.commands import appended_message, result_content
from natter.conversation.moment import chosen_metadata
from natter.conversation.setup import Setup
from natter.protocol.inputs import Append, Approve, Compact, GiveFeedback, Input, Resolve, Schedule, SetLabel, SetName

_TEXT_FIELD: dict[type, str] = {
    Approve: "reason",
    Compact: "instructions",
    Schedule: "content",
    GiveFeedback: "comment",
    SetLabel: "label",
    SetName: "name",
}
_DEFINITIONS = ("client_tools", "output_schema")


def has_guards(hooks: HookChain) -> bool:
    return "check_input" in hooks or "check_output" in hooks


async def screen(setup: Setup, hooks: HookChain, sender_id: str, one: Input) -> bool:
    """Leaves in the input what the guards let through, and says if that is all of it. Raises `AgentError` to refuse it.

    A message whose content is still in the inbox is passed over, and has to come here again once it is fetched.
    """
    info = RunInfo(sender_id, "", [one.id], one.metadata or {}, one.thread_id)
    before = one.message, one.command
    if not one.from_operator and (chosen := chosen_metadata(setup.settings, info.metadata)):
        await _screen_definition(hooks, info, "metadata", msgspec.json.encode(chosen).decode())
    if one.command:
        await _screen_command(setup, hooks, info, one)
    elif one.message and "check_input" in hooks:
        message = await checked("check_input", hooks, info, one.message)
        if message is not one.message:
            _check_not_empty(message.content)
        for field in _DEFINITIONS:
            await _screen_definition(hooks, info, field, getattr(one, field))
        one.message = message
    return (one.message, one.command) == before


def input_guards(setup: Setup) -> list[HookChain]:
    """Of all agents."""
    return [hooks for hooks in dict.fromkeys(agent.hooks for agent in setup.agents.values()) if "check_input" in hooks]


async def may_be_kept(setup: Setup, sender_id: str, one: Input) -> bool:
    """Whether no agent's guards would take anything out of the input."""
    if one.error or not (one.command or one.message):
        return False
    try:
        return all([await screen(setup, hooks, sender_id, one) for hooks in input_guards(setup)])
    except AgentError:
        return False


async def _screen_command(setup: Setup, hooks: HookChain, info: RunInfo, one: Input) -> None:
    async def from_sender(kind: str, content: Sequence[Content]) -> Sequence[Content]:
        if one.from_operator:
            return content
        return (await checked("check_input", hooks, info, CustomMessage(kind, content))).content

    match command := one.command:
        case Resolve():
            given = await setup.files.read(info.sender_id, result_content(command.content))
            result = ToolMessage(command.call_id, "", await from_sender("resolve", given), command.is_error)
            result = await checked("check_output", hooks, info, result)  # it is stored before its run goes on
            if list(result.content) != list(given):
                one.command = replace(command, content=_as_resolved(result.content, command.content))
        case Append() if not (command.role == "note" and one.from_operator):
            message = written = appended_message(command)
            if isinstance(message, AssistantMessage):
                message = replace(message, content=await from_sender("append", [Text(text_of(message.content))]))
                message = await checked("check_output", hooks, info, message)
            else:
                message = await checked("check_input", hooks, info, message)
            if message != written:
                one.command = replace(command, content=_as_sent(message.content))
        case Struct() if (field := _TEXT_FIELD.get(type(command))) and (text := getattr(command, field)):
            content = await from_sender(str(command.__struct_config__.tag), [Text(text)])
            one.command = replace(command, **{field: text_of(content)})


async def _screen_definition(hooks: HookChain, info: RunInfo, field: str, definition: object) -> None:
    """The model reads its names and descriptions. They cannot be masked, as the frontend relies on them."""
    if definition:
        message = CustomMessage(field, [Text("\n".join(_strings(definition)))])
        if await checked("check_input", hooks, info, message) != message:
            raise Blocked(f"`{field}` holds text that is not allowed")


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings(item)


def _check_not_empty(content: Sequence[object]) -> None:
    if is_blank(content):
        raise Blocked("a guard left nothing of the message")


def _as_resolved(content: Sequence[Content], original: object) -> object:
    """An object stays one if it can, as it may be the answer to a tool server's form."""
    if isinstance(original, dict):
        with contextlib.suppress(msgspec.DecodeError):
            return parse_json(text_of(content).encode())
    return _as_sent(content)


def _as_sent(content: Sequence[object]) -> list[Any]:
    """The parts as a command has them. Of a file, only the text that the guards have left can be given."""
    content = [Text(part.text) if isinstance(part, File) else part for part in content]
    _check_not_empty(content)
    return [
        {"type": "image_url", "image_url": part.url} if isinstance(part, Image) else msgspec.to_builtins(part)
        for part in content
    ]
