"""The ways to reach an ordinary MCP server through the official SDK, and what an HTTP failure means for a call."""

import contextlib
import enum
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import httpx2
import structlog
from mcp import StdioServerParameters, stdio_client
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage
from mcp_types import CallToolResult, JSONRPCError, JSONRPCRequest, JSONRPCResponse, Tool

from natter.agent.errors import ConfigError, NatterError
from natter.agent.settings import is_loopback, trusted_certificates
from natter.mcp import wire
from natter.mcp.held import Caller
from natter.mcp.results import read_result, write_result
from natter.mcp.wire import as_object
from natter.tools.schema import ArgumentSchema

log = structlog.get_logger()

Transport = AbstractAsyncContextManager[tuple[Any, Any]]
OwnLogin = Callable[[], httpx2.Auth | None]
Connect = Callable[[str, dict[str, str], OwnLogin], Transport]

OUTPUT_SCHEMA = "natter/outputSchema"

_MAX_EVENT_BYTES = 64 << 20  # the SDK's 1 MiB would lose a finished call's result, which can be cut to fit instead
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_NETWORK_VARIABLES = (
    *_PROXY_VARIABLES,
    *map(str.lower, _PROXY_VARIABLES),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "NODE_USE_ENV_PROXY", "NODE_USE_SYSTEM_CA", "DENO_CERT"),
    *("PIP_CERT", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS"),
)

_TIMEOUT = httpx2.Timeout(30, read=None)  # a call's deadline is its caller's, who cancels it
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20)  # the endpoint bounds the calls

# These turn a request away unread. Not so 302 and 303, which may follow the work, nor 408, 499 and 502 to 504,
# which gateways also send when they lose a request that they have passed on.
_REFUSALS = {301, 307, 308, *range(400, 408), *range(410, 418), 421, 422, 425, 426, 428, 429, 431, 451, 501, 505, 511}
_CARRY_RPC_ERRORS = (400, 404, 422, 500)
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_ADVICE = {
    401: "check the credentials in --header, or log in with --login",
    403: "check what the credentials in --header allow, and that any proxy allows the host",
    404: "check the path in --url",
    405: "check that --url is an MCP endpoint, and any --transport",
    407: "put the proxy's login in HTTPS_PROXY or HTTP_PROXY",
}


def stdio(command: list[str], environment: dict[str, str], cwd: Path | None = None) -> Transport:
    """The child inherits the likes of `PATH` and `HOME`, proxies and certificates, and none of this process's keys."""
    network = {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}
    for name in environment:
        if name.upper() in _PROXY_VARIABLES:  # or the inherited spelling might win over the one given
            network.pop(name.swapcase(), None)
    parameters = StdioServerParameters(
        command=command[0], args=command[1:], env=network | environment, cwd=cwd, encoding_error_handler="replace"
    )
    return stdio_client(parameters)


@contextlib.asynccontextmanager
async def streamable_http(
    url: str, headers: dict[str, str], login: OwnLogin = lambda: None
) -> AsyncIterator[tuple[Any, Any]]:
    """A connection to a Streamable HTTP server. Raises `ConfigError` for a bad proxy or CA file."""
    async with (
        http_client(url, headers, login) as http,
        streamable_http_client(
            url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=_MAX_EVENT_BYTES
        ) as streams,
    ):
        yield streams


@contextlib.asynccontextmanager
async def sse(url: str, headers: dict[str, str], login: OwnLogin = lambda: None) -> AsyncIterator[tuple[Any, Any]]:
    """A connection to a server of 2024-11-05, which sends all its answers on one stream."""
    http = http_client(url, headers, login)

    async def on_response(response: httpx2.Response) -> None:
        if response.request.method == "POST" and response.is_error and response.status_code not in (401, 403):
            await http.aclose()  # the SDK stops sending, and would leave all calls waiting on the open stream

    http.event_hooks = {"response": [on_response]}
    async with sse_client(url, httpx_client_factory=lambda **_: http, max_sse_event_size=_MAX_EVENT_BYTES) as streams:  # type: ignore[arg-type]
        yield streams


def may_be_sse(error: BaseException) -> bool:
    """Whether a first request failed as it does at an HTTP+SSE endpoint."""
    return isinstance(failure := first_error(error), HttpFailure) and failure.status in (400, 404, 405)


@contextlib.asynccontextmanager
async def watched(transport: Transport, on_end: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
    """Adds what the SDK lacks: word of a server that dies while idle, and tolerance of one broken tool or block."""
    relayed, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)

    async def relay() -> None:
        with relayed, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in reader:
                _repair(item)
                _name_call(item, getattr(reader, "last_context", None))
                await relayed.send(item)
        on_end()

    async with transport as (reader, writer), anyio.create_task_group() as tasks:
        tasks.start_soon(relay)
        yield incoming, writer
        tasks.cancel_scope.cancel()


def _name_call(item: SessionMessage | Exception, context: Context | None) -> None:
    """Streamable HTTP brings a server's request on its call's stream, which the SDK reads in that call's context."""
    if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCRequest) and item.message.params:
        caller, params = context.get(_caller) if context else None, item.message.params
        params["_meta"] = as_object(params.get("_meta")) | {wire.HELD: caller.call_id if caller else ""}


def _repair(item: SessionMessage | Exception) -> None:
    """The SDK refuses a whole page for one tool, or a result for one block, that is off the specification."""
    if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCResponse):
        result = item.message.result
        if isinstance(result.get("tools"), list):
            result["tools"] = [tool for tool in map(_repaired_tool, result["tools"]) if tool]
        elif isinstance(result.get("task"), dict):  # the SDK does not know the tasks of 2025-11-25
            result.setdefault("content", [])
        elif "content" in result or "structuredContent" in result:
            try:
                CallToolResult.model_validate(result)
            except ValueError:
                result |= write_result(read_result(result))
                result.pop("structuredContent", None)
                result["_meta"] = as_object(result.get("_meta")) | {wire.CUT: True}


def _repaired_tool(listed: Any) -> dict[str, Any] | None:
    tool = as_object(listed)
    tool = {**tool, "inputSchema": {"type": "object", **as_object(tool.get("inputSchema"))}}
    if schema := tool.pop("outputSchema", None):  # the caller checks results, and is more lenient with the schema
        tool["_meta"] = as_object(tool.get("_meta")) | {OUTPUT_SCHEMA: schema}
    try:
        ArgumentSchema(Tool.model_validate(tool).input_schema, tool["name"])
    except ValueError as error:
        log.warning("tool_left_out", tool_name=tool.get("name"), error=str(error).partition("\n")[0])
        return None
    return tool


class CallOutcome(enum.Enum):
    """What became of a request that has no result."""

    NOT_RUN = enum.auto()
    FAILED = enum.auto()
    UNKNOWN = enum.auto()


class HttpFailure(NatterError):
    """A request that went wrong in HTTP. The text never quotes the URL's query or a header, which may hold keys."""

    def __init__(
        self,
        text: str,
        outcome: CallOutcome,
        *,
        status: int | None = None,
        answer: MCPError | None = None,
        advice: str = "",
    ) -> None:
        super().__init__(text)
        self.outcome = outcome
        self.status = status
        self.answer = answer
        self.advice = advice


class SessionLost(HttpFailure):
    """The server no longer knows the session, and has turned the request away."""


@dataclass
class _Post:
    response: httpx2.Response | None = None


# The SDK sends each message in the context of the task that asked, so concurrent calls each see their own.
_last_post: ContextVar[_Post | None] = ContextVar("last_post", default=None)
_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def calling_for(caller: Caller) -> Iterator[None]:
    """The HTTP requests made within carry this user's own headers."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


class _Credentials(httpx2.Auth):
    """A user's own `Authorization` replaces the bridge's login, also when the server refuses it."""

    def __init__(self, login: OwnLogin) -> None:
        self._login = login

    def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        own = httpx2.Headers(caller.headers if (caller := _caller.get()) else {})
        request.headers.update(own)
        login = None if "authorization" in own else self._login()
        return login.async_auth_flow(request) if login else super().async_auth_flow(request)


def http_client(url: str, headers: dict[str, str], login: OwnLogin = lambda: None) -> httpx2.AsyncClient:
    """A client for the MCP server."""
    hooks: dict[str, list[Any]] = {"request": [_on_request], "response": [_on_response]}
    return login_client(url, headers=headers, auth=_Credentials(login), timeout=_TIMEOUT, event_hooks=hooks)


def login_client(url: str, **options: Any) -> httpx2.AsyncClient:
    """A client with the environment's certificates and, unless the MCP server is on loopback, its proxy."""
    trust, is_remote = trusted_certificates(httpx2.create_ssl_context), not is_loopback(httpx2.URL(url).host)
    try:
        return httpx2.AsyncClient(limits=_LIMITS, verify=trust, trust_env=is_remote, **options)
    except (ValueError, ImportError, httpx2.InvalidURL):  # their texts may quote the proxy's login
        raise ConfigError("HTTPS_PROXY, HTTP_PROXY and ALL_PROXY must be http:// or https:// URLs") from None


@contextlib.contextmanager
def http_failures() -> Iterator[None]:
    """Raises `HttpFailure` in place of the SDK's error, if the last request made within went wrong in HTTP."""
    token = _last_post.set(post := _Post())
    try:
        yield
    except Exception as raised:
        error = first_error(raised)
        if isinstance(refusal := error if isinstance(error, OAuthError) else error.__cause__, OAuthError):
            raise login_failure(refusal) from None
        if isinstance(error, httpx2.HTTPStatusError):  # as the stream of HTTP+SSE is opened
            raise _status_failure(MCPError(wire.INTERNAL_ERROR, ""), error.response) from None
        if isinstance(error, MCPError) and (failure := _failure(error, post.response)):
            raise failure from None
        raise
    finally:
        _last_post.reset(token)


def login_failure(error: OAuthError) -> HttpFailure:
    advice = "log in with --login" if isinstance(error, AuthorizationRequiredError) else "check the OAuth options"
    text = f"{error} ({error.error_code[:100]})" if error.error_code else str(error)
    return HttpFailure(f"no login: {text}", CallOutcome.NOT_RUN, status=401, advice=advice)


def first_error(error: BaseException) -> BaseException:
    """The error itself, out of the groups in which the SDK's tasks wrap it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _on_request(request: httpx2.Request) -> None:
    if request.method == "POST" and (post := _last_post.get()):
        post.response = None


async def _on_response(response: httpx2.Response) -> None:
    if response.request.method == "POST" and (post := _last_post.get()):
        post.response = response


def _failure(error: MCPError, response: httpx2.Response | None) -> HttpFailure | None:
    if response is not None and response.status_code != 200:
        return _status_failure(error, response)
    if isinstance(cause := error.__cause__, httpx2.HTTPError):
        # After a response has begun, a failure to connect is only that of an attempt to resume it.
        outcome = CallOutcome.NOT_RUN if response is None and isinstance(cause, _NEVER_SENT) else CallOutcome.UNKNOWN
        text, advice = _network_cause(cause)
        return HttpFailure(text, outcome, advice=advice)
    if response is None:
        return None
    if not response.headers.get("content-type", "").lower().startswith(("application/json", "text/event-stream")):
        return HttpFailure("HTTP 200, but not with MCP", CallOutcome.UNKNOWN, status=200, advice=_ADVICE[404])
    return HttpFailure(error.message, CallOutcome.UNKNOWN) if error.message.startswith("SSE stream failed") else None


def _status_failure(error: MCPError, response: httpx2.Response) -> HttpFailure:
    status, answer = response.status_code, error if _holds_rpc_error(response) else None
    text = f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
    advice = _ADVICE.get(status, "")
    if response.next_request:
        text += f" to {response.next_request.url.copy_with(userinfo=b'', query=None, fragment=None)}"
        advice = "if that is the server, give it as --url"
    if (wait := response.headers.get("retry-after", "")).isdecimal():
        text += f", retry after {wait[:10]} s"
    if answer:
        text += f": {answer.message}"
    if isinstance(error, SessionNotFoundError) or _is_unknown_session(response):
        return SessionLost(text, CallOutcome.NOT_RUN, status=status)
    outcome = CallOutcome.NOT_RUN if status in _REFUSALS else CallOutcome.UNKNOWN
    if answer and status in _CARRY_RPC_ERRORS:  # the server's own verdict, which may come from within the tool
        outcome = CallOutcome.FAILED
    return HttpFailure(text, outcome, status=status, answer=answer, advice=advice)


def _is_unknown_session(response: httpx2.Response) -> bool:
    """The specification asks for 404, but the reference server and its many copies answer 400."""
    if response.status_code == 400 and "mcp-session-id" in response.request.headers:
        with contextlib.suppress(httpx2.ResponseNotRead):
            return b"no valid session id" in response.content.lower()
    return False


def _holds_rpc_error(response: httpx2.Response) -> bool:
    try:
        JSONRPCError.model_validate_json(response.content)
    except (ValueError, httpx2.ResponseNotRead):
        return False
    return True


def _network_cause(error: httpx2.HTTPError) -> tuple[str, str]:
    """What happened, and advice."""
    if isinstance(error, httpx2.ProxyError):
        return f"the proxy answered {str(error)[:100]}", _ADVICE[407] if str(error).startswith("407") else ""
    text, cause = type(error).__name__, first_error(error)
    advice = "check --url, and any proxy in the environment" if isinstance(error, _NEVER_SENT) else ""
    for _ in range(10):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"the certificate was refused: {cause.verify_message}", "name a private CA's file in SSL_CERT_FILE"
        if isinstance(cause, OSError) and cause.errno:
            return f"{text}: {os.strerror(cause.errno) if isinstance(cause, ConnectionError) else cause}", advice
        cause = first_error(cause.__cause__ or cause.__context__ or cause)
    return text, advice
