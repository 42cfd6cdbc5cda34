import json

import pytest

from natter.agent.errors import ModelRejected
from natter.agent.messages import Image, Reasoning, Text, ToolCall, ToolMessage, Usage, UserMessage
from tests.llm.wire import anthropic_sse, ask, assistant, calls_of, error, results, sse, tool, user

MARK = {"cache_control": {"type": "ephemeral"}}
REDACTED = {"type": "redacted_thinking", "data": "xyz"}
THINKING_CALL = anthropic_sse(
    [{"type": "thinking", "thinking": ""}, {"thinking": "h"}, {"thinking": "m"}, {"signature": "sig"}],
    [
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {}},
        {"partial_json": '{"x"'},
        {"partial_json": ":1}"},
    ],
    [REDACTED],
    [{"type": "server_tool_use", "id": "s", "name": "search"}, {"partial_json": '{"q": 1}'}],
    [{"type": "tool_use", "id": "toolu_2", "name": "now", "input": {}}, {"partial_json": ""}],
    stop_reason="tool_use",
    usage={"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 5},
)


@pytest.fixture
def claude(server, connect):
    return lambda model="claude-sonnet-4-5", **settings: connect(server, model, api="anthropic", **settings)


async def test_thinking_is_replayed_unchanged_and_in_its_place(server, claude):
    server.answers = [THINKING_CALL]
    model = claude(thinking_level="low")
    answer = await model.complete(ask())
    assert (calls_of(answer), answer.usage) == ([("add", {"x": 1}), ("now", {})], Usage(115, 7, 100, 5))
    await model.complete(ask(user(), answer, *results(answer), user("and?")))
    _, said, told = server.body["messages"]
    assert said["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"x": 1}},
        REDACTED,
        {"type": "tool_use", "id": "toolu_2", "name": "now", "input": {}},
    ]
    assert [block.get("tool_use_id") for block in told["content"]] == ["toolu_1", "toolu_2", None]
    assert server.body["thinking"] == {"type": "enabled", "budget_tokens": 2048}


async def test_a_history_goes_on_with_a_chat_completions_model(server, claude, strict, connect):
    server.answers = [THINKING_CALL]
    answer = await claude().complete(ask())
    assert (await connect(strict).complete(ask(user(), answer, *results(answer)))).content == [Text("ok")]
    assert "xyz" not in json.dumps(strict.requests)


async def test_another_models_turn_goes_on_without_its_reasoning_or_a_budget(server, claude):
    calls = assistant(Reasoning("hm", {"signature": "x"}), Text("\n"), ToolCall("a", "a.b", {}, "functions.a:0"))
    failed = ToolMessage("a", "a.b", [], is_error=True)
    await claude(thinking_level="high", prompt_caching=False).complete(ask(user(), calls, failed))
    result = {"type": "tool_result", "tool_use_id": "call_a", "is_error": True}
    assert [message["content"] for message in server.body["messages"][1:]] == [
        [{"type": "tool_use", "id": "call_a", "name": "a_b", "input": {}}],
        [result | {"content": [{"type": "text", "text": "(empty)"}]}],
    ]
    assert "thinking" not in server.body


async def test_stale_signatures_are_left_out_once(server, claude):
    def stale():
        return error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")

    server.answers = [THINKING_CALL, stale()]
    model = claude()
    answer = await model.complete(ask())
    assert (await model.complete(ask(user(), answer, *results(answer)))).content == [Text("ok")]
    assert b"thinking" not in server.seen[-1].raw
    server.answers = [stale(), stale()]
    with pytest.raises(ModelRejected):
        await model.complete(ask(user(), answer, *results(answer)))


async def test_the_system_prompt_and_the_last_two_user_turns_are_marked_for_caching(server, claude):
    history = [user("a"), assistant(Text("b")), user("c"), assistant(Text("d")), user("e")]
    await claude().complete(ask(*history, system_prompt="Be brief.", tools=(tool("t"),)))
    assert server.body["system"] == [{"type": "text", "text": "Be brief.", **MARK}]
    assert [m["content"][-1]["text"] for m in server.body["messages"] if "cache_control" in m["content"][-1]] == [
        "c",
        "e",
    ]
    assert server.body["tools"][0]["input_schema"] == {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *[(name, "enabled") for name in ("claude-3-7-sonnet", "claude-sonnet-4-20250514", "claude-haiku-4-5")],
        *[(name, "adaptive") for name in ("claude-opus-4-6", "claude-opus-4-7-20260101", "claude-sonnet-5")],
    ],
)
async def test_thinking_takes_the_form_that_the_model_knows(server, claude, model, kind):
    await claude(model, temperature=0.3).complete(ask(thinking_level="medium", max_tokens=100))
    assert (server.body["thinking"]["type"], server.body["max_tokens"]) == (kind, 100 + 8192)
    assert server.body.get("output_config") == ({"effort": "medium"} if kind == "adaptive" else None)
    assert server.body["thinking"].get("display") == ("summarized" if kind == "adaptive" else None)
    assert "temperature" not in server.body


@pytest.mark.parametrize(
    ("model", "settings", "room"),
    [
        ("claude-sonnet-5", {}, 16_384),
        ("us.anthropic.claude-opus-5-5", {}, 16_384),
        ("claude-fable-5", {"thinking_level": "off"}, 16_384),
        ("claude-sonnet-5", {"thinking_level": "off"}, 0),
        ("claude-sonnet-5", {"body": {"thinking": {"type": "disabled"}}}, 0),
        ("claude-haiku-4-5", {"body": {"thinking": {"type": "enabled", "budget_tokens": 3000}}}, 3000),
        ("claude-opus-4-8", {}, 0),
        ("claude-3-5-haiku", {}, 0),
    ],
)
async def test_a_model_that_will_think_has_room_to_answer(server, claude, model, settings, room):
    await claude(model, max_tokens=100, **settings).complete(ask())
    assert server.body["max_tokens"] == 100 + room


async def test_a_model_that_refuses_to_stop_thinking_has_room_to_answer(server, claude):
    server.answers = [error(400, '"thinking.type.disabled" is not supported for this model.')]
    await claude("claude-haiku-6", max_tokens=100, thinking_level="off").complete(ask())
    assert [seen.body["max_tokens"] for seen in server.seen] == [100, 100 + 16_384]


@pytest.mark.parametrize(
    ("model", "level", "kind", "effort"),
    [
        ("claude-opus-5", "off", "disabled", None),
        ("claude-sonnet-5-20260601", "off", "disabled", None),
        ("claude-sonnet-5-5", "off", "between_tools", None),
        ("claude-opus-5-5", "off", None, "low"),
        ("claude-sonnet-4-6", "xhigh", "adaptive", "high"),
        ("claude-sonnet-5", "xhigh", "adaptive", "xhigh"),
    ],
)
async def test_a_level_becomes_the_nearest_that_the_model_has(server, claude, model, level, kind, effort):
    await claude(model).complete(ask(thinking_level=level))
    assert server.body.get("thinking", {}).get("type") == kind
    assert server.body.get("output_config", {}).get("effort") == effort


async def test_a_failure_with_an_image_is_told_in_words_as_the_flag_allows_only_text(server, claude):
    failed = ToolMessage("a", "look", [Image("https://example.com/a.png")], is_error=True)
    await claude().complete(ask(user(), assistant(ToolCall("a", "look", {})), failed))
    [result] = server.body["messages"][-1]["content"]
    assert (result["is_error"], [block.get("text") for block in result["content"]]) == (False, ["Error:", None])


async def test_images_go_as_data_or_as_a_url(server, claude):
    images = [Image("data:image/png;base64,AAAA"), Image("https://example.com/a.png")]
    await claude().complete(ask(UserMessage(images)))
    assert [block["source"] for block in server.body["messages"][0]["content"]] == [
        {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        {"type": "url", "url": "https://example.com/a.png"},
    ]


async def test_an_overloaded_stream_is_retried_and_a_plain_body_is_read(server, claude):
    overloaded = sse({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}, done=False)
    whole = {"content": [{"type": "tool_use", "id": "t", "name": "add", "input": {"x": 1}}], "stop_reason": "tool_use"}
    server.answers = [overloaded, THINKING_CALL[:600], json.dumps(whole).encode()]
    assert calls_of(await claude().complete(ask())) == [("add", {"x": 1})]


async def test_a_call_cut_off_at_the_limit_is_not_run(server, claude):
    block = [{"type": "tool_use", "id": "t", "name": "add", "input": {}}, {"partial_json": '{"x": "lo'}]
    server.answers = [anthropic_sse(block, stop_reason="max_tokens")]
    assert "cut off" in (await claude().complete(ask())).calls[0].problem
