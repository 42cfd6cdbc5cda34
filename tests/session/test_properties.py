"""What holds for any history: of a compaction, and of a snapshot."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from natter import AssistantMessage, Image, MemoryStore, Text, ToolCall, ToolMessage, Usage, UserMessage
from natter.agent.errors import ContextOverflow
from natter.agent.messages import paired
from natter.agent.text import new_id
from natter.conversation.withholding import withhold_cause
from natter.runtime.store import JetStreamStore
from natter.session import compaction
from natter.session.compaction import shortened
from natter.session.entries import ActiveToolsChange, Compaction, Leaf, ModelChange, SessionInfo, ThinkingLevelChange
from natter.session.session import Session
from natter.session.store import MemoryJournal
from tests.rig import until

TEXTS = st.builds(lambda unit, count: unit * count, st.sampled_from(["wine ", "酒", "é", "🍷"]), st.integers(1, 2500))
SAID = st.one_of(
    st.tuples(st.sampled_from(["user", "image", "answer"]), TEXTS),
    st.tuples(st.just("calls"), st.lists(TEXTS, max_size=3)),
)
WINDOWS = st.sampled_from([1000, 4000, 16_000, 128_000])


def add(session, kind, value):
    if kind in ("user", "image"):
        session.add_message(UserMessage([Text(value), *[Image("https://example.com/a.png")] * (kind == "image")]))
    elif kind == "answer":
        session.add_message(AssistantMessage([Text(value)], "end_turn", Usage(len(value) * 2, 10, cost=0.1)))
    else:
        calls = [ToolCall(new_id(), "read", {}) for _ in value]
        session.add_message(AssistantMessage([Text("Reading."), *calls], "tool_use", Usage()))
        for call, text in zip(calls, value, strict=True):
            session.add_message(ToolMessage(call.id, "read", [Text(text)]))


def compact(session, window, summary):
    if plan := compaction.plan(session.state.branch, 100, window, compaction.CompactionSettings()):
        session.add(Compaction, shortened(summary * 100, plan.summary_tokens), plan.first_kept_id, 0, Usage(5, 5))
    return plan


@given(st.lists(st.lists(SAID, min_size=1, max_size=8), min_size=1, max_size=3), WINDOWS, TEXTS)
def test_a_compaction_halves_fits_and_keeps_calls_with_results_and_the_settings(stretches, window, summary):
    session = asyncio.run(Session.load("ann", MemoryStore().journal("ann")))
    session.add(ModelChange, "fast")
    session.add(ThinkingLevelChange, "low")
    session.add(ActiveToolsChange, [])
    branch = session.state.branch
    for stretch in stretches:
        for said in stretch:
            add(session, *said)
        before, messages = branch.estimated_tokens, branch.messages[branch.summary is not None :]

        if plan := compact(session, window, summary):
            assert branch.estimated_tokens <= before // 2
            assert not compaction.is_due(branch, 100, window, compaction.CompactionSettings())
            assert plan.messages + branch.messages[1:] == messages
            assert paired(plan.messages) == plan.messages and paired(branch.messages) == branch.messages
        else:
            assert before < 200 or window == 1000
        assert (branch.model, branch.thinking_level, branch.active_tools) == ("fast", "low", [])


class Snapshotting(MemoryJournal):
    """Takes a snapshot when told to."""

    due, snapshot = False, None

    def wants_snapshot(self, size_bytes, *, urgent):
        return self.due

    def save_snapshot(self, state, format):
        self.snapshot = (self.position, state)

    async def load_snapshot(self):
        return self.snapshot


CHANGES = st.tuples(st.sampled_from(["compact", "navigate", "reset", "withhold", "model", "name"]), st.integers(0, 99))


@given(st.lists(st.tuples(st.one_of(SAID, CHANGES), st.booleans()), max_size=20))
def test_a_snapshot_and_its_tail_give_the_same_state_as_the_whole_journal(steps):
    async def change(session, kind, value):
        tree = await session.tree()
        targets = [entry.id for entry in tree.entries.values() if not isinstance(entry, Leaf)]
        match kind:
            case "compact":
                compact(session, 4000, "summary")
            case "navigate" if targets:
                session.move_leaf(targets[value % len(targets)], tree)
                await session.close_open_calls(tree)
            case "navigate" | "reset":
                session.add(Leaf, None)
            case "withhold":
                withhold_cause(session, ContextOverflow("too long"))
            case "model" | "name":
                session.add(ModelChange if kind == "model" else SessionInfo, str(value))
            case _:
                add(session, kind, value)

    async def check():
        sessions = {}
        journal = Snapshotting(sessions, "ann")
        live = await Session.load("ann", journal)
        for step, journal.due in steps:
            await change(live, *step)
            await live.commit()
            quick, full = await Session.load("ann", journal), await Session.load("ann", MemoryJournal(sessions, "ann"))
            assert quick.state == full.state == live.state

    asyncio.run(check())


async def test_jetstream_loads_the_same_state_from_a_snapshot_as_from_the_start(rig):

    store = JetStreamStore(rig.js, rig.names)
    await rig.start(llm={"context_window": 4000})
    rig.model.script = lambda request: "ok"
    for number in range(24):
        await rig.answer("ann", "wine " * 200, id=f"m{number}")
    target = (await rig.api("history", "ann", latest=True, limit=5))["entries"][0]["id"]
    await rig.ask("ann", type="navigate", entry_id=target, summarize=True)
    await rig.ask("ann", type="approve", call_id="nothing", approved=True)
    await rig.answer("ann", "last")
    journal = store.journal("ann")
    await journal.open()
    assert (await until(journal.load_snapshot))[0] < journal.position

    quick = await Session.load("ann", journal)
    await rig.js.purge(rig.names.snapshot_stream, rig.names.snapshot("ann"))
    assert quick.state == (await Session.load("ann", store.journal("ann"))).state
    assert (await quick.stored_reply("m3")).in_reply_to == ["m3"]
