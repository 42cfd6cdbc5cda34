"""The chat page, in Chromium, on a real gateway, replica and nats-server."""

import asyncio
import io
import json
import os
import random
import re
import signal

import psutil
import pytest
from PIL import Image
from playwright.async_api import expect

from natter import Deferred, tool
from natter.protocol.subjects import to_token
from natter.testing import call, fail, say
from tests.agents import Gate
from tests.cli.program import natter
from tests.client.cable import Cable
from tests.files.samples import pdf
from tests.mcp.test_client import DONE, RawServer
from tests.mcp.test_waiting import asks, link
from tests.rig import echo, text_of, until, user_texts
from tests.web.support import (
    MARKUP,
    PHONE,
    SENDER,
    button,
    chat_url,
    is_accessible,
    open_chat,
    settles_on,
    shows,
    write,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKDOWN = f"""So `a * b * c` is **big**: [the shop](https://shop.example/a), [run](javascript:alert(1)) {MARKUP}

![secret](https://spy.example/?q=1)

| Wine | Price |
|---|--:|
| Salt Ladder | 18 |

```python
total = a * b * c  # {"long " * 40}
```

שלום, עולם!"""


@tool
def shout(value: str) -> str:
    """Shouts."""
    return f"{value}!"


async def run_printed(demo, start):
    command = re.findall(rf"^  ({start} \d+)", demo.output, re.MULTILINE)[-1]
    assert await (await asyncio.create_subprocess_shell(command)).wait() == 0


async def test_an_approved_reservations_answer_outlasts_a_killed_replica_and_the_demo_leaves_nothing(page, tmp_path):
    async with natter("demo", "--web", TMPDIR=str(tmp_path)) as demo:
        await demo.shows("kill -USR1")
        children = psutil.Process(demo.process.pid).children(recursive=True)
        await page.goto(re.search(r"Open (\S+)", demo.output)[1])
        await button(page, "Reserve two bottles of the Salt Ladder.").click()
        await expect(page.locator(".card")).to_contain_text(re.compile(r"2 bottles of Salt Ladder.*€\d+"))
        await button(page, "Allow").click()
        await until(page.locator(".draft").count)

        await run_printed(demo, "kill -9")
        await demo.shows("The replica is gone")
        await expect(page.get_by_role("status")).to_contain_text("Waiting for the service")
        answer = page.locator(".assistant:not(.draft) .markdown")
        await expect(answer).to_have_count(0)
        await run_printed(demo, "kill -USR1")

        await expect(answer).to_have_text([re.compile(r"^I have set aside 2 x Salt Ladder.* number 1\.\s*$")])
        await expect(page.locator(".draft")).to_have_count(0)
        await expect(page.get_by_role("status")).to_be_empty()
        children += psutil.Process(demo.process.pid).children(recursive=True)
        os.killpg(demo.process.pid, signal.SIGINT)
        assert await demo.process.wait() == 0
    assert [child for child in children if child.is_running()] + list(tmp_path.iterdir()) == []


async def test_markdown_is_drawn_on_a_dark_phone_and_markup_stays_text(new_page, rig, door):
    rig.model.script = [MARKDOWN]
    await rig.start()
    page, requested = await new_page(color_scheme="dark", **PHONE), []
    page.on("request", lambda request: requested.append(request.url))
    await open_chat(page, door)
    await expect(page.locator(":focus-visible")).to_have_count(0)
    await page.get_by_role("textbox").fill(f"مرحبا {MARKUP}")
    await button(page, "Send").tap()

    answer = page.locator(".assistant:not(.draft) .markdown")
    await expect(answer.locator("p code")).to_have_text("a * b * c")
    await expect(answer.locator("pre")).to_contain_text("total = a * b * c")
    await expect(answer.get_by_role("cell")).to_have_text(["Salt Ladder", "18"])
    await expect(answer.get_by_role("link")).to_have_text(["the shop", "secret"])
    await expect(answer).to_contain_text(MARKUP)
    await expect(page.locator(".log :is(img, script)")).to_have_count(0)
    assert all(url.startswith(door.url) for url in requested)
    await expect(page.get_by_text("مرحبا").first).to_have_css("direction", "rtl")
    await expect(answer.get_by_text("שלום")).to_have_css("direction", "rtl")
    await expect(page.locator("[aria-live]")).to_contain_text("So a * b * c is big")
    await is_accessible(page)

    await button(page, "Show chats").tap()
    await page.get_by_role("dialog").get_by_role("link", name="New chat").tap()
    await expect(page.get_by_role("heading", name="How can I help?")).to_be_visible()


async def test_approvals_show_what_will_run_work_by_keyboard_and_are_labelled_truly(page, rig, door):
    @tool(prepare=lambda _: {"value": "wine\u202e", "account": 2**53 + 1})
    def pay(value: str, account: int) -> None:
        """Pays."""

    book = Gate("book")
    await rig.start([pay, shout, book.tool], tools={"approval": ["*"]})
    await open_chat(page, door)
    await write(page, "call pay water")
    await expect(page.locator(".card dd")).to_have_text([r"wine\u{202e}", str(2**53 + 1)])
    await page.reload()
    await shows(page, "call pay water", "Pay Waiting for approval", r"Allow “Pay”\?.*9007199254740993.*")
    await is_accessible(page)
    await page.keyboard.press("Shift+Tab")
    await page.keyboard.press("Shift+Tab")
    await expect(button(page, "Deny")).to_be_focused()
    await page.keyboard.press("Enter")
    rows = ["call pay water", "Pay Not allowed", "tool said Error: The call was not approved.*"]
    await settles_on(page, *rows)
    await expect(page.get_by_role("textbox")).to_be_focused()

    rig.model.script = lambda request: echo(request) if request["messages"][-1]["role"] == "user" else book.open.wait()
    await write(page, "call shout it")
    await button(page, "Allow").dispatch_event("click", {"detail": 2})  # the end of a double click on an earlier card
    await expect(page.locator(".card")).not_to_have_attribute("aria-busy", "true")
    await button(page, "Allow").click()
    await shows(page, *rows, "call shout it", "Shout Done")
    await button(page, "Stop").click()
    rows += ["call shout it", "Shout Done", "Stopped"]
    await settles_on(page, *rows)

    await write(page, "call book it")
    await button(page, "Allow").click()
    await until(lambda: book.started)
    await button(page, "Stop").click()
    rows += ["call book it", "Book Interrupted, and may have taken effect", "Stopped"]
    await settles_on(page, *rows)
    await page.reload()
    await settles_on(page, *rows)


async def test_a_helpers_approval_and_an_operators_and_replies_that_nobody_asked_for(page, rig, door):
    @tool
    def ticket() -> Deferred:
        """Asks the warehouse."""
        return Deferred("Ticket 7 is open.")

    rig.model.script = [call("ask_clerk", {"task": "go"}), call("shout", {"value": "hi"}), "shouted", "It is done."]
    agents = {"agent": {"helpers": ["clerk"]}, "agents": {"clerk": {"description": "Shouts.", "tools": ["shout"]}}}
    await rig.start([shout, ticket], tools={"approval": ["shout"], "operator_approval": ["ticket"]}, **agents)
    await open_chat(page, door)
    await write(page, "ask")
    await shows(page, "ask", "Ask clerk Waiting for approval", r"Allow “Shout”\?.*")
    await button(page, "Allow").click()
    rows = ["ask", "Ask clerk Done", r"It is done\."]
    await settles_on(page, *rows)

    rig.model.script = [call("ticket"), "Still open.", "It left today."]
    await write(page, "where?")
    await shows(page, *rows, r"where\?", "Ticket Waiting for approval", ".*waits for approval by our staff.*")
    call_id = (await rig.event("tool_approval_requested", operator=True))["call_id"]
    rig.send(SENDER, channel="control", type="approve", call_id=call_id, approved=True)
    await shows(page, *rows, r"where\?", "Ticket Waiting for a result", r"Ticket 7 is open\.")
    await write(page, "well?")
    await expect(page.locator(".log")).to_contain_text("Still open.")
    rig.send(SENDER, channel="control", type="resolve", call_id=call_id, content="shipped")
    rows += [r"where\?", "Ticket Done", r"well\?", r"Still open\.", "Update on Ticket.*", r"It left today\."]
    await settles_on(page, *rows)

    await page.get_by_role("link", name="New chat").click()
    rig.send(SENDER, channel="control", type="append", role="assistant", content="Kim here.", by="kim")
    await page.get_by_role("link", name="New reply").click()
    await settles_on(page, *rows, r"Kim here\.")
    await expect(page.locator(".author")).to_contain_text("person")


async def test_a_servers_questions_are_a_form_and_a_link(page, rig, door):
    form = {
        "guests": {"type": "integer", "minimum": 1, "title": "Guests"},
        "seat": {"type": "string", "oneOf": [{"const": "in", "title": "Inside"}, {"const": "out", "title": MARKUP}]},
        "extras": {"type": "array", "items": {"type": "string", "enum": ["cake", "flowers"]}},
        "dog": {"type": "boolean", "default": True},
        "note": {"type": "string"},
    }
    schema = {"type": "object", "properties": form, "required": ["guests"]}
    who = {"method": "elicitation/create", "params": {"message": "For how many?", "requestedSchema": schema}}
    shop = RawServer(rig.connection, rig.prefix)
    shop.on_call = lambda sent: DONE if "requestState" in sent else asks("x", who=who, pay=link(f"{door.url}/healthz"))
    await rig.connection.subscribe(shop.subject, shop.handle)
    await rig.start(mcp=[{"name": "shop", "subject": shop.subject}])
    await open_chat(page, door)
    await write(page, "call buy it")
    await shows(page, "call buy it", "Buy Waiting for your answer", r"Shop asks\s*For how many\?.*")
    await is_accessible(page)
    await button(page, "Answer").click()
    await expect(page.get_by_label("Guests")).to_be_focused()
    await page.get_by_label("Guests").fill("4")
    await page.get_by_label("Seat").select_option(label=MARKUP)
    await page.get_by_label("flowers").check()
    await button(page, "Answer").click()

    await expect(page.locator(".address")).to_have_text(f"{door.url}/healthz")
    async with page.context.expect_page():
        await page.get_by_role("link", name="Open 127.0.0.1").click()
    await settles_on(page, "call buy it", "Buy Done", "tool said done")
    assert shop.received("tools/call")[-1]["params"]["inputResponses"] == {
        "who": {"action": "accept", "content": {"guests": 4, "seat": "out", "extras": ["flowers"], "dog": True}},
        "pay": {"action": "accept"},
    }


async def test_an_answer_is_steered_and_stopped_and_errors_show_in_every_tab(page, rig, door):
    look = Gate("look")
    rig.model.script = [
        call("look", {"value": "red"}),
        say("on and " * 5000, pace_s=0.02),
        fail(503),
        "back",
        "",
        "",
        "",
    ]
    await rig.start([look.tool], llm={"attempts": 1}, limits={"message_bytes": 1000})
    await open_chat(page, door)
    other, pickers = await page.context.new_page(), []
    await other.goto(page.url)
    page.on("filechooser", lambda picker: pickers.append(picker))
    await write(page, "a red")
    await shows(page, "a red", "Look Running")
    await write(page, "no, a white")
    await expect(page.locator(".unsent")).to_contain_text("Waiting for its turn")
    await page.reload()
    await shows(page, "a red", "Look Running", "no, a white")
    await rig.ask(SENDER, type="name", name="behind the steering message")
    look.open.set()
    await expect(page.locator(".draft")).to_contain_text("on and on and")
    place = await button(page, "Stop").bounding_box()
    await button(page, "Stop").click()
    rows = ["a red", "Look Done", "no, a white", "on and on.*", "Stopped"]
    await settles_on(page, *rows)
    await page.mouse.click(place["x"] + 20, place["y"] + 20)
    assert user_texts(rig.model.requests[-1]) == ["a red", "no, a white"]

    await write(page, "again")
    rows += ["again", r"That did not work.*llm_unavailable.*"]
    await settles_on(other, *rows)
    await page.reload()
    await settles_on(page, *rows)
    await button(page, "Try again").click()
    await settles_on(other, *rows, "back")
    await write(page, "say nothing")
    rows += ["back", "say nothing", "That did not work.*"]
    await settles_on(page, *rows)

    await write(page, "long " * 300)
    await expect(page.locator(".unsent")).to_contain_text("Not answered")
    await button(page, "Discard").click()
    await settles_on(page, *rows)
    assert pickers == []


async def test_streamed_text_counts_code_points_and_is_void_after_a_retry_or_a_resumption(page, rig, door):
    rig.model.script = lambda _: asyncio.Event().wait()
    await rig.start()
    await open_chat(page, door)
    await write(page, "hello")
    await shows(page, "hello")
    await rig.event("message_start", role="assistant")
    token, fields = to_token(SENDER), {"sender_id": SENDER, "entry_id": "e"}

    async def draft_becomes(text, *deltas):
        for offset, delta in deltas:
            update = {"type": "message_update", "kind": "text", "offset": offset, "delta": delta}
            rig.publish(f"delta.{token}", fields | update)
        await shows(page, "hello", text)

    await draft_becomes("🍷🍷 red wine", (0, "🍷🍷 "), (3, "red "), (7, "wine"))
    rig.publish(f"event.{token}.llm_retry", fields | {"type": "llm_retry", "attempt": 1, "delay_s": 1, "reason": ""})
    await shows(page, "hello")
    await draft_becomes("… after a gap", (0, "before"), (20, "after "), (26, "a gap"))
    rig.publish(f"event.{token}.agent_start", fields | {"type": "agent_start", "message_ids": [], "resumed": True})
    await shows(page, "hello")
    await page.keyboard.press("Escape")
    await settles_on(page, "hello", "Stopped")


async def test_a_message_is_answered_once_through_a_disconnect(page, rig, door):
    await rig.start()
    await door.start(development=True, page={"chat": True})
    async with Cable(door.url) as cable:
        await page.goto(chat_url(cable.url.replace("nats:", "http:")))
        await expect(page.get_by_role("heading", name="How can I help?")).to_be_visible()
        await page.route("**/messages", lambda route: lose_answer(route), times=1)

        async def lose_answer(route):
            await route.fetch()
            cable.pull()
            await route.abort()

        await write(page, "one")
        await rig.event("agent_end")
        await expect(page.get_by_role("status")).to_contain_text("Offline")
        await write(page, "two")
        cable.plug()
        await page.reload()
        await settles_on(page, "one", "heard one", "two", r"heard one\|two")
    assert len(rig.model.requests) == 2


async def test_threads_keep_their_drafts_and_old_messages_and_deleting_one_asks_first(page, rig, door):
    await rig.start()
    for number in range(32):
        await rig.ask(SENDER, f"message {number}")
    await open_chat(page, door)
    await expect(page.locator(".bubble").first).to_have_text("message 2")
    await button(page, "Show earlier messages").click()
    await expect(page.locator(".bubble")).to_have_text([f"message {number}" for number in range(32)])
    await page.get_by_role("textbox").fill("half a thought")

    await page.get_by_role("link", name="New chat").click()
    await write(page, MARKUP)
    await settles_on(page, ".*script.*", "heard.*")
    await expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    await button(page, "Rename this chat").click()
    await page.keyboard.type("Mine\n")
    await expect(page.get_by_role("listitem").locator("span")).to_have_text(["Mine", "Main chat"])
    await button(page, "Delete this chat").click()
    await button(page, "Cancel").click()
    assert len((await rig.api("threads", SENDER))["threads"]) == 2
    await button(page, "Delete this chat").click()
    await button(page, "Delete").click()
    await expect(page.get_by_role("listitem").locator("span")).to_have_text(["Main chat"])

    await page.reload()
    await page.get_by_role("link", name="Main chat").click()
    await expect(page.get_by_role("textbox")).to_have_value("half a thought")


async def test_a_photo_and_a_pdf_are_uploaded_and_shown_again_after_a_reload(page, rig, door):
    await rig.start()
    await open_chat(page, door)

    async def choose(name, kind, data):
        await page.set_input_files("[type=file]", {"name": name, "mimeType": kind, "buffer": data})

    await choose("notes.png", "image/png", b"no image")
    await expect(page.get_by_role("alert")).to_contain_text("“notes.png” is not an image")
    noise = io.BytesIO()  # it hardly compresses, so this is the worst case for a photo
    Image.frombytes("RGB", (1000, 600), random.Random(1).randbytes(1_800_000)).save(noise, "BMP")
    await choose("label.bmp", "image/bmp", noise.getvalue())
    await expect(button(page, "Remove label.bmp")).to_be_visible()
    await choose("menu.pdf", "application/pdf", pdf("Grilled sole"))
    await expect(button(page, "Remove menu.pdf")).to_be_visible()
    await write(page, "these?")
    await settles_on(page, r"these\?", "heard.*")
    asked = rig.model.requests[-1]["messages"][-1]
    assert "data:image/jpeg" in json.dumps(asked) and "Grilled sole" in text_of(asked)

    await page.reload()
    await expect(page.locator(".user .chip")).to_have_text("menu.pdf")
    shape = await page.get_by_alt_text("An attached image").evaluate("i => i.decode().then(() => i.width / i.height)")
    assert shape == pytest.approx(1000 / 600, rel=0.02)


async def test_thumbs_are_stored_with_a_comment_and_can_be_taken_back(page, rig, door):
    async def given():
        return list((await rig.api("history", SENDER))["feedback"].values())

    await rig.start()
    entry_id = (await rig.ask(SENDER, "hello"))["entry_id"]
    await open_chat(page, door)
    await button(page, "Bad answer").click()
    await page.get_by_label("What was wrong?").fill("Too short.")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("What was wrong?")).to_be_hidden()
    assert await given() == [{"entry_id": entry_id, "score": -1, "comment": "Too short."}]

    await page.reload()
    await page.get_by_role("button", name="Bad answer", pressed=True).click()
    await expect(page.get_by_role("button", pressed=True)).to_have_count(0)
    assert await given() == []
    await button(page, "Good answer").click()
    await expect(page.get_by_role("button", name="Good answer", pressed=True)).to_be_visible()
    assert await given() == [{"entry_id": entry_id, "score": 1}]
