"""A replica's share of the reports. A turn only adds to sums in memory; they are written now and then."""

import asyncio
import contextlib

import structlog

from natter.agent.errors import BusError, StorageError
from natter.bus.index import Index
from natter.conversation.prompts import Prompt
from natter.reports.prompts import store_prompt
from natter.reports.usage import Batch, DailySums, Tally, UsageRow

log = structlog.get_logger()

FLUSH_S = 5.0
_REMEMBERED_PROMPTS = 1024


class Recorder:
    """A crash loses what was counted since the last flush. The journals still have it, and a reindex adds it."""

    def __init__(self, index: Index, replica: str) -> None:
        self.tally = Tally()
        self._index, self._replica = index, replica
        self._sums = DailySums(Index(index.js, index.names))  # its writes do not wait for room
        self._unsent: dict[str, list[UsageRow]] = {}
        self._batches = 0
        self._prompts: dict[str, Prompt | None] = {}
        """By version; None once it is stored."""
        self._has_news = asyncio.Event()
        self._is_failing = False

    def keep_prompt(self, version: str, prompt: Prompt) -> None:
        if version not in self._prompts:
            if len(self._prompts) >= _REMEMBERED_PROMPTS:
                del self._prompts[next(iter(self._prompts))]
            self._prompts[version] = prompt
            self._has_news.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_S):
                    await self._has_news.wait()
            self._has_news.clear()
            await self.flush()

    async def flush(self) -> None:
        """What fails, or is cancelled, is written by the next one."""
        try:
            for version, prompt in list(self._prompts.items()):
                if prompt:
                    await store_prompt(self._index.js, self._index.names, version, prompt)
                    self._prompts[version] = None
            if not self._index.problem:
                await self._send()
                self._take_batch()
                await self._send()
        except (BusError, StorageError) as error:
            if not self._is_failing:
                log.warning("reports_not_stored", error=str(error))
            self._is_failing = True
        else:
            self._is_failing = False

    def _take_batch(self) -> None:
        rows, self.tally.rows = self.tally.rows, {}
        self._batches += 1
        for (day, _, _), row in rows.items():
            self._unsent.setdefault(day, []).append(row)

    async def _send(self) -> None:
        for day, rows in list(self._unsent.items()):
            await self._sums.add(day, rows, Batch(self._replica, self._batches))
            del self._unsent[day]
