"""Shares a number of bytes among the sessions of a process, in order of arrival."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator

from natter.agent.errors import AgentError


class ByteSemaphore:
    """For work whose size is known beforehand. What is larger than the limit runs alone."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit = self._free = limit_bytes
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()
        self._waiting = 0

    def has_room(self, size: int) -> bool:
        """Whether `hold` would not wait."""
        return not self._waiting and size <= self._free

    @contextlib.asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        """Waits until the bytes are free, and keeps them for the block."""
        size = min(size, self._limit)
        self._waiting += 1
        try:
            async with self._queue:
                while size > self._free:
                    self._released.clear()
                    await self._released.wait()
                self._free -= size
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._free += size
            self._released.set()


class GrowingShares:
    """For work that learns its size as it reads. The oldest holder may pass the limit, so one can always finish."""

    def __init__(self, limit_bytes: int, stall_s: float) -> None:
        self._limit, self._stall_s, self._total = limit_bytes, stall_s, 0
        self._shares: collections.Counter[object] = collections.Counter()
        self._released = asyncio.Event()

    async def grow(self, holder: object, size: int) -> None:
        """Waits for room. Raises `AgentError` if nobody gives any back for `stall_s`."""
        self._shares.setdefault(holder, 0)
        while holder in self._shares and self._total + size > self._limit and next(iter(self._shares)) is not holder:
            try:
                async with asyncio.timeout(self._stall_s):
                    await self._released.wait()
            except TimeoutError:
                raise AgentError("busy", "the files of other messages take all the room; send it again") from None
        self._shares[holder] += size
        self._total += size

    def release(self, holder: object) -> None:
        """Gives back all that the holder has."""
        if holder in self._shares:
            self._total -= self._shares.pop(holder)
            self._released.set()
            self._released = asyncio.Event()
