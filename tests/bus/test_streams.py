import asyncio
import contextlib

import pytest

from natter.agent.errors import BusError, ConfigError
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, StreamInfo
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams, read_inbox
from natter.testing import NatsServer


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
