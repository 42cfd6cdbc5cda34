"""Everything that goes out: replies, events, deltas and dead letters."""

import base64
import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.errors import JetStreamError, NotSent
from natter.agent.events import Event, MessageUpdate, Reply, ToolExecutionUpdate
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import cut, timestamp
from natter.bus import mqtt
from natter.bus.connection import Headers
from natter.bus.inbox import Delivery
from natter.bus.jetstream import JetStream, Response, with_retries
from natter.bus.links import NO_LINKS, Links
from natter.bus.storage import Storage, publish_when_room
from natter.protocol.envelopes import reply_text
from natter.protocol.inputs import Envelope, Input
from natter.protocol.responses import fit
from natter.protocol.subjects import Names

log = structlog.get_logger()

_DELTAS = (MessageUpdate, ToolExecutionUpdate)


class DeadLetter(Struct, kw_only=True, omit_defaults=True):
    """The input is in `body`, or in `body_base64` if it is not UTF-8 or is smaller that way, or is `withheld`."""

    reason: str
    subject: str
    timestamp: str
    sender_id: str | None = None
    thread_id: str | None = None
    body: str | None = None
    body_base64: bytes | None = None
    truncated: bool = False
    withheld: bool = False


class _OfThread(Struct):
    thread_id: str | None = None


class Outbox:
    """With `storage`, a reply or a dead letter waits for room.

    With `guarded`, a dead letter keeps its body only if that has passed the guards.
    """

    def __init__(
        self,
        js: JetStream,
        names: Names,
        agent_name: str,
        storage: Storage | None = None,
        links: Links = NO_LINKS,
        mqtt_qos: int = 0,
        *,
        guarded: bool = False,
    ) -> None:
        self.storage, self._links, self.is_guarded = storage, links, guarded
        self._qos_header = mqtt.QOS_1 if mqtt_qos else None
        self._js, self._connection, self._names, self._agent_name = js, js.connection, names, agent_name

    def event(self, token: str, event: Event) -> None:
        data = fit(event, self._connection.max_payload)
        if type(event) in _DELTAS:
            self._connection.notify(self._names.delta(token), data)
            return
        self._connection.notify(subject := self._names.event(token, event.type), data, headers=self._qos_header)
        if self._qos_header:
            self._connection.notify(mqtt.stored_subject(subject), data, headers=self._qos_header)

    async def reply(self, token: str, reply: Reply, answered: Sequence[Input]) -> None:
        """Returns once the outbox has it. Each input's `reply_to` gets a copy, in the format that input came in."""
        subject, limit = self._names.reply(token), self._connection.max_payload
        if len(reply.in_reply_to) > 1 and len(msgspec.json.encode(reply.in_reply_to)) > limit // 4:
            await self._reply_in_halves(token, reply, answered)
            return
        data = stored = fit(reply, limit)
        copies: list[tuple[str, bytes]] = []
        link = await self._upload(reply) if any(one.envelope and one.envelope.has_links for one in answered) else None
        for body in answered:
            if envelope := body.envelope:
                copies += [(to, fit(self._wrapped(envelope, reply, to, link), limit)) for to in body.reply_to]
                # Both formats in one, so that the outbox still names each input in exactly one reply.
                stored = fit(self._wrapped(envelope, reply, subject, link) | msgspec.to_builtins(reply), limit)
            else:
                copies += [(to, data) for to in body.reply_to if (to, data) not in copies]
        await with_retries(self._store, subject, stored, reply.id, self._qos_header)
        for to, copy in copies:
            self._connection.notify(to, copy, headers=self._qos_header)
        if self._qos_header:
            for to, copy in [(subject, stored), *copies]:
                await with_retries(mqtt.store, self._connection, to, copy)

    async def dead_letter(
        self,
        delivery: Delivery,
        key: str,
        reason: str,
        token: str | None = None,
        sender_id: str | None = None,
        thread_id: str = DEFAULT_THREAD,
        *,
        has_passed: bool = False,
    ) -> None:
        letter = DeadLetter(reason=reason, subject=delivery.subject, timestamp=timestamp(), sender_id=sender_id)
        letter.thread_id = None if thread_id == DEFAULT_THREAD else thread_id
        if self.is_guarded and not has_passed:
            letter.withheld = True
        elif (text := _as_text(delivery.data)) is None:
            letter.body_base64 = delivery.data
        else:
            letter.body = text
        data = fit(letter, self._connection.max_payload)
        await with_retries(self._store, self._names.dead(token), data, f"{key}-dead")

    async def erase(self, token: str) -> None:
        names = self._names
        await with_retries(self._js.purge, names.outbox_stream, names.event(token, "*"))
        await with_retries(self._js.purge, names.outbox_stream, names.reply(token))
        await with_retries(self._js.purge, names.dead_stream, names.dead(token))

    async def erase_thread(self, token: str, thread_id: str | None) -> None:
        """Subjects are a sender's, so each of their messages is read to find the thread's."""
        names = self._names
        outbox, dead = names.outbox_stream, names.dead_stream
        for stream, subject in (
            (outbox, names.event(token, "*")),
            (outbox, names.reply(token)),
            (dead, names.dead(token)),
        ):
            after, end = 0, (await with_retries(self._js.info, stream)).state.last_seq
            while (stored := await with_retries(self._js.next, stream, subject, after)) and stored.seq <= end:
                after = stored.seq
                with contextlib.suppress(msgspec.DecodeError, JetStreamError):  # not natter's, or just expired
                    if msgspec.json.decode(stored.data, type=_OfThread).thread_id == thread_id:
                        await self._js.call(f"STREAM.MSG.DELETE.{stream}", {"seq": after, "no_erase": True}, Response)

    async def _store(self, subject: str, data: bytes, message_id: str, headers: Headers | None = None) -> None:
        await publish_when_room(self._js, self.storage, subject, data, {"Nats-Msg-Id": message_id, **(headers or {})})

    async def _upload(self, reply: Reply) -> str | None:
        """A link to a text that an envelope has no room for. Without one, the text is cut."""
        text = reply_text(reply).encode()
        if len(text) > self._envelope_room and self._links.can_upload(len(text)):
            try:
                return await self._links.upload(text)
            except NotSent as error:
                log.warning("reply_not_uploaded", session_id=reply.sender_id, error=str(error))
        return None

    @property
    def _envelope_room(self) -> int:
        return self._connection.max_payload // 4

    async def _reply_in_halves(self, token: str, reply: Reply, answered: Sequence[Input]) -> None:
        """IDs are never cut, so where they alone would fill a message, each part of them gets a reply of its own."""
        middle = len(reply.in_reply_to) // 2
        for mark, ids in (("a", reply.in_reply_to[:middle]), ("b", reply.in_reply_to[middle:])):
            metadata = {key: value for key, value in (reply.metadata or {}).items() if key in ids}
            half = replace(reply, id=f"{reply.id}-{mark}", in_reply_to=ids, metadata=metadata or None)
            await self.reply(token, half, [body for body in answered if body.id in ids])

    def _wrapped(self, envelope: Envelope, reply: Reply, subject: str, link: str | None) -> dict[str, Any]:
        # Cut before it is wrapped: base64 that is cut afterwards cannot be read.
        text, room = reply_text(reply), self._envelope_room
        if len(encoded := text.encode()) > room:
            text = cut(text, len(encoded[:room].decode(errors="ignore")))
        return envelope.wrap(reply, text, subject, self._agent_name, link)


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    return text if len(data) < 4096 or len(msgspec.json.encode(text)) <= len(base64.b64encode(data)) else None
