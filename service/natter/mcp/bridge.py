"""Puts an ordinary MCP server on a NATS subject. Needs the extra `bridge`."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import httpx2
import mcp_types
import structlog
from mcp import Client, ClientSession
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from natter.agent.errors import ConfigError, NatterError
from natter.agent.text import describe
from natter.agent.tool import Progress
from natter.bus.connection import Connection
from natter.mcp import wire
from natter.mcp.client import MAX_PAGES, MAX_TOOLS
from natter.mcp.endpoint import McpEndpoint
from natter.mcp.transports import CallOutcome, HttpFailure, SessionLost, Transport, first_error, http_failures, watched
from natter.mcp.wire import RpcError, demands_handshake

log = structlog.get_logger()

_START_S = 120  # `npx` and `uvx` may first download the server
_LIST_S = 30
_REMINDER_S = 10
_RESTART_WAIT_S = 10
_FIRST_PAUSE_S = 0.1
_LAST_PAUSE_S = 10
_DRAIN_S = 25
_OTHER_MODE = {"auto": "legacy", "legacy": "auto"}  # the SDK's names for asking `server/discover` first, or not


class _NoHandshake(NatterError):
    """The server was reached, and hung up or fell silent before it agreed on a version."""


class Bridge:
    """Is in the subject's queue group only while its server is up, so that calls go to the members that work."""

    def __init__(self, connection: Connection, subject: str, connect: Callable[[], Transport]) -> None:
        self._connect = connect
        self._subject = subject
        self._endpoint = McpEndpoint(connection, subject, self)
        self._session: ClientSession | None = None
        self._check_wanted = asyncio.Event()
        self._has_worked = False
        self._mode = "auto"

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
        except (MCPError, HttpFailure) as error:
            self._check_wanted.set()
            raise RpcError(error.code if isinstance(error, MCPError) else wire.INTERNAL_ERROR, _cause(error)) from None

    async def call_tool(
        self, name: str, arguments: dict[str, Any], meta: dict[str, Any], progress: Progress
    ) -> dict[str, Any]:
        session = await self._live_session()
        try:
            try:
                return await _call(session, name, arguments, meta, progress)
            except SessionLost:  # the server has restarted, and turned the call away
                self._check_wanted.set()
                return await _call(await self._live_session(but=session), name, arguments, meta, progress)
        except HttpFailure as failure:
            self._check_wanted.set()
            if failure.answer and failure.outcome is CallOutcome.FAILED:
                return _pass_on(RpcError(failure.answer.code, str(failure), failure.answer.data))
            log.warning(
                "mcp_call_failed", subject=self._subject, tool_name=name[:100], **_log_fields(failure, quote=False)
            )
            if failure.outcome is CallOutcome.NOT_RUN:
                how = "turned it away" if failure.status else "cannot be reached"
                return wire.error_result(f"The call did not run: the tool server {how} ({failure}).")
            return wire.error_result(
                f"The call has no result ({failure}). It may or may not have taken effect: outcome unknown."
            )
        except MCPError as error:
            self._check_wanted.set()
            if isinstance(error, ConnectionClosedError):
                return wire.error_result("The connection to the tool server ended during the call: outcome unknown.")
            if error.code == wire.PARSE_ERROR:  # the SDK's word for an answer that it cannot read
                return wire.error_result("The tool server's answer is not valid MCP: outcome unknown.")
            return _pass_on(RpcError(error.code, error.message, error.data))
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
                await self._serve_with_fallback()
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():  # the SDK's clean-up failed
                    return
                if isinstance(cause := first_error(error), ConfigError) and not self._has_worked:
                    raise cause from None
                if not (self._has_worked or wait_for_server):
                    raise NatterError(f"the MCP server did not start: {_cause(error)}") from None
                log.warning("mcp_server_down", subject=self._subject, **_log_fields(error))
            pause_s = _FIRST_PAUSE_S if time.monotonic() - started > _LAST_PAUSE_S else min(pause_s * 2, _LAST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _serve_with_fallback(self) -> None:
        """Some older servers exit or hang if the first request is not `initialize`. What worked last is tried first."""
        mode, self._mode = self._mode, "auto"
        try:
            await self._serve(mode)
        except _NoHandshake as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            mode = _OTHER_MODE[mode]
            first = "initialize" if mode == "legacy" else "server/discover"
            log.info("mcp_handshake_retried", subject=self._subject, error=str(error), first_request=first)
            await self._serve(mode)

    async def _serve(self, mode: str) -> None:
        """One life of the server. It ends with the error that shows the server to be gone."""
        transport = cast(Any, watched(self._connect(), on_end=self._on_end))
        client = Client(transport, mode=mode, message_handler=self._on_message, cache=None, validate_tool_results=False)
        async with contextlib.AsyncExitStack() as stack:
            with self._waiting_for("the server's first answer", _START_S), _handshake_failures(), http_failures():
                async with asyncio.timeout(_START_S):
                    await stack.enter_async_context(client)
            self._mode = mode
            self._check_wanted.clear()
            with self._waiting_for("the list of tools", _LIST_S):
                count = len(await _list(client.session))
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

    @contextlib.contextmanager
    def _waiting_for(self, what: str, limit_s: float) -> Iterator[None]:
        async def remind() -> None:
            started = time.monotonic()
            while True:
                await asyncio.sleep(_REMINDER_S)
                waited = {"waited_s": round(time.monotonic() - started), "limit_s": limit_s}
                log.info("mcp_server_awaited", subject=self._subject, waiting_for=what, **waited)

        reminder = asyncio.create_task(remind())
        try:
            yield
        finally:
            reminder.cancel()

    async def _watch(self, session: ClientSession) -> None:
        """After any sign of trouble, a list shows whether the server is still there. A slow one is only busy."""
        while True:
            await self._check_wanted.wait()
            self._check_wanted.clear()
            try:
                await _list(session)
            except (TimeoutError, RequestTimeoutError):
                pass
            except HttpFailure as failure:
                if failure.status != httpx2.codes.TOO_MANY_REQUESTS:  # hanging up would cut the running calls short
                    raise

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
                self._check_wanted.set()
            except MCPError:
                return
            await asyncio.sleep(_LAST_PAUSE_S)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            self._endpoint.announce()

    def _on_end(self) -> None:
        self._session = None
        self._check_wanted.set()


async def _list(session: ClientSession) -> list[dict[str, Any]]:
    tools: dict[str, dict[str, Any]] = {}
    cursors: list[str | None] = [None]
    async with asyncio.timeout(_LIST_S):
        while len(cursors) <= MAX_PAGES and len(tools) < MAX_TOOLS:
            with http_failures():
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
    with http_failures():
        result = await session.call_tool(
            name, arguments, progress_callback=on_progress, meta=cast(Any, passed), allow_input_required=True
        )
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)


def _pass_on(error: RpcError) -> dict[str, Any]:
    """Raises the server's own error, unless the caller would take it for the bridge's and send the call again."""
    if demands_handshake(error):
        return wire.error_result(f"The tool server answered with an error: {error}")
    raise error from None


@contextlib.contextmanager
def _handshake_failures() -> Iterator[None]:
    """Raises `_NoHandshake` for the failures that another first request may avoid."""
    try:
        yield
    except Exception as raised:
        error = first_error(raised)
        if isinstance(error, TimeoutError):
            raise _NoHandshake(f"no answer in {_START_S} s") from None
        hung_up = isinstance(error, HttpFailure) and error.outcome is CallOutcome.UNKNOWN and not error.status
        if hung_up or isinstance(error, MCPError):
            raise _NoHandshake(_cause(error)) from None
        raise


def _log_fields(error: Exception, *, quote: bool = True) -> dict[str, Any]:
    """Fields for the log. What a server says about a call may quote its arguments, and is left out."""
    if not isinstance(failure := first_error(error), HttpFailure):
        return {"error": _cause(error)}
    text = f"HTTP {failure.status}" if failure.answer and not quote else str(failure)
    return {"error": text} | ({"advice": failure.advice} if failure.advice else {})


def _cause(error: BaseException) -> str:
    """An HTTP error's own text is left out, as it may quote a URL with a key in it."""
    error = first_error(error)
    if isinstance(error, MCPError):
        return error.message
    if isinstance(error, NatterError):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"no list of tools in {_LIST_S} s"
    return type(error).__name__ if isinstance(error, httpx2.HTTPError) else describe(error)
