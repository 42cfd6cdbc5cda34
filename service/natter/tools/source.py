"""Where tools come from that can change while natter runs, and how their list is kept fresh."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import structlog

from natter.agent.errors import NatterError
from natter.agent.text import describe
from natter.agent.tool import Tool, ToolContext, ToolResult

log = structlog.get_logger()

_FIRST_RETRY_S = 0.25
_LAST_RETRY_S = 4
_PAUSE_S = 0.2  # between lists, however often a source says that it has changed


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class RemoteTool(Tool):
    """`execute_repeatable` may send a call again, and replaces `execute` if the operator says that is safe."""

    execute_repeatable: Callable[[dict[str, Any], ToolContext], Coroutine[Any, Any, ToolResult]]


class ToolSource(Protocol):
    name: str
    refresh_s: float

    async def list_tools(self, changed: Callable[[], None]) -> Sequence[Tool]:
        """The tools, as the same objects while they stay the same, in bounded time.

        From now on the source calls `changed` whenever this list may be out of date.
        """

    async def aclose(self) -> None: ...


class ToolList:
    """The last good list of one source. `problem` says why there is no newer one."""

    def __init__(self, source: ToolSource, on_change: Callable[[], None]) -> None:
        self.source = source
        self.tools: list[Tool] = []
        self.problem: str | None = "it has not answered yet"
        self._on_change = on_change
        self._stale = asyncio.Event()
        self._listing: asyncio.Task[None] | None = None
        self._follower: asyncio.Task[None] | None = None

    def follow(self) -> None:
        self._follower = self._follower or asyncio.create_task(self._follow())

    def refresh(self) -> asyncio.Task[None]:
        """The listing under way, or a new one. It is shared, so wait for it with `asyncio.wait`."""
        if self._listing is None or self._listing.done():
            self._stale.clear()
            self._listing = asyncio.create_task(self._list())
        return self._listing

    async def aclose(self) -> None:
        tasks = [task for task in (self._follower, self._listing) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.source.aclose()

    async def _follow(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            await asyncio.wait([self.refresh()])
            wait_s = min(retry_s, self.source.refresh_s) if self.problem else self.source.refresh_s
            retry_s = min(retry_s * 2, _LAST_RETRY_S) if self.problem else _FIRST_RETRY_S
            await asyncio.sleep(_PAUSE_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s - _PAUSE_S):
                    await self._stale.wait()

    async def _list(self) -> None:
        try:
            tools = sorted(await self.source.list_tools(self._stale.set), key=lambda tool: tool.name)
        except Exception as error:
            problem = str(error) if isinstance(error, NatterError) else describe(error)
            if problem != self.problem:
                log.warning("tools_not_listed", server=self.source.name, error=problem)
            if not self.problem:
                self._stale.set()  # so that the retries start now, whoever asked for this list
            self.problem = problem
            return
        if self.problem or tools != self.tools:
            log.info("tools_listed", server=self.source.name, count=len(tools))
        self.problem = None
        if tools != self.tools:
            self.tools = tools
            self._on_change()
