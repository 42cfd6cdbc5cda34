import asyncio

import pytest

from natter.tools.python import tool
from tests.faults.fleet import Fleet


@pytest.fixture
def fleet(rig, tmp_path):
    with Fleet(rig, tmp_path) as fleet:
        yield fleet


class Shop:
    """`buy` has a side effect and `look` has none. Both note their start, and return once the shop is `open`."""

    def __init__(self):
        self.bought, self.looked, self.open = [], [], asyncio.Event()
        self.tools = [tool(self.buy), tool(self.look, read_only=True)]

    async def buy(self, value: str):
        self.bought.append(value)
        await self.open.wait()
        return f"bought {value}"

    async def look(self, value: str):
        self.looked.append(value)
        await self.open.wait()
        return f"saw {value}"


@pytest.fixture
def shop():
    return Shop()
