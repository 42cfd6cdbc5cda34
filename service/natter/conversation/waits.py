"""Calls that wait for an approval or for a result. The question and what settles it are both in the journal."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from natter.agent.errors import AgentError, NotApproved, ToolError
from natter.agent.events import ToolApprovalRequested, ToolApprovalResolved, ToolCallWaiting
from natter.agent.hooks import Ask
from natter.agent.messages import Content, Text, ToolCall, text_of
from natter.agent.state import (
    ApprovalAsked,
    ApprovalDecided,
    ResultAwaited,
    ResultDelivered,
    Wait,
    is_for_helper,
    merged_metadata,
)
from natter.agent.text import cut, new_id, plain, timestamp, well_formed
from natter.agent.tool import Tool, ToolResult
from natter.conversation.audit import Authority, audit, authority_of
from natter.conversation.queue import InputQueue
from natter.conversation.resuming import Polls
from natter.conversation.setup import Setup
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Append, Input
from natter.session.journal import HelperStarted
from natter.session.state import State

MAX_TEXT_CHARS = 1000
"""Of a name, a label, a reason or a note."""

_LONGEST_WAIT_S = 366 * 86400
_EXPIRED = "the request expired with no answer"
_SUPERSEDED = "the user sent a new message instead"
_NO_RESULT = Text("No result came in time; outcome unknown: the call may or may not have taken effect.")
_NO_ANSWER = Text("The user did not answer the tool's question in time, so the call was not completed.")


class Waits:
    """One session's waits: how a call begins one, and what ends it."""

    def __init__(self, setup: Setup, writer: SessionWriter, queue: InputQueue) -> None:
        self.timer_at = 0.0
        """The time of the latest timer, which this process's clock may not have reached."""
        self.are_announced = False
        self.polls = Polls(setup, writer)
        self._setup, self._writer, self._queue, self._session = setup, writer, queue, writer.session

    def request_approval(self, call: ToolCall, tool: Tool, ask: Ask | None) -> None:
        settings, operator = self._setup.tools, tool.needs_operator or bool(ask and ask.operator)
        timeout_s = settings.operator_approval_timeout_s if operator else settings.approval_timeout_s
        reason = cut(well_formed(str(ask.reason)), MAX_TEXT_CHARS) if ask else ""
        outlasts = operator or settings.approval_on_message == "wait"
        expires = time.time() + timeout_s
        asked = ApprovalAsked(call.id, call.name, call.arguments, expires, tool.server, reason, operator, outlasts)
        if problem := _SUPERSEDED if self._superseding(asked) else self._why_not(asked):
            raise NotApproved(problem)
        self._begin(asked)

    def decision(self, call: ToolCall) -> ApprovalDecided | None:
        calls = self._session.state.calls_with(call.id)
        if (asked := calls.asked.get(call.id)) and (message := self._superseding(asked)):
            denial = ApprovalDecided(call.id, False, _SUPERSEDED, self._writer.name.sender_id)
            self.decide(denial, authority_of(message), "superseded")
        return calls.decided.get(call.id)

    def await_result(self, call: ToolCall, tool: Tool, result: ToolResult, note: Sequence[Content]) -> None:
        if call.id in self._session.state.calls_with(call.id).delivered:
            return
        settings, waits_for, asked_s = self._setup.tools, result.waits_for or "result", result.timeout_s
        timeout_s = settings.result_timeout_s if waits_for in ("result", "helper") else settings.approval_timeout_s
        if isinstance(asked_s, int | float) and asked_s > 0:
            timeout_s = min(asked_s, _LONGEST_WAIT_S)
        said = cut(well_formed(text_of(note)), MAX_TEXT_CHARS)
        wait = ResultAwaited(call.id, call.name, call.arguments, time.time() + timeout_s, waits_for, said)
        if (continuation := result.continuation) and (run := self._session.state.run):
            wait = replace(wait, continuation=continuation, server=tool.server, run_id=run.id, since=time.time())
        if problem := self._why_not(wait):
            self.polls.abandon(wait)
            raise ToolError(f"The call went out, but its result cannot be waited for: {problem}. {said}".rstrip())
        if waits_for == "helper":
            self._ask_helper(wait)
        else:
            self._begin(wait)

    def must_give_way(self, wait: Wait) -> bool:
        """The sender's own approval holds their messages back, as they can end that wait themselves."""
        queued = self._queue.inputs
        if isinstance(wait, ApprovalAsked) and not wait.outlasts_messages:
            is_in_the_way = any(isinstance(one.command, Append) for one in queued)
        else:
            is_in_the_way = bool(queued or self.due_call or self.due_schedule)
        return is_in_the_way and not self._setup.why_not_format_2(self._session.state)

    def interrupt(self, call_ids: Sequence[str]) -> bool:
        """Whether a run that is parked on these calls has to go on without one of them."""
        waits = (self._session.state.calls_with(call_id).wait_of(call_id) for call_id in call_ids)
        return any(wait and (self.must_give_way(wait) or self._superseding(wait)) for wait in waits)

    @property
    def outlast_messages(self) -> bool:
        """Whether all that is under way is a parked run whose waits no message may end."""
        run = self._session.state.run
        if not run or not run.is_parked or self._queue.inputs:
            return False
        return all(asked.outlasts_messages for asked in run.asked.values())

    @property
    def due_call(self) -> str | None:
        """A call that was left open, and is settled."""
        state = self._session.state
        return next(iter(state.open_calls.settled), None) if state.open_calls.metadata and not state.paused else None

    @property
    def due_schedule(self) -> str | None:
        """By the timer and not the clock, so that input which reached NATS before its time comes first."""
        state = self._session.state
        if state.paused or not state.schedules:
            return None
        first = min(state.schedules.values(), key=lambda one: one.next_at)
        return first.schedule_id if first.next_at <= self.timer_at else None

    @property
    def is_schedule_next(self) -> bool:
        """Input that came before it was due goes first, or one that is always due would keep that waiting."""
        if not (schedule_id := self.due_schedule):
            return False
        queued = self._queue.inputs
        return not queued or self._session.state.schedules[schedule_id].next_at <= queued[0].arrived / 1e9

    def announce(self) -> None:
        """Says again what waits, since a crash may have come before it was first said."""
        state = self._session.state
        if not self.are_announced and (state.run or state.helpers):
            self.are_announced = True
            for event in wait_events(state):
                if event.run_id:
                    self._writer.emit(event)

    def expire(self, now: float) -> None:
        """Ends the waits whose time was up by then."""
        for wait in self._session.state.waits:
            if wait.expires > now:
                continue
            if isinstance(wait, ApprovalAsked):
                self.decide(ApprovalDecided(wait.call_id, False, _EXPIRED), "expiry", "expired")
            else:
                self.polls.abandon(wait)
                self._session.stage(ResultDelivered(wait.call_id, [_NO_ANSWER if wait.question else _NO_RESULT], True))

    def decide(self, decision: ApprovalDecided, by: Authority = "natter", outcome: str = "cancelled") -> None:
        """Stages the decision. `by` and `outcome` are for the audit log."""
        state, call_id, name = self._session.state, decision.call_id, self._writer.name
        calls = state.calls_with(call_id)
        tool_name, run_id = calls.asked[call_id].tool_name, state.run.id if state.run is calls else None
        self._session.stage(decision)
        names: dict[str, Any] = {"session_id": name.sender_id, "thread_id": name.named_thread, "run_id": run_id}
        names |= {"call_id": call_id, "tool_name": tool_name, "corrected": decision.arguments is not None or None}
        names["decided_by"] = decision.by if by == "operator" and decision.by != by else None
        self._writer.once_stored(functools.partial(audit, "approval", by, outcome, **names))
        facts = decision.approved, decision.reason, decision.by, decision.arguments
        self._writer.emit(ToolApprovalResolved(call_id, tool_name, *facts, run_id=run_id))

    def _begin(self, wait: Wait) -> None:
        run = self._session.state.run
        assert run
        self._session.stage(wait)
        self._writer.emit(wait_event(wait, run.id))
        self.are_announced = True

    def _ask_helper(self, wait: ResultAwaited) -> None:
        state, task = self._session.state, str(wait.arguments.get("task"))
        if not (state.run and (agent := self._setup.agent_of(state.branch).helpers.get(wait.tool_name))):
            raise ToolError("The tool's result cannot be waited for: it is not a helper.")
        self._session.stage(wait)
        call = state.run.id, wait.call_id, wait.tool_name
        self._session.stage(HelperStarted(new_id(), agent, task, *call, merged_metadata(state.run.inputs) or None))

    def _superseding(self, wait: Wait) -> Input | None:
        """The message that denies this call."""
        is_denied_by_one = isinstance(wait, ApprovalAsked) and not wait.outlasts_messages
        return next(iter(self._queue.steering()), None) if is_denied_by_one else None

    def _why_not(self, wait: Wait) -> str | None:
        state, limit = self._session.state, self._setup.settings.max_waits
        if not self._setup.can_show(wait.arguments) and getattr(wait, "waits_for", None) not in ("result", "helper"):
            return "its arguments are too large to be shown for approval"
        if isinstance(wait, ResultAwaited) and wait.question and not self._setup.can_show(plain(wait_event(wait))):
            return "its question is too large to be shown"
        if len(state.waits) >= limit:
            return f"{limit} calls are already waiting in this conversation"
        return self._setup.why_not_format_2(state) if wait.format > 1 else None


def wait_event(wait: Wait, run_id: str | None = None) -> ToolApprovalRequested | ToolCallWaiting:
    """The event that tells of a wait."""
    call, expires_at = (wait.call_id, wait.tool_name, plain(wait.arguments)), timestamp(wait.expires)
    if isinstance(wait, ApprovalAsked):
        return ToolApprovalRequested(*call, expires_at, wait.reason, wait.operator, run_id=run_id)
    return ToolCallWaiting(*call, wait.waits_for, expires_at, wait.note, wait.question, run_id=run_id)


def wait_events(state: State) -> list[ToolApprovalRequested | ToolCallWaiting]:
    """One for each call of the session or its helpers that someone has to settle."""
    waits: list[tuple[Wait, str | None]] = [(wait, None) for wait in state.open_calls.waits]
    waits += [(wait, state.run.id) for wait in state.run.waits] if state.run else []
    waits += [(wait, helper.start.run_id) for helper in state.helpers.values() for wait in helper.waits]
    return [wait_event(wait, run_id) for wait, run_id in waits if not is_for_helper(wait)]


def not_waiting(call_id: str, what: str) -> AgentError:
    return AgentError("not_found", f"no call {cut(call_id, 100)!r} is waiting for {what}")
