"""What the service publishes for a sender, in order and through reconnects."""

import abc
import asyncio
import collections
import contextlib
import itertools
import math
import time
from collections.abc import AsyncGenerator, Iterable
from typing import NamedTuple, Self

import msgspec
import nats.errors
from msgspec import Struct
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import BusError, NotSent
from natter.agent.events import AnyEvent, MessageUpdate, Reply, ToolExecutionUpdate
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import decode_json
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream
from natter.protocol.subjects import Names

Item = AnyEvent | Reply

_EVENT: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent)
_REPLY = msgspec.json.Decoder(Reply)
_MAX_REMEMBERED = 100_000
_CLOCK_SKEW_S = 10
_REPLAY_ATTEMPTS = 5


class Update(Struct, frozen=True):
    """An event, a delta or a reply. `data` is its JSON as it is on NATS.

    With `cursor`, `Client.follow` goes on from after this update, in any process. What NATS does not keep has none.
    """

    item: Item
    data: bytes
    cursor: str | None = None


class Arrival(NamedTuple):
    """A message that was heard live, at a time of `time.monotonic`."""

    subject: str
    data: bytes
    at: float


class Feed(abc.ABC):
    """Listens to a sender's subjects while it is open, and holds a bounded amount until it is read.

    It passes on only what is from `thread_id`, unless that is None.
    An idle feed has no task and does no work. The subclasses differ in how they fill a gap.
    """

    _MAX_WAITING_BYTES: int

    def __init__(
        self,
        connection: Connection,
        names: Names,
        token: str,
        thread_id: str | None,
        *,
        events: bool = True,
        deltas: bool = True,
    ) -> None:
        self.has_events, self._thread_id = events, thread_id
        self.gaps = 0
        """Counts the times at which something may have been missed."""
        self._connection, self._js = connection, JetStream(connection, fail_if_refused=True)
        self._stream, self._reply_stem = names.outbox_stream, names.reply("")
        self._replies, self._events, self._deltas = names.reply(token), names.event(token, "*"), names.delta(token)
        # Replies come last, since only the last refusal is known.
        self._subjects = [*[self._deltas] * deltas, *[self._events] * events, self._replies]
        self._subscriptions: list[Subscription] = []
        self._waiting: collections.deque[Arrival] = collections.deque()
        self._waiting_bytes = 0
        self._has_gap = False
        self._connection_number = connection.number
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        try:
            self._connection.on_change.add(self._changed.set)
            for subject in self._subjects:
                self._subscriptions.append(await self._connection.client.subscribe_inline(subject, self._on_message))
            await self._start()
            self._connection.check_permission(self._replies)
        except BaseException as error:
            await self.aclose()
            if isinstance(error, nats.errors.Error):
                raise NotSent(f"cannot listen for replies: {error}") from None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __aiter__(self) -> AsyncGenerator[Update]:
        async with contextlib.nullcontext() if self._subscriptions else self:
            while self._subscriptions:
                for update in await self.read():
                    yield update

    async def aclose(self) -> None:
        """Stops listening, and ends an `async for` over the feed."""
        self._connection.on_change.discard(self._changed.set)
        subscriptions, self._subscriptions = self._subscriptions, []
        self._changed.set()
        for subscription in subscriptions:
            await self._connection.unsubscribe(subscription)

    async def read(self, timeout_s: float = math.inf) -> list[Update]:
        """The next updates. The list is empty after the timeout, and may be after a gap or on a closed feed."""
        deadline, gaps = time.monotonic() + timeout_s, self.gaps
        while self._subscriptions:
            if self._connection.client.is_closed:
                raise BusError("the connection to NATS is closed")
            self._changed.clear()
            self._notice_reconnect()
            if (updates := await self._take()) or self.gaps > gaps or time.monotonic() >= deadline:
                return updates
            if (pause_s := min(deadline - time.monotonic(), self._pause_s())) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if pause_s == math.inf else pause_s):
                        await self._changed.wait()
        return []

    @abc.abstractmethod
    async def _start(self) -> None:
        """Returns when the server has the subscriptions."""

    @abc.abstractmethod
    async def _take(self) -> list[Update]:
        """What can be passed on now."""

    def _pause_s(self) -> float:
        """How long `_take` has nothing to do, unless a message arrives or the connection changes."""
        return math.inf

    def _on_message(self, message: Msg) -> None:
        self._notice_reconnect()
        if self._waiting_bytes > self._MAX_WAITING_BYTES:
            self._on_gap()
        self._waiting.append(Arrival(message.subject, message.data, time.monotonic()))
        self._waiting_bytes += len(message.data) + len(message.subject)
        self._changed.set()

    def _notice_reconnect(self) -> None:
        if self._connection_number != self._connection.number:
            self._connection_number = self._connection.number
            self._on_gap()

    def _on_gap(self) -> None:
        """What is waiting is dropped: all but the deltas is read again from the outbox, in its place."""
        self._has_gap, self._waiting_bytes = True, 0
        self._waiting.clear()

    def _pop(self) -> Arrival:
        arrival = self._waiting.popleft()
        self._waiting_bytes -= len(arrival.data) + len(arrival.subject)
        return arrival

    def _decode(self, subject: str, data: bytes, cursor: str | None = None) -> list[Update]:
        """Nothing for another thread, for what someone else put on the subject, and for events of a newer service."""
        try:
            item = decode_json(data, _REPLY) if subject.startswith(self._reply_stem) else decode_json(data, _EVENT)
        except msgspec.DecodeError:
            return []
        return [Update(item, data, cursor)] if self._thread_id in (None, item.thread_id or DEFAULT_THREAD) else []


class LiveFeed(Feed):
    """Passes on what it hears at once, with no cursors, and needs no permission for JetStream. `token` may be `*`.

    After a gap it replays the outbox from the time of the last arrival, if the NATS user may.
    """

    _MAX_WAITING_BYTES = 32 << 20

    async def _start(self) -> None:
        self._seen: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._complete_at = time.time()
        await self._connection.flush()

    def _notice_reconnect(self) -> None:
        """What is waiting stays, since this user may be unable to read it again."""
        if self._connection_number != self._connection.number:
            self._connection_number, self._has_gap = self._connection.number, True

    async def _take(self) -> list[Update]:
        if self._has_gap:
            return await self._catch_up() if self._connection.is_connected else []
        # A dead connection looks alive for a while, so only an arrival proves that nothing was missed before it.
        if self._waiting:
            self._complete_at = time.time() - (time.monotonic() - self._waiting[-1].at)
        return self._unseen(self._pop_all())

    async def _catch_up(self) -> list[Update]:
        self.gaps, self._has_gap = self.gaps + 1, False
        live = self._pop_all()
        # Replies are read first and passed on last, so that each still follows the events of its run.
        replies = await self._replay(self._replies)
        events = await self._replay(self._events) if self.has_events else []
        updates = self._unseen(itertools.chain(events, live, replies))
        whole = [update for update in updates if not isinstance(update.item, MessageUpdate | ToolExecutionUpdate)]
        return sorted(whole, key=lambda update: isinstance(update.item, Reply))

    async def _replay(self, subject: str) -> list[Msg]:
        for _ in range(_REPLAY_ATTEMPTS):
            try:
                return await self._js.replay(self._stream, subject, self._complete_at - _CLOCK_SKEW_S, _MAX_REMEMBERED)
            except BusError as error:
                if type(error) is NotSent:  # no permission, or the next reconnect brings another try
                    break
                await asyncio.sleep(1)
        return []

    def _pop_all(self) -> list[Arrival]:
        return [self._pop() for _ in range(len(self._waiting))]

    def _unseen(self, messages: Iterable[Msg | Arrival]) -> list[Update]:
        updates = []
        for message in messages:
            for update in self._decode(message.subject, message.data):
                if (key := hash(update.item.id if isinstance(update.item, Reply) else update.data)) not in self._seen:
                    updates.append(update)
                    self._seen[key] = None
                    if len(self._seen) > _MAX_REMEMBERED:
                        self._seen.popitem(last=False)
        return updates
