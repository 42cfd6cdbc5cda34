"""The model is told the truth about a call: it never started, it finished with this result, or nobody knows."""

import asyncio
import types

import pytest

from natter import Block, JsonlStore, MemoryStore, NatterError
from natter.testing import call
from tests.agents import Gate, look, result_texts
from tests.rig import until


@pytest.mark.parametrize(
    ("options", "fate"),
    [({}, "outcome unknown"), ({"idempotent": True}, "outcome unknown"), ({"read_only": True}, "stopped")],
)
async def test_an_aborted_call_may_have_taken_effect(new_agent, options, fate):
    gate = Gate(**options)
    agent = new_agent(tools=[gate.tool])
    agent.steer("call write x")
    await until(lambda: gate.started)

    await agent.abort()

    assert fate in result_texts(agent)[0]


async def test_a_repeat_that_is_blocked_does_not_hide_the_first_attempt(new_agent):
    class Guard:
        def before_tool(self, run, call):
            return Block("closed")

    gate, store = Gate(idempotent=True), MemoryStore()
    crashed = new_agent(store=store, tools=[gate.tool])
    crashed.steer("call write x")
    await until(lambda: gate.started)
    await crashed._host.close(NatterError("crash"))

    told = (await new_agent(store=store, tools=[gate.tool], hooks=[Guard]).resume()).text

    assert "closed" in told and "outcome is unknown" in told


@pytest.mark.parametrize("way", ["export", "fork", "fork at the calls", "the store's own file"])
async def test_a_copy_of_a_run_under_way_knows_what_became_of_each_call(new_agent, scripted, tmp_path, way):
    slow, guarded, store = Gate("slow"), Gate("guarded"), JsonlStore(tmp_path)
    scripted.script = [
        sum((call(name, {"value": "x"}) for name in ("guarded", "look")), call("slow", {"value": "x"})),
        "ok",
    ]
    settings = {"tools": {"approval": ["guarded"], "execution": "parallel"}}
    agent = new_agent(store=store, tools=[slow.tool, guarded.tool, look], settings=settings)
    agent.steer("go")
    await until(lambda: b"call_finished" in b"".join(file.read_bytes() for file in tmp_path.glob("*.jsonl")))
    await until(lambda: slow.started and agent.state.pending_approvals)

    if way.startswith("fork"):
        await store.fork("default", "copy", at=None if way == "fork" else agent.state.entry_ids[1])
    else:
        data = await store.export_jsonl("default") if way == "export" else (tmp_path / "default.jsonl").read_bytes()
        await store.import_jsonl(data, "copy")
    copy = new_agent(store=store, session_id="copy")
    await copy.prompt("And?")

    running, waiting, finished = result_texts(copy)
    assert "outcome unknown" in running and "before this call had started" in waiting and finished == "look(x)"
    assert not guarded.started


async def test_an_abort_during_after_tool_says_that_the_call_succeeded_and_withholds_its_result(new_agent):
    gate, seen = Gate(), asyncio.Event()
    gate.open.set()

    async def redact(run, call, result):
        seen.set()
        await asyncio.Event().wait()

    agent = new_agent(tools=[gate.tool], hooks=[types.SimpleNamespace(after_tool=redact)])
    agent.steer("call write secret")
    await seen.wait()
    await agent.abort()

    assert result_texts(agent) == ["The run was aborted; the call had succeeded, but its result was not kept."]
