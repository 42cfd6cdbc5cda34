"""Helpers in the service: what replicas, operators and erasure make of them."""

import pytest

from natter.bus.index import Index
from natter.runtime.reindex import Reindex
from tests.agents import Gate
from tests.conversation.test_agents import HELPED, delegating, prompt_of
from tests.rig import text_of, until

SETTINGS = HELPED | {"nats": {"partitions": 1}}


@pytest.fixture
def gate(rig):
    rig.model.script = delegating
    return Gate()


async def journals(rig):
    return await rig.js.subjects(rig.names.journal_stream, rig.names.journal("ann.t.*.h.>"))


async def test_a_helpers_approval_is_the_threads_and_outlasts_a_crash(rig, gate):
    gate.open.set()
    settings = SETTINGS | {"tools": {"operator_approval": ["write"]}}
    service = await rig.start([gate.tool], **settings)
    order = rig.send("ann", "ask call write x", thread_id="t")
    request = await rig.event("tool_approval_requested", thread_id="t")
    await until(rig.inbox_is_empty)
    await rig.crash(service, forget=True)
    service = await rig.start([gate.tool], **settings)

    [pending] = (await rig.api("state", "ann", thread_id="t"))["pending_approvals"]
    [listed] = [one async for one in Index(rig.js, rig.names).approvals()]
    [thread] = (await rig.api("threads", "ann"))["threads"]
    assert pending["call_id"] == listed.call_id == request["call_id"]
    assert (thread["waiting"], thread["running"], service.sessions.actors) == (True, False, {})
    helper_call = (await rig.event("tool_execution_start", tool_name="ask_research"))["call_id"]
    forged = await rig.ask("ann", type="resolve", call_id=helper_call, content="yes", thread_id="t")
    decision = {"type": "approve", "call_id": request["call_id"], "approved": True, "thread_id": "t"}
    assert "only an operator" in forged["error"]["message"]
    assert "only an operator" in (await rig.ask("ann", **decision))["error"]["message"]

    await rig.ask("ann", channel="control", arguments={"value": "y"}, **decision)
    assert text_of(await rig.reply(order)).startswith("tool said tool said write(y)")
    assert sum(prompt_of(request) == "You find." for request in rig.model.requests) == 2
    assert all(one["thread_id"] == "t" for one in rig.events + rig.deltas)


async def test_a_reindex_wakes_a_helper_at_work_whose_input_the_inbox_lacks(rig, gate):
    service = await rig.start([gate.tool], **SETTINGS)
    order = rig.send("ann", "ask call write x")
    await until(lambda: gate.started)
    await rig.crash(service, forget=True)
    await rig.js.purge(rig.names.inbox_stream, ">")  # as in a backup whose inbox was copied before the message came

    await Reindex(Index(rig.js, rig.names), 1, is_alone=True).run()
    await rig.start([gate.tool], **SETTINGS)

    assert "outcome unknown" in text_of(await rig.reply(order))


async def test_a_rolling_restart_lets_a_helpers_call_finish(rig, gate):
    old = await rig.start([gate.tool], **SETTINGS)
    order = rig.send("ann", "ask call write x")
    await until(lambda: gate.started)
    await rig.start([gate.tool], **SETTINGS)
    old.stop()
    await until(lambda: all(actor.is_suspended for actor in old.sessions.actors.values()))
    gate.open.set()
    assert text_of(await rig.reply(order)) == "tool said tool said write(x)"
    assert gate.started == ["x"]


@pytest.mark.parametrize("fields", [{}, {"thread_id": "default"}], ids=["sender", "thread"])
async def test_a_delete_stops_and_erases_helpers(rig, gate, fields):
    await rig.start([gate.tool], **SETTINGS)
    await rig.answer("ann", "ask hello")
    rig.send("ann", "ask call write x")
    await until(lambda: gate.started)
    assert len(await journals(rig)) == 2

    assert (await rig.ask("ann", type="delete", **fields))["status"] == "ok"
    await until(rig.inbox_is_empty)
    assert (await journals(rig), gate.cancelled) == ({}, ["x"])
