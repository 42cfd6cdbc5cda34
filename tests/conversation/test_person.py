import json

import pytest

from natter import AgentError
from tests.agents import Gate
from tests.conversation.test_schedules import soon
from tests.conversation.test_waits import unasked, waiting
from tests.rig import text_of, until


async def test_a_person_answers_while_paused_and_the_model_then_knows_it_all(rig):
    await rig.start()

    async def control(**fields):
        return await rig.ask("ann", channel="control", **fields)

    await rig.answer("ann", "hello")
    assert (await rig.ask("ann", type="pause"))["error"]["message"] == "only an operator may send `pause`"
    await control(type="pause")
    paused = await rig.ask("ann", "anyone?")
    await control(type="append", role="assistant", content="A person here.", by="desk-2")
    await control(type="append", role="assistant", content="One moment.")
    await control(type="append", role="note", content="Give no discount.")

    assert (paused["status"], paused["stop_reason"], paused["content"]) == ("ok", "paused", [])
    said = [reply for reply in rig.replies if reply.get("cause")]
    assert [text_of(reply) for reply in said] == ["A person here.", "One moment."] and len(rig.model.requests) == 1
    assert said[0]["result"] == {"by": "desk-2"} and (await rig.api("state", "ann"))["paused"]

    history = await rig.api("history", "ann")
    assert "no discount" not in json.dumps([rig.events, history])

    await control(type="unpause")
    await rig.answer("ann", "thanks")
    assert all(text in json.dumps(rig.model.requests[-1]) for text in ("anyone?", "One moment.", "no discount"))
    assert not rig.model.refusals
    assert [entry["by"] for entry in history["entries"] if "by" in entry] == ["desk-2"]


async def test_a_summary_does_not_give_a_note_away(rig):
    rig.model.script = lambda request: "Summary: no discount." if "<conversation>" in json.dumps(request) else "ok"
    await rig.start()
    await rig.ask("ann", channel="control", type="append", role="note", content="Give no discount.")
    for _ in range(4):
        await rig.answer("ann", "plum " * 200)
    assert (await rig.ask("ann", type="compact"))["result"]["compacted"]

    await rig.answer("ann", "and now?")
    assert "Summary: no discount." in json.dumps(rig.model.requests[-1])
    assert "no discount" not in json.dumps([rig.events, await rig.api("history", "ann")])


async def test_a_pause_stops_the_run_after_its_step_and_holds_schedules_back(new_agent, scripted):
    gate = Gate()
    agent = new_agent(tools=[gate.tool])
    later, running = unasked(agent), agent.steer("call write x")
    await until(lambda: gate.started)
    await agent.command("pause")
    await agent.command("schedule", content="wake up", at=soon(-1))
    gate.open.set()
    assert (await running).stop_reason == "paused"
    await agent.wait_for_idle()
    assert len(scripted.requests) == 1 and not later

    await agent.command("unpause")
    assert (await until(lambda: later))[0].text.endswith("wake up")


async def test_a_person_need_not_wait_for_the_senders_approval(new_agent):
    gate = Gate()
    gate.open.set()
    agent = new_agent(tools=[gate.tool], settings={"tools": {"approval": ["write"]}})
    later = unasked(agent)
    agent.steer("call write x")
    request = await waiting(agent)
    await agent.command("append", role="assistant", content="Please confirm above.")
    await agent.approve(request.call_id)

    await until(lambda: len(later) == 2)
    assert [reply.cause.type for reply in later] == ["append", "call"] and gate.started == ["x"]


@pytest.mark.parametrize("fields", [{"content": " "}, {"content": 7}, {"role": "system"}])
async def test_what_cannot_be_appended(new_agent, fields):
    agent = new_agent()
    with pytest.raises(AgentError) as refusal:
        await agent.command("append", **{"role": "assistant", "content": "hi"} | fields)
    assert refusal.value.code == "invalid_message" and not agent.state.messages
