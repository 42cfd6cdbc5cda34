"""Sessions in JetStream: one subject a thread, each append conditional on the one before."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

import msgspec
from msgspec import Raw, Struct

from natter.agent.errors import BusError, Fenced, JetStreamError, NoAnswer, StorageError, UnreadableSession
from natter.agent.text import new_id
from natter.bus.jetstream import WRONG_LAST_SEQUENCE, JetStream, StoredMessage, with_retries
from natter.bus.storage import STORAGE_FULL, Storage, StorageFull, is_out_of_room
from natter.protocol.subjects import Names
from natter.session.entries import FORMAT_VERSION
from natter.session.journal import Deleted, Item, Journal, describe_unreadable

_OURS = b'{"natter":'
_ERASED = "the session was erased meanwhile"
_RECORDS_A_SNAPSHOT = 32
_READ_ALONE = 64
_READERS = 8
_READ_AHEAD_BYTES = 4 << 20


class _Version(Struct):
    natter: int


class _Record(Struct, omit_defaults=True):
    """Items that are too large for one message are split, and `parts` lists the sequences of the pieces."""

    natter: int
    id: str
    items: Raw = Raw()
    parts: list[int] | None = None


class _Snapshot(Struct):
    snapshot: int
    position: int
    record_id: str
    state: Raw


class _Discarded(Exception):
    """The session is being erased, so the write is not wanted any more."""


_RECORD = msgspec.json.Decoder(_Record)
_ITEMS = msgspec.json.Decoder(list[Item])


class JetStreamJournal(Journal):
    """`before_write` holds a write back while this replica may have lost the session.

    With `storage`, a write waits for room. Without, it raises `StorageFull`.
    """

    keeps_snapshots = True

    def __init__(
        self,
        js: JetStream,
        names: Names,
        token: str,
        before_write: Callable[[], Awaitable[object]] | None = None,
        storage: Storage | None = None,
    ) -> None:
        self._storage = storage
        self._discarding: asyncio.Task[None] | None = None
        self._js, self._names, self._token, self._before_write = js, names, token, before_write
        self._subject = names.journal(token)
        self._unsent: list[_Record] = []
        self._last_record_id = ""
        self._records_since_snapshot = self._bytes_since_snapshot = 0

    async def open(self) -> None:
        with AsStorageError():
            last = await with_retries(self._js.last, self._names.journal_stream, self._subject)
        self.position = last.seq if last else 0

    async def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        until = self.position
        with AsStorageError():
            async with contextlib.aclosing(self._messages(after, until)) as messages:
                async for message in messages:
                    after = message.seq
                    if record := _record_in(message):
                        self._count(len(message.data))
                        yield message.seq, await self._items_of(record, message.seq)
        if after < until:
            raise Fenced(_ERASED)

    async def append(self, items: Sequence[Item]) -> None:
        if items:
            self._unsent.append(_Record(max(item.format for item in items), new_id(), Raw(msgspec.json.encode(items))))
        with AsStorageError():
            while self._unsent:
                record = self._unsent[0]
                try:
                    if len(record.items) > self._js.connection.max_payload // 2:
                        record.parts, record.items = await self._store_parts(bytes(record.items)), Raw()
                    data = msgspec.json.encode(record) if record.parts is None else _encode_split(record)
                    await with_retries(self._store, record.id, data)
                except _Discarded:
                    assert self._discarding
                    await asyncio.shield(self._discarding)
                    self._unsent.clear()
                    return
                self._last_record_id = self._unsent.pop(0).id
                self._count(len(data))

    async def erase(self, marker: Deleted) -> None:
        await self.append([marker])
        if self._discarding:
            self._discarding = None
            await self.append([marker])
        names, token = self._names, self._token
        with AsStorageError():
            await with_retries(self._js.purge, names.snapshot_stream, names.snapshot(token))
            for subject in (self._subject, names.journal_part(token)):
                await with_retries(self._js.purge, names.journal_stream, subject, self.position)

    def discard(self, marker: Deleted, erase_others: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Erases where there is no room for the marker: first all that is stored, and then the marker is written.

        From now until `erase`, appends store nothing. They wait for the marker, so no step is taken that a crash
        could repeat. `erase_others` frees what the sender has in other streams.
        """
        self._discarding = self._discarding or asyncio.create_task(self._discard(marker, erase_others))
        return self._discarding

    async def _discard(self, marker: Deleted, erase_others: Callable[[], Awaitable[None]]) -> None:
        names, token = self._names, self._token
        with AsStorageError():
            end = (await with_retries(self._js.info, names.journal_stream)).state.last_seq
            last = await with_retries(self._js.last, names.journal_stream, self._subject)
            if last and last.seq != self.position and not self._is_unsent(last):
                raise Fenced("another replica has written to this session")
            await with_retries(self._js.purge, names.snapshot_stream, names.snapshot(token))
            for subject in (self._subject, names.journal_part(token)):
                await with_retries(self._js.purge, names.journal_stream, subject, end + 1)
            await erase_others()
            emptied = JetStreamJournal(self._js, names, token, self._before_write, self._storage)
            await emptied.append([marker])
        self.position = emptied.position

    def _is_unsent(self, message: StoredMessage) -> bool:
        record = _record_in(message)
        return record is None or any(record.id == unsent.id for unsent in self._unsent)

    async def load_snapshot(self) -> tuple[int, bytes] | None:
        if not (self.position and self.keeps_snapshots):
            return None
        with AsStorageError():
            stored = await with_retries(self._js.last, self._names.snapshot_stream, self._names.snapshot(self._token))
            try:
                snapshot = msgspec.json.decode(stored.data if stored else b"", type=_Snapshot)
            except msgspec.DecodeError:
                return None
            if snapshot.snapshot > FORMAT_VERSION or snapshot.position > self.position:
                return None
            # A snapshot counts only while the record that it was taken at is there: not after a deletion.
            anchor = await self._next(snapshot.position - 1)
        record = _record_in(anchor) if anchor else None
        return (snapshot.position, bytes(snapshot.state)) if record and record.id == snapshot.record_id else None

    def wants_snapshot(self, size_bytes: int, *, urgent: bool) -> bool:
        if not self.keeps_snapshots or (self._storage and self._storage.is_full):
            return False
        due = self._records_since_snapshot >= _RECORDS_A_SNAPSHOT and self._bytes_since_snapshot * 8 >= size_bytes
        return (due or urgent) and size_bytes < self._js.connection.max_payload

    def save_snapshot(self, state: bytes, format: int) -> None:
        """It has the format of the whole session, so that no version is spared a record that it cannot read."""
        snapshot = _Snapshot(format, self.position, self._last_record_id, Raw(state))
        self._js.connection.notify(self._names.snapshot(self._token), msgspec.json.encode(snapshot))
        self._records_since_snapshot = self._bytes_since_snapshot = 0

    def _count(self, size: int) -> None:
        self._records_since_snapshot += 1
        self._bytes_since_snapshot += size

    async def _store(self, record_id: str, data: bytes) -> None:
        """Safe to repeat: if an earlier try landed, the condition fails and the record is found."""
        while True:
            if self._before_write:
                await self._before_write()
            if self._discarding:
                raise _Discarded
            try:
                condition = {"Nats-Expected-Last-Subject-Sequence": str(self.position)}
                self.position = await self._js.publish(self._subject, data, condition)
            except JetStreamError as error:
                if error.number not in WRONG_LAST_SEQUENCE:
                    await self._wait_for_room(error)
                    continue
                await self._find_own(record_id)
            return

    async def _store_part(self, data: bytes) -> int:
        while not self._discarding:
            try:
                return await self._js.publish(self._names.journal_part(self._token), data)
            except JetStreamError as error:
                await self._wait_for_room(error)
        raise _Discarded

    async def _wait_for_room(self, error: JetStreamError) -> None:
        if not is_out_of_room(error):
            raise error
        if not self._storage:
            raise StorageFull(f"{STORAGE_FULL}: {error}") from None
        await self._storage.wait_to_retry(error)

    async def _find_own(self, record_id: str) -> None:
        await self._check_not_erased(self.position)
        position = self.position
        while message := await self._next(position):
            record, position = _record_in(message), message.seq
            if record and record.id != record_id:
                raise Fenced("another replica has written to this session")
            self.position = position
            if record:
                return
        raise NoAnswer("the journal holds something that natter did not write")

    async def _check_not_erased(self, position: int) -> None:
        if position and not ((known := await self._next(position - 1)) and known.seq == position):
            raise Fenced(_ERASED)

    async def _store_parts(self, data: bytes) -> list[int]:
        size = self._js.connection.max_payload // 2
        pieces = (data[start : start + size] for start in range(0, len(data), size))
        return [await with_retries(self._store_part, piece) for piece in pieces]

    async def _items_of(self, record: _Record, position: int) -> list[Item]:
        if not record.parts:
            return await self._decode(record, position)
        async with self._js.large_reads.hold(len(record.parts) * self._js.connection.max_payload // 2):
            return await self._decode(record, position)

    async def _decode(self, record: _Record, position: int) -> list[Item]:
        pieces = []
        for sequence in record.parts or ():
            part = await self._next(sequence - 1, self._names.journal_part(self._token))
            if part is None or part.seq != sequence:
                await self._check_not_erased(position)
                raise UnreadableSession("the session's journal is damaged: part of a large entry is missing")
            pieces.append(part.data)
        try:
            return _ITEMS.decode(b"".join(pieces) or record.items)
        except msgspec.DecodeError as error:
            raise UnreadableSession(f"the session's journal {describe_unreadable(error)}") from None

    async def _next(self, after: int, subject: str | None = None) -> StoredMessage | None:
        return await with_retries(self._js.next, self._names.journal_stream, subject or self._subject, after)

    async def _messages(self, after: int, until: int) -> AsyncGenerator[StoredMessage]:
        """Needs no consumer, which a cluster may place on a lost server. A long way is read in parallel stretches."""
        for _ in range(_READ_ALONE):
            if after >= until or not (message := await self._next(after)) or message.seq > until:
                return
            yield message
            after = message.seq
        bounds = [after + (until - after) * index // _READERS for index in range(_READERS + 1)]
        readers = collections.deque(asyncio.create_task(self._stretch(*pair)) for pair in itertools.pairwise(bounds))
        try:
            for end in bounds[1:]:
                messages, after = await readers.popleft()
                while True:
                    while messages:
                        yield messages.popleft()
                    if after == end:
                        break
                    messages, after = await self._stretch(after, end)
        finally:
            for reader in readers:
                reader.cancel()

    async def _stretch(self, after: int, until: int) -> tuple[collections.deque[StoredMessage], int]:
        """The first messages of a stretch, and how far they reach. One full of photos takes several calls."""
        messages: collections.deque[StoredMessage] = collections.deque()
        room = _READ_AHEAD_BYTES // _READERS
        while after < until and (message := await self._next(after)) and message.seq <= until:
            messages.append(message)
            after, room = message.seq, room - len(message.data)
            if room <= 0:
                return messages, after
        return messages, until


def _encode_split(record: _Record) -> bytes:
    return msgspec.json.encode({"natter": record.natter, "id": record.id, "parts": record.parts})


def _record_in(message: StoredMessage) -> _Record | None:
    """None for what natter did not write, such as a JetStream receipt that someone had sent here."""
    if not message.data.startswith(_OURS):
        return None
    try:
        if (version := msgspec.json.decode(message.data, type=_Version).natter) > FORMAT_VERSION:
            raise UnreadableSession(
                f"this session was written by a newer natter (format {version}; this one reads {FORMAT_VERSION})"
            )
        return _RECORD.decode(message.data)
    except msgspec.DecodeError as error:
        raise UnreadableSession(f"the session's journal is damaged: {error}") from None


class AsStorageError:
    """A class, since `contextmanager` would cost a generator for each append."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, BusError):
            raise StorageError(f"the journal cannot be reached: {error}") from error
