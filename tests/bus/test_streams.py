import asyncio
import contextlib

import pytest
import structlog.testing

from natter.agent.errors import BusError, ConfigError
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, StreamInfo
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams, plan_streams, read_inbox
from natter.testing import NatsServer
from tests.rig import until


def settings(rig, **keys):
    return NatsSettings(**{"prefix": rig.prefix, "inbox_max_bytes": 1 << 20} | keys)


async def test_replicas_that_start_together_agree_on_one_inbox(rig):
    with pytest.raises(BusError, match="has not run"):
        await read_inbox(rig.js, rig.names)
    inboxes = await asyncio.gather(*(ensure_streams(rig.js, settings(rig)) for _ in range(3)))
    assert inboxes == [await read_inbox(rig.js, rig.names)] * 3


async def test_the_number_of_partitions_cannot_change(rig):
    await ensure_streams(rig.js, settings(rig))
    with pytest.raises(ConfigError, match=r"nats\.partitions.*16"):
        await ensure_streams(rig.js, settings(rig, partitions=8))


async def test_a_restart_adds_subjects_and_keeps_what_an_operator_has_tuned(rig):
    await ensure_streams(rig.js, settings(rig, inbox_subjects=[f"old{rig.prefix}"]))
    outbox = rig.names.outbox_stream
    await rig.js.call(f"STREAM.UPDATE.{outbox}", (await rig.js.info(outbox)).config | {"max_msgs": 7}, StreamInfo)
    inbox = await ensure_streams(rig.js, settings(rig, inbox_subjects=[f"new{rig.prefix}"]))
    assert inbox.routed_subjects[-2:] == [f"old{rig.prefix}", f"new{rig.prefix}"]
    assert (await rig.js.info(outbox)).config["max_msgs"] == 7


async def test_a_new_journal_and_outbox_are_compressed_unless_an_operator_turns_that_off(rig):
    await ensure_streams(rig.js, settings(rig))
    journal, outbox = rig.names.journal_stream, rig.names.outbox_stream
    plain = (await rig.js.info(outbox)).config | {"compression": "none"}
    await rig.js.call(f"STREAM.UPDATE.{outbox}", plain, StreamInfo)
    await ensure_streams(rig.js, settings(rig))
    assert [(await rig.js.info(name)).config["compression"] for name in (journal, outbox)] == ["s2", "none"]


async def test_a_running_replica_learns_of_a_subject_that_another_adds(rig):
    await rig.start()
    await ensure_streams(rig.js, settings(rig, inbox_subjects=[f"old{rig.prefix}"]))
    await rig.js.publish(f"old{rig.prefix}", b'{"id": "m1", "sender_id": "ann", "content": "hi"}')
    assert (await rig.reply("m1"))["status"] == "ok"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"stream_replicas": 3}, "needs a cluster"), ({"inbox_max_bytes": 1 << 60}, "too little storage")],
)
async def test_what_the_server_can_never_give_is_a_configuration_error(rig, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        await ensure_streams(rig.js, settings(rig, **keys))


async def test_a_server_without_jetstream_is_a_configuration_error():
    async with contextlib.AsyncExitStack() as stack:
        connection = await Connection.open(stack.enter_context(NatsServer(jetstream=False)).url)
        stack.push_async_callback(connection.close)
        with pytest.raises(ConfigError, match="JetStream is off"):
            await ensure_streams(JetStream(connection), NatsSettings())


async def made_by_an_operator(rig, stream, **tuned):
    planned = {change.config["name"]: change.config for change in await plan_streams(rig.js, settings(rig))}
    (name,) = [name for name in planned if name.endswith(stream)]
    await rig.js.call(f"STREAM.CREATE.{name}", planned[name] | tuned, StreamInfo)
    return name


@pytest.mark.parametrize(
    ("stream", "tuned"),
    [
        ("JOURNAL", {"max_age": 10**15}),
        ("JOURNAL", {"max_msgs_per_subject": 5}),
        ("JOURNAL", {"discard": "old", "max_bytes": 1 << 20}),
        ("JOURNAL", {"discard": "old", "max_msgs": 1000}),
        ("JOURNAL", {"storage": "memory"}),
        ("JOURNAL", {"retention": "interest"}),
        ("JOURNAL", {"deny_purge": True}),
        ("JOURNAL", {"no_ack": True}),
        ("OUTBOX", {"max_msg_size": 1000}),
        ("INBOX", {"max_age": 10**15}),
        ("INBOX", {"discard": "old"}),
        ("INBOX", {"retention": "limits"}),
        ("INBOX", {"allow_rollup_hdrs": True}),
        ("INBOX", {"subject_transform": None}),
        ("INBOX", {"metadata": {"natter.partitions": "16"}}),
        ("INBOX", {"max_consumers": 5}),
        ("MEMBERS", {"max_age": 0}),
    ],
    ids=str,
)
async def test_a_stream_that_would_lose_data_or_stall_is_refused_with_the_setting(rig, stream, tuned):
    name = await made_by_an_operator(rig, stream, **tuned)
    with pytest.raises(ConfigError, match=f"{name}.*{next(iter(tuned))}"):
        await ensure_streams(rig.js, settings(rig))


async def test_a_journal_that_discards_old_is_used_until_it_gets_a_limit(rig):
    await made_by_an_operator(rig, "JOURNAL", discard="old", compression="s2")
    await ensure_streams(rig.js, settings(rig))
    with pytest.raises(ConfigError, match="`discard` must be new"):
        await ensure_streams(rig.js, settings(rig, journal_max_bytes=1 << 20))


@pytest.mark.parametrize(("key", "subject"), [("inbox_max_bytes", "chat"), ("journal_max_bytes", "journal")])
async def test_a_size_limit_is_not_lowered_below_what_is_stored(rig, key, subject):
    await ensure_streams(rig.js, settings(rig))
    await rig.js.publish(f"{rig.prefix}.{subject}.ann", bytes(5000))
    with pytest.raises(ConfigError, match=rf"nats\.{key}.*would drop"):
        await ensure_streams(rig.js, settings(rig, **{key: 4000}))
    await ensure_streams(rig.js, settings(rig, **{key: 6000}))
    info = await rig.js.info(getattr(rig.names, key.replace("max_bytes", "stream")))
    assert (info.config["max_bytes"], info.state.messages) == (6000, 1)


@pytest.mark.parametrize("stream", ["journal_stream", "index_stream"])
async def test_a_running_replica_says_that_a_stream_has_begun_to_lose_data(rig, monkeypatch, stream):
    monkeypatch.setattr("natter.runtime.service._RECHECK_INDEX_S", 0.05)
    monkeypatch.setattr("natter.bus.streams._WATCH_S", 0.05)
    await rig.start()
    name = getattr(rig.names, stream)
    with structlog.testing.capture_logs() as logs:
        tuned = (await rig.js.info(name)).config | {"max_age": 10**15}
        await rig.js.call(f"STREAM.UPDATE.{name}", tuned, StreamInfo)
        await until(lambda: any(one["event"] == "stream_misconfigured" and "max_age" in one["error"] for one in logs))
