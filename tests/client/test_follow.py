import asyncio
import json

import pytest

from natter import AgentError, BusError, Client, NotSent, Reply, events
from natter.bus.jetstream import Response, StreamInfo
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams
from natter.client.follow import Follower
from tests.client.cable import Cable
from tests.client.test_client import collect, shout, streamed_text
from tests.rig import until


@pytest.fixture
async def ann(rig):
    await ensure_streams(rig.js, NatsSettings(prefix=rig.prefix, inbox_max_bytes=16 << 20))
    async with Client("ann", rig.nats_url, prefix=rig.prefix) as client:
        yield client


async def take(follower, is_last):
    taken = []
    async with asyncio.timeout(20):
        async for update in follower:
            taken.append(update)
            if is_last(update):
                break
    return taken


def is_reply(update):
    return isinstance(update.item, Reply)


def number_of(update):
    return int(update.item.id) if is_reply(update) else update.item.turn


async def numbers_up_to(follower, last):
    return [number_of(update) for update in await take(follower, lambda update: number_of(update) == last)]


async def store(rig, numbers, sender="ann", padding=0):
    """Every third is a reply, and the others are events."""
    for number in numbers:
        common = {"sender_id": sender, "timestamp": "t" * padding}
        if number % 3:
            await rig.js.publish(rig.names.event(sender, "turn_end"), event(number, **common))
        else:
            fields = {"kind": "answer", "in_reply_to": [], "status": "ok", "role": "assistant", "content": []}
            reply = json.dumps({"id": str(number), "usage": {}} | fields | common).encode()
            await rig.js.publish(rig.names.reply(sender), reply, {"Nats-Msg-Id": f"{sender}{number}"})


def event(number, **fields):
    return json.dumps({"type": "turn_end", "turn": number} | fields).encode()


async def change_outbox(rig, **changes):
    config = (await rig.js.info(rig.names.outbox_stream)).config
    await rig.js.call(f"STREAM.UPDATE.{config['name']}", config | changes, StreamInfo)


async def test_a_follower_gets_what_is_on_nats_in_order_and_resumes_from_any_cursor(rig, ann):
    await rig.start(python_tools=[shout])
    await ann.ask("before")
    heard = []
    for subject in ("event.ann.*", "delta.ann", "reply.ann"):
        await rig.connection.client.subscribe_inline(f"{rig.prefix}.{subject}", lambda one: heard.append(one.data))
    await rig.connection.flush()
    async with ann.follow() as follower:
        await rig.answer("bob", "not hers")
        await ann.send("call shout hello")
        updates = await take(follower, is_reply)
    await until(lambda: len(heard) == len(updates))
    assert [update.data for update in updates] == heard
    assert streamed_text(update.item for update in updates) == updates[-1].item.text == "tool said HELLO"
    kept = [update for update in updates if not isinstance(update.item, events.MessageUpdate)]
    assert [update for update in updates if update.cursor] == kept

    async with Client("ann", rig.nats_url, prefix=rig.prefix) as elsewhere:
        for done, cursor in enumerate([follower.start, *(update.cursor for update in kept[:-1])]):
            assert await take(elsewhere.follow(cursor), is_reply) == kept[done:]


async def test_nothing_is_missed_or_doubled_while_the_connection_keeps_breaking(rig, ann):
    async with (
        Cable(rig.nats_url) as cable,
        Client("ann", cable.url, prefix=rig.prefix, reconnect_time_wait=0.01) as client,
        client.follow() as follower,
    ):
        following = asyncio.create_task(numbers_up_to(follower, 299))
        for start in range(0, 300, 60):
            await store(rig, range(start, start + 20))
            cable.deaf = True
            await store(rig, range(start + 20, start + 30))
            reconnects = client._connection.reconnects
            cable.pull()
            await store(rig, range(start + 30, start + 40))
            cable.plug()
            await store(rig, range(start + 40, start + 60))
            await until(lambda: client._connection.reconnects > reconnects)  # noqa: B023
        assert await following == list(range(300))


async def test_a_reader_that_falls_behind_holds_little_and_misses_nothing_that_is_kept(rig, ann):
    async with ann.follow() as follower:
        await store(rig, range(60), padding=100_000)
        await ann._connection.flush()
        assert sum(len(waiting.data) for waiting in follower._waiting) < 1_200_000
        assert await numbers_up_to(follower, 59) == list(range(60))


async def test_junk_and_a_repeated_reply_are_skipped_and_an_event_that_was_not_stored_has_no_cursor(
    rig, ann, monkeypatch
):
    monkeypatch.setattr("natter.client.follow._STORE_WAIT_S", 0.2)
    await store(rig, [0])
    await change_outbox(rig, max_msg_size=1000)
    async with ann.follow() as follower:
        await store(rig, [0])
        for junk in (b"\xff", {"type": "of_the_future"}):
            rig.publish("event.ann.new", junk)
        rig.publish("event.ann.turn_end", event(1, timestamp="t" * 1000))
        [unstored] = await take(follower, lambda _: True)
        await store(rig, [2])
        [stored] = await take(follower, lambda _: True)
    assert [(number_of(one), bool(one.cursor)) for one in (unstored, stored)] == [(1, False), (2, True)]


async def test_a_bad_or_expired_cursor_is_refused_but_anothers_deletion_expires_none(rig, ann):
    async def refusal(cursor):
        with pytest.raises(AgentError) as raised:
            await numbers_up_to(ann.follow(cursor), 4)
        return raised.value.code

    async def is_empty():
        return not (await rig.js.info(stream)).state.messages

    stream = rig.names.outbox_stream
    async with ann.follow() as follower:
        await store(rig, [1, 2], "bob")
        await store(rig, [1, 2, 4])
        first, _, last = await take(follower, lambda update: number_of(update) == 4)
    for bad in ("", "7", "1-2\n", "٣-1", "9" * 30 + "-1"):
        assert await refusal(bad) == "invalid_message"
    assert await refusal("99-1") == "not_found"
    await rig.js.purge(stream, rig.names.event("bob", "*"))
    assert await numbers_up_to(ann.follow(follower.start), 4) == [1, 2, 4]

    await change_outbox(rig, max_age=100_000_000, duplicate_window=100_000_000)
    await until(is_empty)
    assert await refusal(first.cursor) == "not_found"
    async with ann.follow(last.cursor) as up_to_date:
        assert await up_to_date.read(0.01) == []

    await rig.js.call(f"STREAM.DELETE.{stream}", None, Response)
    with pytest.raises(NotSent, match="has natter run here"):
        await numbers_up_to(ann.follow(), 4)
    await ensure_streams(rig.js, NatsSettings(prefix=rig.prefix, inbox_max_bytes=16 << 20))
    await store(rig, range(10))
    assert await refusal(last.cursor) == "not_found"


async def test_idle_followers_have_no_task_and_end_with_their_connection(rig, ann):
    tasks = len(asyncio.all_tasks())
    followers = [await Follower(ann._connection, rig.names, f"u{n}", None, None).__aenter__() for n in range(50)]
    assert len(asyncio.all_tasks()) == tasks
    readers = [asyncio.create_task(collect(follower)) for follower in followers]
    await asyncio.sleep(0)
    await followers[0].aclose()
    assert await readers[0] == []
    await ann.close()
    assert {type(error) for error in await asyncio.gather(*readers[1:], return_exceptions=True)} == {BusError}
