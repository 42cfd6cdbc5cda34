"""The service's sessions as a `Store`, for operators. It works whether or not a replica is running."""

import asyncio
import contextlib
import datetime
import functools
import time

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError, Fenced, NoAnswer, StorageError, UnreadableSession
from natter.agent.text import new_id
from natter.bus.erasure import erase_sender_data
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream, Response, with_retries
from natter.bus.journal import JetStreamJournal
from natter.bus.memories import JetStreamKeeper
from natter.bus.storage import StorageFull, is_out_of_room, is_reserve_spent, spend_reserve
from natter.cluster.membership import read_members
from natter.protocol.subjects import Names, from_token, to_token
from natter.session.journal import Deleted, Header, Journal
from natter.session.memories import MemoryKeeper
from natter.session.store import Store, checked_id

_READERS = 16
_DELETE_WAIT_S = 60
_DIRECT_WAIT_S = 5
_POLL_S = 0.05


class _End(Struct):
    last_seq: int
    last_ts: datetime.datetime


class _InboxInfo(Response):
    state: _End | None = None


class _Outcome(Struct):
    in_reply_to: list[str]
    status: str


class JetStreamStore(Store):
    def __init__(self, js: JetStream, names: Names) -> None:
        self._js, self._names = js, names

    def journal(self, session_id: str) -> Journal:
        return JetStreamJournal(self._js, self._names, to_token(checked_id(session_id)))

    @functools.cached_property
    def memories(self) -> MemoryKeeper:
        """The same that the service keeps."""
        return JetStreamKeeper(self._js, self._names)

    async def list(self) -> list[str]:
        subjects = iter(await with_retries(self._js.subjects, self._names.journal_stream, self._names.journal("*")))
        found = []

        async def look_through() -> None:
            for subject in subjects:
                if (session_id := _session_id(subject)) and await self._has_header(session_id):
                    found.append(session_id)

        await asyncio.gather(*(look_through() for _ in range(_READERS)))
        return sorted(found)

    async def delete(self, session_id: str) -> None:
        """Erases what the `delete` command erases. A running service is sent it, since a run may have to stop."""
        token = to_token(checked_id(session_id))
        try:
            if not await self._have_deleted(token):
                await self.erase(token)
        except BusError as error:
            raise StorageError(f"the session may be only partly erased; delete it again: {error}") from None

    async def _has_header(self, session_id: str) -> bool:
        """Before the header there can only be a deletion's marker, its reply and refusals."""
        journal = self.journal(session_id)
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
        command = msgspec.json.encode({"id": command_id, "type": "delete"})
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
        js, names = self._js, self._names
        end = (await with_retries(js.call, f"STREAM.INFO.{names.inbox_stream}", None, _InboxInfo)).state
        assert end
        marker = Deleted(end.last_seq + 1, max(0, int(end.last_ts.timestamp() * 1000) + 1) * 1_000_000)
        await with_retries(js.purge, names.inbox_stream, self._inputs(token), end.last_seq + 1)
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
            raise StorageError("a replica has just written to the session; delete it again") from None

    def _inputs(self, token: str) -> str:
        return f"{self._names.prefix}.in.*.*.{token}"


def _session_id(subject: str) -> str | None:
    """None for a subject that natter would not write to."""
    token = subject.rpartition(".")[2]
    with contextlib.suppress(ValueError):
        if to_token(session_id := from_token(token)) == token:
            return session_id
    return None
