"""An ordinary MCP server on the official SDK: stdio, or Streamable HTTP on the port given."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("test", log_level="CRITICAL")
arrivals = []


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool()
def about(context: Context) -> dict:
    request = context.request_context
    headers = dict(request.request.headers) if request.request else {}
    return {"pid": os.getpid(), "env": dict(os.environ), "meta": request.meta, "headers": headers}


@server.tool()
async def meet(count: int) -> str:
    arrivals.append(1)
    while len(arrivals) < count:
        await anyio.sleep(0.01)
    return "met"


@server.tool()
async def wait_for(file: str, context: Context) -> str:
    """Waits until the file exists. If cancelled, writes it."""
    await context.report_progress(1, 2, "waiting")
    try:
        while not Path(file).exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        Path(file).write_text("cancelled")
        raise
    return "there"


@server.tool()
def large() -> str:
    return "x" * 3_000_000


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
async def learn(context: Context) -> str:
    server.add_tool(lambda: "new", name="learned")
    await context.notify_tools_changed()
    return "done"


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
