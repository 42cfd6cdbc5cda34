import asyncio
import contextlib

import pytest

from natter import Agent, AgentError, ChatModel, tool
from natter.testing import call, say
from tests.agents import Gate, look, of_type, record, result_texts
from tests.rig import echo, until, user_texts


@pytest.fixture
def gate():
    return Gate()


async def hold(agent, gate):
    """Starts a run and returns, inside a list, the future of its reply once its tool is running."""
    reply = agent.follow_up("call write x")
    await until(lambda: gate.started)
    return [reply]


async def test_steering_joins_after_the_tool_batch_and_a_follow_up_waits_for_the_end(new_agent, gate):
    agent = new_agent(tools=[gate.tool])
    [first] = await hold(agent, gate)

    others = [agent.follow_up("later"), agent.steer("a"), agent.steer("b"), agent.follow_up("last")]
    await until(lambda: agent.state.waiting == 4)
    gate.open.set()
    first, later, a, b, last = await asyncio.gather(first, *others)

    assert first is a is b
    assert (len(first.in_reply_to), first.text) == (3, "heard call write x|a|b")
    assert (later.text, last.text) == ("heard call write x|a|b|later", "heard call write x|a|b|later|last")


@pytest.mark.parametrize(
    ("mode", "gone", "heard"), [("steer", "ac", "|b"), ("follow_up", "b", "|a|c"), (None, "abc", "")]
)
async def test_clear_answers_the_waiting_messages_and_the_run_goes_on(new_agent, gate, mode, gone, heard):
    agent = new_agent(tools=[gate.tool])
    [first] = await hold(agent, gate)
    waiting = {"a": agent.steer("a"), "b": agent.follow_up("b"), "c": agent.steer("c")}
    compacted = agent.command("compact")

    done = await agent.clear(mode)
    cleared = await asyncio.gather(*(waiting[text] for text in gone))
    gate.open.set()

    assert all((one.status, one.in_reply_to) == ("aborted", done.result["cleared"]) for one in cleared)
    assert (await first).status == (await compacted).status == "ok"
    assert (await agent.prompt("z")).text == f"heard call write x{heard}|z"
    assert (await agent.clear()).result == {"cleared": []}


async def test_the_queues_can_drain_the_other_way(new_agent, scripted, gate):
    scripted.script = [call("write", {"value": "x"}), call("write", {"value": "y"}), "first", "second"]
    agent = new_agent(tools=[gate.tool], settings={"agent": {"steering": "one_at_a_time", "follow_ups": "all"}})
    await hold(agent, gate)

    agent.steer("a"), agent.steer("b")
    follow_ups = [agent.follow_up("c"), agent.follow_up("d")]
    await until(lambda: agent.state.waiting == 4)
    gate.open.set()

    assert [reply.text for reply in await asyncio.gather(*follow_ups)] == ["second", "second"]
    assert ["".join(user_texts(request)[1:]) for request in scripted.requests] == ["", "a", "ab", "abcd"]


async def test_a_message_during_the_final_answer_does_not_swallow_that_answer(new_agent, scripted):
    release = asyncio.Event()

    async def slow(request):
        await release.wait()
        return echo(request)

    scripted.script = slow
    agent = new_agent()
    first = agent.steer("one")
    await until(lambda: scripted.requests)
    second = agent.steer("two")
    await until(lambda: agent.state.waiting)
    release.set()

    assert ((await first).text, (await second).text) == ("heard one", "heard one|two")


@pytest.mark.parametrize(("method", "room"), [("steer", 16), ("follow_up", 32)])
async def test_a_full_queue_answers_busy_and_loses_nothing(new_agent, gate, method, room):
    agent = new_agent(tools=[gate.tool])
    await hold(agent, gate)

    queued = [getattr(agent, method)(str(n)) for n in range(room)]
    with pytest.raises(AgentError, match=str(room)) as refusal:
        await getattr(agent, method)("one too many")
    gate.open.set()

    assert refusal.value.code == "busy"
    assert (await asyncio.gather(*queued))[-1].text.endswith("|".join(map(str, range(room))))


async def test_abort_during_a_call_gives_every_call_a_result_and_every_message_a_reply(new_agent, scripted, gate):
    scripted.script = [call("write", {"value": "x"}) + call("write", {"value": "y"}), "next works"]
    agent = new_agent(tools=[gate.tool])
    events = record(agent)
    [first] = await hold(agent, gate)
    queued = [agent.steer("a"), agent.follow_up("b")]

    command = await agent.abort()

    assert [reply.status for reply in await asyncio.gather(first, *queued)] == ["aborted"] * 3
    assert (command.kind, command.status, len(command.result["aborted"])) == ("command", "ok", 3)
    assert gate.started == gate.cancelled == ["x"]
    cut_short, never_begun = result_texts(agent)
    assert "outcome unknown" in cut_short and "not run" in never_begun
    assert len(of_type(events, "tool_execution_start")) == len(of_type(events, "tool_execution_end")) == 2
    assert [event.type for event in events][-2:] == ["turn_end", "agent_end"]
    assert (await agent.prompt("again")).text == "next works"


async def test_abort_keeps_a_parallel_result_that_was_already_known(new_agent, scripted):
    slow = Gate("slow", read_only=True)
    scripted.script = [call("slow", {"value": "a"}) + call("look", {"value": "b"})]
    agent = new_agent(tools=[slow.tool, look])
    events = record(agent)
    agent.steer("go")
    await until(lambda: of_type(events, "tool_execution_end"))

    await agent.abort()

    assert result_texts(agent) == ["The run was aborted; it was stopped.", "look(b)"]


async def test_abort_during_a_stream_closes_the_request_and_keeps_what_was_said(new_agent, scripted):
    scripted.script = [say("word " * 2000, pace_s=0.02), "next works"]
    agent = new_agent()
    events = record(agent)
    first = agent.steer("talk")
    await until(lambda: of_type(events, "message_update"))

    await agent.abort()

    assert (await first).text == "".join(update.delta for update in of_type(events, "message_update"))
    await until(lambda: scripted.disconnects == 1)
    assert (await agent.prompt("again")).text == "next works"
    assert scripted.requests[1]["messages"][-2]["content"].startswith("word")


async def test_abort_does_not_wait_for_a_tool_that_ignores_it(new_agent):
    started, release = asyncio.Event(), asyncio.Event()

    @tool
    async def stubborn(value: str):
        started.set()
        while not release.is_set():
            try:  # noqa: SIM105
                await release.wait()
            except asyncio.CancelledError:
                pass

    agent = new_agent(tools=[stubborn])
    first = agent.steer("call stubborn x")
    await started.wait()

    await agent.abort()
    release.set()

    assert (await first).status == "aborted"


async def test_no_tool_runs_after_an_abort_that_the_model_function_swallowed(gate):
    started = asyncio.Event()

    async def model(request):
        if started.is_set():
            return "done"
        started.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return {"content": [{"type": "tool_call", "name": "write", "arguments": {"value": "x"}}]}

    gate.open.set()
    async with Agent(model, tools=[gate.tool]) as agent:
        first = agent.steer("go")
        await started.wait()
        await agent.abort()

        assert ((await first).status, gate.started) == ("aborted", [])
        assert (await agent.prompt("again")).text == "done"


async def test_abort_with_nothing_to_abort_is_fine(new_agent):
    assert (await new_agent().abort()).result == {"aborted": []}


async def test_configure_chooses_among_what_the_operator_allows_and_outlasts_a_reset(new_agent, scripted, gate):
    fast = ChatModel("fast-one", base_url=scripted.url, api_key_env="")
    agent = new_agent(tools=[look, gate.tool], models={"fast": fast})
    events = record(agent)

    await agent.command("configure", model="fast", thinking_level="low", tools=["look"])
    await agent.prompt("old")
    await agent.reset()
    reply = await agent.prompt("new")

    request = scripted.requests[-1]
    assert (reply.text, request["model"], request["reasoning_effort"]) == ("heard new", "fast-one", "low")
    assert [one["function"]["name"] for one in request["tools"]] == ["look"]
    assert [event.type for event in events[:3]] == ["model_update", "thinking_level_update", "tools_update"]
    assert "no tool named" in (await agent.prompt("call write x")).text
    assert (await agent.command("configure", tools=None)).result == {
        "model": "fast",
        "thinking_level": "low",
        "tools": None,
    }


@pytest.mark.parametrize("wrong", [{"model": "gpt-9"}, {"thinking_level": "max"}, {"tools": ["nope"]}])
async def test_a_wrong_choice_changes_nothing(new_agent, wrong):
    agent = new_agent(tools=[look], settings={"agent": {"thinking_levels": ["off", "low"]}})

    with pytest.raises(AgentError, match=next(iter(wrong))):
        await agent.command("configure", **{"thinking_level": "low"} | wrong)

    assert agent.state.thinking_level is None
