"""Sessions that last as long as the process."""

from collections.abc import AsyncGenerator, Sequence

from natter.agent.errors import Fenced
from natter.session.journal import Journal
from natter.session.notes import Deleted, Header, Item
from natter.session.store import Store, checked_id

_Sessions = dict[str, list[Sequence[Item]]]


class MemoryJournal(Journal):
    def __init__(self, sessions: _Sessions, session_id: str) -> None:
        self._sessions, self._id = sessions, session_id
        self._batches: list[Sequence[Item]] = []

    async def open(self) -> None:
        self._batches = self._sessions.get(self._id, [])
        self.position = len(self._batches)

    async def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        for index in range(after, self.position):
            yield index + 1, self._batches[index]

    async def append(self, items: Sequence[Item]) -> None:
        if not self.position:
            self._batches = self._sessions.setdefault(self._id, [])
        if self._sessions.get(self._id) is not self._batches or self.position != len(self._batches):
            raise Fenced("another writer has changed this session")
        self._batches.append(items)
        self.position += 1

    async def erase(self, marker: Deleted) -> None:
        await self.append([marker])
        self._batches[:-1] = [()] * (self.position - 1)


class MemoryStore(Store):
    def __init__(self) -> None:
        self._sessions: _Sessions = {}

    def journal(self, session_id: str) -> Journal:
        return MemoryJournal(self._sessions, checked_id(session_id))

    async def list(self) -> list[str]:
        return sorted(
            session_id
            for session_id, batches in self._sessions.items()
            if any(isinstance(item, Header) for batch in batches for item in batch)
        )

    async def delete(self, session_id: str) -> None:
        self._sessions.pop(checked_id(session_id), None)
