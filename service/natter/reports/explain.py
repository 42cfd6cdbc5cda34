"""Puts the request behind a reply together again, from the journal and the stored version of the prompt."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.messages import PERSON, AssistantMessage, File, Image, Message, ModelMessage, for_model
from natter.agent.model import ThinkingLevel
from natter.agent.state import Joined, Prepared
from natter.agent.text import cut
from natter.conversation.files import read_attachment
from natter.conversation.prompts import Prompt, ToolDefinition
from natter.reports.timeline import Step
from natter.session.branch import Branch
from natter.session.entries import AgentChange, Entry, Leaf, MessageEntry, RequestInfo
from natter.session.journal import Item, Replied, ends_run
from natter.session.tree import Tree

_CHANGES = {
    "system_prompt": "A `before_request` hook changed the system prompt. The change is not stored.",
    "messages": "A `before_request` hook changed the messages. The change is not stored.",
    "payload": "An `edit_payload` hook was given the provider's request, and what it changed is not stored.",
}


class ExplainedRequest(Struct):
    """Model call number `turn` of the run's `turns`. Images and files are named, and their bytes left out."""

    turn: int
    turns: int
    agent: str
    model: str
    thinking_level: ThinkingLevel | None
    version: str
    system_prompt: str | None
    tools: list[ToolDefinition]
    messages: list[Message]


class Explanation(Struct):
    """`caveats` say what the model got that is not shown. A run that called no model has no `request`."""

    sender_id: str
    thread_id: str
    run_id: str
    request: ExplainedRequest | None
    steps: list[Step]
    caveats: list[str]


class ModelCall(Struct):
    """What the journal had when a request was sent."""

    info: RequestInfo
    leaf_id: str | None
    prepared: str | None
    client_tools: list[dict[str, Any]]


class StoredRun(Struct):
    """`ids` are all that name it: those of the run, its inputs, its entries and its reply."""

    id: str
    ids: set[str]
    calls: list[ModelCall] = []


def runs_in(items: Sequence[Item]) -> list[StoredRun]:
    runs: list[StoredRun] = []
    first: Joined | None = None
    leaf_id = prepared = None
    client_tools: list[dict[str, Any]] = []
    for item in items:
        match item:
            case Joined():
                if not first:
                    first, prepared, client_tools = item, None, []
                    runs.append(StoredRun(item.run_id, {item.run_id}))
                runs[-1].ids |= {item.input_id} | (
                    {leaf_id} if leaf_id and not (item.is_command or item.cause) else set()
                )
                client_tools = item.client_tools or client_tools
            case Prepared():
                prepared = item.system_prompt
            case AgentChange():
                prepared = None
            case MessageEntry(message=AssistantMessage() as message) if first and message.api != PERSON:
                info = replace(item.request or RequestInfo(), model=message.model)
                runs[-1].calls.append(ModelCall(info, item.parent_id, prepared, client_tools))
            case Replied() if first and ends_run(item, first):
                if item.request and item.request.version:  # the call that failed
                    runs[-1].calls.append(ModelCall(item.request, leaf_id, prepared, client_tools))
                runs[-1].ids.add(item.reply.id)
                first = None
        if isinstance(item, Entry):
            leaf_id = item.target_id if isinstance(item, Leaf) else item.id
            if first:
                runs[-1].ids.add(item.id)
    return runs


def find_run(items: Sequence[Item], wanted: str | None) -> StoredRun:
    """Raises `AgentError`."""
    for run in reversed(runs_in(items)):
        if wanted is None or wanted in run.ids:
            return run
    what = "no run" if wanted is None else f"no run with the reply, entry or message {cut(wanted, 100)!r}"
    raise AgentError("not_found", f"this thread has {what}")


def rebuild(run: StoredRun, turn: int, prompt: Prompt | None, tree: Tree) -> tuple[ExplainedRequest, list[str]]:
    """The request, and the caveats. `prompt` is the one that its version names."""
    call = run.calls[turn - 1]
    info, caveats = call.info, [_CHANGES[what] for what in call.info.changed if what in _CHANGES]
    if not prompt:
        caveats.append("The system prompt and the tools of this request are not stored.")
    own = {tool.name: tool for tool in (prompt.tools if prompt else ())}
    tools = [own[name] for name in (own if info.tools is None else info.tools) if name in own]
    known = {read_attachment.name: msgspec.convert(read_attachment, ToolDefinition, from_attributes=True)}
    known |= {tool.name: tool for tool in msgspec.convert(call.client_tools, list[ToolDefinition])}
    tools += [known[name] for name in info.other_tools if name in known]
    if unknown := [name for name in info.other_tools if name not in known]:
        caveats.append(f"These tools were made for this request alone, and are not stored: {', '.join(unknown)}.")
    if info.memories:
        caveats.append("The sender's memories went before the messages. They are not stored with each request.")
    if others := [str(number) for number, one in enumerate(run.calls, 1) if _differs(one, call)]:
        caveats.append(f"The prompt, the tools or the hooks' changes were different in turn {', '.join(others)}.")
    messages: list[Message] = [_without_bytes(one) for one in for_model(Branch.along(tree.path(call.leaf_id)).messages)]
    system_prompt = call.prepared if call.prepared is not None else prompt.system_prompt if prompt else None
    facts = turn, len(run.calls), info.agent, info.model, info.thinking_level, info.version
    return ExplainedRequest(*facts, system_prompt, tools, messages), caveats


def _differs(one: ModelCall, other: ModelCall) -> bool:
    return (replace(one.info, model=""), one.prepared) != (replace(other.info, model=""), other.prepared)


def _without_bytes(message: ModelMessage) -> ModelMessage:
    if isinstance(message, AssistantMessage):
        return message
    content = [
        part.as_text() if isinstance(part, File) else Image(_address(part.url)) if isinstance(part, Image) else part
        for part in message.content
    ]
    return replace(message, content=content)


def _address(url: str) -> str:
    return url if url.startswith(("http://", "https://")) else "data:"
