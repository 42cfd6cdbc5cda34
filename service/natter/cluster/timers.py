"""Durable timers: a subject for each, under its partition and minute, which the partition's owner turns into input.

A timer only says "look at the clock" to a session. One that fires twice or for nothing does no harm, so none is
ever cancelled, and a session needs only the one for its next deadline.
"""

import asyncio
import heapq
import math
import time

import msgspec
import structlog

from natter.agent.errors import BusError
from natter.bus.index import Index
from natter.bus.streams import Inbox
from natter.cluster.ownership import Ownership
from natter.protocol.subjects import Names, SessionId, from_token, partition_of, to_token

log = structlog.get_logger()

_MINUTE_MS = 60_000
_LEAD_MS = 5000
_POLL_S = 0.1
_RETRY_S = 1.0
_AT_ONCE = 256


async def store_timer(index: Index, partitions: int, session: SessionId, at: float) -> tuple[int, int, str]:
    """Returns its time in milliseconds, its partition and its subject."""
    await index.put(subject := timer_subject(index.names, partitions, session, max(at, time.time())), b"")
    return time_of(subject), partition_of(to_token(session.sender_id), partitions), subject


def timer_subject(names: Names, partitions: int, session: SessionId, at: float) -> str:
    partition, due = partition_of(to_token(session.sender_id), partitions), math.ceil(at * 1000)
    return names.index("timer", partition, due // _MINUTE_MS, due, session.tokens)


def first_unread_time() -> float:
    """An owner lists each minute's timers once, so it would miss an earlier one that another process stores."""
    return ((_now_ms() + 2 * _LEAD_MS) // _MINUTE_MS + 1) * _MINUTE_MS / 1000


def time_of(subject: str) -> int:
    """A timer's time in milliseconds."""
    return int(subject.rsplit(".", 3)[1])


class Timers:
    """Holds in memory only the timers of the current minute, for the partitions that this replica owns."""

    def __init__(self, index: Index, inbox: Inbox, ownership: Ownership) -> None:
        self._index, self._inbox, self._ownership = index, inbox, ownership
        self._due: list[tuple[int, int, str]] = []
        self._read_until: dict[int, tuple[str, int]] = {}
        """For each partition: the consumer under which it was read, and up to which minute."""
        self._fired: set[tuple[int, int]] = set()
        """The partitions and minutes that have yet to be purged."""
        self._failing_since: int | None = None

    @property
    def lateness_s(self) -> float:
        """How overdue the first timer is that is not in the inbox yet, or may be while they cannot be listed."""
        now = _now_ms()
        return (now - min(now, self._due[0][0] if self._due else now, self._failing_since or now)) / 1000

    async def add(self, session: SessionId, at: float) -> None:
        due, partition, _ = timer = await store_timer(self._index, self._inbox.partitions, session, at)
        if partition in self._read_until and due // _MINUTE_MS <= self._read_until[partition][1]:
            heapq.heappush(self._due, timer)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_S if self._failing_since else _POLL_S)
            if self._index.problem:
                continue
            try:
                for partition in range(self._inbox.partitions):
                    await self._read(partition)
                    await self._fire()
                await self._purge()
                self._failing_since = None
            except BusError as error:
                if not self._failing_since:
                    log.warning("timers_delayed", error=str(error))
                    self._failing_since = _now_ms()

    async def _read(self, partition: int) -> None:
        """A new owner lists all timers once, since any number of minutes may have passed unserved."""
        consumer, minute = self._ownership.consumer_of(partition), (_now_ms() + _LEAD_MS) // _MINUTE_MS
        known = self._read_until.pop(partition, None)
        if consumer is None:
            return
        self._read_until[partition] = consumer, minute  # before the listing, so that `add` sees to what it misses
        if known == (consumer, minute):
            return
        names = self._index.names
        pattern = names.index("timer", partition, *([minute] if known == (consumer, minute - 1) else []), ">")
        try:
            async for page in self._index.js.subject_pages(names.index_stream, pattern):
                for subject in page:
                    if (due := time_of(subject)) // _MINUTE_MS <= minute:
                        heapq.heappush(self._due, (due, partition, subject))
        except BusError:
            del self._read_until[partition]
            raise

    async def _fire(self) -> None:
        while self._due and self._due[0][0] <= (now := _now_ms()):
            batch: set[tuple[int, int, str]] = set()
            while self._due and self._due[0][0] <= now and len(batch) < _AT_ONCE:
                batch.add(heapq.heappop(self._due))
            sending = [self._send(*timer) for timer in batch if timer[1] in self._read_until]
            for outcome in await asyncio.gather(*sending, return_exceptions=True):
                if outcome:
                    raise outcome

    async def _send(self, due: int, partition: int, subject: str) -> None:
        sender, thread = subject.split(".")[-2:]
        body = msgspec.json.encode({"type": "timer", "thread_id": from_token(thread), "at": due / 1000})
        headers = {"Nats-Msg-Id": self._inbox.digest("timer", subject)}
        try:
            await self._index.js.publish(self._index.names.control(sender), body, headers)
        except BusError:
            heapq.heappush(self._due, (due, partition, subject))
            raise
        self._fired.add((partition, due // _MINUTE_MS))

    async def _purge(self) -> None:
        """A minute goes in one request once it is over, and all of its timers are in the inbox."""
        over = min(_now_ms() - _LEAD_MS, self._due[0][0] if self._due else _now_ms()) // _MINUTE_MS
        for partition, minute in [one for one in self._fired if one[1] < over]:
            if self._read_until.get(partition, [""])[0] == self._ownership.consumer_of(partition):
                await self._index.remove(self._index.names.index("timer", partition, minute, ">"))
            self._fired.discard((partition, minute))


def _now_ms() -> int:
    return int(time.time() * 1000)
