import random

from natter.bus.index import Index
from natter.reports.conversations import Conversation
from natter.reports.flags import Flags
from natter.runtime.store import JetStreamStore
from natter.testing import fail
from tests.reports.support import reports_of
from tests.rig import until


async def listed(rig, kind):
    page = await reports_of(rig).flagged(kind)
    return [(one.sender_id, one.thread_id, one.code or one.text) for one in page.conversations]


async def test_threads_are_listed_until_the_rating_is_taken_back_or_they_are_erased(rig):
    await rig.start()
    rig.model.script = ["one", "two", fail(400), fail(400), fail(400)]
    first, second = [(await rig.ask("ann", "hi"))["entry_id"] for _ in range(2)]
    for sender, thread in [("ann", "default"), ("bob", "a.b"), ("bob", "c")]:
        await rig.ask(sender, "hi", thread_id=thread)

    async def rate(entry_id, score, comment=""):
        await rig.ask("ann", type="feedback", entry_id=entry_id, score=score, comment=comment)
        return [text for _, _, text in await listed(rig, "feedback")]

    assert [await rate(first, -1, "bad"), await rate(second, -1, "worse")] == [["bad"], ["worse"]]
    assert [await rate(second, 1), await rate(first, 0), await rate(second, -1, "no")] == [["bad"], [], ["no"]]
    errors = [("bob", "c", "llm_rejected"), ("bob", "a.b", "llm_rejected"), ("ann", "default", "llm_rejected")]
    assert await listed(rig, "error") == errors

    await rig.js.purge(rig.names.index_stream, rig.names.index("flag", ">"))
    await JetStreamStore(rig.js, rig.names).reindex()
    assert (await listed(rig, "error"), await listed(rig, "feedback")) == (errors, [("ann", "default", "no")])

    await rig.ask("bob", type="delete", thread_id="c")
    await rig.ask("ann", type="delete")
    assert (await listed(rig, "error"), await listed(rig, "feedback")) == (errors[1:2], [])


async def test_retention_takes_a_thread_off_the_lists(rig):
    service = await rig.start()
    rig.model.script = [fail(400)]
    await rig.ask("ann", "hi")
    assert await listed(rig, "error")
    await rig.stop(service)

    async def is_gone():
        return not await listed(rig, "error")

    await rig.start(session={"retention_days": 0.2 / 86400})
    await until(is_gone)


async def test_pages_give_each_thread_once_and_newest_first_however_they_are_spread(rig):
    await rig.start()
    index, chance, written = Index(rig.js, rig.names), random.Random(1), []
    for burst in (40, 1, 0, 0, 3, 25, 0, 0, 0):
        for _ in range(burst):
            written.append(f"s{len(written)}")
            await Flags(index).put("error", Conversation(written[-1], "default", "", ""))
        for _ in range(chance.randrange(100)):
            await index.put(rig.names.index("sender", "other"), b"{}")

    for limit in (1, 7, 69):
        found, before = [], None
        while before or not found:
            page = await reports_of(rig).flagged("error", before=before, limit=limit)
            found, before = found + [one.sender_id for one in page.conversations], page.next
        assert found == written[::-1]
