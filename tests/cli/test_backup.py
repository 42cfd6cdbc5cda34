"""`natter backup` and `natter restore`, from one real server to another."""

import asyncio
import base64
import contextlib
import json
import os
import resource
import sys
import time
import zipfile

import pytest

from natter.agent.errors import ConfigError, NatterError
from natter.agent.text import timestamp
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream, Response
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams
from natter.runtime.backup.archive import Backup
from natter.runtime.backup.create import create_backup
from natter.runtime.backup.restore import Restore
from natter.testing import NatsServer
from tests.agents import Gate
from tests.cli.program import natter
from tests.faults.audit import stored
from tests.rig import Rig, text_of, until
from tests.security.support import connected, server_including

NATS = {"partitions": 2}


def quiet(*_):
    pass


@pytest.fixture
def file(tmp_path):
    return tmp_path / "natter.backup"


@pytest.fixture
async def target(prefix):
    with NatsServer() as server:
        async with Rig(server.url, prefix) as rig:
            yield rig


async def command(rig, *arguments):
    async with natter(*map(str, arguments), "--nats", rig.nats_url, "--prefix", rig.prefix) as program:
        return await program.finish(), program.output


async def back_up(rig, file, progress=quiet):
    return await create_backup(rig.js, rig.names, file, progress, quiet)


async def restore(rig, file, progress=quiet, **options):
    with Backup(file) as backup:
        await Restore(rig.js, NatsSettings(prefix=rig.prefix), backup, progress).run(**options)


async def streams(rig):
    return json.loads((await rig.connection.request("$JS.API.STREAM.NAMES", timeout_s=5)).data)["streams"] or []


async def fill(rig, megabytes=1):
    await ensure_streams(rig.js, NatsSettings(prefix=rig.prefix, inbox_max_bytes=1 << 20, **NATS))
    for _ in range(megabytes * 2):
        await rig.js.publish(rig.names.journal_part("ann"), os.urandom(500_000))


async def test_a_conversation_and_a_pending_approval_carry_on(rig, target, file):
    gate, sections = Gate(), {"nats": NATS, "tools": {"approval": ["write"]}}
    gate.open.set()
    await rig.start([gate.tool], **sections)
    photo = base64.b64encode(b"\x89PNG\r\n\x1a\n" + os.urandom(500_000)).decode()  # its record is split into parts
    await rig.answer("gone", "a secret")
    await rig.ask("gone", type="delete")
    await rig.answer(
        "ann",
        [
            {"type": "text", "text": "one"},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{photo}"}},
        ],
        id="first",
    )
    waiting = rig.send("bob", "call write it")
    asked = await rig.event("tool_approval_requested")

    status, output = await command(rig, "backup", file)
    assert (status, file.stat().st_mode & 0o777, list(file.parent.iterdir())) == (0, 0o600, [file]), output
    assert f"{rig.names.journal_stream}: " in output
    status, output = await command(target, "restore", file)
    assert status == 0, output
    assert await streams(target) == [name for name in await streams(rig) if rig.prefix.upper() in name]
    await target.start([gate.tool], **sections)

    assert await target.answer("ann", "again", id="first") == "heard one"
    assert await target.answer("ann", "two") == "heard one|two"
    assert await target.answer("gone", "back") == "heard back"
    assert gate.started == []
    await target.ask("bob", type="approve", call_id=asked["call_id"], approved=True)
    assert text_of(await target.reply(waiting)) == "tool said write(it)"
    assert gate.started == ["it"]


async def test_threads_waits_and_schedules_carry_on(rig, target, file, monkeypatch):
    monkeypatch.setattr("natter.bus.index._RECENT_THREADS", 2)
    gate, sections = Gate(), {"nats": NATS, "tools": {"operator_approval": ["write"]}}
    gate.open.set()
    service = await rig.start([gate.tool], **sections)
    for thread in "abc":
        await rig.answer("ann", thread, thread_id=thread)
    waiting = rig.send("ann", "call write it", thread_id="refund")
    asked = await rig.event("tool_approval_requested")
    await rig.ask("bob", channel="control", type="schedule", content="ring", at=timestamp(time.time() + 1))
    threads = (await rig.api("threads", "ann"))["threads"]
    await until(rig.inbox_is_empty)
    await rig.crash(service)

    await back_up(rig, file)
    await restore(target, file)
    await target.start([gate.tool], **sections)

    assert (await target.api("threads", "ann"))["threads"] == threads and len(threads) == 4
    assert [one.call_id async for one in Index(target.js, target.names).approvals()] == [asked["call_id"]]
    await target.ask(
        "ann", channel="control", type="approve", call_id=asked["call_id"], approved=True, thread_id="refund"
    )
    assert text_of(await target.reply(waiting)) == "tool said write(it)"
    await until(lambda: [one for one in rig.replies + target.replies if one.get("cause")])


async def test_under_traffic_no_input_is_lost_or_run_twice(rig, target, file):
    await rig.start(nats=NATS, limits={"messages_per_minute": 100_000})
    sent = {f"s{number}": [] for number in range(8)}

    async def talk(sender, subject):
        while True:
            text = f"{sender}-{len(sent[sender])}"
            body = {"id": text, "content": text, "sender_id": sender, "mode": "follow_up"}
            await rig.js.publish(subject, json.dumps(body).encode())
            sent[sender].append(text)
            if len(sent[sender]) % 3 == 0:
                await rig.reply(text)

    subjects = [f"{rig.prefix}.chat" if number % 2 else rig.names.chat(one) for number, one in enumerate(sent)]
    talkers = [asyncio.create_task(talk(*pair)) for pair in zip(sent, subjects, strict=True)]
    await until(lambda: len(rig.replies) > 30)
    accepted = {sender: list(texts) for sender, texts in sent.items()}
    await back_up(rig, file)
    for talker in talkers:
        talker.cancel()
    await restore(target, file)
    await target.start(nats=NATS)
    await until(target.inbox_is_empty)

    for sender, texts in accepted.items():
        heard = (await target.answer(sender, "end", mode="follow_up")).removeprefix("heard ").split("|")
        assert heard[: len(texts)] == texts
        assert len(heard) == len(set(heard))
    assert not target.dead


async def test_input_that_nobody_has_routed_is_kept(rig, target, file, monkeypatch):
    monkeypatch.setattr("natter.runtime.backup.create._ROUTING_WAIT_S", 0)
    await fill(rig, 0)
    await rig.js.publish(f"{rig.prefix}.chat", b'{"id": "m", "sender_id": "ann", "content": "hello"}')

    await back_up(rig, file)
    await restore(target, file)
    await target.start(nats=NATS)

    assert text_of(await target.reply("m")) == "heard hello"


async def test_a_session_that_is_deleted_during_the_backup_stays_deleted(rig, target, file, monkeypatch):
    await rig.start(nats=NATS)
    await rig.answer("ann", "a secret")
    await rig.answer("ann", "a secret", thread_id="trip")
    for thread, text in (("default", "a secret"), ("gone", "a secret"), ("kept", "one")):
        await rig.answer("bob", text, thread_id=thread)
    call = rig.js.call

    async def delete_before_the_files(verb, *rest, **options):
        if verb.startswith("STREAM.SNAPSHOT.OBJ_"):
            await rig.ask("ann", type="delete")
            for thread in ("default", "gone"):
                await rig.ask("bob", type="delete", thread_id=thread)
        return await call(verb, *rest, **options)

    monkeypatch.setattr(rig.js, "call", delete_before_the_files)
    await back_up(rig, file)
    await restore(target, file)

    for stream in (target.names.journal_stream, target.names.outbox_stream):
        left = b"".join(one.data for one in await stored(target.js, stream, ">"))
        assert b"heard one" in left and b"secret" not in left
    assert [one.thread_id for one in await ThreadList(Index(target.js, target.names), "bob").all()] == ["kept"]
    assert await target.js.last(target.names.outbox_stream, target.names.reply("ann")) is None


async def test_a_copy_that_nats_breaks_off_is_not_taken_for_whole(target, file, monkeypatch):
    """NATS 2.10 ends a snapshot as if all were well when a block of messages goes before its turn."""
    await fill(target, 40)
    await target.js.publish(target.names.journal_part("bob"), b"kept")
    publish, purged = target.connection.publish, []

    def purge_before_the_first_ack(subject, *rest, **options):
        if subject.startswith(f"$JS.SNAPSHOT.ACK.{target.names.journal_stream}") and not purged:
            purged.append(json.dumps({"filter": target.names.journal_part("ann")}).encode())
            publish(f"$JS.API.STREAM.PURGE.{target.names.journal_stream}", purged[0], reply="_INBOX.none")
        publish(subject, *rest, **options)

    monkeypatch.setattr(target.connection, "publish", purge_before_the_first_ack)
    await back_up(target, file)
    for name in await streams(target):
        await target.js.call(f"STREAM.DELETE.{name}", None, Response)
    await restore(target, file)

    assert purged
    assert (await target.js.last(target.names.journal_stream, target.names.journal_part("bob"))).data == b"kept"


async def test_nothing_is_overwritten(rig, file):
    await fill(rig)
    await back_up(rig, file)
    before = file.read_bytes(), (await rig.js.info(rig.names.journal_stream)).state

    with pytest.raises(NatterError, match="exists already"):
        await back_up(rig, file)
    with pytest.raises(NatterError, match=f"already has .*{rig.names.journal_stream}"):
        await restore(rig, file, start_over=True)

    assert (file.read_bytes(), (await rig.js.info(rig.names.journal_stream)).state) == before


async def test_a_bad_file_is_refused_before_anything_is_made(rig, target, file):
    await fill(rig)
    await back_up(rig, file)
    whole = file.read_bytes()

    with Backup(file) as backup, pytest.raises(ConfigError, match=f"has the prefix '{rig.prefix}'"):
        await Restore(target.js, NatsSettings(), backup, quiet).run()
    for data in (b"", b"a letter", whole[:-30], whole[:500_000], whole[:500_000] + bytes(9) + whole[500_009:]):
        file.write_bytes(data)
        with pytest.raises(NatterError, match="cut off, damaged or not a natter backup"):
            await restore(target, file)
    for name, complaint in (("other", "not a natter backup"), ("natter-backup.json", "from a newer natter")):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, '{"format": 2}')
        with pytest.raises(NatterError, match=complaint):
            await restore(target, file)

    assert await streams(target) == []


async def test_a_disk_without_room_leaves_no_file(rig, file):
    await fill(rig)
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "natter", "backup", file, "--nats", rig.nats_url, "--prefix", rig.prefix],
        stderr=asyncio.subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    )
    _, output = await process.communicate()

    assert (process.returncode, list(file.parent.iterdir())) == (1, [])
    assert f"natter: cannot write {file}: File too large" in output.decode()


async def test_a_server_without_room_is_left_empty(rig, file):
    await fill(rig, 3)
    await back_up(rig, file)
    limited = "accounts { A { jetstream { max_file: 2MB }, users: [{user: a, password: b}] } }\nno_auth_user: a"

    with NatsServer(config=limited) as server:
        async with Rig(server.url, rig.prefix) as target:
            with pytest.raises(NatterError, match=r"nothing was restored: .*(storage|resource)"):
                await restore(target, file)
            assert await streams(target) == []


async def test_an_interruption_leaves_nothing(rig, target, file):
    await fill(rig, 2)

    async def interrupt(work, *arguments):
        def progress(step, size, _):
            if step == rig.names.journal_stream and size > 500_000 and not task.cancelling():
                task.cancel()

        task = asyncio.create_task(work(*arguments, progress))
        await asyncio.wait([task])
        assert task.cancelled()

    await interrupt(back_up, rig, file)
    assert list(file.parent.iterdir()) == []
    await back_up(rig, file)
    await interrupt(restore, target, file)
    assert await streams(target) == []
    await restore(target, file)
    assert (await target.js.info(rig.names.journal_stream)).state.bytes > 2_000_000


async def test_no_replica_serves_half_a_restore(rig, target, file):
    await fill(rig)
    await back_up(rig, file)

    def cut_the_connection(step, *_):
        if step == rig.names.dead_stream:
            js.connection = closed

    js = JetStream(target.connection)
    async with connected({"url": target.nats_url}) as closed:
        pass
    with Backup(file) as backup, pytest.raises(NatterError, match="half done"):
        await Restore(js, NatsSettings(prefix=rig.prefix), backup, cut_the_connection).run()

    with pytest.raises(ConfigError, match=rig.names.snapshot_stream):
        await target.start(nats=NATS)
    with pytest.raises(NatterError, match="add --start-over"):
        await restore(target, file)
    await restore(target, file, start_over=True)
    await target.start(nats=NATS)
    assert await target.answer("bob", "hello") == "heard hello"


async def test_the_shipped_permissions_are_enough(file):
    users = '[{user: all, password: a}, {user: backup, password: b, permissions {include "backup.conf"}}]'
    async with contextlib.AsyncExitStack() as stack:
        rigs = []
        for server in (server_including("users.conf"), server_including("users.conf")):
            (server.folder / "users.conf").write_text(f"authorization {{ users: {users} }}\nno_auth_user: all")
            rigs.append(await stack.enter_async_context(Rig(stack.enter_context(server).url, "natter")))
        await fill(rigs[0], 10)  # more than the server sends without an acknowledgement
        service = await rigs[0].start([Gate().tool], nats=NATS, tools={"approval": ["write"]})
        rigs[0].send("bob", "call write it", thread_id="trip")
        await rigs[0].event("tool_approval_requested")
        await rigs[0].crash(service)
        for rig, work in zip(rigs, (back_up, restore), strict=True):
            login = {"url": rig.nats_url, "user": "backup", "password": "b", "inbox_prefix": "_INBOX_backup"}
            rig.js = JetStream(await stack.enter_async_context(connected(login)))
            await work(rig, file)
            assert rig.js.connection.last_error is None

        assert (await rigs[1].js.info("NATTER_JOURNAL")).state.bytes > 10_000_000
        indexed = {subject.split(".")[2] for subject in await rigs[1].js.subjects("NATTER_INDEX", ">")}
        assert indexed == {"sender", "approvals", "timer", "usage"}
