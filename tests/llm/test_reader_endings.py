"""How an answer ends, and what of it counts."""

import json

import pytest

from natter.agent.errors import ContextOverflow
from natter.agent.messages import AssistantMessage, Reasoning, Text, ToolCall, Usage
from natter.llm.anthropic import MessageReader
from natter.llm.function import FunctionModel
from natter.llm.retry import FailedAttempt
from tests.llm.wire import anthropic_sse, ask, chunk, fragment, read, split, sse, tool

TEXT = {"type": "text", "text": "hi"}
USE = {"type": "tool_use", "id": "t", "name": "add", "input": {"x": 1}}
CALL = {"id": "c", "function": {"name": "add", "arguments": "{}"}}


def whole(reason, **message):
    return json.dumps({"choices": [{"message": message, "finish_reason": reason}]}).encode()


def every_form(reason, *, call):
    """Ways to read one answer: streamed and whole, in both APIs."""
    message, blocks = {"content": "hi", "tool_calls": [CALL] * call}, [TEXT, *[USE] * call]
    return [
        lambda: read(sse(chunk(**message), chunk(reason))),
        lambda: read(whole(reason, **message)),
        lambda: read(anthropic_sse(*([block] for block in blocks), stop_reason=reason), reader=MessageReader),
        lambda: read(json.dumps({"content": blocks, "stop_reason": reason}).encode(), reader=MessageReader),
    ]


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        *[(reason, "end_turn") for reason in ("STOP", "stop_sequence", "eos", "endTurn", "null")],
        *[(reason, "max_tokens") for reason in ("length", "MAX_TOKENS", "model_length", "pause_turn")],
    ],
)
def test_a_finish_reason_says_whether_the_answer_is_whole(reason, expected):
    assert [form().stop_reason for form in every_form(reason, call=False)] == [expected] * 4


@pytest.mark.parametrize("reason", ["refusal", "content_filter", "RECITATION", "content_filter: PROHIBITED_CONTENT"])
def test_a_refused_answer_keeps_no_call(reason):
    for form in every_form(reason, call=True):
        assert (form().content, form().stop_reason) == ([Text("hi")], "content_filter")


@pytest.mark.parametrize(
    "reason", ["aborted", "schema_enforcement_failed", "function_call_filter: MALFORMED_FUNCTION_CALL", "OTHER", "new"]
)
def test_a_failure_or_an_unknown_reason_is_no_answer(reason):
    for form in every_form(reason, call=True):
        with pytest.raises(FailedAttempt, match=reason.lower()):
            form()


@pytest.mark.parametrize(
    "body",
    [
        sse(chunk(refusal="No."), fragment("add", "{}"), chunk("stop")),
        whole("stop", content=[{"type": "refusal", "refusal": "No."}], tool_calls=[CALL]),
        sse(chunk("content_filter", content="No."), chunk("stop")),
        sse(chunk("stop", content="No."), {"choices": [{"finish_reason": "content_filter"}]}),
        sse({"choices": [{"delta": {"content": "No."}, "finish_reason": "stop", "native_finish_reason": "refusal"}]}),
    ],
    ids=range(5),
)
def test_a_refusal_is_seen_behind_a_plain_stop(body):
    assert (read(body).content, read(body).stop_reason) == ([Text("No.")], "content_filter")


def test_claudes_explanation_of_a_refusal_is_kept():
    stop = {"stop_reason": "refusal", "stop_details": {"explanation": "Not this."}}
    for body in (json.dumps({"content": [], **stop}).encode(), sse({"type": "message_delta", "delta": stop})):
        assert read(body, reader=MessageReader).error_message == "Not this."


async def test_a_functions_refusal_keeps_no_call():
    refusal = AssistantMessage([ToolCall("1", "add", {})], "content_filter", Usage())
    assert not (await FunctionModel(lambda _: refusal).complete(ask())).calls


def test_a_full_window_with_no_output_is_overflow():
    with pytest.raises(ContextOverflow):
        read(sse(chunk("model_length")))


def test_a_lead_up_to_a_lost_call_is_no_answer():
    with pytest.raises(FailedAttempt, match="sent no call"):
        read(sse(chunk("tool_calls", content="Let me see.")), request=ask(tools=(tool("add"),)))


@pytest.mark.parametrize(
    "blank",
    [
        {"function_call": {"name": "", "arguments": ""}, "refusal": ""},
        {"tool_calls": [{"id": "c", "type": "function", "function": {"name": None, "arguments": ""}}]},
        {"tool_calls": [{}]},
    ],
)
def test_a_blank_call_is_no_call(blank):
    for body in (whole("", content="hi", **blank), sse(chunk("stop", content="hi", **blank))):
        assert (read(body).content, read(body).stop_reason) == ([Text("hi")], "end_turn")


def hear(written, size, model, finish="stop", first=()):
    shown = []
    request = ask(on_delta=lambda kind, delta: shown.append(delta if kind == "text" else ""))
    packets = [sse(piece, done=False) for piece in (*first, *(chunk(content=p) for p in split(written, size)))]
    return read(*packets, sse(chunk(finish)), request=request, model=model).content, [text for text in shown if text]


@pytest.mark.parametrize(
    ("written", "reasoning"),
    [
        ("Hm.\n</think>\n\nYes", "Hm.\n"),
        ("Hm.</think>Yes", "Hm."),
        ("</think>\nYes", ""),
        ("<think>Hm.</think>Yes", "Hm."),
        ("[THINK]Hm [1].[/THINK]Yes", "Hm [1]."),
        ("<|channel>thought\nHm.<channel|>Yes", "\nHm."),
    ],
)
def test_reasoning_ends_at_its_closing_tag_even_if_nothing_opened_it(written, reasoning):
    expected = [Reasoning(reasoning), Text("Yes")] if reasoning else [Text("Yes")]
    for size in (1, 3, 100):
        content, shown = hear(written, size, "Qwen3-4B-Thinking-2507")
        assert (content, "".join(shown)) == (expected, "Yes")
        assert hear(written, size, "local")[0] == expected
    assert read(anthropic_sse([TEXT | {"text": written}]), reader=MessageReader).content == expected


@pytest.mark.parametrize("model", ["qwq", "local"])
@pytest.mark.parametrize(
    "text", ["Yes.", "Between <think>\nand\n</think>\n.", "It ends with </think>.", "`</think>`", "</think> ends it."]
)
def test_a_tag_that_is_only_mentioned_stays_in_the_reply(text, model):
    content, shown = hear(text, 2, model)
    assert (content, "".join(shown)) == ([Text(text)], text)


def test_thinking_that_is_cut_off_before_its_closing_tag_is_no_reply():
    assert hear("Hm, if", 2, "deepseek-r1", "length") == ([Reasoning("Hm, if")], [])


def test_a_reply_streams_at_once_where_the_server_parses_reasoning():
    assert hear("Yes.", 2, "qwq", first=[chunk(reasoning_text="Hm.")])[1] == ["Ye", "s."]
