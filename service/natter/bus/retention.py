"""Erases sessions that have been idle too long, each one whole, and what is left of those that are gone."""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import msgspec
import structlog
from msgspec import Struct

from natter.agent.errors import Fenced
from natter.bus.jetstream import JetStream, StoredMessage
from natter.bus.journal import JetStreamJournal
from natter.bus.storage import StorageFull
from natter.bus.streams import Inbox
from natter.protocol.subjects import Names, from_token, to_token
from natter.session.journal import Deleted

log = structlog.get_logger()

_SUBJECTS_A_SECOND = 200
_ROUTING_LAG = datetime.timedelta(seconds=1)


class _Object(Struct):
    name: str = ""
    nuid: str = ""


class Sweep:
    """One pass over all that is stored, at a steady pace. It may break off anywhere: the next one finds the rest."""

    def __init__(
        self,
        js: JetStream,
        names: Names,
        inbox: Inbox,
        keep: datetime.timedelta,
        is_mine: Callable[[], bool],
        erase_workspace: Callable[[str], Awaitable[None]],
    ) -> None:
        self._js, self._names, self._inbox = js, names, inbox
        self._is_mine, self._erase_workspace = is_mine, erase_workspace
        self._cutoff = datetime.datetime.now(datetime.UTC) - keep
        self._looked_at = 0

    async def run(self) -> None:
        names = self._names
        async for last in self._last_messages(names.journal_stream, names.journal("*")):
            token = last.subject.rpartition(".")[2]
            if last.time < self._cutoff and not await self._has_input(token):
                with contextlib.suppress(Fenced):  # the sender is back
                    await self._expire(token, last.seq)
        await self._remove_orphans(names.journal_stream, names.journal_part("*"), token_at=-2)
        await self._remove_orphans(names.snapshot_stream, names.snapshot("*"), token_at=-1)
        await self._remove_files()

    async def _expire(self, token: str, position: int) -> None:
        """The marker is appended like any step, so either it or the sender's next step fails."""
        journal, sender_id = JetStreamJournal(self._js, self._names, token), _sender_of(token)
        journal.position = position
        try:
            await journal.erase(Deleted(0, 0))
        except StorageFull:
            with contextlib.suppress(StorageFull):  # the marker would be removed below anyway
                await journal.discard(Deleted(0, 0), lambda: asyncio.sleep(0))
        if sender_id:
            await self._erase_workspace(sender_id)
        await self._js.purge(self._names.journal_stream, self._names.journal(token), journal.position + 1)
        log.info("session_expired", session_id=sender_id)

    async def _remove_orphans(self, stream: str, pattern: str, token_at: int) -> None:
        async for last in self._last_messages(stream, pattern):
            if last.time < self._cutoff and not await self._has_journal(last.subject.split(".")[token_at]):
                await self._js.purge(stream, last.subject, last.seq + 1)

    async def _remove_files(self) -> None:
        """Chunks that no object lists are what a broken upload leaves."""
        bucket = self._names.files_bucket
        stream, kept = f"OBJ_{bucket}", set()
        # Listed in one go, since a removal shifts the later pages, and an object that is missed would lose its chunks.
        async for last in self._last_of(stream, await self._js.subjects(stream, f"$O.{bucket}.M.>")):
            described = _object_in(last)
            if last.time < self._cutoff and not await self._is_in_use(described.name.partition("/")[0]):
                await self._js.purge(stream, last.subject, last.seq + 1)
            else:
                kept.add(described.nuid)
        async for last in self._last_messages(stream, f"$O.{bucket}.C.*"):
            if last.time < self._cutoff and last.subject.rpartition(".")[2] not in kept:
                await self._js.purge(stream, last.subject, last.seq + 1)

    async def _is_in_use(self, token: str) -> bool:
        return bool(_sender_of(token)) and (await self._has_journal(token) or await self._has_input(token))

    async def _has_journal(self, token: str) -> bool:
        return await self._js.last(self._names.journal_stream, self._names.journal(token)) is not None

    async def _has_input(self, token: str) -> bool:
        """Input that is held up on its way to its sender's subject could be anyone's."""
        stream, lagging = self._names.inbox_stream, datetime.datetime.now(datetime.UTC) - _ROUTING_LAG
        for subject in self._inbox.routed_subjects:
            if (first := await self._js.next(stream, subject, 0)) and first.time < lagging:
                return True
        return await self._js.next(stream, f"{self._names.prefix}.in.*.*.{token}", 0) is not None

    async def _last_messages(self, stream: str, pattern: str) -> AsyncIterator[StoredMessage]:
        async for page in self._js.subject_pages(stream, pattern):
            async for last in self._last_of(stream, page):
                yield last

    async def _last_of(self, stream: str, subjects: Iterable[str]) -> AsyncIterator[StoredMessage]:
        for subject in subjects:
            await self._pace()
            # A wildcard can be published to like any token, but purging by it would hit everyone.
            if {"*", ">"}.isdisjoint(subject.split(".")) and (last := await self._js.last(stream, subject)):
                yield last

    async def _pace(self) -> None:
        self._looked_at += 1
        if self._looked_at % _SUBJECTS_A_SECOND == 0:
            await asyncio.sleep(1)
        if not self._is_mine():
            raise Fenced("another replica has taken over the sweeping")


def _object_in(description: StoredMessage) -> _Object:
    try:
        return msgspec.json.decode(description.data, type=_Object)
    except ValueError:
        return _Object()


def _sender_of(token: str) -> str | None:
    with contextlib.suppress(ValueError):
        if to_token(sender_id := from_token(token)) == token:
            return sender_id
    return None
