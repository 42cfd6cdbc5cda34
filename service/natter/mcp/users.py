"""The bridge's connections for users who bring their own credentials: one each, so that none shares a session."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator, Callable

from natter.mcp import wire
from natter.mcp.held import Caller
from natter.mcp.transports import CallOutcome, HttpFailure, SessionLost, calling_for, first_error, http_failures
from natter.mcp.upstream import Upstream
from natter.mcp.wire import RpcError

MAX_USERS = 256
IDLE_S = 300
_START_S = 30

Connect = Callable[[Callable[[], None]], Upstream]
"""Takes what to call when the server hangs up."""


class _UserConnection:
    def __init__(self, connect: Connect, first: Caller) -> None:
        self.latest = Caller(first.owner, first.headers, first.progress, call_id="")
        """For the requests that belong to no call, such as the one that ends the session."""
        self.requests, self.used_at = 0, time.monotonic()
        self.ready, self.ending = asyncio.Event(), asyncio.Event()
        self.failure: HttpFailure | None = None
        self.upstream = connect(self.ending.set)
        # The SDK's connection must be entered and left in one task.
        self.task = asyncio.create_task(self._live(), context=contextvars.Context())

    @property
    def is_idle(self) -> bool:
        return not (self.requests or self.upstream.held)

    async def _live(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(calling_for(self.latest))
                async with asyncio.timeout(_START_S):
                    with http_failures():
                        await stack.enter_async_context(self.upstream.client)
                    await self.upstream.list_tools()  # which tells the SDK what arguments go into headers
                stack.callback(self.upstream.held.close)
                self.ready.set()
                while not self.ending.is_set() and not (self.is_idle and time.monotonic() - self.used_at > IDLE_S):
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self.ending.wait(), IDLE_S / 10)
                self.ending.set()
        except Exception as raised:
            # The server's own words may quote the token, and are left out.
            status = error.status if isinstance(error := first_error(raised), HttpFailure) else None
            text = f"HTTP {status}" if status else f"no connection for this user: {type(error).__name__}"
            self.failure = HttpFailure(text, CallOutcome.NOT_RUN, status=status)
        finally:
            self.ending.set()
            self.ready.set()


class UserConnections:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._by_sender: dict[object, _UserConnection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def of(self, caller: Caller) -> AsyncIterator[Upstream]:
        """Raises `HttpFailure` or `RpcError` if there is none to be had."""
        connection = self._find_or_open(caller)
        connection.latest.headers = caller.headers
        connection.requests += 1
        try:
            await connection.ready.wait()
            if connection.failure:
                raise connection.failure
            yield connection.upstream
        except SessionLost:
            connection.ending.set()
            raise
        finally:
            connection.requests, connection.used_at = connection.requests - 1, time.monotonic()

    async def aclose(self) -> None:
        for connection in self._by_sender.values():
            connection.ending.set()
        if self._tasks:
            for task in (await asyncio.wait(self._tasks, timeout=2))[1]:
                task.cancel()

    def _find_or_open(self, caller: Caller) -> _UserConnection:
        key = caller.owner[0] or tuple(sorted(caller.headers.items()))  # a client other than natter names no sender
        if (known := self._by_sender.get(key)) and not known.ending.is_set():
            return known
        self._by_sender = {sender: one for sender, one in self._by_sender.items() if not one.ending.is_set()}
        if len(self._by_sender) >= MAX_USERS:
            if not (idle := [one for one in self._by_sender.values() if one.is_idle]):
                raise RpcError(wire.INTERNAL_ERROR, f"{MAX_USERS} other users have calls open; the call did not run")
            min(idle, key=lambda one: one.used_at).ending.set()
        connection = self._by_sender[key] = _UserConnection(self._connect, caller)
        self._tasks.add(connection.task)
        connection.task.add_done_callback(self._tasks.discard)
        return connection
