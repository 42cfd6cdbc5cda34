"""A replica is killed, frozen or cut off, and another takes over."""

import asyncio
import contextlib

import structlog.testing

from natter.testing import NatsServer, ToolServer
from tests.faults.audit import audit, journal_items
from tests.faults.fleet import Fleet, Link
from tests.rig import Rig, text_of, until


async def test_after_a_kill_only_calls_without_side_effects_are_repeated(rig, fleet, shop):
    await rig.serve_tools(*shop.tools)
    doomed, _ = await fleet.start(2)
    ann, bob = [await fleet.sender_on(doomed, stem) for stem in ("ann", "bob")]
    sent = {ann: [rig.send(ann, "call buy wine"), rig.send(ann, "later", mode="follow_up")]}
    sent[bob] = [rig.send(bob, "call look wine")]
    await until(lambda: shop.bought and shop.looked)
    doomed.kill()
    shop.open.set()
    assert "outcome unknown" in text_of(await rig.reply(sent[ann][0]))
    assert text_of(await rig.reply(sent[ann][1])) == "heard call buy wine|later"
    assert text_of(await rig.reply(sent[bob][0])) == "tool said saw wine"
    assert (shop.bought, shop.looked) == (["wine"], ["wine", "wine"])
    await until(rig.inbox_is_empty)
    assert not any((await audit(rig.js, rig.names, sent, shop.bought)).values())


async def test_a_frozen_replica_that_wakes_neither_writes_nor_starts_a_tool(rig, fleet, shop):
    """It is frozen while a model answer is on its way to it, and while it waits for a tool server to come back."""
    script, frozen = rig.model.script, asyncio.Event()

    async def answer_once_frozen(request):
        if text_of(request["messages"][-1]) == "call buy late":
            await frozen.wait()
        return script(request)

    rig.model.script = answer_once_frozen
    shop.open.set()
    subject = f"mcp.{rig.prefix}"
    async with ToolServer(rig.nats_url, subject, shop.tools):
        sleeper, other = await fleet.start(2, mcp=[{"name": "shop", "subject": subject}])
    ann, bob = [await fleet.sender_on(sleeper, stem) for stem in ("ann", "bob")]
    sent = {ann: [rig.send(ann, "call buy late")]}
    await until(lambda: rig.model.requests)
    sent[bob] = [rig.send(bob, "call buy retried")]
    await rig.event("tool_execution_start", sender_id=bob)
    await asyncio.sleep(0.2)  # into the pauses between its tries
    sleeper.freeze()
    frozen.set()
    async with ToolServer(rig.nats_url, subject, shop.tools):
        await until(rig.inbox_is_empty)
        journals = [await journal_items(rig.js, rig.names, sender) for sender in sent]
        sleeper.thaw()
        await until(lambda: sleeper.logged("partition_lost"))
        await fleet.spread_over([sleeper, other])
    assert shop.bought == ["late"]
    assert [await journal_items(rig.js, rig.names, sender) for sender in sent] == journals
    assert not any((await audit(rig.js, rig.names, sent, shop.bought)).values())


async def test_a_write_that_the_network_held_up_past_a_takeover_is_refused(tmp_path, shop):
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(NatsServer())
        rig = await stack.enter_async_context(Rig(server.url, "natter"))
        link, script = await stack.enter_async_context(Link([server])), rig.model.script
        fleet = stack.enter_context(Fleet(rig, tmp_path))
        await rig.serve_tools(*shop.tools)
        shop.open.set()
        replicas = [fleet.spawn(nats={"url": link.urls}), fleet.spawn()]
        await fleet.spread_over([await replica.ready() for replica in replicas])

        def stall_and_answer(request):
            link.stall()
            return script(request)

        rig.model.script, ann = stall_and_answer, await fleet.sender_on(replicas[0])
        assert await rig.answer(ann, "call buy wine", id="m1") == "tool said bought wine"
        journal = await journal_items(rig.js, rig.names, ann)
        link.resume()
        await until(lambda: replicas[0].logged("partition_lost"))
        assert await journal_items(rig.js, rig.names, ann) == journal
        assert shop.bought == ["wine"]


async def test_a_replica_that_loses_its_connection_is_not_waited_for_and_comes_back(tmp_path, shop):
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(NatsServer())
        rig = await stack.enter_async_context(Rig(server.url, "natter"))
        link = await stack.enter_async_context(Link([server]))
        fleet = stack.enter_context(Fleet(rig, tmp_path))
        await rig.serve_tools(*shop.tools)
        cut_off, other = fleet.spawn(nats={"url": link.urls}), await rig.start()
        await cut_off.ready()
        await until(lambda: fleet.partitions_of(cut_off))
        await until(lambda: other.ownership.is_steady and cut_off.name in other.ownership.members.present)
        ann = await fleet.sender_on(cut_off)
        sent = {ann: [rig.send(ann, "call buy wine")]}
        await until(lambda: shop.bought)

        with structlog.testing.capture_logs() as logged:
            outage = asyncio.create_task(link.drop(1.5))
            assert "outcome unknown" in text_of(await rig.reply(sent[ann][0]))
        assert [line["other"] for line in logged if line["event"] == "replica_disconnected"] == [cut_off.name]
        shop.open.set()
        await outage
        await until(lambda: cut_off.logged("partition_lost"))
        await until(lambda: fleet.partitions_of(cut_off))
        assert not any((await audit(rig.js, rig.names, sent, shop.bought)).values())


async def test_a_replica_that_has_only_just_started_does_not_wait_for_a_killed_one(rig, fleet, monkeypatch):
    monkeypatch.setattr("natter.cluster.ownership.MEMBER_TTL_S", 3600)  # it stays new, however slow the machine is
    [doomed], new = await fleet.start(1), await rig.start()
    await until(lambda: doomed.name in new.ownership.members.present)
    with structlog.testing.capture_logs() as logged:
        doomed.kill()
        await until(lambda: new.ownership.owned == 19)
    assert [line["other"] for line in logged if line["event"] == "replica_disconnected"] == [doomed.name]
