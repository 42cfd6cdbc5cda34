"""What keeps one session has to do."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

from natter.session.notes import Deleted, Item


class Journal(ABC):
    """One session's items, in the order they were appended. Methods raise `StorageError`."""

    position: int = 0
    """Where the journal ended when this object last opened it or wrote to it. Each append adds to it."""

    @abstractmethod
    async def open(self) -> None:
        """Finds the end. A session that does not exist is empty."""

    @abstractmethod
    def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        """What lies past `after`, up to `position`, each batch with its own position."""

    @abstractmethod
    async def append(self, items: Sequence[Item]) -> None:
        """Raises `Fenced` if another writer got there first. If cancelled, it is completed by the next one."""

    @abstractmethod
    async def erase(self, marker: Deleted) -> None:
        """Leaves nothing, or only the marker."""

    async def load_snapshot(self) -> tuple[int, bytes] | None:
        """A position and the state up to it. Snapshots only save time; a journal may keep none."""
        return None

    def wants_snapshot(self, size_bytes: int, *, urgent: bool) -> bool:
        return False

    def save_snapshot(self, state: bytes) -> None:
        raise NotImplementedError
