"""One sender's input between the inbox and the outbox."""

from dataclasses import dataclass

import structlog

from natter.agent.errors import AgentError
from natter.agent.messages import Image, UserMessage
from natter.agent.reply import Reply
from natter.bus.delivery import Delivery
from natter.bus.router import origin, trace_headers
from natter.bus.wire import REPLY_TO_HEADER, Body
from natter.conversation.inputs import Input, Open, Prompt, refusal_id
from natter.conversation.ledger import refusal
from natter.runtime.replica import Replica

log = structlog.get_logger()


@dataclass(slots=True, eq=False)
class Received:
    id: str
    key: str
    first_arrived: int
    from_operator: bool
    delivery: Delivery
    body: Body

    def is_answered_by(self, reply: Reply) -> bool:
        if reply.kind == "refusal":
            return reply.id == refusal_id(self.key)
        return self.id in reply.in_reply_to and not self.body.error


class Unanswered:
    """An input is acknowledged only once the outbox has its reply, so the inbox is the list of unfinished work."""

    def __init__(self, replica: Replica, sender_id: str, token: str) -> None:
        self._replica, self._sender_id, self._token = replica, sender_id, token
        self.inputs: dict[tuple[int, int], Received] = {}

    def __contains__(self, received: Received) -> bool:
        return self.inputs.get(received.delivery.identity) is received

    def add(self, delivery: Delivery, from_operator: bool) -> Received | None:
        """None for a redelivery of what is here already."""
        if known := self.inputs.get(delivery.identity):
            known.delivery.ack_subject = delivery.ack_subject
            return None
        key, first_arrived = origin(delivery, self._replica.inbox)
        reply_to = delivery.headers.get(REPLY_TO_HEADER)
        body = self._replica.reader.read(delivery.data, self._sender_id, from_operator=from_operator, reply_to=reply_to)
        received = Received(body.id or key, key, first_arrived, from_operator, delivery, body)
        self.inputs[delivery.identity] = received
        delivery.charge()
        return received

    async def to_input(self, received: Received, *, with_files: bool) -> Input:
        """Raises `AgentError` for a file that cannot be used. Without its files, a message is no more than its ID."""
        body, delivery = received.body, received.delivery
        said = body.command or (await self._prompt(received) if with_files else Open())
        return Input(
            received.id,
            received.key,
            said,
            delivery.arrived,
            delivery.sequence,
            received.first_arrived,
            body.metadata,
            received.from_operator,
            trace_headers(delivery.headers) if delivery.headers else None,
        )

    async def settle(self, reply: Reply) -> None:
        # A copy from a replica that was frozen could come after the outbox has forgotten the ID, or after `delete`.
        await self._replica.ownership.wait_for_lease()
        answered = [received for received in self.inputs.values() if received.is_answered_by(reply)]
        if reply.error and reply.result and reply.result.get("given_up"):
            for received in answered:
                await self.dead_letter(received, reply.error.message)
        await self._replica.outbox.reply(self._token, reply, [received.body for received in answered])
        for received in answered:
            self.ack(received)
            self._replica.telemetry.replied(reply, received.id, received.first_arrived)

    async def refuse(self, received: Received, error: AgentError) -> None:
        """Needs no journal: a redelivery is refused for the same reason, under the same ID."""
        await self.settle(refusal(self._sender_id, received.id, received.key, error, received.body.metadata))

    async def dead_letter(self, received: Received, reason: str) -> None:
        await self._replica.outbox.dead_letter(received.delivery, received.key, reason, self._token, self._sender_id)
        self._replica.metrics.dead_letters.inc()
        log.warning("dead_letter", session_id=self._sender_id, message_id=received.id, reason=reason)

    def ack(self, received: Received) -> None:
        self.inputs.pop(received.delivery.identity, None)
        received.delivery.ack(self._replica.js.connection)

    def find(self, input_id: str) -> Received | None:
        return next((received for received in self.inputs.values() if received.id == input_id), None)

    def let_go(self) -> None:
        """Whoever serves the partition next gets them all again."""
        while self.inputs:
            self.inputs.popitem()[1].delivery.release()

    async def _prompt(self, received: Received) -> Prompt:
        parts = received.body.parts
        content = await self._replica.files.resolve(parts)
        if content != parts and received in self:
            received.delivery.charge(sum(len(part.url if isinstance(part, Image) else part.text) for part in content))
        return Prompt(UserMessage(content), received.body.mode)
