"""Sessions that last as long as the process."""

from collections.abc import AsyncGenerator, Sequence

from natter.agent.errors import Fenced
from natter.session.notes import Deleted, Header, Item
from natter.session.store import Journal, Store


class MemoryJournal(Journal):
    def __init__(self, batches: list[Sequence[Item]]) -> None:
        self._batches = batches

    async def open(self) -> None:
        self.position = len(self._batches)

    async def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        for index in range(after, self.position):
            yield index + 1, self._batches[index]

    async def append(self, items: Sequence[Item]) -> None:
        if self.position != len(self._batches):
            raise Fenced("another writer has changed this session")
        self._batches.append(items)
        self.position += 1

    async def erase(self, marker: Deleted) -> None:
        await self.append([marker])
        self._batches[:-1] = [()] * (self.position - 1)


class MemoryStore(Store):
    def __init__(self) -> None:
        self._sessions: dict[str, list[Sequence[Item]]] = {}

    def journal(self, session_id: str) -> Journal:
        return MemoryJournal(self._sessions.setdefault(session_id, []))

    async def list(self) -> list[str]:
        return sorted(
            session_id
            for session_id, batches in self._sessions.items()
            if any(isinstance(item, Header) for batch in batches for item in batch)
        )

    async def delete(self, session_id: str) -> None:
        # The empty batch fences whoever still has the session open.
        self._sessions.pop(session_id, []).append(())
