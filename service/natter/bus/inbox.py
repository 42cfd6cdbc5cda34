"""Pulls input from the inbox, a partition at a time and in order, and counts it until it is acknowledged."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import NotSent
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream
from natter.protocol.subjects import Names

_OVERHEAD_BYTES = 16 << 10  # a session, a task and a request come with a sender's first input
_QUEUED_BYTES = 1 << 10
_NS = 1_000_000_000
_BATCH = 256
_LARGEST_PULL_BYTES = 128 << 20
_PULL_S = 30
_HEARTBEAT_S = 1.0
_SILENCE_S = 2.5
_SILENT_PULLS_BEFORE_BROKEN = 8


class InputBudget:
    """Counts the bytes of input in memory. Over the limit nothing more is pulled, and the backlog waits in NATS."""

    def __init__(self, limit_bytes: int) -> None:
        self.held_bytes = 0
        self._limit = limit_bytes
        self.has_room = asyncio.Event()
        self.has_room.set()

    @property
    def room_for(self) -> int:
        """About how many more small inputs fit."""
        return (self._limit - self.held_bytes) // _OVERHEAD_BYTES

    def change(self, by_bytes: int) -> None:
        self.held_bytes += by_bytes
        if self.held_bytes < self._limit:
            self.has_room.set()
        else:
            self.has_room.clear()


@dataclass(slots=True, eq=False)
class Delivery:
    """`subject` is the one it was sent to. `arrived` is when the inbox stored it, in nanoseconds."""

    subject: str
    data: bytes
    headers: Mapping[str, str]
    partition: int
    sequence: int
    arrived: int
    ack_subject: str
    budget: InputBudget
    charged: int = 0
    has_data: bool = True

    @property
    def identity(self) -> tuple[int, int]:
        """The same on a redelivery. A sequence alone is used again by a server that has lost its store."""
        return self.sequence, self.arrived

    def drop_data(self) -> None:
        """The inbox keeps it, under `sequence`, until it is acknowledged."""
        self.data, self.has_data = b"", False

    def charge(self, *, is_first: bool = True, extra_bytes: int = 0) -> None:
        """Counts it against the budget. `is_first` says that its sender has no other input here."""
        self._set_charge(len(self.data) + (_OVERHEAD_BYTES if is_first else _QUEUED_BYTES) + extra_bytes)

    def limit_charge(self, most_bytes: int) -> None:
        self._set_charge(min(self.charged, most_bytes))

    def ack(self, connection: Connection) -> None:
        """A lost acknowledgement only brings the input again."""
        connection.notify(self.ack_subject)
        self._set_charge(0)

    def _set_charge(self, size: int) -> None:
        self.budget.change(size - self.charged)
        self.charged = size


@dataclass(slots=True, eq=False, kw_only=True)
class DirectDelivery(Delivery):
    """A command that came past the inbox, and is stored nowhere. `origin` is its key and when it came.

    It stands right after the input that this replica has seen, whose `arrived` it takes. A `delete` thus covers
    that input, and none that is still to be pulled and answered.
    """

    origin: tuple[str, int]

    @property
    def identity(self) -> tuple[int, int]:
        return -1, id(self)

    def drop_data(self) -> None:
        """There is no other copy."""

    def ack(self, connection: Connection) -> None:
        self._set_charge(0)


class PartitionConsumer:
    """Once `is_broken`, it delivers nothing more: only a new consumer brings everything again in order."""

    def __init__(
        self,
        connection: Connection,
        names: Names,
        partition: int,
        consumer: str,
        budget: InputBudget,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.consumer = consumer
        self.is_broken = False
        self._connection, self._partition, self._budget, self._deliver = connection, partition, budget, deliver
        self._pull_subject = f"{JetStream(connection).api_prefix}.CONSUMER.MSG.NEXT.{names.inbox_stream}.{consumer}"
        self._stored_as, self._prefix = names.partition(partition)[:-1], names.prefix
        self._inbox = connection.client.new_inbox()
        self._numbers, self._pull_inbox = itertools.count(), ""
        self._subscription: Subscription | None = None
        self._task: asyncio.Task[None] | None = None
        self._pull_over = asyncio.Event()
        self._last_delivered = self._wanted = self._silent_pulls = 0
        self._heard_at = 0.0
        self._max_batch, self._pull_bytes, self._pulled_after = _BATCH, 0, 0

    async def start(self) -> None:
        self._subscription = await self._connection.client.subscribe_inline(f"{self._inbox}.*", self._on_message)
        self._task = asyncio.create_task(self._keep_pulling())

    async def stop(self) -> None:
        self.is_broken = True
        if self._task:
            self._task.cancel()
        subscription, self._subscription = self._subscription, None
        if subscription:
            with contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()

    def check(self) -> None:
        """Called on every tick. A pull can vanish with a server or a leader, and only its silence tells."""
        if self._task and self._task.done():
            self.is_broken = True
        elif not self._pull_over.is_set() and time.monotonic() - self._heard_at > _SILENCE_S:
            self._silent_pulls += 1
            self.is_broken |= self._silent_pulls > _SILENT_PULLS_BEFORE_BROKEN
            self._pull_over.set()

    async def _keep_pulling(self) -> None:
        while not self.is_broken:
            await self._budget.has_room.wait()
            self._pull_over.clear()
            self._pull_inbox = f"{self._inbox}.{next(self._numbers)}"
            self._heard_at = time.monotonic()
            self._wanted = max(1, min(self._max_batch, self._budget.room_for // 16))
            self._pulled_after = self._last_delivered
            self._pull_bytes = max(self._pull_bytes, self._connection.max_payload + (64 << 10))
            request = {
                "batch": self._wanted,
                "max_bytes": self._pull_bytes,
                "expires": _PULL_S * _NS,
                "idle_heartbeat": int(_HEARTBEAT_S * _NS),
            }
            with contextlib.suppress(NotSent):
                self._connection.publish(self._pull_subject, msgspec.json.encode(request), reply=self._pull_inbox)
            await self._pull_over.wait()

    def _on_message(self, message: Msg) -> None:
        if self.is_broken:
            return
        if not message.reply.startswith("$JS.ACK."):
            self._on_status(message.headers or {}, message.subject)
            return
        self._heard_at, self._silent_pulls = time.monotonic(), 0
        tokens = message.reply.split(".")
        sequence, delivered, arrived = map(int, tokens[5:8] if len(tokens) == 9 else tokens[7:10])
        if delivered != self._last_delivered + 1:
            self.is_broken = True
            return
        self._last_delivered, self._pull_bytes = delivered, 0
        self._wanted -= 1
        if self._wanted <= 0:
            self._pull_over.set()
        subject = message.subject
        if subject.startswith(self._stored_as):
            subject = f"{self._prefix}.{subject[len(self._stored_as) :]}"
        headers = message.headers or {}
        self._deliver(
            Delivery(subject, message.data, headers, self._partition, sequence, arrived, message.reply, self._budget)
        )

    def _on_status(self, headers: dict[str, str], inbox: str) -> None:
        status, description = headers.get("Status"), headers.get("Description", "")
        if status == "100":
            self._heard_at, self._silent_pulls = time.monotonic(), 0
            # With no later delivery to show the gap, this is how a lost one is found.
            self.is_broken |= int(headers.get("Nats-Last-Consumer", self._last_delivered)) != self._last_delivered
        elif inbox != self._pull_inbox:
            return  # that pull has a successor already, and with a second one they would pile up
        elif "MaxRequestBatch" in description and self._wanted > 1:
            self._max_batch = self._wanted // 2  # the server's `max_request_batch` is lower
            self._pull_over.set()
        elif "Exceeds MaxBytes" in description and self._pull_bytes < _LARGEST_PULL_BYTES:
            if self._pulled_after == self._last_delivered:  # the next message's sender had a higher `max_payload`
                self._pull_bytes *= 2
            self._pull_over.set()
        elif status == "408" or "Batch Completed" in description:
            self._pull_over.set()
        elif status in ("409", "503"):
            self._heard_at = 0.0  # an election or a shutdown: pull again on the next tick, not in a tight loop
