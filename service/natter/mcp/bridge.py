"""Puts an ordinary MCP server on a NATS subject. Needs the extra `bridge`."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx2
import mcp_types
import structlog
from mcp import Client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from natter.agent.errors import ConfigError, NatterError
from natter.agent.text import describe
from natter.agent.tool import Progress
from natter.bus.connection import Connection
from natter.mcp import wire
from natter.mcp.endpoint import McpEndpoint
from natter.mcp.held import Caller
from natter.mcp.transports import (
    CallOutcome,
    HttpFailure,
    SessionLost,
    Transport,
    first_error,
    http_failures,
    may_be_sse,
)
from natter.mcp.upstream import LIST_S, Upstream
from natter.mcp.users import UserConnections
from natter.mcp.wire import RpcError, demands_handshake

log = structlog.get_logger()

_START_S = 120  # `npx` and `uvx` may first download the server
_REMINDER_S = 10
_RESTART_WAIT_S = 10
_FIRST_PAUSE_S = 0.1
_LAST_PAUSE_S = 10
_DRAIN_S = 25
_OWN_META = (wire.RESERVED_META, "progressToken", wire.MEMBER)
_LIST_CHANGES = (
    mcp_types.ToolListChangedNotification,
    mcp_types.PromptListChangedNotification,
    mcp_types.ResourceListChangedNotification,
)
_OTHER_MODE = {"auto": "legacy", "legacy": "auto"}  # the SDK's names for asking `server/discover` first, or not


class _NoHandshake(NatterError):
    """The server was reached, and hung up or fell silent before it agreed on a version."""


class Bridge:
    """Is in the subject's queue group only while its server is up, so that calls go to the members that work.

    `fallback` connects by HTTP+SSE. Unless the server `takes_headers`, all users share one connection to it.
    A tool whose name it does not `allow` is neither listed nor called.
    """

    def __init__(
        self,
        connection: Connection,
        subject: str,
        connect: Callable[[], Transport],
        *,
        fallback: Callable[[], Transport] | None = None,
        first_mode: str = "auto",
        takes_headers: bool = True,
        allow: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self._allow = allow
        self._connect, self._fallback, self._takes_headers = connect, fallback, takes_headers
        self._users = UserConnections(lambda on_end: Upstream(self._connect(), self._mode, on_end))
        self._subject = subject
        self._endpoint = McpEndpoint(connection, subject, self)
        self._session: Upstream | None = None
        self._check_wanted = asyncio.Event()
        self._has_worked = False
        self._mode = self._first_mode = first_mode

    async def run(self, *, wait_for_server: bool) -> None:
        """Serves until it is cancelled, then drains. Without `wait_for_server`, a failed first start is an error."""
        supervisor = asyncio.create_task(self._supervise(wait_for_server))
        try:
            await asyncio.shield(supervisor)
        finally:
            try:
                await self._endpoint.close(_DRAIN_S)
                await self._users.aclose()
            finally:
                supervisor.cancel()
                await asyncio.wait([supervisor])

    async def list_tools(self) -> list[dict[str, Any]]:
        try:
            return [tool for tool in await (await self._live_session()).list_tools() if self._allow(tool["name"])]
        except (MCPError, HttpFailure) as error:
            self._check_wanted.set()
            raise RpcError(
                error.code if isinstance(error, MCPError) else wire.INTERNAL_ERROR, cause_of(error)
            ) from None

    async def describe(self) -> dict[str, Any]:
        return (await self._live_session()).describe()

    async def forward(
        self, method: str, params: dict[str, Any], headers: dict[str, str], progress: Progress
    ) -> dict[str, Any]:
        if method == "tools/call" and not self._allow(params["name"]):
            raise RpcError(wire.INVALID_PARAMS, "the tool is disabled; the call did not run")
        meta = wire.as_object(params.get("_meta"))
        owner = str(meta.get(wire.SENDER_ID, "")), str(meta.get(wire.THREAD_ID, ""))
        caller = Caller(owner, headers if self._takes_headers else {}, progress)
        # The version, the capabilities and the progress token belong to each hop alone.
        passed = {key: one for key, one in meta.items() if not key.startswith(_OWN_META)}
        result = await self._result(method, params | {"_meta": passed}, caller)
        if result.get("isError") and method.startswith(("tasks/", "prompts/")):  # which have no results of that kind
            raise RpcError(wire.INTERNAL_ERROR, result["content"][0]["text"])
        return result

    async def _request(self, method: str, params: dict[str, Any], caller: Caller) -> dict[str, Any]:
        """Sends it again if the server has restarted, and has turned it away for that."""
        if caller.headers:
            with contextlib.suppress(SessionLost):
                async with self._users.of(caller) as own:
                    return await own.request(method, params, caller)
            async with self._users.of(caller) as own:
                return await own.request(method, params, caller)
        session = await self._live_session()
        try:
            return await session.request(method, params, caller)
        except SessionLost:
            self._check_wanted.set()
            return await (await self._live_session(but=session)).request(method, params, caller)

    async def _result(self, method: str, params: dict[str, Any], caller: Caller) -> dict[str, Any]:
        try:
            return await self._request(method, params, caller)
        except HttpFailure as failure:
            self._check_wanted.set()
            if failure.answer and failure.outcome is CallOutcome.FAILED:
                return _pass_on(RpcError(failure.answer.code, str(failure), failure.answer.data))
            name = str(params.get("name", method))[:100]
            log.warning("mcp_call_failed", subject=self._subject, tool_name=name, **_log_fields(failure, quote=False))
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

    async def _live_session(self, but: Upstream | None = None) -> Upstream:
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
                await self._serve_either_transport()
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():  # the SDK's clean-up failed
                    return
                if isinstance(cause := first_error(error), ConfigError) and not self._has_worked:
                    raise cause from None
                if not (self._has_worked or wait_for_server):
                    raise NatterError(f"the MCP server did not start: {cause_of(error)}") from None
                log.warning("mcp_server_down", subject=self._subject, **_log_fields(error))
            pause_s = _FIRST_PAUSE_S if time.monotonic() - started > _LAST_PAUSE_S else min(pause_s * 2, _LAST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _serve_either_transport(self) -> None:
        try:
            await self._serve_with_fallback()
        except Exception as error:
            if self._has_worked or not (self._fallback and may_be_sse(error)):
                raise
            first = self._connect, self._first_mode
            self._connect, self._first_mode = self._fallback, "legacy"
            try:
                await self._serve("legacy")
            except Exception:
                if self._has_worked:
                    raise
                self._connect, self._first_mode = first
                raise error from None

    async def _serve_with_fallback(self) -> None:
        """Some older servers exit or hang if the first request is not `initialize`. What worked last is tried first."""
        mode, self._mode = self._mode, self._first_mode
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
        session = Upstream(self._connect(), mode, self._on_end, self._on_message)
        client = session.client
        async with contextlib.AsyncExitStack() as stack:
            with self._waiting_for("the server's first answer", _START_S), _handshake_failures(), http_failures():
                async with asyncio.timeout(_START_S):
                    await stack.enter_async_context(client)
            self._mode = mode
            self._check_wanted.clear()
            with self._waiting_for("the list of tools", LIST_S):
                count = len(await session.list_tools())
            self._session, self._has_worked = session, True
            listener = asyncio.create_task(self._pass_on_changes(client))
            try:
                await self._endpoint.start()
                log.info("mcp_bridge_ready", subject=self._subject, count=count, protocol=client.protocol_version)
                await self._watch(session)
            finally:
                self._session = None
                session.held.close()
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

    async def _watch(self, session: Upstream) -> None:
        """After any sign of trouble, a list shows whether the server is still there. A slow one is only busy."""
        while True:
            await self._check_wanted.wait()
            self._check_wanted.clear()
            try:
                await session.list_tools()
            except (TimeoutError, RequestTimeoutError):
                pass
            except HttpFailure as failure:
                if failure.status != httpx2.codes.TOO_MANY_REQUESTS:  # hanging up would cut the running calls short
                    raise

    async def _pass_on_changes(self, client: Client) -> None:
        """Since 2026-07-28 a server tells only those who ask. Older ones reach `_on_message`."""
        kinds = {kind: getattr(client.server_capabilities, kind) for kind in ("tools", "prompts", "resources")}
        wanted: dict[str, Any] = {
            f"{kind}_list_changed": True for kind, one in kinds.items() if one and one.list_changed
        }
        while wanted and client.protocol_version not in wire.HANDSHAKE_VERSIONS:
            try:
                async with client.listen(**wanted) as changes:
                    self._endpoint.announce()  # for what changed while nobody listened
                    async for _ in changes:
                        self._endpoint.announce()
            except (SubscriptionLost, ConnectionClosedError):
                self._check_wanted.set()
            except MCPError:
                return
            await asyncio.sleep(_LAST_PAUSE_S)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, _LIST_CHANGES):
            self._endpoint.announce()

    def _on_end(self) -> None:
        self._session = None
        self._check_wanted.set()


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
            raise _NoHandshake(cause_of(error)) from None
        raise


def _log_fields(error: Exception, *, quote: bool = True) -> dict[str, Any]:
    """Fields for the log. What a server says about a call may quote its arguments, and is left out."""
    if not isinstance(failure := first_error(error), HttpFailure):
        return {"error": cause_of(error)}
    text = f"HTTP {failure.status}" if failure.answer and not quote else str(failure)
    return {"error": text} | ({"advice": failure.advice} if failure.advice else {})


def cause_of(error: BaseException) -> str:
    """An HTTP error's own text is left out, as it may quote a URL with a key in it."""
    error = first_error(error)
    if isinstance(error, MCPError):
        return error.message
    if isinstance(error, NatterError):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"no list of tools in {LIST_S} s"
    return type(error).__name__ if isinstance(error, httpx2.HTTPError) else describe(error)
