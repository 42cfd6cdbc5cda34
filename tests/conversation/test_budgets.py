import pytest

from natter import AgentError, MemoryStore, Usage
from natter.conversation.budgets import SenderLimits
from natter.session.state import Totals
from natter.testing import call, say
from tests.agents import Gate, look, result_texts


@pytest.mark.parametrize("budget", [{"run_tokens": 250}, {"run_cost": 0.25}])
async def test_a_run_ends_when_its_budget_is_spent_and_the_next_has_a_new_one(new_agent, scripted, budget):
    scripted.script = [*[call("look", {"value": "x"}, input_tokens=100, output_tokens=0)] * 3, "fresh"]
    agent = new_agent({"prices": {"input": 1000.0}}, tools=[look], settings={"budget": budget})

    with pytest.raises(AgentError) as failure:
        await agent.prompt("go")

    assert (failure.value.code, len(scripted.requests)) == ("budget_exceeded", 3)
    assert (await agent.prompt("again")).text == "fresh"


async def test_wall_time_ends_a_run_in_the_middle_of_a_call(new_agent):
    gate = Gate()
    agent = new_agent(tools=[gate.tool], settings={"budget": {"run_seconds": 1.5}})

    with pytest.raises(AgentError) as failure:
        await agent.prompt("call write x")

    assert (failure.value.code, gate.cancelled) == ("timeout", ["x"])
    assert "outcome unknown" in result_texts(agent)[0]
    assert (await agent.prompt("next")).status == "ok"


async def test_the_daily_budget_outlasts_a_reset_and_a_restart(new_agent, scripted):
    scripted.script = [say("dear", input_tokens=900, output_tokens=100)]
    options = {"store": MemoryStore(), "settings": {"budget": {"daily_tokens": 1000}}}
    agent = new_agent(**options)
    await agent.prompt("one")
    await agent.reset()

    with pytest.raises(AgentError, match="UTC") as refusal:
        await new_agent(**options).prompt("two")

    assert refusal.value.code == "budget_exceeded"


def test_a_new_day_starts_from_nothing():
    totals = Totals()
    totals.spend(Usage(10, 5), "2026-01-01T23:59:59.000Z")
    totals.spend(Usage(1, 1), "2026-01-02T00:00:00.000Z")

    assert (totals.tokens_on("2026-01-02T12:00:00.000Z"), totals.tokens_on("2026-01-03T00:00:00.000Z")) == (2, 0)


def test_the_rate_limit_slides_and_does_not_count_refusals():
    limit, second = SenderLimits(2), 1_000_000_000
    limit.count(0)
    limit.count(30 * second)

    with pytest.raises(AgentError, match="in 2 s"):
        limit.count(59 * second)
    limit.count(60 * second)
