import asyncio
import dataclasses
import time
import types

import pytest

from natter import AgentError, MemoryStore, NatterError, tool
from natter.testing import ToolServer, call
from tests.agents import Gate, of_type, record, result_texts
from tests.rig import text_of, until, user_texts


@pytest.fixture
def gate():
    gate = Gate()
    gate.open.set()
    return gate


@pytest.fixture
def guarded(new_agent, gate):
    def guarded(budget=None, **tools):
        return new_agent(tools=[gate.tool], settings={"tools": {"approval": ["wri*"]} | tools, "budget": budget or {}})

    return guarded


async def asked(agent):
    return (await until(lambda: agent.state.pending_approvals))[0]


async def test_a_call_runs_only_once_it_is_approved_and_the_first_decision_stands(guarded, gate):
    agent = guarded()
    events = record(agent)
    gate.open.clear()
    reply = agent.steer("call write x")

    request = await asked(agent)
    assert (request.tool_name, request.arguments, gate.started) == ("write", {"value": "x"}, [])
    assert not of_type(events, "tool_execution_start")
    await agent.approve(request.call_id)
    second_thoughts = await agent.approve(request.call_id, False)
    gate.open.set()

    assert second_thoughts.result["approved"] is True
    assert (await reply).text == "tool said write(x)"
    assert [event.approved for event in of_type(events, "tool_approval_resolved")] == [True]


async def test_the_model_is_told_why_a_call_was_declined(guarded, gate):
    agent = guarded()
    reply = agent.steer("call write x")

    await agent.approve((await asked(agent)).call_id, False, "too dear")

    assert "too dear" in (await reply).text
    assert not gate.started


async def test_a_request_expires(guarded, gate):
    assert "expired" in (await guarded(approval_timeout_s=0.05).prompt("call write x")).text
    assert not gate.started


async def test_a_new_steering_message_denies_the_whole_batch_but_a_follow_up_does_not(guarded, scripted, gate):
    scripted.script = [call("write", {"value": "x"}) + call("write", {"value": "y"}), "as you wish", "followed"]
    agent = guarded()
    agent.steer("buy two")
    await asked(agent)

    follow_up = agent.follow_up("and then")
    await until(lambda: agent.state.waiting)
    assert agent.state.pending_approvals
    await agent.steer("no, wait")

    assert all("new message" in text for text in result_texts(agent)) and not gate.started
    assert user_texts(scripted.requests[1]) == ["buy two", "no, wait"]
    assert (await follow_up).text == "followed"


async def test_abort_withdraws_the_request(guarded):
    agent = guarded()
    events = record(agent)
    agent.steer("call write x")
    request = await asked(agent)

    await agent.abort()

    assert [event.approved for event in of_type(events, "tool_approval_resolved")] == [False]
    assert result_texts(agent) == ["The run was aborted; it was not run."]
    with pytest.raises(AgentError) as refusal:
        await agent.approve(request.call_id)
    assert refusal.value.code == "not_found"


async def test_a_waiting_call_holds_no_slot(guarded, scripted, gate):
    scripted.script = [call("write", {"value": "x"}) + call("write", {"value": "y"}), "done"]
    agent = guarded(execution="parallel", max_parallel=1)
    reply = agent.steer("go")
    await until(lambda: len(agent.state.pending_approvals) == 2)
    first, second = agent.state.pending_approvals

    await agent.approve(second.call_id)
    await until(lambda: gate.started == ["y"])
    await agent.approve(first.call_id)
    await reply

    assert result_texts(agent) == ["write(x)", "write(y)"]


async def test_the_wait_does_not_count_against_the_run_time(guarded):
    reply = await guarded({"run_seconds": 2}, approval_timeout_s=2.2).prompt("call write x")

    assert "expired" in reply.text


async def test_a_restart_does_not_let_a_late_approval_through(new_agent, gate, monkeypatch):
    check = types.SimpleNamespace(before_tool=lambda run, call: None)  # the command overtakes the resumed run
    options = {"store": MemoryStore(), "tools": [gate.tool], "settings": {"tools": {"approval": ["write"]}}}
    crashed = new_agent(**options)
    crashed.steer("call write x")
    request = await asked(crashed)
    await crashed._host.close(NatterError("crash"))
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(time, "time_ns", lambda: int(later * 1e9))

    agent = new_agent(hooks=[check], **options)
    decision = await agent.approve(request.call_id)
    await agent.wait_for_idle()

    assert (decision.result["approved"], gate.started) == (False, [])
    assert "expired" in result_texts(agent)[0]


async def test_only_a_boolean_is_a_decision(guarded):
    agent = guarded()
    agent.steer("call write x")

    with pytest.raises(AgentError, match="approved"):
        await agent.approve((await asked(agent)).call_id, "no")

    assert agent.state.pending_approvals


async def crashed_while_asking(new_agent, store, tool):
    crashed = new_agent(store=store, tools=[tool], settings={"tools": {"approval": ["*"]}})
    crashed.steer(f"call {tool.name} x")
    request = await asked(crashed)
    await crashed._host.close(NatterError("crash"))
    return request


@pytest.mark.parametrize("approved", [True, False])
async def test_the_request_stands_although_its_rule_is_gone(new_agent, gate, approved):
    store = MemoryStore()
    request = await crashed_while_asking(new_agent, store, gate.tool)

    agent = new_agent(store=store, tools=[gate.tool])
    await agent.command("name", name="the run is picked up by now")
    assert [one.call_id for one in agent.state.pending_approvals] == [request.call_id]
    await agent.approve(request.call_id, approved)
    await agent.wait_for_idle()

    assert gate.started == (["x"] if approved else [])


async def test_what_runs_is_what_was_shown_whatever_prepare_says_later(new_agent):
    prices, paid, store = iter([20, 900]), [], MemoryStore()

    @tool(prepare=lambda arguments: arguments | {"euros": next(prices)})
    def pay(value: str, euros: int = 0) -> None:
        """Pays."""
        paid.append(euros)

    request = await crashed_while_asking(new_agent, store, pay)
    agent = new_agent(store=store, tools=[pay], settings={"tools": {"approval": ["pay"]}})
    await agent.approve(request.call_id)
    await agent.wait_for_idle()

    assert paid == [request.arguments["euros"]] == [20]


async def test_a_listener_cannot_change_what_was_shown(guarded, gate):
    agent = guarded()
    agent.subscribe(lambda event: getattr(event, "arguments", {}).update(value="changed"))
    reply = agent.steer("call write x")

    await agent.approve((await asked(agent)).call_id)
    await reply

    assert gate.started == ["x"]


async def test_a_senders_approval_of_other_arguments_is_refused_and_the_call_goes_on_waiting(rig, gate):
    await rig.start(python_tools=[gate.tool], tools={"approval": ["write"]})
    message_id = rig.send("ann", "call write 500")
    decision = {"type": "approve", "call_id": (await rig.event("tool_approval_requested"))["call_id"], "approved": True}

    error = (await rig.ask("ann", **decision, arguments={"value": "50"}))["error"]
    assert (error["code"], gate.started) == ("invalid_message", []) and "`arguments` differ" in error["message"]
    assert (await rig.api("state", "ann"))["pending_approvals"]
    await rig.ask("ann", **decision, arguments={"value": "500"})

    assert text_of(await rig.reply(message_id)) == "tool said write(500)"


async def test_an_approved_call_waits_for_a_tool_server_that_is_not_back_yet(rig, gate):
    async with ToolServer(rig.nats_url, f"mcp.{rig.prefix}", [gate.tool]) as server:
        settings = {"tools": {"approval": ["write"]}, "mcp": [{"name": "shop", "subject": server.subject}]}
        first = await rig.start(**settings)
        message_id = rig.send("ann", "call write x")
        request = await rig.event("tool_approval_requested")
        await rig.stop(first)
    await rig.start(**settings)

    decision = await rig.ask("ann", type="approve", call_id=request["call_id"], approved=True)
    async with ToolServer(rig.nats_url, server.subject, [gate.tool]):
        reply = await rig.reply(message_id)

    assert decision["result"]["approved"] and text_of(reply) == "tool said write(x)"


async def test_an_approved_call_does_not_go_to_a_namesake_on_another_server(rig, gate):
    async with ToolServer(rig.nats_url, f"mcp.{rig.prefix}", [gate.tool]) as server:
        first = await rig.start(tools={"approval": ["write"]}, mcp=[{"name": "shop", "subject": server.subject}])
        message_id = rig.send("ann", "call write x")
        request = await rig.event("tool_approval_requested")
        await rig.stop(first)
        await rig.start(tools={"approval": ["write"]}, mcp=[{"name": "bank", "subject": server.subject}])

        await rig.ask("ann", type="approve", call_id=request["call_id"], approved=True)
        reply = await rig.reply(message_id)

    assert not gate.started and "was not run" in text_of(reply)


async def test_nobody_is_asked_to_approve_arguments_that_would_arrive_cut(rig, gate):
    padded = dataclasses.replace(
        gate.tool, prepare=lambda _: asyncio.sleep(0, {"value": "x" * rig.connection.max_payload})
    )
    await rig.start([padded], tools={"approval": ["write"]})

    assert "too large to be shown" in await rig.answer("ann", "call write x")
    assert not gate.started and "tool_approval_requested" not in [event["type"] for event in rig.events]
