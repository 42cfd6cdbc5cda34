"""The browser chat, in Chromium. Nothing but a real nats-server lies between the page and the service."""

import asyncio
import contextlib
import os
import random
import re
import shutil
import signal
import struct
import urllib.parse

import aiohttp
import psutil
import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from natter import tool
from natter.demo.web.server import Site, serve_page
from natter.protocol.subjects import to_token
from natter.testing import NatsServer, call, fail, say
from natter.testing.nats_server import free_port
from tests.cli.program import natter
from tests.client.cable import Cable
from tests.rig import Rig, until, user_texts

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SENDER = "zoë.o'neil (*)@example.com"
MARKUP = "<img src=x onerror=alert(1)> <script>alert(1)</script>"
# `expect` looks only once a second, which may be too late to be in mid-answer.
FIRST_WORD = """new Promise(done => setInterval(() => document.querySelector(".draft")?.textContent && done(), 10))"""

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="the browser chat's tests need Chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=40_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]) as browser,
    ):
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """Fails the test on an uncaught exception, or on a breach of the page's own policy."""
    async with await browser.new_context(reduced_motion="reduce", viewport={"width": 400, "height": 700}) as context:
        page, faults = await context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def rig():
    """With the page at `rig.url`, whose WebSocket goes through `rig.cable`."""
    async with contextlib.AsyncExitStack() as parts:
        site = Site()
        server = parts.enter_context(NatsServer(config=site.nats_config))
        rig = await parts.enter_async_context(Rig(server.url, "shop"))
        rig.cable = await parts.enter_async_context(Cable(site.websocket_url))
        await parts.enter_async_context(serve_page(Site(site.port, urllib.parse.urlsplit(rig.cable.url).port), "shop"))
        rig.site, rig.url = site, f"{site.url}/?{urllib.parse.urlencode({'sender': SENDER})}"
        yield rig


async def open_chat(page, url):
    await page.goto(url)
    await expect(page.get_by_role("status")).to_have_text("Connected")


async def write(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def settles_on(page, *texts):
    """The whole conversation, once nothing is under way."""
    await expect(page.get_by_role("log").locator("> *")).to_have_text(list(texts))
    await expect(page.get_by_role("button", name="Stop")).to_be_hidden()


async def run_printed(demo, start):
    command = re.findall(rf"^  ({start} \d+)", demo.output, re.MULTILINE)[-1]
    assert await (await asyncio.create_subprocess_shell(command)).wait() == 0


def noise_bitmap(width, height):
    """Noise hardly compresses, so this is the worst case for a photo."""
    pixels = random.Random(1).randbytes(width * height * 3)
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24) + pixels


async def test_an_approved_reservations_answer_outlasts_a_killed_replica_and_the_demo_leaves_nothing(page, tmp_path):
    async with natter("demo", "--web", TMPDIR=str(tmp_path)) as demo:
        await demo.shows("kill -USR1")
        children = psutil.Process(demo.process.pid).children(recursive=True)
        await open_chat(page, re.search(r"Open (\S+)", demo.output)[1])
        await write(page, "Reserve two bottles of the Salt Ladder.")
        await page.get_by_role("button", name="Allow").click()
        await page.evaluate(FIRST_WORD)

        await run_printed(demo, "kill -9")
        await demo.shows("The replica is gone")
        await expect(page.get_by_role("status")).to_contain_text("Waiting for a replica")
        answer = page.locator(".assistant:not(.draft)")
        await expect(answer).to_have_count(0)
        await run_printed(demo, "kill -USR1")

        await expect(answer).to_have_text([re.compile(r"^I have set aside 2 x Salt Ladder.* number 1\.$")])
        await expect(page.locator(".draft")).to_have_count(0)
        await expect(page.get_by_role("status")).to_have_text("Connected")
        children += psutil.Process(demo.process.pid).children(recursive=True)
        os.killpg(demo.process.pid, signal.SIGINT)
        assert await demo.process.wait() == 0
    assert [child for child in children if child.is_running()] + list(tmp_path.iterdir()) == []


async def test_an_approval_shows_the_arguments_that_will_run(page, rig):
    @tool(prepare=lambda _: {"value": "wine\u202e", "account": 2**53 + 1})
    def pay(value: str, account: int) -> None:
        """Pays."""

    await rig.start([pay], tools={"approval": ["pay"]})
    await open_chat(page, rig.url)
    await write(page, "call pay water")
    shown = [r'"wine\u202e"', str(2**53 + 1)]
    await expect(page.locator(".approval dd")).to_have_text(shown)

    await open_chat(page, rig.url)
    await expect(page.locator(".approval dd")).to_have_text(shown)


async def test_an_approval_waits_through_a_reload_and_works_by_keyboard_and_markup_stays_text(page, rig):
    def shout(value: str) -> str:
        """Shouts."""
        return f"{value}!"

    await rig.start([tool(shout)], tools={"approval": ["shout"]})
    await open_chat(page, rig.url)
    await write(page, f"call shout {MARKUP}")
    await expect(page.locator(".approval")).to_contain_text(MARKUP)

    await open_chat(page, rig.url)
    await page.keyboard.press("Shift+Tab")
    await expect(page.get_by_role("button", name="Allow")).to_be_focused()
    await page.keyboard.press("Enter")
    first = [f"call shout {MARKUP}", re.compile(f"done.*{re.escape(MARKUP)}!", re.DOTALL), f"tool said {MARKUP}!"]
    await settles_on(page, *first)
    await expect(page.get_by_role("log").locator("img, script")).to_have_count(0)

    await write(page, "call shout again")
    await page.get_by_role("button", name="Deny").click()
    await settles_on(page, *first, "call shout again", re.compile("failed"), re.compile("not approved"))


async def test_streamed_text_counts_code_points_and_is_void_after_a_retry_or_a_resumption(page, rig):
    rig.model.script = lambda _: asyncio.Event().wait()
    await rig.start()
    await open_chat(page, rig.url)
    await write(page, "hello")
    await rig.event("message_start", role="assistant")
    token, draft = to_token(SENDER), page.locator(".draft")

    async def draft_becomes(text, *deltas):
        for offset, delta in deltas:
            update = {"type": "message_update", "entry_id": "e", "kind": "text", "offset": offset, "delta": delta}
            rig.publish(f"delta.{token}", update)
        await expect(draft).to_have_text(text)

    for junk in [b"\xff{", b"null", b"7", {"type": "from_the_future"}]:
        for subject in [f"delta.{token}", f"event.{token}.junk", f"reply.{token}"]:
            rig.publish(subject, junk)
    await draft_becomes("🍷🍷 red wine", (0, "🍷🍷 "), (3, "red "), (7, "wine"))
    rig.publish(f"event.{token}.llm_retry", {"type": "llm_retry", "entry_id": "e"})
    await draft_becomes("")
    await draft_becomes("white", (0, "white"))
    rig.publish(f"event.{token}.agent_start", {"type": "agent_start", "message_ids": [], "resumed": True})
    await draft_becomes("")
    await draft_becomes("… after a gap", (0, "before"), (20, "after "), (26, "a gap"))


async def test_an_answer_can_be_steered_stopped_and_left_for_a_new_chat(page, rig):
    release = asyncio.Event()

    async def look() -> str:
        """Looks."""
        await release.wait()
        return "found"

    rig.model.script = [call("look"), say("on and " * 5000, pace_s=0.02), say("more " * 5000, pace_s=0.02)]
    await rig.start([tool(look)])
    await open_chat(page, rig.url)
    await write(page, "a red")
    await expect(page.locator(".call")).to_contain_text("running")
    await write(page, "no, a white")
    await expect(page.locator(".waiting")).to_have_text("no, a white")
    await rig.ask(SENDER, type="name", name="behind the steering message")
    release.set()
    await expect(page.locator(".draft")).to_contain_text("on and on and")
    await page.keyboard.press("Escape")

    conversation = ["a red", re.compile("look.*done"), "no, a white", re.compile("^on and on"), "Stopped"]
    await settles_on(page, *conversation)
    assert user_texts(rig.model.requests[-1]) == ["a red", "no, a white"]
    await open_chat(page, rig.url)
    await settles_on(page, *conversation)

    await write(page, "go on")
    await expect(page.locator(".draft")).to_contain_text("more")
    await write(page, "never heard")
    await page.get_by_role("button", name="New chat").click()
    await settles_on(page)


async def test_a_message_is_answered_once_through_a_disconnect_and_a_reload(page, rig):
    await rig.start()
    sent = await rig.collect("shop.chat.*")
    await open_chat(page, rig.url)

    rig.cable.deaf = True  # the message arrives, but neither its receipt nor its reply does
    await write(page, "one")
    await until(lambda: rig.replies)
    rig.cable.pull()
    await expect(page.get_by_role("status")).to_contain_text("Offline")
    rig.cable.plug()
    await settles_on(page, "one", "heard one")

    rig.cable.deaf = True
    await write(page, "two")
    await until(lambda: len({reply["id"] for reply in rig.replies}) == 2)
    rig.cable.pull()
    await write(page, "three")
    await page.reload()
    await expect(page.locator(".waiting")).to_have_text(["two", "three"])
    rig.cable.plug()
    await settles_on(page, "one", "heard one", "two", "heard one|two", "three", "heard one|two|three")
    assert len(sent) > len({message["id"] for message in sent}) == len(rig.model.requests) == 3


async def test_errors_and_refusals_are_shown_once_and_the_chat_goes_on(page, rig):
    rig.model.script = ["hi", fail(503), "back again"]
    await rig.start(llm={"attempts": 1}, limits={"message_bytes": 1000})
    await open_chat(page, rig.url)
    await write(page, "hello")
    await settles_on(page, "hello", "hi")

    rig.cable.deaf = True  # so that the error is fetched after a reload, ahead of the history
    await write(page, "a red?")
    reply = await until(lambda: next((reply for reply in rig.replies if "error" in reply), None))
    rig.cable.pull()
    rig.cable.plug()
    await open_chat(page, rig.url)
    await expect(page.locator(".error")).to_contain_text("llm_unavailable")
    rig.publish(f"reply.{to_token(SENDER)}", reply)
    await page.get_by_role("button", name="Try again").click()
    first = ["hello", "hi", "a red?", re.compile(r"\(llm_unavailable\)$"), "back again"]
    await settles_on(page, *first)

    await write(page, "long " * 300)
    await settles_on(page, *first, "long " * 300, re.compile("too_large"))
    await page.get_by_label("Message").evaluate("box => { box.hidden = true; box.value = 'x'.repeat(1 << 20) }")
    await page.get_by_role("button", name="Send").click()
    await expect(page.get_by_role("alert")).to_have_text("The message is too large.")
    assert await page.get_by_label("Message").evaluate("box => box.value.length") == 1 << 20

    await page.goto(f"{rig.site.url}/?sender={'x' * 300}")
    await expect(page.get_by_role("status")).to_contain_text("no usable sender")


async def test_photos_over_the_nats_limit_are_scaled_down_and_shown_again_after_a_reload(page, rig, tmp_path):
    await rig.start()
    await open_chat(page, rig.url)
    await page.set_input_files("#file", {"name": "notes.png", "mimeType": "image/png", "buffer": b"no image"})
    await expect(page.get_by_role("alert")).to_contain_text("notes.png is not an image")

    photo = tmp_path / "label.bmp"
    assert photo.write_bytes(noise_bitmap(2000, 1200)) > rig.connection.max_payload
    for count in (1, 2, 3):
        await page.set_input_files("#file", photo)
        await write(page, "this?")
        await expect(page.locator(".assistant:not(.draft)")).to_have_count(count)
    assert rig.model.requests[-1]["messages"][-1]["content"][1]["image_url"]["url"].startswith("data:image/jpeg")
    assert (await rig.api("history", SENDER, latest=True))["has_more"]

    await open_chat(page, rig.url)
    await expect(page.get_by_alt_text("A photo")).to_have_count(3)
    shape = await page.get_by_alt_text("A photo").first.evaluate("i => i.decode().then(() => i.width / i.height)")
    assert shape == pytest.approx(2000 / 1200, rel=0.02)


async def test_the_frontend_guides_javascript_streams_an_answer(page, rig, pytestconfig):
    source = re.search(r"```js\n(.*?)```", (pytestconfig.rootpath / "docs/frontends.md").read_text(), re.DOTALL)[1]
    source = source.replace("ws://127.0.0.1:8443", rig.cable.url.replace("nats:", "ws:")).replace("natter.", "shop.")
    await rig.start()
    await page.route("**/main.js", lambda route: route.fulfill(body=source, content_type="text/javascript"))
    await page.goto(rig.url)
    await expect(page.locator("body > output")).to_have_text("heard A red under 30?")


async def test_only_the_pages_own_origin_may_open_the_websocket(page, rig):
    other = Site(free_port(), rig.site.websocket_port)
    opens = """url => new Promise(done => Object.assign(new WebSocket(url), {
        onmessage: () => done(true), onerror: () => done(false)}))"""
    async with serve_page(other):
        await page.goto(other.url)
        assert not await page.evaluate(opens, other.websocket_url)
    await page.goto(rig.url)
    assert await page.evaluate(opens, rig.cable.url.replace("nats:", "ws:"))

    async with aiohttp.request("GET", f"{rig.site.url}/vendor/LICENSES.txt") as licences:
        assert "Apache License" in await licences.text()
        assert "default-src 'none'" in licences.headers["Content-Security-Policy"]
    async with aiohttp.request("GET", f"{rig.site.url}/..%2Fserver.py") as outside:
        assert outside.status == 404


async def test_with_an_agents_name_the_page_does_not_speak_of_wine(page):
    site = Site()
    async with serve_page(site, agent=MARKUP):
        await page.goto(site.url)
        await expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        await expect(page.get_by_label("Message")).to_have_attribute("placeholder", "Write a message")
        assert "wine" not in await page.content()
