import asyncio

import pytest

from natter import Agent, AgentError, ChatModel, Image, Reasoning, Text
from natter.agent.run import Deltas
from natter.testing import call, fail, say
from tests.agents import look, of_type, record, result_texts
from tests.rig import until, user_texts

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


async def test_a_tool_turn_gives_the_events_of_the_protocol_in_order(new_agent):
    agent = new_agent(tools=[look])
    events = record(agent)

    reply = await agent.prompt("call look x")

    assert (reply.text, reply.stop_reason) == ("tool said look(x)", "end_turn")
    message = ["message_start", "message_end"]
    assert [event.type for event in events if event.type != "message_update"] == [
        "agent_start",
        *["turn_start", *message, *message, "tool_execution_start", "tool_execution_end", *message, "turn_end"],
        *["turn_start", *message, "turn_end"],
        "agent_end",
    ]
    assert len({event.run_id for event in events}) == 1


async def test_usage_and_cost_are_on_each_message_and_summed_in_the_reply(new_agent, scripted):
    scripted.script = [
        call("look", {"value": "x"}, input_tokens=1000, output_tokens=10),
        say("done", input_tokens=2000, output_tokens=20),
    ]
    agent = new_agent({"prices": {"input": 1.0, "output": 100.0}}, tools=[look])

    reply = await agent.prompt("go")

    assert [agent.state.messages[index].usage.cost for index in (1, 3)] == pytest.approx([0.002, 0.004])
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (3000, 30)
    assert reply.usage.cost == pytest.approx(0.006)


async def test_max_turns_ends_the_run_and_resume_goes_on(new_agent, scripted):
    scripted.script = [call("look", {"value": "1"}), call("look", {"value": "2"}), "at last"]
    agent = new_agent(tools=[look], settings={"agent": {"max_turns": 2}})

    with pytest.raises(AgentError, match="2 model calls") as failure:
        await agent.prompt("go")

    assert failure.value.code == "max_turns"
    assert result_texts(agent) == ["look(1)", "look(2)"]
    assert (await agent.resume()).text == "at last"


async def test_an_image_reaches_the_model(new_agent, scripted):
    image = Image.from_bytes(PNG)

    await new_agent().prompt([Text("what is this?"), image])

    assert scripted.requests[0]["messages"][-1]["content"][1]["image_url"]["url"] == image.url


@pytest.mark.parametrize("shown", [False, True])
async def test_reasoning_is_stored_but_shown_only_when_asked_and_never_in_a_reply(new_agent, scripted, shown):
    scripted.script = [say("the answer", reasoning="secret thoughts")]
    agent = new_agent(settings={"agent": {"show_reasoning": shown}})
    events = record(agent)

    reply = await agent.prompt("think")

    assert list(reply.content) == [Text("the answer")]
    assert isinstance(agent.state.messages[-1].content[0], Reasoning)
    for event_type in ("message_update", "message_end"):
        assert ("secret" in repr(of_type(events, event_type))) == shown


async def test_deltas_add_up_to_the_answer_by_their_offsets(new_agent, scripted):
    scripted.script = [say("één twee drie vier 🍷 zes", pace_s=0.02)]
    agent = new_agent()
    events = record(agent)

    reply = await agent.prompt("count")

    text = ""
    for update in of_type(events, "message_update"):
        assert update.offset == len(text)
        text += update.delta
    assert text == reply.text


async def test_the_first_piece_goes_at_once_and_those_after_it_are_joined(monkeypatch):
    monkeypatch.setattr("natter.agent.run.next_beat", lambda now: now + 0.5)  # a real beat may be just due
    sent = []
    deltas = Deltas("entry", sent.append, show_reasoning=False)

    for piece in "abc":
        deltas.add("text", piece)

    assert [update.delta for update in sent] == ["a"]
    await until(lambda: len(sent) == 2)
    assert (sent[1].offset, sent[1].delta) == (1, "bc")


async def test_a_retry_voids_the_partial_text(new_agent, scripted):
    scripted.script = [b'data: {"choices": [{"delta": {"content": "half an"}}]}\n\n', "whole"]
    agent = new_agent()
    events = record(agent)

    assert (await agent.prompt("go")).text == "whole"

    seen = [(e.offset, e.delta) if e.type == "message_update" else e.type for e in events]
    assert seen[seen.index("llm_retry") - 1 :][:3] == [(0, "half an"), "llm_retry", (0, "whole")]


async def test_after_an_outage_the_message_is_kept_and_resume_answers_it(new_agent, scripted):
    scripted.script = [fail(503), "back"]
    agent = new_agent({"attempts": 1})
    events = record(agent)

    with pytest.raises(AgentError) as failure:
        await agent.prompt("anyone?")

    assert failure.value.code == "llm_unavailable"
    assert [event.type for event in events][-3:] == ["message_end", "turn_end", "agent_end"]
    assert (await agent.resume()).text == "back"
    assert user_texts(scripted.requests[-1]) == ["anyone?"]


async def test_there_is_nothing_to_continue_after_an_answer(new_agent):
    agent = new_agent()
    await agent.prompt("hi")

    with pytest.raises(AgentError, match="nothing to continue"):
        await agent.resume()


async def test_a_bug_in_a_model_is_an_internal_error_with_no_details():
    class Broken:
        name, context_window = "broken", 1000

        async def complete(self, request):
            raise KeyError("hunter2")

        async def aclose(self):
            await asyncio.sleep(0)

    async with Agent(Broken()) as agent:
        with pytest.raises(AgentError) as failure:
            await agent.prompt("hi")

    assert failure.value.code == "internal"
    assert "hunter2" not in failure.value.message


async def test_many_fast_streams_at_once_each_come_whole(scripted):
    scripted.script = lambda request: say(f"{user_texts(request)[0]} " * 30, pace_s=0.01)
    model = ChatModel("scripted", base_url=scripted.url, api_key_env="")

    async def listen(word):
        async with Agent(model) as agent:
            events = record(agent)
            reply = await agent.prompt(word)
        assert reply.text == "".join(update.delta for update in of_type(events, "message_update")) == f"{word} " * 30

    await asyncio.gather(*(listen(f"word{number}") for number in range(50)))
