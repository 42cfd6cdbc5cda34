"""Crashes a replica at each thing that it sends for one input, just before that lands and just after."""

import itertools

import pytest

from natter.bus.index import Index
from natter.testing import call
from tests.agents import Gate
from tests.conversation.test_agents import HELPED, TEAM, delegating, handing_over
from tests.conversation.test_schedules import soon
from tests.conversation.test_waits import ticket
from tests.faults.audit import audit, journal_items, stored, stored_replies
from tests.rig import echo, text_of, until

SMALL = {"partitions": 1}


class Tripwire:
    """Lets a replica's messages out up to a point in its work on one input, and nothing at all after that."""

    with_events = True

    def __init__(self, service, point, lands, inputs):
        self.passed, self.tripped = [], False
        self._point, self._lands, self._inputs = point, lands, inputs
        self._send, service.connection.client.send = service.connection.client.send, self._intercept

    def is_over(self):
        return self.tripped or sum(subject.startswith("$JS.ACK.") for subject in self.passed) >= self._inputs

    def _intercept(self, frame):
        if self.tripped:
            return
        subject = frame.split(maxsplit=2)[1].decode()
        marks = (".journal.", ".event.", ".reply.", "$JS.ACK.", ".PURGE.", ".index.", ".control.")
        if ".event." in subject and not self.with_events:
            marks = ()
        if any(mark in subject for mark in marks) or b'"tools/call"' in frame:
            self.tripped = len(self.passed) == self._point
            if self.tripped and not self._lands:
                return
            self.passed.append(subject)
        self._send(frame)


async def crashes(rig, lands, prepare=None, settings=(), inputs=1, with_events=True, **message):
    """For each point in turn: a new sender whose message met a crash there, and has since been dealt with.

    `prepare` may return further fields for the message. `inputs` counts it and the timers that follow from it.
    """
    settings = {"nats": SMALL} | dict(settings)
    service = await rig.start(**settings)
    for point in itertools.count():
        sender, fields = f"user{point}", None
        if prepare:
            fields = await prepare(sender)
            await until(rig.inbox_is_empty)
        wire = Tripwire(service, point, lands, inputs)
        wire.with_events = with_events
        rig.send(sender, id="m1", **message, **fields or {})
        await until(wire.is_over)
        await rig.crash(service, forget=True)
        service = await rig.start(**settings)
        await until(rig.inbox_is_empty)
        yield sender, wire
        if not wire.tripped:
            return


def look_then_buy(request):
    if text_of(request["messages"][-1]) == "shop":
        return call("look", {"value": "x"}) + call("buy", {"value": "x"})
    return echo(request)


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_tool_turn_is_answered_once_and_buys_at_most_once(rig, shop, lands):
    rig.model.script = look_then_buy
    shop.open.set()
    server, outcomes = await rig.serve_tools(*shop.tools), set()
    async for sender, wire in crashes(rig, lands, content="shop"):
        assert await rig.answer(sender, "hello", id=f"{sender}-2") == "heard shop|hello"
        calls = [one for one in server.calls if one.sender_id == sender]
        bought = [one.idempotency_key for one in calls if one.name == "buy"]
        await until(rig.inbox_is_empty)
        assert not any((await audit(rig.js, rig.names, {sender: ["m1", f"{sender}-2"]}, bought)).values()), wire.passed
        assert len({one.idempotency_key for one in calls if one.name == "look"}) == 1
        said = text_of((await stored_replies(rig.js, rig.names, sender))[0])
        outcomes.add((len(bought), "outcome unknown" if "outcome unknown" in said else said))
    assert outcomes == {(1, "tool said bought x"), (1, "outcome unknown"), (0, "outcome unknown")}
    assert sum(".journal." in subject for subject in wire.passed) >= 4
    assert not rig.model.refusals


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_delete_is_carried_through(rig, lands):
    async def say_a_secret(sender):
        await rig.answer(sender, "secret")

    async for sender, wire in crashes(rig, lands, say_a_secret, type="delete"):
        replies = await stored_replies(rig.js, rig.names, sender)
        assert [(reply["in_reply_to"], reply["status"]) for reply in replies] == [(["m1"], "ok")], wire.passed
        assert [item.type for item in await journal_items(rig.js, rig.names, sender)] == ["deleted", "replied"]
        assert not await stored(rig.js, rig.names.outbox_stream, rig.names.event(sender, "*"))
    assert sum(".PURGE." in subject for subject in wire.passed) >= 6


async def replies_with(rig, sender, cause):
    return [one for one in await stored_replies(rig.js, rig.names, sender) if one.get("cause", {}).get("type") == cause]


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_run_in_a_thread_is_parked_with_its_timer_and_its_place_in_the_lists(rig, lands):
    settings = {"python_tools": [Gate().tool], "tools": {"operator_approval": ["write"]}}
    async for sender, wire in crashes(rig, lands, None, settings, 1, False, content="call write x", thread_id="t"):
        [pending] = (await rig.api("state", sender, thread_id="t"))["pending_approvals"]
        [thread] = (await rig.api("threads", sender))["threads"]
        listed = [one.call_id async for one in Index(rig.js, rig.names).approvals(sender)]
        assert (listed, thread["waiting"], thread["running"]) == ([pending["call_id"]], True, False), wire.passed
        assert await rig.js.subjects(rig.names.index_stream, rig.names.index("timer.*.*.*", sender, "t"))
        await rig.event("tool_approval_requested", sender_id=sender)
    assert sum(".index." in subject for subject in wire.passed) >= 4


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("is_left_open", [False, True], ids=["parked", "left open"])
async def test_an_approval_wakes_its_call_once(rig, lands, is_left_open):
    gate = Gate()
    gate.open.set()

    async def park(sender):
        rig.send(sender, f"call write {sender}", id="order")
        request = await rig.event("tool_approval_requested", sender_id=sender)
        if is_left_open:
            await rig.answer(sender, "thanks")
        return {"call_id": request["call_id"]}

    settings = {"python_tools": [gate.tool], "tools": {"operator_approval": ["write"]}}
    async for sender, wire in crashes(
        rig, lands, park, settings, 1, False, channel="control", type="approve", approved=True
    ):
        replies = await stored_replies(rig.js, rig.names, sender)
        answered = [input_id for reply in replies for input_id in reply["in_reply_to"]]
        assert (answered.count("order"), answered.count("m1"), len(replies)) == (1, 1, 2 + is_left_open), wire.passed
        [said] = [
            text_of(one) for one in replies if f"write({sender})" in text_of(one) or "outcome unknown" in text_of(one)
        ]
        assert gate.started.count(sender) in ((0, 1) if "outcome unknown" in said else (1,))
        assert not [one async for one in Index(rig.js, rig.names).approvals(sender)]
    assert not rig.model.refusals


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_message_leaves_a_call_open_once(rig, lands):
    async def park(sender):
        rig.send(sender, "call ticket 7", id="order")
        await rig.event("tool_call_waiting", sender_id=sender)

    async for sender, wire in crashes(rig, lands, park, {"python_tools": [ticket]}, 1, False, content="thanks"):
        [reply] = await stored_replies(rig.js, rig.names, sender)
        assert reply["in_reply_to"] == ["order", "m1"], wire.passed
        assert len((await rig.api("state", sender))["waiting_calls"]) == 1
    assert not rig.model.refusals


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_schedule_fires_once(rig, lands):
    async def in_a_moment(_):
        return {"at": soon(0.1)}

    command = {"channel": "control", "type": "schedule", "content": "wake up"}
    async for sender, wire in crashes(rig, lands, in_a_moment, (), 2, False, **command):
        await until(lambda: replies_with(rig, sender, "schedule"))  # noqa: B023
        await until(rig.inbox_is_empty)
        [reply] = await replies_with(rig, sender, "schedule")
        assert text_of(reply) == "heard wake up", wire.passed
        assert not (await rig.api("schedules", sender))["schedules"]


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_persons_answer_reaches_the_sender_once(rig, lands):
    command = {"channel": "control", "type": "append", "role": "assistant", "content": "A person here."}
    async for sender, wire in crashes(rig, lands, None, (), 1, False, **command):
        assert len(await replies_with(rig, sender, "append")) == 1, wire.passed
        assert len((await rig.api("history", sender))["entries"]) == 1


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
async def test_a_handoff_happens_once(rig, lands):
    rig.model.script = handing_over
    async for sender, wire in crashes(rig, lands, None, TEAM, 1, False, content="billing please"):
        [reply] = await stored_replies(rig.js, rig.names, sender)
        assert (text_of(reply), reply["agent"]) == ("billing here", "billing"), wire.passed
        assert [item.type for item in await journal_items(rig.js, rig.names, sender)].count("agent_change") == 1
    assert not rig.model.refusals


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("is_approved", [False, True], ids=["at once", "after an approval"])
async def test_a_helper_acts_once_and_its_answer_counts_once(rig, lands, is_approved):
    gate, rig.model.script = Gate(), delegating
    gate.open.set()
    settings = HELPED | {"python_tools": [gate.tool], "tools": {"approval": ["write"] if is_approved else []}}

    async def prepare(sender):
        if not is_approved:
            return {"content": f"ask call write {sender}"}
        rig.send(sender, f"ask call write {sender}", id="order")
        request = await rig.event("tool_approval_requested", sender_id=sender)
        return {"type": "approve", "call_id": request["call_id"], "approved": True}

    async for sender, wire in crashes(rig, lands, prepare, settings, 1, False):
        replies = await stored_replies(rig.js, rig.names, sender)
        [answer] = [one for one in replies if one["kind"] == "answer"]
        assert [one["status"] for one in replies] == ["ok"] * (1 + is_approved), wire.passed
        is_unknown = "outcome unknown" in text_of(answer)
        assert is_unknown or text_of(answer) == f"tool said tool said write({sender})", wire.passed
        assert gate.started.count(sender) in ((0, 1) if is_unknown else (1,))
        assert answer["usage"]["output_tokens"] == 4, wire.passed
        assert not [one async for one in Index(rig.js, rig.names).approvals(sender)]
    assert sum(".h." in subject for subject in wire.passed) >= 3
    assert not rig.model.refusals
