"""The service's sessions as a `Store`, for operators. It works whether or not a replica is running."""

import asyncio
import contextlib
import datetime
import time

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError, Fenced, StorageError, UnreadableSession
from natter.agent.stamps import new_id
from natter.bus.files import Files
from natter.bus.jetstream import JetStream, Response, patiently
from natter.bus.journal import JetStreamJournal
from natter.bus.membership import read_members
from natter.bus.outbox import Outbox
from natter.bus.subjects import Names, from_token, to_token
from natter.session.journal import Journal
from natter.session.notes import Deleted, Header
from natter.session.store import Store, checked_id

_READERS = 16
_DELETE_WAIT_S = 60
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

    async def list(self) -> list[str]:
        subjects = iter(await patiently(self._js.subjects, self._names.journal_stream, self._names.journal("*")))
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
            if not (await self._is_served() and await self._have_deleted(token)):
                await self._erase(token)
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
        return bool((await patiently(read_members, self._js, self._names)).alive)

    async def _have_deleted(self, token: str) -> bool:
        """False if the service cannot: it is unable to read the session, its inbox is full, or it has stopped."""
        js, names, command_id = self._js, self._names, new_id()
        seen = (await patiently(js.info, names.outbox_stream)).state.last_seq
        try:
            await js.publish(names.control(token), msgspec.json.encode({"id": command_id, "type": "delete"}))
        except BusError:
            return False
        deadline = time.monotonic() + _DELETE_WAIT_S
        while await self._is_served() and time.monotonic() < deadline:
            while stored := await patiently(js.next, names.outbox_stream, names.reply(token), seen):
                seen = stored.seq
                with contextlib.suppress(msgspec.DecodeError):
                    if command_id in (outcome := msgspec.json.decode(stored.data, type=_Outcome)).in_reply_to:
                        return outcome.status == "ok"
            await asyncio.sleep(_POLL_S)
        return False

    async def _erase(self, token: str) -> None:
        """Leaves no command in the inbox, where it would later delete a session that is imported meanwhile."""
        js, names = self._js, self._names
        end = (await patiently(js.call, f"STREAM.INFO.{names.inbox_stream}", None, _InboxInfo)).state
        assert end
        arrived = max(0, int(end.last_ts.timestamp() * 1000) + 1) * 1_000_000
        await patiently(js.purge, names.inbox_stream, f"{names.prefix}.in.*.*.{token}", end.last_seq + 1)
        journal = JetStreamJournal(js, names, token)
        await journal.open()
        try:
            await journal.erase(Deleted(end.last_seq + 1, arrived))
        except Fenced:
            raise StorageError("a replica has just written to the session; delete it again") from None
        await Files(js, names, [], 0).erase(token)
        await Outbox(js, names, "").erase(token)


def _session_id(subject: str) -> str | None:
    """None for a subject that natter would not write to."""
    token = subject.rpartition(".")[2]
    with contextlib.suppress(ValueError):
        if to_token(session_id := from_token(token)) == token:
            return session_id
    return None
