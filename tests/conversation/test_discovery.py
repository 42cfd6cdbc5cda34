"""Tools that are searched for or activated, and what a tool's result says that it has spent."""

import asyncio
import re
import sys
import types

import pytest

from natter import AgentError, ConfigError, JsonlStore, Text, ToolResult, Usage, tool
from natter.testing import call, say
from tests.agents import result_texts, results
from tests.rig import text_of, until


def named(name, description, result=None):
    async def run():
        return result or f"ran {name}"

    return tool(run, name=name, description=description)


TOOLS = [
    named("fx", "Converts an amount between currencies."),
    named("getWeatherForecast", "Says what tomorrow brings."),
    named("refund", "Pays money back."),
    named("clock", "Tells the time."),
    *(named(f"report_{number}", "Prints figures.") for number in range(60)),
]


def searching(**keys):
    return {"tools": {"discovery": "search", **keys}}


def offered(request):
    return [one["function"]["name"] for one in request.get("tools", [])]


async def test_the_offer_grows_at_its_end_and_only_for_a_new_topic(new_agent, scripted, tmp_path):
    options = {"tools": TOOLS, "settings": searching(pinned=["clo*"]), "store": JsonlStore(tmp_path)}
    scripted.script = lambda _: "ok"
    agent = new_agent(session_id="ann", **options)
    for text in ["Hello!", "Which currency is that?", "Yes, please", "Convert it again", "And the weather?"]:
        await agent.prompt(text)
    await agent.aclose()
    agent = new_agent(session_id="ann", **options)
    await agent.prompt("Thanks")
    await agent.reset()
    await agent.prompt("Thanks")

    pinned = ["clock", "searchTools"]
    first, second = [*pinned, "fx"], [*pinned, "fx", "getWeatherForecast"]
    assert list(map(offered, scripted.requests)) == [pinned, first, first, first, second, second, pinned]


async def test_the_model_finds_a_tool_and_can_call_it_only_then(new_agent, scripted):
    scripted.script = [call("refund"), call("searchTools", {"query": "paying back"}), call("refund"), "done"]
    agent = new_agent(tools=TOOLS, settings=searching())
    await agent.prompt("Ich will mein Geld")

    assert results(agent)[0].is_error
    assert result_texts(agent)[1:] == ["- refund: Pays money back.", "ran refund"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("report_7", ["report_7"]),
        ("REPORTS, 41", ["report_41", "report_0"]),
        ('-refund AND (words:"', ["refund"]),
        ("cur*", []),
        (" ", []),
        ("天气\0", []),
    ],
)
async def test_a_query_is_a_name_or_plain_words(new_agent, scripted, query, found):
    scripted.script = [call("searchTools", {"query": query}), "done"]
    agent = new_agent(tools=TOOLS, settings=searching(search_results=2))
    await agent.prompt("Hi")

    assert offered(scripted.requests[1]) == ["searchTools", *found]
    assert not results(agent)[0].is_error


@pytest.mark.parametrize("rule", ["deny", "configure", "agent"])
async def test_a_tool_that_is_ruled_out_is_neither_found_nor_activated(new_agent, scripted, rule):
    opener = named("opener", "Opens.", ToolResult([Text("open")], activate_tools=["refund", "clock", "unknown"]))
    settings, allowed = searching(pinned=["opener"], deny=["refund"] * (rule == "deny")), ["opener", "clock"]
    if rule == "agent":
        settings["agent"] = {"tools": allowed}
    agent = new_agent(tools=[*TOOLS, opener], settings=settings)
    if rule == "configure":
        await agent.command("configure", tools=allowed)
    scripted.script = [call("searchTools", {"query": "refund"}) + call("opener"), call("refund"), "done"]
    await agent.prompt("A refund, please")

    assert offered(scripted.requests[-1]) == ["opener", "searchTools", "clock"]
    assert [one.is_error for one in results(agent)] == [False, False, True]
    assert "No tool matches" in result_texts(agent)[0]


async def test_the_tools_found_first_make_room_and_their_calls_still_run(new_agent, scripted):
    reports = [f"report_{number}" for number in range(60)]
    opener = named("opener", "Opens.", ToolResult([Text("open")], activate_tools=reports))
    agent = new_agent(tools=[*TOOLS, opener], settings=searching(pinned=["opener"]))
    scripted.script = [call("opener") + call("refund"), "done"]
    await agent.prompt("A refund")

    assert offered(scripted.requests[1]) == ["opener", "searchTools", *reports[:48]]
    assert result_texts(agent) == ["open", "ran refund"]


async def test_a_result_activates_tools_under_lazy_discovery(new_agent, scripted):
    opener = named("opener", "Opens.", ToolResult([Text("open")], activate_tools=["refund"]))
    agent = new_agent(tools=[*TOOLS, opener], settings={"tools": {"discovery": "lazy", "pinned": ["opener"]}})
    scripted.script = [call("opener"), "done"]
    await agent.prompt("Hi")

    assert list(map(offered, scripted.requests)) == [["opener", "listTools"], ["opener", "listTools", "refund"]]


async def test_without_search_its_tools_name_is_like_any_other(new_agent, scripted):
    agent = new_agent(tools=[named("searchTools", "Finds hammers."), TOOLS[0]])
    scripted.script = ["done"]
    await agent.command("configure", tools=["fx"])
    await agent.prompt("Hi")

    assert offered(scripted.requests[0]) == ["fx"]


class Meanings:
    """Knows two topics."""

    def __init__(self, fault=None):
        self.texts, self.fault = [], fault

    async def __call__(self, texts):
        self.texts += texts
        if self.fault:
            return await self.fault(texts)
        return [[bool(re.search("currenc|dollar", text)), bool(re.search("Weather|rain", text)), 0.1] for text in texts]


@pytest.fixture
def meanings(monkeypatch):
    monkeypatch.setitem(sys.modules, "meanings", module := types.ModuleType("meanings"))
    module.embed = Meanings()
    return module.embed


async def test_embeddings_find_what_shares_no_word_and_are_made_once(new_agent, scripted, meanings):
    scripted.script = ["hello", call("searchTools", {"query": "rain"}), "done"]
    agent = new_agent(tools=TOOLS, settings=searching(embed="meanings:embed", search_results=1))
    await agent.prompt("Hello!")
    await agent.prompt("How many dollars?")

    assert [offered(request)[1:] for request in scripted.requests] == [[], ["fx"], ["fx", "getWeatherForecast"]]
    assert meanings.texts[len(TOOLS) + 1 :] == ["How many dollars?", "rain"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda _: 1 / 0,
        lambda _: asyncio.Event().wait(),
        lambda _: asyncio.sleep(0, [[1.0]]),
        lambda texts: asyncio.sleep(0, [[0.0]] * len(texts)),
    ],
)
async def test_words_stand_in_while_embeddings_fail(new_agent, scripted, meanings, monkeypatch, fault):
    scripted.script, meanings.fault = lambda _: "ok", fault
    agent = new_agent(tools=TOOLS, settings=searching(embed="meanings:embed", search_results=1))
    with monkeypatch.context() as patch:
        for name, seconds in {"_WAIT_S": 0.1, "_BATCH_TIMEOUT_S": 0.01, "_PAUSE_S": 0}.items():
            patch.setattr(f"natter.tools.embeddings.{name}", seconds)
        await agent.prompt("Refund my dollars")
    meanings.fault = None

    async def recovered():
        await agent.reset()
        await agent.prompt("How many dollars?")
        return "fx" in offered(scripted.requests[-1])

    assert offered(scripted.requests[0]) == ["searchTools", "refund"]
    await until(recovered)


@pytest.mark.parametrize("path", ["no_such_module:embed", "sys:version"])
def test_a_wrong_function_for_embeddings_stops_the_start(new_agent, path):
    with pytest.raises(ConfigError, match=r"tools\.embed"):
        new_agent(tools=TOOLS, settings=searching(embed=path))


def test_search_names_its_missing_extra(new_agent, monkeypatch):
    monkeypatch.setitem(sys.modules, "tantivy", None)
    with pytest.raises(ConfigError, match=r"\[search\]"):
        new_agent(tools=TOOLS, settings=searching())


@pytest.mark.parametrize(
    ("budget", "usage"),
    [("run_tokens", Usage(900, 100)), ("daily_tokens", Usage(1000)), ("run_cost", Usage(cost=1000))],
)
async def test_a_tools_usage_counts_against_the_budgets(new_agent, scripted, budget, usage):
    dear = named("dear", "Costs.", ToolResult([Text("failed")], is_error=True, usage=usage))
    scripted.script = [call("dear", input_tokens=1, output_tokens=1), "never asked"]
    with pytest.raises(AgentError) as failure:
        await new_agent(tools=[dear], settings={"budget": {budget: 1000}}).prompt("Hi")

    assert (failure.value.code, len(scripted.requests)) == ("budget_exceeded", 1)


@pytest.mark.parametrize("usage", [Usage(-5), Usage(cost=float("nan")), {"input_tokens": "9"}, {"tokens": 9}, 9])
async def test_usage_that_no_budget_can_add_up_is_ignored(new_agent, scripted, usage):
    odd = named("odd", "Costs.", ToolResult([Text("ran")], usage=usage))
    scripted.script = [call("odd", input_tokens=1, output_tokens=1), say("done", input_tokens=1, output_tokens=1)]
    reply = await new_agent(tools=[odd]).prompt("Hi")

    assert (reply.text, reply.usage) == ("done", Usage(2, 2))


@pytest.mark.parametrize("size", [1, 1_200_000])
async def test_a_server_activates_by_its_own_names_and_both_outlast_a_crash(rig, size):
    result = ToolResult([Text("x" * size)], activate_tools=["refund"], usage=Usage(5000, cost=0.5))
    await rig.serve_tools(named("opener", "Opens.", result), TOOLS[2])
    await rig.serve_tools(TOOLS[2])
    settings = searching(pinned=["opener"], max_result_chars=100)
    rig.model.script = lambda request: call("opener") if text_of(request["messages"][-1]) == "Hi" else "done"
    replica = await rig.start(**settings)
    reply = await rig.ask("ann", "Hi")
    await rig.crash(replica, forget=True)
    await rig.start(**settings)
    await rig.ask("ann", "Thanks")

    assert offered(rig.model.requests[-1]) == ["opener", "searchTools", "server0_refund"]
    assert reply["usage"]["input_tokens"] > 5000
    assert reply["usage"]["cost"] == (await rig.api("stats", "ann"))["cost"] == 0.5
