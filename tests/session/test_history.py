"""`api.history` reads only as far back as its answer needs."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter import AgentError, MemoryStore, Text, UserMessage
from natter.runtime.store import JetStreamStore
from natter.runtime.views import Page, history_view
from natter.session.entries import Label, Leaf
from natter.session.session import Session
from natter.session.tree import read_recent, read_tree


def texts(history):
    return [entry["message"]["content"][0]["text"] for entry in history["entries"]]


async def write_numbers(rig, count):
    session = await Session.load("ann", JetStreamStore(rig.js, rig.names).journal("ann"))
    ids = []
    for number in range(count):
        ids.append(session.add_message(UserMessage([Text(str(number))])).id)
        await session.commit()
    return ids


async def test_pages_go_both_ways_and_those_near_the_end_read_little(rig):
    await rig.start()
    ids = await write_numbers(rig, 300)
    reads = await rig.collect(f"$JS.API.STREAM.MSG.GET.{rig.names.journal_stream}")

    latest = await rig.api("history", "ann", latest=True, limit=3)
    earlier = await rig.api("history", "ann", before=latest["entries"][0]["id"], limit=2)
    missed = await rig.api("history", "ann", after=ids[-3])

    assert (texts(latest), latest["has_more"]) == (["297", "298", "299"], True)
    assert (texts(earlier), earlier["has_more"]) == (["295", "296"], True)
    assert (texts(missed), missed["has_more"]) == (["298", "299"], False)
    assert 3 <= len(reads) < 60
    first = await rig.api("history", "ann", before=ids[2])
    assert (texts(first), first["has_more"]) == (["0", "1"], False)
    assert texts(await rig.api("history", "ann", limit=2)) == ["0", "1"]
    assert (await rig.api("history", "ann", before="nothing"))["error"]["code"] == "not_found"
    assert "only one of" in (await rig.api("history", "ann", after=ids[0], latest=True))["error"]["message"]


STEPS = st.tuples(st.sampled_from(["say"] * 12 + ["label", "navigate", "reset"]), st.integers(0, 99))


@pytest.mark.parametrize("direction", ["after", "before", "latest"])
@given(st.lists(STEPS, min_size=20, max_size=90), st.integers(0, 99), st.integers(1, 30))
def test_a_page_is_the_same_as_if_the_whole_journal_had_been_read(direction, steps, start, limit):
    def answer(tree, page):
        try:
            return history_view("ann", tree, page, False, 1 << 20)
        except AgentError as error:
            return error.code

    async def check():
        journal = MemoryStore().journal("ann")
        session, ids = await Session.load("ann", journal), []
        for step, number in [("say", 0), *steps]:
            if step == "say":
                ids.append(session.add_message(UserMessage([Text("x")])).id)
            elif step == "label":
                session.add(Label, ids[number % len(ids)], "x" * (number % 3))
            else:
                session.add(Leaf, ids[number % len(ids)] if step == "navigate" else None)
            await session.commit()
        page = Page(limit=limit, **{direction: direction == "latest" or ids[-start % len(ids)]})
        assert answer(await read_recent(journal, page.lies_within), page) == answer(await read_tree(journal), page)

    asyncio.run(check())
