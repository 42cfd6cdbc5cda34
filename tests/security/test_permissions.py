"""The files in deploy/nats, as they are shipped."""

import asyncio
import contextlib
import json
import re

import pytest

from natter import Client
from natter.agent.errors import NotSent
from natter.agent.events import ToolExecutionUpdate
from natter.bus.jetstream import JetStream
from natter.protocol.subjects import Names
from natter.runtime.doctor import check_surroundings
from natter.runtime.store import JetStreamStore
from tests.cli.program import natter
from tests.client.test_follow import is_reply, take
from tests.rig import until
from tests.security.support import INBOXES, Cellar, connected, replica, shipped_server

LARGE_IMAGE = b"\x89PNG\r\n\x1a\n" + bytes(600_000)
MCP = [{"name": "cellar", "subject": "mcp.cellar"}]


class Site:
    def __init__(self, server, model, stack):
        self.server, self.model, self._stack = server, model, stack

    def login(self, user):
        return {"url": self.server.url, "user": user, "password": f"of-{user}", "inbox_prefix": INBOXES[user]}

    def replica(self):
        return replica(self.model, self.login("natter"), mcp=MCP)

    async def connect(self, user):
        return await self._stack.enter_async_context(connected(self.login(user)))

    async def client(self, user, sender):
        return await self._stack.enter_async_context(Client(sender, await self.connect(user), timeout_s=30))

    def violations(self):
        return re.findall(r".*Violation.*", (self.server.folder / "nats.log").read_text())


@pytest.fixture
async def site(monkeypatch, scripted):
    async with contextlib.AsyncExitStack() as stack:
        site = Site(stack.enter_context(shipped_server(monkeypatch)), scripted, stack)
        site.cellar = await stack.enter_async_context(Cellar().serving(await site.connect("cellar"), "mcp.cellar"))
        yield site


async def listen(connection, subject):
    heard = []

    async def keep(message):
        heard.append(message)

    await connection.subscribe(subject, keep)
    await connection.flush()
    return heard


async def assert_denied(connection, *, publish=(), subscribe=()):
    for subject in [*publish, *subscribe]:
        connection.last_error = None
        if subject in publish:
            connection.publish(subject, b"{}")
        else:
            await listen(connection, subject)
        complaint = str(await until(lambda: connection.last_error))
        assert "permissions violation" in complaint
        assert subject.lower() in complaint


async def test_the_whole_service_works_without_one_refusal(site):
    ann, bob, backend = (
        await site.client("ann", "ann"),
        await site.client("backend", "bob"),
        await site.connect("backend"),
    )
    async with site.replica():
        items = [item async for item in ann.stream("call look wine")]
        assert items[-1].text == "tool said found wine"
        assert any(isinstance(item, ToolExecutionUpdate) for item in items)
        assert len((await ann.history()).entries) >= 4
        assert (await ann.stats()).tool_results == 1

        await ann.send("call look forever")
        await until(lambda: len(site.cellar.metas) == 2)
        assert (await ann.state()).running
        assert (await ann.abort()).result["aborted"]

        assert (await bob.ask("see", images=[LARGE_IMAGE])).status == "ok"
        assert "image_url" in str(site.model.requests[-1])
        assert b"heard see|asked" in (await backend.request("natter.api.ask.bob", b"asked", timeout_s=20)).data
        replies, dead = await listen(backend, "natter.reply.*"), await listen(backend, "natter.dead")
        backend.publish("natter.chat", b'{"sender_id": "eve@example.com", "content": "routed"}')
        backend.publish("natter.control.eve@example.com", b'{"type": "name", "name": "Eve"}')
        backend.publish("natter.chat", b"from nobody")
        await until(lambda: dead and len([one for one in replies if "eve" in one.subject]) == 2)

        login = {f"NATTER_NATS__{key.upper()}": value for key, value in site.login("natter").items()}
        async with (
            natter("status", **login) as status,
            natter("dead", "replay", "1", "--sender=eve", **login) as replay,
        ):
            assert (await status.finish(), await replay.finish()) == (0, 0), status.output + replay.output

        await bob.delete()
        assert (await bob.stats()).messages == 0
        await ann.reset()
        assert (await ann.ask("before")).text == "heard before"
    async with site.replica() as successor:
        assert (await ann.ask("after")).text == "heard before|after"
        findings = [finding async for finding in check_surroundings(successor.config, 20)]
        assert [finding for finding in findings if finding.advice or finding.skipped] == []
        successor.stop()
        await until(lambda: successor.connection.client.is_closed)
    assert site.violations() == []


async def test_a_backend_may_follow_from_a_cursor_and_a_single_user_only_listen(site):
    ann, backend = await site.client("ann", "ann"), await site.client("backend", "ann")
    async with site.replica(), ann.thread("t").listen() as feed:
        first, *_, reply = [update async for update in backend.thread("t").stream_json({"content": "hello"})]
        assert (await take(backend.thread("t").follow(first.cursor), is_reply))[-1] == reply
        assert (await take(feed, is_reply))[-1].data == reply.data
        assert site.violations() == []
        with pytest.raises(NotSent, match=r"no permission for .*NATTER_OUTBOX"):
            await take(ann.follow(), is_reply)


async def test_a_session_is_copied_and_deleted_with_no_replica_and_the_rest_expires(site):
    ann, login = await site.client("ann", "ann"), site.login("natter")
    async with site.replica() as service:
        await ann.ask("hello")
        service.stop()
        await until(lambda: service.connection.client.is_closed)
    store = JetStreamStore(JetStream(await site.connect("natter")), Names())

    await store.fork("ann", "copy")
    deleting = asyncio.create_task(store.delete("ann"))
    await until(lambda: deleting.done() or site.violations())
    assert site.violations() == []
    await deleting
    assert await store.list() == ["copy"]

    async def is_empty():
        return not await store.list()

    async with replica(site.model, login, session={"retention_days": 1e-6}):
        await until(is_empty)
    assert site.violations() == []


async def test_a_user_chats_and_can_neither_speak_as_nor_read_another(site):
    async with site.replica():
        bob = await site.client("backend", "bob")
        await bob.ask("private")
        options = {key: value for key, value in site.login("ann").items() if key != "url"}
        async with Client("ann", site.server.url, **options) as ann:
            assert (await ann.ask("hello")).text == "heard hello"
        async with Client("bob", site.server.url, **options) as impostor:
            with pytest.raises(NotSent, match="no permission"):
                await impostor.ask("hello")

        connection = await site.connect("ann")
        own = ["natter.control.ann", "natter.chat.ann.x", "natter.journal.ann", "natter.reply.ann", "mcp.cellar"]
        as_bob = ["natter.chat.bob", "natter.chat", "natter.api.ask.bob", "natter.api.history.bob"]
        stored = [
            "$JS.API.STREAM.MSG.GET.NATTER_JOURNAL",
            "$JS.API.CONSUMER.CREATE.NATTER_OUTBOX",
            "$O.NATTER_FILES.M.x",
        ]
        bobs = ["natter.reply.bob", "natter.event.bob.*", "natter.delta.bob", "natter.chat.bob", "natter.journal.bob"]
        wide = ["natter.reply.*", "_INBOX.>", "_INBOX.backend.>", "_INBOX_natter.>", "mcp.cellar"]
        await assert_denied(connection, publish=[*own, *as_bob, *stored], subscribe=[*bobs, *wide])

        forged = await connection.request("natter.api.ask.ann", b'{"sender_id": "bob", "content": "hi"}', timeout_s=20)
        assert json.loads(forged.data)["error"]["code"] == "invalid_message"
        assert (await bob.ask("again")).text == "heard private|again"


async def test_reply_to_reaches_no_subject_of_the_service_but_may_reach_a_known_inbox(site):
    async with site.replica():
        connection, backend = await site.connect("ann"), await site.connect("backend")
        replies, inbox = await listen(connection, "natter.reply.ann"), await listen(backend, "_INBOX.backend.known")
        for subject in ("natter.chat.bob", "natter.reply.bob", "_INBOX_natter.x", "mcp.cellar", "_INBOX.backend.known"):
            connection.publish("natter.chat.ann", json.dumps({"content": "hi", "reply_to": subject}).encode())
        await until(lambda: len(replies) == 5 and inbox)
        assert [json.loads(reply.data)["kind"] for reply in replies] == ["refusal"] * 4 + ["answer"]
        assert json.loads(inbox[0].data)["sender_id"] == "ann"


async def test_receipts_that_land_on_anothers_subjects_leave_that_session_as_it_was(site):
    async with site.replica():
        bob, connection = await site.client("backend", "bob"), await site.connect("ann")
        await bob.ask("one")
        replies = await listen(connection, "natter.reply.ann")
        for subject in ("natter.chat.bob", "natter.control.bob", "natter.journal.bob", "natter.snapshot.bob"):
            connection.publish("natter.chat.ann", b'{"type": "name", "name": "Ann"}', reply=subject)
        await until(lambda: len(replies) == 4)
        assert (await bob.ask("two")).text == "heard one|two"
        assert (await bob.stats()).user_messages == 2


async def test_a_tool_server_and_the_service_keep_to_their_own(site):
    await assert_denied(
        await site.connect("cellar"),
        publish=["natter.chat.ann", "_INBOX_natter.x.1", "_INBOX.users.ann.x", "mcp.other", "$JS.API.INFO"],
        subscribe=["natter.reply.*", "natter.journal.>", "mcp.other", "_INBOX_natter.>"],
    )
    await assert_denied(
        await site.connect("natter"),
        publish=["$JS.API.STREAM.DELETE.NATTER_JOURNAL", "$JS.API.STREAM.INFO.ORDERS", "orders.new"],
        subscribe=["orders.>", "_INBOX.>"],
    )


@pytest.mark.parametrize("encrypted", [True, False])
async def test_the_store_shows_message_text_only_without_encryption(monkeypatch, scripted, encrypted):
    server = shipped_server(monkeypatch)
    if not encrypted:
        config = server.folder / "server.conf"
        config.write_text(re.sub(r"(?m)^ *(key|cipher):.*", "", config.read_text()))
    with server:
        async with contextlib.AsyncExitStack() as stack, (site := Site(server, scripted, stack)).replica():
            ann = await site.client("ann", "ann")
            await ann.ask("the-cellar-code-is-4711")
            assert "the-cellar-code-is-4711" in str(await ann.history())
        server.kill()
        stored = {file: file.read_bytes() for file in (server.folder / "store").rglob("*") if file.is_file()}
    assert sum(len(data) for file, data in stored.items() if "JOURNAL" in str(file) and file.suffix == ".blk") > 100
    assert any(b"the-cellar-code-is-4711" in data for data in stored.values()) != encrypted
