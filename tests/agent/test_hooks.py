import asyncio
import threading
import types
from dataclasses import replace

import pytest
import structlog

from natter import (
    Agent,
    Block,
    ChatModel,
    ConfigError,
    CustomMessage,
    Hooks,
    Text,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from natter.testing import call
from tests.agents import Gate, look, result_texts, results
from tests.rig import text_of, until, user_texts


def hook(**functions):
    return types.SimpleNamespace(**functions)


async def test_before_run_adds_messages_and_changes_the_system_prompt_for_that_run(new_agent, scripted):
    class Greets(Hooks):
        def before_run(self, run, start):
            if start.prompt[0].content[0].text.startswith("call"):
                note = CustomMessage("profile", [Text(f"tier {run.metadata['tier']} for {run.sender_id}")])
                return replace(start, system_prompt="Be brief.", messages=[note])
            return None

    agent = new_agent(tools=[look], hooks=[Greets], system_prompt="Be kind.", session_id="ann")
    scripted.script = [call("look", {"value": "x"}), "done", "hello"]

    await agent.prompt("call", metadata={"tier": "gold"})
    await agent.prompt("hi")

    assert [text_of(request["messages"][0]) for request in scripted.requests] == ["Be brief.", "Be brief.", "Be kind."]
    assert user_texts(scripted.requests[-1]) == ["call", "tier gold for ann", "hi"]


async def test_hooks_chain_in_order_sync_or_async(new_agent, scripted):
    async def second(run, request):
        return replace(request, system_prompt=request.system_prompt + " two")

    first = hook(before_request=lambda run, request: replace(request, system_prompt="one"))

    await new_agent(hooks=[first, hook(before_request=second)]).prompt("hi")

    assert text_of(scripted.requests[0]["messages"][0]) == "one two"


async def test_a_pruned_request_is_mended_and_the_history_is_untouched(new_agent, scripted):
    def prune(run, request):
        kept = [message for message in request.messages if not isinstance(message, ToolMessage)]
        return replace(request, messages=[*kept, UserMessage([Text("injected")])])

    scripted.script = [call("look", {"value": "x"}), "done"]
    agent = new_agent(tools=[look], hooks=[hook(before_request=prune)])

    await agent.prompt("go")

    assert user_texts(scripted.requests[1]) == ["go", "injected"]
    assert "look(x)" not in str(scripted.requests[1])
    assert result_texts(agent) == ["look(x)"]
    assert len(agent.state.messages) == 4


async def test_a_tool_that_a_hook_filtered_out_does_not_run(new_agent, scripted):
    gate = Gate()
    only_safe = hook(before_request=lambda run, request: replace(request, tools=[look]))

    reply = await new_agent(tools=[gate.tool, look], hooks=[only_safe]).prompt("call write x")

    assert "no tool named 'write'" in reply.text
    assert not gate.started


async def test_a_hook_picks_the_model_and_thinking_level_of_the_next_turn(new_agent, scripted):
    def escalate(run, request):
        return replace(request, model="deep", thinking_level="high") if request.turn == 2 else None

    deep = ChatModel("deep-one", base_url=scripted.url, api_key_env="")
    await new_agent(tools=[look], models={"deep": deep}, hooks=[hook(before_request=escalate)]).prompt("call look x")

    assert [(r["model"], r.get("reasoning_effort")) for r in scripted.requests] == [
        ("scripted", None),
        ("deep-one", "high"),
    ]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"model": "depe"}, "no model named 'depe'"),
        ({"thinking_level": "hihg"}, "not a thinking level"),
        ({"messages": [UserMessage("bare text")]}, "`content` cannot hold a str"),
    ],
)
async def test_a_mistake_in_a_changed_request_is_logged_and_not_sent(new_agent, scripted, mistake, cause):
    deep = ChatModel("deep-one", base_url=scripted.url, api_key_env="")
    agent = new_agent(
        models={"deep": deep}, hooks=[hook(before_request=lambda run, request: replace(request, **mistake))]
    )
    await agent.command("configure", model="deep")

    with structlog.testing.capture_logs() as logs:
        await agent.prompt("hi")

    [request] = scripted.requests
    assert (request["model"], request.get("reasoning_effort"), user_texts(request)) == ("deep-one", None, ["hi"])
    assert any(cause in line.get("error", "") for line in logs)


async def test_hooks_give_the_key_edit_the_payload_and_see_the_response(new_agent, scripted):
    seen = []
    hooks = hook(
        api_key=lambda run, model: f"key-for-{model}",
        edit_payload=lambda run, payload: payload | {"user": run.sender_id},
        on_response=lambda run, status, headers: seen.append((status, headers["content-type"])),
    )

    await new_agent(hooks=[hooks], session_id="ann").prompt("hi")

    assert scripted.headers[0]["Authorization"] == "Bearer key-for-scripted"
    assert scripted.requests[0]["user"] == "ann"
    assert seen == [(200, "text/event-stream")]


def raises(*_):
    raise RuntimeError("a bug")


async def hangs(*_):
    await asyncio.Event().wait()


def hangs_in_a_thread(*_):
    threading.Event().wait(3)


@pytest.mark.parametrize(
    ("before_tool", "reason"),
    [
        (lambda run, call: Block(f"not {call.arguments['value']}"), "not x"),
        *[(broken, "failed") for broken in (raises, hangs, hangs_in_a_thread, lambda run, call: False)],
    ],
)
async def test_a_before_tool_hook_that_objects_or_fails_blocks_the_call(new_agent, before_tool, reason):
    gate = Gate()
    agent = new_agent(
        tools=[gate.tool], hooks=[hook(before_tool=before_tool)], settings={"agent": {"hook_timeout_s": 0.5}}
    )

    reply = await agent.prompt("call write x")

    assert "blocked" in reply.text and reason in reply.text
    assert not gate.started


@pytest.mark.parametrize("broken", [raises, hangs, lambda *_: 42])
async def test_any_other_hook_that_fails_is_passed_over(new_agent, broken):
    points = "before_run before_request edit_payload api_key on_response after_tool after_turn on_event".split()  # noqa: SIM905
    agent = new_agent(
        tools=[look], hooks=[hook(**dict.fromkeys(points, broken))], settings={"agent": {"hook_timeout_s": 0.01}}
    )

    assert (await agent.prompt("call look x")).text == "tool said look(x)"


@pytest.mark.parametrize(
    "hooks",
    [
        hook(before_run=lambda run, start: replace(start, messages=["just a string"])),
        hook(before_request=lambda run, request: replace(request, messages=["just a string"])),
        hook(before_request=lambda run, request: replace(request, tools=["look"])),
        hook(before_request=lambda run, request: replace(request, system_prompt=None)),
    ],
)
async def test_a_hook_that_returns_nonsense_inside_the_right_type_is_passed_over(new_agent, hooks):
    assert (await new_agent(tools=[look], hooks=[hooks]).prompt("hi")).text == "heard hi"


async def test_after_tool_replaces_the_result(new_agent):
    def censor(run, call, result):
        return ToolResult([Text("redacted")], is_error=True, details={"was": result.content[0].text}, terminate=True)

    agent = new_agent(tools=[look], hooks=[hook(after_tool=censor)])

    assert (await agent.prompt("call look x")).text == "redacted"
    assert (results(agent)[0].is_error, results(agent)[0].details) == (True, {"was": "look(x)"})


async def test_after_turn_stops_the_run(new_agent, scripted):
    scripted.script = [call("look", {"value": "x"}, text="Looking."), "next works"]
    agent = new_agent(tools=[look], hooks=[hook(after_turn=lambda run, turn: bool(turn.results))])

    reply = await agent.prompt("go")

    assert (reply.text, reply.stop_reason, len(scripted.requests)) == ("Looking.", "stopped", 1)
    assert (await agent.prompt("again")).text == "next works"


async def test_the_event_sink_gets_every_event_in_order(new_agent):
    sunk, heard = [], []
    agent = new_agent(tools=[look], hooks=[hook(on_event=sunk.append)])
    agent.subscribe(heard.append)

    await agent.prompt("call look x")

    await until(lambda: sunk == heard)


async def test_a_custom_message_without_content_is_hidden_until_a_hook_converts_it(new_agent, scripted):
    def convert(run, request):
        messages = [
            UserMessage([Text(f"clicked {one.details}")]) if getattr(one, "custom_type", "") == "click" else one
            for one in request.messages
        ]
        return replace(request, messages=messages)

    seed = [CustomMessage("click", details="buy"), CustomMessage("scroll", details=3)]

    reply = await new_agent(messages=seed, hooks=[hook(before_request=convert)]).prompt("hi")

    assert reply.text == "heard clicked buy|hi"


def test_an_object_with_no_hook_in_it_is_refused():
    with pytest.raises(ConfigError, match="before_tool"):
        Agent(hangs, hooks=[hook(befor_tool=raises)])
