"""Changes to files that hold through a crash and beside other processes. All of these block."""

import contextlib
import glob
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_LOCK_WAIT_S = 30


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


def create_whole(path: Path, data: bytes) -> None:
    """The file appears complete and readable only by its owner, or not at all. Raises `FileExistsError`."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=f".{path.name}.", suffix=".draft", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            sync(file)
        os.link(draft, path)  # a rename would replace what is there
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
