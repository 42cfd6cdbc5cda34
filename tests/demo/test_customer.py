"""The agent of config/sommelier.toml with the scripted clerk. The class also runs on PostgreSQL."""

import contextlib
import re
import tomllib
from pathlib import Path

import pytest

from natter import Client
from natter.agent.errors import ToolError
from natter.demo import customer
from natter.demo.model import APOLOGY, scripted_model
from natter.demo.shop import SUBJECT
from natter.demo.stack import COMPLAINTS
from natter.testing import NatsServer, ToolServer
from tests.cli.program import natter
from tests.demo.support import stock
from tests.demo.test_shop import database, shop  # noqa: F401
from tests.rig import text_of, until

ROOT = Path(__file__).parents[2]
CONFIG = tomllib.loads((ROOT / "config/sommelier.toml").read_text("utf-8"))
BUYER = customer.Visit(["A red under 30?", "Reserve two bottles of the first."], approves=True)


@pytest.fixture(scope="module")
def nats_url():
    """A server of its own, since the shop's subject has no prefix."""
    with NatsServer() as server:
        yield server.url


@pytest.fixture
async def start_agent(rig, shop, monkeypatch):  # noqa: F811
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("natter.demo.model._PACE_S", 0)
    async with contextlib.AsyncExitStack() as parts:
        model = await parts.enter_async_context(scripted_model())

        async def start_agent(**changes):
            await parts.enter_async_context(ToolServer(rig.nats_url, SUBJECT, shop.tools))
            await rig.start(**CONFIG | {"nats": {}, "llm": {"base_url": model.url}} | changes)

        yield start_agent


async def problems_of(rig, visit=BUYER):
    report = await customer.send_customers(rig.connection, rig.prefix, iter([visit]), at_once=1, timeout_s=60)
    return "\n".join(report.problems)


class TestCustomers:
    async def test_they_shop_together_and_the_stock_adds_up(self, rig, start_agent, database):  # noqa: F811
        await start_agent()
        options = ["--nats", rig.nats_url, "--prefix", rig.prefix, "--conversations", "8", "--seed", "1"]
        async with natter("demo", "customers", *options) as command:
            assert await command.finish() == 0, command.output
        answered, sent, approved, declined, bottles = map(int, re.findall(r"\d+", command.output)[1:6])
        assert answered == sent >= 16 and approved + declined == 8 and declined > 0
        assert await database.execute("SELECT count(*), sum(bottles) FROM reservations") == [(approved, bottles)]


async def test_it_remembers_a_taste_in_another_thread_and_reads_a_menu(rig, start_agent):
    await start_agent()
    assert await rig.answer("ann", "I love Malbec.") == "I will remember that."
    async with Client("ann", rig.nats_url, prefix=rig.prefix) as client:
        assert (await client.thread("dinner").ask("What do you recommend?")).text.count("Argentina") == 1
        assert "lamb" in (await client.ask("What goes with this?", files=["config/menu.pdf"])).text


async def test_a_complaint_goes_to_a_second_agent_which_hands_back(rig, start_agent):
    await start_agent()

    replies = [await rig.ask("ann", text) for text in ("My Malbec was corked.", "I want a refund!", "A red under 30?")]

    assert [reply["agent"] for reply in replies] == ["complaints", "complaints", "default"]
    assert text_of(replies[0]) == APOLOGY and "From our made-up cellar" in text_of(replies[2])
    assert CONFIG["agents"] == {"complaints": COMPLAINTS}


async def test_a_large_order_waits_for_the_shop_while_the_chat_goes_on_and_a_reminder_arrives(rig, start_agent, shop):  # noqa: F811
    async def unasked(cause):
        found = await until(lambda: [one for one in rig.replies if one.get("cause", {}).get("type") == cause])
        return text_of(*found)

    await start_agent()
    rig.send("ann", "Order 24 bottles of the Malbec")
    approval = {"type": "approve", "call_id": (await rig.event("tool_approval_requested"))["call_id"], "approved": True}

    assert (await rig.ask("ann", **approval))["status"] == "error"
    assert "Salt Ladder" in await rig.answer("ann", "And a white for grilled fish?")
    assert await rig.answer("ann", "Remind me in 1 second to chill it") == "I will remind you."
    assert await unasked("schedule") == "A reminder: chill it"
    assert await stock(shop, "Malbec") == 40

    await rig.ask("ann", channel="control", **approval)
    assert "set aside 24 x **Paper Condor Malbec**" in await unasked("call")
    assert await stock(shop, "Malbec") == 16


async def test_the_clerk_answers_from_the_skill(rig, start_agent):
    await start_agent()
    assert "White and rosé: 8 to 12 °C." in await rig.answer("ann", "How do I serve it?")


async def test_the_command_fails_if_reserve_needs_no_approval(rig, start_agent):
    await start_agent(tools={}, agent={})
    options = ["--nats", rig.nats_url, "--prefix", rig.prefix, "--conversations", "1"]
    async with natter("demo", "customers", *options) as command:
        assert await command.finish() == 1
    assert "reserved without approval" in command.output


async def test_stock_that_does_not_add_up_is_a_problem(rig, start_agent, database):  # noqa: F811
    await start_agent()
    await database.execute(
        "CREATE TRIGGER leak AFTER INSERT ON reservations BEGIN UPDATE wines SET stock = stock - 1 WHERE id = 6; END"
    )
    assert await problems_of(rig) == "the stock of wine 6 went from 40 to 37, but 2 bottles were reserved"


async def test_a_tool_that_fails_is_a_problem_but_too_little_stock_is_not(rig, start_agent, database):  # noqa: F811
    await start_agent()
    assert await problems_of(rig, customer.Visit(["A red?", "Reserve 12 of the Nebbiolo."], approves=True)) == ""
    await database.execute("DROP TABLE reservations")
    assert "reserve failed: The shop's database is unavailable" in await problems_of(rig)


async def test_messages_without_an_answer_are_problems(rig, start_agent):
    await start_agent(llm={"base_url": f"{rig.model.url}/nowhere"})
    assert re.search(r"(got no answer.*){2}never searched", await problems_of(rig), re.DOTALL)


async def test_without_a_shop_nothing_is_played(rig):
    with pytest.raises(ToolError, match=r"cannot read the stock on mcp\.cellar"):
        await problems_of(rig)


def test_the_seed_decides_the_visits():
    assert list(customer.plan_visits(9, 1)) == list(customer.plan_visits(9, 1)) != list(customer.plan_visits(9, 2))


def test_the_configuration_has_the_demos_prompt():
    assert CONFIG["agent"]["system_prompt"] == (ROOT / "service/natter/demo/prompt.md").read_text("utf-8")
