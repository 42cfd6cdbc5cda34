"""Crashes a replica at each thing that it sends for one input, just before that lands and just after."""

import itertools

import pytest

from natter.testing import call
from tests.faults.audit import audit, journal_items, stored, stored_replies
from tests.rig import echo, text_of, until

SMALL = {"partitions": 1}


class Tripwire:
    """Lets a replica's messages out up to a point in its work on one input, and nothing at all after that."""

    def __init__(self, service, point, lands):
        self.passed, self.tripped = [], False
        self._point, self._lands = point, lands
        self._send, service.connection.client.send = service.connection.client.send, self._intercept

    def is_over(self):
        return self.tripped or any(subject.startswith("$JS.ACK.") for subject in self.passed)

    def _intercept(self, frame):
        if self.tripped:
            return
        subject = frame.split(maxsplit=2)[1].decode()
        marks = (".journal.", ".event.", ".reply.", "$JS.ACK.", ".PURGE.")
        if any(mark in subject for mark in marks) or b'"tools/call"' in frame:
            self.tripped = len(self.passed) == self._point
            if self.tripped and not self._lands:
                return
            self.passed.append(subject)
        self._send(frame)


async def crashes(rig, lands, prepare=None, **message):
    """For each point in turn: a new sender whose message met a crash there, and has since been dealt with."""
    service = await rig.start(nats=SMALL)
    for point in itertools.count():
        sender = f"user{point}"
        if prepare:
            await prepare(sender)
            await until(rig.inbox_is_empty)
        wire = Tripwire(service, point, lands)
        rig.send(sender, id="m1", **message)
        await until(wire.is_over)
        await rig.crash(service, forget=True)
        service = await rig.start(nats=SMALL)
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
