"""Makes natter's streams from a backup, all of them or none, on a NATS that has none of them.

While it works, the snapshots' stream exists under a subject that is not its own. No replica starts on such a stream,
so none serves half a restore, even one that was killed.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from natter.agent.errors import BusError, ConfigError, NatterError
from natter.agent.text import new_id
from natter.bus.account import check_server
from natter.bus.erasure import erase_sender_data, erase_thread_data
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream, Response, with_retries
from natter.bus.journal import JetStreamJournal
from natter.bus.settings import NatsSettings
from natter.bus.streams import find_stream, read_inbox
from natter.protocol.subjects import Names, SessionId
from natter.runtime.backup.archive import Backup, Progress, Stream
from natter.runtime.backup.snapshots import chunk_size, upload
from natter.runtime.reindex import Reindex

_UNFINISHED = "natter.restoring"
_WAIT_S = 10


class Restore:
    """One restore. Raises `NatterError`, after it has removed what it made."""

    def __init__(self, js: JetStream, settings: NatsSettings, backup: Backup, progress: Progress) -> None:
        self._js, self._settings, self._backup, self._progress = js, settings, backup, progress
        names = self._names = Names(settings.prefix)
        self._lock, self._members = names.snapshot_stream, f"KV_{names.members_bucket}"
        # The journal is first, as a replica makes it before it meets the lock. With the inbox, input is accepted.
        self._copied = [names.journal_stream, f"OBJ_{names.files_bucket}", names.outbox_stream, names.dead_stream]
        index = [names.index_stream] if names.index_stream in backup.streams else []
        self._all = [self._lock, *self._copied, self._members, *index, names.inbox_stream]
        self._index = Index(js, names)
        self._index.problem = None if index else "the backup has no index"

    async def run(self, *, start_over: bool = False) -> None:
        """`start_over` first removes what a restore that was killed has left."""
        await self._check_file()
        await check_server(self._js)
        await self._check_empty(start_over)
        await self._take_lock()
        made = [self._lock]
        try:
            await self._make_streams(made)
        except BaseException as error:
            await self._remove(made)
            if isinstance(error, NatterError):
                raise NatterError(f"nothing was restored: {made[-1]}: {error}{self._version_advice()}") from None
            raise

    async def _check_file(self) -> None:
        prefix = self._backup.manifest.prefix
        if prefix != self._names.prefix:
            raise ConfigError(f"nats.prefix: the backup has the prefix {prefix!r}, and restores under no other")
        if differing := self._backup.streams.keys() ^ set(self._all):
            raise NatterError(f"the backup's streams are not this natter's: {', '.join(sorted(differing))}")
        size = 0
        for name in (*self._copied, self._names.inbox_stream):
            for chunk in self._backup.chunks(name):
                size += len(chunk)
                self._progress("checking the file", size, False)
                await asyncio.sleep(0)
        self._progress("checking the file", size, True)

    async def _check_empty(self, start_over: bool) -> None:
        streams = dict.fromkeys([*self._all, self._names.index_stream])
        found = {name: config for name in streams if (config := await self._config_of(name))}
        if _UNFINISHED in (found.get(self._lock, {}).get("metadata") or {}):
            if not start_over:
                raise NatterError("another restore is running or was killed; if it was killed, add --start-over")
            await self._remove(list(found))
        elif found:
            raise NatterError(f"a restore overwrites nothing, and this NATS already has {', '.join(found)}")

    async def _take_lock(self) -> None:
        """The ID makes this fail for the second of two restores."""
        lock = {"subjects": [f"{self._names.prefix}.restoring"], "metadata": {_UNFINISHED: new_id()}}
        await self._js.call(f"STREAM.CREATE.{self._lock}", self._adapted(self._lock).config | lock, Response, _WAIT_S)

    async def _make_streams(self, made: list[str]) -> None:
        js = self._js
        for name in self._all[1:]:
            if name == self._names.inbox_stream:
                await self._erase_again()
            made.append(name)
            if (stream := self._adapted(name)).state is None:
                await js.call(f"STREAM.CREATE.{name}", stream.config, Response, _WAIT_S)
            else:
                await upload(js, stream, self._chunks(name))
                await with_retries(js.info, name)  # in a cluster, until it has a leader
        if not self._index.problem:
            await Reindex(self._index, (await read_inbox(js, self._names)).partitions, is_alone=True).run()
            self._progress(self._names.index_stream, (await js.info(self._names.index_stream)).state.bytes, True)
        await js.call(f"STREAM.UPDATE.{self._lock}", self._adapted(self._lock).config, Response, _WAIT_S)

    def _adapted(self, name: str) -> Stream:
        """Without what belongs to the servers that it came from."""
        stream = self._backup.streams[name]
        config = {key: value for key, value in stream.config.items() if key != "placement"}
        metadata = {key: value for key, value in (config.get("metadata") or {}).items() if not key.startswith("_nats.")}
        return Stream(config | {"metadata": metadata, "num_replicas": self._settings.stream_replicas}, stream.state)

    def _chunks(self, name: str) -> Iterator[bytes]:
        size = 0
        for chunk in self._backup.chunks(name, chunk_size(self._js)):
            yield chunk
            size += len(chunk)
            self._progress(name, size, False)
        self._progress(name, size, True)

    async def _erase_again(self) -> None:
        js, names = self._js, self._names
        # All is looked up first, since a new marker may take the position of one that the copy lacks.
        lacking = [
            one for one in self._backup.manifest.erasures if not await js.get(names.journal_stream, one.position)
        ]
        for erasure in lacking:
            journal = JetStreamJournal(js, names, erasure.token)
            await journal.open()
            await journal.erase(erasure.marker)
            if not erasure.marker.one_thread:
                await erase_sender_data(ThreadList(self._index, erasure.token), self._index, erasure.token, None)
            elif session := SessionId.from_token(erasure.token):
                await erase_thread_data(self._index, session)

    async def _remove(self, streams: list[str]) -> None:
        """The lock goes last, so that it stays if anything else does."""
        try:
            for name in reversed(streams):
                if await self._config_of(name):
                    await self._js.call(f"STREAM.DELETE.{name}", None, Response, _WAIT_S)
        except BusError as error:
            raise NatterError(f"the restore broke off, and is half done ({error}); run it with --start-over") from None

    async def _config_of(self, name: str) -> dict[str, Any] | None:
        found = await find_stream(self._js, name)
        return found.config if found else None

    def _version_advice(self) -> str:
        server, source = self._js.connection.client.connected_server_version, self._backup.manifest.nats
        is_older = [server.major, server.minor] < [int(number) for number in source.split(".")[:2]]
        return f" (the backup is from NATS {source}, which is newer than this server)" if is_older else ""
