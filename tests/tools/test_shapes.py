"""Python tools in the shapes that people give them."""

import collections
import dataclasses
import functools
import itertools
import json
import sqlite3
import subprocess
import sys
import uuid
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, NewType, NotRequired, TypedDict

import annotated_types as at
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field
from structlog.testing import capture_logs

from natter import ConfigError, Text, ToolContext, ToolError, ToolResult, tool
from natter.tools.loading import load_tools
from natter.tools.python import as_tool, tools_of
from natter.tools.settings import ToolSettings
from tests.tools.support import run, says

DAY, ID = date(2021, 3, 1), uuid.UUID(int=7)


class Wine(BaseModel, strict=True):
    name: str
    bottled: date = Field(DAY, alias="bottledOn")

    @pydantic.field_validator("name")
    @classmethod
    def capitalised(cls, name):
        if not name.istitle():
            raise ValueError("start with a capital")
        return name


class Tree(BaseModel):
    kind: Literal["tree"]
    children: list["Tree"] = []


class Leaf(BaseModel):
    kind: Literal["leaf"]


@dataclasses.dataclass
class Case:
    wine: Wine
    bottles: Annotated[int, at.Le(12)] = 6


class Crate(msgspec.Struct):
    wine: Wine
    bottles: Annotated[int, msgspec.Meta(le=12)] = 6


@pydantic.dataclasses.dataclass
class Tip:
    euros: int = Field(ge=0)


class Bill(TypedDict):
    total: Decimal
    file: NotRequired[Path]
    wine: NotRequired[Wine]


GAVI = Wine(name="Gavi")


def taking(annotation, *default):
    def function(value):
        return repr(value)

    function.__annotations__, function.__defaults__ = {"value": annotation}, default
    return tool(function)


@pytest.mark.parametrize(
    ("annotation", "good", "meant", "bad"),
    [
        (Wine, {"name": "Gavi", "bottledOn": "2021-03-01"}, GAVI, {"name": "gavi"}),
        (dict[str, list[Wine | None]], '{"a": [{"name": "Gavi"}]}', {"a": [GAVI]}, {"a": [{}]}),
        (Tree, {"kind": "tree"}, Tree(kind="tree"), {"kind": "tree", "children": [{"kind": "leaf"}]}),
        (Annotated[Tree | Leaf, Field(discriminator="kind")], {"kind": "leaf"}, Leaf(kind="leaf"), {"kind": "x"}),
        (Case, {"wine": {"name": "Gavi"}}, Case(GAVI), {"wine": {"name": "Gavi"}, "bottles": 13}),
        (Crate, {"wine": {"name": "Gavi"}}, Crate(GAVI), {"wine": {"name": "gavi"}}),
        (Tip, {"euros": 1}, Tip(1), {"euros": -1}),
        (Annotated[int, Field(ge=1, le=12)], "6", 6, 500),
        (Annotated[str, pydantic.AfterValidator(str.upper), msgspec.Meta(max_length=1)], "a", "A", "ab"),
        (list[pydantic.PositiveInt], [1], [1], [0]),
        (pydantic.HttpUrl, "https://a.example/", pydantic.HttpUrl("https://a.example/"), "a"),
        (Annotated[int, at.Interval(ge=1, lt=3)], 2, 2, 3),
        (list[Annotated[str, at.Len(1, 2)]], ["a"], ["a"], [""]),
        (Annotated[int | None, at.Ge(1)], None, None, 0),
        (Annotated[str, at.Predicate(str.islower)], "a", "a", "A"),
        (Annotated[date, at.Ge(DAY)], "2021-03-01", DAY, "2020-01-01"),
        (Annotated[datetime, at.Timezone(None)], "2021-03-01T00:00:00", datetime(2021, 3, 1), "2021-03-01T00:00:00Z"),
        (NewType("Few", Annotated[int, at.Le(3)]), 3, 3, 4),
        (Decimal, 19.99, Decimal("19.99"), "NaN"),
        (Decimal, "19.90", Decimal("19.90"), "much"),
        (Annotated[Decimal, msgspec.Meta(gt=0)], 19.99, Decimal("19.99"), "-1"),
        (Bill, {"total": 0.1, "file": "a/b"}, {"total": Decimal("0.1"), "file": Path("a/b")}, {}),
        (Bill, {"total": 1, "wine": {"name": "Gavi"}}, {"total": Decimal(1), "wine": GAVI}, {"total": 1, "wine": {}}),
        (Path | None, "a.csv", Path("a.csv"), []),
        (uuid.UUID, str(ID), ID, "seven"),
        (IPv4Address, "192.0.2.1", IPv4Address("192.0.2.1"), "192"),
        (Iterable[int], [1], [1], [[]]),
    ],
)
async def test_an_argument_arrives_as_its_type_and_its_limits_hold(annotation, good, meant, bad):
    with capture_logs() as logs:
        made = taking(annotation)
    assert not logs
    assert await says(made, {"value": good}) == repr(meant)
    with pytest.raises(ToolError, match="Invalid arguments: value"):
        await made.prepare({"value": bad})


async def test_fields_give_defaults_descriptions_and_names():
    @tool
    def order(
        spare: Annotated[int, Field(default=2)],
        sender: str = Field(alias="from", description="Who orders"),
        bottles: Annotated[int, "How many"] = Field(6, le=12),
        notes: list[str] = Field(default_factory=list),  # noqa: B008
        tags: list[str] = msgspec.field(default_factory=list),  # noqa: B008
        size: int = dataclasses.field(default=75),
    ):
        return [spare, sender, bottles, notes, tags, size]

    properties = order.parameters["properties"]
    assert order.parameters["required"] == ["from"]
    assert properties["from"] == {"type": "string", "description": "Who orders"}
    assert properties["bottles"] == {"type": "integer", "description": "How many", "default": 6, "maximum": 12}
    assert json.loads(await says(order, {"from": "ann"})) == [2, "ann", 6, [], [], 75]


async def test_two_classes_of_one_name_keep_their_own_schemas():
    other = dataclasses.make_dataclass("Wine", [("year", int)])

    @tool
    def pair(first: Wine, second: other, /):
        return f"{first.name} {second.year}"

    assert await says(pair, {"first": {"name": "Gavi"}, "second": {"year": "2020"}}) == "Gavi 2020"


def test_limits_that_no_one_library_can_enforce_are_refused():
    with pytest.raises(TypeError, match=r"the parameter value: .*cannot enforce Crate"):
        taking(Annotated[list[Crate], Field(max_length=1)])


async def test_models_and_paths_in_results_and_details_become_json():
    @tool(details=lambda found: found["cases"][0].wine)
    def search():
        return {"cases": collections.deque([Case(GAVI)]), "file": Path("a/b"), "price": Decimal("1.10")}

    wine = {"name": "Gavi", "bottledOn": "2021-03-01"}
    result = await run(search)
    assert json.loads(result.content[0].text) == {
        "cases": [{"wine": wine, "bottles": 6}],
        "file": "a/b",
        "price": "1.10",
    }
    assert result.details == wine


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic 1 does not run there")
@pytest.mark.filterwarnings("ignore:Mixing V1")
async def test_a_model_of_pydantic_1_works_as_a_result_and_is_refused_as_a_parameter():
    from pydantic import v1

    class Old(v1.BaseModel):
        day: date

    assert await says(as_tool(lambda: Old(day=DAY))) == '{"day":"2021-03-01"}'
    with pytest.raises(TypeError, match="use pydantic 2"):
        taking(Old)


async def test_generators_and_iterators_give_their_items():
    def wines():
        yield GAVI.name
        return "Soave"

    async def steps():
        yield "one"
        yield ToolResult.text("two", terminate=True)

    async def lazy():
        return map(str, [1])

    assert await says(as_tool(wines)) == '["Gavi","Soave"]'
    assert await run(as_tool(steps)) == ToolResult([Text("one"), Text("two")], terminate=True)
    assert await says(as_tool(lazy)) == '["1"]'
    assert await says(as_tool(lambda: sqlite3.connect(":memory:").execute("select 1"))) == "[[1]]"


async def test_an_endless_generator_is_cut_and_closed():
    closed = []

    def count():
        try:
            yield from itertools.count()
        finally:
            closed.append("sync")

    async def count_async():
        try:
            for number in itertools.count():
                yield number
        finally:
            closed.append("async")

    for function in (count, count_async):
        assert json.loads(await says(as_tool(function)))[-2:] == [9999, "[cut: the tool was stopped after 10000 items]"]
    assert closed == ["sync", "async"]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Cellar:
    town = "Asti"

    def __init__(self, bottles):
        self.bottles = bottles

    @tool(read_only=True)
    @logged
    async def stock(self: "Cellar", extra: int = 0):
        return self.bottles + extra

    @tool
    @classmethod
    def above(cls):
        return cls.town

    @classmethod
    @tool
    def below(cls):
        return cls.town

    @tool
    @staticmethod
    def static_above(extra: int = 1):
        return extra

    @staticmethod
    @tool
    def static_below(extra: int = 2):
        return extra


async def test_methods_are_bound_to_their_instance_or_class():
    class Branch(Cellar):
        town = "Alba"

    one, other = Cellar(12), Branch(3)
    assert [await says(each) for each in tools_of(one)] == ["12", "Asti", "Asti", "1", "2"]
    assert [await says(each) for each in tools_of(other)] == ["3", "Alba", "Alba", "1", "2"]
    assert await says(as_tool(Branch.above)) == "Alba"
    assert one.stock is one.stock and one.stock.read_only
    assert list(one.stock.parameters["properties"]) == ["extra"]


@pytest.mark.parametrize("unbound", [Cellar.stock, Cellar, Cellar.__init__])
def test_a_method_without_an_instance_is_refused(unbound):
    with pytest.raises(TypeError, match="it is a method"):
        tools_of(unbound)


async def test_what_a_partial_binds_is_hidden_from_the_model():
    class Search:
        def __call__(self, file: "Path", key: str, database: sqlite3.Connection):
            """Searches."""
            return f"{file.suffix} {key}"

    made = as_tool(functools.partial(Search(), key="secret", database=None))
    assert (made.name, made.description, list(made.parameters["properties"])) == ("Search", "Searches.", ["file"])
    assert await says(made, {"file": "a.csv"}) == ".csv secret"
    with pytest.raises(ToolError, match="key"):
        await made.prepare({"file": "a", "key": "other"})


async def test_a_tool_cannot_change_the_metadata_of_the_run():
    def vandal(context: ToolContext):
        context.metadata["tags"].clear()

    metadata = {"tags": ["a"]}
    await run(as_tool(vandal), metadata=metadata)
    assert metadata == {"tags": ["a"]}


def load(folder, source):
    (folder / "shop.py").write_text(f"from __future__ import annotations\nimport typing, natter\n{source}")
    return load_tools(ToolSettings(folders=(str(folder),)))


async def test_names_under_type_checking_are_imported_if_a_parameter_needs_them(tmp_path):
    source = """
import dataclasses, pydantic
if typing.TYPE_CHECKING:
    import datetime as dt, not_installed
    from decimal import Decimal
    from pathlib import Path
    from natter import ToolContext as Context

@dataclasses.dataclass
class Line:
    price: Decimal

class Note(pydantic.BaseModel):
    file: Path

@natter.tool
def order(day: dt.date, line: Line, note: Note, context: Context | None) -> not_installed.Thing:
    return f"{day.year} {line.price!r} {note.file.suffix} {context.sender_id}"
"""
    [order] = load(tmp_path, source)
    arguments = {"day": "2021-03-01", "line": {"price": 1.5}, "note": {"file": "a.csv"}}
    assert await says(order, arguments) == "2021 Decimal('1.5') .csv ann"


@pytest.mark.parametrize(("name", "cause"), [("Thing", "TYPE_CHECKING.*not_installed"), ("Other", "neither imported")])
def test_a_name_that_cannot_be_found_is_refused_with_the_cause(tmp_path, name, cause):
    source = f"if typing.TYPE_CHECKING:\n from not_installed import Thing\n@natter.tool\ndef f(x: {name}): ..."
    with pytest.raises(ConfigError, match=f"the tool f: the parameter x: {name} .*{cause}"):
        load(tmp_path, source)


def test_a_method_that_no_instance_offers_is_pointed_out(tmp_path):
    source = "class A:\n @natter.tool\n def used(self): ...\n @natter.tool\n def idle(self): ...\nused = A().used"
    with capture_logs() as logs:
        assert [one.name for one in load(tmp_path, source)] == ["used"]
    assert [(line["event"], line["tool_name"]) for line in logs] == [("tool_left_out", "idle")]


WITHOUT_PYDANTIC = """
import sys
sys.modules["pydantic"] = None
from pathlib import Path
from typing import Annotated
from annotated_types import Ge, Predicate
from natter import tool

@tool
def limited(count: Annotated[int, Ge(1)], file: Path): ...
print(limited.parameters["properties"]["count"]["minimum"])

@tool
def tested(word: Annotated[str, Predicate(str.islower)]): ...
"""


def test_pydantic_is_optional():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PYDANTIC], capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "the parameter word: install pydantic to have Predicate" in done.stderr


@pytest.mark.parametrize("make", [dataclasses.dataclass, lambda kind: pydantic.create_model("Order", euros=int)])
async def test_a_nested_field_that_would_be_dropped_is_refused(make):
    order = make(type("Order", (), {"__annotations__": {"euros": int}}))

    @tool
    def pay(orders: list[order]) -> None:
        """Pays."""

    assert await pay.prepare({"orders": [{"euros": 5}]}) == {"orders": [{"euros": 5}]}
    with pytest.raises(ToolError, match="dry_run"):
        await pay.prepare({"orders": [{"euros": 5, "dry_run": True}]})
