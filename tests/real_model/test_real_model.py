"""SmolLM2-135M-Instruct on llama.cpp, through `natter serve`."""

import json

import pytest

from natter import Client, Reply, events
from natter.agent.errors import NoResponders
from natter.testing import ToolServer
from tests.cli.program import natter
from tests.rig import until

pytestmark = pytest.mark.timeout(1800)  # with the downloads


def bottles_left(wine: str) -> str:
    """How many bottles of a wine are in stock."""
    return "37 bottles"


async def is_served(client):
    try:
        return await client.state()
    except NoResponders:
        return False


async def exchange(client, text, **options):
    print(f"\nuser: {text}")
    async for item in client.stream(text, **options):
        match item:
            case events.ToolExecutionStart():
                print(f"call: {item.tool_name} {json.dumps(item.arguments)}")
            case events.MessageEnd(role="tool"):
                print(f"result: {item.message.content[0].text}")
            case Reply():
                print(f"assistant: {item.text}")
    assert item.status == "ok", item.error
    assert item.usage.output_tokens > 0
    return item.text


async def test_a_real_model_answers_and_calls_a_tool(llama_url, nats_url, tmp_path, pytestconfig):
    (tmp_path / "natter.toml").write_text(f"""
        nats.url = "{nats_url}"
        http.listen = "127.0.0.1:0"
        agent.hooks = ["tests.real_model.example"]
        mcp = [{{ name = "cellar", subject = "mcp.cellar" }}]

        [llm]
        base_url = "{llama_url}"
        model = "SmolLM2-135M-Instruct"
        context_window = 2048
        temperature = 0
        max_tokens = 60
    """)
    async with (
        ToolServer(nats_url, "mcp.cellar", [bottles_left]) as cellar,
        natter("serve", "--config", tmp_path / "natter.toml", PYTHONPATH=str(pytestconfig.rootpath)),
        Client("ann", nats_url) as client,
    ):
        await until(lambda: is_served(client), 60)
        assert "Paris" in await exchange(client, "What is the capital of France?")
        await client.reset()
        assert "37" in await exchange(client, "How many bottles of Barbera are left?", metadata={"example": True})
    assert [(made.name, made.arguments) for made in cellar.calls] == [("bottles_left", {"wine": "Barbera"})]
