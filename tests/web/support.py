"""What a user does on the pages, and what they see."""

import urllib.parse

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from tests.rig import until

SENDER = "zoë.o'neil/(*)@example.com"
MARKUP = "<img src=x onerror=alert(1)> <script>alert(1)</script>"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
_ROWS = """() => [...document.querySelectorAll(".log > :not(.earlier, .thinking)")].map(row =>
    (row.querySelector(".bubble, :scope > .markdown, summary") ?? row).textContent.trim().replace(/\\s+/g, " "))"""


async def open_chat(page, door, **keys):
    """Starts a gateway with no login, and opens the sender's default thread there."""
    await door.start(development=True, page={"chat": True}, **keys)
    await page.goto(chat_url(door.url))
    await expect(page.get_by_role("textbox", name="Message")).to_be_visible()


def chat_url(site):
    return f"{site}/?{urllib.parse.urlencode({'sender': SENDER})}#thread=default"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def write(page, text):
    await page.get_by_role("textbox", name="Message").fill(text)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("textbox", name="Message")).to_have_value("")


async def shows(page, *patterns):
    """Waits until the conversation's rows match, one regular expression for each."""
    matches = f"""patterns => {{
        const rows = ({_ROWS})();
        return rows.length === patterns.length && patterns.every((one, at) => RegExp(`^(${{one}})$`).test(rows[at]));
    }}"""
    try:
        await until(lambda: page.evaluate(matches, list(patterns)))
    except AssertionError:
        raise AssertionError(f"{await page.evaluate(_ROWS)} is not {patterns}") from None


async def settles_on(page, *patterns):
    await shows(page, *patterns)
    await expect(button(page, "Stop")).to_be_hidden()


async def is_accessible(page):
    """By axe's rules, and with nothing that makes the page scroll sideways."""
    found = await Axe().run(page)
    assert not found.violations_count, found.generate_report()
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
