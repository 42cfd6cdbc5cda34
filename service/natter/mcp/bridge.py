"""Puts an ordinary MCP server on a NATS subject. Needs the extra `bridge`."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, cast

import httpx2
import mcp_types
import structlog
from mcp import Client, ClientSession
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

from natter.agent.errors import NatterError
from natter.agent.text import describe
from natter.agent.tool import Progress
from natter.bus.connection import Connection
from natter.mcp import wire
from natter.mcp.endpoint import Endpoint
from natter.mcp.listing import MAX_PAGES, MAX_TOOLS
from natter.mcp.transports import Transport, watched
from natter.mcp.wire import RpcError

log = structlog.get_logger()

_START_S = 120  # `npx` and `uvx` may first download the server
_LIST_S = 30
_RESTART_WAIT_S = 10
_FIRST_PAUSE_S = 0.1
_LAST_PAUSE_S = 10
_DRAIN_S = 25


class Bridge:
    """Is in the subject's queue group only while its server is up, so that calls go to the members that work."""

    def __init__(self, connection: Connection, subject: str, connect: Callable[[], Transport]) -> None:
        self._connect = connect
        self._subject = subject
        self._endpoint = Endpoint(connection, subject, self)
        self._session: ClientSession | None = None
        self._doubt = asyncio.Event()
        self._has_worked = False

    async def run(self, *, wait_for_server: bool) -> None:
        """Serves until it is cancelled, then drains. Without `wait_for_server`, a failed first start is an error."""
        supervisor = asyncio.create_task(self._supervise(wait_for_server))
        try:
            await asyncio.shield(supervisor)
        finally:
            try:
                await self._endpoint.close(_DRAIN_S)
            finally:
                supervisor.cancel()
                await asyncio.wait([supervisor])

    async def list_tools(self) -> list[dict[str, Any]]:
        try:
            return await _list(await self._live_session())
        except MCPError as error:
            self._doubt.set()
            raise RpcError(error.code, _cause(error)) from None

    async def call_tool(
        self, name: str, arguments: dict[str, Any], meta: dict[str, Any], progress: Progress
    ) -> dict[str, Any]:
        session = await self._live_session()
        try:
            try:
                return await _call(session, name, arguments, meta, progress)
            except SessionNotFoundError:  # the server has restarted, and turned the call away
                self._doubt.set()
                return await _call(await self._live_session(but=session), name, arguments, meta, progress)
        except MCPError as error:
            self._doubt.set()
            if not isinstance(error, ConnectionClosedError):
                raise RpcError(error.code, error.message, error.data) from None
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                return wire.error_result("The call did not run: the tool server cannot be reached.")
            return wire.error_result("The connection to the tool server ended during the call: outcome unknown.")
        except ValueError:
            return wire.error_result("The tool server's answer is not valid MCP: outcome unknown.")

    async def _live_session(self, but: ClientSession | None = None) -> ClientSession:
        deadline = time.monotonic() + _RESTART_WAIT_S
        while self._session is None or self._session is but:
            if time.monotonic() > deadline:
                raise RpcError(wire.INTERNAL_ERROR, "the server is down; the call did not run")
            await asyncio.sleep(0.05)
        return self._session

    async def _supervise(self, wait_for_server: bool) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            started = time.monotonic()
            try:
                await self._serve()
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():  # the SDK's clean-up failed
                    return
                if not (self._has_worked or wait_for_server):
                    raise NatterError(f"the MCP server did not start: {_cause(error)}") from None
                log.warning("mcp_server_down", subject=self._subject, error=_cause(error))
            pause_s = _FIRST_PAUSE_S if time.monotonic() - started > _LAST_PAUSE_S else min(pause_s * 2, _LAST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _serve(self) -> None:
        """One life of the server. It ends with the error that shows the server to be gone."""
        transport = watched(self._connect(), on_end=self._on_end)
        client = Client(cast(Any, transport), message_handler=self._on_message, cache=None, validate_tool_results=False)
        async with asyncio.timeout(_START_S) as starting, client:
            self._doubt.clear()
            count = len(await _list(client.session))
            starting.reschedule(None)
            self._session, self._has_worked = client.session, True
            listener = asyncio.create_task(self._pass_on_changes(client))
            try:
                await self._endpoint.start()
                log.info("mcp_bridge_ready", subject=self._subject, count=count, protocol=client.protocol_version)
                await self._watch(client.session)
            finally:
                self._session = None
                listener.cancel()
                await self._endpoint.pause()

    async def _watch(self, session: ClientSession) -> None:
        """After any sign of trouble, a list shows whether the server is still there. A slow one is only busy."""
        while True:
            await self._doubt.wait()
            self._doubt.clear()
            with contextlib.suppress(TimeoutError, RequestTimeoutError):
                await _list(session)

    async def _pass_on_changes(self, client: Client) -> None:
        """Since 2026-07-28 a server tells only those who ask. Older ones reach `_on_message`."""
        tools = client.server_capabilities.tools
        while tools and tools.list_changed and client.protocol_version not in wire.HANDSHAKE_VERSIONS:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._endpoint.announce()  # for what changed while nobody listened
                    async for _ in changes:
                        self._endpoint.announce()
            except (SubscriptionLost, ConnectionClosedError):
                self._doubt.set()
            except MCPError:
                return
            await asyncio.sleep(_LAST_PAUSE_S)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            self._endpoint.announce()

    def _on_end(self) -> None:
        self._session = None
        self._doubt.set()


async def _list(session: ClientSession) -> list[dict[str, Any]]:
    tools: dict[str, dict[str, Any]] = {}
    cursors: list[str | None] = [None]
    async with asyncio.timeout(_LIST_S):
        while len(cursors) <= MAX_PAGES and len(tools) < MAX_TOOLS:
            page = await session.list_tools(params=mcp_types.PaginatedRequestParams(cursor=cursors[-1]))
            tools |= {tool.name: tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in page.tools}
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
    return list(tools.values())


async def _call(
    session: ClientSession, name: str, arguments: dict[str, Any], meta: dict[str, Any], report: Progress
) -> dict[str, Any]:
    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        report(message or "", progress=progress, total=total)

    # The version, the capabilities and the token belong to each hop alone.
    passed = {key: value for key, value in meta.items() if not key.startswith((wire.RESERVED_META, "progressToken"))}
    result = await session.call_tool(
        name, arguments, progress_callback=on_progress, meta=cast(Any, passed), allow_input_required=True
    )
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)


def _cause(error: BaseException) -> str:
    """An HTTP error's own text is left out, as it may quote a URL with a key in it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError):
        return _cause(error.__cause__) if isinstance(error.__cause__, httpx2.HTTPError) else error.message
    return type(error).__name__ if isinstance(error, httpx2.HTTPError) else describe(error)
