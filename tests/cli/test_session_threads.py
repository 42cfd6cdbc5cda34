"""`natter sessions` with threads, waits and the index."""

import asyncio

import pytest
import structlog

from natter import ConfigError, NatterError
from natter.agent.text import timestamp
from natter.bus.index import Index
from natter.bus.jetstream import Response
from natter.cli import dead
from natter.cluster.dead_letters import Letter
from natter.cluster.timers import Timers
from natter.runtime.reindex import Reindex
from tests.agents import Gate
from tests.cli.test_sessions import on_nats, sessions, traces  # noqa: F401
from tests.rig import text_of, until

SECTIONS = {"nats": {"partitions": 1}, "tools": {"operator_approval": ["write"]}}
YEARLY = {"channel": "control", "type": "schedule", "cron": "0 0 1 1 *"}


@pytest.fixture
def run(sessions, on_nats):  # noqa: F811
    return lambda *arguments, **options: sessions(*arguments, *on_nats, **options)


async def listed(rig, sender="ann"):
    return [one["thread_id"] for one in (await rig.api("threads", sender))["threads"]]


async def index_of(rig):
    return {one for one in await rig.js.subjects(rig.names.index_stream, ">") if ".usage." not in one}


async def test_a_thread_is_listed_shown_and_copied(rig, run):
    await rig.start([Gate().tool], **SECTIONS)
    await rig.answer("ann", "one", thread_id="a trip")
    await rig.ask("ann", "ring", thread_id="a trip", **YEARLY)
    rig.send("ann", "call write it", thread_id="refund")
    call_id = (await rig.event("tool_approval_requested"))["call_id"]

    assert (await run("list"), await run("threads", "ann")) == ("ann\n", "a trip\nrefund\n")
    rows = [line.split("\t") for line in (await run("list", "--long")).splitlines()]
    assert [(row[0], row[-1]) for row in rows] == [("ann", "thread a trip"), ("ann", "thread refund")]
    assert f': {call_id} write {{"value":"it"}}' in await run("show", "ann", "--thread", "refund")
    assert "\nscheduled for 20" in await run("show", "ann", "--thread", "a trip")

    await run("import", "-", "--thread", "copy", stdin=await run("export", "ann", "--thread", "a trip"))
    await run("fork", "ann", "bob", "--thread", "refund")
    assert (sorted(await listed(rig)), await listed(rig, "bob")) == (["a trip", "copy", "refund"], ["refund"])
    assert await rig.answer("ann", "two", thread_id="copy") == "heard one|two"
    assert await rig.answer("bob", "two", thread_id="refund") == "heard call write it|two"


@pytest.mark.parametrize("is_served", [True, False])
async def test_one_thread_is_deleted_and_then_all(rig, run, is_served):
    service = await rig.start([Gate().tool], **SECTIONS)
    for thread in ("one", "two"):
        await rig.ask("ann", f"{thread}-secret", thread_id=thread, **YEARLY)
        rig.send("ann", f"call write {thread}-secret", thread_id=thread)
        await rig.event("tool_approval_requested", thread_id=thread)
    await until(rig.inbox_is_empty)
    if not is_served:
        await rig.stop(service)

    assert await run("delete", "ann", "--thread", "one", "--yes") == "deleted the thread one of ann\n"
    assert not await traces(rig, "one-secret") and await traces(rig, "two-secret")
    assert {subject.rpartition(".")[2] for subject in await index_of(rig)} == {"ann", "two"}

    assert await run("delete", "ann", "--yes") == "deleted ann\n"
    assert not await traces(rig, "secret") and await run("list") == ""
    assert await index_of(rig) <= {rig.names.index("sender", "ann")}  # the marker


async def test_a_lost_or_wrong_index_is_rebuilt_under_a_running_replica(rig, run, monkeypatch):
    monkeypatch.setattr("natter.bus.index._RECENT_THREADS", 2)
    gate, index, names = Gate(), Index(rig.js, rig.names), rig.names
    gate.open.set()
    await rig.start([gate.tool], **SECTIONS)
    for thread in ("a", "default", "b", "c"):
        await rig.answer("ann", "hello", thread_id=thread)
    waiting = rig.send("ann", "call write it", thread_id="refund")
    call_id = (await rig.event("tool_approval_requested"))["call_id"]
    await rig.ask("bob", "ring", **YEARLY)
    await until(rig.inbox_is_empty)
    before = await index_of(rig), await listed(rig)
    await rig.js.purge(names.index_stream, ">")
    for stale in (names.index("approvals", "eve.default"), names.index("thread", "ann.gone.1")):
        await rig.js.publish(stale, b"{}")

    assert await run("reindex") == "indexed 6 sessions, with 2 timers and 1 waiting approvals\n"

    assert (await index_of(rig), await listed(rig)) == before
    assert [one.call_id async for one in index.approvals()] == [call_id]
    await rig.ask("ann", channel="control", type="approve", call_id=call_id, approved=True, thread_id="refund")
    assert text_of(await rig.reply(waiting)) == "tool said write(it)"
    await rig.answer("ann", "again", thread_id="a")
    assert await listed(rig) == ["a", "refund", "c", "b", "default"]


async def test_an_approval_that_is_decided_during_a_reindex_is_not_listed_again(rig, monkeypatch):
    await rig.start([Gate().tool], **SECTIONS)
    waiting, index = rig.send("ann", "call write it"), Index(rig.js, rig.names)
    call_id, put = (await rig.event("tool_approval_requested"))["call_id"], index.put_approvals

    async def put_too_late(session, approvals):
        if approvals:
            await rig.ask("ann", channel="control", type="approve", call_id=call_id, approved=False)
            await rig.reply(waiting)
        await put(session, approvals)

    monkeypatch.setattr(index, "put_approvals", put_too_late)
    assert (await Reindex(index, 1).run()).approvals == 0
    assert [one async for one in index.approvals()] == []


async def test_mistakes_are_named(rig, run, sessions, tmp_path):  # noqa: F811
    await rig.stop(await rig.start(**SECTIONS))
    await rig.js.publish(rig.names.journal("ann.t.new"), b'{"natter":99}')

    with pytest.raises(NatterError, match="not every session"):
        await run("reindex", "ann")
    with pytest.raises(ConfigError, match="a folder has no threads"):
        await sessions("show", "ann", "--thread", "trip", "--folder", tmp_path)


def test_a_dead_letter_names_its_thread():
    letter = Letter(reason="given up", subject="", timestamp=timestamp(), sender_id="ann", thread_id="trip", body="")
    assert "ann, thread trip" in dead._summary(letter)


async def test_a_running_replica_fires_an_overdue_timer_that_a_reindex_has_stored(rig, run, monkeypatch):
    monkeypatch.setattr("natter.cluster.timers._MINUTE_MS", 1000)
    monkeypatch.setattr("natter.cluster.timers._LEAD_MS", 300)
    await rig.start(**SECTIONS)

    def fired():
        return [one["sender_id"] for one in rig.replies if one.get("cause")]

    await rig.ask("bob", "wake up", channel="control", type="schedule", at=timestamp())
    await until(fired)  # so the replica has listed its timers
    monkeypatch.setattr(Timers, "add", lambda *_: asyncio.sleep(0))  # as if the index had lost it
    await rig.ask("ann", "wake up", channel="control", type="schedule", at=timestamp())
    await run("reindex", "ann")

    await until(lambda: fired() == ["bob", "ann"])


async def test_a_running_replica_says_that_the_index_is_lost_and_makes_it_again(rig, monkeypatch):
    monkeypatch.setattr("natter.runtime.service._RECHECK_INDEX_S", 0.05)
    await rig.start(**SECTIONS)

    with structlog.testing.capture_logs() as logs:
        await rig.js.call(f"STREAM.DELETE.{rig.names.index_stream}", None, Response)
        assert await rig.answer("ann", "hello", thread_id="t") == "heard hello"
    assert "sessions reindex" in next(one["advice"] for one in logs if one["event"] == "index_lost")
