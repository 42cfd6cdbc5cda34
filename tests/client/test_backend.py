"""One client for many senders, their threads, and an operator's commands."""

import asyncio
import datetime
import json
import os

import pytest

from natter import AgentError, Client, ConfigError, Deferred, NotSent, Reply, events, tool
from natter.agent.errors import JetStreamError
from natter.testing import call
from tests.client.test_client import PNG, collect, shout, streamed_text
from tests.client.test_follow import is_reply, take
from tests.rig import text_of, until


@pytest.fixture
async def backend(rig):
    async with Client(None, rig.nats_url, prefix=rig.prefix, timeout_s=20) as client:
        yield client


@tool
def ticket(value: str) -> Deferred:
    return Deferred(f"Ticket {value} is open.")


async def next_of(stream, kind):
    return await anext(item async for item in stream if isinstance(item, kind))


async def code_of(request):
    with pytest.raises(AgentError) as raised:
        await request
    return raised.value.code


async def test_senders_and_threads_share_a_connection_and_nothing_else(rig, backend):
    await rig.start()
    ann = backend.sender("ann")
    clients = {
        "a": ann,
        "b": ann.thread("wine *.>"),
        "c": ann.thread("food"),
        "d": backend.sender("bob").thread("food"),
    }
    async with clients["b"].follow() as one, ann.follow(all_threads=True) as every:
        streams = [collect(client.stream(text, message_id="same")) for text, client in clients.items()]
        for (text, client), items in zip(clients.items(), await asyncio.gather(*streams), strict=True):
            assert streamed_text(items) == items[-1].text == f"heard {text}"
            assert {(item.sender_id, item.thread_id) for item in items} == {(client.sender_id, client.thread_id)}
        assert {update.item.thread_id for update in await take(one, is_reply)} == {"wine *.>"}
        heard = set()
        await take(every, lambda update: is_reply(update) and (heard.add(update.item.text) or len(heard) == 3))
    assert heard == {"heard a", "heard b", "heard c"}

    async with clients["c"] as food:
        await food.ask("more")
    assert [(await client.stats()).user_messages for client in clients.values()] == [1, 1, 2, 1]
    assert ((await food.state()).thread_id, len((await food.history()).entries)) == ("food", 4)
    assert (await ann.thread("default").ask("again")).text == "heard a|again"

    async def listed(*page):
        return [thread.thread_id for thread in (await food.threads(*page)).threads]

    async def is_up_to_date():
        return await listed() == ["default", "food", "wine *.>"]

    await until(is_up_to_date)
    assert await listed(1, "default") == ["food"]


async def test_a_client_that_names_nobody_or_a_bad_thread_or_is_closed_says_so(backend):
    with pytest.raises(ConfigError, match="names no sender"):
        await backend.ask("hello")
    for bad in ("", "x" * 257, "\ud800"):
        with pytest.raises(ConfigError, match="thread_id"):
            backend.sender("ann").thread(bad)
    food = backend.sender("ann").thread("food")
    for bad in ({"id": ""}, {"id": "x" * 257}, {"id": True}, {"thread_id": "wine"}):
        assert await code_of(food.ask_json({"content": "hello"} | bad)) == "invalid_message"
    await backend.close()
    with pytest.raises(NotSent, match="not connected"):
        await food.ask("hello")


async def test_delete_erases_a_named_thread_with_its_uploads_and_otherwise_everything(rig, backend):
    await rig.start()
    ann = backend.sender("ann")
    threads = [ann.thread(name) for name in ("default", "a/b", "a")]
    for thread in threads:
        await thread.ask("look", images=[PNG + os.urandom(600_000)])

    async def left():
        objects = await rig.js.subjects(f"OBJ_{rig.names.files_bucket}", f"$O.{rig.names.files_bucket}.M.>")
        return [bool((await thread.history()).entries) for thread in threads], len(objects)

    await threads[2].delete()
    assert await left() == ([True, True, False], 2)
    await threads[0].delete()
    assert await left() == ([False, True, False], 1)
    await ann.delete()
    assert await left() == ([False, False, False], 0)


async def test_ready_json_is_answered_with_the_json_on_nats_and_with_cursors(rig, backend, monkeypatch):
    monkeypatch.setattr("natter.client.follow._STORE_WAIT_S", 0.5)
    await rig.start()
    food, message = backend.sender("ann").thread("food"), {"id": 7, "content": [{"type": "text", "text": "hi"}]}
    updates = await collect(food.stream_json(message))
    kept = [update for update in updates if update.cursor]
    assert streamed_text(update.item for update in updates) == "heard hi"
    assert json.loads(kept[-1].data) | {"_subject": rig.names.reply("ann")} == await rig.reply("7")
    assert await take(food.follow(kept[0].cursor), is_reply) == kept[1:]
    assert [update.data for update in await collect(food.stream_json(message))] == [kept[-1].data]
    assert (await food.ask_json({"type": "nonsense"})).item.error.code == "invalid_message"
    assert (await food.command("name", name="Dinner")).status == "ok"


async def test_a_call_that_waits_is_found_by_a_later_stream_and_resolved_by_an_operator(rig, backend):
    await rig.start(python_tools=[ticket])
    ann, desk = backend.sender("ann").thread("t"), backend.sender("ann", operator=True).thread("t")
    await ann.send("call ticket 7", message_id="m1")
    published = await rig.event("tool_call_waiting")
    await until(rig.inbox_is_empty)

    stream = ann.stream("call ticket 7", message_id="m1")
    waiting = await next_of(stream, events.ToolCallWaiting)
    for field in ("call_id", "thread_id", "run_id", "waits_for", "expires_at", "note"):
        assert getattr(waiting, field) == published[field]
    assert await code_of(ann.resolve(waiting.call_id, "forged"))
    await desk.resolve(waiting.call_id, "shipped")
    *rest, reply = await collect(stream)
    assert streamed_text(rest) == reply.text == "tool said shipped"
    assert not any(isinstance(item, events.ToolCallWaiting) for item in rest)


async def test_a_frontend_runs_its_own_tool(rig, backend):
    rig.model.script = [call("locate", {}), "You are there."]
    await rig.start(agent={"client_tools": True})
    ann = backend.sender("ann")
    stream = ann.stream("where am I?", client_tools=[{"name": "locate", "parameters": {"type": "object"}}])
    await ann.resolve((await next_of(stream, events.ToolCallWaiting)).call_id, "Turin")
    assert (await collect(stream))[-1].text == "You are there."
    assert text_of(rig.model.requests[-1]["messages"][-1]) == "Turin"


async def test_an_operator_corrects_a_call_even_when_the_inbox_is_full(rig, backend):
    await rig.start(python_tools=[shout], tools={"operator_approval": ["shout"]}, nats={"inbox_max_bytes": 2000})
    ann, desk = backend.sender("ann"), backend.sender("ann", operator=True)
    stream = ann.stream("call shout wrong")
    question = await next_of(stream, events.ToolApprovalRequested)
    assert await code_of(ann.approve(question.call_id))
    with pytest.raises(JetStreamError, match="maximum bytes"):
        await desk.send_json({"type": "abort", "padding": "x" * 2000})

    fields = {"call_id": question.call_id, "approved": True, "arguments": {"value": "right"}, "by": "desk-2"}
    await desk.command("approve", padding="x" * 2000, **fields)
    assert (await next_of(stream, events.ToolApprovalResolved)).by == "desk-2"
    assert "RIGHT" in (await next_of(stream, Reply)).text

    stream = ann.stream("call shout wrong")
    question = await next_of(stream, events.ToolApprovalRequested)
    await desk.approve(question.call_id, arguments={"value": "better"}, by="desk-3")
    assert (await next_of(stream, events.ToolApprovalResolved)).by == "desk-3"
    assert "BETTER" in (await next_of(stream, Reply)).text


async def test_an_operator_takes_over_and_schedules_and_the_sender_hears_of_it(rig):
    await rig.start()
    async with Client("ann", rig.nats_url, prefix=rig.prefix, operator=True) as operator:
        desk, ann = operator.thread("t"), operator.sender("ann", operator=False).thread("t")
        assert await code_of(ann.pause()) == "invalid_message"
        await desk.pause()
        assert (await desk.ask("anyone?")).stop_reason == "paused"
        await desk.schedule("weekly", cron="0 9 * * 1", timezone="Europe/Rome", schedule_id="s1")
        assert [(one.schedule_id, one.timezone) for one in (await ann.schedules()).schedules] == [("s1", "Europe/Rome")]
        await desk.unschedule("s1")
        assert (await ann.schedules()).schedules == []

        def is_unasked(update):
            return is_reply(update) and update.item.cause

        async with ann.follow() as follower:
            await desk.append("assistant", "A person here.", by="desk-2")
            assert (await take(follower, is_unasked))[-1].item.text == "A person here."
        async with ann.listen() as feed:
            await desk.unpause()
            made = await desk.schedule("wake up", at=datetime.datetime.now(datetime.UTC))
            cause = (await take(feed, is_unasked))[-1].item.cause
        assert (cause.type, cause.id) == ("schedule", made.result["schedule_id"])
