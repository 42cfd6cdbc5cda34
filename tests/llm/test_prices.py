import pytest
from genai_prices import Usage as Tokens
from genai_prices import calc_price

from natter import Agent, ChatModel
from natter.agent.messages import Usage
from natter.llm.prices import listed_prices, listing_of, priced
from natter.llm.settings import ModelSettings
from natter.testing import say


@pytest.mark.parametrize("input_tokens", [5000, 200_000, 200_001])
@pytest.mark.parametrize(
    ("provider_id", "settings"),
    [
        ("anthropic", ModelSettings(api="anthropic", model="claude-sonnet-4-5")),
        ("openai", ModelSettings(model="gpt-4o-2024-08-06")),
        ("google", ModelSettings(provider="gemini", base_url="http://127.0.0.1:1", model="gemini-2.5-pro")),
        ("x-ai", ModelSettings(base_url="https://api.x.ai/v1", model="grok-4")),
    ],
)
def test_the_listed_prices_give_what_the_library_itself_computes(provider_id, settings, input_tokens):
    counts = {"input_tokens": input_tokens, "output_tokens": 300, "cache_read_tokens": 2000, "cache_write_tokens": 500}
    expected = calc_price(Tokens(**counts), settings.model, provider_id=provider_id).total_price

    cost = priced(Usage(**counts), listed_prices(listing_of(settings), input_tokens)).cost

    assert cost == pytest.approx(float(expected)) and cost > 0


@pytest.mark.parametrize(
    ("settings", "window", "cost"),
    [
        ({"provider": "openai"}, 8192, 0.036),
        ({"provider": "openai", "context_window": 9000}, 9000, 0.036),
        ({"provider": "openai", "prices": {"input": 1}}, 8192, 0.001),
        ({"provider": "openai", "model": "our-own"}, 128_000, 0),
        ({"provider": "ollama"}, 128_000, 0),
        ({}, 128_000, 0),
    ],
)
async def test_the_list_fills_in_what_the_operator_leaves_out_for_a_hosted_model(scripted, settings, window, cost):
    scripted.script = [say("Hello.", input_tokens=1000, output_tokens=100)]
    model = ChatModel(**{"model": "gpt-4", "base_url": scripted.url, "api_key_env": ""} | settings)

    async with Agent(model) as agent:
        assert (model.context_window, (await agent.prompt("hi")).usage.cost) == (window, pytest.approx(cost))
