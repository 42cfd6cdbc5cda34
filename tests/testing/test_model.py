import aiohttp
import pytest

from natter.agent.errors import ContextOverflow, ModelRejected
from natter.agent.messages import Reasoning, Text, Usage, UserMessage
from natter.agent.model import ModelRequest
from natter.llm.models import ChatModel
from natter.testing import ScriptedModel, call, fail, say

HI = {"role": "user", "content": "hi"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "ok"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def ask(text="hi"):
    return ModelRequest("", [UserMessage([Text(text)])])


def calling(name="t", arguments="{}"):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]}


def offering(name="t", **parameters):
    return {"messages": [HI], "tools": [{"function": {"name": name, "parameters": parameters}}]}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_list_is_answered_in_turn_until_it_runs_out(stream):
    script = [
        fail(429, headers={"Retry-After": "0"}),
        "one two",
        say("b", reasoning="hm"),
        call("a", {"x": 1}) + call("b"),
    ]
    async with ScriptedModel(script) as scripted, ChatModel("m", base_url=scripted.url, stream=stream) as model:
        first, second, third = [await model.complete(ask("x" * 40)) for _ in range(3)]
        assert (first.content, first.usage) == ([Text("one two")], Usage(10, 2))
        assert second.content == [Reasoning("hm", "reasoning_content"), Text("b")]
        assert [(made.name, made.arguments) for made in third.calls] == [("a", {"x": 1}), ("b", {})]
        with pytest.raises(ModelRejected, match="no more answers"):
            await model.complete(ask())


async def test_a_script_may_be_a_function_and_may_be_replaced():
    async def echo(request):
        return request["messages"][-1]["content"]

    async with ScriptedModel(echo, keep=1) as scripted, ChatModel("m", base_url=scripted.url) as model:
        assert (await model.complete(ask("first"))).content == [Text("first")]
        scripted.script = lambda request: request["missing"]
        with pytest.raises(ModelRejected, match="the script raised KeyError"):
            await model.complete(ask("second"))
        assert [request["messages"][0]["content"] for request in scripted.requests] == ["second"]


async def test_a_request_past_the_window_overflows_and_uses_no_answer():
    async with ScriptedModel(["ok"], context_window=10) as scripted, ChatModel("m", base_url=scripted.url) as model:
        with pytest.raises(ContextOverflow):
            await model.complete(ask("x" * 44))
        assert (await model.complete(ask("x" * 40))).content == [Text("ok")]


@pytest.mark.parametrize(
    ("body", "objection"),
    [
        ({}, "malformed"),
        ({"messages": [HI, calling()]}, "not followed by its result"),
        ({"messages": [HI, calling(), HI, RESULT]}, "not followed by its result"),
        ({"messages": [HI, RESULT]}, "does not follow its call"),
        ({"messages": [HI, calling(), RESULT, calling(), RESULT]}, "unique"),
        ({"messages": [HI, calling(arguments="[]"), RESULT]}, "JSON object"),
        ({"messages": [HI, calling(name="a.b"), RESULT]}, "invalid tool name"),
        ({"messages": [HI, calling(), RESULT | {"content": ""}]}, "empty tool message"),
        ({"messages": [HI, calling(), RESULT | {"content": [IMAGE]}]}, "image in a tool message"),
        ({"messages": [HI | {"content": [IMAGE]}]}, "invalid image"),
        (offering("a b"), "invalid tool name"),
        (offering(type="object"), "missing properties"),
        (offering(type="object", properties={"a": {"type": "array"}}), "missing items"),
    ],
)
async def test_what_providers_refuse_is_refused(body, objection):
    async with ScriptedModel(["ok"]) as scripted, aiohttp.ClientSession() as http:
        async with http.post(f"{scripted.url}/chat/completions", json=body) as response:
            assert response.status == 400
        assert objection in scripted.refusals[0]
