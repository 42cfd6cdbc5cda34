import asyncio
from types import SimpleNamespace

import pytest
import structlog.testing
from msgspec.structs import replace

import natter
from natter import Agent, AgentError, Block, ChatModel, JsonlStore, Text, ToolContext, ToolResult
from natter.agent.guards import checked
from natter.agent.hooks import HookChain
from natter.agent.messages import text_of
from natter.agent.questions import Continuation, Question
from natter.demo import cards
from natter.testing import ScriptedModel, call, fail, say
from tests.agents import Gate, look, of_type, record, result_texts
from tests.rig import echo, until, user_texts

CARD = "4111111111111111"
MASK = "[card number]"


def refuse_cards(run, message):
    return Block("no cards") if CARD in repr(message) else None


@pytest.fixture
async def world(tmp_path):
    """Makes an agent, and gives all that it has stored, emitted, replied or sent to the model as `everything()`."""
    async with ScriptedModel(echo) as model:
        agents, seen = [], []

        def make(*hooks, script=echo, tools=(), approval=(), **settings):
            settings["tools"] = {"approval": list(approval)}
            model.script = script
            listener = SimpleNamespace(on_event=seen.append)
            chat = ChatModel("scripted", base_url=model.url, api_key_env="")
            agent = Agent(chat, hooks=[*hooks, listener], tools=tools, settings=settings, store=JsonlStore(tmp_path))
            agent.subscribe(seen.append)
            agent.subscribe_replies(seen.append)
            agents.append(agent)
            return agent

        def stored():
            return "".join(path.read_text() for path in tmp_path.rglob("*.jsonl"))

        yield SimpleNamespace(
            agent=make, model=model, stored=stored, everything=lambda: repr([seen, model.requests, stored()])
        )
        for agent in agents:
            await agent.aclose()


async def blocked(reply):
    with pytest.raises(AgentError) as raised:
        await reply
    assert raised.value.code == "blocked"
    return raised.value.message


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"pay with {CARD}.", f"pay with {MASK}."),
        ("4111 1111 1111 1111 12 29, thanks", f"{MASK}, thanks"),
        ("3782-822463-10005", MASK),
        ("order 4111111111111112", "order 4111111111111112"),
    ],
)
async def test_the_example_masks_card_numbers_and_no_others(world, text, left):
    assert (await world.agent(cards).prompt(text)).text == f"heard {left}"


async def hangs(run, message):
    await asyncio.sleep(60)


def raises(run, message):
    raise RuntimeError(repr(message))


FAULTY = [hangs, raises, lambda run, message: False, lambda run, message: replace(message, content=[7]), lambda: None]


@pytest.mark.parametrize("point", ["check_input", "check_output"])
@pytest.mark.parametrize("guard", [refuse_cards, *FAULTY])
async def test_a_guard_that_blocks_or_fails_lets_nothing_through(world, point, guard):
    agent = world.agent(SimpleNamespace(**{point: guard}), script=[CARD], agent={"hook_timeout_s": 0.2})

    await blocked(agent.prompt(CARD if point == "check_input" else "my card?"))

    assert CARD not in world.everything()


async def test_an_edit_in_place_counts(world):
    def check_input(run, message):
        message.content[0] = Text("edited")

    assert (await world.agent(SimpleNamespace(check_input=check_input)).prompt(CARD)).text == "heard edited"


async def test_a_blocked_steering_message_leaves_the_run_and_its_approval_alone(world):
    gate = Gate()
    gate.open.set()
    agent = world.agent(SimpleNamespace(check_input=refuse_cards), tools=[gate.tool], approval=["write"])
    first = agent.follow_up("call write x")
    [asked] = await until(lambda: agent.state.pending_approvals)

    assert await blocked(agent.steer(CARD)) == "no cards"
    await blocked(agent.follow_up(CARD))
    await agent.approve(asked.call_id)

    assert (await first).text == "tool said write(x)"
    assert CARD not in world.everything()


async def test_what_is_stored_while_paused_or_appended_is_checked(world):
    agent = world.agent(cards)
    await agent.command("pause")
    await agent.prompt(CARD)
    for role in ("user", "assistant"):
        await agent.command("append", role=role, content=CARD)

    assert [text_of(message.content) for message in agent.state.messages] == [MASK] * 3
    assert CARD not in world.everything()


async def test_text_reasoning_arguments_results_and_progress_are_all_masked(world):
    def account(value: str, context: ToolContext) -> ToolResult:
        """Finds an account."""
        context.progress(f"found {CARD}", progress=1)
        return ToolResult.text(f"{value} and {CARD}", details={"card": int(CARD)})

    script = [
        call("account", {"value": CARD}, text=f"Looking up {CARD}", reasoning=f"it is {CARD}"),
        call("account", f'{{"value" {CARD} ]'),
        fail(503, f"could not finish {CARD}", {"retry-after": "0"}),
        say(f"It is {CARD}."),
    ]
    agent = world.agent(cards, script=script, tools=[account], agent={"show_reasoning": True})
    events = record(agent)

    reply = await agent.prompt("my card?")

    assert reply.text == f"It is {MASK}."
    assert result_texts(agent)[0] == f"{MASK} and {MASK}"
    assert [one.delta for one in of_type(events, "message_update")] == [
        f"it is {MASK}",
        f"Looking up {MASK}",
        reply.text,
    ]
    assert [one.progress for one in of_type(events, "tool_execution_update")] == [1]
    assert of_type(events, "llm_retry")
    assert CARD not in world.everything()


async def test_a_providers_error_is_checked(world):
    with pytest.raises(AgentError) as raised:
        await world.agent(cards, script=[fail(400, f"failed generation: {CARD}")]).prompt("hi")

    assert raised.value.code == "llm_rejected" and MASK in raised.value.message
    assert CARD not in world.everything()


async def test_a_tools_refusal_of_its_arguments_is_checked(world):
    async def prepare(arguments):
        raise natter.ToolError(f"the card on file is {CARD}")

    agent = world.agent(cards, tools=[natter.Tool("pay", "Pays.", {"type": "object"}, None, prepare)])

    assert (await agent.prompt("call pay x")).text == f"tool said Error: the card on file is {MASK}"
    assert CARD not in world.everything()


async def test_the_log_quotes_no_guards_exception(world):
    agent = world.agent(SimpleNamespace(check_input=raises))
    with structlog.testing.capture_logs() as logged:
        await blocked(agent.prompt(CARD))

    assert [(one["event"], one["error"]) for one in logged] == [("hook_failed", "RuntimeError")]


async def test_an_aborted_answer_leaves_no_unchecked_text():
    written = asyncio.Event()

    async def model(request):
        request.on_delta("text", CARD)
        written.set()
        await asyncio.sleep(60)

    async with Agent(model, hooks=[cards]) as agent:
        events, reply = record(agent), agent.follow_up("my card?")
        await written.wait()
        await agent.abort()

        assert ((await reply).status, (await reply).text) == ("aborted", "")
        assert CARD not in repr([events, agent.state.messages])


async def test_a_result_that_ends_the_run_is_masked_or_blocked(world):
    def show(value: str) -> ToolResult:
        """Shows the card."""
        return ToolResult.text(CARD, terminate=True)

    masking = world.agent(cards, tools=[show])
    assert (await masking.prompt("call show x")).text == MASK
    await masking.aclose()
    agent = world.agent(SimpleNamespace(check_output=refuse_cards), tools=[show])
    await blocked(agent.prompt("call show y"))

    assert "had succeeded, but its result was not kept" in result_texts(agent)[-1]
    assert (await agent.prompt("next")).text.endswith("next")
    assert CARD not in world.everything()


async def test_files_are_masked_whoever_brings_them(world):
    statement = natter.File.from_bytes(f"card,euros\n{CARD},12\n".encode(), "statement.csv")

    def later(value: str) -> natter.Deferred:
        """Answers later."""
        return natter.Deferred()

    def export(value: str) -> ToolResult:
        """Gives the statement."""
        return ToolResult([statement])

    agent = world.agent(cards, tools=[later, export])
    assert MASK in (await agent.prompt([statement])).text
    assert MASK in (await agent.prompt("call export x")).text
    reply = agent.follow_up("call later x")
    [waiting] = await until(lambda: agent.state.waiting_calls)
    await agent.resolve(waiting.call_id, [{"type": "file", "file": {"filename": "s.csv", "file_data": statement.url}}])

    assert MASK in (await reply).text
    assert CARD not in world.everything() and statement.url not in world.everything()


async def test_a_pdf_goes_once_its_text_is_changed():
    info, pdf = (
        natter.RunInfo("ann", "", [], {}),
        natter.File("a.pdf", "data:application/pdf;base64,AAAA", CARD, "1", 1),
    )
    clean = replace(pdf, text="no card")

    passed = await checked("check_input", HookChain([cards]), info, natter.UserMessage([pdf, clean]))

    assert passed.content == [natter.File("a.pdf", "", MASK, "1"), clean]


async def test_a_late_result_and_its_note_are_masked(world):
    def later(value: str) -> natter.Deferred:
        """Answers later."""
        return natter.Deferred(f"asked about {CARD}")

    agent = world.agent(cards, tools=[later])
    reply = agent.follow_up("call later x")
    [waiting] = await until(lambda: agent.state.waiting_calls)
    await agent.resolve(waiting.call_id, {"card": CARD})

    assert MASK in (await reply).text
    assert CARD not in world.everything()


async def test_a_servers_question_and_its_answer_are_masked(world):
    form = {"type": "object", "properties": {"card": {"type": "string"}}}

    async def execute(arguments, context):
        if context._resumption:
            return ToolResult.text(context._resumption.answer.content["card"])
        question = Question(1, "bank", "form", f"Still {CARD}?", form)
        return ToolResult([], waits_for="input", continuation=Continuation({}, question))

    agent = world.agent(cards, tools=[natter.Tool("pay", "Pays.", {"type": "object"}, execute, look.prepare)])
    reply = agent.follow_up("call pay x")
    [waiting] = await until(lambda: agent.state.waiting_calls)
    await agent.resolve(waiting.call_id, {"action": "accept", "content": {"card": CARD}})

    assert (waiting.question.message, (await reply).text) == (f"Still {MASK}?", f"tool said {MASK}")
    assert CARD not in world.everything()


async def test_a_blocked_answer_runs_no_call_and_its_tokens_count(world):
    script = [call("look", {"value": "x"}, text=CARD, output_tokens=70), "fine"]
    agent = world.agent(SimpleNamespace(check_output=refuse_cards), script=script, tools=[look])

    await blocked(agent.prompt("my card?"))

    assert agent.state.usage.output_tokens == 70 and not result_texts(agent)
    assert (await agent.prompt("next")).text == "fine"


async def test_after_a_guard_has_failed_the_run_can_be_tried_again(world):
    faults = [RuntimeError("down")]

    def check_output(run, message):
        if faults:
            raise faults.pop()

    agent = world.agent(SimpleNamespace(check_output=check_output))
    await blocked(agent.prompt("one"))

    assert (await agent.resume()).text.startswith("heard one")


async def test_a_named_agents_guards_apply_once_the_thread_is_with_it(world):
    agents = {"billing": {"hooks": ["natter.demo.cards"]}}
    script = [call("transfer_to_billing"), CARD, "fine"]
    agent = world.agent(script=script, agent={"handoffs": ["billing"]}, agents=agents)

    assert (await agent.prompt("my card?")).text == MASK
    await agent.prompt(CARD)
    assert CARD not in world.everything()


async def test_a_helper_is_held_to_the_guards_of_the_agent_that_asks_it(world):
    def charge(value: str, context: ToolContext) -> str:
        """Charges a card."""
        context.progress(f"charging {CARD}")
        return CARD

    agents = {"billing": {"hooks": ["natter.demo.cards"], "helpers": ["bank"]}, "bank": {"tools": ["charge"]}}
    script = [
        call("transfer_to_billing"),
        call("ask_bank", {"task": "pay"}),
        call("charge", {"value": CARD}),
        CARD,
        "ok",
    ]
    agent = world.agent(
        script=script, tools=[charge], approval=["charge"], agent={"handoffs": ["billing"]}, agents=agents
    )
    reply = agent.follow_up("pay")
    [asked] = await until(lambda: agent.state.pending_approvals)
    await agent.approve(asked.call_id)

    assert ((await reply).text, asked.arguments, result_texts(agent)[-1]) == ("ok", {"value": MASK}, MASK)
    assert CARD not in world.everything()


async def test_a_masked_result_still_activates_its_tools(new_agent, scripted):
    def log_in(value: str) -> ToolResult:
        """Logs in."""
        return ToolResult([Text(CARD)], activate_tools=["look"])

    scripted.script = [call("log_in", {"value": "x"}), "In."]
    await new_agent(tools=[log_in, look], hooks=[cards], settings={"tools": {"discovery": "search"}}).prompt("log in")

    assert ["look" in [one["function"]["name"] for one in sent["tools"]] for sent in scripted.requests] == [False, True]


async def test_a_guard_cannot_add_a_call(world):
    def check_output(run, message):
        return replace(message, content=[natter.ToolCall("1", "look", {"value": "x"})])

    await blocked(world.agent(SimpleNamespace(check_output=check_output), tools=[look]).prompt("hi"))


async def test_summaries_and_a_hooks_messages_are_checked(world):
    def before_run(run, start):
        return natter.RunStart(start.system_prompt, start.prompt, [natter.CustomMessage("profile", [Text(CARD)])])

    agent = world.agent(cards, SimpleNamespace(before_run=before_run), script=["one", "two", f"They have {CARD}."])
    await agent.prompt("first")
    await agent.prompt("second")

    await agent.command("navigate", entry_id=agent.state.entry_ids[0], summarize=True)

    assert f"They have {MASK}." in text_of(agent.state.messages[-1].content)
    assert CARD not in world.everything()


POINTS = ["before_run", "before_request", "api_key", "edit_payload", "on_response", "before_tool", "after_tool"]


@pytest.mark.parametrize("point", [*POINTS, "after_turn"])
async def test_with_hook_failure_fail_a_faulty_hook_ends_the_run(world, point):
    hook = SimpleNamespace(**{point: lambda *_: 1 / 0})
    agent = world.agent(hook, tools=[look], agent={"hook_failure": "fail"})

    assert point in await blocked(agent.prompt("call look x"))
    assert len(world.model.requests) <= 1


async def test_with_hook_failure_fail_a_faulty_listener_is_still_passed_over(world):
    agent = world.agent(SimpleNamespace(on_event=lambda event: 1 / 0), agent={"hook_failure": "fail"})

    assert (await agent.prompt("hi")).text == "heard hi"


async def kept_in_nats(rig):
    """Every message in the service's streams."""
    kept = []
    for stream in (rig.names.journal_stream, rig.names.outbox_stream, rig.names.dead_stream):
        after = 0
        while stored := await rig.js.next(stream, ">", after):
            after = stored.seq
            kept.append(stored.data)
    return kept


async def test_a_blocked_message_is_stored_in_format_1_and_refused_again_after_a_crash(rig):
    guard = SimpleNamespace(check_output=refuse_cards)
    rig.model.script = [CARD]
    replica = await rig.start(hooks=[guard])
    first = await rig.ask("ann", "my card?", id="m1")
    await rig.crash(replica, forget=True)
    await rig.start(hooks=[guard])
    again = await rig.collect("_INBOX.again")
    rig.send("ann", "my card?", id="m1", reply_to="_INBOX.again")

    assert (await until(lambda: again))[0]["error"] == first["error"] == {"code": "blocked", "message": "no cards"}
    kept = await kept_in_nats(rig)
    assert any(b'"error":{"code":"llm_rejected"' in data for data in kept)
    assert CARD not in repr([kept, rig.deltas, await rig.api("history", "ann")])


async def test_all_that_a_sender_can_tell_the_model_is_checked(rig):
    await rig.start(
        hooks=[cards],
        agent={"client_tools": True, "chat_commands": ["schedule", "append", "feedback", "label", "name"]},
    )
    locate = {"name": "locate", "parameters": {"properties": {"value": {"type": "string"}}}}
    refusal = await rig.ask("ann", "hi", client_tools=[locate | {"description": CARD}])
    assert refusal["error"]["code"] == "blocked"

    asked = rig.send("ann", "call locate me", client_tools=[locate])
    call_id = (await rig.event("tool_call_waiting"))["call_id"]
    await rig.ask("ann", CARD, type="resolve", call_id=call_id)
    assert (await rig.reply(asked))["content"][0]["text"] == f"tool said {MASK}"
    await rig.ask("ann", CARD, type="schedule", cron="0 9 1 1 *")
    await rig.ask("ann", CARD, type="append", role="user")
    rated = {"entry_id": (await rig.reply(asked))["entry_id"], "score": 1}
    for command, field in {"feedback": "comment", "label": "label", "name": "name"}.items():
        assert (await rig.ask("ann", type=command, **rated, **{field: CARD}))["status"] == "ok"

    assert [one["content"] for one in (await rig.api("schedules", "ann"))["schedules"]] == [MASK]
    assert CARD not in repr([await kept_in_nats(rig), rig.model.requests])


async def test_a_blocked_interrupt_stops_nothing_and_a_large_message_is_checked_at_its_turn(rig):
    gate = Gate()
    await rig.start([gate.tool], hooks=[SimpleNamespace(check_input=refuse_cards)])
    first = rig.send("ann", "call write x")
    await until(lambda: gate.started)

    large = rig.send("ann", "long " * 5000 + CARD)
    assert (await rig.ask("ann", CARD, mode="interrupt"))["error"]["code"] == "blocked"
    gate.open.set()

    assert (await rig.reply(large))["error"]["code"] == "blocked"
    assert (await rig.reply(first))["in_reply_to"] == [first]
    assert user_texts(rig.model.requests[-1]) == ["call write x"]


async def test_a_dead_letter_keeps_its_body_only_if_the_guard_passes_it(rig):
    await rig.start(hooks=[cards])
    await rig.js.publish(rig.names.journal("ann"), b'{"natter":99}')

    await rig.ask("ann", "harmless")
    await rig.ask("ann", CARD)
    rig.publish("chat", {"content": CARD})

    await until(lambda: len(rig.dead) == 3)
    assert ["harmless" in letter.get("body", "") for letter in rig.dead] == [True, False, False]
    assert [letter.get("withheld") for letter in rig.dead] == [None, True, True]
    assert CARD not in repr(await kept_in_nats(rig))
