"""The service's sessions as a `Store`, for operators. It works whether or not a replica is running."""

import asyncio
import contextlib
import datetime
import functools
import time
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError, Fenced, NoAnswer, StorageError, UnreadableSession
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import new_id
from natter.bus.erasure import erase_sender_data, erase_thread_data
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream, Response, with_retries
from natter.bus.journal import JetStreamJournal
from natter.bus.memories import JetStreamKeeper
from natter.bus.storage import StorageFull, is_out_of_room, is_reserve_spent, spend_reserve
from natter.bus.streams import read_inbox
from natter.cluster.membership import read_members
from natter.protocol.subjects import Names, SessionId, to_token
from natter.reports.reader import Reports
from natter.runtime.indexer import summary_of
from natter.runtime.reindex import Reindex, Report, stored_sessions
from natter.session.entries import Entry
from natter.session.journal import Deleted, Header, Journal
from natter.session.memories import MemoryKeeper
from natter.session.session import Session
from natter.session.store import Store, checked_id

_READERS = 16
_DELETE_WAIT_S = 60
_DIRECT_WAIT_S = 5
_POLL_S = 0.05
_JUST_WRITTEN = "a replica has just written to the session; delete it again"


class _End(Struct):
    last_seq: int
    last_ts: datetime.datetime


class _InboxInfo(Response):
    state: _End | None = None


class _Outcome(Struct):
    in_reply_to: list[str]
    status: str


class JetStreamStore(Store):
    """An ID is a sender's. With no `thread_id` it names their default thread, and `delete` erases all of theirs."""

    def __init__(self, js: JetStream, names: Names, thread_id: str | None = None) -> None:
        self._js, self._names, self._thread_id = js, names, thread_id

    def journal(self, session_id: str) -> Journal:
        return JetStreamJournal(self._js, self._names, self._session(session_id).token)

    @functools.cached_property
    def memories(self) -> MemoryKeeper:
        """The same that the service keeps."""
        return JetStreamKeeper(self._js, self._names)

    @property
    def reports(self) -> Reports:
        return Reports(self._js.connection, self._names.prefix)

    async def list(self) -> list[str]:
        return sorted({session.sender_id for session in await self.sessions()})

    async def sessions(self, sender_id: str | None = None) -> Sequence[SessionId]:
        """Every thread of every sender or of one, sorted. It reads the journals, and so needs no index."""
        token = "*" if sender_id is None else to_token(checked_id(sender_id))
        stored, found = iter(await stored_sessions(self._js, self._names, token)), []

        async def look_through() -> None:
            for session in stored:
                if await self._has_header(session):
                    found.append(session)

        await asyncio.gather(*(look_through() for _ in range(_READERS)))
        return sorted(found)

    def thread(self, thread_id: str) -> "JetStreamStore":
        """The same store, with each ID naming this thread."""
        return JetStreamStore(self._js, self._names, thread_id)

    async def reindex(self, sender_id: str | None = None) -> Report:
        """Rebuilds the index from the journals of every sender, or of one."""
        partitions = (await read_inbox(self._js, self._names)).partitions
        return await Reindex(await self._index(), partitions).run(sender_id)

    async def delete(self, session_id: str) -> None:
        """Erases what the `delete` command erases. A running service is sent it, since a run may have to stop."""
        token = to_token(checked_id(session_id))
        try:
            if await self._have_deleted(token):
                return
            await (self.erase(token) if self._thread_id is None else self._erase_thread(self._session(session_id)))
        except BusError as error:
            raise StorageError(f"the session may be only partly erased; delete it again: {error}") from None

    def _session(self, sender_id: str) -> SessionId:
        return SessionId(checked_id(sender_id), self._thread_id or DEFAULT_THREAD)

    async def _index(self) -> Index:
        if (index := await Index(self._js, self._names).check()).problem:
            raise StorageError(f"this needs the index, but {index.problem}")
        return index

    async def _begin(self, header: Header, entries: Iterable[Entry]) -> None:
        if not (session := self._session(header.id)).named_thread:
            await super()._begin(header, entries)
            return
        threads = ThreadList(await self._index(), to_token(header.id))
        await super()._begin(header, entries)
        state = (await Session.load(header.id, self.journal(header.id))).state
        await threads.put(session.thread_id, summary_of(session.thread_id, state))

    async def _has_header(self, session: SessionId) -> bool:
        """Before the header there can only be a deletion's marker, its reply and refusals."""
        journal = JetStreamJournal(self._js, self._names, session.token)
        await journal.open()
        try:
            async with contextlib.aclosing(journal.read()) as batches:
                async for _, items in batches:
                    if any(isinstance(item, Header) for item in items):
                        return True
        except UnreadableSession:
            return True
        except Fenced:
            return False  # erased while it was being read
        return False

    async def _is_served(self) -> bool:
        return bool((await with_retries(read_members, self._js, self._names)).alive)

    async def _have_deleted(self, token: str) -> bool:
        """False if the service cannot: it is unable to read the session, or it has stopped."""
        js, names, command_id = self._js, self._names, new_id()
        thread = {} if self._thread_id is None else {"thread_id": self._thread_id}
        command = msgspec.json.encode({"id": command_id, "type": "delete", **thread})
        seen = (await with_retries(js.info, names.outbox_stream)).state.last_seq
        if await self._is_served():
            try:
                await js.publish(names.control(token), command)
            except BusError as error:
                if not is_out_of_room(error):
                    return False
            else:
                return await self._is_done(token, command_id, seen, _DELETE_WAIT_S, while_served=True)
        elif not await with_retries(is_reserve_spent, js, names):
            return False  # otherwise replicas may be running, with no room for their heartbeats
        try:
            await js.connection.request(names.direct("control", token), command, timeout_s=_POLL_S)
        except NoAnswer:
            pass  # only the outbox has the answer
        except BusError:
            return False
        is_done = await self._is_done(token, command_id, seen, _DIRECT_WAIT_S, while_served=False)
        # The command has overtaken any input that was not pulled yet.
        return is_done and not await with_retries(js.next, names.inbox_stream, self._inputs(token), 0)

    async def _is_done(self, token: str, command_id: str, seen: int, seconds: float, *, while_served: bool) -> bool:
        js, names, deadline = self._js, self._names, time.monotonic() + seconds
        while (not while_served or await self._is_served()) and time.monotonic() < deadline:
            while stored := await with_retries(js.next, names.outbox_stream, names.reply(token), seen):
                seen = stored.seq
                with contextlib.suppress(msgspec.DecodeError):
                    if command_id in (outcome := msgspec.json.decode(stored.data, type=_Outcome)).in_reply_to:
                        return outcome.status == "ok"
            await asyncio.sleep(_POLL_S)
        return False

    async def erase(self, token: str) -> None:
        """Needs no replica, and no room. Leaves no command in the inbox, to delete a session that is imported later."""
        js, names, marker = self._js, self._names, await self._marker(one_thread=False)
        await with_retries(js.purge, names.inbox_stream, self._inputs(token), marker.sequence)
        journal = JetStreamJournal(js, names, token)
        await journal.open()

        async def erase_others() -> None:
            index = await Index(js, names).check()
            await erase_sender_data(ThreadList(index, token), index, token, None)  # the inbox has nothing for a marker

        try:
            try:
                await journal.erase(marker)
            except StorageFull:
                await with_retries(spend_reserve, js, names)
                with contextlib.suppress(StorageFull):  # all is erased, and the inbox has nothing for a marker to stop
                    await journal.discard(marker, erase_others)
            else:
                await erase_others()
        except Fenced:
            raise StorageError(_JUST_WRITTEN) from None

    async def _erase_thread(self, session: SessionId) -> None:
        """The thread's input stays in the inbox, among the sender's other input, and the marker keeps it out."""
        index, journal = await self._index(), self.journal(session.sender_id)
        await journal.open()
        try:
            await journal.erase(await self._marker(one_thread=True))
        except Fenced:
            raise StorageError(_JUST_WRITTEN) from None
        await erase_thread_data(index, session)
        await ThreadList(index, to_token(session.sender_id)).put(session.thread_id, None)

    async def _marker(self, *, one_thread: bool) -> Deleted:
        """It comes after all that the inbox has."""
        end = (await with_retries(self._js.call, f"STREAM.INFO.{self._names.inbox_stream}", None, _InboxInfo)).state
        assert end
        return Deleted(end.last_seq + 1, max(0, int(end.last_ts.timestamp() * 1000) + 1) * 1_000_000, one_thread)

    def _inputs(self, token: str) -> str:
        return f"{self._names.prefix}.in.*.*.{token}"
