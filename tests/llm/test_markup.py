import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.errors import ModelUnavailable
from natter.agent.messages import Text, ToolMessage, text_of
from natter.llm.anthropic import MessageReader
from natter.llm.function import FunctionModel
from natter.llm.retry import FailedAttempt
from tests.llm.wire import anthropic_sse, ask, calls_of, chunk, fragment, read, split, sse, tool

PROPERTIES = {"wine": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": {"type": "integer"}}
TOOLS = (tool("look", {"type": "object", "properties": PROPERTIES}), tool("now"))
LOOK = ("look", {"wine": "1990", "n": 2})
ARGUMENTS = json.dumps(LOOK[1])
CALL = f'{{"name": "look", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
INVOKE = '<invoke name="look">\n<parameter name="wine">1990</parameter><parameter name="n">2</parameter></invoke>'


def wide(text):
    return text.replace("|", "\uff5c").replace("^", "\u2581")


TAGGED = {
    "Hermes": HERMES,
    "no closing tag": f"<tool_call>{CALL}",
    "Qwen's XML": "<tool_call>\n<function=look>\n<parameter=wine>\n1990\n</parameter>\n<parameter=n>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    "GLM": "<tool_call>look\n<arg_key>wine</arg_key><arg_value>1990</arg_value>"
    "<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>",
    "MiniMax": f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
    "DSML": wide(
        '<|DSML|tool_calls><|DSML|invoke name="look"><|DSML|parameter name="wine" string="true">1990</|DSML|parameter>'
        '<|DSML|parameter name="n" string="false">2</|DSML|parameter></|DSML|invoke></|DSML|tool_calls>'
    ),
    "DeepSeek V3": wide(
        f"<|tool^calls^begin|><|tool^call^begin|>function<|tool^sep|>look\n```json\n{ARGUMENTS}\n```<|tool^call^end|>"
    ),
    "DeepSeek V3.1": wide(f"<|tool^calls^begin|><|tool^call^begin|>look<|tool^sep|>{ARGUMENTS}<|tool^calls^end|>"),
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "gpt-oss": f"<|channel|>commentary to=functions.look <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "Mistral's list": f"[TOOL_CALLS] [{CALL}]",
    "Mistral": f"[TOOL_CALLS]look[ARGS]{ARGUMENTS}",
    "Llama's tag": f'<|python_tag|>{{"name": "look", "parameters": {ARGUMENTS}}}<|eom_id|>',
    "Llama's function": f"<function=look>{ARGUMENTS}</function>",
    "Granite": f"<|tool_call|>[{CALL}]",
    "Nemotron": f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    "LM Studio": f"[TOOL_REQUEST]{CALL}[END_TOOL_REQUEST]",
    "LFM": '<|tool_call_start|>[look(wine="1990", n=2)]<|tool_call_end|>',
}


def hear(text, size=1000, finish="stop", tools=TOOLS, also=()):
    """The message, and the text of its deltas."""
    shown = []
    request = ask(tools=tools, on_delta=lambda kind, delta: shown.append(delta if kind == "text" else ""))
    packets = [sse(chunk(content=piece), done=False) for piece in split(text, size)]
    return read(*packets, sse(*also, chunk(finish)), request=request), "".join(shown)


@pytest.mark.parametrize("written", TAGGED.values(), ids=TAGGED)
def test_a_written_call_becomes_the_call_and_is_never_shown(written):
    for lead in ("", "Let me see.\n", "Is 1 < 2 [sic]? I will check. "):
        for size in (1, 7, 1000):
            message, shown = hear(lead + written, size)
            assert (calls_of(message), message.stop_reason) == ([LOOK], "tool_use")
            assert text_of(message.content) == shown == lead


@pytest.mark.parametrize(
    "written",
    [
        CALL,
        f"[{CALL}]",
        '[look(wine="1990", n=2)]',
        f'{{"tool_calls": [{CALL}]}}',
        json.dumps({"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": json.loads(CALL)}]}),
        json.dumps({"function_call": {"name": "look", "arguments": ARGUMENTS}}),
        f'{{"tool": "look", "args": {ARGUMENTS}}}',
        f'{{"action": "look", "action_input": {ARGUMENTS}}}',
        f'{{"tool_uses": [{{"recipient_name": "functions.look", "parameters": {ARGUMENTS}}}]}}',
        f"to=functions.look {ARGUMENTS}",
        f"commentary to=functions.look json{ARGUMENTS}",
    ],
)
def test_a_call_with_no_tag_counts_as_the_whole_answer(written):
    message, shown = hear(written, 1)
    assert (calls_of(message), text_of(message.content), shown) == ([LOOK], "", "")


def test_an_answer_that_repeats_a_tools_result_is_no_call():
    request = ask(ToolMessage("c1", "look", [Text("look(1990)")]), tools=TOOLS)
    assert text_of(read(sse(chunk("stop", content="look(1990)")), request=request).content) == "look(1990)"
    with pytest.raises(FailedAttempt, match="does not run"):
        read(sse(chunk("stop", content="look(1991)")), request=request)


def test_several_calls_keep_their_order_and_may_hold_tags():
    inner = {"wine": f"```{HERMES}"}
    last = json.dumps({"name": "look", "arguments": inner})
    message, _ = hear(f"{HERMES}\n<tool_call>now</tool_call><tool_call>{last}</tool_call>")
    assert calls_of(message) == [LOOK, ("now", {}), ("look", inner)]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (HERMES.replace("look", "sell"), "'sell', which it was not offered"),
        (HERMES[:30], "cut off"),
        ("<tool_call>", "cut off"),
        (HERMES + HERMES[:30], "went on"),
        (f"{HERMES}\nThere are 12 bottles.", "went on"),
        (f"I could write {HERMES}", "inside a sentence"),
        (f"```json\n{CALL}\n```", "code block"),
        (f"```xml\n{HERMES}\n```", "code block"),
        (CALL[:-5], "cannot be read"),
        ('<|tool_call>call:look{wine:<|"|>1990<|"|>}<tool_call|>', "cannot be read"),
        ('<|python_start|>[look(wine=open("x"))]<|python_end|>', "cannot be read"),
        ('<tool_call>{"a":' + "[" * 5000, "cannot be read"),
        ("<tool_call>\n<look><wine>1990</wine></look>\n</tool_call>", "cannot be read"),
        (f'{{"tool_calls": [{{"id": "1", "function": {CALL[:-5]}', "cannot be read"),
        ('{"tool": "look", "args": {"wi', "cannot be read"),
        ('to=functions.look {"wi', "cannot be read"),
        ("look(n=1)", "does not run"),
        ("look(n=1);\nnow()\n", "does not run"),
        ("functions.look({n: 1, wine: null})", "does not run"),
        ("print(default_api.look(n=1))", "does not run"),
        (f"Action: look\nAction Input: {ARGUMENTS}", "does not run"),
        ("Thought: I should look.\nAction: look\nAction Input: 1990\nObservation: 12", "does not run"),
    ],
    ids=range(22),
)
def test_a_call_in_doubt_is_neither_run_nor_delivered(written, cause):
    with pytest.raises(FailedAttempt, match=f"tool call as text .*{cause}"):
        hear(written)


@pytest.mark.parametrize(
    "text",
    [
        "Some models put JSON between <tool_call> and </tool_call> tags.",
        "<tool_call> and </tool_call> are tags. Take a look.",
        "<tool_call>{...}</tool_call> is the form.",
        "Mistral has a token.\n[TOOL_CALLS] starts a call.",
        "The tag is <tool_call>",
        f"Like this:\n```\n{HERMES}\n```",
        f"Like this: `<tool_call>{CALL}</tool_call>`",
        f"Like this:\n{HERMES.replace('look', 'get_weather')}\nThe server then parses it.",
        '{"name": "Barbera", "arguments": {"for": "cheap"}}',
        '{"name": "look", "description": "Looks.", "parameters": {}}',
        "[look](https://example.com) at [1] <b>this</b> <tool",
        "\n",
        "look(n=1) finds one bottle, as does look(n=2)",
        "look(n=1) or now()",
        "Call look(n=1)",
        "`look(n=1)`",
        "```python\nlook(n=1)\n```",
        "sell(n=1)",
        "look",
        "to=functions.look is how gpt-oss begins a call.",
        f"The form is:\nAction: look\nAction Input: {ARGUMENTS}",
        "Action: look at the label first.",
        '{"tool": "corkscrew", "args": {}}',
        '{"tool_calls": 3, "most_used": "look"}',
        '{"tool": "look", "calls": 3}',
    ],
)
def test_prose_about_calls_is_an_answer(text):
    for size in (1, 1000):
        message, shown = hear(text, size)
        assert (message.content, shown) == ([Text(text)], text)


def test_a_call_that_the_server_also_parsed_is_made_once():
    message, shown = hear(HERMES, also=[fragment("look", ARGUMENTS)])
    assert (calls_of(message), text_of(message.content), shown) == ([LOOK], "", "")


def test_a_written_call_in_a_refused_answer_is_not_made():
    message, _ = hear(HERMES, finish="content_filter")
    assert (message.content, message.stop_reason) == ([], "content_filter")


def test_with_no_tools_a_summary_may_quote_a_call_but_not_be_one():
    assert hear(f"It wrote:\n{HERMES}", tools=())[1] == f"It wrote:\n{HERMES}"
    with pytest.raises(FailedAttempt, match="not offered"):
        hear(HERMES, tools=())


async def test_the_messages_api_and_functions_are_read_the_same_way():
    body = anthropic_sse([{"type": "text", "text": ""}, {"text": TAGGED["MiniMax"]}])
    assert calls_of(read(body, reader=MessageReader, request=ask(tools=TOOLS))) == [LOOK]
    assert calls_of(await FunctionModel(lambda _: HERMES).complete(ask(tools=TOOLS))) == [LOOK]


async def test_the_last_failure_names_the_cause(server, connect):
    server.answers = [sse(chunk("stop", content=HERMES[:30]))] * 2
    with pytest.raises(ModelUnavailable, match="tool-call parser"):
        await connect(server, attempts=2).complete(ask(tools=TOOLS))


PIECES = [*TAGGED.values(), CALL, "<tool_call>", "<", "[", "{", "`", "```", "\n", " ", "Yes.", "look", "[now("]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4), st.integers(1, 40))
def test_the_deltas_always_add_up_to_the_answer(pieces, size):
    with contextlib.suppress(FailedAttempt):
        message, shown = hear("".join(pieces), size)
        assert shown.strip() == text_of(message.content).strip()
