"""The two ways to reach an ordinary MCP server, through the official SDK."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import httpx2
import structlog
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCResponse, Tool

from natter.mcp.wire import as_object
from natter.tools.schema import ArgumentSchema

log = structlog.get_logger()

Transport = AbstractAsyncContextManager[tuple[Any, Any]]

_HTTP_TIMEOUT = httpx2.Timeout(30, read=None)  # a call's deadline is its caller's, who cancels it


def stdio(command: list[str], environment: dict[str, str]) -> Transport:
    """The child inherits only the likes of `PATH` and `HOME`, and so none of this process's secrets."""
    parameters = StdioServerParameters(
        command=command[0], args=command[1:], env=environment, encoding_error_handler="replace"
    )
    return stdio_client(parameters)


@contextlib.asynccontextmanager
async def streamable_http(url: str, headers: dict[str, str]) -> AsyncIterator[tuple[Any, Any]]:
    async with (
        httpx2.AsyncClient(headers=headers, timeout=_HTTP_TIMEOUT) as http,
        streamable_http_client(url, http_client=http, keep_open_on_network_error=True) as streams,
    ):
        yield streams


@contextlib.asynccontextmanager
async def watched(transport: Transport, on_end: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
    """Adds what the SDK lacks: word of a server that dies while idle, and tolerance of one broken tool."""
    relayed, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)

    async def relay() -> None:
        with relayed, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in reader:
                _mend_tool_list(item)
                await relayed.send(item)
        on_end()

    async with transport as (reader, writer), anyio.create_task_group() as tasks:
        tasks.start_soon(relay)
        yield incoming, writer
        tasks.cancel_scope.cancel()


def _mend_tool_list(item: SessionMessage | Exception) -> None:
    """The SDK refuses a whole page for one tool that is not to the letter of the specification."""
    if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCResponse):
        result = item.message.result
        if isinstance(result.get("tools"), list):
            result["tools"] = [tool for tool in map(_mended, result["tools"]) if tool]


def _mended(listed: Any) -> dict[str, Any] | None:
    tool = as_object(listed)
    tool = {**tool, "inputSchema": {"type": "object", **as_object(tool.get("inputSchema"))}}
    tool.pop("outputSchema", None)  # nothing here checks it, and a result may be cut to fit
    try:
        ArgumentSchema(Tool.model_validate(tool).input_schema)
    except ValueError as error:
        log.warning("tool_left_out", tool_name=tool.get("name"), error=str(error).partition("\n")[0])
        return None
    return tool
