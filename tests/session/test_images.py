"""Images by reference, and the limits on those in memory."""

import asyncio

import msgspec
import pytest

from natter.agent.errors import AgentError
from natter.agent.messages import AssistantMessage, Image, Text, ToolMessage, Usage, UserMessage
from natter.agent.state import CallFinished, Joined
from natter.session.images import ImageLimits, by_reference, newest_images, stored_size
from natter.session.semaphores import ByteSemaphore, GrowingShares
from natter.session.session import Session
from natter.session.state import State
from natter.session.store import MemoryJournal
from natter.session.tree import read_tree

LIMITS = ImageLimits(1 << 20, 8 << 20)
ANSWER = AssistantMessage([Text("Nice.")], "end_turn", Usage())
SIZE = 10_000


def photo(number):
    return Image(f"data:image/png;base64,{number:04}".ljust(SIZE, "A"))


class Snapshots(MemoryJournal):
    snapshot, interrupts = None, False

    def __init__(self):
        super().__init__({}, "ann")
        self.unsent = []

    async def append(self, items):
        self.unsent += items
        if self.interrupts:
            self.interrupts = False
            raise asyncio.CancelledError
        items, self.unsent = self.unsent, []
        await super().append(items)

    async def load_snapshot(self):
        return self.snapshot

    def wants_snapshot(self, size_bytes, *, urgent):
        return urgent

    def save_snapshot(self, state, format):
        self.snapshot = self.position, state


async def test_only_the_journal_has_the_bytes_and_older_versions_pass_the_snapshot_over():
    journal, said = Snapshots(), UserMessage([Text("Look."), photo(1), Image("https://example.com/a.png")])
    session = await Session.load("ann", journal, LIMITS)
    session.add_message(said)
    await session.commit()

    assert session.size_bytes < 500 and len(journal.snapshot[1]) < 2000
    with pytest.raises(msgspec.DecodeError):
        msgspec.json.decode(journal.snapshot[1], type=State)
    assert (await Session.load("ann", journal)).state.branch.messages == [said]
    for snapshot in (journal.snapshot, None):
        journal.snapshot = snapshot
        loaded = await Session.load("ann", journal, LIMITS)
        assert loaded.state == session.state
        assert await loaded.read_images(loaded.state.branch.messages) == [said]


@pytest.mark.parametrize("first_write", ["none", "done", "cancelled"])
async def test_a_kept_result_is_journaled_with_its_bytes(first_write):
    journal, result = Snapshots(), ToolMessage("call", "camera", [photo(1)])
    session = await Session.load("ann", journal, LIMITS)
    session.stage(Joined("run", "input", 0))
    session.stage(CallFinished(result))
    journal.interrupts = first_write == "cancelled"
    if first_write != "none":
        await asyncio.gather(session.commit(), return_exceptions=True)
    entry = session.add_message(session.state.run.finished["call"])
    await session.commit()

    assert (await read_tree(journal)).entries[entry.id].message == result


async def test_equal_results_stay_equal_so_that_repeats_are_noticed():
    session = await Session.load("ann", Snapshots(), LIMITS)
    for _ in range(2):
        session.add_message(ToolMessage("call", "camera", [photo(1)]))
        await session.commit()
    first, second = session.state.branch.messages
    assert first == second and stored_size([first]) == SIZE


def test_older_images_give_way_in_steps_so_that_most_requests_begin_like_the_last():
    history, last, changes = [], [], 0
    for number in range(40):
        history.append(by_reference(UserMessage([photo(number)]), number))
        sent = newest_images(history, 10 * SIZE)
        assert min(number + 1, 5) * SIZE <= stored_size(sent) <= 10 * SIZE and sent[-1] == history[-1]
        changes += sent[: len(last)] != last
        last = sent
        history.append(ANSWER)
    assert changes == 5 and "left out" in last[0].content[0].text


def test_the_latest_album_stays_whole():
    old, album = (by_reference(UserMessage([photo(n) for n in range(count)]), 0) for count in (2, 12))
    sent = newest_images([old, ANSWER, album, ANSWER, UserMessage([Text("And the first?")])], 10 * SIZE)
    assert sent[2] == album and not stored_size(sent[:2])


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_bytes_are_granted_in_order_and_a_cancelled_wait_costs_nothing():
    room, order = ByteSemaphore(10), []

    async def use(size):
        async with room.hold(size):
            order.append(size)

    async with room.hold(6):
        tasks = [asyncio.create_task(use(size)) for size in (7, 99, 1)]
        await settle()
        tasks[0].cancel()
        await settle()
        assert not order
    await asyncio.wait(tasks)
    assert order == [99, 1] and room.has_room(10)


async def test_a_single_photo_does_not_queue_behind_albums():
    limits = ImageLimits(100, 160)
    async with asyncio.timeout(5), limits.hold(1000), limits.hold(10):
        album = asyncio.create_task(limits.hold(11).__aenter__())
        await settle()
        assert not album.done()
        album.cancel()


async def test_the_oldest_share_can_always_grow_and_a_stall_is_refused():
    shares = GrowingShares(10, 5)
    await shares.grow("ann", 5)
    await shares.grow("bob", 5)
    bob = asyncio.create_task(shares.grow("bob", 20))
    await shares.grow("ann", 20)
    await settle()
    assert not bob.done()
    shares.release("ann")
    await bob

    stalled = GrowingShares(10, 0.01)
    await stalled.grow("ann", 10)
    with pytest.raises(AgentError, match="send it again"):
        await stalled.grow("bob", 1)
