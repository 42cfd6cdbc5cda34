import dataclasses
import types

import pytest
import structlog.testing

from natter import Agent, AgentError, Block, ChatModel, ConfigError, JsonlStore
from natter.testing import call, say
from tests.agents import Gate, look, of_type, record, result_texts
from tests.conversation.test_waits import ticket, unasked, waiting
from tests.rig import echo, text_of, until, user_texts

TEAM = {
    "agent": {"handoffs": ["billing"]},
    "agents": {"billing": {"system_prompt": "You bill.", "tools": ["look*"], "handoffs": ["default"]}},
}
HELPED = {
    "agent": {"helpers": ["research"]},
    "agents": {"research": {"system_prompt": "You find.", "tools": ["*"], "helpers": ["research"]}},
}

no_looking = types.SimpleNamespace(before_tool=lambda run, call: Block(f"not for {run.agent}"))
listener = types.SimpleNamespace(on_event=lambda event: None)


def offered(request):
    return [tool["function"]["name"] for tool in request.get("tools", ())]


def prompt_of(request):
    return text_of(request["messages"][0])


def handing_over(request):
    last = text_of(request["messages"][-1])
    if last.endswith(" please"):
        return call(f"transfer_to_{last.split()[0]}")
    if "is now with" in last:
        return "billing here" if prompt_of(request) == "You bill." else "default here"
    return echo(request)


def delegating(request):
    """`ask A;B` gives a helper each task. Every answer costs one output token."""
    last = request["messages"][-1]
    if last["role"] == "user" and text_of(last).startswith("ask "):
        first, *others = [call("ask_research", {"task": task}) for task in text_of(last)[4:].split(";")]
        answer = sum(others, first)
    else:
        answer = say(said) if isinstance(said := echo(request), str) else said
    return dataclasses.replace(answer, output_tokens=1)


def with_keys(settings, section, **keys):
    return settings | {section: settings.get(section, {}) | keys}


def with_billing(**keys):
    return TEAM | {"agents": {"billing": TEAM["agents"]["billing"] | keys}}


@pytest.fixture
def helped(new_agent, scripted):
    scripted.script = delegating
    return lambda settings=HELPED, **options: new_agent(settings=settings, **options)


async def test_a_handoff_lasts_with_the_history_until_the_next_or_a_reset(new_agent, scripted, tmp_path):
    scripted.script, gate = handing_over, Gate()
    options = {"tools": [look, gate.tool], "settings": TEAM, "store": JsonlStore(tmp_path)}
    agent = new_agent(**options)
    events = record(agent)
    assert (await agent.prompt("hello")).agent == "default"
    reply = await agent.prompt("billing please")
    assert (reply.text, reply.agent, of_type(events, "agent_update")[0].agent) == ("billing here", "billing", "billing")
    await agent.aclose()

    agent = new_agent(**options)
    assert "There is no tool named 'write'" in (await agent.prompt("call write x")).text
    assert offered(scripted.requests[-1]) == ["look", "transfer_to_default"]
    assert (user_texts(scripted.requests[-1])[0], agent.state.agent, gate.started) == ("hello", "billing", [])
    assert (await agent.prompt("default please")).text == "default here"
    await agent.prompt("billing please")
    await agent.reset()
    assert agent.state.agent == "default"


async def test_agents_that_pass_a_thread_back_and_forth_have_to_answer_in_the_end(new_agent, scripted):
    scripted.script = lambda request: call(offered(request)[0]) if offered(request) else "mine, then"
    agent = new_agent(settings=with_keys(with_billing(tools=[]), "agent", max_handoffs=3))
    reply = await agent.prompt("whose?")
    assert (reply.text, reply.agent, len(scripted.requests)) == ("mine, then", "billing", 4)


async def test_an_agent_has_its_own_model_and_hooks(new_agent, scripted):
    scripted.script, cheap = handing_over, ChatModel("cheap", base_url=scripted.url, api_key_env="")
    settings = with_billing(model="cheap", hooks=[f"{__name__}:no_looking"])
    agent = new_agent(tools=[look], settings=settings, models={"cheap": cheap})
    assert (await agent.prompt("call look x")).text == "tool said look(x)"
    await agent.prompt("billing please")
    assert [request["model"] for request in scripted.requests[-2:]] == ["scripted", "cheap"]
    assert "blocked: not for billing" in (await agent.prompt("call look x")).text


async def test_a_prompt_that_a_hook_made_is_made_again_for_the_next_agent(new_agent, scripted):
    def before_run(run, start):
        return dataclasses.replace(start, system_prompt=f"{run.agent}: {start.system_prompt}")

    scripted.script = handing_over
    agent = new_agent(settings=TEAM, hooks=[types.SimpleNamespace(before_run=before_run)], system_prompt="Hi.")
    await agent.prompt("billing please")
    assert [prompt_of(request) for request in scripted.requests] == ["default: Hi.", "billing: You bill."]


async def test_an_agent_sees_and_loads_only_its_own_skills(new_agent, scripted, tmp_path):
    for name in "refunds", "wines":
        (tmp_path / name).mkdir()
        (tmp_path / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: On {name}.\n---\nAll of {name}.")
    loads = call("loadSkill", {"name": "refunds"}) + call("loadSkill", {"name": "wines"})
    scripted.script = iter([call("transfer_to_billing"), loads, "done"])
    agent = new_agent(settings=with_billing(skills=["ref*"]) | {"resources": {"skills": [str(tmp_path)]}})
    await agent.prompt("go")
    assert ["On wines." in prompt_of(request) for request in scripted.requests] == [True, False, False]
    _, own, other = result_texts(agent)
    assert "All of refunds." in own
    assert other == "There is no skill 'wines'. The skills are: refunds"


async def test_a_call_that_was_left_open_still_runs_after_a_handoff(new_agent, scripted):
    scripted.script, gate = handing_over, Gate()
    gate.open.set()
    agent = new_agent(tools=[gate.tool], settings=TEAM | {"tools": {"operator_approval": ["write"]}})
    agent.steer("call write x")
    request = await waiting(agent)
    assert (await agent.prompt("billing please")).agent == "billing"
    await agent.approve(request.call_id)
    await until(lambda: gate.started == ["x"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent": {"helpers": ["nobody"]}}, "agent.helpers: there is no agent 'nobody'; choose among: default"),
        (with_billing(handoffs=["Default"]), "agents.billing.handoffs: there is no agent 'Default'"),
        (with_billing(handoffs=["billing"]), "cannot hand over to itself"),
        (with_billing(model="big"), "agents.billing.model: there is no model 'big'"),
        (with_billing(tools=["x*", "lok"]), "agents.billing.tools: there is no tool 'lok'; did you mean 'look'"),
        (with_billing(skills=["pairing"]), "agents.billing.skills: there is no skill 'pairing'"),
        (with_billing(tool=[]), "agents.billing.tool: unknown key"),
        (with_billing(hooks=[f"{__name__}:listener"]), "belongs in agent.hooks"),
        ({"agents": {"default": {}}}, r"configured in \[agent\]"),
        ({"agents": {"front desk": {}}}, "agents.front desk: a name has"),
    ],
)
def test_a_wrong_name_stops_the_start(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        Agent(echo, tools=[look], settings=settings)


@pytest.mark.parametrize("is_approved", [True, False])
async def test_a_handoff_that_waits_for_an_operator_happens_only_once_it_is_approved(new_agent, scripted, is_approved):
    scripted.script = handing_over
    agent = new_agent(tools=[look], settings=with_keys(TEAM, "tools", operator_approval=["transfer_to_*"]))
    replies = []
    agent.subscribe_replies(replies.append)
    agent.follow_up("billing please")
    [asked] = await until(lambda: agent.state.pending_approvals)

    assert (await agent.steer("hello?")).agent == "default"
    await agent.approve(asked.call_id, is_approved)
    [late] = await until(lambda: [one for one in replies if one.cause])
    assert late.agent == ("billing" if is_approved else "default")


async def test_a_helper_can_be_put_behind_an_approval(helped, scripted):
    agent = helped(with_keys(HELPED, "tools", approval=["ask_research"]))
    reply = agent.follow_up("ask A")
    [asked] = await until(lambda: agent.state.pending_approvals)
    assert (asked.arguments, len(scripted.requests)) == ({"task": "A"}, 1)

    await agent.approve(asked.call_id)

    assert (await reply).text == "tool said heard A"


async def test_with_tool_servers_an_unknown_tool_is_logged_and_a_rule_for_a_handoff_is_not(rig):
    await rig.serve_tools(look)
    with structlog.testing.capture_logs() as lines:
        await rig.start(**with_billing(tools=["look", "lok"]), tools={"approval": ["transfer_to_billing"]})

    [warning] = [line for line in lines if line["event"] in ("agent_tool_unknown", "approval_matches_no_tool")]
    assert "there is no tool 'lok'" in warning["error"]


async def test_helpers_start_empty_work_side_by_side_and_show_progress(helped, scripted, tmp_path):
    gate, store = Gate(), JsonlStore(tmp_path)
    agent = helped(tools=[gate.tool], store=store)
    await agent.prompt("private words")
    events, reply = record(agent), agent.steer("ask call write a;call write b", metadata={"name": "Ann"})
    await until(lambda: gate.running == 2)
    assert not agent.state.waiting_calls
    gate.open.set()

    assert (await reply).usage.output_tokens == 6
    assert result_texts(agent) == ["tool said write(a)", "tool said write(b)"]
    asked = [user_texts(one) for one in scripted.requests if prompt_of(one) == "You find."]
    assert sorted(asked) == [["call write a"]] * 2 + [["call write b"]] * 2
    first = of_type(events, "tool_execution_start")[0]
    steps = [one.message for one in of_type(events, "tool_execution_update") if one.call_id == first.call_id]
    assert (first.tool_name, steps) == ("ask_research", ["Thinking", "write", "Thinking"])
    assert len(of_type(events, "agent_start")) == 1
    assert await store.list() == ["default"]


async def test_a_helpers_helper_asks_for_approval_through_the_thread_and_none_waits_in_memory(helped, scripted):
    gate = Gate()
    gate.open.set()
    agent = helped(HELPED | {"tools": {"approval": ["write"]}}, tools=[gate.tool])
    events, reply = record(agent), agent.steer("ask ask call write x")
    request = await until(lambda: next(iter(of_type(events, "tool_approval_requested")), None))
    await until(lambda: not agent._host.conversation.is_working)
    assert [(one.call_id, one.arguments) for one in agent.state.pending_approvals] == [
        (request.call_id, {"value": "x"})
    ]
    assert "ask_research" not in offered(scripted.requests[-1])

    with pytest.raises(AgentError, match="is waiting for approval"):
        await agent.approve(request.call_id + "x")
    assert (await agent.approve(request.call_id)).result == {"call_id": request.call_id, "approved": True}

    assert (await reply).text == "tool said " * 3 + "write(x)"
    assert [one.call_id for one in of_type(events, "tool_approval_resolved")] == [request.call_id]


async def test_a_helpers_wait_expires(helped):
    agent = helped(tools=[ticket])
    assert "No result came in time" in (await agent.prompt("ask call ticket brief")).text


async def test_the_chat_goes_on_while_a_helper_works(helped):
    gate = Gate()
    agent = helped(tools=[gate.tool])
    later, first = unasked(agent), agent.steer("ask call write x")
    await until(lambda: gate.started)
    assert (await agent.steer("thanks")) == await first
    gate.open.set()
    [reply] = await until(lambda: later)
    assert (reply.cause.type, reply.text.endswith("tool said write(x)")) == ("call", True)


@pytest.mark.parametrize("is_left_open", [False, True])
async def test_an_abort_stops_helpers_that_work_or_wait(helped, scripted, is_left_open):
    gate = Gate()
    agent = helped(tools=[gate.tool, ticket])
    later, reply = unasked(agent), agent.steer("ask ask call write x;call ticket 7")
    await until(lambda: gate.started and agent.state.waiting_calls)
    if is_left_open:
        await agent.prompt("thanks")
    await agent.abort()

    assert (await reply).status == ("ok" if is_left_open else "aborted")
    assert (gate.cancelled, agent.state.waiting_calls) == (["x"], [])
    await agent.prompt("hello")
    assert sum("was aborted" in text_of(message) for message in scripted.requests[-1]["messages"]) == 2
    assert not (later or scripted.refusals or agent._host.state.helpers)


async def test_a_helper_that_takes_too_long_is_stopped(helped):
    gate = Gate()
    agent = helped(HELPED | {"tools": {"result_timeout_s": 0.3}}, tools=[gate.tool])
    assert "No result came in time" in (await agent.prompt("ask call write x")).text
    assert gate.cancelled == gate.started
    assert not agent._host.state.helpers


@pytest.mark.parametrize("budget", ["run_tokens", "daily_tokens"])
async def test_a_helper_spends_its_parents_budget(helped, scripted, budget):
    def spending(request):
        return call("look", {"value": str(len(scripted.requests))}) if prompt_of(request) == "You find." else None

    agent = helped(HELPED | {"budget": {budget: 250}}, tools=[look])
    scripted.script = lambda request: dataclasses.replace(
        spending(request) or delegating(request), input_tokens=100, output_tokens=0
    )
    with pytest.raises(AgentError) as raised:
        await agent.prompt("ask search")
    assert (raised.value.code, len(scripted.requests), agent.state.usage.total_tokens) == ("budget_exceeded", 3, 300)
    assert result_texts(agent)[0].startswith("The helper failed (budget_exceeded)")
