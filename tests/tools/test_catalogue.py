import asyncio
import dataclasses
import re

import pytest
import structlog.testing
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.errors import ConfigError
from natter.tools import catalogue as catalogue_module
from natter.tools.catalogue import Candidate, Catalogue, assign_names
from natter.tools.clock import getTime
from natter.tools.python import tool
from natter.tools.settings import ToolSettings
from tests.rig import until
from tests.tools.support import by_name, says


def named(name, origin=""):
    return tool(lambda: f"{origin}:{name}", name=name, description=f"Does {name}.\n\nAt length.")


class Source:
    def __init__(self, name, *tools, refresh_s=60):
        self.name, self.refresh_s = name, refresh_s
        self.tools = [named(tool, name) for tool in tools]
        self.lists = 0
        self.up = asyncio.Event()
        self.up.set()

    async def list_tools(self, changed):
        self.lists += 1
        self.changed, tools = changed, self.tools
        await self.up.wait()
        if tools is None:
            raise OSError("down")
        return tools

    async def aclose(self):
        pass


@pytest.fixture
async def started():
    catalogues = []

    async def started(*sources, tools=(), **settings):
        catalogues.append(catalogue := Catalogue(ToolSettings(**settings), tools, sources))
        await catalogue.start()
        return catalogue

    yield started
    for catalogue in catalogues:
        await catalogue.aclose()


def names(catalogue):
    return [tool.name for tool in catalogue.tools]


def test_plain_tools_need_no_event_loop_and_list_tools_needs_something_to_list():
    assert names(Catalogue(ToolSettings(), [getTime])) == ["getTime", "listTools"]
    assert names(Catalogue(ToolSettings(), [getTime], list_tools=False)) == ["getTime"]
    assert names(Catalogue(ToolSettings(deny=("listTools",)), [getTime])) == ["getTime"]
    assert names(Catalogue(ToolSettings())) == []


def test_the_operators_patterns_apply_and_mind_the_case():
    settings = ToolSettings(
        allow=("get_*", "delete_*"),
        deny=("*_secret",),
        approval=("delete_*",),
        read_only=("get_a",),
        idempotent=("delete_?",),
        parallel=("get_b",),
    )
    tools = Catalogue(settings, map(named, ["get_a", "get_b", "Get_c", "get_secret", "delete_a", "buy"])).tools
    assert [(t.name, t.needs_approval, t.read_only, t.idempotent, t.parallel) for t in tools] == [
        ("get_a", False, True, False, False),
        ("get_b", False, False, False, True),
        ("delete_a", True, False, True, False),
        ("listTools", False, True, False, False),
    ]


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="two servers are named 'a'"):
        Catalogue(ToolSettings(), sources=[Source("a"), Source("a")])
    with pytest.raises(ConfigError, match=r"tools\.deny"):
        Catalogue(ToolSettings(discovery="lazy", deny=("list*",)), [getTime])


async def test_tools_whose_names_clash_are_all_usable(started):
    sources = Source("a", "find", "x.y", "x_y", "mine", "p.q"), Source("b", "find", "listTools")
    tools = by_name((await started(*sources, tools=[named("mine")])).tools)
    del tools["listTools"]
    assert {name: await says(tool) for name, tool in tools.items()} == {
        "mine": ":mine",
        "a_find": "a:find",
        "a_mine": "a:mine",
        "p_q": "a:p.q",
        "a_x_y": "a:x.y",
        "x_y": "a:x_y",
        "b_find": "b:find",
        "b_listTools": "b:listTools",
    }


async def test_renaming_slips_past_neither_deny_nor_approval(started):
    both = await started(Source("a", "wipe", "buy"), Source("b", "wipe", "buy"), deny=("wipe",), approval=("buy",))
    assert [(tool.name, tool.needs_approval) for tool in both.tools[:-1]] == [("a_buy", True), ("b_buy", True)]
    alone = await started(Source("b", "wipe", "buy"), deny=("b_wipe",), approval=("b_buy",))
    assert [(tool.name, tool.needs_approval) for tool in alone.tools[:-1]] == [("buy", True)]


@given(
    st.lists(
        st.tuples(st.sampled_from(["", "a", "a_b", "é"]), st.text("ab._é", min_size=1, max_size=3) | st.just("x" * 70)),
        unique=True,
    ),
    st.randoms(),
)
def test_names_are_acceptable_unique_and_the_same_in_any_order(pairs, random):
    candidates = [Candidate(origin, dataclasses.replace(getTime, name=name)) for origin, name in pairs]
    shuffled = random.sample(candidates, len(candidates))
    given_names = assign_names(candidates, ["b"])
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in given_names)
    assert len({"b", *given_names}) == len(pairs) + 1
    assert dict(zip(shuffled, assign_names(shuffled, ["b"]), strict=True)) == dict(
        zip(candidates, given_names, strict=True)
    )


async def test_the_tuple_changes_only_when_the_tools_do(started):
    source = Source("a", "y", "x")
    catalogue = await started(source, deny=("hidden",))
    before = catalogue.tools
    for source.tools in (source.tools[::-1], [*source.tools, named("hidden")], None):  # noqa: B020
        await catalogue.refresh()
        assert catalogue.tools is before
    assert catalogue.problems == {"a": "OSError: down"}
    source.tools = [named("z")]
    await until(lambda: catalogue.tools is not before)
    assert (names(catalogue), catalogue.problems) == (["z", "listTools"], {})


async def test_a_source_that_hangs_delays_the_start_only_briefly(started, monkeypatch):
    monkeypatch.setattr(catalogue_module, "_WAIT_S", 0.05)
    slow = Source("slow", "late")
    slow.up.clear()
    catalogue = await started(slow, Source("quick", "early"))
    assert names(catalogue) == ["early", "listTools"]
    assert "slow cannot be reached" in await says(catalogue.tools[-1])
    slow.up.set()
    await until(lambda: "late" in names(catalogue))


async def test_a_change_during_a_listing_is_not_missed(started):
    source = Source("a", "old")
    catalogue = await started(source)
    source.up.clear()
    source.changed()
    await until(lambda: source.lists == 2)
    source.tools = [named("new")]
    source.changed()
    source.up.set()
    await until(lambda: "new" in names(catalogue))


async def test_a_silent_change_is_found_in_time(started):
    source = Source("a", "old", refresh_s=0.01)
    catalogue = await started(source)
    source.tools = [named("new")]
    await until(lambda: "new" in names(catalogue))


async def test_list_tools_shares_one_refresh_and_shows_only_active_tools(started):
    source = Source("a", "x")
    catalogue = await started(source, allow=("x", "y"))
    source.tools = [*source.tools, named("y"), named("z")]
    lister = catalogue.tools[-1]
    assert set(await asyncio.gather(*[says(lister) for _ in range(20)])) == {"- x: Does x.\n- y: Does y."}
    assert source.lists == 2
    assert await says(lister, active_tools=["y"]) == "- y: Does y."


@pytest.mark.parametrize(("pattern", "warns"), [("gettime", True), ("get*", False)])
async def test_an_approval_list_that_matches_no_tool_is_logged(pattern, warns):
    with structlog.testing.capture_logs() as lines:
        await Catalogue(ToolSettings(approval=(pattern,)), [getTime]).start()

    assert [line["event"] for line in lines] == ["approval_matches_no_tool"] * warns


async def test_a_tool_knows_its_server():
    catalogue = Catalogue(ToolSettings(), [named("own")], [Source("shop", "buy")], list_tools=False)
    await catalogue.refresh()

    assert {tool.name: tool.server for tool in catalogue.tools} == {"own": "", "buy": "shop"}
