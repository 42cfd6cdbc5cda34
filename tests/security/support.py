"""Replicas on a server that lets nobody in without credentials."""

import asyncio
import contextlib
import json
import shutil
from pathlib import Path

from natter.agent.settings import to_section
from natter.bus.settings import NatsSettings, connect
from natter.mcp.endpoint import McpEndpoint
from natter.runtime.config import Config
from natter.runtime.service import Service
from natter.testing import NatsServer
from tests.rig import until

SHIPPED = Path(__file__).parents[2] / "deploy" / "nats"
INBOXES = {"natter": "_INBOX_natter", "backend": "_INBOX.backend", "cellar": "_INBOX_cellar", "ann": "_INBOX.users.ann"}


def server_including(name, **options):
    """A server whose configuration includes one of the files in deploy/nats."""
    server = NatsServer(config=f'include "{name}"', **options)
    for file in SHIPPED.glob("*.conf"):
        shutil.copy(file, server.folder)
    return server


def shipped_server(monkeypatch):
    server = server_including("server.conf", jetstream=False)
    monkeypatch.setenv("NATS_STORE_DIR", json.dumps(str(server.folder / "store")))
    monkeypatch.setenv("NATS_STORE_KEY", "key-of-the-store")
    for user in INBOXES:
        monkeypatch.setenv(f"NATS_{user.replace('natter', 'service').upper()}_PASSWORD", f"of-{user}")
    return server


@contextlib.asynccontextmanager
async def replica(model, nats, *, wait=True, **sections):
    """Its end is a crash, unless it was stopped."""
    sections |= {
        "nats": {"partitions": 2, "inbox_max_bytes": 16 << 20} | nats,
        "llm": {"base_url": model.url, "model": "scripted", "api_key_env": ""},
        "http": {"listen": "127.0.0.1:0"},
    }
    service = Service(to_section(sections, Config))
    task = asyncio.create_task(service.run())
    try:
        if wait:
            await until(lambda: task.result() if task.done() else service.why_not_ready() is None)
        yield service
    finally:
        task.cancel()
        await asyncio.wait([task])


@contextlib.asynccontextmanager
async def connected(nats):
    connection = await connect(to_section(nats, NatsSettings))
    try:
        yield connection
    finally:
        await connection.close()


class Cellar:
    """An MCP backend whose one tool reports progress. `metas` has the `_meta` of each call."""

    def __init__(self):
        self.metas = []

    async def list_tools(self):
        return [{"name": "look", "inputSchema": {"type": "object"}}]

    async def call_tool(self, name, arguments, meta, progress):
        self.metas.append(meta)
        progress("looking")
        await asyncio.sleep(3600 if arguments["value"] == "forever" else 0.05)
        return {"content": [{"type": "text", "text": f"found {arguments['value']}"}], "isError": not arguments["value"]}

    @contextlib.asynccontextmanager
    async def serving(self, connection, subject):
        async with contextlib.AsyncExitStack() as stack:
            endpoint = McpEndpoint(connection, subject, self)
            stack.push_async_callback(endpoint.close)
            await endpoint.start()
            yield self
