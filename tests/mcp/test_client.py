import asyncio
import base64
import json
import math

import pytest
from mcp_types import _v2025_11_25 as older
from mcp_types import _v2026_07_28 as official
from structlog.testing import capture_logs

from natter.agent.errors import Fenced, NatterError, NoAnswer
from natter.agent.messages import text_of
from natter.mcp import client
from natter.mcp.client import McpServer, McpSettings
from tests.rig import until
from tests.tools.support import by_name, context, run, says

DONE = {"result": {"content": [{"type": "text", "text": "done"}]}}


def page(*names, **more):
    return {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}}


def error(code, message, **more):
    return {"error": {"code": code, "message": message, **more}}


class RawServer:
    """Answers with what `on_list`, `on_call` and `on_other` return: JSON-RPC fields, bytes, or nothing."""

    def __init__(self, connection, subject):
        self.connection, self.subject = connection, subject
        self.requests, self.messages = [], []
        self.on_list = lambda params: page("buy")
        self.on_call = lambda params: DONE
        self.discovered = error(-32601, "Method not found")
        self.on_other = lambda request: error(-32601, "Method not found")

    def received(self, method):
        return [request for request in self.requests if request["method"] == method]

    def source(self, **settings):
        return McpServer(self.connection, McpSettings(name="shop", subject=self.subject, **settings))

    async def tools(self, **settings):
        return by_name(await self.source(**settings).list_tools())

    async def handle(self, message):
        request = json.loads(message.data)
        if request.get("method") == "server/discover":
            answer = {"jsonrpc": "2.0", "id": request["id"], **self.discovered}
            return self.connection.publish(message.reply, json.dumps(answer).encode())
        self.messages.append(message)
        if enveloped := "payloads" in request:
            request = json.loads(base64.b64decode(request["payloads"][0]["data"]))
        self.requests.append(request)
        handler = {"tools/list": self.on_list, "tools/call": self.on_call}.get(request["method"])
        answer = handler(request["params"]) if handler else self.on_other(request)
        if isinstance(answer, dict):
            answer = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **answer}).encode()
        if answer is not None:
            wrapped = json.dumps({"payloads": [{"data": base64.b64encode(answer).decode()}]}).encode()
            self.connection.publish(message.reply, wrapped if enveloped else answer)
        return None


@pytest.fixture
async def server(connection, prefix):
    server = RawServer(connection, prefix)
    server.subscription = await connection.subscribe(prefix, server.handle)
    await connection.subscribe(f"{prefix}.cancel", server.handle)
    return server


async def test_requests_follow_the_specification_and_name_the_sender(server):
    assert await says((await server.tools())["buy"], {"n": 1}) == "done"
    listed, called = server.requests
    official.ListToolsRequest.model_validate(listed)
    meta = official.CallToolRequest.model_validate(called).params.meta
    assert meta.io_modelcontextprotocol_protocol_version == "2026-07-28"
    assert meta.model_extra == {
        "natter/senderId": "ann",
        "natter/threadId": "default",
        "natter/callId": "call-1",
        "natter/idempotencyKey": "key-1",
    }
    assert called["params"]["arguments"] == {"n": 1} and listed["id"] != called["id"]


@pytest.mark.parametrize(
    ("result", "told"),
    [
        ({"structuredContent": {"total": 3}}, None),
        ({"structuredContent": {"total": "3"}}, '/total: the value is not of type "integer"'),
        ({}, "no structuredContent"),
        ({"_meta": {"natter/cut": True}}, None),
    ],
)
async def test_a_result_is_checked_against_the_output_schema(server, result, told):
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}}
    server.on_list = lambda params: {"result": {"tools": [{"name": "buy", "outputSchema": schema}]}}
    server.on_call = lambda params: {"result": DONE["result"] | result}
    got = await run((await server.tools())["buy"])
    assert got.is_error == bool(told) and (told or "") in text_of(got.content) and "done" in text_of(got.content)


async def test_a_call_is_published_before_anything_is_awaited(server, connection):
    call = (await server.tools())["buy"].execute({}, context())
    call.send(None)
    call.close()
    await until(lambda: server.received("tools/call"))


@pytest.mark.parametrize("cursor", ["next", 2, 0, "", 1.5, {"after": "a"}], ids=repr)
async def test_a_cursor_goes_back_as_it_came(server, cursor):
    server.on_list = lambda params: page("b", nextCursor=None) if "cursor" in params else page("a", nextCursor=cursor)
    assert list(await server.tools()) == ["a", "b"]
    assert repr(server.requests[1]["params"]["cursor"]) == repr(cursor)


async def test_a_cursor_that_loops_ends_the_list(server):
    pages = {None: page("a", nextCursor="1"), "1": page("b", nextCursor="2"), "2": page("a", "c", nextCursor="1")}
    server.on_list = lambda params: pages[params.get("cursor")]
    assert list(await server.tools()) == ["a", "b", "c"]
    assert len(server.requests) == 3


async def test_cursors_without_end_are_followed_only_so_far(server, monkeypatch):
    monkeypatch.setattr(client, "MAX_PAGES", 20)
    server.on_list = lambda params: page(f"t{params.get('cursor', 0)}", nextCursor=params.get("cursor", 0) + 1)
    assert len(await server.tools()) == 20


async def test_an_empty_cursor_that_the_server_refuses_was_the_end(server):
    server.on_list = lambda params: error(-32602, "Invalid cursor") if "cursor" in params else page("a", nextCursor="")
    assert list(await server.tools()) == ["a"]


@pytest.mark.parametrize(
    ("second_page", "cause"),
    [
        (error(-32603, "no database"), "no database"),
        (None, "in time"),
        (b"<html>", "cannot be read"),
        ({"result": 1}, "list"),
    ],
)
async def test_half_a_list_is_no_list(server, second_page, cause):
    server.on_list = lambda params: second_page if "cursor" in params else page("a", nextCursor="1")
    with pytest.raises(NatterError, match=cause):
        await server.tools(timeout_s=10 if second_page else 0.1)


async def test_only_broken_tools_are_left_out_and_unchanged_ones_are_kept(server):
    whole = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "integer"}}}
    tools = [
        {"name": "whole", "inputSchema": whole, "annotations": {"idempotentHint": True, "title": "Whole"}},
        {"name": "bare", "description": "\ud800", "annotations": {"readOnlyHint": "false"}},
        {"name": "broken", "inputSchema": {"type": "string"}},
        {"name": "task", "execution": {"taskSupport": "required"}},
        {"description": "no name"},
        7,
    ]
    server.on_list = lambda params: {"result": {"tools": tools}}
    source = server.source()
    with capture_logs() as logs:
        first, again = await source.list_tools(), await source.list_tools()
    assert first == again
    assert [(tool.name, tool.label, tool.repeatable) for tool in first] == [
        ("whole", "Whole", True),
        ("bare", "", False),
    ]
    assert [tool.parameters for tool in first] == [whole, {"type": "object", "properties": {}}]
    assert [(log["event"], log["tool_name"]) for log in logs] == [
        ("tool_left_out", n) for n in ("broken", "task", None, None)
    ]


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (error(-32000, "sold out", data={"left": 0}), 'sold out (-32000) {"left":0}'),
        ({"error": "sold out"}, "sold out"),
        (error(-32603, "server not initialized"), "not initialized"),
        (error(-32000, "the database is not initialized"), "not initialized"),
        (error(-32042, "sign in first"), "more input"),
        ({"result": {"resultType": "input_required"}}, "more input"),
        ({"method": "elicitation/create"}, "more input"),
        ({"method": "notifications/progress"}, "outcome unknown"),
        (error(-32000, "no", data={"shot": "data:image/png;base64," + "A" * 400}), "300 bytes of base64"),
        (b"", "outcome unknown"),
        (b'{"stream": "S", "seq": 1}', "outcome unknown"),
        (b'{"result": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "outcome unknown"),
    ],
    ids=range(12),
)
async def test_a_bad_answer_is_an_error_result_and_the_call_is_not_sent_again(server, answer, told):
    buy = (await server.tools())["buy"]
    server.on_call = lambda params: answer
    server.on_other = lambda request: {"result": {}}
    result = await run(buy)
    assert result.is_error and told in text_of(result.content)
    assert len(server.received("tools/call")) == 1
    server.on_call = lambda params: b'{"result": {"content": [{"type": "text", "text": "ok \\ud800 \xff"}]}}'
    assert await says(buy) == "ok \ufffd \ufffd"


@pytest.mark.parametrize("envelope", ["none", "msghandler"])
async def test_numbers_that_json_lacks_are_read_as_their_names(server, envelope):
    tool = {"name": "measure", "inputSchema": {"properties": {"floor": {"default": -math.inf}}}}
    figures = {"mean": math.nan, "range": [-math.inf, math.inf], "note": 'a "NaN" \\', "after": math.nan}
    server.on_list = lambda params: {"result": {"tools": [tool]}}
    server.on_call = lambda params: {"result": {"structuredContent": figures}}

    said = await says((await server.tools(envelope=envelope))["measure"])

    assert json.loads(said) == figures | {"mean": "NaN", "range": ["-Infinity", "Infinity"], "after": "NaN"}


async def test_a_call_that_reached_nobody_says_it_did_not_run(server, connection, monkeypatch):
    monkeypatch.setattr(client, "_NO_RESPONDER_BACKOFF_S", (0.01,))
    buy = (await server.tools())["buy"]
    assert "did not run" in await says(buy, {"note": "x" * connection.max_payload})
    await server.subscription.unsubscribe()
    assert "did not run" in await says(buy)


@pytest.mark.parametrize("then", ["refused", "gone", "done"])
async def test_a_repeated_call_does_not_deny_that_its_first_try_may_have_run(server, connection, monkeypatch, then):
    server.on_list = lambda params: {"result": {"tools": [{"name": "set", "annotations": {"idempotentHint": True}}]}}
    server.on_call = lambda params: DONE if then == "done" else error(-32603, "too busy; the call did not run")
    tool, request = (await server.tools())["set"], connection.request

    async def lose_the_answer(*arguments, **options):
        await request(*arguments, **options)
        monkeypatch.setattr(connection, "request", request)
        if then == "gone":
            await server.subscription.unsubscribe()
        raise NoAnswer("the connection to NATS was lost")

    monkeypatch.setattr(client, "_NO_RESPONDER_BACKOFF_S", ())
    monkeypatch.setattr(connection, "request", lose_the_answer)
    said = await says(tool)
    assert said == "done" if then == "done" else said.endswith("outcome unknown.")
    assert "The call did not run" not in said


async def test_a_call_waits_for_a_server_that_is_briefly_away(server, connection, prefix, monkeypatch):
    monkeypatch.setattr(client, "_NO_RESPONDER_BACKOFF_S", (0.02,) * 1000)
    buy = (await server.tools())["buy"]
    await server.subscription.unsubscribe()
    received = connection.client.stats["in_msgs"]
    call = asyncio.create_task(says(buy))
    await until(lambda: connection.client.stats["in_msgs"] > received)
    await connection.subscribe(prefix, server.handle)
    assert await call == "done" and len(server.received("tools/call")) == 1


async def test_a_timeout_cancels_the_call_at_the_server(server):
    buy = (await server.tools())["buy"]
    server.on_call = lambda params: None
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run(buy), 0.05)
    await until(lambda: server.received("notifications/cancelled") and server.received("tools/call"))
    (called,), (cancelled,) = server.received("tools/call"), server.received("notifications/cancelled")
    assert official.CancelledNotification.model_validate(cancelled).params.request_id == called["id"]


async def test_progress_reaches_its_own_call_over_one_subject_and_not_after_the_end(server, connection):
    def report(params, **fields):
        fields = {"progressToken": params["_meta"]["progressToken"], **fields}
        notification = {"jsonrpc": "2.0", "method": "notifications/progress", "params": fields}
        connection.publish(server.messages[-1].headers["Mcp-Notify-To"], json.dumps(notification).encode())

    def on_call(params):
        report(params, progress=[])
        report(params, progress=params["arguments"]["n"], total=9, message="working")
        return DONE

    server.on_call = on_call
    buy, seen = (await server.tools())["buy"], [[], [], []]
    await asyncio.gather(*[run(buy, {"n": n}, progress=seen[n]) for n in (0, 1)])
    report(server.requests[-1]["params"], progress=8)
    await run(buy, {"n": 2}, progress=seen[2])
    assert seen == [[("working", n, 9)] for n in range(3)]
    assert len({message.headers["Mcp-Notify-To"] for message in server.messages[1:]}) == 1


async def test_any_message_on_the_changed_subject_marks_the_list_as_old(server, connection, prefix):
    changed = asyncio.Event()
    await server.source().list_tools(changed.set)
    connection.publish(f"{prefix}.changed")
    await until(changed.is_set)


@pytest.mark.parametrize(
    "demand",
    [
        error(-32602, "Received request before initialization was complete"),
        error(-32602, "Invalid request parameters", data=""),
        error(-32000, "Bad Request: Server not initialized"),
        error(-32002, "Call initialize"),
        error(-32022, "Unsupported protocol version", data={"supported": ["2025-11-25"]}),
    ],
    ids=range(5),
)
async def test_a_server_that_demands_a_handshake_gets_one_also_after_a_restart(server, demand):
    ready, ran = [], []

    def on_other(request):
        if request["method"] == "initialize":
            return {"result": {"protocolVersion": "2025-11-25", "capabilities": {}}}
        return ready.append(True)

    server.on_other = on_other
    server.on_list = lambda params: page("buy") if ready else demand
    server.on_call = lambda params: (ran.append(params) or DONE) if ready else demand
    buy = (await server.tools())["buy"]
    older.InitializeRequest.model_validate(server.requests[1])
    ready.clear()
    assert await asyncio.gather(*[says(buy) for _ in range(5)]) == ["done"] * 5
    assert len(ran) == 5 and len(server.received("initialize")) == 2
    assert set(ran[0]["_meta"]) == {
        "natter/senderId",
        "natter/threadId",
        "natter/callId",
        "natter/idempotencyKey",
        "progressToken",
    }


async def test_a_call_is_not_sent_again_after_a_handshake_if_the_session_has_moved_meanwhile(server):
    async def moved():
        raise Fenced("moved")

    buy = (await server.tools())["buy"]
    server.on_call = lambda params: error(-32002, "Server not initialized")
    server.on_other = lambda request: {"result": {"protocolVersion": "2025-11-25"}} if "id" in request else None

    with pytest.raises(Fenced):
        await run(buy, go_ahead=moved)

    assert len(server.received("tools/call")) == 1


async def test_a_server_that_is_never_satisfied_gets_a_bounded_number_of_handshakes(server):
    server.on_list = lambda params: error(-32002, "Server not initialized")
    server.on_other = lambda request: {"result": {}} if "id" in request else None
    with pytest.raises(NatterError, match="not initialized"):
        await server.tools()
    assert len(server.received("initialize")) == 3


async def test_a_server_that_drops_the_handshake_is_spoken_to_without_it(server):
    source = server.source()
    server.on_other = lambda request: {"result": {}} if "id" in request else None
    server.on_list = lambda params: error(-32600, "no") if params["_meta"] else page("old")
    assert [tool.name for tool in await source.list_tools()] == ["old"]
    server.on_other = lambda request: error(-32601, "Method not found")
    server.on_list = lambda params: page("new") if params["_meta"] else error(-32602, "no version")
    assert [tool.name for tool in await source.list_tools()] == ["new"]


async def test_msghandler_servers_get_their_envelope(server, prefix):
    server.on_list = lambda params: {"result": {"tools": [{"name": "buy", "label": "Buy"}], "nextCursor": ""}}
    buy = (await server.tools(envelope="msghandler"))["buy"]
    assert (buy.label, await says(buy)) == ("Buy", "done")
    listed, called = [json.loads(message.data) for message in server.messages]
    assert (listed["msg_purpose"], called["msg_purpose"], called["send_to"]) == (
        "mcp_tools_list",
        "mcp_tool_call",
        prefix,
    )
    assert (called["payloads"][0]["dataname"], called["payloads"][0]["payload_type"]) == ("payload", "dictionary")
    assert server.requests[1]["params"]["sessionId"] == "ann"
