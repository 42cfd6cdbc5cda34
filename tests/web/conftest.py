import contextlib
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.gateways.http.door import Door
from tests.rig import Rig
from tests.web.oidc import OpenIdProvider

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

expect.set_options(timeout=20_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not CHROMIUM:
        pytest.skip("the pages' tests need Chromium on PATH")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]) as browser,
    ):
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def new_page(browser):
    """Fails the test on an uncaught exception, or on a breach of the page's own policy."""
    faults = []

    async def new_page(**options):
        context = await browser.new_context(reduced_motion="reduce", locale="en-GB", timezone_id="UTC", **options)
        await contexts.enter_async_context(context)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return await context.new_page()

    async with contextlib.AsyncExitStack() as contexts:
        yield new_page
    assert faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def page(new_page):
    return await new_page(viewport={"width": 1000, "height": 700})


@pytest_asyncio.fixture(loop_scope="module")
async def rig(nats_url, prefix):
    async with Rig(nats_url, prefix) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def door(rig):
    """Not started: call `await rig.start(...)` and `await door.start(...)`."""
    async with OpenIdProvider() as provider, Door(rig, provider) as door:
        yield door
