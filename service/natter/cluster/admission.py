"""Lets a session into memory only when there is room to work on it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Admission:
    """First come, first served. A sender who waits here holds no more than their input, which NATS still has."""

    def __init__(self, max_loads: int, max_bytes: int) -> None:
        self.waiting = 0
        self.running_bytes = 0
        self._loads, self._max_bytes = asyncio.Semaphore(max_loads), max_bytes
        self._sizes: dict[object, int] = {}
        self._has_room = asyncio.Event()

    @contextlib.asynccontextmanager
    async def load(self) -> AsyncIterator[None]:
        """Waits for a turn to load a session, and for the sessions at work to leave room for another."""
        self.waiting += 1
        try:
            await self._loads.acquire()
        finally:
            self.waiting -= 1
        try:
            while self.running_bytes >= self._max_bytes:
                self._has_room.clear()
                await self._has_room.wait()
            yield
        finally:
            self._loads.release()

    def count(self, session: object, size_bytes: int) -> None:
        """Notes the size of a session at work, or 0 for one that has stopped."""
        self.running_bytes += size_bytes - self._sizes.pop(session, 0)
        if size_bytes:
            self._sizes[session] = size_bytes
        if self.running_bytes < self._max_bytes:
            self._has_room.set()
