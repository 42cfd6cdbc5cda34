"""The backup file: a ZIP archive with JetStream's snapshot of each stream, and a manifest."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from natter.agent.errors import NatterError
from natter.session.journal import Deleted

FORMAT = 1
CHUNK_BYTES = 128 << 10

Progress = Callable[[str, int, bool], None]
"""Takes what is being worked on, the bytes so far, and whether that is all of them."""

_MANIFEST = "natter-backup.json"


class Stream(Struct):
    """A stream's settings, and its state as its copy began. One without a `state` is restored empty."""

    config: dict[str, Any]
    state: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """The stream's name, which its snapshot has in the archive too."""
        return str(self.config["name"])


class Erasure(Struct):
    """A session that was deleted during the backup. `position` is that of its marker in the journal."""

    token: str
    position: int
    marker: Deleted


class _Format(Struct):
    format: int


class Manifest(_Format):
    """What a backup holds. Every input from before `started` is in it."""

    natter: str
    nats: str
    prefix: str
    started: str
    streams: list[Stream]
    erasures: list[Erasure]


@contextlib.contextmanager
def new_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """The file appears complete and readable by its owner only, or not at all. It replaces none."""
    if os.path.lexists(path):
        raise NatterError(f"{path} exists already; a backup replaces no file")
    try:
        with tempfile.NamedTemporaryFile(prefix=f".{path.name}.", suffix=".draft", dir=path.parent) as draft:
            with zipfile.ZipFile(draft, "w") as archive:
                yield archive
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except OSError as error:
        raise NatterError(f"cannot write {path}: {error.strerror}") from None


def write_manifest(archive: zipfile.ZipFile, manifest: Manifest) -> None:
    """Makes the archive a backup."""
    archive.writestr(_MANIFEST, msgspec.json.encode(manifest))


class Backup:
    """A backup file that is open for reading. Whatever is wrong with it is raised as a `NatterError`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> Self:
        with self._reading(), contextlib.ExitStack() as stack:
            self._archive = stack.enter_context(zipfile.ZipFile(self._path))
            data = self._archive.read(_MANIFEST)
            if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
                raise NatterError(f"{self._path} is from a newer natter (format {found}; this one reads {FORMAT})")
            self.manifest = msgspec.json.decode(data, type=Manifest)
            self.streams = {stream.name: stream for stream in self.manifest.streams}
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def chunks(self, stream: str, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """A stream's snapshot. Its checksum is verified with the last chunk."""
        with self._reading(), self._archive.open(stream) as snapshot:
            while chunk := snapshot.read(size):
                yield chunk

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NatterError(f"cannot read {self._path}: {error.strerror}") from None
        except (zipfile.BadZipFile, KeyError, EOFError, ValueError, RuntimeError) as error:
            raise NatterError(f"{self._path} is cut off, damaged or not a natter backup: {error}") from None
