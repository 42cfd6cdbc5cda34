import pytest

from natter import Client, ConfigError
from natter.protocol.subjects import to_token
from tests.gateways.synadia.caller import gated_tool
from tests.rig import until


async def stored_subjects(rig):
    streams = rig.names.journal_stream, rig.names.snapshot_stream
    subjects = [subject for stream in streams for subject in await rig.js.subjects(stream, ">")]
    return [one for one in subjects if not one.endswith((rig.names.reserve, rig.names.reserve_mark, ".prompt"))]


async def test_a_sender_id_picks_a_session_that_no_other_id_shares(caller, rig):
    await caller.start()
    await rig.answer("ann", "native")

    assert await caller.ask("one", sender_id="ann") == "heard one"
    assert await caller.ask("two", sender_id="ann") == "heard one|two"
    assert await caller.ask("other", sender_id="synadia:id:ann") == "heard other"
    assert await caller.ask("odd", sender_id="*.> " + "x" * 241) == "heard odd"
    assert await rig.answer("ann", "again") == "heard native|again"


async def test_no_native_route_leads_to_a_callers_session(caller, rig):
    await caller.start()
    await caller.ask("one", sender_id="ann")
    reserved = "synadia:id:ann"

    for subject in ("chat", f"chat.{to_token(reserved)}", f"chat.{reserved}", "chat.%73ynadia%3aid:ann"):
        rig.publish(subject, {"sender_id": reserved, "content": "native"}, {"Natter-Relayed": "1"})
    await until(lambda: len(rig.dead) == 4)
    answers = [await rig.api(verb, reserved, content="native") for verb in ("ask", "history", "state", "stats")]

    assert all("reserved" in letter["reason"] for letter in rig.dead)
    assert all("reserved" in answer["error"]["message"] for answer in answers)
    with pytest.raises(ConfigError, match="reserved"):
        Client(reserved)
    assert await caller.ask("two", sender_id="ann") == "heard one|two"


async def test_an_operator_can_abort_and_delete_a_callers_session(caller, rig):
    slow, _, calls = gated_tool()
    await caller.start(python_tools=[slow])
    wire = await caller.send({"prompt": "call slow 1", "sender_id": 7})
    await until(lambda: calls)

    await rig.ask("synadia:id:7", channel="control", type="abort")
    status, error = await wire.error()
    await rig.ask("synadia:id:7", channel="control", type="delete")

    assert (status, error["error"]) == (409, "aborted")
    assert await caller.ask("two", sender_id="7") == "heard two"


async def test_one_off_prompts_share_nothing_and_leave_no_session(caller, rig):
    await caller.start()

    assert [await caller.ask(text, message_id="same") for text in "abc"] == ["heard a", "heard b", "heard c"]

    async def all_gone():
        return not await stored_subjects(rig) and await rig.inbox_is_empty()

    await until(all_gone)


async def test_a_one_off_that_outlasts_its_stream_is_finished_and_then_swept_up(caller, rig):
    slow, gate, calls = gated_tool()
    await caller.start({"timeout_s": 0.3}, python_tools=[slow])
    await rig.answer("bob", "native")
    wire = await caller.send(b"call slow 1")

    status, error = await wire.error()
    await until(lambda: calls)
    assert len(await stored_subjects(rig)) == 2
    gate.set()

    async def only_bob():
        return await stored_subjects(rig) == [rig.names.journal("bob")]

    await until(only_bob)
    assert (status, error["error"], calls) == (500, "timeout", ["1"])
    assert rig.replies[-1]["content"][0]["text"] == "tool said 1"


async def test_a_one_off_is_not_swept_up_while_its_call_waits(caller, rig):
    slow, gate, calls = gated_tool()
    gate.set()
    await caller.start({"timeout_s": 0.3}, python_tools=[slow], tools={"operator_approval": ["slow"]})
    wire = await caller.send(b"call slow 1")
    question = await rig.event("tool_approval_requested")
    await wire.error()
    await rig.js.publish(younger := rig.names.journal(to_token("synadia:once:younger")), b"{}")

    async def has_swept():
        return younger not in await stored_subjects(rig)

    await until(has_swept)
    await rig.ask(question["sender_id"], channel="control", type="approve", call_id=question["call_id"], approved=True)
    assert (await until(lambda: calls), wire.data_of("query")) == (["1"], [])
