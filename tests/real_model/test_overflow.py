"""llama.cpp with a window of 2,048 tokens, which natter is told is far larger."""

import pytest

from natter import Agent, ChatModel
from natter.agent.errors import ContextOverflow
from natter.agent.messages import text_of
from tests.llm.wire import ask, user

pytestmark = pytest.mark.timeout(1800)  # with the downloads

WINES = ["Barbera", "Soave", "Rioja", "Riesling", "Malbec", "Chianti"]


def stock_list(wine):
    lines = (f"Rack {rack} holds {rack * 7 % 40 + 2} bottles of {wine} from {2000 + rack}." for rack in range(20))
    return f"{' '.join(lines)} Just say OK."


async def test_compaction_recovers_from_the_real_overflow_error(llama_url):
    statuses, compactions = [], []

    class Watcher:
        async def on_response(self, run, status, headers):
            statuses.append(status)

    model = ChatModel("SmolLM2", base_url=llama_url, context_window=128_000, temperature=0, max_tokens=40)
    async with Agent(model, hooks=[Watcher()]) as agent:
        agent.subscribe(lambda event: event.type == "compaction" and compactions.append(event))
        for wine in WINES:
            assert (await agent.prompt(stock_list(wine))).text
        answer = await agent.prompt("What is the capital of France?")
        summary = text_of(agent.state.messages[0].content)

    print(f"\nstatuses: {statuses}\n{compactions}\n{summary}\nassistant: {answer.text}")
    assert 400 in statuses and {event.reason for event in compactions} == {"overflow"}
    assert "<summary>" in summary and "Paris" in answer.text


@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
async def test_the_overflow_error_is_recognised_on_every_api(api, llama_url):
    async with ChatModel("SmolLM2", api=api, base_url=llama_url) as model:
        with pytest.raises(ContextOverflow):
            await model.complete(ask(*[user(stock_list(wine)) for wine in WINES]))
