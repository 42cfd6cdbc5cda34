"""The senders' folders. A `Folder` reads and writes inside one, whatever another process does to its links meanwhile.

The kernel is given one name at a time, relative to a folder that is already open, and never follows a link or `..`.
Both are resolved here instead, so there is no moment between a check and its use.
"""

import asyncio
import contextlib
import errno
import hashlib
import operator
import os
import re
import shutil
import stat
import subprocess
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from natter.agent.callbacks import Callback
from natter.agent.errors import AgentError, ConfigError, ToolError
from natter.agent.text import new_id

HOME = "/workspace"  # where a sandbox shows the folder
_MAX_LINKS = 40
_MAX_DEPTH = 64

T = TypeVar("T")

_ERASE_S = 60


@dataclass(frozen=True, slots=True)
class Folder:
    """An absolute path counts as inside if it starts with `path` or `alias`. It blocks, and raises `ToolError`."""

    path: Path
    max_file_bytes: int
    alias: str | None = None

    def read(self, path: str) -> bytes:
        with self._locate(path) as (parent, name):
            return read_file(name, self.max_file_bytes, os.O_NOFOLLOW, parent)

    def write(self, path: str, data: bytes) -> None:
        """Makes the folders on the way. Readers see the old content or the new, also after a power cut."""
        with self._locate(path, create=True) as (parent, name):
            _check_size(len(data), self.max_file_bytes)
            _replace(parent, name, data)

    def prune(self, path: str, keep: int) -> None:
        """Removes all but the newest files from the folder that `path` is in."""
        with self._locate(path) as (parent, _), os.scandir(parent) as entries:
            files = [(entry.stat(follow_symlinks=False).st_mtime_ns, entry.name) for entry in entries]
            for _mtime, name in sorted(files)[:-keep]:
                os.unlink(name, dir_fd=parent)

    @contextlib.contextmanager
    def _locate(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """The open folder that holds the file, and the file's name in it."""
        trail: list[int] = []
        try:
            if "\0" in path:
                raise OSError(errno.EINVAL, "A path cannot hold a NUL character")
            trail.append(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY))
            name = self._walk(path, trail, create)
            yield trail[-1], name
        except OSError as error:
            raise ToolError(f"{path[:200]!r}: {error.strerror}") from None
        finally:
            for descriptor in trail:
                os.close(descriptor)

    def _walk(self, path: str, trail: list[int], create: bool) -> str:
        ahead, links = self._steps(path), 0
        while ahead:
            name = ahead.pop()
            if name == "/":
                while len(trail) > 1:
                    os.close(trail.pop())
            elif name == "..":
                if len(trail) == 1:
                    raise _outside()
                os.close(trail.pop())
            elif (target := _link_target(trail[-1], name)) is not None:
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, "Too many levels of links")
                ahead += self._steps(target)
            elif not ahead:
                return name
            elif len(trail) > _MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"More than {_MAX_DEPTH} folders deep")
            else:
                trail.append(_enter(trail[-1], name, create=create and ".." not in ahead))
        raise OSError(errno.EISDIR, "Is a folder")

    def _steps(self, path: str) -> list[str]:
        """Last first. `/` stands for the top of this folder."""
        parsed = PurePosixPath(path)
        if not parsed.is_absolute():
            return list(reversed(parsed.parts))
        for top in (self.alias, self.path):
            if top and parsed.is_relative_to(top):
                return [*reversed(parsed.relative_to(top).parts), "/"]
        raise _outside()


def read_file(path: str | Path, max_bytes: int, flags: int = 0, parent: int | None = None) -> bytes:
    """Raises `OSError`, also for a FIFO or a device, which is not waited for."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=parent)
    try:
        status = os.fstat(descriptor)
        _check_regular(status)
        _check_size(status.st_size, max_bytes)
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)


def _link_target(parent: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT):
            return None
        raise


def _enter(parent: int, name: str, *, create: bool) -> int:
    if create:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
            os.fsync(parent)
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def _replace(parent: int, name: str, data: bytes) -> None:
    mode, draft = _permissions(parent, name), f".{new_id()}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if mode is not None:
                os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=parent)
        raise
    os.fsync(parent)


def _permissions(parent: int, name: str) -> int | None:
    try:
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    except FileNotFoundError:
        return None
    _check_regular(status)
    return status.st_mode & 0o777


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Is a folder" if stat.S_ISDIR(status.st_mode) else "Not a regular file")


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise OSError(errno.EFBIG, f"{size} bytes is over the limit of {max_bytes} for a file")


def _outside() -> OSError:
    return OSError(errno.EACCES, "Leads outside the folder")


def folder_name(sender_id: str) -> str:
    """The digest keeps senders apart, also where case does not count. The start is for people."""
    start = "-".join(re.findall(r"[a-z0-9]+", sender_id.lower()))[:32] or "sender"
    return f"{start}-{hashlib.sha256(sender_id.encode(errors='surrogatepass')).hexdigest()}"


class Folders:
    """Work on a folder runs on a thread."""

    def __init__(self, root: Path, max_file_bytes: int) -> None:
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"workspace.root: cannot make the folder {root}: {error.strerror}") from None
        if not os.access(root, os.W_OK | os.X_OK):
            raise ConfigError(f"workspace.root: cannot write to {root}")
        self._root, self._max_file_bytes = root, max_file_bytes
        self._in_thread = Callback(operator.call)
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def look(self, sender_id: str, work: Callable[[Folder], T]) -> T:
        result: T = await self._in_thread(work, self._folder(sender_id))
        return result

    async def change(self, sender_id: str, work: Callable[[Folder], T]) -> T:
        """Makes the folder first. A sender's changes take turns, since two paths may lead to one file."""
        return await self._locked(sender_id, lambda folder: work(_made(folder)))

    async def erase(self, sender_id: str) -> None:
        await self._locked(sender_id, lambda folder: _remove(folder.path))

    def _folder(self, sender_id: str) -> Folder:
        return Folder(self._root / folder_name(sender_id), self._max_file_bytes, HOME)

    async def _locked(self, sender_id: str, work: Callable[[Folder], T]) -> T:
        """An abort cannot stop a thread, so the turn lasts until the thread is done."""
        lock = self._locks.setdefault(sender_id, asyncio.Lock())
        await lock.acquire()
        task = asyncio.create_task(self.look(sender_id, work))
        task.add_done_callback(lambda _: lock.release())
        return await asyncio.shield(task)


def _made(folder: Folder) -> Folder:
    try:
        folder.path.mkdir(0o700, exist_ok=True)
        folder.path.chmod(0o700)  # a command may have locked its own sender out
    except OSError as error:
        raise ToolError(f"The workspace cannot be opened: {error.strerror}") from None
    return folder


def _remove(path: Path) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        if os.path.lexists(path):
            _remove_by_force(path)


def _remove_by_force(path: Path) -> None:
    """Commands can leave folders without permissions, or nested deeper than `rmtree` goes."""
    try:
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, path], stderr=subprocess.DEVNULL, timeout=_ERASE_S, check=command[0] == "rm")
    except (OSError, subprocess.SubprocessError):
        raise AgentError("internal", "the workspace could not be erased; send `delete` again") from None
