"""Reads pages of a stream in a time that does not grow with the stream."""

import asyncio
from collections.abc import AsyncGenerator

from natter.bus.jetstream import JetStream, StoredMessage, with_retries
from natter.protocol.subjects import Names

_FEW = 128
_FEW_IN_A_GROUP = 3
_FEW_BYTES = 4 << 20
_GETS_AT_ONCE = 32
_SMALL_INDEX = 2000
"""NATS passes over this many messages in under a millisecond."""


class FlagPages:
    """The threads with one kind of flag, in the order in which they were written.

    NATS finds the next match by passing over all else in the index, which is slow for a rare flag. It looks a rare
    flag's subjects up at once, which is slow for a common one. One of the senders' groups tells which kind this is.
    """

    def __init__(self, js: JetStream, names: Names, kind: str) -> None:
        self._js, self._names, self._kind, self._stream = js, names, kind, names.index_stream
        self._pattern = names.flag(kind, "*.*")

    async def newest(self, before: int | None, count: int) -> list[StoredMessage]:
        if (few := await self._all_if_few((await self._js.info(self._stream)).state.messages)) is None:
            return await newest(self._js, self._stream, self._pattern, before, count)
        return [one for one in reversed(few) if before is None or one.seq < before][:count]

    async def oldest(self, after: int) -> AsyncGenerator[StoredMessage]:
        state = (await self._js.info(self._stream)).state
        if (few := await self._all_if_few(state.messages)) is not None:
            for one in few:
                if one.seq > after:
                    yield one
            return
        if after < state.first_seq:  # asked from the very start, NATS would first visit every matching subject
            after, first = state.first_seq, await self._js.get(self._stream, state.first_seq)
            if first and first.subject.startswith(self._names.index("flag", self._kind, "")):
                yield first
        while stored := await self._js.next(self._stream, self._pattern, after):
            after = stored.seq
            yield stored

    async def _all_if_few(self, indexed: int) -> list[StoredMessage] | None:
        js, stream = self._js, self._stream
        if indexed < _SMALL_INDEX:
            return None
        if len(await js.subjects(stream, self._names.index("flag", self._kind, 0, "*", "*"))) > _FEW_IN_A_GROUP:
            return None
        if len(subjects := list(await js.subjects(stream, self._pattern))) > _FEW:
            return None
        found: list[StoredMessage] = []
        for start in range(0, len(subjects), _GETS_AT_ONCE):
            some = subjects[start : start + _GETS_AT_ONCE]
            found += filter(None, await asyncio.gather(*(js.last(stream, subject) for subject in some)))
            if sum(len(one.data) for one in found) > _FEW_BYTES:
                return None
        return sorted(found, key=lambda one: one.seq)


async def newest(js: JetStream, stream: str, pattern: str, before: int | None, count: int) -> list[StoredMessage]:
    """The last matching messages `before` a sequence, newest first.

    NATS reads only forwards. Stretches widen while they hold too few, and are halved if they hold too many.
    """
    state = (await with_retries(js.info, stream)).state
    floor, end = max(state.first_seq - 1, 0), state.last_seq if before is None else min(before - 1, state.last_seq)
    found: list[StoredMessage] = []
    width, too_far = count, None
    while end > floor and (wanted := count - len(found)) > 0:
        start = max(floor, end - width) if too_far is None else (too_far + end) // 2
        stretch: list[StoredMessage] = []
        while len(stretch) <= wanted + count:
            after = stretch[-1].seq if stretch else start
            stored = await with_retries(js.next, stream, pattern, after) if after < end else None
            if not stored or stored.seq > end:
                found, end, width = found + stretch[::-1], start, width * 2
                too_far = too_far if too_far is not None and too_far < end else None
                break
            stretch.append(stored)
        else:
            too_far = stretch[count - 1].seq  # more than are wanted lie past it
    return found[:count]
