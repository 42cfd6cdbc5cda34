"""Python functions as an MCP server on NATS."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from msgspec import Struct

from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import new_id
from natter.agent.tool import Progress, Tool, ToolContext
from natter.bus.connection import Connection
from natter.mcp import wire
from natter.mcp.endpoint import McpEndpoint
from natter.mcp.results import write_result
from natter.tools.python import call_directly, tools_of

_MAX_RECORDED = 1000


class ReceivedCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    sender_id: str
    idempotency_key: str


class ToolServer:
    """Serves the tools on a subject for the length of an `async with`. `calls` has the last 1,000 it received.

    `nats_options` are those of `nats.connect`, such as `user` and `password`.
    """

    def __init__(
        self,
        nats_url: str | list[str],
        subject: str,
        tools: Iterable[Tool | Callable[..., Any]],
        *,
        page_size: int | None = None,
        **nats_options: Any,
    ) -> None:
        if page_size is not None and page_size < 1:
            raise ValueError("page_size must be at least 1")
        self.subject = subject
        self.calls: list[ReceivedCall] = []
        self._nats_url = nats_url
        self._nats_options = nats_options
        self._page_size = page_size
        self._backend = _Functions(tools, self.calls)

    async def __aenter__(self) -> Self:
        self._connection = await Connection.open(self._nats_url, **self._nats_options)
        try:
            self._endpoint = McpEndpoint(self._connection, self.subject, self._backend, page_size=self._page_size)
            await self._endpoint.start()
        except BaseException:
            await self._connection.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._endpoint.close()
        finally:
            await self._connection.close()


class _Functions:
    def __init__(self, tools: Iterable[Tool | Callable[..., Any]], calls: list[ReceivedCall]) -> None:
        self._tools: dict[str, Tool] = {}
        self._calls = calls
        for tool in [tool for given in tools for tool in tools_of(given)]:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}")

    async def list_tools(self) -> list[dict[str, Any]]:
        return [_definition(tool) for tool in self._tools.values()]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], meta: dict[str, Any], progress: Progress
    ) -> dict[str, Any]:
        sender_id, key = str(meta.get(wire.SENDER_ID, "")), str(meta.get(wire.IDEMPOTENCY_KEY) or new_id())
        self._calls.append(ReceivedCall(name, arguments, sender_id, key))
        del self._calls[:-_MAX_RECORDED]
        if name not in self._tools:
            raise wire.RpcError(wire.INVALID_PARAMS, f"Unknown tool: {name}")
        call_id, thread_id = str(meta.get(wire.CALL_ID, key)), str(meta.get(wire.THREAD_ID, DEFAULT_THREAD))
        context = ToolContext(sender_id, call_id, key, progress, thread_id=thread_id)
        return write_result(await call_directly(self._tools[name], arguments, context))


def _definition(tool: Tool) -> dict[str, Any]:
    hints = {"readOnlyHint": tool.read_only, "idempotentHint": tool.idempotent}
    definition = {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
    return definition | {"annotations": hints} | ({"title": tool.label} if tool.label else {})
