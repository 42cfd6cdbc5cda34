import asyncio

from natter.agent.tool import ToolContext
from natter.bus.connection import Connection
from natter.mcp.client import McpServer, McpSettings
from natter.testing import NatsServer, ToolServer
from natter.tools.catalogue import Catalogue
from natter.tools.python import tool
from natter.tools.settings import ToolSettings
from tests.rig import until
from tests.tools.support import by_name, says


async def test_a_server_that_starts_late_or_restarts_is_found(nats_url, connection, prefix):
    catalogue = Catalogue(ToolSettings(), sources=[McpServer(connection, McpSettings(name="shop", subject=prefix))])
    await catalogue.start()
    assert "nothing answers" in catalogue.problems["shop"]
    for name in ("first", "second"):
        async with ToolServer(nats_url, prefix, [tool(lambda: "ok", name=name)]):
            await until(lambda: catalogue.tools[0].name == name)  # noqa: B023
            assert await says(catalogue.tools[0]) == "ok"
        await catalogue.refresh()
        assert catalogue.tools[0].name == name
    await catalogue.aclose()


async def test_through_a_nats_restart_only_repeatable_calls_are_sent_again(monkeypatch):
    monkeypatch.setattr("natter.mcp.client._NO_RESPONDER_BACKOFF_S", (0.05,) * 400)
    finish = asyncio.Event()

    async def wait(context: ToolContext):
        await finish.wait()
        return context.idempotency_key

    tools = [tool(wait, name="buy"), tool(wait, name="look", read_only=True), tool(wait, name="vouched")]
    with NatsServer(jetstream=False) as nats:
        connection = await Connection.open(nats.url)
        source = McpServer(connection, McpSettings(name="shop", subject="shop"))
        catalogue = Catalogue(ToolSettings(idempotent=("vouched",)), sources=[source], list_tools=False)
        async with ToolServer(nats.url, "shop", tools) as server:
            await catalogue.start()
            calls = asyncio.gather(*[says(tool) for tool in catalogue.tools])
            await until(lambda: len(server.calls) == 3)
            nats.kill()
            await until(lambda: not connection.is_connected)
            assert "did not run" in await says(by_name(catalogue.tools)["buy"])
            await asyncio.to_thread(nats.start)
            await until(lambda: len(server.calls) == 5)
            finish.set()
            assert await calls == ["key-1"] * 3
        assert sorted(call.name for call in server.calls) == ["buy", "look", "look", "vouched", "vouched"]
        await catalogue.aclose()
        await connection.close()
