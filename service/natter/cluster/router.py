"""Sends input that came on another subject to its sender's own, where the partition's owner will find it."""

import asyncio
import collections
import time
from collections.abc import Callable, Mapping

import structlog
from msgspec import Struct

from natter.agent.errors import AgentError, BusError, JetStreamError, PayloadTooLarge
from natter.bus.inbox import Delivery, DirectDelivery
from natter.bus.jetstream import MESSAGE_TOO_LARGE, STORE_FAILED, JetStream
from natter.bus.outbox import Outbox
from natter.bus.storage import is_out_of_storage
from natter.bus.streams import Inbox
from natter.protocol.inputs import refusal
from natter.protocol.parser import RELAYED_HEADER, REPLY_TO_HEADER, Parser, sender_in
from natter.protocol.subjects import TRACE_HEADERS, Names, check_native, from_token, to_token

log = structlog.get_logger()

_ORIGIN_HEADER = "Natter-Origin"
_WAIT_FOR_ROOM_S = 2.0


class _Nobody(Struct, frozen=True):
    """Stands for the sender of input that has no usable one."""

    reason: str


def trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value[:512] for name, value in headers.items() if name.lower() in TRACE_HEADERS}


def origin(delivery: Delivery, inbox: Inbox) -> tuple[str, int]:
    """The input's key and the time it first arrived. Both stay the same when it is routed or redelivered."""
    if isinstance(delivery, DirectDelivery):
        return delivery.origin
    if claimed := delivery.headers.get(_ORIGIN_HEADER):
        key, _, arrived = claimed.partition(" ")
        if delivery.headers.get("Nats-Msg-Id") == inbox.digest("routed", key, arrived):
            return key, int(arrived)
    return inbox.digest(delivery.sequence, delivery.arrived), delivery.arrived


def channel_and_token(subject: str, names: Names) -> tuple[str, str | None]:
    """`chat` or `control`, and what stands for the sender, as it was typed."""
    if not subject.startswith(f"{names.prefix}."):
        return "chat", None
    channel, _, token = subject[len(names.prefix) + 1 :].partition(".")
    return channel, token or None


def is_from_operator(delivery: Delivery, names: Names) -> bool:
    return channel_and_token(delivery.subject, names)[0] == "control" and RELAYED_HEADER not in delivery.headers


class Router:
    """One partition's misaddressed input. A sender's goes one message at a time, to keep its order."""

    def __init__(
        self, js: JetStream, names: Names, inbox: Inbox, outbox: Outbox, parser: Parser, count: Callable[[str], None]
    ) -> None:
        self._js, self._names, self._inbox, self._outbox, self._parser = js, names, inbox, outbox, parser
        self._count = count
        self._held: dict[tuple[int, int], Delivery] = {}
        self._lanes: dict[str | _Nobody, collections.deque[Delivery]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._full_since: float | None = None

    def deliver(self, delivery: Delivery) -> None:
        if known := self._held.get(delivery.identity):
            known.ack_subject = delivery.ack_subject
            return
        sender = self._sender_of(delivery)
        delivery.charge(is_first=sender not in self._lanes)
        self._held[delivery.identity] = delivery
        if sender not in self._lanes:
            self._lanes[sender] = collections.deque()
            task = asyncio.create_task(self._work(sender))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._lanes[sender].append(delivery)

    @property
    def oldest_arrival(self) -> int | None:
        """Of the input that is held here, in nanoseconds."""
        return next((delivery.arrived for delivery in self._held.values()), None)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        while self._held:
            self._held.popitem()[1].limit_charge(0)

    def _sender_of(self, delivery: Delivery) -> str | _Nobody:
        channel, typed = channel_and_token(delivery.subject, self._names)
        try:
            sender_id = from_token(typed) if typed else sender_in(delivery.data)
            to_token(sender_id)
            if channel != "control":
                check_native(sender_id)
        except ValueError as error:
            return _Nobody("the sender ID is not UTF-8" if isinstance(error, UnicodeError) else str(error))
        return sender_id

    async def _work(self, sender: str | _Nobody) -> None:
        lane, logged = self._lanes[sender], False
        while lane:
            try:
                await (self._route(lane[0], sender) if isinstance(sender, str) else self._dead_letter(lane[0], sender))
            except BusError as error:
                if not logged:
                    log.warning("routing_failed", error=str(error))
                logged = True
                if is_out_of_storage(error) and self._outbox.storage:
                    self._outbox.storage.note_refusal(error)
                await asyncio.sleep(0.2)
            else:
                self._held.pop(lane.popleft().identity).ack(self._js.connection)
        del self._lanes[sender]

    async def _dead_letter(self, delivery: Delivery, nobody: _Nobody) -> None:
        key, _ = origin(delivery, self._inbox)
        await self._outbox.dead_letter(delivery, key, f"no usable sender: {nobody.reason}")
        log.warning("dead_letter", reason="no usable sender")
        self._count("dead")

    async def _route(self, delivery: Delivery, sender_id: str) -> None:
        key, arrived = origin(delivery, self._inbox)
        channel, token = channel_and_token(delivery.subject, self._names)[0], to_token(sender_id)
        headers = trace_headers(delivery.headers) | {
            _ORIGIN_HEADER: f"{key} {arrived}",
            "Nats-Msg-Id": self._inbox.digest("routed", key, str(arrived)),
        }
        if reply_to := delivery.headers.get(REPLY_TO_HEADER):
            headers[REPLY_TO_HEADER] = reply_to
        if refused := await self._publish(f"{self._names.prefix}.{channel}.{token}", delivery.data, headers):
            body = self._parser.read(delivery.data, sender_id, from_operator=channel == "control", reply_to=reply_to)
            body.id, body.key = body.id or key, key
            await self._outbox.reply(token, refusal(sender_id, body, refused), [body])
            self._count(refused.code)

    async def _publish(self, subject: str, data: bytes, headers: dict[str, str]) -> AgentError | None:
        try:
            await self._js.publish(subject, data, headers)
        except (PayloadTooLarge, JetStreamError) as error:
            if isinstance(error, PayloadTooLarge) or error.number == MESSAGE_TOO_LARGE:
                return AgentError("too_large", f"the message is too large to be routed; send it to {subject}")
            if error.number != STORE_FAILED:
                raise
            # An inbox that is full of input to be routed would never drain: refusing some is what makes room.
            self._full_since = self._full_since or time.monotonic()
            if time.monotonic() - self._full_since < _WAIT_FOR_ROOM_S:
                raise
            return AgentError("busy", "the inbox is full")
        self._full_since = None
        return None
