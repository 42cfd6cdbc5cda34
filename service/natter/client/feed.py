"""What the service publishes for a sender: in order, and with no gap or repeat across a reconnect."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterable
from typing import cast

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import BusError, NotSent
from natter.agent.events import AnyEvent, MessageUpdate, Reply, ToolExecutionUpdate
from natter.agent.text import decode_json, new_id, timestamp
from natter.bus.client import NumberedMsg
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream
from natter.client.requests import ask_jetstream, check_permission
from natter.protocol.subjects import Names

Item = AnyEvent | Reply

_EVENT: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent)
_REPLY = msgspec.json.Decoder(Reply)
_MAX_WAITING_BYTES = 32 << 20
_MAX_REMEMBERED = 100_000
_CLOCK_SKEW_S = 10
_POLL_S = 0.2
_REPLAY_TIMEOUT_S = 2
_REPLAY_ATTEMPTS = 5


class Feed:
    """Listens live, and reads the outbox for what it missed if the NATS user may. `token` may be `*`."""

    def __init__(self, connection: Connection, names: Names, token: str, *, events: bool, deltas: bool) -> None:
        self.gaps = 0
        """Counts the times at which something may have been missed."""
        self._connection = connection
        self._stream = names.outbox_stream
        self._reply_stem = names.reply("")
        self._stored_subjects = [names.reply(token), *([names.event(token, "*")] if events else [])]
        self._subjects = [*self._stored_subjects, *([names.delta(token)] if deltas else [])]
        self._subscriptions: list[Subscription] = []
        self._waiting: list[NumberedMsg] = []
        self._waiting_bytes = 0
        self._arrived = asyncio.Event()
        self._seen: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._complete_at = time.time()
        self._connection_number = self._connection.number

    async def open(self) -> None:
        self._connection.client.number_arrivals()
        try:
            for subject in reversed(self._subjects):  # replies last, since only the last refusal is known
                self._subscriptions.append(await self._connection.subscribe(subject, self._on_message))
        except nats.errors.Error as error:
            raise NotSent(f"cannot listen for replies: {error}") from None
        await self._connection.flush()
        check_permission(self._connection, self._subjects[0])

    async def aclose(self) -> None:
        for subscription in self._subscriptions:
            await _unsubscribe(subscription)

    async def read(self) -> list[Item]:
        """What has come since the last call. Returns within a moment even if that is nothing."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S):
                await self._arrived.wait()
        if self._connection.client.is_closed:
            raise BusError("the connection to NATS is closed")
        if self._connection_number != self._connection.number or self._waiting_bytes > _MAX_WAITING_BYTES:
            if self._connection.is_connected:
                return await self._catch_up()
            await asyncio.sleep(_POLL_S)
            return []
        # A dead connection looks alive for a while, so only an arrival proves that nothing was missed before it.
        if self._waiting:
            self._complete_at = time.time()
        return self._unseen(self._take_waiting())

    async def _catch_up(self) -> list[Item]:
        self.gaps += 1
        self._connection_number = self._connection.number
        live = self._take_waiting()
        # Replies are read first and passed on last, so that each still follows the events of its run.
        replies, *events = [await self._replay(subject) for subject in self._stored_subjects]
        items = self._unseen([*itertools.chain(*events), *live, *replies])
        whole = [item for item in items if not isinstance(item, MessageUpdate | ToolExecutionUpdate)]
        return sorted(whole, key=lambda item: isinstance(item, Reply))

    async def _replay(self, subject: str) -> list[Msg]:
        for _ in range(_REPLAY_ATTEMPTS):
            try:
                return [message async for message in self._stored(subject)]
            except (BusError, TimeoutError, nats.errors.Error) as error:
                if type(error) is NotSent:  # no permission, or the next reconnect brings another try
                    break
                await asyncio.sleep(1)
        return []

    async def _stored(self, subject: str) -> AsyncIterator[Msg]:
        client, name = self._connection.client, new_id()
        subscription = await client.subscribe(client.new_inbox())
        config = {
            "name": name,
            "filter_subject": subject,
            "deliver_subject": subscription.subject,
            "deliver_policy": "by_start_time",
            "opt_start_time": timestamp(self._complete_at - _CLOCK_SKEW_S),
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
        }
        try:
            receipt = await ask_jetstream(
                self._connection,
                f"{JetStream(self._connection).api_prefix}.CONSUMER.CREATE.{self._stream}.{name}.{subject}",
                msgspec.json.encode({"stream_name": self._stream, "config": config}),
                _REPLAY_TIMEOUT_S,
            )
            more = receipt.num_pending or receipt.delivered.consumer_seq
            for _ in range(_MAX_REMEMBERED if more else 0):
                message = await subscription.next_msg(_REPLAY_TIMEOUT_S)
                yield message
                if not message.metadata.num_pending:
                    break
        finally:
            await _unsubscribe(subscription)

    async def _on_message(self, message: Msg) -> None:
        if self._waiting_bytes <= _MAX_WAITING_BYTES:
            self._waiting.append(cast(NumberedMsg, message))
            self._waiting_bytes += len(message.data) + len(message.subject)
        self._arrived.set()

    def _take_waiting(self) -> list[NumberedMsg]:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._arrived.clear()
        return sorted(waiting, key=lambda message: message.arrival)

    def _unseen(self, messages: Iterable[Msg]) -> list[Item]:
        items = []
        for message in messages:
            item = self._decode(message)
            key = hash(item.id if isinstance(item, Reply) else message.data)
            if item and key not in self._seen:
                items.append(item)
                self._seen[key] = None
                if len(self._seen) > _MAX_REMEMBERED:
                    self._seen.popitem(last=False)
        return items

    def _decode(self, message: Msg) -> Item | None:
        """None for what someone else put on the subject, and for events of a newer service."""
        try:
            if message.subject.startswith(self._reply_stem):
                return decode_json(message.data, _REPLY)
            return decode_json(message.data, _EVENT)
        except msgspec.DecodeError:
            return None


async def _unsubscribe(subscription: Subscription) -> None:
    with contextlib.suppress(nats.errors.Error):
        await subscription.unsubscribe()
