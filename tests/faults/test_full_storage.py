"""A full inbox, and a full store: an account's quota or the server's own limit."""

import asyncio
import contextlib
import time

import pytest
import structlog

from natter import Client
from natter.agent.errors import AgentError, JetStreamError
from natter.bus.jetstream import Response
from natter.bus.storage import StorageFull, is_reserve_spent
from natter.cluster.status import read_status
from natter.protocol.parser import REPLY_TO_HEADER
from natter.protocol.subjects import partition_of, to_token
from natter.runtime.observability.gauges import sample_storage, sample_unanswered
from natter.runtime.store import JetStreamStore
from natter.testing import NatsServer
from tests.agents import Gate, look
from tests.faults.audit import stored_replies
from tests.rig import Rig, text_of, until
from tests.security.support import INBOXES, connected, replica, shipped_server

QUOTA = "accounts { A { jetstream { max_file: 4MB }, users: [{user: a, password: a}] } }\nno_auth_user: a"
SMALL = {"nats": {"partitions": 2, "inbox_max_bytes": 256 << 10}, "llm": {"context_window": 1_000_000}}
LONG = "wine " * 20_000


@contextlib.asynccontextmanager
async def limited(limit):
    server = NatsServer(config=QUOTA) if limit == "account" else NatsServer(jetstream=False)
    if limit == "server":
        with (server.folder / "nats.conf").open("a") as config:
            config.write(f'jetstream {{ store_dir: "{server.folder}", max_file_store: 4MB }}')
    with server:
        async with Rig(server.url, "natter") as rig:
            await rig.js.call("STREAM.CREATE.OTHER", {"name": "OTHER", "subjects": ["other"]}, Response)
            yield rig


@pytest.fixture(params=["account", "server"])
async def small(request):
    async with limited(request.param) as rig:
        yield rig


async def fill(rig):
    """Another application takes all the room that there is."""
    for size in (50_000, 1000, 0):
        with contextlib.suppress(JetStreamError):
            while True:
                await rig.js.publish("other", bytes(size))


async def exhaust(rig, service):
    """It also takes whatever natter frees, until there is no room for a heartbeat."""

    async def is_exhausted():
        await fill(rig)
        return service.storage.is_exhausted

    await until(is_exhausted)


async def fill_inbox(rig, token):
    """With follow-ups, the last of which are shorter than any command."""
    for size in (2000, 400, 1):
        with contextlib.suppress(JetStreamError):
            while True:
                await rig.js.publish(rig.names.chat(token), b'{"mode":"follow_up","text":"%s"}' % (b"x" * size))


async def park(rig, sender):
    message_id = rig.send(sender, "call look x")
    return message_id, (await rig.event("tool_approval_requested", sender_id=sender))["call_id"]


async def times_answered(rig, sender, input_id):
    return sum(input_id in reply["in_reply_to"] for reply in await stored_replies(rig.js, rig.names, sender))


async def test_the_partition_is_the_one_that_nats_computes(rig):
    await rig.stop(await rig.start(nats={"partitions": 7}))
    tokens = [to_token(sender) for sender in ("ann", "bob@example.com", "ü", "x" * 256, *"0123456789")]
    for token in tokens:
        await rig.js.publish(rig.names.chat(token), b"hello")
    stored = await rig.js.subjects(rig.names.inbox_stream, ">")
    assert set(stored) == {f"{rig.prefix}.in.{partition_of(token, 7)}.chat.{token}" for token in tokens}


async def test_commands_pass_a_full_inbox_to_whichever_replica_owns_the_sender(rig):
    sections = {"nats": {"partitions": 2, "inbox_max_bytes": 12_000}, "tools": {"approval": ["look"]}}
    services = [await rig.start([look], **sections) for _ in range(2)]
    await until(lambda: all(any(map(service.ownership.serves, (0, 1))) for service in services))
    parked = {sender: await park(rig, sender) for sender in ("ann", "bob", "cat", "dan", "eve")}

    async with Client("ann", rig.nats_url, prefix=rig.prefix) as ann:
        await fill_inbox(rig, "eve")
        with pytest.raises(JetStreamError, match="maximum bytes"):
            await ann.reset()
        assert (await ann.approve(parked["ann"][1])).result["approved"]
    assert text_of(await rig.reply(parked["ann"][0])) == "tool said look(x)"

    await fill_inbox(rig, "eve")
    first = await rig.api("ask", "bob", id="stop", type="abort")
    assert first["result"] == {"aborted": [parked["bob"][0]]}
    for _ in range(6):  # either replica may get it
        await fill_inbox(rig, "eve")
        assert await rig.api("ask", "bob", id="stop", type="abort") == first
    assert await times_answered(rig, "bob", "stop") == 1

    store = JetStreamStore(rig.js, rig.names)
    await store.delete("cat")
    assert (await rig.reply(parked["cat"][0]))["status"] == "aborted"
    assert "cat" not in await store.list()


async def test_the_way_past_the_inbox_gives_a_sender_no_more_rights(rig):
    sections = {"tools": {"approval": ["look"]}, "agent": {"chat_commands": ["abort", "reset"]}}
    service = await rig.start([look], nats={"inbox_max_bytes": 8000}, **sections)
    message_id, call_id = await park(rig, "ann")
    await fill_inbox(rig, "ann")
    approve = {"type": "approve", "call_id": call_id, "approved": True}

    assert (await rig.api("ask", "ann", **approve))["error"]["code"] == "busy"
    rig.publish("direct.chat.ann", {"id": "own"} | approve)
    rig.publish("direct.chat.ann", {"id": "text", "content": "hello"})
    rig.publish("direct.chat.ann", {"id": "reset", "type": "reset"})
    rig.publish("direct.chat.synadia%3Ax", {"id": "reserved", "type": "abort"})
    rig.publish("direct.control.ann", {"id": "astray"} | approve, {REPLY_TO_HEADER: "elsewhere"})
    rig.publish("direct.control.ann", {"id": "operator"} | approve)

    assert (await rig.reply("operator"))["status"] == "ok"
    await rig.reply(message_id)
    answered = {one for reply in rig.replies for one in reply["in_reply_to"]}
    assert answered.isdisjoint({"own", "text", "reset", "reserved", "astray"})
    assert list(service.sessions.actors) == ["ann"]


async def test_a_direct_delete_loses_no_input_that_was_not_pulled_yet(rig):
    gate = Gate()
    service = await rig.start([gate.tool], nats={"partitions": 1}, limits={"input_bytes": 1})
    await rig.answer("ann", "secret")
    rig.send("bob", "call write x")
    await until(lambda: gate.running)
    rig.send("bob", "uses up the pull that is under way")
    waiting = rig.send("ann", "later")
    await rig.connection.flush()

    rig.publish("direct.chat.ann", {"id": "erase", "type": "delete"})

    assert (await rig.reply("erase"))["status"] == "ok"
    assert service.sessions.actors["ann"].unanswered_since is None
    gate.open.set()
    assert text_of(await rig.reply(waiting)) == "heard later"


async def test_a_full_store_finishes_runs_refuses_messages_and_recovers(small):
    rig, gate = small, Gate()
    service = await rig.start([gate.tool, look], tools={"approval": ["look"]}, **SMALL)
    running, (parked, call_id) = rig.send("ann", "call write x"), await park(rig, "bob")
    await until(lambda: gate.running)
    assert (await read_status(rig.js, rig.names)).storage == "ok"

    with structlog.testing.capture_logs() as logs:
        await fill(rig)
        gate.open.set()
        assert text_of(await rig.reply(running)) == "tool said write(x)"
        refused = await rig.api("ask", "cat", id="again", content="hello")
        assert refused["error"]["code"] == "busy" and "storage" in refused["error"]["message"]
        assert (await rig.ask("bob", type="approve", call_id=call_id, approved=True))["status"] == "ok"
        assert text_of(await rig.reply(parked)) == "tool said look(x)"
        assert "natter_storage_full 1.0" in (await rig.get(service, "/metrics"))[1]
        assert (await read_status(rig.js, rig.names)).storage == "full"
        assert service.why_not_ready() is None

        await rig.js.purge("OTHER", "other")
        assert await rig.answer("cat", "hello", id="other") == "heard hello"

    events = [line["event"] for line in logs if line["event"] in ("storage_full", "storage_recovered")]
    assert events == ["storage_full", "storage_recovered"]
    assert (await read_status(rig.js, rig.names)).storage == "ok"
    assert gate.started == ["x"] and await times_answered(rig, "ann", running) == 1
    assert await JetStreamStore(rig.js, rig.names).list() == ["ann", "bob", "cat"]


async def test_with_no_room_at_all_a_senders_delete_goes_first_and_frees_the_others(small):
    rig, gate = small, Gate()
    service = await rig.start([gate.tool], **SMALL)
    for _ in range(3):
        await rig.answer("ann", LONG)
    stuck = {sender: rig.send(sender, f"call write {sender}") for sender in ("ann", "bob")}
    await until(lambda: gate.running == 2)
    await exhaust(rig, service)
    gate.open.set()

    async with Client("ann", rig.nats_url, prefix=rig.prefix) as ann:
        with pytest.raises(JetStreamError, match="storage of NATS is full"):
            await ann.send(LONG)
        assert "storage" in (await rig.api("ask", "cat", content=LONG))["error"]["message"]
        await ann.delete()

    assert (await rig.reply(stuck["ann"]))["status"] == "aborted"
    assert text_of(await rig.reply(stuck["bob"])) == "tool said write(bob)"
    await until(lambda: not service.storage.is_full)
    assert await rig.answer("ann", "hello") == "heard hello"
    assert sorted(gate.started) == ["ann", "bob"] and await times_answered(rig, "bob", stuck["bob"]) == 1


async def test_with_no_room_and_no_replica_an_operator_can_still_delete(small):
    rig = small
    service = await rig.start(**SMALL)
    await rig.answer("ann", LONG)
    exported = await (store := JetStreamStore(rig.js, rig.names)).export_jsonl("ann")
    await rig.stop(service)
    await fill(rig)

    with pytest.raises(StorageFull, match="storage of NATS is full"):
        await store.import_jsonl(exported, "copy")
    await store.delete("ann")

    assert await store.list() == []
    assert await rig.js.subjects(rig.names.outbox_stream, ">") == {}


async def test_a_replica_that_starts_with_no_room_for_a_heartbeat_still_deletes(monkeypatch):
    monkeypatch.setattr("natter.runtime.direct._OWNER_WAIT_S", 0)
    async with limited("account") as rig:
        service = await rig.start(**SMALL)
        for _ in range(3):
            await rig.answer("ann", LONG)
        await rig.stop(service)
        await rig.js.purge(rig.names.journal_stream, rig.names.reserve)
        await rig.js.purge(f"KV_{rig.names.members_bucket}", ">")
        await fill(rig)
        service = await rig.start(wait=False, **SMALL)
        await until(lambda: service.why_not_ready() == "the storage of NATS is full")

        async with Client("ann", rig.nats_url, prefix=rig.prefix) as ann:
            with pytest.raises(AgentError, match="storage"):
                await ann.abort()
            await ann.delete()
            assert await rig.answer("ann", "hello") == "heard hello"
        assert not await is_reserve_spent(rig.js, rig.names)


async def test_a_quota_that_is_nearly_reached_shows():
    async with limited("account") as rig:
        service = await rig.start(**SMALL)
        parts = service.sessions._replica
        assert await sample_storage(parts) == {}
        for _ in range(7):
            await rig.js.publish("other", bytes(500_000))

        assert (await sample_storage(parts))["storage_nearly_full"]["limit_bytes"] == 4 << 20
        assert service.metrics.registry.get_sample_value("natter_storage_used_bytes") > 3_500_000
        assert (await read_status(rig.js, rig.names)).storage == "nearly_full"
        assert await rig.answer("ann", "hello") == "heard hello"


async def test_unanswered_input_shows_but_not_the_wait_for_an_approval(rig, monkeypatch):
    monkeypatch.setattr("natter.runtime.observability.gauges._BACKLOG_EVERY_S", 0.01)
    monkeypatch.setattr("natter.runtime.observability.gauges._OVERDUE_S", 0)
    gate = Gate()
    service = await rig.start([gate.tool], tools={"approval": ["write"]})

    def age_s():
        return service.metrics.registry.get_sample_value("natter_unanswered_age_seconds")

    message_id = rig.send("ann", "call write x")
    asked = await rig.event("tool_approval_requested")
    await asyncio.sleep(0.2)
    assert age_s() == 0
    approved_at = time.time()
    await rig.ask("ann", type="approve", call_id=asked["call_id"], approved=True)
    await until(lambda: gate.running)

    assert 0 < age_s() <= time.time() - approved_at
    warnings = sample_unanswered(service.sessions._replica, service.sessions)
    assert warnings["input_unanswered"]["session_id"] == "ann"

    async def status_has_it():
        return (await read_status(rig.js, rig.names)).oldest_unanswered_s > 0

    await until(status_has_it)
    gate.open.set()
    await rig.reply(message_id)
    await until(lambda: age_s() == 0)


@pytest.mark.parametrize("may_go_direct", [True, False])
async def test_a_sender_gets_past_a_full_inbox_with_or_without_the_direct_subject(monkeypatch, scripted, may_go_direct):
    def login(user):
        return {"url": server.url, "user": user, "password": f"of-{user}", "inbox_prefix": INBOXES[user]}

    gate, server = asyncio.Event(), shipped_server(monkeypatch)
    scripted.script = lambda _: gate.wait()
    if not may_go_direct:
        permissions = server.folder / "service.conf"
        permissions.write_text(permissions.read_text().replace('"natter.direct.*.*"', ""))
    with server:
        async with (
            replica(scripted, login("natter") | {"inbox_max_bytes": 1000}),
            connected(login("ann")) as connection,
            Client("ann", connection) as ann,
        ):
            first = await ann.send("hello")
            await until(lambda: scripted.requests)
            with pytest.raises(JetStreamError, match="maximum bytes"):
                for number in range(50):
                    await ann.send("x", message_id=str(number))
            assert first in (await ann.abort()).result["aborted"]
        assert ("Violation" in (server.folder / "nats.log").read_text()) != may_go_direct
