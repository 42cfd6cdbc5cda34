"""What commands do to a session. Each stages its change and returns what it has to report."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET

from natter.agent.calls import checked_arguments
from natter.agent.errors import AgentError, ToolError
from natter.agent.events import (
    Cause,
    MessageEnd,
    MessageStart,
    ModelUpdate,
    SessionTree,
    ThinkingLevelUpdate,
    ToolsUpdate,
)
from natter.agent.messages import (
    PERSON,
    AssistantMessage,
    Content,
    CustomMessage,
    Message,
    Text,
    ToolMessage,
    Usage,
    UserMessage,
    text_of,
)
from natter.agent.run import Ending
from natter.agent.state import ApprovalAsked, ApprovalDecided, CallResumed, Joined, ResultDelivered
from natter.agent.text import cut
from natter.conversation.audit import authority_of
from natter.conversation.job import Job, joined
from natter.conversation.resuming import checked_answer
from natter.conversation.schedules import Scheduler
from natter.conversation.setup import Setup, offered_tools
from natter.conversation.waits import MAX_TEXT_CHARS, Waits, not_waiting
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import (
    Append,
    Approve,
    Configure,
    Forget,
    GiveFeedback,
    Input,
    Pause,
    Resolve,
    Schedule,
    SetLabel,
    SetName,
    Unpause,
    Unschedule,
)
from natter.protocol.parser import inline_content
from natter.session.branch import message_in
from natter.session.entries import (
    FEEDBACK,
    NOTE,
    ActiveToolsChange,
    Custom,
    Feedback,
    Label,
    Leaf,
    MessageEntry,
    ModelChange,
    SessionInfo,
    ThinkingLevelChange,
)
from natter.session.journal import PauseChanged
from natter.session.session import Session

Result = dict[str, Any]

_NOTE_INTRO = Text("[A note from the operator. The user cannot see it.]\n")


async def carry_out(setup: Setup, writer: SessionWriter, waits: Waits, one: Input) -> Result | None:
    """Raises `AgentError` to refuse the command."""
    session, sent_at = writer.session, min(one.first_arrived / 1e9, time.time())
    scheduler = Scheduler(setup, session, one.metadata, by_sender=not one.from_operator)
    match command := one.command:
        case Approve():
            waits.expire(sent_at)  # the command may have overtaken the timer
            return await _approve(setup, writer, waits, one, command)
        case Resolve():
            waits.expire(sent_at)
            return _resolve(setup, session, one, command)
        case Schedule():
            return scheduler.schedule(command, sent_at)
        case Unschedule():
            scheduler.remove(command.schedule_id)
        case Pause() | Unpause():
            if session.state.paused != (paused := isinstance(command, Pause)):
                setup.require_format_2(session.state, "`pause`")
                session.stage(PauseChanged(paused))
            return {"paused": paused}
        case Forget():
            return await setup.memories.carry_out(writer.name.sender_id, command)
        case Configure():
            return _configure(setup, writer, command)
        case SetLabel():
            return await _set_label(writer, command)
        case GiveFeedback():
            return await _give_feedback(session, command)
        case SetName():
            session.add(SessionInfo, _short("name", command.name))
            return {"name": session.state.name}
    return None


async def _approve(setup: Setup, writer: SessionWriter, waits: Waits, one: Input, command: Approve) -> Result:
    call_id, session = command.call_id, writer.session
    if not (shown := session.state.calls_with(call_id).shown.get(call_id)):
        raise not_waiting(call_id, "approval")
    if shown.operator and not one.from_operator:
        raise AgentError("invalid_message", "only an operator may decide this call")
    arguments = None
    if command.approved and command.arguments not in (None, shown.arguments):
        if not one.from_operator:
            raise AgentError(
                "invalid_message", "`arguments` differ from those of the request; allow it as it is, or deny it"
            )
        setup.require_format_2(session.state, "a correction")
        arguments = await _corrected(setup, shown, command.arguments)
    calls = session.state.calls_with(call_id)
    if call_id in calls.asked:
        by = _short("by", command.by) or "operator" if one.from_operator else writer.name.sender_id
        decision = ApprovalDecided(call_id, command.approved, cut(command.reason or "", MAX_TEXT_CHARS), by, arguments)
        waits.decide(decision, authority_of(one), "approved" if command.approved else "denied")
    if not (first := calls.decided.get(call_id)):
        raise not_waiting(call_id, "approval")
    if first.approved and command.approved and first.arguments != arguments:
        raise AgentError("invalid_message", "the call has already been approved, with other `arguments`")
    return {"call_id": call_id, "approved": first.approved}


async def _corrected(setup: Setup, shown: ApprovalAsked, arguments: object) -> dict[str, Any]:
    tool = next((tool for tool in setup.agent.toolbox.tools if tool.name == shown.tool_name), None)
    if tool is None:
        raise AgentError("busy", f"the tool {shown.tool_name!r} is not available to check `arguments`")
    if not isinstance(arguments, dict):
        raise AgentError("invalid_message", "`arguments` must be an object")
    try:
        return await checked_arguments(tool, arguments)
    except ToolError as error:
        raise AgentError("invalid_message", f"`arguments`: {error}") from None


def _resolve(setup: Setup, session: Session, one: Input, command: Resolve) -> Result:
    call_id, run = command.call_id, session.state.run
    calls = session.state.calls_with(call_id)
    wait, may_resolve_any = calls.awaited.get(call_id), one.from_operator or "resolve" in setup.settings.chat_commands
    # A quick backend can deliver the result before natter has the tool's word that it comes later.
    is_early = may_resolve_any and run is not None and call_id in run.started and call_id not in run.finished
    if call_id in calls.delivered or call_id in calls.resumed or not (wait or is_early):
        raise not_waiting(call_id, "a result")
    if wait and wait.waits_for in ("result", "helper") and not may_resolve_any:
        raise AgentError("invalid_message", "only an operator may resolve this call")
    setup.require_format_2(session.state, "`resolve`")
    if wait and wait.question:
        session.stage(CallResumed(call_id, checked_answer(wait.question, command.content)))
    else:
        session.stage(ResultDelivered(call_id, result_content(command.content), command.is_error))
    return {"call_id": call_id}


def result_content(content: object) -> list[Content]:
    """Text, or parts as in a message. The model reads any other value as JSON."""
    with contextlib.suppress(ValueError):
        if parts := inline_content(content, with_files=True):
            return parts
    return [Text("(no output)" if content in (None, "") else msgspec.json.encode(content).decode())]


def appended_message(command: Append) -> Message:
    """Raises `AgentError` for content that cannot be used."""
    try:
        content = inline_content(command.content)
    except ValueError as error:
        raise AgentError("invalid_message", cut(str(error), 500)) from None
    text = [part for part in content if isinstance(part, Text)]
    _short("by", command.by)
    if not content or (command.role != "user" and len(text) < len(content)):
        raise AgentError("invalid_message", "`content` is empty, or has an image and is not the user's")
    if command.role == "note":
        return CustomMessage(NOTE, [_NOTE_INTRO, *text], {"by": command.by} if command.by else None)
    return UserMessage(content) if command.role == "user" else AssistantMessage(text, "end_turn", Usage(), PERSON)


class AppendJob(Job):
    """`append` takes its turn, as a message cannot go between a call and its result."""

    def __init__(self, setup: Setup, writer: SessionWriter, one: Input) -> None:
        super().__init__(setup, writer, "", [joined("", one)])
        assert isinstance(one.command, Append)
        self._message = appended_message(one.command)
        self._by = one.command.by if one.from_operator else writer.name.sender_id

    async def perform(self) -> Ending:
        await self.session.close_open_calls()
        return Ending()

    def finish(self, ending: Ending) -> None:
        if ending.status == "ok":
            ending = Ending(result={"entry_id": self._append()})
        self.writer.answer(self.inputs, ending)

    def _append(self) -> str:
        session, writer, message = self.session, self.writer, self._message
        if isinstance(message, CustomMessage):
            return session.add_message(message).id
        entry = session.add(MessageEntry, message, None, self._by)
        writer.emit(MessageStart(entry.id, message.role))
        writer.emit(MessageEnd(entry.id, message.role, message))
        if isinstance(message, AssistantMessage):
            said, result = [Text(text_of(message.content))], {"by": self._by} if self._by else None
            ending = Ending("ok", said, "end_turn", result=result, source=session.state.branch.messages[-1])
            writer.answer([Joined("", entry.id, 0, cause=Cause("append", self.input_ids[0]))], ending)
        return entry.id


def reset(writer: SessionWriter) -> Result:
    """The sender's choice of model, thinking level and tools carries over."""
    session = writer.session
    old, previous = session.state.branch, session.state.leaf_id
    session.add(Leaf, None)
    if old.model:
        session.add(ModelChange, old.model)
    if old.thinking_level:
        session.add(ThinkingLevelChange, old.thinking_level)
    if old.active_tools is not None:
        session.add(ActiveToolsChange, old.active_tools)
    writer.emit(SessionTree(session.state.leaf_id, previous))
    return {"previous_leaf_id": previous}


def _configure(setup: Setup, writer: SessionWriter, command: Configure) -> Result:
    _check_among("model", [command.model] if command.model is not None else [], list(setup.models))
    _check_among(
        "thinking_level", [command.thinking_level] if command.thinking_level else [], setup.settings.thinking_levels
    )
    session = writer.session
    own_tools = setup.agent_of(session.state.branch).toolbox.tools
    _check_among("tools", command.tools or [], [tool.name for tool in own_tools])
    if command.model is not None:
        session.add(ModelChange, command.model)
        writer.emit(ModelUpdate(command.model))
    if command.thinking_level:
        session.add(ThinkingLevelChange, command.thinking_level)
        writer.emit(ThinkingLevelUpdate(command.thinking_level))
    branch = session.state.branch
    if command.tools is not UNSET:
        session.add(ActiveToolsChange, command.tools and sorted(set(command.tools)))
        writer.emit(ToolsUpdate([tool.name for tool in offered_tools(setup, branch)]))
    return {
        "model": setup.model_name(branch),
        "thinking_level": branch.thinking_level,
        "tools": branch.active_tools,
    }


async def _set_label(writer: SessionWriter, command: SetLabel) -> Result:
    session, label = writer.session, _short("label", command.label)
    if command.entry_id not in session.state.branch.entry_ids:
        (await session.tree()).get(command.entry_id)  # raises `not_found`
    session.add(Label, command.entry_id, label)
    return {"entry_id": command.entry_id, "label": label or None}


async def _give_feedback(session: Session, command: GiveFeedback) -> Result:
    feedback = Feedback(command.entry_id, command.score, _short("comment", command.comment) if command.score else "")
    branch = session.state.branch
    rated = dict(zip(branch.entry_ids, branch.messages, strict=True)).get(command.entry_id)
    rated = rated or message_in((await session.tree()).get(command.entry_id))
    if not isinstance(rated, AssistantMessage | ToolMessage):  # a tool that ends the run gives the answer
        raise AgentError("invalid_message", "`entry_id` is not that of an answer; take it from a reply")
    data: Result = msgspec.to_builtins(feedback)
    session.add(Custom, FEEDBACK, data)
    return dict(data)


def _short(field: str, text: str | None) -> str:
    if text and len(text) > MAX_TEXT_CHARS:
        raise AgentError("too_large", f"`{field}` has more than {MAX_TEXT_CHARS} characters")
    return (text or "").strip()


def _check_among(field: str, chosen: Sequence[str], allowed: Sequence[str]) -> None:
    for name in chosen:
        if name not in allowed:
            choice = cut(", ".join(allowed), 2000)
            raise AgentError("invalid_message", f"`{field}`: {cut(name, 100)!r} is not among: {choice}")
