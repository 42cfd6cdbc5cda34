"""Reads the dead letters, and sends one again."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.errors import AgentError, PayloadTooLarge
from natter.agent.text import cut, parse_json
from natter.bus.jetstream import JetStream, Response, StoredMessage
from natter.bus.paging import newest
from natter.bus.streams import Inbox
from natter.cluster.router import channel_and_token
from natter.protocol import envelopes
from natter.protocol.subjects import Names, to_token

_OLD_ID_CHARS = 200
_SHOWN_CHARS = 2000
_READ_AT_ONCE = 32


class Letter(Struct, kw_only=True, omit_defaults=True):
    """A `DeadLetter` as it was stored, where even the base64 may be cut. `number` is its place in the stream."""

    number: int = 0
    reason: str
    subject: str
    timestamp: str
    sender_id: str | None = None
    thread_id: str | None = None
    body: str | None = None
    body_base64: str | None = None
    truncated: bool = False
    withheld: bool = False


class Letters(Struct):
    """Newest first, each with the start of its body."""

    letters: list[Letter]
    next: int | None


class DeadLetters:
    def __init__(self, js: JetStream, names: Names, inbox: Inbox) -> None:
        self._js, self._names, self._inbox = js, names, inbox

    async def read(self, sender_id: str | None = None) -> AsyncIterator[Letter]:
        """Oldest first."""
        subject, after = ">" if sender_id is None else self._names.dead(to_token(sender_id)), 0
        while stored := await self._js.next(self._names.dead_stream, subject, after):
            after = stored.seq
            if letter := _letter_in(stored):
                yield letter

    async def page(self, before: int | None, limit: int) -> Letters:
        """It is read in parts, since each letter may fill a message."""
        letters: list[Letter] = []
        while len(letters) <= limit:
            count = min(limit + 1 - len(letters), _READ_AT_ONCE)
            found = await newest(self._js, self._names.dead_stream, ">", before, count)
            letters += [_shortened(letter) for stored in found if (letter := _letter_in(stored))]
            if len(found) < count:
                return Letters(letters, None)
            before = found[-1].seq
        return Letters(letters[:limit], letters[limit - 1].number)

    async def replay(self, number: int, sender_id: str | None = None) -> tuple[str, str]:
        """Moves the letter to the inbox, and returns its sender and its new ID. Raises `AgentError` if it cannot.

        The old ID has been answered, if only with an error. The new one follows from the letter, so a replay that
        is repeated, because this one broke off or two operators were at it, is a duplicate and starts nothing.
        """
        letter = await self._get(number)
        sender_id, stamp = _sender_of(letter, sender_id), self._inbox.digest("replay", number, letter.timestamp)
        fields = _fields_of(letter)
        new_id = _readdress(fields, sender_id, f"replay-{stamp[:12]}")
        channel, _ = channel_and_token(letter.subject, self._names)
        subject = (self._names.control if channel == "control" else self._names.chat)(to_token(sender_id))
        try:
            await self._js.publish(subject, msgspec.json.encode(fields), {"Nats-Msg-Id": stamp})
        except PayloadTooLarge:
            raise AgentError("too_large", "with its new ID it is too large for one NATS message") from None
        await self._js.call(f"STREAM.MSG.DELETE.{self._names.dead_stream}", {"seq": number}, Response)
        return sender_id, new_id

    async def _get(self, number: int) -> Letter:
        stored = await self._js.next(self._names.dead_stream, ">", number - 1)
        if stored and stored.seq == number and (letter := _letter_in(stored)):
            return letter
        raise AgentError("not_found", "there is no such letter; it may have been replayed already")


def _letter_in(stored: StoredMessage) -> Letter | None:
    """None for what natter did not write."""
    try:
        letter = msgspec.json.decode(stored.data, type=Letter)
    except ValueError:
        return None
    letter.number = stored.seq
    return letter


def _shortened(letter: Letter) -> Letter:
    letter.body = letter.body and cut(letter.body, _SHOWN_CHARS)
    letter.body_base64 = letter.body_base64 and letter.body_base64[:_SHOWN_CHARS]
    return letter


def _sender_of(letter: Letter, given: str | None) -> str:
    if letter.sender_id and given not in (None, letter.sender_id):
        raise AgentError("invalid_message", f"it is from {letter.sender_id!r}, and cannot be sent as someone else's")
    if not (sender_id := letter.sender_id or given):
        raise AgentError("invalid_message", "it has no sender; name one with --sender, or with `sender` over HTTP")
    return sender_id


def _fields_of(letter: Letter) -> dict[str, Any]:
    if letter.withheld:
        raise AgentError("blocked", "its body had not passed `check_input`, and was not kept")
    if letter.truncated:
        raise AgentError("too_large", "it was cut to fit one NATS message, so its sender has to send it again")
    try:
        text = letter.body or msgspec.convert(letter.body_base64 or "", bytes).decode()
        text = text.lstrip().removeprefix("\ufeff").lstrip()
        fields: dict[str, Any] = parse_json(text.encode()) if text.startswith("{") else {"content": text}
        envelopes.detect(fields)
    except ValueError as error:
        raise AgentError("invalid_message", f"its body cannot be read: {error}") from None
    return fields


def _readdress(fields: dict[str, Any], sender_id: str, suffix: str) -> str:
    """Sets the sender and a new ID, under the names that the body's format has for them. Returns that ID."""
    if not envelopes.detect(fields):
        address, id_key, sender_key = fields, "id", "sender_id"
    elif "msgMeta" in fields:
        address, id_key, sender_key = fields["msgMeta"], "msgId", "senderId"
    else:
        address, id_key, sender_key = fields, "msg_id", "sender_id"
    new_id = f"{str(address[id_key])[:_OLD_ID_CHARS]}-{suffix}" if address.get(id_key) else suffix
    address |= {id_key: new_id, sender_key: sender_id}
    return new_id
