"""NATS is not up yet, restarts, comes back empty, or loses a server."""

import asyncio
import contextlib
import json
import shutil

from natter.bus.jetstream import with_retries
from natter.bus.streams import read_inbox
from natter.testing import NatsServer
from tests.faults.audit import audit, journal_items, stored_replies
from tests.faults.fleet import PATIENCE_S, Fleet, nats_servers, sender_in
from tests.rig import Rig, text_of, until


async def stored_answer(rig, sender, content):
    """Sent with a receipt and read from the outbox, as a frontend does that may lose its connection."""
    await with_retries(rig.js.publish, rig.names.chat(sender), json.dumps({"id": content, "content": content}).encode())

    async def reply():
        await asyncio.sleep(0.05)
        replies = await stored_replies(rig.js, rig.names, sender)
        return next((one for one in replies if content in one["in_reply_to"]), None)

    return text_of(await until(reply, PATIENCE_S))


async def test_a_replica_waits_for_nats_and_goes_on_after_it_restarts(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(NatsServer())
        rig = await stack.enter_async_context(Rig(server.url, "natter"))
        server.kill()
        replica = stack.enter_context(Fleet(rig, tmp_path)).spawn()
        await replica.until_status("/readyz", 503)
        await until(lambda: replica.logged("nats_error"))
        await asyncio.to_thread(server.start)
        await replica.ready()
        assert await stored_answer(rig, "ann", "one") == "heard one"

        script = rig.model.script

        def answer_in_an_outage(request):
            server.kill()
            rig.model.script = script
            return script(request)

        rig.model.script = answer_in_an_outage
        answering = asyncio.create_task(stored_answer(rig, "ann", "two"))
        await replica.until_status("/readyz", 503)
        assert await replica.status_of("/healthz") == 200
        await asyncio.to_thread(server.start)
        assert await answering == "heard one|two"
        assert not any((await audit(rig.js, rig.names, {"ann": ["one", "two"]}, [])).values())


async def test_replicas_start_afresh_and_agree_when_nats_comes_back_empty(tmp_path):
    """One of them sleeps through the outage, and finds the streams already made anew."""
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(NatsServer())
        rig = await stack.enter_async_context(Rig(server.url, "natter"))
        fleet = stack.enter_context(Fleet(rig, tmp_path))
        awake, asleep = await fleet.start(2)
        ann = await fleet.sender_on(awake)
        assert await stored_answer(rig, ann, "before") == "heard before"
        asleep.freeze()
        server.kill()
        shutil.rmtree(server.folder / "jetstream")
        await asyncio.to_thread(server.start)
        assert await stored_answer(rig, ann, "after") == "heard after"

        asleep.thaw()
        await fleet.spread_over([awake, asleep])
        bob = await fleet.sender_on(asleep, "bob")
        replies = await rig.collect(rig.names.reply(bob))
        sequence = await rig.js.publish(rig.names.chat(bob), b"no ID of its own")
        await until(lambda: replies)
        assert await stored_answer(rig, bob, "more") == "heard no ID of its own|more"
        joined = next(item for item in await journal_items(rig.js, rig.names, bob) if item.type == "joined")
        assert joined.input_id == (await read_inbox(rig.js, rig.names)).digest(sequence, joined.arrived)


async def test_a_cluster_of_three_serves_every_partition_with_one_server_lost(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        servers = await stack.enter_async_context(nats_servers(3))
        rig = await stack.enter_async_context(Rig([server.url for server in servers], "natter"))
        fleet = stack.enter_context(Fleet(rig, tmp_path))
        await fleet.start(1, nats={"url": rig.nats_url, "stream_replicas": 3, "partitions": 3})
        senders = [sender_in(partition, "ann", 3) for partition in range(3)]
        for sender in senders:
            assert await stored_answer(rig, sender, "one") == "heard one"
        info = await rig.connection.request(f"$JS.API.STREAM.INFO.{rig.names.journal_stream}", timeout_s=20)
        leader = json.loads(info.data)["cluster"]["leader"]
        next(server for server in servers if leader in (server.folder / "nats.conf").read_text()).kill()
        for sender in senders:
            assert await stored_answer(rig, sender, "two") == "heard one|two"
        assert not any((await audit(rig.js, rig.names, dict.fromkeys(senders, ("one", "two")), [])).values())
