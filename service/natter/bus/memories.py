"""A sender's memories in JetStream: one record in the journal stream, replaced by a conditional append."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from natter.agent.errors import AgentError, JetStreamError, PayloadTooLarge, StorageError
from natter.bus.jetstream import WRONG_LAST_SEQUENCE, JetStream, with_retries
from natter.bus.journal import AsStorageError
from natter.bus.storage import STORAGE_FULL, is_out_of_room
from natter.protocol.subjects import Names, to_token
from natter.session.memories import RECORD_START, Change, Memory, MemoryKeeper, decode_memories, encode_memories

_TRIES = 100  # each conflict is another thread's success
_AT_ONCE = functools.partial(asyncio.sleep, 0)


class JetStreamKeeper(MemoryKeeper):
    """`before_write` holds a write back while this replica may have lost the sender."""

    def __init__(self, js: JetStream, names: Names, before_write: Callable[[], Awaitable[object]] = _AT_ONCE) -> None:
        self._js, self._names, self._before_write = js, names, before_write
        self._stream = names.journal_stream

    async def read(self, sender_id: str) -> list[Memory]:
        with AsStorageError():
            return (await self._load(self._subject(sender_id)))[1]

    async def update(self, sender_id: str, change: Change) -> None:
        subject = self._subject(sender_id)
        with AsStorageError():
            for _ in range(_TRIES):
                if await with_retries(self._try_update, subject, change):
                    return
        raise StorageError("the memories are being changed by too many writers at once")

    async def erase(self, sender_id: str) -> None:
        with AsStorageError():
            await erase_memories(self._js, self._names, to_token(sender_id), self._before_write)

    async def _try_update(self, subject: str, change: Change) -> bool:
        """It purges even if nothing changes: a crash may have come between an earlier append and its purge."""
        position, old = await self._load(subject)
        new = change(old)
        await self._before_write()
        if new and new != old:
            try:
                condition = {"Nats-Expected-Last-Subject-Sequence": str(position)}
                position = await self._js.publish(subject, encode_memories(new), condition)
            except PayloadTooLarge:
                raise AgentError("too_large", "the memories would not fit in one NATS message") from None
            except JetStreamError as error:
                if is_out_of_room(error):
                    raise AgentError("busy", f"{STORAGE_FULL}, so the memories cannot be changed") from None
                if error.number in WRONG_LAST_SEQUENCE:
                    return False
                raise
        elif new:
            position = await self._own_position(subject, position)
        else:
            position += 1
        if position > 1:  # to NATS, a purge below 1 is one of everything
            await self._js.purge(self._stream, subject, position)
        return True

    async def _load(self, subject: str) -> tuple[int, list[Memory]]:
        """The subject's last sequence, and the memories."""
        last = await with_retries(self._js.last, self._stream, subject)
        if last is None:
            return 0, []
        if last.data.startswith(RECORD_START):
            return last.seq, decode_memories(last.data)
        own = await with_retries(self._js.get, self._stream, await self._own_position(subject, last.seq) or last.seq)
        return last.seq, decode_memories(own.data) if own and own.data.startswith(RECORD_START) else []

    async def _own_position(self, subject: str, end: int) -> int:
        """Of natter's latest record, or 0. Someone may have had a JetStream receipt sent to the subject since."""
        own = after = 0
        while after < end and (message := await with_retries(self._js.next, self._stream, subject, after)):
            own, after = message.seq if message.data.startswith(RECORD_START) else own, message.seq
        return own

    def _subject(self, sender_id: str) -> str:
        return self._names.memories(to_token(sender_id))


async def erase_memories(
    js: JetStream, names: Names, token: str, fence: Callable[[], Awaitable[object]] = _AT_ONCE
) -> None:
    """Only up to what is there now, so a purge that is held up spares what the sender says later."""
    if last := await with_retries(js.last, names.journal_stream, names.memories(token)):
        await fence()
        await with_retries(js.purge, names.journal_stream, last.subject, last.seq + 1)
