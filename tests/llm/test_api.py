import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.errors import ModelRejected
from natter.agent.messages import AssistantMessage, Image, Reasoning, Text, ToolCall, ToolMessage, UserMessage
from natter.llm.anthropic import Messages
from natter.llm.chat_completions import ChatCompletions
from natter.llm.schemas import acceptable_schema
from natter.llm.settings import ModelSettings
from natter.testing import call, say
from natter.tools.schema import ArgumentSchema
from tests.llm.wire import ask, assistant, chunk, error, fragment, results, sse, tool, user

PNG = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))


def stored(message):
    return msgspec.json.decode(msgspec.json.encode(message), type=AssistantMessage)


async def test_a_ragged_history_is_made_acceptable(strict, connect):
    calls = assistant(ToolCall("a", "made.up name" * 9, {}), ToolCall("b c", "", {}, problem="no name"))
    history = [
        *(UserMessage([]), user(" "), user("\ud800"), assistant(), assistant(Reasoning("aborted")), calls),
        ToolMessage("a", "look", [PNG]),
        ToolMessage("b c", "", [], is_error=True),
        assistant(Text("half an answ")),
    ]
    await connect(strict).complete(ask(*history))
    *_, first, second, images, _, last = strict.requests[0]["messages"]
    assert (first["role"], second["content"], last["role"]) == ("tool", "Error: (empty)", "user")
    assert images["content"][1] == {"type": "image_url", "image_url": {"url": PNG.url}}


@pytest.mark.parametrize("call_id", [None, "same"])
async def test_calls_stay_paired_whatever_ids_the_model_gives(strict, connect, call_id):
    twice = sse(*(fragment("add", {"n": n}, index=n, id=call_id) for n in (0, 1)), chunk("stop"))
    strict.script = [twice, twice, "ok"]
    model, history, memo = connect(strict), [user()], {}
    for _ in range(3):
        answer = await model.complete(ask(*history, memo=memo))
        history += [answer, *(ToolMessage(c.id, "add", [Text(json.dumps(c.arguments))]) for c in answer.calls)]
    sent = strict.requests[-1]["messages"]
    asked = {c["id"]: json.loads(c["function"]["arguments"]) for m in sent for c in m.get("tool_calls", ())}
    assert asked == {m["tool_call_id"]: json.loads(m["content"]) for m in sent if m["role"] == "tool"}
    assert len(asked) == 4


async def test_the_next_message_works_after_a_call_that_was_cut_off(strict, connect):
    strict.script = [call("add", '{"x": "lo', finish_reason="length"), "ok"]
    model = connect(strict)
    answer = await model.complete(ask())
    assert (await model.complete(ask(user(), answer, *results(answer)))).content == [Text("ok")]


async def test_signatures_and_call_ids_go_back_to_their_author_only(server, connect):
    details, signed = [{"type": "reasoning.encrypted", "data": "abc", "id": "own:1"}], {"google": {"signature": "s"}}
    server.answers = [sse(chunk(reasoning_details=details), fragment("add", id="own:1", extra_content=signed))]
    model = connect(server)
    answer = stored(await model.complete(ask()))
    follow_up = ask(user(), answer, *results(answer))

    await model.complete(follow_up)
    sent = server.body["messages"][1]
    assert sent["reasoning_details"] == details
    assert (sent["tool_calls"][0]["id"], sent["tool_calls"][0]["extra_content"]) == ("own:1", signed)

    await connect(server, "another").complete(follow_up)
    assert not any(word in server.seen[-1].raw for word in (b"own:1", b"reasoning_details", b"extra_content"))
    await connect(server, provider="mistral").complete(follow_up)
    assert len(server.body["messages"][2]["tool_call_id"]) == 9
    await connect(server, provider="gemini").complete(follow_up)
    assert b"skip_thought_signature_validator" in server.seen[-1].raw


async def test_an_answer_that_names_another_model_is_still_the_asked_models_own(server, connect):
    message = {"content": "hi", "reasoning_details": [{"data": "abc"}]}
    server.answers = [json.dumps({"model": "m-2026", "choices": [{"message": message}]}).encode()]
    model = connect(server, stream=False)
    answer = stored(await model.complete(ask()))
    await model.complete(ask(user(), answer, user()))
    assert (answer.model, server.body["stream"], "stream_options" in server.body) == ("m-2026", False, False)
    assert server.body["messages"][1] == {"role": "assistant", **message}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [None, "b"]),
        ({"provider": "deepseek"}, ["a", "b"]),
        ({"provider": "groq"}, [None, None]),
        ({"provider": "groq", "send_reasoning": True}, ["a", "b"]),
    ],
)
async def test_reasoning_goes_back_to_providers_that_want_it(strict, connect, settings, expected):
    strict.script = [say("hi", reasoning="a"), call("add", reasoning="b"), "ok"]
    model = connect(strict, **settings)
    said, called = await model.complete(ask()), await model.complete(ask())
    await model.complete(ask(user(), said, user(), called, *results(called)))
    assert [m.get("reasoning_content") for m in strict.requests[-1]["messages"] if m["role"] == "assistant"] == expected


@pytest.mark.parametrize(
    ("provider", "came_as", "expected"),
    [
        ("ollama", "reasoning", {"reasoning": "hm"}),
        ("vllm", "reasoning", {"reasoning": "hm"}),
        ("vllm", "reasoning_content", {"reasoning_content": "hm"}),
        ("groq", "reasoning", {}),
    ],
)
async def test_reasoning_goes_back_in_the_field_that_the_server_reads(server, connect, provider, came_as, expected):
    server.answers = [sse(chunk(**{came_as: "hm"}), fragment("add", "{}"), chunk("tool_calls"))]
    model = connect(server, provider=provider)
    answer = stored(await model.complete(ask()))
    await model.complete(ask(user(), answer, *results(answer)))
    assert {key: value for key, value in server.body["messages"][1].items() if "reasoning" in key} == expected


@pytest.mark.parametrize(("model", "effort"), [("gpt-5-mini", "minimal"), ("gpt-5.2", "low"), ("gpt-6", "low")])
async def test_minimal_thinking_is_low_where_openai_has_dropped_it(server, connect, model, effort):
    await connect(server, model, api="openai", provider="openai").complete(ask(thinking_level="minimal"))
    assert server.body["reasoning_effort"] == effort


async def test_user_messages_are_joined_only_for_templates_that_need_it(server, connect):
    await connect(server).complete(ask(user("a"), user("b")))
    await connect(server, alternate_roles=True).complete(ask(user("a"), user("b")))
    assert [[m["content"] for m in seen.body["messages"]] for seen in server.seen] == [["a", "b"], ["a\n\nb"]]


@pytest.mark.parametrize("settings", [{"provider": "mistral"}, {"model": "Devstral-Small"}, {"alternate_roles": True}])
@pytest.mark.parametrize(("shown", "after"), [([PNG], []), ([], [user()]), ([PNG], [user()])])
async def test_a_model_that_needs_it_speaks_between_results_and_the_user(strict, connect, settings, shown, after):
    calls = assistant(ToolCall("a", "look", {}))
    await connect(strict, **settings).complete(ask(user(), calls, ToolMessage("a", "look", shown), *after))
    *before, last = strict.requests[0]["messages"]
    assert [m["role"] for m in (*before, last)] == ["user", "assistant", "tool", "assistant", "user"]
    assert (PNG.url in str(last), "'hi'" in str(last)) == (bool(shown), bool(after))


async def test_a_plain_request_holds_nothing_that_a_model_might_refuse(server, connect):
    await connect(server).complete(ask())
    assert server.body.keys() == {"model", "messages", "stream", "stream_options"}


@pytest.mark.parametrize(
    ("provider", "level", "expected"),
    [
        ("openai", "off", {"reasoning_effort": "none"}),
        ("openai", "max", {"reasoning_effort": "xhigh"}),
        ("ollama", "minimal", {"reasoning_effort": "low"}),
        ("mistral", "low", {"reasoning_effort": "high"}),
        ("mistral", "off", {"reasoning_effort": "none"}),
        ("other", "xhigh", {"reasoning_effort": "high"}),
        ("openrouter", "medium", {"reasoning": {"effort": "medium"}}),
        ("deepseek", "off", {"thinking": {"type": "disabled"}}),
        ("deepseek", "max", {"thinking": {"type": "enabled"}, "reasoning_effort": "max"}),
        ("vllm", "off", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("llama.cpp", "low", {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"}}),
    ],
)
async def test_a_thinking_level_is_put_in_the_providers_terms(server, connect, provider, level, expected):
    await connect(server, provider=provider, thinking_level="high").complete(ask(thinking_level=level))
    assert expected.items() <= server.body.items()


async def test_options_that_the_server_refuses_are_left_out_from_then_on(server, connect):
    server.answers = [
        error(400, "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        error(400, "Unsupported value: 'temperature' does not support 0.2 with this model."),
        error(400, '"m" does not support thinking'),
    ]
    model = connect(server, temperature=0.2, thinking_level="low", attempts=1)
    await model.complete(ask(max_tokens=50))
    await model.complete(ask(max_tokens=60))
    assert len(server.seen) == 5
    assert server.body.keys() - {"model", "messages", "stream", "stream_options"} == {"max_completion_tokens"}
    await model.complete(ask(thinking_level="high"))
    assert server.body["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    ("provider", "complaint"),
    [
        ("mistral", "reasoning_effort is not enabled for this model"),
        ("gemini", "Budget 0 is invalid. This model only works in thinking mode."),
        ("openrouter", "Reasoning is mandatory for this endpoint and cannot be disabled."),
    ],
)
async def test_a_model_whose_thinking_cannot_be_set_is_asked_without_a_level(server, connect, provider, complaint):
    server.answers = [error(400, complaint)]
    await connect(server, provider=provider, thinking_level="off").complete(ask())
    assert [b"reasoning" in seen.raw for seen in server.seen] == [True, False]


@pytest.mark.parametrize(
    "complaint",
    [
        "Failed to call a function. Please adjust your prompt. See 'failed_generation' for more details.",
        "Model o4-mini is enabled only for api versions 2024-12-01-preview and later",
    ],
)
async def test_a_sender_is_not_blamed_for_a_bad_call_or_an_old_api_version(server, connect, complaint):
    server.answers = [error(400, complaint)]
    with pytest.raises(ModelRejected) as refusal:
        await connect(server).complete(ask())
    assert not refusal.value.blames_content


async def test_an_error_that_only_quotes_an_option_does_not_drop_it_for_others(server, connect):
    server.answers = [error(422, "bad part: 'temperature is not supported'") for _ in range(2)]
    model = connect(server, temperature=0.2)
    with pytest.raises(ModelRejected):
        await model.complete(ask())
    await model.complete(ask())
    assert server.body["temperature"] == 0.2


async def test_schemas_are_completed_and_otherwise_kept(strict, connect):
    schema = {
        "properties": {"type": {"$ref": "#/$defs/A"}, "b": {"type": "object", "default": {"type": "array"}}},
        "$defs": {"A": {"anyOf": [{"type": "array"}, True]}},
    }
    await connect(strict).complete(ask(tools=(tool("t", schema),)))
    sent = strict.requests[0]["tools"][0]["function"]["parameters"]
    assert sent["$defs"] == {"A": {"anyOf": [{"type": "array", "items": {}}, True]}}
    assert sent["properties"]["b"] == {"type": "object", "default": {"type": "array"}, "properties": {}}
    assert "type" not in schema


def test_alternatives_at_the_top_of_a_schema_become_one_object():
    defs = {"A": {"properties": {"a": {}}, "required": ["a"]}}
    schema = {"$ref": "#/$defs/A", "oneOf": [{"properties": {"b": {}}, "required": ["b"]}], "$defs": defs}
    expected = {"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a"], "$defs": defs}
    assert acceptable_schema(schema) == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/0", "$defs": [{}]},
        {"$ref": "#/$defs/A", "$defs": {"A": {"$ref": "#/$defs/B", "properties": [], "required": True}, "B": {}}},
    ],
)
async def test_an_odd_schema_that_the_catalogue_admits_does_not_break_the_request(server, connect, schema):
    admitted = ArgumentSchema({"$schema": "http://json-schema.org/draft-07/schema#", **schema}).schema
    await connect(server).complete(ask(tools=(tool("t", admitted),)))
    assert server.body["tools"][0]["function"]["parameters"]["properties"] == {}


async def test_each_request_begins_with_the_bytes_of_the_one_before(server, connect):
    model, tools, history = connect(server), (tool("b"), tool("a")), [user()]
    for _ in range(3):
        history += [await model.complete(ask(*history, tools=tools, system_prompt="Be brief.")), user("more")]
    first, second, third = (seen.raw.removesuffix(b"]}") for seen in server.seen)
    assert third.startswith(second)
    assert second.startswith(first)


CALLS = assistant(ToolCall("a", "t", {}), ToolCall("b", "t", {}))
MESSAGES = [user("a"), user("b"), assistant(Text("c")), CALLS, *results(CALLS), ToolMessage("b", "t", [PNG])]
APIS = [
    ChatCompletions(ModelSettings()),
    ChatCompletions(ModelSettings(provider="mistral")),
    Messages(ModelSettings(api="anthropic")),
]


@pytest.mark.parametrize("api", APIS)
@given(edits=st.lists(st.tuples(st.integers(0, 8), st.lists(st.sampled_from(MESSAGES), max_size=4)), max_size=6))
def test_the_memo_never_changes_a_request_however_the_history_is_edited(api, edits):
    history, memo = [], {}
    for kept, added in edits:
        history[kept:] = added
        assert json.loads(api.body(ask(*history, memo=memo), {})) == json.loads(api.body(ask(*history), {}))


def test_a_message_is_encoded_once_in_a_session():
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    content = Counted([Text("hi")])
    api, history, memo = ChatCompletions(ModelSettings()), [UserMessage(content)], {}
    reads = []
    for _ in range(3):
        api.body(ask(*history, memo=memo), {})
        history += [assistant(Text("ok")), user()]
        reads.append(content.reads)
    assert 0 < reads[0] == reads[-1]
