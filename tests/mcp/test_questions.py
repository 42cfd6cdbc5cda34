"""Questions and tasks through the bridge, from servers of both eras that share one stream among all calls."""

import asyncio
import contextlib
import dataclasses

import anyio
import pytest
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from natter.agent.messages import text_of
from natter.agent.questions import Answer, Resumption
from natter.mcp.bridge import Bridge
from natter.mcp.servers import Server
from tests.mcp.test_http import HELLO
from tests.mcp.test_waiting import FORM, GUESTS
from tests.rig import until
from tests.tools.support import context

UNCACHED = {"ttlMs": 0, "cacheScope": "private", "resultType": "complete"}


def said(text):
    return {"content": [{"type": "text", "text": text}]}


class OlderServer:
    """`book` asks once `may_ask` is set, and `idle` ends once `may_end` is."""

    def __init__(self):
        self.may_ask, self.may_end, self.seen = asyncio.Event(), asyncio.Event(), []
        self._answers = {}

    @contextlib.asynccontextmanager
    async def connect(self):
        (self._out, reader), (writer, requests) = (anyio.create_memory_object_stream(100) for _ in range(2))

        async def serve():
            async for item in requests:
                tasks.start_soon(self._handle, item.message.model_dump(by_alias=True, exclude_none=True))

        async with self._out, reader, writer, requests, anyio.create_task_group() as tasks:
            tasks.start_soon(serve)
            yield reader, writer
            tasks.cancel_scope.cancel()

    def _send(self, **message):
        self._out.send_nowait(SessionMessage(jsonrpc_message_adapter.validate_python({"jsonrpc": "2.0", **message})))

    async def _handle(self, message):
        self.seen.append(message.get("method"))
        if "method" not in message:
            self._answers[message["id"]].set_result(message)
        elif "id" in message:
            result = await self.result(message["method"], message.get("params", {}))
            self._send(
                id=message["id"],
                **{"error": {"code": -32601, "message": "no"}} if result is None else {"result": result},
            )

    async def result(self, method, params):
        if params.get("name") == "idle":
            await self.may_end.wait()
            return said("idled")
        if params.get("name") == "book":
            await self.may_ask.wait()
            answer = self._answers[key := f"q{len(self._answers)}"] = asyncio.Future()
            sender = params["_meta"]["natter/senderId"]
            self._send(id=key, method="elicitation/create", params={"message": sender, "requestedSchema": FORM})
            return said(str((await answer).get("result", "refused")))
        return {"initialize": HELLO, "tools/list": {"tools": [{"name": "book"}, {"name": "idle"}]}}.get(method)


class NewerServer(OlderServer):
    async def result(self, method, params):
        if method == "server/discover":
            return {"supportedVersions": ["2026-07-28"], "capabilities": {}, **UNCACHED}
        if method == "tools/list":
            return {"tools": [{"name": "book", "outputSchema": {"type": "array"}}], **UNCACHED}
        times = dict.fromkeys(["createdAt", "lastUpdatedAt"], "2030-01-01T00:00:00Z")
        if method == "tasks/get":
            done = said("booked") | {"structuredContent": {"not": "an array"}}
            return {"resultType": "complete", "taskId": "t", "status": "completed", "result": done, **times}
        if params.get("requestState") == "sealed" and params["inputResponses"]["who"]["content"] == {"guests": 2}:
            return {"resultType": "task", "taskId": "t", "status": "working", "ttlMs": None, **times}
        return {"resultType": "input_required", "inputRequests": {"who": GUESTS}, "requestState": "sealed"}


def step(tool, sender, earlier=None, guests=None, **more):
    answer = Answer("accept", {"guests": guests}) if guests else None
    resumption = Resumption(earlier.continuation.state, answer, **more) if earlier else None
    return asyncio.create_task(
        tool.execute({}, dataclasses.replace(context(), sender_id=sender, _resumption=resumption))
    )


@pytest.fixture
def older():
    return OlderServer()


async def test_a_question_waits_until_it_is_plain_whose_it_is(bridged, older):
    async with bridged(older.connect) as tools:
        booking, idling = step(tools["book"], "ann"), step(tools["idle"], "bob")
        await until(lambda: older.seen.count("tools/call") == 2)
        older.may_ask.set()
        assert not (await asyncio.wait([booking, idling], timeout=0.1))[0]
        older.may_end.set()
        assert (await booking).continuation.question.message == "ann" and text_of((await idling).content) == "idled"

        assert "outcome unknown" in text_of((await step(tools["book"], "bob", await booking, 9)).content)
        assert "'guests': 2" in text_of((await step(tools["book"], "ann", await booking, 2)).content)


async def test_two_users_questions_at_once_are_refused_and_then_take_turns(bridged, older):
    async with bridged(older.connect) as tools:
        calls = [step(tools["book"], sender) for sender in ("ann", "bob")]
        await until(lambda: older.seen.count("tools/call") == 2)
        older.may_ask.set()
        for sender, result in zip(("ann", "bob"), await asyncio.gather(*calls), strict=True):
            assert (
                result.continuation.question.message == sender
                if result.continuation
                else text_of(result.content) == "refused"
            )

        senders = ["cat", "dan", "eve"]
        asked = await asyncio.gather(*[step(tools["book"], sender) for sender in senders])
        assert [result.continuation.question.message for result in asked] == senders
        await step(tools["book"], "cat", asked[0], abandoned=True)
        await until(lambda: "notifications/cancelled" in older.seen)


async def test_an_answer_reaches_the_bridge_that_holds_its_call(bridged, older, connection, prefix):
    older.may_ask.set()
    other = OlderServer()
    async with bridged(older.connect) as tools:
        asked = [await step(tools["book"], f"user-{number}") for number in range(8)]
        second = asyncio.create_task(Bridge(connection, prefix, other.connect).run(wait_for_server=True))
        await until(lambda: "tools/list" in other.seen)
        for number, earlier in enumerate(asked):
            assert "accept" in text_of((await step(tools["book"], f"user-{number}", earlier, 1)).content)
        second.cancel()
        await asyncio.wait([second])


async def test_a_newer_servers_state_task_and_output_schema_pass_through(bridged):
    async with bridged(NewerServer().connect) as tools:
        asked = await step(tools["book"], "ann")
        working = await step(tools["book"], "ann", asked, 2)
        done = await step(tools["book"], "ann", working)
    assert (asked.waits_for, working.waits_for) == ("input", "result")
    assert done.is_error and 'not of type "array"' in text_of(done.content) and "booked" in text_of(done.content)


async def test_a_disabled_tool_is_neither_listed_nor_called(bridged, older, connection, prefix):
    async with bridged(older.connect, allow=Server(disabled_tools=["idle"]).allows) as tools:
        asked = b'{"id": 1, "method": "tools/call", "params": {"name": "idle"}}'
        assert b"disabled" in (await connection.request(prefix, asked, timeout_s=10)).data
    assert list(tools) == ["book"] and "tools/call" not in older.seen


class Library(OlderServer):
    """Has no tools, and declares prompts that it does not have."""

    async def result(self, method, params):
        return {
            "initialize": HELLO | {"capabilities": {"resources": {}, "prompts": {}}},
            "resources/list": {"resources": [{"uri": "lib://a", "name": "A"}]},
            "resources/read": {"contents": [{"uri": "lib://a", "text": "Once upon a time"}]},
        }.get(method)


async def test_a_server_with_only_resources_is_served(bridged):
    async with bridged(Library().connect) as tools:
        assert "lib://a: A" in text_of((await tools["sdk_list_resources"].execute({}, context())).content)
        assert "Once upon" in text_of((await tools["sdk_read_resource"].execute({"uri": "lib://a"}, context())).content)
