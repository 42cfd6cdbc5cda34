import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from natter.agent.errors import ConfigError, ModelRejected, ModelUnavailable
from natter.agent.messages import Text
from natter.demo.stack import real_model
from natter.llm.models import ChatModel, build_models
from natter.llm.responses.request import prefers_responses
from natter.llm.settings import ModelSettings, Prices, base_url_of, dialect_of
from tests.llm.wire import ask, error, tool

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "models.md").read_text()


@pytest.fixture
async def chain(server):
    def settings(name, *fallback, **more):
        return ModelSettings(model=name, base_url=server.url, attempts=1, fallback=fallback, **more)

    named = {"b": settings("second", "default"), "c": settings("third", api="anthropic")}
    models = build_models(settings("first", "b", "c"), named, None)
    yield models["default"]
    for model in models.values():
        await model.aclose()


async def test_fallbacks_are_tried_in_order_and_the_first_model_again_next_time(server, chain):
    server.answers, retries = [error(503, "down"), error(400, "no images")], []
    assert (await chain.complete(ask(on_retry=lambda *retry: retries.append(retry)))).model == "third"
    assert [cause.rpartition(" ")[2] for _, _, cause in retries] == ["second", "third"]
    assert (await chain.complete(ask())).model == chain.name == "first"


async def test_when_every_model_fails_the_error_names_each(server, chain):
    server.answers = [error(503, "a"), error(503, "b"), error(401, "c")]
    with pytest.raises(ModelUnavailable, match=r"first: .*a; second: .*b; third: .*c"):
        await chain.complete(ask())


@pytest.mark.parametrize(
    "failure",
    [(404, "The model does not exist"), (402, "Insufficient Balance"), (401, "Wrong key"), (400, "credit balance")],
)
async def test_a_failure_of_the_model_or_the_account_leads_to_the_fallback(server, chain, failure):
    server.answers = [error(*failure)]
    assert (await chain.complete(ask())).model == "second"


async def test_a_refusal_by_the_first_model_is_not_passed_on(server, chain):
    server.answers = [error(400, "no")]
    with pytest.raises(ModelRejected):
        await chain.complete(ask())


def test_each_provider_is_wrapped_once():
    wrapped = []
    default, named = ModelSettings(model="a", fallback=("b",)), {"b": ModelSettings(model="b")}
    models = build_models(default, named, None, lambda model: wrapped.append(model) or model)
    assert ([model.name for model in wrapped], models["b"]._model) == (["a", "b"], wrapped[1])


@pytest.mark.parametrize(
    ("default", "named", "key"),
    [
        ({"model": ""}, {}, "llm.model"),
        ({}, {"b": {}}, "models.b.model"),
        ({"fallback": ("b",)}, {}, "llm.fallback"),
        ({}, {"b": {"model": "b", "fallback": ("b",)}}, "models.b.fallback"),
        ({}, {"default": {"model": "b"}}, "models.default"),
        ({"provider": "ollama"}, {}, "llm.base_url"),
        ({"provider": "anthropic"}, {}, "llm.base_url"),
        ({"api_key_file": "no-such-file"}, {}, "llm.api_key_file"),
        ({"api": "nats", "subject": "llm"}, {}, "llm.api"),
    ],
)
def test_a_model_that_cannot_be_built_names_the_key(default, named, key):
    named = {name: ModelSettings(**keys) for name, keys in named.items()}
    with pytest.raises(ConfigError, match=f"^{key}: "):
        build_models(ModelSettings(**{"model": "a"} | default), named, None)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"base_url": "localhost:8080"}, "base_url"),
        ({"base_url": "http://localhost:port"}, "base_url"),
        ({"base_url": "http://ann:pw@localhost"}, "base_url"),
        ({"api": "nats"}, "subject"),
        ({"attempts": 0}, "attempts"),
        ({"atempts": 1}, "atempts"),
        ({"headers": {"X-A": "a\nb"}}, "headers"),
        ({"body": {"messages": []}}, "body"),
        ({"thinking_format": "budget"}, "thinking_format"),
        ({"fallback": ["b"]}, "fallback"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    with pytest.raises(ConfigError, match=named):
        ChatModel("m", **settings)


def test_models_over_http_do_not_load_the_nats_client():
    program = "import sys, natter.llm.models, natter.llm.function; assert 'nats' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_manual_lists_every_key():
    keys = {*ModelSettings.__struct_fields__, *(f"prices.{key}" for key in Prices.__struct_fields__)} - {"prices"}
    reference = (DOCS / "configuration.md").read_text()
    assert {key for key in keys if f"`llm.{key}`" not in reference} == set()


CHAT = "/v1/chat/completions"
RESPONSES_FIELDS = "input store include max_output_tokens reasoning prompt_cache_key"


@pytest.mark.parametrize(
    ("heading", "variable", "path", "header", "fields"),
    [
        ("OpenAI", "OPENAI_API_KEY", "/v1/responses", "Authorization", RESPONSES_FIELDS),
        ("Azure OpenAI", "AZURE_OPENAI_API_KEY", "/openai/v1/responses", "api-key", RESPONSES_FIELDS),
        ("Anthropic", "ANTHROPIC_API_KEY", "/v1/messages", "x-api-key", "max_tokens thinking output_config"),
        ("OpenRouter", "OPENROUTER_API_KEY", f"/api{CHAT}", "Authorization", "max_tokens reasoning cache_control"),
        ("Ollama", "OLLAMA_API_KEY", CHAT, "Authorization", "max_tokens reasoning_effort"),
        ("llama.cpp", "LLAMA_API_KEY", CHAT, "Authorization", "max_tokens chat_template_kwargs"),
        ("vLLM", "VLLM_API_KEY", CHAT, "Authorization", "max_tokens chat_template_kwargs"),
        ("LM Studio", "LM_API_TOKEN", CHAT, "Authorization", "max_tokens reasoning_effort"),
    ],
)
async def test_each_configuration_in_the_manual_makes_its_providers_request(
    server, monkeypatch, heading, variable, path, header, fields
):
    monkeypatch.setenv(variable, "the-key")
    block = re.search(rf"### {heading}\n.*?```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    documented = msgspec.convert(tomllib.loads(block)["llm"], ModelSettings)
    local_url = server.url + urlsplit(base_url_of(documented)).path
    local = msgspec.structs.replace(documented, base_url=local_url, provider=dialect_of(documented).name)
    monkeypatch.setattr("natter.llm.provider.prefers_responses", lambda _: prefers_responses(documented))
    model = build_models(local, {}, None)["default"]
    answer = await model.complete(ask(tools=(tool("t"),), max_tokens=9, thinking_level="low"))
    await model.aclose()
    [seen] = server.seen
    assert (answer.content, seen.url, seen.body["model"]) == ([Text("ok")], path, documented.model)
    assert seen.headers[header] == ("Bearer the-key" if header == "Authorization" else "the-key")
    assert seen.body.keys() - {"model", "messages", "tools", "stream", "stream_options"} == set(fields.split())


async def test_an_azure_deployment_url_serves_both_apis(server, connect):
    url, query = f"{server.url}/openai/deployments/shop", {"api-version": "2024-10-21"}
    model = connect(server, provider="azure", base_url=url, query=query)
    await model.complete(ask(max_tokens=9, thinking_level="low"))
    assert server.seen[0].url == "/openai/deployments/shop/chat/completions?api-version=2024-10-21"
    assert (server.body["max_completion_tokens"], server.body["reasoning_effort"]) == (9, "low")
    server.answers = [error(400, "Function tools are not supported. Please use /v1/responses instead.")]
    await model.complete(ask(tools=(tool("t"),)))
    assert (server.seen[-1].url, server.body["model"]) == ("/openai/v1/responses", "shop")


def test_the_demo_and_the_examples_name_the_manuals_openai_model():
    model, root = real_model({"OPENAI_API_KEY": "k"}), Path(__file__).parents[2]
    for name in ("docs/models.md", "config/public.toml", "deploy/helm/natter-values.yaml"):
        assert set(re.findall(r"gpt-\d[\w.-]*", (root / name).read_text())) == {model}
