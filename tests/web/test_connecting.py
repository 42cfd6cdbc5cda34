"""How a browser gets in: signing in, being embedded, and the direct way over NATS's WebSocket."""

import contextlib
import re
from pathlib import Path

import pytest
from aiohttp import test_utils, web
from playwright.async_api import expect

from natter.testing import NatsServer
from natter.testing.nats_server import free_port
from tests.rig import Rig, until
from tests.web.support import button, settles_on, write

pytestmark = pytest.mark.asyncio(loop_scope="module")


@contextlib.asynccontextmanager
async def site(files):
    """Another site's origin. It serves the texts in `files`, by path."""

    async def get(request):
        kind = "text/javascript" if request.path.endswith(".js") else "text/html"
        return web.Response(text=files.get(request.path, ""), content_type=kind)

    app = web.Application()
    app.router.add_get("/{path:.*}", get)
    async with test_utils.TestServer(app) as server:
        yield str(server.make_url(""))


def example(root, page, word):
    """The page's one example that has the word."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (root / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    (found,) = (block for block in blocks if word in block)
    return found


async def test_a_user_signs_in_with_pkce_outlasts_a_tokens_expiry_and_signs_out(page, rig, door):
    provider = door.provider
    await rig.start()
    await door.start(**provider.settings(chat=True, login_parameters={"audience": "natter"}))
    provider.user = None
    await page.goto(f"{door.url}/#thread=wine")
    await button(page, "Sign in").click()
    await expect(page.get_by_role("alert")).to_have_text("Not today.")

    provider.user, provider.lifetime_s = "ann", 3
    await button(page, "Sign in").click()
    await write(page, "one")
    await settles_on(page, "one", "heard one")
    assert page.url == f"{door.url}/#thread=wine" and provider.asked[-1]["audience"] == "natter"
    provider.lifetime_s = 600
    await until(lambda: "refresh_token" in provider.grants)
    await write(page, "two")
    await settles_on(page, "one", "heard one", "two", r"heard one\|two")
    assert {(reply["sender_id"], reply["thread_id"]) for reply in rig.replies} == {("ann", "wine")}

    await page.get_by_role("textbox").fill("a private draft")
    async with page.expect_navigation():
        await button(page, "Sign out").click()
    await expect(button(page, "Sign in")).to_be_visible()
    assert provider.sign_outs == 1 and await page.evaluate("({...localStorage, ...sessionStorage})") == {}


async def test_the_guides_page_embeds_the_chat_and_hands_it_a_token(page, rig, door, pytestconfig):
    files = {"/token": door.token("bo")}
    await rig.start()
    async with site(files) as shop:
        await door.start(issuer=door.provider.issuer, allowed_origins=[shop], page={"chat": True})
        source = example(pytestconfig.rootpath, "chat-page.md", "<iframe")
        files["/"] = source.replace("https://chat.example.com", door.url)
        await page.goto(shop)
        chat = page.frame_locator("iframe")
        await chat.get_by_role("textbox").fill("hello")
        await page.keyboard.press("Enter")
        await expect(chat.locator(".assistant")).to_contain_text("heard hello")

        # Someone else has signed in to the site by the time that a message's token is refused.
        files["/token"] = door.token("cy")
        await page.route("**/messages", lambda route: route.fulfill(status=401), times=1)
        await chat.get_by_role("textbox").fill("for nobody but bo")
        await page.keyboard.press("Enter")
        await expect(chat.get_by_role("heading", name="How can I help?")).to_be_visible()
    assert (await rig.api("threads", "cy"))["threads"] == []
    assert {reply["sender_id"] for reply in rig.replies} == {"bo"}

    await page.goto(door.url)
    await expect(page.get_by_role("alert")).to_contain_text("gateway.page.client_id")


async def test_only_the_pages_files_are_served_and_the_chat_only_if_it_is_wanted(door):
    await door.start()
    assert "Apache License" in (await door.request("GET", "/web/vendor/LICENSES.txt", None)).body
    for path in ["/", "/web/..%2Fapp.py", "/web/__init__.py", "/web/chat/index.html"]:
        assert (await door.request("GET", path, None)).refusal == (404, "not_found")
    tag = (await door.request("GET", "/web/chat/main.js", None)).headers["etag"]
    assert (await door.request("GET", "/web/chat/main.js", None, headers={"If-None-Match": tag})).status == 304


async def test_the_guides_javascript_streams_an_answer_over_a_websocket_from_its_own_origin(page, pytestconfig):
    address, root = f"127.0.0.1:{free_port()}", pytestconfig.rootpath
    source = example(root, "frontends.md", "wsconnect").replace("127.0.0.1:8443", address)
    files = {
        "/": f'<body><script type="module">{source.replace("@nats-io/nats-core", "./nats.js")}</script>',
        "/nats.js": Path(__file__).with_name("vendor").joinpath("nats-core.js").read_text(),
    }
    opens = """url => new Promise(done => Object.assign(new WebSocket(url), {
        onmessage: () => done(true), onerror: () => done(false)}))"""
    async with site(files) as own, site({}) as other:
        listener = example(root, "frontends.md", "no_tls").replace("127.0.0.1:8443", address)
        with NatsServer(config=listener.replace("http://127.0.0.1:8000", own)) as server:
            async with Rig(server.url, "natter") as rig:
                await rig.start()
                await page.goto(own)
                await expect(page.locator("output")).to_have_text("heard A red under 30?")
                await page.goto(other)
                assert not await page.evaluate(opens, f"ws://{address}")
