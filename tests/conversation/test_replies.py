"""An `ok` reply has the answer in it, and says where that is from."""

import itertools
import types

import pytest

from natter import AgentError, ToolContext, ToolResult
from natter.testing import call, say
from tests.agents import Gate, look, of_type, record
from tests.rig import until, user_texts

NOTHING = say("")


@pytest.mark.parametrize("nothing", [NOTHING, say(" \n"), say("", reasoning="Hm.")])
async def test_a_model_that_says_nothing_is_asked_again(new_agent, scripted, nothing):
    scripted.script = [nothing, nothing, "Barbera.", "Yes."]
    agent = new_agent()

    assert (await agent.prompt("A red?")).text == "Barbera."
    await agent.prompt("Dry?")

    assert [message["role"] for message in scripted.requests[-1]["messages"]] == ["system", "user", "assistant", "user"]


async def test_a_model_that_stays_silent_gives_an_error_and_continue_tries_again(new_agent, scripted):
    scripted.script = [NOTHING] * 3 + ["Barbera."]
    agent = new_agent()

    with pytest.raises(AgentError, match="without an answer") as failure:
        await agent.prompt("A red?")

    assert failure.value.code == "llm_unavailable" and (await agent.resume()).text == "Barbera."


async def test_reasoning_that_uses_up_the_output_is_named_as_the_cause(new_agent, scripted):
    scripted.script = [say("", reasoning="Hm, hm.", finish_reason="length")]

    with pytest.raises(AgentError, match="output tokens"):
        await new_agent().prompt("A red?")


@pytest.mark.parametrize(
    ("after", "text"), [([NOTHING] * 3, "Try the Barbera."), ([NOTHING, "In stock."], "In stock.")]
)
async def test_the_text_beside_a_call_is_the_answer_if_no_other_comes(new_agent, scripted, after, text):
    scripted.script = [call("look", {"value": "x"}, text="Try the Barbera."), *after]
    agent = new_agent(tools=[look])

    reply = await agent.prompt("A red?")

    assert reply.text == text
    assert agent.state.messages[agent.state.entry_ids.index(reply.entry_id)].content[0].text == text


async def test_the_text_beside_a_call_that_was_denied_is_no_answer(new_agent, scripted):
    scripted.script = [call("look", {"value": "x"}, text="I have paid it."), *[NOTHING] * 3]
    agent = new_agent(tools=[look], settings={"tools": {"approval": ["look"]}})
    reply = agent.steer("Pay.")
    (request,) = await until(lambda: agent.state.pending_approvals)
    await agent.approve(request.call_id, False)

    with pytest.raises(AgentError, match="without an answer"):
        await reply


@pytest.mark.parametrize("ending", ["terminate", "stopped"])
async def test_a_run_that_a_tool_or_a_hook_ends_keeps_the_models_answer(new_agent, scripted, ending):
    def hang_up() -> ToolResult:
        """Hangs up."""
        return ToolResult([], terminate=ending == "terminate")

    scripted.script = [call("look", {"value": "x"}, text="Goodbye."), call("hang_up")]
    stop = types.SimpleNamespace(after_turn=lambda run, turn: turn.number == 2)

    reply = await new_agent(tools=[look, hang_up], hooks=[stop]).prompt("Bye.")

    assert (reply.text, reply.stop_reason) == ("Goodbye.", ending)


async def test_a_run_that_is_stopped_after_a_failed_call_does_not_claim_its_success(new_agent, scripted):
    scripted.script = [call("look", {}, text="I have paid it.")]

    reply = await new_agent(tools=[look], hooks=[types.SimpleNamespace(after_turn=lambda *_: True)]).prompt("Pay.")

    assert (reply.text, reply.stop_reason, reply.entry_id) == ("", "stopped", None)


async def test_an_answer_of_an_earlier_run_is_never_passed_off_as_this_one(new_agent, scripted):
    scripted.script = ["Barbera.", *[NOTHING] * 3]
    agent = new_agent()
    await agent.prompt("A red?")

    with pytest.raises(AgentError):
        await agent.prompt("A white?")


async def test_a_reply_names_its_entry_and_its_run(new_agent, scripted):
    scripted.script = ["Barbera.", say("Soave " * 500, pace_s=0.02)]
    agent = new_agent()
    events = record(agent)

    whole = await agent.prompt("A red?")
    cut_short = agent.steer("A white?")
    await until(lambda: any("Soave" in event.delta for event in of_type(events, "message_update")))
    command = await agent.abort()

    replies = [whole, await cut_short]
    assert [reply.entry_id for reply in replies] == list(agent.state.entry_ids[1::2])
    assert [reply.run_id for reply in replies] == [event.run_id for event in of_type(events, "agent_end")]
    assert (command.entry_id, command.run_id) == (None, None)


async def test_an_answer_that_is_made_again_has_the_metadata_of_its_question(new_agent):
    def shop(value: str, context: ToolContext) -> str:
        """Names the shop."""
        return context.metadata.get("shop", "none")

    agent = new_agent(tools=[shop])
    await agent.prompt("call shop x", metadata={"shop": "Utrecht"})
    question = agent.state.entry_ids[0]
    await agent.prompt("call shop y", metadata={"shop": "Turin"})

    await agent.command("navigate", entry_id=question)
    again = await agent.resume()

    assert (again.text, again.metadata) == ("tool said Utrecht", None)


@pytest.mark.parametrize(("values", "runs"), [("a", 5), ("ab", 6)])
async def test_calls_that_go_round_in_circles_are_stopped(new_agent, scripted, values, runs):
    gate = Gate()
    gate.open.set()
    scripted.script = (call("write", {"value": value}) for value in itertools.cycle(values))

    with pytest.raises(AgentError, match="same calls") as failure:
        await new_agent(tools=[gate.tool]).prompt("Order it.")

    assert (failure.value.code, len(gate.started), len(scripted.requests)) == ("max_turns", runs, runs + 2)


async def test_a_model_that_heeds_the_warning_gets_to_answer(new_agent, scripted):
    scripted.script = [call("look", {"value": "x"})] * 6 + [call("look", {"value": "y"}), "Not there."]

    assert (await new_agent(tools=[look]).prompt("Find it.")).text == "Not there."
    assert [message["content"] for message in scripted.requests[-1]["messages"]][-1] == "look(y)"


async def test_polling_for_a_result_that_changes_is_left_alone(new_agent, scripted):
    steps = itertools.count()

    async def poll() -> int:
        """Polls."""
        return next(steps)

    scripted.script = [call("poll")] * 12 + ["Done."]

    assert (await new_agent(tools=[poll]).prompt("Wait.")).text == "Done." and next(steps) == 12


@pytest.mark.parametrize("written", ["", "Well, you take"])
async def test_a_turn_that_the_model_refused_leaves_the_context(new_agent, scripted, written):
    scripted.script = ["Hello.", say(written, finish_reason="content_filter"), "Barbera."]
    agent = new_agent()
    await agent.prompt("Hi")

    if written:
        assert (await agent.prompt("forbidden")).stop_reason == "content_filter"
    else:
        with pytest.raises(AgentError, match="declined"):
            await agent.prompt("forbidden")
    await agent.prompt("A red?")

    assert [message["content"] for message in scripted.requests[-1]["messages"][1:]] == ["Hi", "Hello.", "A red?"]


async def test_a_turn_that_was_refused_after_its_calls_goes_whole_at_the_second_refusal(new_agent, scripted):
    refusal = say("No.", finish_reason="content_filter")
    scripted.script = ["Hello.", call("look", {"value": "x"}), refusal, refusal, "Barbera."]
    agent = new_agent(tools=[look])
    for text in ("Hi", "forbidden", "A red?", "A red, please?"):
        await agent.prompt(text)

    assert user_texts(scripted.requests[-2]) == ["Hi", "forbidden", "A red?"]
    assert [one["content"] for one in scripted.requests[-1]["messages"][1:]] == ["Hi", "Hello.", "A red, please?"]
