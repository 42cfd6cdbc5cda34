"""One sender's input between the inbox and the outbox."""

import collections
from dataclasses import dataclass

import structlog

from natter.agent.errors import AgentError
from natter.agent.events import Reply
from natter.agent.messages import Content, Image, Text, UserMessage
from natter.bus.inbox import Delivery, DirectDelivery
from natter.bus.jetstream import with_retries
from natter.cluster.router import is_from_operator, origin, trace_headers
from natter.conversation.writer import refusal
from natter.protocol.inputs import Delete, Input, Open, Prompt, refusal_id
from natter.protocol.parser import REPLY_TO_HEADER, Body, Part
from natter.runtime.replica import Replica

log = structlog.get_logger()

_SMALL_BYTES = 16 << 10  # not worth a second read from the inbox
_UNREAD_BYTES = 1 << 20
_JOINED_BYTES = 128 << 10
_MAX_COPIES = 16
_MAX_DIRECT = 16


@dataclass(slots=True, eq=False)
class Received:
    id: str
    key: str
    first_arrived: int
    from_operator: bool
    delivery: Delivery
    body: Body

    @property
    def is_large(self) -> bool:
        """Whether it is a message whose content takes room, here or once its files are read."""
        parts = self.body.parts
        return bool(parts) and (
            len(self.delivery.data) > _SMALL_BYTES or not all(isinstance(part, Text | Image) for part in parts)
        )

    def is_answered_by(self, reply: Reply) -> bool:
        if reply.kind == "refusal":
            return reply.id == refusal_id(self.key)
        return self.id in reply.in_reply_to and not self.body.error


class Mailbox:
    """An input is acknowledged only once the outbox has its reply, so the inbox is the list of unfinished work.

    The inbox thus keeps whatever has to wait, and one sender's queue takes little memory however long it is.
    """

    def __init__(self, replica: Replica, sender_id: str, token: str) -> None:
        self._replica, self._sender_id, self._token = replica, sender_id, token
        self.unread: collections.deque[Delivery] = collections.deque()
        self._deliveries: dict[tuple[int, int], Delivery] = {}
        self._read: dict[Delivery, Received] = {}
        self._resolved: set[Delivery] = set()
        """The messages whose files are in memory, and not in the journal yet."""
        self._unread_bytes = 0

    def add(self, delivery: Delivery) -> None:
        if known := self._deliveries.get(delivery.identity):
            known.ack_subject = delivery.ack_subject
            return
        if isinstance(delivery, DirectDelivery):
            self._limit_direct()
        elif self.unread and self._unread_bytes + len(delivery.data) > _UNREAD_BYTES:
            delivery.drop_data()
        delivery.charge(is_first=not self._deliveries)
        self._deliveries[delivery.identity] = delivery
        self._unread_bytes += len(delivery.data)
        self.unread.append(delivery)

    async def read_next(self) -> Received | None:
        """None if it has been answered or erased meanwhile."""
        delivery = self.unread.popleft()
        self._unread_bytes = max(0, self._unread_bytes - len(delivery.data)) if self.unread else 0
        if delivery.identity not in self._deliveries:
            return None
        if not await self._restore(delivery):
            self._ack(delivery)
            return None
        self._read[delivery] = self._received(delivery)
        return self._read[delivery]

    @property
    def oldest_arrival(self) -> int | None:
        """In nanoseconds."""
        return next((one.arrived for one in self._deliveries.values() if not isinstance(one, DirectDelivery)), None)

    def deletions(self) -> list[Received]:
        """The valid `delete` commands here, whether or not their turn has come."""
        likely = (one for one in self._deliveries.values() if len(one.data) <= _SMALL_BYTES and b"delete" in one.data)
        found = map(self._received, likely)
        return [one for one in found if isinstance(one.body.command, Delete) and not one.body.error]

    def start_over(self) -> None:
        self._release_files(*self._resolved)
        self._read.clear()
        self.unread = collections.deque(self._deliveries.values())

    def to_input(self, received: Received, said: Prompt | Open | None = None) -> Input:
        """Without `said`, a message stays in the inbox until `prompt` is asked for it."""
        body, delivery = received.body, received.delivery
        return Input(
            received.id,
            received.key,
            body.command or said or Prompt(None, body.mode),
            delivery.arrived,
            delivery.sequence,
            received.first_arrived,
            body.metadata,
            received.from_operator,
            trace_headers(delivery.headers) if delivery.headers else None,
        )

    async def prompt(self, received: Received) -> Prompt:
        """Raises `AgentError` for a file that cannot be used."""
        delivery, parts = received.delivery, received.body.parts
        if not parts:
            if not await self._restore(delivery):
                raise AgentError("not_found", "the message was erased from the inbox while it waited")
            parts = self._parse(delivery, received.from_operator).parts
        content = await self._resolve(delivery, parts)
        if (content != parts or not received.body.parts) and delivery.identity in self._deliveries:
            size = sum(len(part.url if isinstance(part, Image) else part.text) for part in content)
            delivery.charge(extra_bytes=size)
        return Prompt(UserMessage(content), received.body.mode)

    def leave_in_inbox(self, received: Received) -> None:
        received.body.parts = []
        received.delivery.drop_data()
        received.delivery.limit_charge(_SMALL_BYTES)

    def joined_run(self, input_id: str) -> Received | None:
        """From here on the session has the content, and answers for its size."""
        received = next((received for received in self._read.values() if received.id == input_id), None)
        if received:
            self._release_files(received.delivery)
        if received and received.delivery.charged > _JOINED_BYTES:
            self.leave_in_inbox(received)
        return received

    def keep_copy(self, copy: Received) -> None:
        """Of a message that is pending. It is kept for its reply subject, and in case the first is refused."""
        if copy.is_large:
            self.leave_in_inbox(copy)
        copies = [one for one in self._read.values() if one.id == copy.id and not one.body.error][1:]
        if len(copies) > _MAX_COPIES:
            self.ack(copies[0])

    def stop_counting(self) -> None:
        for received in self._read.values():
            received.delivery.limit_charge(0)

    def find(self, key: str) -> Received | None:
        return next((received for received in self._read.values() if received.key == key), None)

    async def settle(self, reply: Reply) -> None:
        # A copy from a replica that was frozen could come after the outbox has forgotten the ID, or after `delete`.
        await self._replica.ownership.wait_for_lease()
        answered = [received for received in self._read.values() if received.is_answered_by(reply)]
        if reply.error and reply.result and reply.result.get("given_up"):
            for received in answered:
                await self.dead_letter(received, reply.error.message)
        await self._replica.outbox.reply(self._token, reply, [received.body for received in answered])
        for received in answered:
            self.ack(received)
            self._replica.telemetry.replied(reply, received.id, received.first_arrived)

    def read_copies_again(self, refused: Received) -> None:
        """A refusal uses no ID up, so the copies that waited for this message's reply now stand for themselves."""
        copies = [one.delivery for one in self._read.values() if one.id == refused.id and one is not refused]
        for copy in reversed(copies):
            del self._read[copy]
            self.unread.appendleft(copy)

    async def refuse(self, received: Received, error: AgentError) -> None:
        """Needs no journal: a redelivery is refused for the same reason, under the same ID."""
        await self.settle(refusal(self._sender_id, received.id, received.key, error, received.body.metadata))

    async def dead_letter(self, received: Received, reason: str) -> None:
        await self._restore(received.delivery)
        await self._replica.outbox.dead_letter(received.delivery, received.key, reason, self._token, self._sender_id)
        self._replica.metrics.dead_letters.inc()
        log.warning("dead_letter", session_id=self._sender_id, message_id=received.id, reason=reason)

    def ack(self, received: Received) -> None:
        self._ack(received.delivery)

    def release(self) -> None:
        """Whoever serves the partition next gets them all again."""
        self._release_files(*self._resolved)
        self.unread.clear()
        self._read.clear()
        while self._deliveries:
            self._deliveries.popitem()[1].limit_charge(0)

    def _ack(self, delivery: Delivery) -> None:
        self._deliveries.pop(delivery.identity, None)
        self._read.pop(delivery, None)
        self._release_files(delivery)
        delivery.ack(self._replica.js.connection)

    def _limit_direct(self) -> None:
        """The oldest gives way, since its caller has most likely sent it again."""
        direct = [one for one in self.unread if isinstance(one, DirectDelivery)]
        if len(direct) >= _MAX_DIRECT:
            self.unread.remove(direct[0])
            self._ack(direct[0])

    def _received(self, delivery: Delivery) -> Received:
        key, first_arrived = origin(delivery, self._replica.inbox)
        from_operator = is_from_operator(delivery, self._replica.names)
        body = self._parse(delivery, from_operator)
        return Received(body.id or key, key, first_arrived, from_operator, delivery, body)

    async def _resolve(self, delivery: Delivery, parts: list[Part]) -> list[Content]:
        """The sender has one share of the memory for files, so that messages which join together never deadlock."""
        self._resolved.add(delivery)
        try:
            content = await self._replica.files.resolve(parts, self)
        except BaseException:
            self._release_files(delivery)
            raise
        if delivery.identity not in self._deliveries:  # answered or given up meanwhile
            self._release_files(delivery)
        return content

    def _release_files(self, *deliveries: Delivery) -> None:
        self._resolved.difference_update(deliveries)
        if not self._resolved:
            self._replica.files.release(self)

    def _parse(self, delivery: Delivery, from_operator: bool) -> Body:
        reply_to = delivery.headers.get(REPLY_TO_HEADER)
        return self._replica.reader.read(delivery.data, self._sender_id, from_operator=from_operator, reply_to=reply_to)

    async def _restore(self, delivery: Delivery) -> bool:
        """Reads dropped data again. False if the inbox no longer has it."""
        if delivery.has_data:
            return True
        stored = await with_retries(self._replica.js.get, self._replica.names.inbox_stream, delivery.sequence)
        # A server that has lost its store uses a sequence again. Its times have only microseconds here.
        if stored is None or abs(stored.time.timestamp() - delivery.arrived / 1e9) > 1e-3:
            return False
        delivery.data, delivery.has_data = stored.data, True
        return True
