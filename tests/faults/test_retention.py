import asyncio
import datetime

import pytest

from natter.agent.errors import Fenced
from natter.bus.retention import Sweep
from natter.bus.streams import read_inbox
from tests.faults.audit import journal_items
from tests.rig import text_of, until

PHOTO = b"\xff\xd8\xff" + bytes(600_000)


async def sweep_of(rig, is_mine=lambda: True, index=None):
    """What was stored before this call is too old for it; what comes after is not."""
    inbox = await read_inbox(rig.js, rig.names)
    await asyncio.sleep(0.01)
    return Sweep(rig.js, rig.names, inbox, datetime.timedelta(0), is_mine, lambda _: asyncio.sleep(0), index)


async def kept(rig):
    """Every subject of the streams that have no age limit of their own, but for the reserve and the prompts."""
    streams = (rig.names.journal_stream, rig.names.snapshot_stream, f"OBJ_{rig.names.files_bucket}")
    subjects = [subject for stream in streams for subject in await rig.js.subjects(stream, ">")]
    return [one for one in subjects if not one.endswith((rig.names.reserve, rig.names.reserve_mark, ".prompt"))]


async def upload(rig, name):
    await (await rig.connection.client.jetstream().object_store(rig.names.files_bucket)).put(name, PHOTO)


async def test_the_service_leaves_nothing_of_idle_sessions(rig, fleet):
    service, names = await rig.start(), rig.names
    await upload(rig, "ann/photo")
    await upload(rig, "bob/never-sent")
    await rig.answer("ann", [{"type": "object", "name": "ann/photo"}])
    await rig.ask("cat", type="delete")
    for orphan in (names.journal_part("dan"), names.snapshot("eve"), f"$O.{names.files_bucket}.C.brokenupload"):
        await rig.js.publish(orphan, b"left over")
    await rig.stop(service)
    assert len(await kept(rig)) == 11

    (replica,) = await fleet.start(1, session={"retention_days": 0.5 / 86400})

    async def nothing_is_kept():
        return not await kept(rig)

    await until(nothing_is_kept)
    assert {line["session_id"] for line in replica.logged("session_expired")} == {"ann", "cat"}


async def test_each_thread_expires_by_itself_unless_something_is_to_happen_in_it(rig, monkeypatch):
    monkeypatch.setattr("natter.bus.index._RECENT_THREADS", 1)
    service, later = await rig.start(), {"channel": "control", "content": "x", "cron": "0 0 1 1 *"}
    for sender, thread in (("ann", "idle"), ("ann", "due"), ("bob", "one"), ("bob", "two")):
        await upload(rig, f"{sender}/{thread}/photo")
        await rig.ask(sender, type="schedule", schedule_id="s", thread_id=thread, **later)
        if thread != "due":  # its timer stays
            await rig.ask(sender, channel="control", type="unschedule", schedule_id="s", thread_id=thread)
    await until(rig.inbox_is_empty)
    await (await sweep_of(rig, index=service.index)).run()
    await (await sweep_of(rig, index=service.index)).run()  # the first has written bob's record

    assert [one["thread_id"] for one in (await rig.api("threads", "ann"))["threads"]] == ["due"]
    files = await rig.connection.client.jetstream().object_store(rig.names.files_bucket)
    assert [one.name for one in await files.list()] == ["ann/due/photo"]
    left = " ".join([*await kept(rig), *await rig.js.subjects(rig.names.index_stream, ">")])
    assert ".bob" not in left and ".idle" not in left and ".ann.due" in left


async def test_a_session_in_use_keeps_its_start_and_its_files(rig):
    await rig.start()
    await upload(rig, "ann/photo")
    await rig.answer("ann", [{"type": "text", "text": "old"}, {"type": "object", "name": "ann/photo"}])
    sweep = await sweep_of(rig)
    await rig.answer("ann", "new")
    await upload(rig, "bob/about-to-be-sent")
    before = await kept(rig), await journal_items(rig.js, rig.names, "ann")
    await sweep.run()
    assert (await kept(rig), await journal_items(rig.js, rig.names, "ann")) == before


@pytest.mark.parametrize("subject", ["chat.ann", "chat"])
async def test_a_session_is_kept_while_its_input_waits(rig, monkeypatch, subject):
    monkeypatch.setattr("natter.bus.retention._ROUTING_LAG", datetime.timedelta(0))
    service = await rig.start()
    await rig.answer("ann", "old")
    await rig.stop(service)
    await rig.js.publish(f"{rig.prefix}.{subject}", b'{"id": "m2", "sender_id": "ann", "content": "waiting"}')
    await (await sweep_of(rig)).run()
    await rig.start()
    assert text_of(await rig.reply("m2")) == "heard old|waiting"


async def test_a_sender_who_comes_back_just_before_the_marker_keeps_everything(rig, monkeypatch):
    await rig.start()
    await rig.answer("ann", "old")
    await until(rig.inbox_is_empty)
    sweep, publish = await sweep_of(rig), rig.js.publish

    async def publish_too_late(*arguments):
        await rig.answer("ann", "just in time")
        return await publish(*arguments)

    monkeypatch.setattr(rig.js, "publish", publish_too_late)
    await sweep.run()
    assert await rig.answer("ann", "more") == "heard old|just in time|more"


@pytest.mark.parametrize("next_id", ["m1", "m2"])
async def test_a_session_that_expired_while_in_memory_starts_empty(rig, next_id):
    await rig.start()
    await rig.answer("ann", "old", id="m1")
    await until(rig.inbox_is_empty)
    await (await sweep_of(rig)).run()
    assert not await kept(rig)
    rig.replies.clear()
    assert await rig.answer("ann", "new", id=next_id) == "heard new"


async def test_a_wildcard_in_a_stored_subject_takes_no_other_session_with_it(rig):
    await rig.start()
    await rig.answer("bob", "old")
    await rig.js.publish(rig.names.journal("*"), b"stray")
    await rig.js.publish(rig.names.journal_part("*"), b"stray")
    sweep = await sweep_of(rig)
    await rig.answer("ann", "one")
    await sweep.run()
    assert await rig.answer("ann", "two") == "heard one|two"


async def test_a_sweep_stops_when_it_is_no_longer_this_replicas(rig):
    await rig.start()
    await rig.answer("ann", "old")
    await until(rig.inbox_is_empty)
    with pytest.raises(Fenced):
        await (await sweep_of(rig, is_mine=lambda: False)).run()
    assert await kept(rig)
