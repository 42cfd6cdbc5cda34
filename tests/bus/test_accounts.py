"""natter in an account with limits, in a JetStream domain, and with a login that changes."""

import asyncio
import contextlib
import json
import os
import signal

import pytest
import structlog.testing

from natter import Client
from natter.agent.errors import BusError, ConfigError
from natter.agent.settings import to_section
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, Response, with_retries
from natter.bus.settings import NatsSettings, connect
from natter.bus.streams import ensure_streams, plan_streams
from natter.runtime.backup.archive import Backup
from natter.runtime.backup.create import create_backup
from natter.runtime.backup.restore import Restore
from natter.runtime.config import Config
from natter.runtime.doctor import check_surroundings
from natter.testing import NatsServer
from natter.testing.nats_server import free_port
from tests.rig import Rig, until
from tests.security.keys import Operator, new_key

MIB = 1 << 20
SIZES = {"inbox_max_bytes": MIB, "journal_max_bytes": 2 * MIB, "stream_max_bytes": MIB}


def account(jetstream="enabled", more="", others=""):
    app = f"APP {{\njetstream: {jetstream}\nusers: [{{user: app, password: app}}]\n{more}\n}}"
    return f"accounts {{\n{app}\n{others}\n}}\nno_auth_user: app"


def server_with(store, folder, config=""):
    return NatsServer(jetstream=False, config=f'jetstream {{\nstore_dir: "{folder}"\n{store}\n}}\n{config}')


@contextlib.asynccontextmanager
async def hosted(server):
    with server:
        async with Rig(server.url, "natter") as rig:
            yield rig


async def complaints(rig, **nats):
    config = to_section(rig.sections(nats=nats), Config)
    return "\n".join([f"{one.detail} -> {one.advice}" async for one in check_surroundings(config, 20) if one.advice])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (account("{max_streams: 7}"), "needs 7 more streams.*max_streams 7 and uses 1"),
        (account("{max_consumers: 18}"), r"nats\.partitions: natter needs 19 consumers.*max_consumers 18"),
        (account("{max_file: 20MB}"), r"nats\.inbox_max_bytes.*have reserved 8388608"),
        (account("{disk_max_stream_bytes: 8MB}"), r"nats\.inbox_max_bytes.*at most 8388608"),
        (account("{max_bytes_required: true}"), r"set nats\.journal_max_bytes and nats\.stream_max_bytes"),
        (account(more="limits {max_payload: 2000}"), "max_payload 2000"),
    ],
    ids=["streams", "consumers", "reserved", "stream size", "size required", "payload"],
)
async def test_a_limit_that_is_too_low_is_named_before_anything_is_made(config, cause):
    async with hosted(NatsServer(config=config)) as rig:
        await rig.js.call("STREAM.CREATE.ORDERS", {"name": "ORDERS", "max_bytes": 8 * MIB}, Response)
        with pytest.raises(ConfigError, match=cause) as refusal:
            await rig.start()
        assert str(refusal.value) in await complaints(rig)
        with pytest.raises(BusError, match="not found"):
            await rig.js.info(rig.names.journal_stream)


async def test_it_serves_with_every_limit_at_the_least_that_it_needs(tmp_path):
    limits = "{max_streams: 7, max_consumers: 4, max_file: 8MB, max_bytes_required: true, max_ack_pending: 1}"
    server = server_with(
        "limits {max_request_batch: 3, duplicate_window: 30s}",
        tmp_path,
        account(limits, "limits {max_payload: 4000, max_subscriptions: 23}"),
    )
    async with hosted(server) as rig:
        keys = SIZES | {"partitions": 1}
        assert await complaints(rig, **keys) == ""
        with structlog.testing.capture_logs() as logs:
            service = await rig.start(nats=keys)
        assert any(one["event"] == "duplicate_window_short" and "30 s" in one["error"] for one in logs)
        for sent in [rig.send(f"sender{n}", "hello") for n in range(10)]:
            assert (await rig.reply(sent))["status"] == "ok"
        await rig.ask("ann", "a" * 3000)
        assert (await rig.ask("ann", "b" * 3000))["truncated"]
        assert service.connection.reconnects == 0
        assert await complaints(rig, **keys) == ""


async def test_one_subscription_too_few_is_named():
    async with hosted(NatsServer(config="max_subscriptions: 22")) as rig:
        assert "max_subscriptions" in await complaints(rig, partitions=1)
        with pytest.raises(ConfigError, match="max_subscriptions of 23"):
            await rig.start(nats={"partitions": 1})


@pytest.mark.parametrize("has_run", [False, True])
async def test_the_doctor_says_that_the_accounts_storage_is_nearly_used_up(has_run):
    async with hosted(NatsServer(config=account("{max_file: 2MB}"))) as rig:
        keys = {"inbox_max_bytes": 100_000}
        if has_run:
            await ensure_streams(rig.js, NatsSettings(**keys))
        assert await complaints(rig, **keys) == ""
        await rig.js.call("STREAM.CREATE.ORDERS", {"name": "ORDERS"}, Response)
        for _ in range(2):
            await rig.js.publish("ORDERS", bytes(900_000))
        assert "storage limit of 2,097,152" in await complaints(rig, **keys)


async def test_input_from_before_max_payload_was_lowered_does_not_block_its_partition():
    server = NatsServer()
    async with hosted(server) as rig:
        await ensure_streams(rig.js, NatsSettings(partitions=1, inbox_max_bytes=MIB))
        await rig.js.publish(rig.names.chat("ann"), json.dumps({"id": "big", "content": "a" * 200_000}).encode())
        server.kill()
        with (server.folder / "nats.conf").open("a") as file:
            file.write("max_payload: 16384\n")
        server.start()
        await until(lambda: rig.connection.reconnects)
        await rig.start(nats={"partitions": 1})
        assert await rig.answer("bob", "hello") == "heard hello"
        assert await rig.reply("big")


async def test_the_tier_for_the_number_of_copies_is_the_one_that_counts(tmp_path):
    operator = Operator({"R1": {"disk_storage": 8 * MIB, "streams": -1, "consumer": -1, "max_bytes_required": True}})
    (file := tmp_path / "user.creds").write_text(operator.credentials())
    with NatsServer(config=operator.config) as server:
        login = {"url": server.url, "credentials_file": str(file)}
        async with contextlib.AsyncExitStack() as stack:
            js = JetStream(await connect(NatsSettings(**login)))
            stack.push_async_callback(js.connection.close)
            for keys, cause in [
                ({"stream_replicas": 3}, "no tier R3, only R1"),
                ({"stream_max_bytes": 2 * MIB}, "may store only 8388608"),
                ({"journal_max_bytes": None}, r"set nats\.journal_max_bytes"),
            ]:
                with pytest.raises(ConfigError, match=cause):
                    await plan_streams(js, NatsSettings(**login | SIZES | keys))
            assert (await ensure_streams(js, NatsSettings(**login | SIZES))).partitions == 16


@contextlib.asynccontextmanager
async def on_a_leaf(folder):
    """A rig on a leaf node without JetStream, whose hub has it in the domain `hub`."""
    address = f"127.0.0.1:{free_port()}"
    leaf = NatsServer(jetstream=False, config=f'leafnodes {{ remotes: [{{url: "nats-leaf://{address}"}}] }}')
    with server_with("domain: hub", folder, f"leafnodes {{ listen: {address} }}"):
        async with hosted(leaf) as rig:
            rig.connection.jetstream_domain = "hub"
            await with_retries(rig.js.call, "INFO", None, Response)
            yield rig


async def test_it_serves_from_a_leaf_node_with_the_hubs_domain(tmp_path):
    async with on_a_leaf(tmp_path) as rig:
        await rig.start(nats={"jetstream_domain": "hub"})
        async with Client("ann", rig.nats_url, jetstream_domain="hub") as ann:
            photo = b"\x89PNG\r\n\x1a\n" + os.urandom(600_000)  # so large that it goes through the Object Store
            assert (await ann.ask("look", images=[photo])).status == "ok"
        assert await complaints(rig, jetstream_domain="hub") == ""
        assert "nats.jetstream_domain" in await complaints(rig)
        assert "domain 'other'" in await complaints(rig, jetstream_domain="other")


async def test_a_backup_is_made_and_restored_in_a_domain(tmp_path):
    file, settings = tmp_path / "natter.backup", {"jetstream_domain": "hub", "partitions": 1}
    async with on_a_leaf(tmp_path / "source") as rig:
        await rig.start(nats=settings)
        await rig.ask("ann", "one")
        await create_backup(rig.js, rig.names, file, lambda *_: None, lambda *_: None)
    async with on_a_leaf(tmp_path / "target") as rig:
        with Backup(file) as backup:
            await Restore(rig.js, NatsSettings(**settings), backup, lambda *_: None).run()
        await rig.start(nats=settings)
        assert await rig.answer("ann", "two") == "heard one|two"


async def test_a_domain_is_one_token(nats_url):
    with pytest.raises(ConfigError, match="jetstream_domain"):
        await Client("ann", nats_url, jetstream_domain="a.b").connect()
    with pytest.raises(ConfigError, match=r"nats\.jetstream_domain"):
        to_section({"nats": {"jetstream_domain": "a b"}}, Config)


async def test_a_request_from_another_account_is_answered_or_its_refusal_logged():
    shop = """SHOP {
        users: [{user: shop, password: shop}]
        imports: [{service: {account: APP, subject: "natter.api.>"}}]
    }"""
    config = account(more='exports: [{service: "natter.api.>", response_threshold: "15m"}]', others=shop)
    async with hosted(NatsServer(config=config)) as rig, contextlib.AsyncExitStack() as stack:
        caller = await Connection.open(rig.nats_url, user="shop", password="shop")
        stack.push_async_callback(caller.close)
        service = await rig.start()
        assert b"heard hi" in (await caller.request("natter.api.ask.ann", b"hi", timeout_s=20)).data
        await rig.stop(service)

        await rig.start(nats={"reply_subjects": ["_INBOX.>"]})
        with structlog.testing.capture_logs() as logs:
            caller.publish("natter.api.ask.ann", b"hi", reply="_INBOX.caller")
            await until(lambda: any(one.get("starts_with") == "_R_" for one in logs))


def password_login():
    password = f"p{os.urandom(8).hex()}"
    return f"user: natter, password: {password}", password, {"user": "natter"}


def nkey_login():
    key = new_key()
    return f"nkey: {key.public_key.decode()}", key.seed.decode(), {}


@pytest.mark.parametrize(("new_login", "key"), [(password_login, "password_file"), (nkey_login, "nkey_seed_file")])
async def test_it_keeps_serving_when_the_server_ends_its_login_and_the_file_follows(tmp_path, new_login, key):
    (old_user, old_secret, keys), (new_user, new_secret, _) = new_login(), new_login()
    users = f"authorization {{ users: [{{{old_user}}}, {{user: rig, password: rig}}] }}"
    (file := tmp_path / "secret").write_text(old_secret)
    with NatsServer(config=users) as server:
        async with Rig(server.url.replace("//", "//rig:rig@"), "natter") as rig:
            service = await rig.start(nats=keys | {"url": server.url, key: str(file)})
            await rig.ask("ann", "one")
            config = server.folder / "nats.conf"
            config.write_text(config.read_text().replace(old_user, new_user))
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: service.why_not_ready())
            waiting = asyncio.create_task(rig.answer("ann", "two"))
            file.write_text(new_secret)
            assert await waiting == "heard one|two"
