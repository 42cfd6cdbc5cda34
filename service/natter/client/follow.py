"""Follows a sender from a cursor, which is a position in the outbox stream.

Events and replies are read from the stream by sequence, so their order and their cursors are the stream's own. The
live copy of each says when to read, and where it belongs among the deltas, which are not stored. A follower has no
consumer: none can filter both subjects on NATS 2.10, and thousands would load the server even while they are idle.
"""

import collections
import datetime
import re
import time

from natter.agent.errors import AgentError, BusError, JetStreamError, NotSent
from natter.agent.text import cut
from natter.bus.connection import Connection
from natter.bus.jetstream import STREAM_NOT_FOUND, StoredMessage, StreamInfo
from natter.client.feed import Arrival, Feed, Update
from natter.protocol.subjects import Names

_CURSOR = re.compile(r"([0-9]{1,19})-([0-9]{1,15})")
_BATCH = 64
_BATCH_BYTES = 256 << 10
_REMEMBERED = 128
_STORE_WAIT_S = 1.0
"""What was heard live and is not in the stream by then was refused by it, or lost in an election."""
_CHECK_EVERY_S = 60.0
"""A cluster can lose a live copy while this connection stays up."""
_RETRY_S = 0.25
_RETRY_FOR_S = 60.0


class Follower(Feed):
    """Yields each stored event and reply once, in the outbox's order, and the deltas that are heard between them.

    With `repeats`, a stored reply that the service sends once more is passed on too, with no cursor.
    """

    _MAX_WAITING_BYTES = 1 << 20

    def __init__(
        self,
        connection: Connection,
        names: Names,
        token: str,
        thread_id: str | None,
        cursor: str | None,
        *,
        repeats: bool = False,
    ) -> None:
        super().__init__(connection, names, token, thread_id)
        self.start = cursor
        """The cursor at which it began. It is set once the follower is open."""
        self._repeats = repeats
        self._sequence, self._time_ms = (0, 0) if cursor is None else _parse(cursor)
        self._events_ahead: collections.deque[StoredMessage] = collections.deque()
        self._passed_on: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self._catching_up_to: tuple[int, int] | None = None
        self._check_at = 0.0
        self._failing_since: float | None = None

    async def _start(self) -> None:
        try:
            info = await self._js.info(self._stream)
        except JetStreamError as error:
            if error.number == STREAM_NOT_FOUND:
                raise NotSent(f"there is no stream {self._stream}: has natter run here, with this prefix?") from None
            raise
        if self.start is None:
            self._sequence, self._time_ms = _end_of(info)
            self.start = self._cursor()
            if not self._waiting:
                self._check_at = time.monotonic() + _CHECK_EVERY_S
                return
            # Some of it may be from before the start. The rest is read from the stream.
            while self._waiting:
                self._pop()
        self._start_catching_up(info)

    async def _take(self) -> list[Update]:
        try:
            updates = await self._advance()
        except BusError as error:
            now = time.monotonic()
            self._failing_since = self._failing_since or now
            if not self._connection.is_connected:
                self._failing_since = now
            elif type(error) is NotSent or now - self._failing_since > _RETRY_FOR_S:
                raise
            return []
        self._failing_since = None
        return updates

    def _pause_s(self) -> float:
        now = time.monotonic()
        if not self._connection.is_connected:
            return _CHECK_EVERY_S
        if self._failing_since:
            return _RETRY_S
        if self._catching_up_to or self._has_gap:
            return 0
        if self._waiting:  # for the stream to store it, with pauses that double
            return min(max(now - self._waiting[0].at, 0.001), _RETRY_S) if self._is_awaited(self._waiting[0]) else 0
        return self._check_at - now

    async def _advance(self) -> list[Update]:
        """Changes nothing before its last wait that a failure or a cancellation there would lose."""
        if self._has_gap or time.monotonic() >= self._check_at:
            self._start_catching_up(await self._js.info(self._stream))
            if self._has_gap:  # what was published in the gap may be stored only after this read
                self.gaps, self._has_gap, self._check_at = self.gaps + 1, False, time.monotonic() + _STORE_WAIT_S
        if self._catching_up_to:
            stored = await self._read_stored(_BATCH)
            if not stored:
                self._sequence, self._time_ms = max((self._sequence, self._time_ms), self._catching_up_to)
                self._catching_up_to = None
            return self._merge(stored)
        if (updates := self._pop_live(0)) or not self._waiting:
            return updates
        asked_at = time.monotonic()
        events = sum(one.subject not in (self._deltas, self._replies) for one in self._waiting)
        stored = await self._read_stored(min(events, _BATCH))
        if stored or self._has_gap:
            return self._merge(stored)
        return self._pop_live(asked_at - _STORE_WAIT_S)

    def _start_catching_up(self, info: StreamInfo) -> None:
        """Raises `AgentError` if the stream may have dropped something that came after the position."""
        state, config, (_, now_ms) = info.state, info.config, _end_of(info)
        is_another_stream = self._sequence > state.last_seq or (
            state.first_seq <= self._sequence and _milliseconds(state.first_ts) > self._time_ms
        )
        # The first sequence also moves when a sender is deleted, which costs the others nothing.
        is_at_a_limit = (
            0 < config["max_age"] // 1_000_000 <= now_ms - self._time_ms
            or 0 < config["max_msgs"] <= 2 * state.messages
            or 0 < config["max_bytes"] <= 2 * (state.bytes + self._connection.max_payload)
        )
        if is_another_stream or (state.first_seq > self._sequence + 1 and is_at_a_limit):
            raise AgentError(
                "not_found", f"the cursor has expired, or is not from {self._stream}: read the history, and follow anew"
            )
        self._catching_up_to, self._check_at = _end_of(info), time.monotonic() + _CHECK_EVERY_S

    async def _read_stored(self, events_wanted: int) -> list[StoredMessage]:
        """The next stored messages, in order. Empty only if there is no reply, nor any event if one was wanted.

        Each subject is read after the other's message is known, so nothing can be stored unseen before that one.
        """
        ahead = self._events_ahead
        while len(ahead) < events_wanted and sum(len(one.data) for one in ahead) < _BATCH_BYTES:
            if not await self._read_event():
                break
        reply = await self._js.next(self._stream, self._replies, self._sequence)
        if reply and not ahead:
            await self._read_event()
        stored = []
        while ahead and not (reply and reply.seq < ahead[0].seq):
            stored.append(ahead.popleft())
        return [*stored, reply] if reply and (ahead or not stored) else stored

    async def _read_event(self) -> bool:
        ahead = self._events_ahead
        if event := await self._js.next(self._stream, self._events, ahead[-1].seq if ahead else self._sequence):
            ahead.append(event)
        return event is not None

    def _merge(self, stored: list[StoredMessage]) -> list[Update]:
        """Each stored message, after what was heard before its live copy."""
        updates = []
        for message in stored:
            if any(one.data == message.data for one in self._waiting):
                while (earlier := self._pop()).data != message.data:
                    updates += self._unstored(earlier)
            self._sequence, self._time_ms = message.seq, _milliseconds(message.time)
            if self._is_new(message.data):
                updates += self._decode(message.subject, message.data, self._cursor())
        return updates

    def _pop_live(self, lost_before: float) -> list[Update]:
        """What is waiting, up to the first message that the stream may yet store."""
        updates = []
        while self._waiting and not (self._is_awaited(first := self._waiting[0]) and first.at >= lost_before):
            updates += self._unstored(self._pop())
        return updates

    def _is_awaited(self, arrival: Arrival) -> bool:
        return arrival.subject != self._deltas and hash(arrival.data) not in self._passed_on

    def _unstored(self, arrival: Arrival) -> list[Update]:
        """The service sends a reply until it is stored, but an event only once."""
        if arrival.subject == self._replies and not self._repeats:
            return []
        is_wanted = arrival.subject == self._deltas or self._is_new(arrival.data)
        return self._decode(arrival.subject, arrival.data) if is_wanted else []

    def _is_new(self, data: bytes) -> bool:
        if is_new := hash(data) not in self._passed_on:
            self._passed_on.append(hash(data))
        return is_new

    def _cursor(self) -> str:
        return f"{self._sequence}-{self._time_ms}"


def _parse(cursor: str) -> tuple[int, int]:
    if not (parts := _CURSOR.fullmatch(cursor)):
        raise AgentError("invalid_message", f"{cut(cursor, 50)!r} is not a cursor")
    return int(parts[1]), int(parts[2])


def _end_of(info: StreamInfo) -> tuple[int, int]:
    return info.state.last_seq, _milliseconds(info.ts)


def _milliseconds(moment: datetime.datetime | None) -> int:
    return int(moment.timestamp() * 1000) if moment else 0
