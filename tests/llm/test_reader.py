import contextlib
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natter.agent.errors import AgentError, ModelUnavailable
from natter.agent.messages import AssistantMessage, Reasoning, Text, Usage, text_of
from natter.llm.anthropic import MessageReader
from natter.llm.retry import FailedAttempt
from natter.llm.settings import Prices
from tests.llm.wire import OK, ask, calls_of, chunk, fragment, read, split, sse

CALL = {"id": "c", "function": {"name": "add", "arguments": '{"x":1}'}}
FLAT = {"type": "tool_call", "id": "c", "name": "add", "arguments": {"x": 1}}
BLOCKS = [{"type": "reasoning", "text": "hm"}, {"type": "text", "text": "hi"}, "junk", None]


def thoughts(message):
    return "".join(part.text for part in message.content if isinstance(part, Reasoning))


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm"},
        {"reasoning": "hm", "reasoning_content": "hm"},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
    ],
)
def test_reasoning_is_kept_apart_from_the_reply(delta):
    message = read(sse(chunk(**delta), chunk(content="hi"), chunk("stop")))
    assert (thoughts(message), text_of(message.content)) == ("hm", "hi")


@pytest.mark.parametrize("size", [1, 2, 3, 5, 100])
@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        ("\n<think>a <b> </thin</think>\n\nyes <think>", "a <b> </thin", "yes <think>"),
        ("<think>never closed </th", "never closed </th", ""),
        ("<think>\n\n</think>\n\nyes", "", "yes"),
        (" <thin ice>", "", " <thin ice>"),
        ("<thi", "", "<thi"),
    ],
)
def test_a_leading_think_block_is_reasoning_wherever_chunks_end(written, reasoning, text, size):
    shown = []
    request = ask(on_delta=lambda kind, delta: shown.append(delta if kind == "text" else ""))
    message = read(sse(*(chunk(content=piece) for piece in split(written, size)), chunk("stop")), request=request)
    assert (thoughts(message), text_of(message.content), "".join(shown)) == (reasoning, text, text)


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + OK,
        b": hello\n\ndata: ping\n\ndata:\n\n" + OK.replace(b"data: ", b"data:").replace(b"\n", b"\r\n"),
        OK.replace(b"\n\n", b"\n"),
        OK.replace(b', "delta"', b',\ndata: "delta"'),
        OK + sse(chunk(content="after the end")),
        sse(chunk(content="ok")),
        sse(chunk("stop", content="ok"), done=False).rstrip(),
        sse(chunk("stop", content="ok"), done=False) + b'data: {"usage": {"prom',
        sse({"choices": []}, {"choices": [{"delta": None}]}, {}, chunk("stop", content="ok", tool_calls=None)),
        sse(chunk(content="ok"), {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}),
        sse(chunk("stop", refusal="ok")),
        b'\n {"choices": [{"message": {"content": "ok"}}]}',
        json.dumps(chunk(content="o")).encode() + b"\n" + json.dumps(chunk("stop", content="k")).encode(),
    ],
    ids=range(13),
)
def test_odd_framing_is_read(body):
    assert read(body).content == read(*split(body, 1)).content == [Text("ok")]


def test_lone_surrogates_and_bad_bytes_are_replaced_and_split_characters_are_not():
    body = sse(chunk("stop", content="é🍷\u2028@")).replace(b"@", rb"\udc00" + b"\xff")
    assert read(*split(body, 1)).content == [Text("é🍷\u2028\ufffd\ufffd")]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "no answer"),
        (sse(), "no answer"),
        (b"<html>Welcome</html>", "no answer"),
        (b'{"choices": []}', "no answer"),
        (b'{"choices": [{"mess', "broken JSON"),
        (sse(fragment("add", '{"x":1}'), done=False), "broke off"),
        (sse(chunk(content="a"), done=False) + b'data: {"choi\n\n' + OK, "broken JSON"),
        (sse(chunk(content="a"), {"error": {"message": "overloaded"}}), "overloaded"),
        (sse(chunk(content="a"), chunk("error")), "'error'"),
        (sse({"choices": [{"delta": {}, "error": {"message": "overloaded"}}]}), "overloaded"),
        (b'event: error\ndata: {"message": "overloaded"}\n\n', "error: overloaded"),
        (b'error: {"message": "overloaded"}\n\n', "error: overloaded"),
        (b'{"error_message": "overloaded", "content": []}', "overloaded"),
    ],
    ids=range(13),
)
def test_less_than_a_whole_answer_is_a_failed_attempt(body, cause):
    with pytest.raises(FailedAttempt, match=cause):
        read(body)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"message": m}, lambda m: {"choices": [{"message": m}]}])
@pytest.mark.parametrize(
    "message",
    [
        {"content": "hi", "reasoning_content": "hm", "tool_calls": [7, CALL]},
        {"content": [*BLOCKS, {"type": "tool_calls", "tool_calls": [CALL, "junk"]}]},
        {"content": [*BLOCKS, FLAT]},
        {"content": [*BLOCKS, FLAT | {"name": "loses"}], "tool_calls": [CALL]},
    ],
)
def test_each_shape_of_a_whole_answer_is_read(message, wrap):
    answer = read(json.dumps(wrap(message)).encode())
    assert (thoughts(answer), text_of(answer.content), calls_of(answer)) == ("hm", "hi", [("add", {"x": 1})])


def test_a_whole_answer_keeps_what_it_says_of_itself():
    said = {"api": "a", "provider": "p", "model": "x", "error_message": "slow", "content": "hi"}
    answer = read(json.dumps(said).encode())
    assert (answer.api, answer.provider, answer.model, answer.error_message) == ("a", "p", "x", "slow")


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ({"inputTokens": 5, "outputTokens": "2"}, Usage(5, 2)),
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 10}, Usage(5, 5)),
        ({"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 3}, "cost": 0.5}, Usage(5, 0, 3, 0, 0.5)),
        ({"prompt_tokens": 5, "prompt_cache_hit_tokens": 4}, Usage(5, 0, 4)),
        ({"prompt_tokens": "many", "completion_tokens": -1, "total_tokens": 10**30, "cost": []}, Usage()),
        ("lots", Usage()),
    ],
)
def test_usage_is_read_under_each_name_or_counts_as_zero(reported, expected):
    assert read(sse(chunk("stop", content="hi"), {"usage": reported})).usage == expected


def test_each_kind_of_token_has_its_price():
    usage = {
        "input_tokens": 1,
        "output_tokens": 20,
        "cache_read_input_tokens": 300,
        "cache_creation_input_tokens": 4000,
    }
    body = sse(chunk("stop"), {"usage": usage})
    priced = read(body, prices=Prices(input=1e6, output=2e6, cache_read=3e6, cache_write=4e6))
    assert priced.usage == Usage(4301, 20, 300, 4000, 1 + 40 + 900 + 16_000)
    assert read(body, prices=Prices(input=1e6)).usage.cost == 4301


@pytest.mark.parametrize(
    "endless",
    [
        sse(*[chunk(content="word ")] * 300),
        sse(*[fragment("add", "12345")] * 300),
        sse(*[chunk(reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}])] * 300),
        b'{"content": "' + b"x" * 2000,
    ],
    ids=["text", "arguments", "signatures", "plain JSON"],
)
def test_an_endless_answer_is_cut_off(endless):
    with pytest.raises(ModelUnavailable, match="max_answer_bytes"):
        read(*split(endless, 100), max_answer_bytes=1000)


WORDS = st.sampled_from(
    [
        "",
        "x",
        "{",
        "{}",
        "<think>",
        "text",
        "tool_call",
        "tool_calls",
        "tool_use",
        "thinking",
        "reasoning.text",
        "\ud800",
    ]
)
KEYS = [
    "type",
    "text",
    "id",
    "index",
    "name",
    "arguments",
    "input",
    "function",
    "extra_content",
    "signature",
    "thinking",
]
JUNK = st.recursive(
    WORDS | st.sampled_from([None, 0, 1, -1, 1.5, True, 10**30]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


def some_of(*keys, **fields):
    return st.fixed_dictionaries({}, optional=dict.fromkeys(keys, JUNK) | fields)


MESSAGE = some_of("content", "tool_calls", "reasoning", "reasoning_details", "extra_content")
CHOICE = some_of("finish_reason", delta=MESSAGE, message=MESSAGE)
CHUNK = some_of("usage", choices=st.lists(CHOICE, max_size=2) | JUNK)
EVENT = some_of(
    "content_block",
    "content",
    "usage",
    type=st.sampled_from(["content_block_start", "content_block_delta", "message_start"]),
    delta=some_of("text", "partial_json", "signature"),
)


def assert_storable_or_failed(events, ending, **options):
    streamed = b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in [*events, ending])
    for body in (streamed, json.dumps(events[0]).encode()):
        with contextlib.suppress(FailedAttempt, AgentError):
            message = read(body, **options)
            assert msgspec.json.decode(msgspec.json.encode(message), type=AssistantMessage) == message


@settings(max_examples=150)
@given(st.lists(CHUNK | CHOICE, min_size=1, max_size=3))
def test_any_chunks_give_a_storable_message_or_a_failure(chunks):
    assert_storable_or_failed(chunks, chunk("stop"))


@given(st.lists(EVENT, min_size=1, max_size=3))
def test_any_anthropic_events_give_a_storable_message_or_a_failure(events):
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    assert_storable_or_failed(events, ending, reader=MessageReader)
