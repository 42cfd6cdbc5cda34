"""Keeps the index in step with one thread: its timer, its approvals, and its place in the lists."""

import functools
import time
from typing import TYPE_CHECKING

import structlog

from natter.agent.errors import BusError
from natter.agent.events import ToolApprovalRequested
from natter.agent.text import cut, timestamp
from natter.conversation.conversation import Conversation
from natter.conversation.schedules import Alarm
from natter.conversation.waits import wait_events
from natter.protocol.inputs import Input, Timer
from natter.protocol.responses import ThreadSummary
from natter.protocol.subjects import SessionId
from natter.reports.flags import Flags, changes_flags
from natter.reports.waiting import WaitingList, may_be_listed
from natter.session.journal import Item
from natter.session.session import Session
from natter.session.state import State

if TYPE_CHECKING:
    from natter.runtime.actor import Actor

log = structlog.get_logger()

_NAME_CHARS = 200


class Indexer:
    """Remembers what it has written, so that a commit which changes none of it costs no write."""

    def __init__(self, actor: "Actor", name: SessionId) -> None:
        self.alarm = Alarm(functools.partial(_ring, actor, name.thread_id))  # a method of its own would be a cycle
        """Stands in for the timer while there is no index."""
        self._actor, self._replica, self._name = actor, actor.replica, name
        self._timer_at: float | None = None
        self._approvals: list[str] | None = []
        """The calls whose approvals the index has; None if that is not known."""
        self._for_operators: bytes | None = b""
        """What the list of waiting threads has for this one; None if that is not known."""
        self._unflagged: list[Item] = []

    @property
    def is_listed(self) -> bool:
        """Whether the sender's record has to know of the thread."""
        replica = self._replica
        return bool(self._name.named_thread or replica.setup.budget.daily_tokens) and not replica.index.problem

    def on_loaded(self, state: State) -> None:
        self._timer_at = None
        self._approvals = None if state.may_wait else []
        self._for_operators = None if may_be_listed(state) else b""

    def on_stored(self, items: list[Item]) -> None:
        self._replica.recorder.tally.add(items)
        if not self._replica.index.problem:
            self._unflagged += filter(changes_flags, items)

    def on_timer(self) -> None:
        self._timer_at = self._approvals = None
        self.alarm.set(None)  # the next update sets it again, unless there is an index by now

    def on_redelivery(self) -> None:
        """A crash may have come between a commit and the writes that follow from it."""
        self._approvals = None

    def on_erased(self) -> None:
        self._timer_at, self._approvals, self._for_operators, self._unflagged = None, [], b"", []

    async def update(self, conversation: Conversation | None) -> None:
        """After a commit, and before the input that caused it is acknowledged."""
        if not conversation or self._actor.is_handed_over:
            return
        state, replica = conversation.session.state, self._replica
        may_wait = state.may_wait or self._approvals != [] or self._timer_at is not None
        deadline = state.next_deadline(conversation.waits.timer_at) if may_wait else None
        if replica.index.problem:
            self.alarm.set(deadline)
            return
        if self._unflagged:
            await self._flag(conversation.session)
        if may_wait:
            await self._write_waits(state, deadline)
        if may_be_listed(state):
            await self._list_for_operators(state)
        if self.is_listed:
            await self._write_record(state)

    async def read_record(self) -> None:
        """Tells the sender's limits what all of their threads have spent today."""
        record, limits = await self._actor.thread_list.read(), self._actor.limits
        limits.day, limits.day_tokens = record.day, record.day_tokens

    async def _write_record(self, state: State) -> None:
        replica, name = self._replica, self._name
        await replica.ownership.wait_for_lease()
        now, summary = timestamp(), summary_of(name.thread_id, state) if name.named_thread else None
        spent = (now[:10], state.totals.tokens_on(now)) if replica.setup.budget.daily_tokens else None
        await self._actor.thread_list.put(name.thread_id, summary, spent)
        await self.read_record()

    async def _write_waits(self, state: State, deadline: float | None) -> None:
        replica = self._replica
        await replica.ownership.wait_for_lease()
        if deadline is not None and deadline != self._timer_at:
            await replica.timers.add(self._name, deadline)
        self._timer_at, approvals = deadline, approvals_of(state)
        if (call_ids := [one.call_id for one in approvals]) != self._approvals:
            self._approvals = None
            await replica.index.put_approvals(self._name, approvals)
            self._approvals = call_ids

    async def _flag(self, session: Session) -> None:
        """An older replica's `delete` would leave a flag behind. A reindex lists what is missed here."""
        if not self._replica.setup.why_not_upgraded():
            await self._replica.ownership.wait_for_lease()
            try:
                await Flags(self._replica.index).update(self._name, self._unflagged, session.tree)
            except BusError as error:
                log.warning("reports_not_stored", error=str(error))
        self._unflagged = []

    async def _list_for_operators(self, state: State) -> None:
        waiting = WaitingList(self._replica.index)
        if (data := waiting.encode(self._name, state)) != self._for_operators:
            self._for_operators = None
            await self._replica.ownership.wait_for_lease()
            await waiting.put(self._name, data)
            self._for_operators = data


def _ring(actor: "Actor", thread_id: str, timer: Timer) -> None:
    actor.ring(Input(thread_id=thread_id, command=timer, arrived=time.time_ns()))


def summary_of(thread_id: str, state: State) -> ThreadSummary | None:
    """None for a thread in which nothing has happened."""
    if state.header is None:
        return None
    name, running = state.name and cut(state.name, _NAME_CHARS), bool(state.run and not state.run.is_parked)
    running |= any(helper.is_working for helper in state.helpers.values())
    return ThreadSummary(thread_id, name, state.updated_at or state.header.timestamp, running, bool(state.shown_waits))


def approvals_of(state: State) -> list[ToolApprovalRequested]:
    return [one for one in wait_events(state) if isinstance(one, ToolApprovalRequested)]
