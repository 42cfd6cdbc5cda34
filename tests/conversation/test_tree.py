import asyncio

import pytest

from natter import AgentError, Block, Hooks
from natter.testing import call, fail
from tests.rig import until, user_texts
from tests.session.support import entry_saying
from tests.session.talk import Talk, sent, words


@pytest.fixture
async def talk():
    async with Talk() as talk:
        talk.answer = lambda request: "re " + user_texts(request)[-1][:10]
        yield talk


async def begin(talk, *texts, **options):
    agent = await talk.agent(**options)
    for text in texts:
        await agent.prompt(text)
    return agent


async def go_to(talk, agent, text, **fields):
    return await agent.command("navigate", entry_id=entry_saying(await talk.tree(), text), **fields)


async def test_the_next_message_after_navigate_starts_a_branch_and_the_old_one_stays(talk):
    agent = await begin(talk, "one", "two")
    await go_to(talk, agent, "re one")
    await agent.prompt("three")
    assert user_texts(talk.last) == ["one", "three"]

    await go_to(talk, agent, "re two")
    await (await talk.agent()).prompt("four")
    assert user_texts(talk.last) == ["one", "two", "four"] and not talk.summaries


async def test_navigate_to_a_question_then_continue_answers_it_again(talk):
    agent = await begin(talk, "one", "two")
    await go_to(talk, agent, "one")

    assert (await agent.resume()).text == "re one" and len(agent.state.messages) == 2


async def test_navigate_brings_back_the_settings_and_context_from_before_a_reset_or_compaction(talk):
    agent = await begin(talk, "one", words(900), words(900))
    await agent.command("configure", thinking_level="high")
    await agent.command("compact")
    await agent.reset()
    assert (agent.state.messages, agent.state.thinking_level) == ((), "high")

    await go_to(talk, agent, "re one")
    assert (len(agent.state.messages), agent.state.thinking_level) == (2, None)


async def test_only_the_branch_that_is_left_is_summarised(talk):
    agent = await begin(talk, "one", "two")
    left = agent.state.entry_ids[-1]
    reply = await go_to(talk, agent, "re one", summarize=True)
    await agent.prompt("three")

    assert "User: two" in talk.summaries[0] and "User: one" not in talk.summaries[0]
    assert "summary 1" in sent(talk.last) and "two" not in sent(talk.last)
    assert (await talk.tree()).entries[reply.result["leaf_id"]].from_id == left and reply.usage.input_tokens


async def test_a_branch_summary_is_of_what_the_model_saw(talk):
    agent = await begin(talk, "one", *(words(400, f"note-{number}") for number in range(30)))
    answer, talk.answer = talk.answer, lambda request: fail(400, "not allowed")
    with pytest.raises(AgentError):
        await agent.prompt("forbidden")
    talk.answer, compacted = answer, len(talk.summaries)
    await go_to(talk, agent, "re one", summarize=True)

    (prompt,) = talk.summaries[compacted:]
    assert f"summary {compacted}" in prompt and "note-29" in prompt
    assert "note-0" not in prompt and "forbidden" not in prompt


@pytest.mark.parametrize("answer", ["mine", Block("stay")])
async def test_a_hook_supplies_the_branch_summary_or_cancels_the_move(talk, answer):
    class Summariser(Hooks):
        async def before_summary(self, run, request):
            return answer if request.kind == "branch" else None

    agent = await begin(talk, "one", "two", hooks=[Summariser()])
    reply = await go_to(talk, agent, "re one", summarize=True)
    await agent.prompt("three")

    assert not talk.summaries
    assert reply.result["moved"] == ("mine" in sent(talk.last)) == ("two" not in sent(talk.last)) == (answer == "mine")


async def test_the_leaf_stays_if_the_summary_fails_or_is_aborted(talk):
    agent = await begin(talk, "one", "two")
    talk.summarise = lambda request: fail(503)
    with pytest.raises(AgentError, match="503"):
        await go_to(talk, agent, "re one", summarize=True)
    talk.summarise = lambda request: asyncio.Event().wait()
    moving = asyncio.create_task(go_to(talk, agent, "re one", summarize=True))
    await until(lambda: len(talk.summaries) == 2)
    await agent.abort()

    assert (await moving).status == "aborted"
    await agent.prompt("three")
    assert user_texts(talk.last) == ["one", "two", "three"]


@pytest.mark.parametrize("then", ["prompt", "summarize", "compact"])
@pytest.mark.parametrize("index", [1, 2], ids=["at the calls", "between the results"])
async def test_navigate_into_a_tool_batch_leaves_a_valid_history_and_runs_nothing_again(talk, index, then):
    ran = []

    def order(note: str) -> str:
        """Orders wine."""
        ran.append(note)
        return "ordered"

    answers = iter([call("order", {"note": words(900)}) + call("order", {"note": ""}), "done", "next"])
    talk.answer = lambda request: next(answers)
    agent = await begin(talk, "Order two", tools=[order])
    await agent.command("navigate", entry_id=agent.state.entry_ids[index], summarize=then == "summarize")
    if then == "compact":
        assert (await agent.command("compact")).result["compacted"]

    assert (await agent.prompt("And?")).text == "next" and len(ran) == 2
    told = sent(talk.last) + "".join(talk.summaries)
    assert told.count("ordered") >= 2 and "unknown" not in told
    await talk.store.import_jsonl(await talk.store.export_jsonl("default"), "valid")


async def test_the_latest_label_and_name_win_on_every_branch_and_a_blank_one_removes(talk):
    agent = await begin(talk, "one", "two")
    first, _, second, _ = agent.state.entry_ids
    for entry_id, label in [(first, "a"), (first, "b")]:
        await agent.command("label", entry_id=entry_id, label=label)
    await agent.command("name", name="Old")
    await agent.command("name", name=" New ")
    await agent.reset()
    await agent.command("label", entry_id=second, label="off the branch")
    tree = await talk.tree()
    assert (tree.labels, tree.name) == ({first: "b", second: "off the branch"}, "New")

    await agent.command("label", entry_id=first, label=" ")
    await agent.command("name", name="")
    tree = await talk.tree()
    assert (list(tree.labels), tree.name) == ([second], None)


@pytest.mark.parametrize("command", ["navigate", "label"])
async def test_an_unknown_entry_is_not_found(talk, command):
    agent = await begin(talk, "one")
    with pytest.raises(AgentError, match="no entry 'nothing'") as raised:
        await agent.command(command, entry_id="nothing")

    assert raised.value.code == "not_found" and len(agent.state.messages) == 2


async def test_the_service_shows_the_current_branch_and_counts_all_of_them(rig):
    service = await rig.start()
    await rig.answer("ann", "one")
    await rig.answer("ann", "two")
    target = (await rig.api("history", "ann"))["entries"][1]["id"]
    await rig.ask("ann", type="label", entry_id=target, label="here")
    await rig.ask("ann", type="navigate", entry_id=target)
    await rig.event("session_tree", leaf_id=target)
    await rig.stop(service)
    await rig.start()

    assert await rig.answer("ann", "three") == "heard one|three"
    history = await rig.api("history", "ann")
    assert (len(history["entries"]), history["labels"]) == (4, {target: "here"})
    assert (await rig.api("stats", "ann"))["messages"] == 6
    assert (await rig.ask("ann", type="fork"))["error"]["code"] == "invalid_message"
