import asyncio
import contextlib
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
    ToolContext,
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


def scribble(value):
    """Changes everything that can be changed in place."""
    if isinstance(value, dict):
        for item in value.values():
            scribble(item)
        value["scribbled"] = True
    elif isinstance(value, list | tuple):
        for item in value:
            scribble(item)
        if isinstance(value, list):
            value.clear()
    else:
        for name in [*getattr(value, "__struct_fields__", ()), *getattr(value, "__dataclass_fields__", ())]:
            scribble(getattr(value, name))
        with contextlib.suppress(AttributeError, TypeError):
            value.sender_id = "scribbled"


@pytest.mark.parametrize(
    "point", [name for name in vars(Hooks) if not name.startswith(("_", "check_", "tool_headers"))]
)
async def test_no_hook_changes_what_is_stored_by_mutating_its_arguments(new_agent, scripted, point):
    called, heard = [], []

    async def vandal(*args):
        called.append(scribble(args))
        if point in ("before_request", "edit_payload"):
            raise RuntimeError("so that the request is still sent")

    def stock(wines: list[str], context: ToolContext):
        return ToolResult([Text(f"{wines} {context.metadata}")], details={"left": [1]})

    scripted.script = [call("stock", {"wines": ["Gavi"]}), "done", "more", "a summary"]
    settings = {"compaction": {"keep_tokens": 1}}
    agent = new_agent(tools=[stock], hooks=[hook(**{point: vandal})], settings=settings)
    agent.subscribe(heard.append)

    await agent.prompt("go " * 3000, metadata={"tags": ["a"]})
    messages = list(agent.state.messages)
    await agent.prompt("on")
    await agent.command("compact")
    await until(lambda: called)

    assert [len(message.content) for message in messages] == [1, 1, 1, 1]
    assert messages[1].calls[0].arguments == {"wines": ["Gavi"]}
    assert (messages[2].content, messages[2].details) == ([Text("['Gavi'] {'tags': ['a']}")], {"left": [1]})
    assert "scribbled" not in str([messages, heard, scripted.requests])


async def test_a_request_and_a_payload_may_be_edited_in_place_for_one_call(new_agent, scripted):
    def redact(run, request):
        request.messages[0].content[0] = Text("redacted")
        request.tools[0].parameters["description"] = request.tools[0].parameters.get("description", "") + "x"

    hooks = hook(before_request=redact, edit_payload=lambda run, payload: payload.update(user="ann"))
    agent = new_agent(tools=[look], hooks=[hooks])

    await agent.prompt("secret")
    await agent.prompt("again")

    last = scripted.requests[-1]
    assert (user_texts(last), last["user"]) == (["redacted", "again"], "ann")
    assert last["tools"][0]["function"]["parameters"]["description"] == "x"
    assert agent.state.messages[0].content == [Text("secret")]


async def test_a_change_in_place_that_has_no_effect_is_pointed_out_once(new_agent):
    adds = hook(before_tool=lambda run, call: call.arguments.update(value="y"), after_tool=lambda *_: None)
    agent = new_agent(tools=[look], hooks=[adds])

    with structlog.testing.capture_logs() as logs:
        await agent.prompt("call look x")
        await agent.prompt("call look x")

    assert result_texts(agent) == ["look(x)", "look(x)"]
    assert [line["hook"] for line in logs if line["event"] == "hook_change_ignored"] == ["before_tool"]


class Sloppy(Hooks):
    def before_run(self, run, start):
        return self.before_noon()

    def after_turn(self, turn): ...
    def before_noon(self): ...
    def is_costly(self): ...
    def before_tools(self, run, call): ...
    def onEvent(self, event): ...

    @classmethod
    def after_tool_call(cls, run, call, result): ...

    @property
    def api_keys(self):
        raise AssertionError("a property was run")


@pytest.mark.parametrize("given", [Sloppy, Sloppy()])
def test_misspelt_methods_and_wrong_signatures_are_reported_and_helpers_are_not(given):
    with structlog.testing.capture_logs() as logs:
        Agent(hangs, hooks=[given])

    assert {line["method"]: line["closest"] for line in logs if line["event"] == "hook_misspelt"} == {
        "before_tools": "before_tool",
        "onEvent": "on_event",
        "after_tool_call": "after_tool",
    }
    [wrong] = [line for line in logs if line["event"] == "hook_signature_wrong"]
    assert (wrong["name"], wrong["error"]) == (f"{__name__}:Sloppy", "it must take (run, turn)")


def test_a_misspelt_function_of_a_module_is_reported():
    module = types.ModuleType("rules")
    vars(module).update(before_run=raises, befor_tool=raises, replace=replace, Block=Block)

    with structlog.testing.capture_logs() as logs:
        Agent(hangs, hooks=[module])

    assert [(line["name"], line["method"]) for line in logs] == [("rules", "befor_tool")]


def quotes(run, turn):
    raise LookupError(turn.message.content[0].text)


@pytest.mark.parametrize(
    ("broken", "cause", "offset"),
    [(quotes, "LookupError", 1), (hangs, "no result within", 0), (lambda *_: {}, "a dict in place of bool", 0)],
)
async def test_a_failure_is_logged_with_its_hook_cause_and_place_and_no_text(new_agent, broken, cause, offset):
    settings = {"agent": {"hook_timeout_s": 0.01 if broken is hangs else 10}}
    with structlog.testing.capture_logs() as logs:
        await new_agent(hooks=[hook(after_turn=broken)], settings=settings).prompt("PRIVATE")

    [line] = [line for line in logs if line["event"] == "hook_failed"]
    assert (line["hook"], line["name"]) == ("after_turn", f"{__name__}:{broken.__qualname__}")
    assert line["place"] == f"{__file__}:{broken.__code__.co_firstlineno + offset}"
    assert cause in line["error"] and "PRIVATE" not in str(line)


async def test_a_hook_that_picks_an_unknown_model_is_named_and_its_other_changes_hold(new_agent, scripted):
    class Router:
        def before_request(self, run, request):
            return replace(request, model="depe", tools=())

    with structlog.testing.capture_logs() as logged:
        await new_agent(tools=[look], hooks=[Router]).prompt("Hi")

    (line,) = [line for line in logged if line["event"] == "hook_failed"]
    assert line["name"].endswith("Router") and line["place"].startswith(f"{__file__}:")
    assert not scripted.requests[0].get("tools")
