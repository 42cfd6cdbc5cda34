"""What holds in memory, in JSONL files and in JetStream alike."""

import asyncio
import os
import typing

import pytest

from natter import Agent, AgentError, AssistantMessage, Image, StorageError, Text, ToolCall, Usage, UserMessage
from natter.agent.errors import Fenced
from natter.agent.messages import paired
from natter.runtime.views import stats_view
from natter.session.entries import AgentChange, Entry
from natter.session.session import Session
from tests.session.support import FIXTURE, echo, entry_saying, say

AWKWARD_IDS = [
    "ann",
    "Ann",
    "../ann",
    "/etc/ann",
    "a\\b",
    ".",
    "..",
    "nul",
    "a b.*>",
    "é",
    "e\u0301",
    "\0\n",
    "é" * 128,
]


async def test_a_session_is_created_opened_listed_and_deleted(store):
    assert await store.list() == []
    await store.create("ann", metadata={"shop": 7})
    await say(store, "bob", "hello")

    assert await say(store, "ann", "one") == "one"
    assert await say(store, "ann", "two") == "one|two"
    tree = await store.open("ann")
    assert (tree.header.id, tree.header.metadata, len(tree.entries)) == ("ann", {"shop": 7}, 4)
    assert await store.list() == ["ann", "bob"]

    await store.delete("ann")
    await store.delete("never there")
    assert await store.list() == ["bob"]
    with pytest.raises(AgentError, match="there is no session 'ann'"):
        await store.open("ann")
    assert await say(store, "ann", "three") == "three"


async def test_a_session_that_deleted_itself_or_was_only_refused_is_not_listed(store):
    async with Agent(echo, store=store, session_id="gone") as agent:
        await agent.prompt("hello")
        await agent.command("delete")
    async with Agent(echo, store=store, session_id="refused") as agent:
        with pytest.raises(AgentError, match="nothing to continue"):
            await agent.resume()

    assert await store.list() == []
    await store.create("gone")
    assert await say(store, "refused", "hello") == "hello"
    assert await store.list() == ["gone", "refused"]


async def test_any_text_is_an_id_of_its_own(store, tmp_path):
    for number, session_id in enumerate(AWKWARD_IDS):
        await store.create(session_id, metadata={"number": number})

    assert await store.list() == sorted(AWKWARD_IDS)
    assert [(await store.open(one)).header.metadata["number"] for one in AWKWARD_IDS] == list(range(len(AWKWARD_IDS)))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.parent == tmp_path / "sessions" and path.name.isascii() and path.name.islower() for path in files)
    for wrong in ("", "x" * 257, "\ud800"):
        with pytest.raises(AgentError, match="1 to 256 bytes"):
            await store.create(wrong)


@pytest.mark.parametrize("meanwhile", ["write", "delete", "delete and write"])
async def test_a_writer_that_has_fallen_behind_is_fenced(store, meanwhile):
    await say(store, "ann", "one")
    async with Agent(echo, store=store, session_id="ann") as stale:
        if "delete" in meanwhile:
            await store.delete("ann")
        if "write" in meanwhile:
            await say(store, "ann", "two")
        with pytest.raises(Fenced):
            await stale.prompt("lost")

        kept = {"write": "one|two|", "delete": "", "delete and write": "two|"}[meanwhile]
        assert (await stale.prompt("again")).text == f"{kept}again"


async def test_of_several_writers_at_once_exactly_one_gets_through(store):
    for round_number in range(1, 4):
        writers = [await Session.load("ann", store.journal("ann")) for _ in range(6)]
        for writer in writers:
            writer.add_message(UserMessage([Text("mine")]))
        outcomes = await asyncio.gather(*(writer.commit() for writer in writers), return_exceptions=True)

        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Fenced"] * 5 + ["NoneType"]
        assert len((await store.open("ann")).entries) == round_number


async def test_a_cancelled_write_is_completed_by_the_next(store):
    session = await Session.load("ann", store.journal("ann"))
    session.add_message(UserMessage([Text("one")]))
    writing = asyncio.create_task(session.commit())
    await asyncio.sleep(0)
    writing.cancel()
    await asyncio.wait([writing])
    session.add_message(UserMessage([Text("two")]))
    await session.commit()

    assert await say(store, "ann", "three") == "one|two|three"


async def test_a_fork_is_whole_or_at_an_entry_or_before_a_user_message(store):
    await store.create("ann", metadata={"shop": 7})
    await say(store, "ann", "one", "two")
    source = await store.open("ann")
    async with Agent(echo, store=store, session_id="ann") as agent:
        await agent.command("label", entry_id=entry_saying(source, "one"), label="first")
        await agent.command("label", entry_id=entry_saying(source, "two"), label="second")
        await agent.command("name", name="Wine")
        await agent.reset()
    exported = await store.export_jsonl("ann")

    await store.fork("ann", "whole")
    await store.fork("ann", "at", at=entry_saying(source, "two"))
    await store.fork("ann", "before", before=entry_saying(source, "two"))
    await store.fork("ann", "empty", before=entry_saying(source, "one"))

    assert (await store.open("whole")).entries == (await store.open("ann")).entries
    fork = await store.open("before")
    assert (fork.header.parent_session, fork.header.metadata, fork.name) == ("ann", {"shop": 7}, "Wine")
    assert list(fork.labels.values()) == ["first"]
    answers = [await say(store, name, "x") for name in ("whole", "at", "before", "empty")]
    assert answers == ["x", "one|two|x", "one|x", "x"]
    assert await store.export_jsonl("ann") == exported
    await store.import_jsonl(await store.export_jsonl("before"), "valid")


async def test_a_fork_or_import_that_cannot_be_made_changes_nothing(store):
    await say(store, "ann", "one", "two")
    await say(store, "bob", "mine")
    answer = entry_saying(await store.open("ann"), "one|two")

    for attempt, problem in [
        (store.fork("ann", "bob"), "'bob' exists already"),
        (store.import_jsonl(FIXTURE.read_bytes(), "bob"), "'bob' exists already"),
        (store.create("bob"), "'bob' exists already"),
        (store.fork("eve", "new"), "no session 'eve'"),
        (store.fork("ann", "new", at="nothing"), "no entry 'nothing'"),
        (store.fork("ann", "new", before=answer), "not a user message"),
        (store.fork("ann", "new", at=answer, before=answer), "not both"),
    ]:
        with pytest.raises(AgentError, match=problem):
            await attempt
    with pytest.raises(StorageError, match="line 21 is cut off"):
        await store.import_jsonl(FIXTURE.read_bytes()[:-9], "new")

    assert await store.list() == ["ann", "bob"]
    assert await say(store, "bob", "still") == "mine|still"


async def test_a_fork_at_a_call_closes_it_and_does_not_run_it(store):
    await store.import_jsonl(FIXTURE.read_bytes(), "ann")
    await store.fork("ann", "fork", at="a1")
    searches = []

    def search(label: str) -> str:
        """Finds a wine."""
        searches.append(label)
        return "found"

    async with Agent(echo, tools=[search], store=store, session_id="fork") as agent:
        await agent.resume()
        assert agent.state.messages[2].content[0].text == "Barbera 2019, 24 €"
        assert list(agent.state.messages) == paired(agent.state.messages)
    assert searches == []


async def test_the_first_version_of_the_format_opens_and_is_exported_as_it_came(store):
    session_id = await store.import_jsonl(FIXTURE.read_bytes())

    assert await store.export_jsonl(session_id) == FIXTURE.read_bytes()
    tree = await store.open(session_id)
    assert {type(entry) for entry in tree.entries.values()} == set(typing.get_args(Entry)) - {AgentChange}
    assert (session_id, tree.name, tree.labels) == ("ann@example.com", "Dinner on Friday", {"a2": "the red"})
    stats = stats_view(await Session.load(session_id, store.journal(session_id)))
    assert (stats.messages, stats.cached_tokens, stats.uncached_tokens) == (9, 1850, 1230)
    assert (stats.total_tokens, stats.cost, stats.compactions) == (3150, 0.5, 1)
    async with Agent(echo, models={"fast": echo}, store=store, session_id=session_id) as agent:
        state = agent.state
        assert state.entry_ids == ("short", "u4", "a4")
        assert (state.model, state.thinking_level, state.tools) == ("fast", "low", ["search"])


async def test_export_then_import_keeps_an_image_larger_than_a_nats_message(store):
    image = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(1 << 20))
    async with Agent(echo, store=store, session_id="ann") as agent:
        await agent.prompt([Text("\x1b[2J \x9b \u2028 \u202e \\u0041"), image])
    exported = await store.export_jsonl("ann")
    await store.import_jsonl(exported, "copy")

    assert exported.isascii() and b"\x1b" not in exported and exported.count(b"\n") == 3
    original, copy = await store.open("ann"), await store.open("copy")
    assert copy.entries == original.entries
    assert next(iter(copy.entries.values())).message.content[1] == image


async def test_after_a_crash_a_side_effect_is_not_repeated(store):
    orders, ordering = [], asyncio.Event()

    async def order() -> str:
        """Orders wine."""
        orders.append("order")
        ordering.set()
        await asyncio.Event().wait()

    async def model(request):
        if len(request.messages) == 1:
            return AssistantMessage([ToolCall("", "order", {})], "tool_use", Usage())
        return request.messages[-1].content[0].text

    crashed = Agent(model, tools=[order], store=store, session_id="ann")
    crashed.follow_up("Order it")
    await ordering.wait()
    await crashed._host.close(StorageError("crashed"))

    async with Agent(model, tools=[order], store=store, session_id="ann") as agent:
        assert "outcome unknown" in (await agent.resume()).text.lower()
    assert orders == ["order"]
