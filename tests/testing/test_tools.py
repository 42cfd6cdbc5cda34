import asyncio
import json
import threading

import pytest
from mcp_types import _v2026_07_28 as official

from natter.agent.errors import ToolError
from natter.agent.messages import Image, Text
from natter.agent.tool import ToolContext, ToolResult
from natter.mcp.client import McpServer, McpSettings
from natter.testing import ToolServer
from natter.tools.python import tool
from tests.rig import until
from tests.tools.support import by_name, run, says

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.fixture
def listed(connection, prefix):
    async def listed():
        return by_name(await McpServer(connection, McpSettings(name="shop", subject=prefix)).list_tools())

    return listed


@pytest.fixture
def rpc(connection, prefix):
    async def rpc(method, **params):
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return json.loads((await connection.request(prefix, request.encode(), timeout_s=20)).data)

    return rpc


@tool(label="Add", read_only=True)
def add(a: int, b: int = 1) -> int:
    """Adds."""
    return a + b


async def test_functions_are_listed_in_pages_and_called(nats_url, prefix, listed):
    def whoami(context: ToolContext):
        return [context.sender_id, context.idempotency_key]

    async with ToolServer(nats_url, prefix, [add, whoami], page_size=1) as server:
        tools = await listed()
        assert (tools["add"].label, tools["add"].description, tools["add"].read_only) == ("Add", "Adds.", True)
        assert not tools["whoami"].repeatable
        assert await says(tools["add"], {"a": "2"}) == "3"
        assert await says(tools["whoami"]) == '["ann","key-1"]'
    assert [(call.name, call.arguments, call.sender_id) for call in server.calls] == [
        ("add", {"a": 2}, "ann"),
        ("whoami", {}, "ann"),
    ]


async def test_its_answers_fit_the_official_schema(nats_url, prefix, rpc):
    async with ToolServer(nats_url, prefix, [add]):
        assert official.ListToolsResult.model_validate((await rpc("tools/list"))["result"]).tools[0].name == "add"
        called = await rpc("tools/call", name="add", arguments={"a": 1})
        assert official.CallToolResult.model_validate(called["result"]).content[0].text == "2"
        assert official.DiscoverResult.model_validate((await rpc("server/discover"))["result"]).capabilities.tools
        assert (await rpc("initialize", protocolVersion="2025-06-18"))["result"]["protocolVersion"] == "2025-06-18"


async def test_bad_requests_get_errors_and_the_next_one_works(nats_url, prefix, rpc, connection):
    async with ToolServer(nats_url, prefix, [add]):
        for data, code in ((b"{", -32700), (b"[]", -32600)):
            assert json.loads((await connection.request(prefix, data, timeout_s=20)).data)["error"]["code"] == code
        assert (await rpc("prompts/list"))["error"]["code"] == -32601
        assert (await rpc("tools/call", name="nothing"))["error"]["code"] == -32602
        assert (await rpc("tools/call", name="add", arguments=[1]))["error"]["code"] == -32602
        assert (await rpc("tools/list", cursor=4))["error"]["code"] == -32602
        assert "a: " in (await rpc("tools/call", name="add", arguments={"a": []}))["result"]["content"][0]["text"]
        assert (await rpc("tools/call", name="add", arguments={"a": 1}))["result"]["isError"] is False


async def test_failures_and_timeouts_become_error_results(nats_url, prefix, listed):
    def refuses():
        raise ToolError("sold out")

    def crashes():
        raise TimeoutError("the database")

    @tool(timeout_s=0.01)
    async def hangs():
        await asyncio.Event().wait()

    async with ToolServer(nats_url, prefix, [refuses, crashes, hangs]):
        tools = await listed()
        assert await run(tools["refuses"]) == ToolResult.error("sold out")
        assert await run(tools["crashes"]) == ToolResult.error("TimeoutError: the database")
        assert "outcome unknown" in await says(tools["hangs"])


async def test_images_details_and_terminate_cross_the_wire(nats_url, prefix, listed):
    result = ToolResult([Text("label"), Image.from_bytes(PNG)], details={"id": 7}, terminate=True)
    async with ToolServer(nats_url, prefix, [tool(lambda: result, name="show")]):
        assert await run((await listed())["show"]) == result


async def test_calls_run_at_once_and_a_queue_group_runs_each_once(nats_url, prefix, listed):
    barrier = asyncio.Barrier(40)

    async def meet():
        return await barrier.wait()

    async with ToolServer(nats_url, prefix, [meet]) as one, ToolServer(nats_url, prefix, [meet]) as other:
        remote = (await listed())["meet"]
        assert len(set(await asyncio.gather(*[says(remote) for _ in range(40)]))) == 40
    assert one.calls and other.calls and len(one.calls + other.calls) == 40


async def test_progress_from_a_thread_reaches_the_caller(nats_url, prefix, listed):
    seen, finish = [], threading.Event()

    def slow(context: ToolContext):
        context.progress("started")
        context.progress("half", progress=5, total=10)
        finish.wait(30)

    async with ToolServer(nats_url, prefix, [slow]):
        call = asyncio.create_task(run((await listed())["slow"], progress=seen))
        await until(lambda: len(seen) == 2)
        finish.set()
        await call
    assert seen == [("started", 1, None), ("half", 5, 10)]


async def test_a_cancelled_call_stops_and_the_others_hear_of_a_shutdown(nats_url, prefix, listed):
    stopped = []

    async def wait(name: str):
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(name)

    async with ToolServer(nats_url, prefix, [wait]) as server:
        remote = (await listed())["wait"]
        cancelled, kept = (asyncio.create_task(says(remote, {"name": name})) for name in "ab")
        await until(lambda: len(server.calls) == 2)
        cancelled.cancel()
        await until(lambda: stopped)
        assert stopped == ["a"]
    assert "outcome unknown" in await kept


@pytest.mark.parametrize("text", ["x" * 3_000_000, '\x01é"' * 500_000], ids=["plain", "escaped"])
async def test_a_result_too_large_for_nats_is_cut_with_a_marker(nats_url, prefix, listed, text):
    async with ToolServer(nats_url, prefix, [tool(lambda: text, name="big")]):
        said = await says((await listed())["big"])
    assert said.startswith(text[:100_000]) and said.endswith("more characters]")


async def test_only_the_images_that_do_not_fit_are_left_out(nats_url, prefix, listed):
    small, large = Image.from_bytes(PNG), Image.from_bytes(PNG + bytes(2_000_000))
    async with ToolServer(nats_url, prefix, [tool(lambda: [large, small], name="big")]):
        note, kept = (await run((await listed())["big"])).content
    assert "left out" in note.text and kept == small


async def test_a_list_too_large_for_one_message_is_paged(nats_url, prefix, listed):
    sizes = {"a": 600_000, "b": 600_000, "c": 2_000_000, "d": 1}
    tools = [tool(lambda: 1, name=name, description="x" * size) for name, size in sizes.items()]
    async with ToolServer(nats_url, prefix, tools):
        assert list(await listed()) == ["a", "b", "d"]


async def test_mistakes_in_setting_it_up_are_named(nats_url):
    with pytest.raises(ValueError, match="two tools are named 'add'"):
        ToolServer(nats_url, "a", [add, tool(lambda: 1, name="add")])
    with pytest.raises(ValueError, match="not a NATS subject"):
        await ToolServer(nats_url, "a.*", [add]).__aenter__()
