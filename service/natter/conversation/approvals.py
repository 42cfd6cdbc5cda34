"""Calls that wait for a person's say. The question and the decision are both in the journal."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from natter.agent.events import ToolApprovalRequested, ToolApprovalResolved
from natter.agent.messages import ToolCall
from natter.agent.stamps import timestamp
from natter.agent.text import plain
from natter.conversation.ledger import Ledger
from natter.conversation.waiting import Waiting
from natter.session.notes import ApprovalAsked, ApprovalDecided
from natter.session.state import RunState

EXPIRED = "the request expired with no answer"
_SUPERSEDED = "the user sent a new message instead"


class Approvals:
    def __init__(self, ledger: Ledger, waiting: Waiting, run: RunState, timeout_s: float) -> None:
        self._ledger, self._waiting, self._run, self._timeout_s = ledger, waiting, run, timeout_s
        self._changed = asyncio.Event()

    async def wait(self, call: ToolCall, server: str | None, check_paused: Callable[[], None]) -> str | None:
        """Why the call was denied, or None once it is approved."""
        run = self._run
        if call.id not in run.decided:
            if call.id not in run.asked and self._waiting.steering():
                return _SUPERSEDED
            await self._ask(call, server)
        while call.id not in run.decided:
            check_paused()
            time_left = run.asked[call.id].expires - time.time()
            if self._waiting.steering():
                decide(self._ledger, run, call.id, False, _SUPERSEDED)
            elif time_left <= 0:
                decide(self._ledger, run, call.id, False, EXPIRED)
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
            self._ledger.session.stage(ApprovalAsked(call.id, call.name, call.arguments, expires, server))
        # Sent again after a restart, since the crash may have come before the first one went out.
        self._ledger.emit(request_event(self._run, self._run.asked[call.id]))
        await self._ledger.save()

    async def _until_woken(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()


def request_event(run: RunState, asked: ApprovalAsked) -> ToolApprovalRequested:
    return ToolApprovalRequested(
        asked.call_id, asked.tool_name, plain(asked.arguments), timestamp(asked.expires), run_id=run.id
    )


def decide(ledger: Ledger, run: RunState, call_id: str, approved: bool, reason: str) -> None:
    tool_name = run.asked[call_id].tool_name
    ledger.session.stage(ApprovalDecided(call_id, approved, reason))
    ledger.emit(ToolApprovalResolved(call_id, tool_name, approved, reason, run_id=run.id))
