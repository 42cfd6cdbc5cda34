import json

import pytest

from natter.testing import call, say
from tests.client.cable import Cable
from tests.gateways.synadia.caller import gated_tool
from tests.rig import until


def broken_off(text):
    return b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": {"content": text}}]}).encode()


async def test_a_retry_continues_the_text_if_it_can_and_voids_it_if_not(caller, rig):
    rig.model.script = [broken_off("Try the "), "Try the Barbera.", broken_off("Try the "), "Have a Barolo."]
    await caller.start()

    assert await caller.ask("A red?") == "Try the Barbera."
    wire = await caller.send(b"A red?")
    status, error = await wire.error()

    assert (status, error["error"], error["answer"], wire.text) == (500, "text_void", "Have a Barolo.", "Try the ")


async def test_the_stream_goes_on_when_the_sessions_owner_dies_in_mid_answer(caller, rig):
    answer = "one two three four five"
    rig.model.script = [say(answer, pace_s=60), answer]
    owner = await rig.start(nats={"partitions": 1})
    await until(lambda: owner.ownership.owns(0))
    holder = await caller.start(nats={"partitions": 1})
    wire = await caller.send(b"Count")
    await until(lambda: wire.text)

    assert owner.sessions.actors and not holder.sessions.actors
    await rig.crash(owner, forget=True)

    assert await wire.answer() == answer


async def test_a_draining_replica_relays_its_prompt_to_the_end_while_another_runs_it(caller, rig):
    slow, gate, calls = gated_tool()
    gate.set()
    options = {"python_tools": [slow], "tools": {"approval": ["slow"]}}
    leaving = await caller.start(**options)
    wire = await caller.send(b"call slow 1")
    (query,) = await until(lambda: wire.data_of("query"))
    staying = await caller.start(**options)
    await until(lambda: len(leaving.ownership.members.serving) == 2)

    leaving.stop()
    await until(lambda: staying.ownership.members.serving == {staying.setup.replica})
    assert await caller.ask("new") == "heard new"
    await caller.client.publish(query["reply_subject"], b"yes")

    assert await wire.answer() == "tool said 1"
    assert (calls, len(wire.data_of("query"))) == (["1"], 1)
    await rig.stop(leaving)


@pytest.mark.parametrize("end", ["stop", "crash"])
async def test_a_prompt_outlives_its_replica_and_is_picked_up_by_its_message_id(caller, rig, end):
    slow, gate, calls = gated_tool()
    gate.set()
    options = {"python_tools": [slow], "tools": {"approval": ["slow"]}}
    ids = {"sender_id": "ann", "message_id": "m1"}
    service = await caller.start(**options)
    wire = await caller.send({"prompt": "call slow 1"} | ids)
    await until(lambda: wire.data_of("query"))

    if end == "stop":
        await rig.stop(service)
        assert (await wire.error())[1]["error"] == "draining"
    else:
        await rig.crash(service, forget=True)
        assert all(message.data for message in wire.messages)
    await caller.start(**options)

    assert await caller.ask("call slow 1", answer="yes", **ids) == "tool said 1"
    assert await caller.ask("call slow 1", **ids) == "tool said 1"
    assert (calls, len(rig.model.requests)) == (["1"], 2)


async def test_after_a_reconnect_a_query_comes_again_and_earlier_text_is_not_vouched_for(caller, rig):
    slow, gate, calls = gated_tool()
    gate.set()
    rig.model.script = [call("slow", {"value": "1"}, text="Let me look."), "Done."]
    async with Cable(rig.nats_url) as cable:
        await caller.start(nats={"url": cable.url}, python_tools=[slow], tools={"approval": ["slow"]})
        wire = await caller.send(b"Look")
        await until(lambda: wire.data_of("query"))

        cable.pull()
        cable.plug()
        (again,) = await until(lambda: wire.data_of("query")[1:])
        await caller.client.publish(again["reply_subject"], b"yes")
        _, error = await wire.error()

    assert (error["error"], error["answer"], calls) == ("text_void", "Done.", ["1"])
