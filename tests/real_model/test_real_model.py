"""SmolLM2-135M-Instruct on llama.cpp, through `natter serve`."""

import json
from dataclasses import dataclass
from typing import Literal

import pytest

from natter import ChatModel, Client, Reply, events
from natter.agent.errors import NoResponders
from natter.agent.messages import text_of
from natter.testing import ToolServer
from tests.cli.program import natter
from tests.llm.wire import ask, results, tool, user
from tests.real_model.example import EXAMPLE
from tests.rig import until

pytestmark = pytest.mark.timeout(1800)  # with the downloads

APIS = ["openai", "responses", "anthropic"]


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


@pytest.mark.parametrize("stream", ["true", "false"], ids=["streamed", "whole"])
@pytest.mark.parametrize("api", APIS)
async def test_a_real_model_answers_and_calls_a_tool(api, stream, llama_url, nats_url, tmp_path, pytestconfig):
    (tmp_path / "natter.toml").write_text(f"""
        nats.url = "{nats_url}"
        http.listen = "127.0.0.1:0"
        agent.hooks = ["tests.real_model.example"]
        mcp = [{{ name = "cellar", subject = "mcp.cellar" }}]

        [llm]
        api = "{api}"
        stream = {stream}
        base_url = "{llama_url}"
        model = "SmolLM2-135M-Instruct"
        context_window = 2048
        temperature = 0
        max_tokens = 60
    """)
    async with (
        ToolServer(nats_url, "mcp.cellar", [bottles_left]) as cellar,
        natter("serve", "--config", tmp_path / "natter.toml", PYTHONPATH=str(pytestconfig.rootpath)),
        Client(f"{api}-{stream}", nats_url) as client,
    ):
        await until(lambda: is_served(client), 60)
        assert "Paris" in await exchange(client, "What is the capital of France?")
        await client.reset()
        assert "37" in await exchange(client, "How many bottles of Barbera are left?", metadata={"example": True})
    assert [(made.name, made.arguments) for made in cellar.calls] == [("bottles_left", {"wine": "Barbera"})]


@pytest.mark.parametrize(("first", "second"), list(zip(APIS, [*APIS[1:], APIS[0]], strict=True)))
async def test_a_call_made_on_one_api_is_answered_on_another(first, second, llama_url):
    settings = {"base_url": llama_url, "temperature": 0, "max_tokens": 60}
    tools = (
        tool("bottles_left", {"type": "object", "properties": {"wine": {"type": "string"}}, "required": ["wine"]}),
    )
    history = [*EXAMPLE, user("How many bottles of Barbera are left?")]
    async with ChatModel("SmolLM2", api=first, **settings) as model:
        calling = await model.complete(ask(*history, tools=tools))
    assert [call.arguments for call in calling.calls] == [{"wine": "Barbera"}]
    async with ChatModel("SmolLM2", api=second, **settings) as model:
        answer = await model.complete(ask(*history, calling, *results(calling, "37 bottles"), tools=tools))
    assert "37" in text_of(answer.content)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("api", APIS)
async def test_an_answer_that_reaches_the_limit_says_so(api, stream, llama_url):
    async with ChatModel("SmolLM2", api=api, stream=stream, base_url=llama_url, temperature=0, max_tokens=16) as model:
        answer = await model.complete(ask(user("Write a long story about a vineyard.")))
    assert (answer.stop_reason, answer.usage.output_tokens) == ("max_tokens", 16)


@dataclass
class Capital:
    city: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
async def test_a_real_model_gives_a_structured_answer(stream, llama_url, rig):
    llm = {"base_url": llama_url, "provider": "llama.cpp", "stream": stream, "temperature": 0, "max_tokens": 60}
    await rig.start(llm=llm | {"context_window": 2048})
    async with Client("ann", rig.nats_url, prefix=rig.prefix) as client:
        capital = await client.ask("What is the capital of France, and on which continent is it?", output=Capital)

    print(f"\nassistant: {capital}")
    assert capital == Capital("Paris", "Europe")
