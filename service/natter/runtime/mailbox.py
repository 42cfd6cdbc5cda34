"""One sender's input between the inbox and the outbox."""

import collections
from collections.abc import Collection, Iterable, Sequence

import structlog

from natter.agent.errors import AgentError
from natter.agent.events import Reply
from natter.agent.messages import Content, Image, Text, UserMessage, has_file, size_of
from natter.agent.state import ReturnAddress
from natter.bus.inbox import Delivery, DirectDelivery
from natter.bus.jetstream import with_retries
from natter.cluster.router import is_from_operator, origin, trace_headers
from natter.conversation.screening import may_be_kept
from natter.protocol.envelopes import detect
from natter.protocol.inputs import Delete, Input, Link, ObjectName, Part, refusal, refusal_id
from natter.protocol.parser import REPLY_TO_HEADER
from natter.runtime.replica import Replica

log = structlog.get_logger()

_SMALL_BYTES = 16 << 10  # not worth a second read from the inbox
_UNREAD_BYTES = 1 << 20
_JOINED_BYTES = 128 << 10
_MAX_COPIES = 16
_MAX_DIRECT = 16


class Mailbox:
    """An input is acknowledged only once the outbox has its reply, or the journal all that the reply needs.

    The inbox thus keeps whatever has to wait, and one sender's queue takes little memory however long it is.
    """

    def __init__(self, replica: Replica, sender_id: str, token: str) -> None:
        self._replica, self._sender_id, self._token = replica, sender_id, token
        self.unread: collections.deque[Delivery] = collections.deque()
        self._deliveries: dict[tuple[int, int], Delivery] = {}
        self._read: dict[Input, Delivery] = {}
        self._kept: dict[Input, Delivery] = {}
        """Input that needs no further reply, and stays in the inbox to bring a replica back after a crash."""
        self._resolved: set[Delivery] = set()
        """The messages whose files are in memory, and not in the journal yet."""
        self._unread_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._deliveries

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

    async def read_next(self) -> Input | None:
        """None if it has been answered or erased meanwhile."""
        delivery = self.unread[0]
        size = len(delivery.data)
        is_there = delivery.identity in self._deliveries and await self._restore(delivery)
        if delivery not in self.unread:
            return None
        self.unread.remove(delivery)
        self._unread_bytes = max(0, self._unread_bytes - size) if self.unread else 0
        if not is_there:
            self._ack(delivery)
            return None
        self._read[one := self._parse(delivery)] = delivery
        return one

    def inputs(self, thread_id: str) -> list[Input]:
        """The thread's unanswered input, as far as it has been read."""
        return [one for one in self._read if one.thread_id == thread_id]

    def holds(self, one: Input) -> bool:
        return one in self._read

    def is_direct(self, one: Input) -> bool:
        return isinstance(self._read.get(one), DirectDelivery)

    def oldest_arrival(self, but: Collection[str]) -> int | None:
        """In nanoseconds, without the input of these threads."""
        waiting = {delivery for one, delivery in self._read.items() if one.thread_id in but}
        counted = (one for one in self._deliveries.values() if not (one in waiting or isinstance(one, DirectDelivery)))
        return next((one.arrived for one in counted), None)

    def deletions(self) -> list[tuple[Input, bool]]:
        """The valid `delete` commands here, whether or not their turn has come, and whether each came directly."""
        likely = (one for one in self._deliveries.values() if len(one.data) <= _SMALL_BYTES and b"delete" in one.data)
        found = ((self._parse(one), isinstance(one, DirectDelivery)) for one in likely)
        return [(one, is_direct) for one, is_direct in found if isinstance(one.command, Delete) and not one.error]

    def read_again(self, inputs: Iterable[Input]) -> None:
        """Puts them back at the front, in the order in which they came."""
        again = {delivery for one in inputs if (delivery := self._read.pop(one, None))}
        self._release_files(*again)
        self.unread.extendleft(one for one in reversed(self._deliveries.values()) if one in again)

    def start_over(self, thread_id: str) -> None:
        for one in [one for one in self._kept if one.thread_id == thread_id]:
            self._read[one] = self._kept.pop(one)
        self.read_again(self.inputs(thread_id))

    def is_large(self, one: Input) -> bool:
        """Whether it is a message whose content takes room, here or once its files are read."""
        return bool(one.parts) and (
            len(self._read[one].data) > _SMALL_BYTES or not all(isinstance(part, Text | Image) for part in one.parts)
        )

    async def fetch(self, one: Input) -> UserMessage | None:
        """The message with its files read; None if it is no longer held here. Raises `AgentError` to refuse it."""
        if not (delivery := self._read.get(one)):
            return None
        if not (parts := one.parts):
            if not await self._restore(delivery):
                raise AgentError("not_found", "the message was erased from the inbox while it waited")
            parts = self._parse(delivery).parts
        content = await self._resolve(delivery, parts)
        if (content != parts or not one.parts) and delivery.identity in self._deliveries:
            delivery.charge(extra_bytes=sum(map(size_of, content)))
        return UserMessage(content)

    def leave_in_inbox(self, one: Input) -> None:
        one.parts, one.message = [], None
        self._read[one].drop_data()
        self._read[one].limit_charge(_SMALL_BYTES)

    def joined_run(self, thread_id: str, input_id: str) -> Input | None:
        """From here on the session has the content, and answers for its size."""
        if found := next((one for one in self._read if one.id == input_id and one.thread_id == thread_id), None):
            self._release_files(self._read[found])
            if self._read[found].charged > _JOINED_BYTES:
                self.leave_in_inbox(found)
        return found

    def copies(self, of: Input) -> list[Input]:
        """The other valid inputs with its ID."""
        return [one for one in self.inputs(of.thread_id) if one.id == of.id and one is not of and not one.error]

    def keep_copy(self, copy: Input) -> None:
        """Of a message that is pending. It is kept for its reply subject, and in case the first is refused."""
        if self.is_large(copy):
            self.leave_in_inbox(copy)
        if len(others := self.copies(copy)) > _MAX_COPIES:
            self.ack(others[1])

    def stop_counting(self, thread_id: str) -> None:
        for one in self.inputs(thread_id):
            self._read[one].limit_charge(0)

    async def settle(
        self, thread_id: str, reply: Reply, returns: Sequence[ReturnAddress] = (), *, keep: bool = False
    ) -> None:
        """Publishes the reply, and acknowledges what it answers, or with `keep` leaves that to `ack_kept`."""
        # A copy from a replica that was frozen could come after the outbox has forgotten the ID, or after `delete`.
        await self._replica.ownership.wait_for_lease()
        answered = [one for one in self._read if one.thread_id == thread_id and _answers(reply, one)]
        if reply.error and reply.result and reply.result.get("given_up"):
            for one in answered:
                await self.dead_letter(one, reply.error.message)
        parked = [
            Input(one.input_id, reply_to=one.reply_to, envelope=detect(one.envelope or {}), first_arrived=one.arrived)
            for one in returns
        ]
        await self._replica.outbox.reply(self._token, reply, answered + parked)
        for one in answered:
            (self.keep if keep else self.ack)(one)
        for one in answered + parked:
            self._replica.telemetry.replied(reply, one.id, one.first_arrived, was_parked=not one.key)
        self._replica.telemetry.unasked(reply)

    async def refuse(self, one: Input, error: AgentError) -> None:
        """Needs no journal: a redelivery is refused for the same reason, under the same ID."""
        await self.settle(one.thread_id, refusal(self._sender_id, one, error))

    async def dead_letter(self, one: Input, reason: str) -> None:
        await self._restore(delivery := self._read[one])
        outbox, where = self._replica.outbox, (self._token, self._sender_id, one.thread_id)
        has_passed = outbox.is_guarded and await self._passes_guards(delivery)
        await outbox.dead_letter(delivery, one.key, reason, *where, has_passed=has_passed)
        self._replica.metrics.dead_letters.inc()
        log.warning("dead_letter", session_id=self._sender_id, message_id=one.id, reason=reason)

    def ack(self, one: Input) -> None:
        if delivery := self._read.pop(one, None):
            self._ack(delivery)

    def keep(self, one: Input) -> None:
        if delivery := self._read.pop(one, None):
            self._kept[one] = delivery
            delivery.limit_charge(_SMALL_BYTES)

    def ack_kept(self, thread_id: str) -> None:
        for one in [one for one in self._kept if one.thread_id == thread_id]:
            self._ack(self._kept.pop(one))

    def release(self) -> None:
        """Whoever serves the partition next gets them all again."""
        self._release_files(*self._resolved)
        for held in (self.unread, self._read, self._kept):
            held.clear()
        while self._deliveries:
            self._deliveries.popitem()[1].limit_charge(0)

    async def _passes_guards(self, delivery: Delivery) -> bool:
        """Of the body as it was sent. The files that it only names are not part of it."""
        sent = self._parse(delivery)
        content = [part for part in sent.parts if not isinstance(part, ObjectName | Link)]
        if all(isinstance(part, Text | Image) for part in content) and not sent.command:
            sent.message = UserMessage(content)
        return await may_be_kept(self._replica.setup, self._sender_id, sent)

    def _ack(self, delivery: Delivery) -> None:
        self._release_files(delivery)
        if self._deliveries.pop(delivery.identity, None):
            delivery.ack(self._replica.js.connection)

    def _limit_direct(self) -> None:
        """The oldest gives way, since its caller has most likely sent it again."""
        direct = [one for one in self.unread if isinstance(one, DirectDelivery)]
        if len(direct) >= _MAX_DIRECT:
            self.unread.remove(direct[0])
            self._ack(direct[0])

    def _parse(self, delivery: Delivery) -> Input:
        replica, headers = self._replica, delivery.headers
        from_operator, reply_to = is_from_operator(delivery, replica.names), headers.get(REPLY_TO_HEADER)
        one = replica.parser.read(delivery.data, self._sender_id, from_operator=from_operator, reply_to=reply_to)
        one.key, one.first_arrived = origin(delivery, replica.inbox)
        one.id, one.arrived, one.sequence = one.id or one.key, delivery.arrived, delivery.sequence
        one.trace_headers = trace_headers(headers) if headers else None
        return one

    async def _resolve(self, delivery: Delivery, parts: list[Part]) -> list[Content]:
        """The sender has one share of the memory for files, so that messages which join together never deadlock."""
        self._resolved.add(delivery)
        try:
            content, setup = await self._replica.files.resolve(parts, self), self._replica.setup
            if has_file(content) and (problem := setup.why_not_upgraded()):
                raise AgentError("busy", f"files cannot be used yet: {problem}")
            content = await setup.files.read(self._sender_id, content)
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


def _answers(reply: Reply, one: Input) -> bool:
    if reply.kind == "refusal":
        return reply.id == refusal_id(one.key)
    return one.id in reply.in_reply_to and not one.error
