import dataclasses
import enum
import functools
import json
import threading
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Literal

import pytest
from msgspec import Meta

from natter.agent.errors import ToolError
from natter.agent.messages import Image, Text
from natter.agent.tool import ToolContext, ToolResult
from natter.tools.clock import getTime
from natter.tools.python import as_tool, tool
from tests.tools.support import run, says

IMAGE = Image("data:image/png;base64,AAAA")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    wine: str
    bottles: int = 1


@tool
def order(
    lines: list[Line],
    context: "ToolContext",
    day: Annotated[date | None, "When to deliver"] = None,
    colour: Colour = Colour.RED,
    speed: Literal["slow", "fast"] = "slow",
    tip: Annotated[int, Meta(ge=0)] = 0,
):
    """Orders wine.

    It is charged at once.
    """
    return repr((lines, context.sender_id, day, colour, speed, tip))


def test_the_schema_and_description_come_from_the_function():
    properties = order.parameters["properties"]
    assert (order.name, order.description) == ("order", "Orders wine.\n\nIt is charged at once.")
    assert list(properties) == ["lines", "day", "colour", "speed", "tip"]
    assert order.parameters["required"] == ["lines"]
    assert properties["day"]["description"] == "When to deliver"
    assert properties["tip"] == {"type": "integer", "minimum": 0, "default": 0}
    assert not order.repeatable


async def test_arguments_arrive_as_their_annotated_types():
    said = await says(order, {"lines": '[{"wine": "Barbera", "bottles": 2.0}]', "day": "2026-02-01", "tip": None})
    assert said == repr(([Line("Barbera", 2)], "ann", date(2026, 2, 1), Colour.RED, "slow", 0))


@pytest.mark.parametrize(("name", "value"), [("day", "tomorrow"), ("tip", -1), ("speed", "now"), ("context", "x")])
async def test_a_wrong_argument_is_named_before_anything_runs(name, value):
    with pytest.raises(ToolError, match=name):
        await order.prepare({"lines": [], name: value})


async def test_prepare_comes_before_the_schema_and_validate_after():
    def rename(arguments):
        arguments["count"] = arguments.pop("n")

    async def even(arguments):
        if arguments["count"] % 2:
            raise ValueError("count must be even")

    @tool(prepare=rename, validate=even, details=lambda half: {"half": half}, label="Halve", timeout_s=2, parallel=True)
    async def halve(count: int):
        return count // 2

    arguments = {"n": "4"}
    assert await run(halve, arguments) == ToolResult.text("2", details={"half": 2})
    assert arguments == {"n": "4"}
    assert (halve.label, halve.timeout_s, halve.parallel) == ("Halve", 2, True)
    with pytest.raises(ToolError, match="count must be even"):
        await halve.prepare({"n": 3})
    with pytest.raises(ToolError, match="refused"):
        await tool(lambda: 1, validate=lambda _: False).prepare({})


async def test_a_function_can_change_neither_the_history_nor_its_defaults():
    @tool
    def grow(given, kept: list[int] = [1]):  # noqa: B006
        given.append(0)
        kept.append(0)
        return kept

    arguments = {"given": []}
    assert [await says(grow, arguments) for _ in range(2)] == ["[1,0]", "[1,0]"]
    assert arguments == {"given": []}


@pytest.mark.parametrize(
    ("returned", "result"),
    [
        ("plain", ToolResult.text("plain")),
        (None, ToolResult.text("(no output)")),
        ([Line("é")], ToolResult.text('[{"wine":"é","bottles":1}]')),
        (IMAGE, ToolResult([IMAGE])),
        (["label", IMAGE], ToolResult([Text("label"), IMAGE])),
        (ToolResult.text("bye", terminate=True), ToolResult.text("bye", terminate=True)),
    ],
)
async def test_what_is_returned_becomes_the_result(returned, result):
    assert await run(as_tool(lambda: returned)) == result


async def test_a_sync_function_runs_off_the_event_loop():
    assert await says(as_tool(lambda: threading.get_ident())) != str(threading.get_ident())


async def test_methods_and_partials_are_tools_too():
    class Shop:
        async def price(self, currency: str, wine: str):
            """Gives a price."""
            return f"{wine}: 9 {currency}"

    partial = as_tool(functools.partial(Shop().price, "EUR"))
    assert (partial.name, partial.description) == ("price", "Gives a price.")
    assert await says(partial, {"wine": "Gavi"}) == "Gavi: 9 EUR"
    assert as_tool(partial) is partial


def test_a_function_that_json_cannot_call_is_refused_by_name():
    def locks(lock: threading.Event): ...

    def spreads(*values: int): ...

    for function in (locks, spreads):
        with pytest.raises(TypeError, match=f"the tool {function.__name__}: "):
            tool(function)


async def test_get_time_knows_real_zones():
    told = datetime.fromisoformat(json.loads(await says(getTime, {"timezone": "Asia/Kathmandu"}))["time"])
    assert told.utcoffset() == timedelta(hours=5, minutes=45)
    assert abs(told - datetime.now(UTC)) < timedelta(minutes=5)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "", "Europe", "Europe/../UTC", "x" * 5000, "a\0"], ids=range(6))
async def test_get_time_refuses_what_is_no_zone(zone):
    with pytest.raises(ToolError, match="not an IANA time zone"):
        await run(getTime, {"timezone": zone})
