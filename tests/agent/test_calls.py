import asyncio
import functools
import operator
import threading

import pytest

from natter import Image, Text, ToolContext, ToolError, ToolResult, tool
from natter.testing import call
from tests.agents import Gate, look, of_type, record, result_texts, results
from tests.rig import until


def batch(*pairs):
    return functools.reduce(operator.add, (call(name, {"value": value}) for name, value in pairs))


async def test_every_kind_of_failure_is_a_result_that_the_model_reads(new_agent, scripted):
    async def refuses():
        raise ToolError("sold out")

    def crashes():
        raise ZeroDivisionError("oops")

    def exits():
        raise SystemExit(3)

    async def cancels_itself():
        raise asyncio.CancelledError

    calls = [call(name) for name in ("made_up", "refuses", "crashes", "exits", "cancels_itself")]
    scripted.script = [sum(calls, call("look", {"value": [1]}) + call("look", '{"value": "cut o')), "noted"]
    agent = new_agent(tools=[look, refuses, crashes, exits, cancels_itself])

    assert (await agent.prompt("go")).text == "noted"

    expected = ["value", "", "made_up", "sold out", "ZeroDivisionError: oops", "exit", "cancelled"]
    assert all(part in text for part, text in zip(expected, result_texts(agent), strict=True))
    assert all(result.is_error for result in results(agent))


@pytest.mark.parametrize(
    ("options", "unknown"), [({}, True), ({"idempotent": True}, True), ({"read_only": True}, False)]
)
async def test_a_timeout_cancels_the_call_and_says_if_the_outcome_is_unknown(new_agent, options, unknown):
    gate = Gate(timeout_s=0.05, **options)
    agent = new_agent(tools=[gate.tool])

    reply = await agent.prompt("call write x")

    assert "timed out" in reply.text
    assert ("outcome unknown" in reply.text) == unknown
    assert gate.started == gate.cancelled == ["x"]


@pytest.mark.parametrize(
    ("execution", "options", "at_once"),
    [
        ("auto", {}, 1),
        ("auto", {"read_only": True}, 10),
        ("auto", {"parallel": True}, 10),
        ("parallel", {}, 10),
        ("sequential", {"read_only": True}, 1),
    ],
)
async def test_how_many_calls_run_at_once(new_agent, scripted, execution, options, at_once):
    gate = Gate(**options)
    scripted.script = [batch(*[("write", str(n)) for n in range(12)]), "done"]
    agent = new_agent(tools=[gate.tool], settings={"tools": {"execution": execution}})

    reply = agent.follow_up("go")
    await until(lambda: gate.running == at_once)
    gate.open.set()
    await reply

    assert gate.most_at_once == at_once
    assert result_texts(agent) == [f"write({n})" for n in range(12)]


async def test_one_tool_with_side_effects_makes_the_batch_sequential(new_agent, scripted):
    reader, writer = Gate("read", read_only=True), Gate()
    scripted.script = [batch(("read", "a"), ("write", "b")), "done"]
    agent = new_agent(tools=[reader.tool, writer.tool])

    agent.follow_up("go")
    await until(lambda: reader.started)

    assert not writer.started


async def test_results_enter_the_history_in_call_order_whichever_ends_first(new_agent, scripted):
    slow = Gate("slow", read_only=True)
    scripted.script = [batch(("slow", "a"), ("look", "b")), "done"]
    agent = new_agent(tools=[slow.tool, look])
    events = record(agent)

    reply = agent.follow_up("go")
    await until(lambda: of_type(events, "tool_execution_end"))
    slow.open.set()
    await reply

    assert [event.tool_name for event in of_type(events, "tool_execution_end")] == ["look", "slow"]
    assert result_texts(agent) == ["slow(a)", "look(b)"]


async def test_progress_becomes_updates_from_any_thread_and_none_after_the_end(new_agent):
    contexts = []

    def works(value: str, context: ToolContext):
        assert threading.current_thread() is not threading.main_thread()
        contexts.append(context)
        context.progress("halfway", progress=1, total=2)
        return "ok"

    agent = new_agent(tools=[works])
    events = record(agent)
    await agent.prompt("call works x")
    contexts[0].progress("too late")

    assert [(e.message, e.progress, e.total) for e in of_type(events, "tool_execution_update")] == [("halfway", 1, 2)]


@tool
def hand_over(value: str):
    """Ends the run."""
    return ToolResult.text(f"[{value}]", terminate=True)


async def test_the_run_ends_with_the_results_when_all_of_them_terminate(new_agent, scripted):
    scripted.script = [batch(("hand_over", "a"), ("hand_over", "b")), "next works"]
    agent = new_agent(tools=[hand_over])

    reply = await agent.prompt("go")

    assert (reply.text, reply.stop_reason) == ("[a][b]", "terminate")
    assert (await agent.prompt("again")).text == "next works"


async def test_the_run_goes_on_when_only_some_results_terminate(new_agent, scripted):
    scripted.script = [batch(("hand_over", "a"), ("look", "b")), "went on"]

    assert (await new_agent(tools=[hand_over, look]).prompt("go")).text == "went on"


async def test_call_ids_and_idempotency_keys_differ_although_the_model_repeats_its_id(new_agent, scripted):
    keys = []

    def note(context: ToolContext):
        keys.append((context.call_id, context.idempotency_key))

    same_id = b'data: {"choices": [{"delta": {"tool_calls": [{"id": "0", "function": {"name": "note"}}]},'
    scripted.script = [same_id + b' "finish_reason": "tool_calls"}]}\n\n', "ok"] * 3
    agent = new_agent(tools=[note])

    await agent.prompt("one")
    await agent.prompt("two")
    await agent.reset()
    await agent.prompt("three")

    assert [len(set(column)) for column in zip(*keys, strict=True)] == [3, 3]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (ToolResult.text("x" * 500), "x" * 100 + "\n[cut: 400 more characters]"),
        (ToolResult([Image("data:image/png;base64," + "A" * 4000)]), "[cut: an image of"),
        (ToolResult([Text("a\ud800b")], details={"raw": object(), "odd": "\udc00"}), "a\ufffdb"),
        (ToolResult([42]), "malformed"),
    ],
)
async def test_whatever_a_tool_returns_can_be_stored_and_sent(new_agent, result, expected):
    limits = {"max_result_chars": 100, "max_result_image_bytes": 1000}
    agent = new_agent(tools=[tool(lambda value="": result, name="odd")], settings={"tools": limits})

    assert expected in (await agent.prompt("call odd x")).text


async def test_lazy_discovery_offers_only_list_tools_until_it_is_called(new_agent, scripted):
    scripted.script = [call("look", {"value": "early"}), call("listTools"), call("look", {"value": "x"}), "done"]
    agent = new_agent(tools=[look], settings={"tools": {"discovery": "lazy"}})

    await agent.prompt("go")

    offered = [sorted(one["function"]["name"] for one in request["tools"]) for request in scripted.requests]
    assert offered == [["listTools"]] * 2 + [["listTools", "look"]] * 2
    early, listing, late = result_texts(agent)
    assert ("listTools" in early, "look" in listing, late) == (True, True, "look(x)")
