import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.errors import ModelUnavailable
from tests.llm.wire import ask, calls_of, chunk, read, split, sse, tool
from tests.llm.wire import fragment as f

A, B = '{"x":1}', '{"y":2}'
ONE, TWO, TWICE = [("add", {"x": 1})], [("add", {"x": 1}), ("mul", {"y": 2})], [("add", {"x": 1}), ("add", {"y": 2})]

HABITS = {
    "no index": ([f("add", '{"x"', id="1"), f(None, ":1}"), f("mul", B, id="2")], TWO),
    "no index and no ID": ([f("add", A), f("mul", B)], TWO),
    "one tool twice with no index and no ID": ([f("add", A), f("add", B)], TWICE),
    "whole calls all at index 0": ([f("add", A, id="1", index=0), f("add", B, id="2", index=0)], TWICE),
    "equal calls under two IDs": ([f("add", A, id="1", index=0), f("add", A, id="2", index=0)], ONE * 2),
    "one ID for all": ([f("add", A, id="1", index=0), f("add", B, id="1", index=1)], TWICE),
    "one ID and one index for all": ([f("add", A, id="1", index=0), f("mul", B, id="1", index=0)], TWO),
    "name and ID repeated": ([f("add", '{"x"', id="1", index=0), f("add", ":1}", id="1", index=0)], ONE),
    "a new ID in each chunk": ([f("add", '{"x"', id="1", index=0), f("add", ":1}", id="2", index=0)], ONE),
    "a name in pieces": ([f("a", id="1", index=0), f("dd", index=0), f(None, A, index=0)], ONE),
    "a name that grows": ([f("a", id="1", index=0), f("add", A, index=0)], ONE),
    "the name last": ([f(None, A, id="1", index=0), f("add", index=0)], ONE),
    "interleaved": (
        [f("add", "{", index=0), f("mul", "{", index=1), f("", A[1:], index=0), f("", B[1:], index=1)],
        TWO,
    ),
    "interleaved by ID": (
        [f("add", "{", id="1"), f("mul", "{", id="2"), f("", A[1:], id="1"), f("", B[1:], id="2")],
        TWO,
    ),
    "an index that counts chunks": ([f("add", id="1", index=0), f("", "{", index=1), f("", A[1:], index=2)], ONE),
    "the whole call again": (
        [f("add", "{", id="1", index=0), f("", A[1:], index=0), f("add", A, id="1", index=0)],
        ONE,
    ),
    "arguments that grow": ([f("add", '{"x', id="1", index=0), f(None, A, index=0)], ONE),
    "an empty object first": ([f("add", "{}", id="1", index=0), f(None, A, index=0)], ONE),
    "no arguments, then another tool": ([f("add", ""), f("mul", B)], [("add", {}), TWO[1]]),
    "an empty fragment": ([f("add", A, index=0), f("", "", index=1, id=None)], ONE),
    "the old function_call": ([chunk(function_call={"name": "add"}), chunk(function_call={"arguments": A})], ONE),
}


@pytest.mark.parametrize(("chunks", "expected"), HABITS.values(), ids=HABITS)
def test_the_calls_that_the_model_meant_are_made_once_each(chunks, expected):
    message = read(sse(*chunks, chunk("stop")), request=ask(tools=(tool("add"), tool("mul"))))
    assert calls_of(message) == expected
    assert message.stop_reason == "tool_use"
    assert not any(call.problem for call in message.calls)
    assert len({call.id for call in message.calls}) == len(expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *[(empty, {}) for empty in (None, "", " ", "null", "[]", '""')],
        ({"x": 1}, {"x": 1}),
        (json.dumps(A), {"x": 1}),
        ('{"x": "a\nb"}', {"x": "a\nb"}),
        (r'{"x": "\ud800"}', {"x": "\ufffd"}),
    ],
)
def test_arguments_are_read_in_any_form(arguments, expected):
    [call] = read(sse(f("add", arguments), chunk("tool_calls"))).calls
    assert (call.arguments, call.problem) == (expected, None)


@pytest.mark.parametrize(
    ("name", "arguments", "finish", "problem"),
    [
        ("add", '{"x": "a', "length", "output limit"),
        ("add", "", "length", "output limit"),
        ("add", '{"x": "a', "tool_calls", "cut off"),
        ("add", '{"x":1}{"y', "tool_calls", "cut off"),
        ("add", "[1]", "stop", "not a JSON object"),
        ("add", '{"x":' * 80 + "1" + "}" * 80, "stop", "nested too deeply"),
        ("add", "[" * 100_000, "stop", "not valid JSON"),
        (None, "{}", "stop", "named no tool"),
    ],
    ids=range(8),
)
def test_a_broken_call_has_a_problem_and_spares_the_others(name, arguments, finish, problem):
    whole, broken = read(sse(f("mul", B, index=0, id="1"), f(name, arguments, index=1, id="2"), chunk(finish))).calls
    assert whole.problem is None
    assert problem in broken.problem
    assert broken.arguments == {}


def test_endless_calls_are_refused():
    with pytest.raises(ModelUnavailable, match="more than 512 tool calls"):
        read(sse(*(f("add", A, index=n) for n in range(600))))


@given(
    st.lists(st.dictionaries(st.text(max_size=4), st.text(max_size=6) | st.just({"n": {}}), max_size=3), max_size=4),
    st.sampled_from(["counted", "zero", "absent"]),
    st.booleans(),
    st.integers(1, 12),
)
def test_any_mix_of_habits_gives_the_calls_back(all_arguments, numbering, repeats, size):
    chunks = []
    for n, arguments in enumerate(all_arguments):
        index = {"counted": n, "zero": 0, "absent": None}[numbering]
        for position, piece in enumerate(split(json.dumps(arguments), size)):
            named = repeats or position == 0
            chunks.append(f("add" if named else None, piece, index=index, id=f"c{n}" if named else None))
    assert calls_of(read(sse(*chunks, chunk("stop")))) == [("add", arguments) for arguments in all_arguments]
