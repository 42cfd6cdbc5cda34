"""The commands that take effect at once. Each stages its change and returns what it has to report."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET

from natter.agent.errors import AgentError
from natter.agent.events import ModelUpdate, SessionTree, ThinkingLevelUpdate, ToolsUpdate
from natter.agent.text import cut
from natter.conversation.approvals import decide, expire
from natter.conversation.audit import Actor
from natter.conversation.setup import Setup, offered_tools
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Approve, Configure, SetLabel, SetName
from natter.session.entries import ActiveToolsChange, Label, Leaf, ModelChange, SessionInfo, ThinkingLevelChange

Result = dict[str, Any]

_MAX_TEXT_CHARS = 1000  # of a name, a label or a reason


def approve(writer: SessionWriter, command: Approve, arrived_ns: int, by: Actor) -> Result:
    run = writer.session.state.run
    shown = run and run.shown.get(command.call_id)
    if shown and command.approved and command.arguments not in (None, shown.arguments):
        raise AgentError(
            "invalid_message", "`arguments` differ from those of the request; allow it as it is, or deny it"
        )
    if run and (asked := run.asked.get(command.call_id)):
        # After a restart, the command can get here before the run has seen that its time is up.
        if min(arrived_ns / 1e9, time.time()) > asked.expires:
            expire(writer, run, command.call_id)
        else:
            reason, outcome = cut(command.reason or "", _MAX_TEXT_CHARS), "approved" if command.approved else "denied"
            decide(writer, run, command.call_id, command.approved, reason, by, outcome)
    if not run or command.call_id not in run.decided:
        raise AgentError("not_found", f"no call {cut(command.call_id, 100)!r} is waiting for approval")
    return {"call_id": command.call_id, "approved": run.decided[command.call_id].approved}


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


def configure(setup: Setup, writer: SessionWriter, command: Configure) -> Result:
    _check_among("model", [command.model] if command.model is not None else [], list(setup.models))
    _check_among(
        "thinking_level", [command.thinking_level] if command.thinking_level else [], setup.agent.thinking_levels
    )
    _check_among("tools", command.tools or [], [tool.name for tool in setup.toolbox.tools])
    session = writer.session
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
        "model": setup.model_name(branch.model),
        "thinking_level": branch.thinking_level,
        "tools": branch.active_tools,
    }


async def set_label(writer: SessionWriter, command: SetLabel) -> Result:
    session, label = writer.session, _short("label", command.label)
    if command.entry_id not in session.state.branch.entry_ids:
        (await session.tree()).get(command.entry_id)  # raises `not_found`
    session.add(Label, command.entry_id, label)
    return {"entry_id": command.entry_id, "label": label or None}


def set_name(writer: SessionWriter, command: SetName) -> Result:
    writer.session.add(SessionInfo, _short("name", command.name))
    return {"name": writer.session.state.name}


def _short(field: str, text: str | None) -> str:
    if text and len(text) > _MAX_TEXT_CHARS:
        raise AgentError("too_large", f"`{field}` has more than {_MAX_TEXT_CHARS} characters")
    return (text or "").strip()


def _check_among(field: str, chosen: Sequence[str], allowed: Sequence[str]) -> None:
    for name in chosen:
        if name not in allowed:
            choice = cut(", ".join(allowed), 2000)
            raise AgentError("invalid_message", f"`{field}`: {cut(name, 100)!r} is not among: {choice}")
