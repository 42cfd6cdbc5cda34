import asyncio
import importlib
import inspect
import re
import subprocess
import sys

import pytest

import natter
from natter import Agent, AgentError, ChatModel, ConfigError, MemoryStore, NatterError, StorageError
from natter.agent.messages import text_of
from natter.testing import call, say
from tests.agents import Gate, look, of_type, record, result_texts
from tests.rig import until


async def parrot(request):
    return f"{request.system_prompt} {len(request.messages)} {text_of(request.messages[-1].content)}"


async def test_any_async_callable_is_a_model_and_messages_begin_the_history():
    messages = [{"role": "user", "content": "earlier"}, {"role": "assistant", "content": "noted"}]

    async with Agent(parrot, system_prompt="Polly:", messages=messages) as agent:
        assert (await agent.prompt("cracker")).text == "Polly: 3 cracker"


async def test_a_stored_session_goes_on_and_is_not_seeded_twice():
    options = {"store": MemoryStore(), "system_prompt": "", "messages": [{"role": "user", "content": "seed"}]}
    async with Agent(parrot, **options) as agent:
        await agent.prompt("one")

    async with Agent(parrot, **options) as agent:
        assert len(agent.state.messages) == 3
        assert (await agent.prompt("two")).text == " 4 two"


async def test_resume_finishes_a_stored_run_and_repeats_only_what_is_safe(new_agent, scripted):
    scripted.script = [
        call("write", {"value": "a"}) + call("read", {"value": "b"}) + call("look", {"value": "c"}),
        "ok",
    ]
    write, read = Gate(), Gate("read", read_only=True)
    options = {"store": MemoryStore(), "tools": [write.tool, read.tool, look]}
    crashed = new_agent(settings={"tools": {"execution": "parallel"}}, **options)
    crashed.steer("go")
    await until(lambda: write.started and read.started)
    await crashed._host.close(NatterError("crash"))
    read.open.set()

    agent = new_agent(**options)
    assert (await agent.resume()).text == "ok"

    assert (write.started, read.started) == (["a"], ["b", "b"])
    assert "outcome unknown" in result_texts(agent)[0]
    assert result_texts(agent)[1:] == ["read(b)", "look(c)"]


async def test_a_second_writer_is_fenced_and_then_sees_what_the_first_wrote():
    store = MemoryStore()
    async with Agent(parrot, store=store) as first, Agent(parrot, store=store) as second:
        await first.prompt("one")

        with pytest.raises(StorageError):
            await second.prompt("two")
        assert (await second.prompt("two")).text.endswith("3 two")


async def test_listeners_unsubscribe_and_cannot_break_the_run():
    heard, awaited = [], []

    async def later(event):
        awaited.append(event)

    async with Agent(parrot) as agent:
        agent.subscribe(lambda event: 1 / 0)
        agent.subscribe(later)
        unsubscribe = agent.subscribe(heard.append)
        await agent.prompt("one")
        unsubscribe()
        await agent.prompt("two")

    assert [event.type for event in heard].count("agent_end") == 1
    await until(lambda: len(awaited) == 2 * len(heard))


async def test_wait_for_idle_waits_for_what_nobody_awaits():
    async with Agent(parrot) as agent:
        agent.follow_up("one"), agent.follow_up("two")
        assert agent.state.is_running

        await agent.wait_for_idle()

        assert (len(agent.state.messages), agent.state.is_running) == (4, False)


async def test_closing_aborts_and_refuses_more(new_agent):
    gate = Gate()
    agent = new_agent(tools=[gate.tool])
    reply = asyncio.create_task(agent.prompt("call write x"))
    await until(lambda: gate.started)

    await agent.aclose()

    assert (await reply).status == "aborted"
    with pytest.raises(NatterError, match="closed"):
        await agent.prompt("more")


@pytest.mark.parametrize("content", ["", "  ", [], [42], None])
async def test_an_empty_or_malformed_prompt_is_refused(content):
    async with Agent(parrot) as agent:
        with pytest.raises(AgentError) as refusal:
            await agent.prompt(content)

    assert refusal.value.code == "invalid_message"


async def test_closing_an_agent_leaves_a_shared_model_to_the_others(scripted):
    scripted.script = [say("word " * 30, pace_s=0.02)]
    model = ChatModel("scripted", base_url=scripted.url, api_key_env="")
    async with Agent(model) as talking:
        events = record(talking)
        reply = talking.steer("talk")
        await until(lambda: of_type(events, "message_update"))

        await Agent(model).aclose()

        assert (await asyncio.wait_for(reply, 30)).text == "word " * 30


async def test_a_closed_agent_does_not_resume(new_agent):
    gate = Gate()
    options = {"store": MemoryStore(), "tools": [gate.tool]}
    crashed = new_agent(**options)
    crashed.steer("call write x")
    await until(lambda: gate.started)
    await crashed._host.close(NatterError("crash"))
    agent = new_agent(**options)
    await agent.aclose()

    with pytest.raises(NatterError, match="closed"):
        await agent.resume()


async def test_a_call_from_another_thread_is_refused_and_leaves_nothing_behind():
    async with Agent(parrot, system_prompt="") as agent:
        with pytest.raises(RuntimeError, match="sync tool or hook"):
            await asyncio.to_thread(agent.steer, "from a thread")

        assert (await agent.prompt("hi")).text == " 1 hi"


async def test_metadata_that_could_not_be_read_back_is_refused():
    async with Agent(parrot) as agent:
        with pytest.raises(AgentError, match="`metadata` must be a mapping"):
            await agent.prompt("hi", metadata="gold")


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ({"role": "system", "content": "Be kind."}, "system_prompt"),
        ({"role": "assistant", "content": "Looking.", "tool_calls": [{"id": "c1"}]}, "ToolCall"),
    ],
)
def test_a_message_that_cannot_begin_the_history_gets_advice(message, advice):
    with pytest.raises(ValueError, match=advice):
        Agent(parrot, messages=[message])


def test_a_wrong_setting_is_named():
    with pytest.raises(ConfigError, match=r"agent\.max_turn: unknown key"):
        Agent(parrot, settings={"agent": {"max_turn": 3}})


def test_a_second_model_named_default_is_refused():
    with pytest.raises(ConfigError, match='models: "default"'):
        Agent(parrot, models={"default": parrot})


def test_every_export_is_what_type_checkers_are_told():
    told = re.findall(r"^    from (natter\S+) import (\w+) as \2$", inspect.getsource(natter), re.MULTILINE)

    assert {name: getattr(natter, name) for name in natter.__all__} == {
        name: getattr(importlib.import_module(module), name) for module, name in told
    }


def test_the_library_loads_no_nats():
    code = "import sys, natter; natter.Agent, natter.ChatModel, natter.tool; assert 'nats' not in sys.modules"

    subprocess.run([sys.executable, "-c", code], check=True)
