import asyncio
import json

import pytest

from natter import AgentError, Ask, Block, Deferred, Hooks, JsonlStore, NatterError, ToolResult, tool
from natter.testing import call
from tests.agents import Gate, look, of_type, record, result_texts
from tests.rig import echo, text_of, until


@tool
async def ticket(value: str):
    """Opens a ticket."""
    return Deferred(f"Ticket {value} is open.", timeout_s=0.1 if value == "brief" else None)


@pytest.fixture
def gate():
    gate = Gate()
    gate.open.set()
    return gate


def unasked(agent):
    replies = []
    agent.subscribe_replies(lambda reply: reply.cause and replies.append(reply))
    return replies


async def waiting(agent):
    return (await until(lambda: agent.state.waiting_calls or agent.state.pending_approvals))[0]


def sent(scripted):
    return json.dumps(scripted.requests[-1]["messages"])


async def test_a_late_result_goes_on_with_the_run_and_the_first_one_stands(new_agent):
    agent = new_agent(tools=[ticket])
    events, reply = record(agent), agent.steer("call ticket 7")
    wait = await waiting(agent)
    assert (wait.waits_for, wait.note, wait.arguments) == ("result", "Ticket 7 is open.", {"value": "7"})

    first, second = agent.resolve(wait.call_id, {"shipped": True}), agent.resolve(wait.call_id, "lost")
    await first
    with pytest.raises(AgentError, match=r"no call .* is waiting for a result"):
        await second

    assert (await reply).text == 'tool said {"shipped":true}'
    kinds = [event.type for event in events if event.type.startswith(("agent", "turn", "tool"))]
    turn = ["turn_start", "tool_execution_start", "tool_call_waiting", "tool_execution_end", "turn_end"]
    assert kinds == ["agent_start", *turn, "turn_start", "turn_end", "agent_end"]


async def test_the_calls_of_one_batch_wait_side_by_side_and_their_results_keep_their_order(new_agent, scripted, gate):
    batch = call("ticket", {"value": "a"}) + call("write", {"value": "b"}) + call("ticket", {"value": "c"})
    scripted.script = lambda request: batch if len(request["messages"]) == 2 else "done"
    agent = new_agent(tools=[ticket, gate.tool])
    reply = agent.steer("go")
    first, last = await until(lambda: len(agent.state.waiting_calls) == 2 and agent.state.waiting_calls)

    await agent.resolve(last.call_id, "C")
    await agent.resolve(first.call_id, "A", is_error=True)

    assert (await reply).text == "done"
    assert (result_texts(agent), gate.started) == (["A", "write(b)", "C"], ["b"])


@pytest.mark.parametrize("send", ["steer", "follow_up"])
async def test_a_message_is_answered_meanwhile_and_the_result_starts_a_run_of_its_own(new_agent, scripted, send):
    seen = []

    class Metadata(Hooks):
        def before_run(self, run, start):
            seen.append(dict(run.metadata))

    agent = new_agent(tools=[ticket], hooks=[Metadata()])
    later, first = unasked(agent), agent.steer("call ticket 7", metadata={"shop": "north"})
    wait = await waiting(agent)

    second = await getattr(agent, send)("thanks")
    assert await first == second and len(second.in_reply_to) == 2
    assert "still open" in sent(scripted) and "Ticket 7 is open." in sent(scripted)
    assert [one.call_id for one in agent.state.waiting_calls] == [wait.call_id]

    await agent.resolve(wait.call_id, "shipped")
    [reply] = await until(lambda: later)
    assert (reply.kind, reply.in_reply_to, reply.cause.type, reply.cause.id) == ("answer", [], "call", wait.call_id)
    assert "shipped" in reply.text and not agent.state.waiting_calls and seen[-1] == {"shop": "north"}


async def test_a_result_that_never_comes_ends_as_an_unknown_outcome(new_agent):
    agent = new_agent(tools=[ticket])
    assert "No result came in time; outcome unknown" in (await agent.prompt("call ticket brief")).text


async def test_a_result_may_overtake_the_tools_word_that_it_comes_later(new_agent):
    @tool
    async def quick(value: str):
        """Hands the work to a backend that is quicker than this answer."""
        await agent.resolve(of_type(events, "tool_execution_start")[0].call_id, "already done")
        return Deferred("Soon.")

    agent = new_agent(tools=[quick])
    events = record(agent)
    assert (await agent.prompt("call quick x")).text == "tool said already done"
    assert not of_type(events, "tool_call_waiting")


async def test_after_tool_sees_the_late_result(new_agent):
    class Redact(Hooks):
        def after_tool(self, run, call, result):
            return ToolResult.text(result.content[0].text.replace("4111", "****"))

    agent = new_agent(tools=[ticket], hooks=[Redact()])
    reply = agent.steer("call ticket 4111")
    assert (await waiting(agent)).note == "Ticket **** is open."
    await agent.resolve((await waiting(agent)).call_id, "card 4111")
    assert (await reply).text == "tool said card ****"


async def test_an_abort_ends_the_wait_and_says_that_the_outcome_is_unknown(new_agent):
    agent = new_agent(tools=[ticket])
    reply = agent.steer("call ticket 7")
    wait = await waiting(agent)
    await agent.abort()

    assert (await reply).status == "aborted" and "outcome unknown" in result_texts(agent)[0]
    with pytest.raises(AgentError, match="no call"):
        await agent.resolve(wait.call_id, "late")


async def test_a_wait_outlasts_the_process(new_agent, tmp_path):
    first = new_agent(tools=[ticket], store=JsonlStore(tmp_path))
    first.steer("call ticket 7")
    wait = await waiting(first)
    await first.prompt("thanks")
    await first.aclose()

    second = new_agent(tools=[ticket], store=JsonlStore(tmp_path))
    later = unasked(second)
    await second.resolve(wait.call_id, "shipped")
    assert "shipped" in (await until(lambda: later))[0].text


async def test_closing_leaves_a_parked_run_in_the_store_where_an_operator_corrects_its_call(new_agent, tmp_path, gate):
    options = {"tools": [gate.tool], "store": JsonlStore(tmp_path), "settings": {"tools": {"operator_approval": ["*"]}}}
    async with new_agent(**options) as first:
        reply = first.steer("call write x")
        request = await waiting(first)
    with pytest.raises(NatterError, match="closed"):
        await reply

    async with new_agent(**options) as second:
        events, replies = record(second), []
        second.subscribe_replies(replies.append)
        await second.approve(request.call_id, arguments={"value": "y"}, by="desk-2")
        await second.wait_for_idle()
    assert replies[-1].text.startswith("tool said write(y)")
    assert of_type(events, "tool_approval_resolved")[0].by == "desk-2"


async def test_a_stored_wait_expires_in_an_agent_that_is_only_opened(new_agent, tmp_path):
    options = {"tools": [ticket], "store": JsonlStore(tmp_path), "settings": {"tools": {"result_timeout_s": 1}}}
    async with new_agent(**options) as first:
        first.steer("call ticket 7")
        await waiting(first)

    second, replies = new_agent(**options), []
    second.subscribe_replies(replies.append)
    async with second:
        assert "No result came in time" in (await until(lambda: replies))[0].text


async def test_too_many_waits_are_an_error_for_the_model(new_agent):
    agent = new_agent(tools=[ticket], settings={"agent": {"max_waits": 1}})
    agent.steer("call ticket 1")
    await waiting(agent)
    assert "1 calls are already waiting" in (await agent.prompt("call ticket 2")).text


async def test_an_operator_corrects_a_call_that_the_chat_has_gone_past(new_agent, scripted, gate):
    agent = new_agent(tools=[gate.tool], settings={"tools": {"operator_approval": ["write"]}})
    events, later = record(agent), unasked(agent)
    agent.steer("call write 500")
    request = await waiting(agent)
    assert request.operator and (await agent.steer("thanks")).status == "ok" and not gate.started

    decision = {"call_id": request.call_id, "approved": True, "by": "desk-2"}
    with pytest.raises(AgentError, match="`arguments`: Invalid arguments"):
        await agent.command("approve", **decision, arguments={"amount": 50})
    await agent.command("approve", **decision, arguments={"value": "50"})
    await until(lambda: later)

    [resolved] = of_type(events, "tool_approval_resolved")
    assert (resolved.by, resolved.arguments, gate.started) == ("desk-2", {"value": "50"}, ["50"])
    assert "write(50)" in sent(scripted) and "An operator corrected" in sent(scripted)
    assert agent.state.messages[-2].details["decided_by"] == "desk-2"


async def test_a_denial_or_an_expiry_of_an_open_call_is_told_to_the_model(new_agent, gate):
    tools = {"approval": ["write"], "approval_on_message": "wait", "approval_timeout_s": 0.5}
    agent = new_agent(tools=[gate.tool], settings={"tools": tools})
    later = unasked(agent)
    agent.steer("call write x")
    await waiting(agent)
    await agent.steer("one more thing")

    assert "the request expired" in (await until(lambda: later))[0].text and not gate.started


async def test_an_approved_call_may_then_answer_later(new_agent):
    agent = new_agent(tools=[ticket], settings={"tools": {"operator_approval": ["ticket"]}})
    later = unasked(agent)
    agent.steer("call ticket 7")
    call_id = (await waiting(agent)).call_id
    await agent.prompt("thanks")
    await agent.approve(call_id)
    await until(lambda: agent.state.waiting_calls)
    assert (await agent.prompt("any news?")).status == "ok"

    await agent.resolve(call_id, "shipped")
    await until(lambda: any("shipped" in reply.text for reply in later))
    assert not agent.state.waiting_calls


async def test_a_rule_asks_and_the_strictest_hook_wins(new_agent, gate):
    def rule(answer):
        return type("Rule", (Hooks,), {"before_tool": lambda _, run, call: answer if call.name == "write" else None})()

    agent = new_agent(tools=[gate.tool, look], hooks=[rule(Ask("new")), rule(Ask("over 100", operator=True))])
    assert (await agent.prompt("call look 1")).text == "tool said look(1)"
    reply = agent.steer("call write 500")
    request = await waiting(agent)
    assert (request.reason, request.operator) == ("over 100", True)
    await agent.approve(request.call_id)
    assert (await reply).text == "tool said write(500)"

    blocked = new_agent(tools=[gate.tool], hooks=[rule(Ask("new")), rule(Block("never"))])
    assert "blocked: never" in (await blocked.prompt("call write 1")).text


async def test_a_command_behind_a_waiting_call_ends_the_run_without_the_model(new_agent, scripted):
    agent = new_agent(tools=[ticket])
    reply = agent.steer("call ticket 7")
    await waiting(agent)
    await agent.command("append", role="assistant", content="I will look into it.")

    assert ((await reply).status, (await reply).stop_reason, len(scripted.requests)) == ("ok", "waiting", 1)
    assert agent.state.waiting_calls


async def test_the_time_of_a_wait_is_not_the_runs(new_agent):
    agent = new_agent(tools=[ticket], settings={"budget": {"run_seconds": 1}})
    await agent.prompt("warm up")
    reply = agent.steer("call ticket 7")
    wait = await waiting(agent)
    await asyncio.sleep(1.1)
    await agent.resolve(wait.call_id, "shipped")
    assert (await reply).text == "tool said shipped"


LOCATE = {"name": "locate", "description": "Where the phone is.", "parameters": {"type": "object"}}


async def test_the_sender_resolves_the_frontends_calls_and_no_others(rig):
    await rig.start(python_tools=[ticket], agent={"client_tools": True})
    asked = rig.send("ann", "call locate me", client_tools=[LOCATE])
    wait = await rig.event("tool_call_waiting", waits_for="client")
    assert (await rig.ask("ann", type="resolve", call_id=wait["call_id"], content="Turin"))["status"] == "ok"
    assert text_of(await rig.reply(asked)) == "tool said Turin"

    rig.send("ann", "call ticket 7")
    wait = await rig.event("tool_call_waiting", waits_for="result")
    refusal = await rig.ask("ann", type="resolve", call_id=wait["call_id"], content="forged")
    assert refusal["error"]["message"] == "only an operator may resolve this call"
    assert "locate" not in json.dumps(rig.model.requests[-1]["tools"])


@pytest.mark.parametrize(
    ("offered", "cause"),
    [
        ([LOCATE | {"name": "ticket"}], "the agent has a tool of that name"),
        ([LOCATE | {"name": "no spaces"}], "name"),
        ([LOCATE, LOCATE], "the same name"),
        ([LOCATE | {"parameters": {"type": "string"}}], "not 'object'"),
    ],
)
async def test_tools_that_the_frontend_may_not_offer(rig, offered, cause):
    await rig.start(python_tools=[ticket], agent={"client_tools": True}, nats={"partitions": 1})
    assert cause in (await rig.ask("ann", "hello", client_tools=offered))["error"]["message"]


async def test_the_sender_neither_decides_nor_interrupts_an_operators_call(rig, gate):
    rig.model.script = echo
    await rig.start(python_tools=[gate.tool], tools={"operator_approval": ["write"]})
    assert "agent.client_tools" in (await rig.ask("ann", "hi", client_tools=[LOCATE]))["error"]["message"]
    rig.send("ann", "call write 500")
    decision = {"type": "approve", "call_id": (await rig.event("tool_approval_requested"))["call_id"]}

    for approved in (True, False):
        refusal = await rig.ask("ann", **decision, approved=approved, by="desk-2")
        assert refusal["error"]["message"] == "only an operator may decide this call"
    await rig.answer("ann", "never mind", mode="interrupt")
    await rig.ask("ann", type="abort")

    assert len((await rig.api("state", "ann"))["pending_approvals"]) == 1 and not gate.started
