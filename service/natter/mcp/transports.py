"""The two ways to reach an ordinary MCP server, through the official SDK."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import structlog
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import CallToolResult, JSONRPCResponse, Tool

from natter.mcp.http import http_client
from natter.mcp.results import read_result, write_result
from natter.mcp.wire import as_object
from natter.tools.schema import ArgumentSchema

log = structlog.get_logger()

Transport = AbstractAsyncContextManager[tuple[Any, Any]]

_MAX_EVENT_BYTES = 64 << 20  # the SDK's 1 MiB would lose a finished call's result, which can be cut to fit instead
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_NETWORK_VARIABLES = (
    *_PROXY_VARIABLES,
    *map(str.lower, _PROXY_VARIABLES),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "NODE_USE_ENV_PROXY", "NODE_USE_SYSTEM_CA", "DENO_CERT"),
    *("PIP_CERT", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS"),
)


def stdio(command: list[str], environment: dict[str, str]) -> Transport:
    """The child inherits the likes of `PATH` and `HOME`, proxies and certificates, and none of this process's keys."""
    network = {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}
    for name in environment:
        if name.upper() in _PROXY_VARIABLES:  # or the inherited spelling might win over the one given
            network.pop(name.swapcase(), None)
    parameters = StdioServerParameters(
        command=command[0], args=command[1:], env=network | environment, encoding_error_handler="replace"
    )
    return stdio_client(parameters)


@contextlib.asynccontextmanager
async def streamable_http(url: str, headers: dict[str, str]) -> AsyncIterator[tuple[Any, Any]]:
    """A connection to a Streamable HTTP server. Raises `ConfigError` for a bad proxy or CA file."""
    async with (
        http_client(url, headers) as http,
        streamable_http_client(
            url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=_MAX_EVENT_BYTES
        ) as streams,
    ):
        yield streams


@contextlib.asynccontextmanager
async def watched(transport: Transport, on_end: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
    """Adds what the SDK lacks: word of a server that dies while idle, and tolerance of one broken tool or block."""
    relayed, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)

    async def relay() -> None:
        with relayed, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in reader:
                _mend(item)
                await relayed.send(item)
        on_end()

    async with transport as (reader, writer), anyio.create_task_group() as tasks:
        tasks.start_soon(relay)
        yield incoming, writer
        tasks.cancel_scope.cancel()


def _mend(item: SessionMessage | Exception) -> None:
    """The SDK refuses a whole page for one tool, or a result for one block, that is off the specification."""
    if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCResponse):
        result = item.message.result
        if isinstance(result.get("tools"), list):
            result["tools"] = [tool for tool in map(_mended, result["tools"]) if tool]
        elif "content" in result or "structuredContent" in result:
            try:
                CallToolResult.model_validate(result)
            except ValueError:
                result |= write_result(read_result(result))
                result.pop("structuredContent", None)


def _mended(listed: Any) -> dict[str, Any] | None:
    tool = as_object(listed)
    tool = {**tool, "inputSchema": {"type": "object", **as_object(tool.get("inputSchema"))}}
    tool.pop("outputSchema", None)  # nothing here checks it, and a result may be cut to fit
    try:
        ArgumentSchema(Tool.model_validate(tool).input_schema, tool["name"])
    except ValueError as error:
        log.warning("tool_left_out", tool_name=tool.get("name"), error=str(error).partition("\n")[0])
        return None
    return tool
