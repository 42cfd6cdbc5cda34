import asyncio

import pytest

from natter.agent.errors import Fenced, NoAnswer, UnreadableSession
from natter.agent.messages import Text, UserMessage
from natter.agent.state import CallStarted
from natter.bus.journal import JetStreamJournal
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams
from natter.session.journal import Deleted
from natter.session.session import Session


@pytest.fixture
async def opened(rig):
    await ensure_streams(rig.js, NatsSettings(prefix=rig.prefix, inbox_max_bytes=1 << 20))

    async def open_journal(token="ann"):
        journal = JetStreamJournal(rig.js, rig.names, token)
        await journal.open()
        return journal

    return open_journal


async def notes_in(journal):
    return [item.call_id async for _, items in journal.read() for item in items]


async def test_of_two_writers_only_the_first_gets_through(opened):
    for number in range(2):
        first, second = await opened(), await opened()
        await first.append([CallStarted(f"first {number}")])
        with pytest.raises(Fenced):
            await second.append([CallStarted("second")])
    assert await notes_in(await opened()) == ["first 0", "first 1"]


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("trouble", [NoAnswer("no answer in time"), asyncio.CancelledError()], ids=repr)
async def test_an_append_whose_fate_is_unknown_ends_up_stored_once(rig, opened, monkeypatch, landed, trouble):
    journal, publish = await opened(), rig.js.publish

    async def fail_once(*arguments):
        monkeypatch.undo()
        if landed:
            await publish(*arguments)
        raise trouble

    monkeypatch.setattr(rig.js, "publish", fail_once)
    await asyncio.gather(journal.append([CallStarted("a")]), return_exceptions=True)
    await journal.append([CallStarted("b")])
    assert await notes_in(await opened()) == ["a", "b"]


async def test_a_long_journal_among_others_is_read_in_order(opened):
    ann, bob = await opened(), await opened("bob")
    for number in range(150):
        await (bob if number % 7 == 0 else ann).append([CallStarted(str(number))])
    assert await notes_in(await opened()) == [str(number) for number in range(150) if number % 7]


async def test_a_large_entry_is_split_and_a_missing_part_is_reported(rig, opened):
    large = "é" * rig.connection.max_payload
    await (await opened()).append([CallStarted(large)])
    assert await notes_in(await opened()) == [large]
    await rig.js.purge(rig.names.journal_stream, rig.names.journal_part("ann"), 2)
    with pytest.raises(UnreadableSession, match="part of a large entry"):
        await notes_in(await opened())


async def test_an_erasure_fences_readers_and_writers_that_came_before(opened):
    await (await opened()).append([CallStarted("a")])
    reader, writer = await opened(), await opened()
    await (await opened()).erase(Deleted(0, 0))
    with pytest.raises(Fenced):
        await notes_in(reader)
    with pytest.raises(Fenced):
        await writer.append([CallStarted("b")])


async def test_a_marker_that_is_the_streams_first_message_survives_its_erasure(opened):
    await (await opened()).erase(Deleted(7, 7))
    assert [items async for _, items in (await opened()).read()] == [[Deleted(7, 7)]]


async def test_a_snapshot_only_saves_reading(rig, opened):
    async def load():
        before = rig.connection.client.stats["out_msgs"]
        session = await Session.load("ann", await opened())
        return session, rig.connection.client.stats["out_msgs"] - before

    session, _ = await load()
    for number in range(70):
        session.add_message(UserMessage([Text(str(number))]))
        await session.commit()
    quick, few_requests = await load()
    await rig.js.publish(rig.names.snapshot("ann"), b"damaged")
    slow, many_requests = await load()
    assert quick.state == slow.state == session.state
    assert few_requests < 20 < 70 < many_requests
