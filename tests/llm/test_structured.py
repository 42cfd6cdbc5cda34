"""The schema of an answer, as each API is sent it."""

import copy
import json

import pytest

from natter.agent.messages import Text, text_of
from natter.agent.model import constrains
from natter.llm.function import FunctionModel
from natter.llm.models import ChatModel, build_models
from natter.llm.settings import ModelSettings
from natter.runtime.observability.metrics import MeteredModel, Metrics
from tests.llm.wire import ask, chunk, error, responses_sse, said, sse, tool


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


WINE = record("name", name={"type": "string"}, year={"type": ["integer", "null"], "minimum": 1900})
ORDER = record("wines", wines={"type": "array", "items": {"$ref": "#/$defs/wine"}}) | {"$defs": {"wine": WINE}}
TOOLS = (tool("look"),)
FORMATS = {
    "openai": ("openai", lambda body: body["response_format"]["json_schema"]),
    "responses": ("openai", lambda body: body["text"]["format"]),
    "anthropic": ("anthropic", lambda body: body["output_config"]["format"]),
}


@pytest.mark.parametrize("api", FORMATS)
async def test_each_api_gets_a_closed_schema_beside_the_tools(server, connect, api):
    provider, format_of = FORMATS[api]
    schema = copy.deepcopy(ORDER)
    await connect(server, api=api, provider=provider).complete(ask(tools=TOOLS, output_schema=schema))
    sent = format_of(server.body)
    year = {"type": ["integer", "null"], "description": "(minimum: 1900)"}
    required = ["name"] if api == "anthropic" else ["name", "year"]
    wine = record(*required, name={"type": "string"}, year=year) | {"additionalProperties": False}
    assert sent["schema"] == record("wines", wines={"type": "array", "items": wine}) | {"additionalProperties": False}
    assert sent.get("strict") is (None if api == "anthropic" else True)
    assert len(server.body["tools"]) == 1 and b"JSON alone" not in server.seen[0].raw and schema == ORDER


async def test_the_format_leaves_its_neighbours_in_place(server, connect):
    model = connect(server, api="anthropic", provider="anthropic", thinking_level="low")
    await model.complete(ask(output_schema=ORDER))
    assert server.body["output_config"].keys() == {"effort", "format"}
    model = connect(server, api="responses", provider="openai", body={"text": {"verbosity": "low"}})
    await model.complete(ask(output_schema=ORDER))
    assert server.body["text"].keys() == {"verbosity", "format"}
    await model.complete(ask())
    assert server.body["text"] == {"verbosity": "low"}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("gpt-6-luna", {"provider": "openai"}, [True, True]),
        ("gpt-4-turbo", {"provider": "openai"}, [False, False]),
        ("gpt-6-luna", {"provider": "openai", "structured_output": "tool"}, [False, False]),
        ("claude-haiku-4-5-20251001", {"provider": "anthropic", "api": "anthropic"}, [True, True]),
        ("claude-sonnet-4-20250514", {"provider": "anthropic", "api": "anthropic"}, [False, False]),
        ("m", {"provider": "vllm"}, [False, True]),
        ("m", {}, [False, False]),
        ("m", {"structured_output": "native"}, [True, True]),
    ],
)
def test_a_model_says_whether_it_constrains_with_and_without_tools(name, settings, expected):
    model = ChatModel(name, base_url="http://127.0.0.1", **settings)
    assert [constrains(model, ORDER, with_tools=each) for each in (True, False)] == expected


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "array", "items": WINE},
        {"anyOf": [WINE, ORDER]},
        record("any", any={}),
        record("map", map={"type": "object", "additionalProperties": {"type": "integer"}}),
        record("parts", parts={"type": "array", "items": {"$ref": "#"}}),
        record(optional={"type": "string"}),
    ],
)
async def test_a_schema_that_cannot_be_closed_goes_into_the_prompt(server, connect, schema):
    model = connect(server, provider="openai")
    await model.complete(ask(system_prompt="Be brief.", output_schema=schema))
    prompt = server.body["messages"][0]["content"]
    assert not constrains(model, schema) and "response_format" not in server.body
    assert prompt.startswith("Be brief.") and json.loads(prompt.partition("Schema: ")[2]) == schema


async def test_a_refused_schema_costs_neither_the_call_nor_other_schemas_nor_the_tools(server, connect):
    server.answers = [error(400, "Schema is too complex for compilation.")]
    model = connect(server, provider="openai")
    assert (await model.complete(ask(tools=TOOLS, output_schema=ORDER))).content == [Text("ok")]
    refused, accepted = (seen.body for seen in server.seen)
    assert "response_format" not in accepted and "wines" in accepted["messages"][0]["content"]
    assert accepted["tools"] == refused["tools"]
    assert (constrains(model, ORDER), constrains(model, WINE)) == (False, True)


def test_a_model_constrains_only_if_its_fallbacks_do():
    able, unable = ModelSettings(model="a", fallback=("b",)), ModelSettings(model="b", structured_output="tool")
    for spare, expected in ((unable, False), (ModelSettings(model="b"), True)):
        models = build_models(able, {"b": spare}, None, lambda model: MeteredModel(model, Metrics()))
        assert constrains(models["default"], ORDER) is expected
    assert not constrains(FunctionModel(lambda _: "ok"), ORDER)


async def test_a_constrained_answer_is_its_json_alone_and_never_a_call(server, connect):
    data = '{"tool": "look", "args": {}}'
    commented = responses_sse(said("Here it is.", phase="commentary"), said(data, "m2", phase="final_answer"))
    server.answers = [sse(chunk("stop", content=data)), commented]
    for api in ("openai", "responses"):
        answer = await connect(server, api=api, provider="openai").complete(ask(tools=TOOLS, output_schema=WINE))
        assert (text_of(answer.content), answer.calls) == (data, [])
