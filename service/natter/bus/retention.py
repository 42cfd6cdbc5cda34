"""Erases sessions that have been idle too long, each one whole, and what is left of those that are gone."""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import msgspec
import structlog
from msgspec import Struct

from natter.agent.errors import Fenced, UnreadableSession
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream, StoredMessage
from natter.bus.journal import JetStreamJournal
from natter.bus.storage import StorageFull
from natter.bus.streams import Inbox
from natter.conversation.audit import audit
from natter.protocol.subjects import Names, SessionId, from_token, to_token
from natter.session.images import ImageLimits
from natter.session.journal import Deleted
from natter.session.session import Session

log = structlog.get_logger()

_SUBJECTS_A_SECOND = 200
_BY_REFERENCE = ImageLimits(1, 16)  # no image is ever read here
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
        index: Index | None = None,
    ) -> None:
        self._js, self._names, self._inbox = js, names, inbox
        self._is_mine, self._erase_workspace = is_mine, erase_workspace
        self._cutoff = datetime.datetime.now(datetime.UTC) - keep
        self._index = index if index and not index.problem else None
        self._looked_at = 0
        self._expired_threads: set[str] = set()
        """Each as `<sender's token>/<thread's token>`, which is how the names of its uploads begin."""

    async def run(self) -> None:
        names = self._names
        for pattern in ("*.t.*", "*"):
            async for last in self._last_messages(names.journal_stream, names.journal(pattern)):
                token = last.subject.removeprefix(names.journal(""))
                if last.time < self._cutoff and not await self._has_input(token.partition(".")[0]):
                    with contextlib.suppress(Fenced):  # the sender is back
                        if not await self._has_future(token):
                            await self._expire(token, last.seq)
            await self._remove_orphans(names.journal_stream, names.journal_part(pattern), names.journal(""))
        await self._remove_orphans(names.snapshot_stream, names.snapshot("*"), names.snapshot(""))
        await self._remove_records()
        await self._remove_memories()
        await self._remove_files()

    async def _has_future(self, token: str) -> bool:
        """A session is not idle while a call waits or a schedule is to fire."""
        try:
            return (
                await Session.load(token, JetStreamJournal(self._js, self._names, token), _BY_REFERENCE)
            ).state.may_wait
        except UnreadableSession:
            return False

    async def _expire(self, token: str, position: int) -> None:
        """The marker is appended like any step, so either it or the sender's next step fails."""
        journal, session = JetStreamJournal(self._js, self._names, token), SessionId.from_token(token)
        journal.position = position
        if session:  # first, as nothing would lead to them afterwards; none is at work in a session without waits
            await self._js.purge(self._names.journal_stream, self._names.journal(session.helper_token(">")), position)
        try:
            await journal.erase(Deleted(0, 0))
        except StorageFull:
            with contextlib.suppress(StorageFull):  # the marker would be removed below anyway
                await journal.discard(Deleted(0, 0), lambda: asyncio.sleep(0))
        if session:
            await self._erase_rest(session)
        await self._js.purge(self._names.journal_stream, self._names.journal(token), journal.position + 1)
        log.info("session_expired", session_id=session and session.sender_id)

    async def _erase_rest(self, session: SessionId) -> None:
        """The workspace is the sender's, and goes with the last of their threads."""
        token = to_token(session.sender_id)
        if session.named_thread:
            self._expired_threads.add(f"{token}/{to_token(session.thread_id)}")
        if self._index:
            await self._index.erase(session.tokens)
            await ThreadList(self._index, token).put(session.thread_id, None)
        if await self._has_journal(token, but=session.token):
            audit("erasure", "retention", "ok", session_id=session.sender_id, thread_id=session.thread_id)
        else:
            await self._erase_workspace(session.sender_id)

    async def _remove_orphans(self, stream: str, pattern: str, stem: str) -> None:
        async for last in self._last_messages(stream, pattern):
            token = last.subject.removeprefix(stem).replace("~", ".t.")
            journal = self._names.journal(token.rpartition(".")[0] if pattern.endswith(".part") else token)
            if last.time < self._cutoff and not await self._js.last(self._names.journal_stream, journal):
                await self._js.purge(stream, last.subject, last.seq + 1)

    async def _remove_records(self) -> None:
        stream = self._names.index_stream
        if self._index:
            async for last in self._last_messages(stream, self._names.index("sender", "*")):
                if last.time < self._cutoff and not await self._is_in_use(last.subject.rpartition(".")[2]):
                    await self._js.purge(stream, last.subject, last.seq + 1)

    async def _remove_memories(self) -> None:
        """They go with the last of the sender's threads."""
        stream = self._names.journal_stream
        async for last in self._last_messages(stream, self._names.memories("*")):
            if last.time < self._cutoff and not await self._is_in_use(last.subject.split(".")[-2]):
                await self._js.purge(stream, last.subject, last.seq + 1)

    async def _remove_files(self) -> None:
        """Chunks that no object lists are what a broken upload leaves."""
        bucket = self._names.files_bucket
        stream, kept = f"OBJ_{bucket}", set()
        # Listed in one go, since a removal shifts the later pages, and an object that is missed would lose its chunks.
        async for last in self._last_of(stream, await self._js.subjects(stream, f"$O.{bucket}.M.>")):
            described = _object_in(last)
            if last.time < self._cutoff and await self._is_abandoned(described.name):
                await self._js.purge(stream, last.subject, last.seq + 1)
            else:
                kept.add(described.nuid)
        async for last in self._last_messages(stream, f"$O.{bucket}.C.*"):
            if last.time < self._cutoff and last.subject.rpartition(".")[2] not in kept:
                await self._js.purge(stream, last.subject, last.seq + 1)

    async def _is_abandoned(self, upload: str) -> bool:
        folders = upload.split("/")[:-1][:2] or [upload]
        return "/".join(folders) in self._expired_threads or not await self._is_in_use(folders[0])

    async def _is_in_use(self, token: str) -> bool:
        return bool(_sender_of(token)) and (await self._has_journal(token) or await self._has_input(token))

    async def _has_journal(self, token: str, but: str = "") -> bool:
        """Whether any of the sender's threads has one."""
        js, names = self._js, self._names
        if token != but and await js.last(names.journal_stream, names.journal(token)):
            return True
        return bool(
            (await js.subjects(names.journal_stream, names.journal(f"{token}.t.*"))).keys() - {names.journal(but)}
        )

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
