import asyncio
import json

import pytest

from natter import ToolContext, tool
from natter.testing import say
from tests.agents import Gate
from tests.faults.audit import stored, stored_replies
from tests.rig import text_of, until

ONE = {"partitions": 1}


async def listed(rig, **page):
    answer = await rig.api("threads", "ann", **page)
    return [one["thread_id"] for one in answer["threads"]], answer["has_more"]


async def test_each_thread_is_a_session_of_its_own(rig):
    @tool
    async def where(value: str, context: ToolContext):
        """Says which thread it is."""
        return context.thread_id

    await rig.serve_tools(where)
    await rig.start()
    odd = "trip. *> é"
    assert await rig.answer("ann", "one", id="m1") == "heard one"
    rig.replies.clear()
    assert await rig.answer("ann", "two", id="m1", thread_id=odd) == "heard two"
    assert await rig.answer("ann", "three", thread_id="default") == "heard one|three"
    assert await rig.answer("ann", "call where x", thread_id=7) == "tool said 7"
    await rig.ask("ann", type="name", name="Alps", thread_id=odd)

    assert [reply.get("thread_id") for reply in rig.replies] == [odd, None, "7", odd]
    assert {one.get("thread_id") for one in rig.events + rig.deltas} == {None, odd, "7"}
    assert (await rig.api("state", "ann", thread_id=odd))["name"] == "Alps"
    assert len((await rig.api("history", "ann", thread_id=odd))["entries"]) == 3
    assert (await rig.api("stats", "ann"))["user_messages"] == 2
    assert (await rig.api("threads", "ann"))["threads"][0]["name"] == "Alps"


@pytest.mark.parametrize("thread_id", ["", "x" * 257, ["a"]])
async def test_a_bad_thread_id_is_refused(rig, thread_id):
    await rig.start(nats=ONE)
    assert "thread_id" in (await rig.ask("ann", "hello", thread_id=thread_id))["error"]["message"]
    assert "thread_id" in (await rig.api("state", "ann", thread_id=thread_id))["error"]["message"]


async def test_the_list_is_paged_newest_first_through_old_threads_that_come_back(rig, monkeypatch):
    monkeypatch.setattr("natter.bus.index._RECENT_THREADS", 3)
    service = await rig.start(nats=ONE)
    for thread in ["a", "b", "default", "c", "d", "e", "f", "b", "g"]:
        await rig.answer("ann", "hello", thread_id=thread)
        await asyncio.sleep(0.002)  # the times have milliseconds
    await rig.ask("ann", type="delete", thread_id="d")
    await rig.ask("ann", type="delete", thread_id="g")
    await rig.crash(service, forget=True)
    await rig.start(nats=ONE, limits={"threads": 5})

    assert await listed(rig) == (["b", "f", "e", "c", "default", "a"], False)
    assert await listed(rig, limit=2) == (["b", "f"], True)
    assert await listed(rig, limit=3, before="f") == (["e", "c", "default"], True)
    assert await listed(rig, before="default") == (["a"], False)
    assert (await rig.api("threads", "ann", before="d"))["error"]["code"] == "not_found"
    assert "limits.threads" in (await rig.ask("ann", "hello", thread_id="h"))["error"]["message"]
    assert await rig.answer("ann", "again", thread_id="a") == "heard hello|again"


async def test_threads_run_side_by_side_up_to_the_limit(rig):
    gate = Gate()
    await rig.start(python_tools=[gate.tool], limits={"running_threads": 2})
    sent = [rig.send("ann", f"call write {thread}", thread_id=thread) for thread in "abcd"]
    await until(lambda: len(gate.started) == 2)
    assert (await rig.ask("ann", type="abort", thread_id="d"))["result"] == {"aborted": [sent[3]]}
    assert await rig.answer("bob", "hello") == "heard hello"
    assert [one["running"] for one in (await rig.api("threads", "ann"))["threads"]].count(True) == 2

    gate.open.set()
    assert [(await rig.reply(one))["status"] for one in sent] == ["ok", "ok", "ok", "aborted"]
    assert gate.most_at_once == 2


async def test_the_daily_budget_counts_all_threads_also_after_one_is_deleted(rig):
    rig.model.script = lambda _: say("ok", input_tokens=400, output_tokens=0)
    service = await rig.start(nats=ONE, budget={"daily_tokens": 1000})
    for thread in ("default", "a", "b"):
        await rig.answer("ann", "hello", thread_id=thread)
    await rig.ask("ann", type="delete", thread_id="a")
    await rig.crash(service, forget=True)
    await rig.start(nats=ONE, budget={"daily_tokens": 1000})

    for thread in ("default", "a", "new"):
        assert (await rig.ask("ann", "hello", thread_id=thread))["error"]["code"] == "budget_exceeded"
    await rig.answer("bob", "hello", thread_id="a")


async def test_deleting_one_thread_leaves_the_others_and_their_output(rig):
    await rig.start()
    for thread in ("default", "a", "b"):
        await rig.answer("ann", f"secret-{thread}", thread_id=thread)
        await rig.ask("ann", channel="control", type="schedule", content="x", cron="0 0 1 1 *", thread_id=thread)
    for thread in ("default", "a"):
        await rig.ask("ann", type="delete", thread_id=thread)

    names = rig.names
    kept = [one for stream in (names.journal_stream, names.outbox_stream) for one in await stored(rig.js, stream, ">")]
    text = b"".join(one.data for one in kept)
    assert b"secret-b" in text and b"secret-a" not in text and b"secret-default" not in text
    [timer] = await rig.js.subjects(names.index_stream, names.index("timer", ">"))
    assert timer.endswith(".ann.b") and await listed(rig) == (["b"], False)


async def test_deleting_a_sender_answers_what_waits_in_any_thread_and_erases_them_all(rig):
    gate = Gate()
    settings = {"python_tools": [gate.tool], "nats": ONE}
    service = await rig.start(**settings, tools={"approval": ["write"]})
    parked = rig.send("ann", "call write secret", thread_id="parked")
    await rig.event("tool_approval_requested")
    await until(rig.inbox_is_empty)
    await rig.crash(service, forget=True)
    await rig.start(**settings)
    running = rig.send("ann", "call write secret", thread_id="running")
    await until(lambda: gate.started)

    deleted, after = rig.send("ann", type="delete"), rig.send("ann", "fresh", thread_id="running")

    assert [(await rig.reply(one))["status"] for one in (parked, running, deleted)] == ["aborted", "aborted", "ok"]
    assert text_of(await rig.reply(after)) == "heard fresh" and await listed(rig) == (["running"], False)
    for stream in (rig.names.journal_stream, rig.names.outbox_stream, rig.names.index_stream):
        left = await stored(rig.js, stream, ">")
        assert not [one for one in left if b"secret" in one.data or "parked" in one.subject]
    assert len(await stored_replies(rig.js, rig.names, "ann")) == 2


async def test_a_thread_that_cannot_be_read_does_not_disturb_the_others(rig):
    gate = Gate()
    await rig.start(python_tools=[gate.tool])
    running = rig.send("ann", "call write x", thread_id="good")
    await until(lambda: gate.started)
    await rig.js.publish(rig.names.journal("ann.t.bad"), json.dumps({"natter": 99}, separators=",:").encode())

    assert "newer natter" in (await rig.ask("ann", "hello", thread_id="bad"))["error"]["message"]
    gate.open.set()
    assert text_of(await rig.reply(running)) == "tool said write(x)" and rig.dead[0]["thread_id"] == "bad"
