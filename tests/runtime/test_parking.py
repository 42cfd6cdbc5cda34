import asyncio
import json
import time

import pytest

from natter.bus.index import Index
from natter.cluster.timers import Timers
from tests.agents import Gate
from tests.conversation.test_schedules import soon
from tests.conversation.test_waits import ticket
from tests.faults.audit import stored
from tests.rig import text_of, until

ONE = {"partitions": 1}


@pytest.fixture
def gate():
    gate = Gate()
    gate.open.set()
    return gate


async def formats(rig, token):
    return {
        json.loads(one.data)["natter"]
        for one in await stored(rig.js, rig.names.journal_stream, rig.names.journal(token))
    }


async def test_a_parked_run_holds_nothing_and_its_reply_still_reaches_every_address(rig, gate):
    settings = {"python_tools": [gate.tool], "nats": ONE, "tools": {"approval": ["write"]}}
    service = await rig.start(**settings, session={"idle_timeout_s": 0.05})
    copies = await rig.collect("_INBOX.parked.*")
    meta = {"msgId": "m1", "senderId": "ann", "replyTopic": "_INBOX.parked.old"}
    rig.publish("chat.ann", {"msgMeta": meta, "payload": {"text": "call write x"}})
    call_id = (await rig.event("tool_approval_requested"))["call_id"]
    rig.send("ann", "call write x", id="m1", reply_to="_INBOX.parked.again")
    await rig.connection.flush()
    await until(rig.inbox_is_empty)
    await until(lambda: not service.sessions.actors)
    index = Index(rig.js, rig.names)
    assert [(one.sender_id, one.call_id) async for one in index.approvals()] == [("ann", call_id)]
    await rig.crash(service, forget=True)
    await rig.start(**settings)

    await rig.ask("ann", type="approve", call_id=call_id, approved=True)

    assert text_of(await rig.reply("m1")) == "tool said write(x)"
    by_subject = {one["_subject"]: one for one in await until(lambda: len(copies) == 2 and copies)}
    assert by_subject["_INBOX.parked.old"]["msgMeta"]["replyToMsgId"] == "m1"
    assert by_subject["_INBOX.parked.again"]["in_reply_to"] == ["m1"]
    assert (await rig.event("tool_approval_resolved"))["by"] == "ann"
    await until(rig.inbox_is_empty)
    assert not [one async for one in index.approvals()] and await formats(rig, "ann") == {1}


async def test_a_wait_expires_on_a_replica_that_has_never_loaded_its_session(rig, gate):
    settings = {"python_tools": [gate.tool], "nats": ONE, "tools": {"approval": ["write"], "approval_timeout_s": 1}}
    service = await rig.start(**settings)
    message_id = rig.send("ann", "call write x")
    await rig.event("tool_approval_requested")
    await until(rig.inbox_is_empty)
    await rig.crash(service, forget=True)
    await rig.start(**settings)

    assert "the request expired" in text_of(await rig.reply(message_id)) and not gate.started


@pytest.mark.parametrize("is_in_time", [True, False])
async def test_a_result_and_its_expiry_go_by_which_reached_nats_first(rig, is_in_time):
    settings = {"python_tools": [ticket], "nats": ONE, "tools": {"result_timeout_s": 1.5}}
    service = await rig.start(**settings)
    message_id = rig.send("ann", "call ticket 7")
    call_id = (await rig.event("tool_call_waiting"))["call_id"]
    expired_by = time.time() + 1.6
    await rig.crash(service, forget=True)

    await asyncio.sleep(0 if is_in_time else expired_by - time.time())
    result = rig.send("ann", channel="control", type="resolve", call_id=call_id, content="shipped")
    await asyncio.sleep(expired_by - time.time())
    await rig.start(**settings)

    assert (await rig.reply(result))["status"] == ("ok" if is_in_time else "error")
    assert ("shipped" if is_in_time else "No result came in time") in text_of(await rig.reply(message_id))


async def test_timers_from_minutes_that_nobody_served_fire_and_are_removed(rig, monkeypatch):
    monkeypatch.setattr("natter.cluster.timers._MINUTE_MS", 100)
    monkeypatch.setattr("natter.cluster.timers._LEAD_MS", 20)
    service = await rig.start(nats={"partitions": 2})
    for sender, seconds in (("ann", 0.8), ("bob", 1), ("cat", 2.5)):
        await rig.ask(sender, channel="control", type="schedule", content="wake up", at=soon(seconds), thread_id="t")
    await rig.crash(service, forget=True)
    await asyncio.sleep(1)
    await rig.start(nats={"partitions": 2})

    await until(lambda: len([reply for reply in rig.replies if reply.get("cause")]) == 3)

    async def no_timer_is_left():
        return not await rig.js.subjects(rig.names.index_stream, rig.names.index("timer", ">"))

    await until(no_timer_is_left)
    assert len(rig.model.requests) == 3


async def test_beside_an_older_replica_nothing_is_written_that_it_could_not_serve(rig, gate):
    async def beat_as_an_older_replica():
        while True:
            for kind in ("leaving", "alive"):
                await rig.js.publish(f"$KV.{rig.names.members_bucket}.{kind}.older", b"")
            await asyncio.sleep(0.2)

    service = await rig.start(python_tools=[gate.tool, ticket], nats=ONE, tools={"approval": ["write"]})
    older = asyncio.create_task(beat_as_an_older_replica())
    await until(service.setup.why_not_upgraded)
    for fields in (
        {"type": "pause"},
        {"type": "schedule", "content": "x", "at": soon()},
        {"type": "reset", "thread_id": "t"},
    ):
        assert "older version" in (await rig.ask("ann", channel="control", **fields))["error"]["message"]
    assert "cannot be waited for" in await rig.answer("ann", "call ticket 7")
    rig.send("ann", "call write x")
    await rig.event("tool_approval_requested")
    await until(lambda: service.sessions.actors["ann"].is_idle)
    assert not await rig.inbox_is_empty() and await formats(rig, "ann") == {1}

    older.cancel()
    await rig.forget("older")
    await until(lambda: not service.setup.why_not_upgraded())
    assert (await rig.ask("ann", channel="control", type="pause"))["status"] == "ok"
    await until(rig.inbox_is_empty)


@pytest.mark.parametrize("command", [{"type": "unschedule", "schedule_id": "s"}, {"type": "pause"}], ids=str)
async def test_a_command_that_reached_nats_before_a_schedules_timer_stops_it(rig, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Timers, "run", lambda _: asyncio.Event().wait())  # so that they are due only in the outage
        service = await rig.start(nats=ONE)
        for sender in ("ann", "bob"):
            await rig.ask(sender, channel="control", type="schedule", content="wake up", at=soon(0), schedule_id="s")
        await until(rig.inbox_is_empty)
        await rig.crash(service, forget=True)
    sent = rig.send("ann", channel="control", **command)
    await rig.start(nats=ONE)

    assert (await rig.reply(sent))["status"] == "ok"
    await until(lambda: any(reply.get("cause") for reply in rig.replies))
    await until(rig.inbox_is_empty)
    assert [reply["sender_id"] for reply in rig.replies if reply.get("cause")] == ["bob"]


async def test_a_schedule_waits_for_earlier_messages_even_if_the_last_is_refused(rig):
    gate = Gate()
    service = await rig.start(python_tools=[gate.tool], nats=ONE)
    rig.send("ann", "call write x")
    await until(lambda: gate.started)
    rig.send("ann", "earlier", mode="follow_up")
    rig.send("ann", [{"type": "object", "name": "ann/missing"}], mode="follow_up")
    await rig.connection.flush()
    await rig.ask("ann", channel="control", type="schedule", content="wake up", at=soon(0.3))
    await until(lambda: service.sessions.actors["ann"].conversations[0].waits.due_schedule)
    gate.open.set()

    await until(lambda: len(rig.replies) == 5)
    assert [text_of(reply).rpartition("|")[2] for reply in rig.replies[2:]] == ["earlier", "", "wake up"]


async def test_a_session_that_waited_without_an_index_leaves_memory_once_there_is_one(rig, gate):
    tools = {"approval": ["write"], "approval_timeout_s": 0.5}
    service = await rig.start([gate.tool], nats=ONE, tools=tools, session={"idle_timeout_s": 0.05})
    service.index.problem = "no permission"
    message_id = rig.send("ann", "call write x")
    await rig.event("tool_approval_requested")
    service.index.problem = None

    assert "the request expired" in text_of(await rig.reply(message_id))
    await until(lambda: not service.sessions.actors)
