"""Sessions as JSONL files in a folder. The notes of a run are lines among the entries, in the order they happened."""

import asyncio
import contextlib
import functools
import glob
import hashlib
import itertools
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from natter.agent.errors import AgentError, Fenced, StorageError, UnreadableSession
from natter.session.journal import Deleted, Header, Item, Journal
from natter.session.memories import Change, Memory, MemoryKeeper, decode_memories, encode_memories
from natter.session.store import Store, checked_id
from natter.session.transfer import decode_lines, encode_lines, session_id_in, whole_length

T = TypeVar("T")

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9][a-z0-9_-]{0,63}")  # those are devices on Windows
_MARK_BYTES = 512
_LOCK_WAIT_S = 30


class JsonlJournal(Journal):
    """`position` is the offset at which the last whole line ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mark: tuple[int, bytes, bytes] | None = None
        self._last_write: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await _on_disk(self._path, self._find_end)

    async def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        for end, item in await _on_disk(self._path, self._read_items) if after < self.position else ():
            if end > after:
                yield end, [item]

    async def append(self, items: Sequence[Item]) -> None:
        await self._write(lambda: self._append(items))

    async def erase(self, marker: Deleted) -> None:
        """No marker is needed: there is no inbox that could deliver old input again."""
        await self._write(self._remove)

    async def _write(self, change: Callable[[], None]) -> None:
        """A thread cannot be cancelled, so each write runs to its end, after the one before."""

        async def in_turn(previous: asyncio.Task[None] | None) -> None:
            if previous:
                await previous
            await _on_disk(self._path, change)

        self._last_write = asyncio.create_task(in_turn(self._last_write))
        await asyncio.shield(self._last_write)

    def _find_end(self) -> None:
        self.position, self._mark = 0, None
        with contextlib.suppress(FileNotFoundError), locked(self._path, writing=False) as file:
            data = file.read()
            self.position, self._mark = whole_length(data) if data.strip() else 0, _mark_of(file)

    def _read_items(self) -> list[tuple[int, Item]]:
        position = self.position
        with self._path.open("rb") as file:
            return [(end, item) for _, end, item in decode_lines(file.read(position))]

    def _append(self, items: Sequence[Item]) -> None:
        if not self.position:
            # Replies from before the header are refusals, which only an inbox could ask for again.
            items = list(itertools.dropwhile(lambda item: not isinstance(item, Header), items))
        if not (data := encode_lines(items)):
            return
        try:
            if self._mark is None:
                create_whole(self._path, data)
                self.position, self._mark = len(data), (len(data), data[:_MARK_BYTES], data[-_MARK_BYTES:])
            else:
                self._extend(data)
        except (FileExistsError, FileNotFoundError):
            raise Fenced("another writer has made or deleted this session") from None

    def _extend(self, data: bytes) -> None:
        with locked(self._path, writing=True) as file:
            self._check_unchanged(file)
            file.seek(max(0, self.position - 1))
            unended = self.position and file.read(1) != b"\n"
            file.truncate(self.position)
            file.seek(self.position)
            file.write(b"\n" + data if unended else data)
            sync(file)
            self.position, self._mark = file.tell(), _mark_of(file)

    def _remove(self) -> None:
        remove(self._path)
        self.position, self._mark = 0, None

    def _check_unchanged(self, file: BinaryIO) -> None:
        if _mark_of(file) != self._mark or not os.fstat(file.fileno()).st_nlink:
            raise Fenced("another writer has changed this session")


class _FileKeeper(MemoryKeeper):
    """A file beside the session's, which is replaced whole."""

    def __init__(self, session_path: Callable[[str], Path]) -> None:
        self._session_path = session_path

    async def read(self, sender_id: str) -> list[Memory]:
        path = self._path(sender_id)
        return await _on_disk(path, lambda: _memories_in(path))

    async def update(self, sender_id: str, change: Change) -> None:
        path = self._path(sender_id)

        def replace() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            (lock := path.with_name(".memory.lock")).touch()  # a lock on the file would not outlast its replacement
            with locked(lock, writing=True):
                if memories := change(_memories_in(path)):
                    create_whole(path, encode_memories(memories), replace=True)
                else:
                    remove(path)

        await _on_disk(path, replace)

    async def erase(self, sender_id: str) -> None:
        path = self._path(sender_id)
        await _on_disk(path, lambda: remove(path))

    def _path(self, sender_id: str) -> Path:
        return self._session_path(sender_id).with_suffix(".memory.json")


def _memories_in(path: Path) -> list[Memory]:
    try:
        return decode_memories(path.read_bytes())
    except FileNotFoundError:
        return []


class JsonlStore(Store):
    """A file a session in `folder`, which is made when it is first needed."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).absolute()

    def journal(self, session_id: str) -> Journal:
        return JsonlJournal(self._path(session_id))

    async def list(self) -> list[str]:
        return sorted(await _on_disk(self._folder, self._session_ids))

    async def delete(self, session_id: str) -> None:
        await self.journal(session_id).erase(Deleted(0, 0))
        await self.memories.erase(session_id)

    @functools.cached_property
    def memories(self) -> MemoryKeeper:
        """Each sender's are in a file beside their session's."""
        return _FileKeeper(self._path)

    def _path(self, session_id: str) -> Path:
        """Names have no upper case, so they differ on every file system. Only a digest's name has a second dot."""
        if _PLAIN_NAME.fullmatch(checked_id(session_id)):
            return self._folder / f"{session_id}.jsonl"
        hint = re.sub(r"[^a-z0-9]+", "-", session_id.lower()).strip("-")[:40]
        return self._folder / f"_{hint}.{hashlib.sha256(session_id.encode()).hexdigest()[:32]}.jsonl"

    def _session_ids(self) -> set[str]:
        found = set()
        for path in self._folder.glob("*.jsonl"):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError, AgentError), path.open("rb") as file:
                if (stated := session_id_in(next(filter(bytes.strip, file), b""))) is not None:
                    # A file that was copied here is the session of its new name.
                    session_id = path.stem if _PLAIN_NAME.fullmatch(path.stem) else stated
                    if self._path(session_id) == path:
                        found.add(session_id)
        return found


def _mark_of(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """Tells that a file has changed, however coarse the file system's clock: its size, its start and its end."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(_MARK_BYTES)
    file.seek(max(0, size - _MARK_BYTES))
    return size, start, file.read()


async def _on_disk(path: Path, work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except OSError as error:
        raise StorageError(f"{path}: {error.strerror or error}") from None
    except UnreadableSession as error:
        raise UnreadableSession(f"{path}: {error}") from None


@contextlib.contextmanager
def locked(path: Path, *, writing: bool) -> Iterator[BinaryIO]:
    with path.open("r+b") if writing else path.open("rb") as file:
        deadline = time.monotonic() + _LOCK_WAIT_S
        while not _try_lock(file, writing):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has kept the file locked for {_LOCK_WAIT_S} s")
            time.sleep(0.002)
        yield file


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def create_whole(path: Path, data: bytes, *, replace: bool = False) -> None:
    """The file appears complete and readable only by its owner, or not at all. May raise `FileExistsError`."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=f".{path.name}.", suffix=".draft", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            sync(file)
        (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    _sync_folder(path.parent)


def remove(path: Path) -> None:
    """Also removes the drafts that a crash in `create_whole` left."""
    for each in (path, *path.parent.glob(f".{glob.escape(path.name)}.*.draft")):
        each.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _try_lock(file: BinaryIO, writing: bool) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, (fcntl.LOCK_EX if writing else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
