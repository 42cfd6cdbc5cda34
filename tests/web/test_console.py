"""The console's jobs, in Chromium, on a real gateway, replica and nats-server."""

import json
import re

import pytest
from playwright.async_api import expect
from structlog.testing import capture_logs

from natter import Deferred, tool
from natter.testing import call, fail, say
from tests.agents import look
from tests.rig import echo, text_of, until
from tests.web.support import MARKUP, PHONE, SENDER, button, is_accessible

pytestmark = pytest.mark.asyncio(loop_scope="module")

FEW = {"partitions": 2}
# `shifted` tells how buttons take the pointer just after the inbox's rows have moved.
WATCH_SHIFT = """() => { const list = document.querySelector(".waiting");
    window.shifted = new Promise(done => new MutationObserver(() =>
        done(getComputedStyle(list.querySelector("button")).pointerEvents)).observe(list, {attributes: true})) }"""


@tool
def refund(value: str, amount: int = 0, account: int = 0) -> str:
    """Pays back."""
    return f"paid {amount} to {account} for {value!r}"


@tool
def ticket(value: str) -> Deferred:
    """Opens a ticket."""
    return Deferred("Ticket 7 is open.")


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


async def open_console(page, door, place=""):
    await door.start(development=True)
    await page.goto(f"{door.url}/console#{place}")


async def test_an_operator_signs_in_and_allows_corrects_and_denies_in_the_live_inbox(page, rig, door):
    provider = door.provider
    await rig.start([refund, ticket], nats=FEW, tools={"operator_approval": ["refund"]})
    await door.start(**provider.settings())
    await page.goto(f"{door.url}/console/")
    await button(page, "Sign in").click()
    await expect(page.get_by_role("alert")).to_contain_text("needs a token with the scope natter:operate")
    async with page.expect_navigation():
        await button(page, "Sign out").click()
    provider.user, provider.scopes = "kim", {"openid", "natter:operate"}
    await button(page, "Sign in").click()
    await expect(page.get_by_text("Nothing waits for an operator.")).to_be_visible()

    with capture_logs() as logs:
        sent = rig.send(SENDER, f"call refund {MARKUP}", thread_id="a/b")
        await expect(page.locator("article dd")).to_have_text(MARKUP)
        await is_accessible(page)
        await button(page, "Allow").click()
        assert text_of(await rig.reply(sent)).startswith("tool said paid 0")
    await expect(page.get_by_role("status")).to_have_text("“Refund” was allowed.")
    assert (await rig.event("tool_approval_resolved"))["by"] == "kim"
    assert [line["command"] for line in logs if line.get("user") == "kim"] == ["approve"]
    await expect(page.locator("article")).to_have_count(0)

    rig.model.script = [call("refund", {"value": "a\r\nb", "amount": 500, "account": 2**53 + 1}), "Done."]
    sent = rig.send("bo", "refund me")
    await button(page, "Correct…").click()
    for typed, problem in [("5o", "“Amount” is not JSON"), ("true", "amount")]:
        await page.get_by_label("Amount").fill(typed)
        await button(page, "Allow as corrected").click()
        await expect(page.get_by_role("alert")).to_contain_text(problem)
    await page.get_by_label("Amount").fill("50")
    await button(page, "Allow as corrected").click()
    await rig.reply(sent)
    assert f"paid 50 to {2**53 + 1} for 'a\\r\\nb'" in text_of(rig.model.requests[-1]["messages"][-1])
    await page.goto(f"{door.url}/console#view=thread&sender=bo")
    await expect(page.locator(".is-tool .head")).to_contain_text(re.compile(r"decided by kim\s*Corrected"))
    await page.locator(".is-tool summary").click()
    await expect(page.locator(".is-tool")).to_contain_text(re.compile(r"had asked for.*Amount\s*500", re.DOTALL))
    await link(page, "Inbox").click()

    rig.model.script = echo
    denied = rig.send("cy", "call refund all")
    await expect(page.locator("article h2")).to_have_text(["cy"])
    resolved = rig.send("di", "call ticket late")
    await expect(page.locator("article h2")).to_have_text(["cy", "di"])
    await page.evaluate(WATCH_SHIFT)
    await button(page, "Deny…").click()
    await expect(page.get_by_label("Reason")).to_be_focused()
    await page.keyboard.type("Too late.\n")
    assert text_of(await rig.reply(denied)).endswith("Too late.")
    assert await page.evaluate("shifted") == "none"
    await page.get_by_role("textbox", name="Result").fill("Shipped.")
    await button(page, "Send the result").click()
    assert text_of(await rig.reply(resolved)) == "tool said Shipped."
    await expect(page.get_by_text("Nothing waits for an operator.")).to_be_visible()


async def test_conversations_are_paged_found_and_filtered_and_a_bad_answer_is_explained(page, rig, door):
    await rig.start(nats=FEW, llm={"attempts": 1}, agent={"system_prompt": "Be brief."})
    bad = await rig.ask(SENDER, MARKUP, thread_id="wine")
    await rig.ask(SENDER, type="feedback", entry_id=bad["entry_id"], score=-1, comment="Rude.", thread_id="wine")
    rig.model.script = lambda _: "fine"
    for number in range(21):
        await rig.ask(SENDER, f"later {number}", thread_id="wine")
        await rig.ask(f"user{number}", "hello")
    rig.model.script = [fail(503)]
    await rig.ask("unlucky", "hello")
    await open_console(page, door, "view=conversations")

    rows = page.locator(".rows b")
    await expect(rows).to_have_count(20)
    await is_accessible(page)
    await link(page, "Next page").click()
    await expect(rows).to_have_text(["user2", "user1", "user0"])
    await page.get_by_label("Thread").fill("wine")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Sender")).to_be_focused()
    await page.get_by_label("Thread").clear()
    await page.get_by_label("Sender").fill(f"{SENDER} ")
    await page.keyboard.press("Enter")
    await expect(rows).to_have_text([f"{SENDER} wine"])
    await link(page, "Errors").click()
    await page.get_by_role("link", name=re.compile("unlucky.*llm_unavailable")).click()
    await expect(page.locator(".focus")).to_contain_text(re.compile("Failed.*llm_unavailable.*503"))

    await page.go_back()
    await link(page, "Bad feedback").click()
    await page.get_by_role("link", name="Rude.").click()
    await expect(page.locator(".focus")).to_contain_text(f"heard {MARKUP}")
    await expect(page.locator(".focus .rating")).to_be_in_viewport()
    await expect(page.locator(".is-reply")).to_have_count(22)
    await button(page, "Explain").first.click()
    await expect(page.locator("dialog pre:visible")).to_have_text([re.compile(r"^Be brief\."), MARKUP])
    await expect(page.locator("main :is(img, script)")).to_have_count(0)


async def test_a_conversation_is_watched_live_taken_over_and_handed_back(page, rig, door):
    agents = {"agent": {"helpers": ["clerk"]}, "agents": {"clerk": {"description": "Looks.", "tools": ["look"]}}}
    llm = {"prices": {"input": 1000, "output": 1000}}
    await rig.start([look], nats=FEW, llm=llm, compaction={"keep_tokens": 1}, **agents)
    await rig.ask("ann", "hello " * 200)
    await open_console(page, door, "view=thread&sender=ann")
    titles = page.locator(".log > .steps > li > .head b")
    await expect(titles).to_have_text(["Sender", "Model", "Replied"])

    asks = call("ask_clerk", {"task": "go"}, input_tokens=1200, output_tokens=30)
    rig.model.script = [asks, call("look", {"value": "red"}), "seen", say("on and " * 5000, pace_s=0.02)]
    sent = rig.send("ann", "a red?")
    await expect(page.locator(".draft")).to_contain_text("on and on")
    await button(page, "Stop the run").click()
    await rig.reply(sent)
    rig.model.script = lambda _: "A summary."
    rig.send("ann", type="compact")
    steps = ["Sender", "Model", "Replied", "Sender", "Model", "Helper", "Model", "Stopped", "Compaction"]
    await expect(titles).to_have_text(steps)
    await expect(page.locator(".is-helper .steps .head b")).to_have_text(["Model", "Tool", "Model", "Replied"])
    await expect(page.locator(".is-model").nth(1)).to_contain_text(re.compile(r"1,200 in, 30 out · cost 1\.23\s*\d"))
    await page.locator(".is-tool summary").click()
    await expect(page.locator(".is-tool pre")).to_have_text("look(red)")
    await is_accessible(page)

    rig.model.script = ["I am back."]
    await button(page, "Take over").click()
    await expect(page.get_by_text("Taken over")).to_be_visible()
    for text, how in [("Kim here.", "Send to the sender"), ("She is a regular.", "Add as a note")]:
        await page.get_by_label("Answer or note").fill(text)
        await button(page, how).click()
        await expect(page.get_by_label("Answer or note")).to_have_value("")
        await expect(page.locator(".steps").first).to_contain_text(re.compile(f"by operator.*{text}", re.DOTALL))
    assert [text_of(reply) for reply in rig.replies if reply.get("cause") and reply["content"]] == ["Kim here."]
    assert (await rig.ask("ann", "anyone?"))["stop_reason"] == "paused"
    await link(page, "Inbox").click()
    await expect(page.locator("article")).to_contain_text("Waits for a person's answer")
    await link(page, "ann").click()
    await link(page, "As the sender sees it").click()
    await button(page, "Hand back and have it answer").click()
    await expect(page.locator(".assistant").last).to_contain_text("I am back.")
    await expect(page.locator(".log")).not_to_contain_text("regular")
    assert "She is a regular." in json.dumps(rig.model.requests[-1])


async def test_the_overview_shows_the_deployment_plots_usage_and_replays_a_dead_letter(new_page, rig, door):
    await rig.serve_tools(look)
    sections = {"nats": FEW, "llm": {"attempts": 1, "prices": {"input": 1000, "output": 1000}}}
    service = await rig.start(**sections)
    rig.model.script = [say("hi", input_tokens=2000, output_tokens=500), fail(503), "replayed"]
    await rig.ask("ann", "hello")
    await rig.ask("ann", "again")
    rig.publish("chat", MARKUP.encode())
    await until(lambda: rig.dead)
    await rig.stop(service)  # which stores its sums
    page = await new_page(color_scheme="dark", **PHONE)
    await open_console(page, door, "view=overview")

    def cells(table):
        return page.get_by_role("region", name=table).get_by_role("cell")

    await expect(page.get_by_text("No replica is running.")).to_be_visible()
    await expect(cells("Usage by model")).to_have_text(["scripted", "1", "1", "2,000", "500", "2.50"])
    plotted = """async () => { const { Chart } = await import("./web/vendor/chart.js");
        const charts = [...document.querySelectorAll("canvas")].map(one => Chart.getChart(one));
        return charts.map(chart => chart?.data.datasets[0].data.at(-1)) }"""

    async def is_plotted():
        return await page.evaluate(plotted) == [1, 1, 2.5]

    await until(is_plotted)
    await link(page, "By agent").tap()
    await expect(cells("Usage by agent").first).to_have_text("default")
    await expect(page.locator(".letter pre")).to_have_text(MARKUP)

    await rig.start(**sections)
    await button(page, "Replay letter 1").tap()
    await page.get_by_label("Sender").fill("bo")
    await button(page, "Replay").tap()
    await until(lambda: [reply for reply in rig.replies if reply["sender_id"] == "bo"])
    await expect(page.locator(".letter")).to_have_count(0)
    await expect(cells("Replicas").nth(1)).to_have_text("serving")
    await expect(cells("Tool servers")).to_have_text(["server0", re.compile("."), "answering", "1"])
    await is_accessible(page)
