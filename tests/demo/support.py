"""The shop's tools as natter calls them, and an embeddings endpoint that a test can stop and change."""

import json
import uuid

from aiohttp import web

from natter.agent.errors import ToolError
from natter.agent.messages import text_of
from natter.agent.tool import ToolContext
from natter.mcp import wire
from natter.testing.nats_server import free_port
from natter.tools.python import call_directly

SECRET = "hunter2-hunter2"


async def use(shop, name, key="key", sender="ann", **arguments):
    """The result's JSON. An error result is raised."""
    (tool,) = [tool for tool in shop.tools if tool.name == name]
    result = await call_directly(tool, arguments, ToolContext(sender, key, key, lambda *_, **__: None))
    if result.is_error:
        raise ToolError(text_of(result.content))
    return json.loads(text_of(result.content))


async def found(shop, **arguments):
    return [wine["id"] for wine in await use(shop, "search_wines", **arguments)]


async def stock(shop, grape="Barbera"):
    (wine,) = await use(shop, "search_wines", grape=grape, min_stock=0)
    return wine["stock"]


async def call_over_nats(connection, name, key="key", **arguments):
    """Whether it is an error result, and its text."""
    params = {"name": name, "arguments": arguments, "_meta": {wire.SENDER_ID: "ann", wire.IDEMPOTENCY_KEY: key}}
    request = {"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": "tools/call", "params": params}
    answer = await connection.request("mcp.cellar", json.dumps(request).encode(), timeout_s=60)
    result = json.loads(answer.data)["result"]
    return result.get("isError", False), result["content"][0]["text"]


class EmbeddingsEndpoint:
    """`embed` turns texts into vectors, or returns a whole response."""

    def __init__(self, embed):
        self.embed, self.requests, self._port = embed, [], free_port()
        self.url = f"http://127.0.0.1:{self._port}/v1"

    async def start(self):
        app = web.Application()
        app.router.add_post("/v1/embeddings", self._answer)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def stop(self):
        await self._runner.cleanup()

    async def _answer(self, request):
        body = await request.json()
        self.requests.append(body | {"authorization": request.headers.get("Authorization")})
        vectors = self.embed(body["input"])
        if isinstance(vectors, web.Response):
            return vectors
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)]
        return web.json_response({"object": "list", "model": body["model"], "data": data[::-1]})
