"""An operator's view across all senders. It reads JetStream, so it works with no replica running.

No read takes longer with more senders.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Iterator

from natter.agent.errors import AgentError
from natter.bus.connection import Connection
from natter.bus.index import ThreadList
from natter.bus.jetstream import JetStream
from natter.bus.streams import read_inbox
from natter.cluster.dead_letters import DeadLetters, Letters
from natter.cluster.status import Status, read_status
from natter.cluster.tool_servers import read_tool_servers
from natter.conversation.audit import Action, audit
from natter.protocol.responses import ThreadSummary
from natter.protocol.subjects import Names, SessionId
from natter.reports.conversations import Conversations, describe, recent_conversations
from natter.reports.reader import Reports, checked_session
from natter.reports.waiting import WaitingList, WaitingThreads

__all__ = ["Admin", "Letters", "Status", "record", "recorded"]

_LOOK_EVERY_S = 0.5
_SAME_READ_S = 300
_REMEMBERED_READS = 10_000


class Admin:
    """A bad argument raises `AgentError`; trouble with NATS raises `BusError` or `StorageError`."""

    def __init__(self, connection: Connection, prefix: str) -> None:
        self._js, self._names = JetStream(connection, fail_if_refused=True), Names(prefix)
        self.reports = Reports(connection, prefix)
        self._read_at: dict[tuple[str, SessionId, str], float] = {}

    def record_read(self, user: str, session: SessionId, view: str) -> None:
        """The console reads a thread again at each event, so a repeat soon after an audit line gets none."""
        key, now = (user, session, view), time.monotonic()
        if now - self._read_at.get(key, -math.inf) >= _SAME_READ_S:
            if len(self._read_at) >= _REMEMBERED_READS:
                self._read_at.clear()
            self._read_at[key] = now
            record("read", "ok", user, session_id=session.sender_id, thread_id=session.named_thread, view=view)

    async def waiting(self, after: int, limit: int) -> WaitingThreads:
        return await WaitingList(await self.reports.index()).page(after, limit)

    async def watch_waiting(self, after: int, limit: int) -> AsyncGenerator[WaitingThreads]:
        """That page, now and whenever it changes. It is polled, since NATS tells nobody of a removal."""
        waiting, shown, version = WaitingList(await self.reports.index()), None, None
        while True:
            state = (await self._js.info(self._names.index_stream)).state
            if version != (state.last_seq, state.messages):
                version, page = (state.last_seq, state.messages), await waiting.page(after, limit)
                if page != shown:
                    yield (shown := page)
            await asyncio.sleep(_LOOK_EVERY_S)

    async def conversations(self, before: int | None, limit: int) -> Conversations:
        await self._js.info(self._names.journal_stream)  # fails at once where the reads would be retried
        return await recent_conversations(self._js, self._names, before, limit)

    async def conversation(self, sender_id: str, thread_id: str) -> Conversations:
        """A list of that one, or of none."""
        return Conversations(await describe(self._js, self._names, [checked_session(sender_id, thread_id)]), None)

    async def conversations_of(self, sender_id: str, before: str | None, limit: int) -> Conversations:
        """`before` is the ID of a thread."""
        threads, default = ThreadList(await self.reports.index(), checked_session(sender_id).token), None
        for one in await describe(self._js, self._names, [SessionId(sender_id)]):
            default = ThreadSummary(one.thread_id, None, one.at, running=False, waiting=False)
        found = [SessionId(sender_id, one.thread_id) for one in await threads.newest(limit + 1, before, default)]
        after = found[limit - 1].thread_id if len(found) > limit else None
        return Conversations(await describe(self._js, self._names, found[:limit]), after)

    async def status(self) -> Status:
        """Without the counts of timers and approvals, which take as long as there are many."""
        status = await read_status(self._js, self._names, count_waits=False)
        for replica in status.replicas:
            replica.tool_servers = await read_tool_servers(self._js, self._names, replica.name)
        return status

    async def dead_letters(self, before: int | None, limit: int) -> Letters:
        return await (await self._dead_letters()).page(before, limit)

    async def replay(self, number: int, sender_id: str | None) -> tuple[str, str]:
        """The letter's sender, and its new ID."""
        given = None if sender_id is None else checked_session(sender_id).sender_id
        return await (await self._dead_letters()).replay(number, given)

    async def _dead_letters(self) -> DeadLetters:
        return DeadLetters(self._js, self._names, await read_inbox(self._js, self._names))


def record(action: Action, outcome: str, user: str, **names: object) -> None:
    """Writes a line of the audit log for an operator whose name is known."""
    audit(action, "operator", outcome, user=user, **names)


@contextlib.contextmanager
def recorded(action: Action, user: str, **names: object) -> Iterator[dict[str, object]]:
    """Yields the line's fields, and writes it at the end, whatever the outcome."""
    outcome = "failed"
    try:
        yield names
        outcome = "ok"
    except AgentError as error:
        outcome = error.code
        raise
    finally:
        record(action, outcome, user, **names)
