import time
import types

import pytest

from natter import AgentError, MemoryStore, NatterError
from natter.testing import call
from tests.agents import Gate, of_type, record, result_texts
from tests.rig import until, user_texts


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
