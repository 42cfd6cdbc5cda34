"""Copies the streams of a running service, one after another, in an order that makes the copies fit together.

The inbox is first. Input leaves it only once the journal and the outbox have its outcome, so each input is in the
inbox's copy, or is answered in the later ones, or both, which is an ordinary redelivery. The outbox precedes the
journal, so that it has no reply that the journal would give again in other words. Files are stored before whatever
names them, and so come last.
"""

import asyncio
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError
from natter.agent.text import timestamp
from natter.bus.jetstream import JetStream
from natter.bus.streams import Inbox, find_stream, read_inbox
from natter.protocol.subjects import Names
from natter.runtime.backup.archive import FORMAT, Erasure, Manifest, Progress, Stream, new_archive, write_manifest
from natter.runtime.backup.snapshots import BrokenCopy, download
from natter.session.journal import Deleted
from natter.version import __version__

_ATTEMPTS = 5
_ROUTING_WAIT_S = 2.0


class _Record(Struct):
    """In the journal. A deletion is the last item of its record."""

    items: list[msgspec.Raw]


async def create_backup(
    js: JetStream, names: Names, path: Path, progress: Progress, on_retry: Callable[[str], None]
) -> Manifest:
    """Writes a new file, or raises `NatterError` and leaves none."""
    inbox = await read_inbox(js, names)
    attempt = 1
    while True:
        try:
            with new_archive(path) as archive:
                manifest = await _Copy(js, names, inbox, archive, progress).run()
                write_manifest(archive, manifest)
            return manifest
        except BrokenCopy as error:
            if attempt == _ATTEMPTS:
                raise BusError(f"no backup was made in {_ATTEMPTS} attempts: {error}") from None
            on_retry(str(error))
            attempt += 1
            await asyncio.sleep(0.5)


class _Copy:
    def __init__(self, js: JetStream, names: Names, inbox: Inbox, archive: zipfile.ZipFile, progress: Progress) -> None:
        self._js, self._names, self._inbox, self._archive, self._progress = js, names, inbox, archive, progress

    async def run(self) -> Manifest:
        js, names, started = self._js, self._names, timestamp()
        streams = [await self._copy_inbox(), await self._copy(names.outbox_stream), await self._copy(names.dead_stream)]
        journal = await self._copy(names.journal_stream)
        streams += [journal, await self._copy(f"OBJ_{names.files_bucket}")]
        for name in (names.snapshot_stream, f"KV_{names.members_bucket}"):  # a cache, and who is alive
            streams.append(Stream((await js.info(name)).config))
        if index := await find_stream(js, names.index_stream):  # a restore fills it from the journals
            streams.append(Stream(index.config))
        server = js.connection.client.connected_server_version
        version = f"{server.major}.{server.minor}.{server.patch}"
        return Manifest(FORMAT, __version__, version, names.prefix, started, streams, await self._erasures(journal))

    async def _copy(self, name: str) -> Stream:
        size = 0
        with self._archive.open(name, "w", force_zip64=True) as member:

            def write(chunk: bytes) -> None:
                nonlocal size
                size += member.write(chunk)
                self._progress(name, size, False)

            stream = await download(self._js, name, write)
        self._progress(name, size, True)
        return stream

    async def _copy_inbox(self) -> Stream:
        """Routing moves input to the inbox's end, where a copy that is under way would miss it."""
        last = (await self._js.info(self._names.inbox_stream)).state.last_seq
        deadline = time.monotonic() + _ROUTING_WAIT_S
        while (unrouted := await self._count_unrouted(last)) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        stream = await self._copy(self._names.inbox_stream)
        if unrouted and await self._count_unrouted(last) != unrouted:
            raise BrokenCopy("a backlog of input was being routed to its senders' subjects")
        return stream

    async def _count_unrouted(self, last: int) -> int:
        count = 0
        for subject in self._inbox.routed_subjects:
            after = 0
            while (found := await self._js.next(self._names.inbox_stream, subject, after)) and found.seq <= last:
                count, after = count + 1, found.seq
        return count

    async def _erasures(self, journal: Stream) -> list[Erasure]:
        """The copies may hold any part of a session that was deleted meanwhile, so a restore deletes it again."""
        assert journal.state
        after, now = journal.state["last_seq"], (await self._js.info(journal.name)).state
        if now.last_seq - now.messages == after - journal.state["messages"]:
            return []  # nothing has been removed
        erasures, stem = {}, self._names.journal("")
        for pattern in ("*.t.*", "*"):  # a sender's deletion is repeated last, as it takes the threads' markers too
            seen = after
            while (found := await self._js.next(journal.name, stem + pattern, seen)) and seen < now.last_seq:
                seen, token = found.seq, found.subject.removeprefix(stem)
                if marker := _marker_in(found.data):
                    erasures[token] = Erasure(token, found.seq, marker)
        return list(erasures.values())


def _marker_in(record: bytes) -> Deleted | None:
    try:
        return msgspec.json.decode(msgspec.json.decode(record, type=_Record).items[-1], type=Deleted)
    except (msgspec.DecodeError, IndexError):
        return None
