"""Calls that wait for a person's say. The question and the decision are both in the journal."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable

from natter.agent.events import ToolApprovalRequested, ToolApprovalResolved
from natter.agent.messages import ToolCall
from natter.agent.text import plain, timestamp
from natter.conversation.audit import Actor, actor_of, audit
from natter.conversation.queue import InputQueue
from natter.conversation.writer import SessionWriter
from natter.session.journal import ApprovalAsked, ApprovalDecided
from natter.session.state import RunState

EXPIRED = "the request expired with no answer"
_SUPERSEDED = "the user sent a new message instead"


class Approvals:
    def __init__(self, writer: SessionWriter, waiting: InputQueue, run: RunState, timeout_s: float) -> None:
        self._writer, self._waiting, self._run, self._timeout_s = writer, waiting, run, timeout_s
        self._changed = asyncio.Event()

    async def wait(self, call: ToolCall, server: str | None, check_suspended: Callable[[], None]) -> str | None:
        """Why the call was denied, or None once it is approved."""
        run = self._run
        if call.id not in run.decided:
            if call.id not in run.asked and self._waiting.steering():
                return _SUPERSEDED
            await self._ask(call, server)
        while call.id not in run.decided:
            check_suspended()
            time_left = run.asked[call.id].expires - time.time()
            if steering := self._waiting.steering():
                decide(self._writer, run, call.id, False, _SUPERSEDED, actor_of(steering[0]), "superseded")
            elif time_left <= 0:
                expire(self._writer, run, call.id)
            else:
                await self._until_woken(time_left)
        decision = run.decided[call.id]
        return None if decision.approved else decision.reason or "the user declined"

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _ask(self, call: ToolCall, server: str | None) -> None:
        if call.id not in self._run.asked:
            expires = time.time() + self._timeout_s
            self._writer.session.stage(ApprovalAsked(call.id, call.name, call.arguments, expires, server))
        # Sent again after a restart, since the crash may have come before the first one went out.
        self._writer.emit(request_event(self._run, self._run.asked[call.id]))
        await self._writer.save()

    async def _until_woken(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()


def request_event(run: RunState, asked: ApprovalAsked) -> ToolApprovalRequested:
    return ToolApprovalRequested(
        asked.call_id, asked.tool_name, plain(asked.arguments), timestamp(asked.expires), run_id=run.id
    )


def expire(writer: SessionWriter, run: RunState, call_id: str) -> None:
    """Denies a call whose time is up."""
    decide(writer, run, call_id, False, EXPIRED, "expiry", "expired")


def decide(
    writer: SessionWriter,
    run: RunState,
    call_id: str,
    approved: bool,
    reason: str,
    by: Actor = "natter",
    outcome: str = "cancelled",
) -> None:
    """Stages the decision. `by` and `outcome` are for the audit log."""
    tool_name = run.asked[call_id].tool_name
    writer.session.stage(ApprovalDecided(call_id, approved, reason))
    names = {"session_id": writer.session.id, "run_id": run.id, "call_id": call_id, "tool_name": tool_name}
    writer.once_stored(functools.partial(audit, "approval", by, outcome, **names))
    writer.emit(ToolApprovalResolved(call_id, tool_name, approved, reason, run_id=run.id))
