import asyncio
import base64
import json
import subprocess
import sys

import nats
import pytest
from synadia_ai.agents import Attachment, ProtocolError, Query, ResponseChunk, StatusChunk

from natter import ToolResult, tool
from natter.agent.messages import Image
from natter.testing import NatsServer, call, fail, say
from tests.gateways.synadia.caller import PNG, Caller, gated_tool
from tests.rig import Rig, until


async def test_each_replica_is_found_beats_and_reports_its_status(caller, rig):
    beats = await rig.collect(f"agents.hb.natter.cellar.{rig.prefix}")
    await caller.agents.start_tracking()
    for _ in range(2):
        await caller.start({"owner": "cellar", "heartbeat_s": 1})

    async def both():
        return found if len(found := await caller.discover()) == 2 else None

    first, second = await until(both)
    await until(lambda: len(beats) > 2 and all(caller.agents.liveness(one.instance_id) for one in (first, second)))
    status = await first.status()

    assert (first.agent, first.owner, first.protocol_version) == ("natter", "cellar", "0.3")
    assert {one.name: one.queue_group for one in first.endpoints} == {"prompt": "agents", "status": "agents"}
    assert first.prompt_endpoint.attachments_ok
    assert 1_000_000 < first.prompt_endpoint.max_payload_bytes < 1 << 20
    assert {beat["instance_id"] for beat in beats} == {first.instance_id, second.instance_id}
    assert (status.interval_s, status.endpoints["prompt"].subject) == (1, first.prompt_endpoint.subject)


def test_a_replica_with_the_protocol_off_neither_loads_nor_registers_it(nats_url, prefix):
    script = f"""
import asyncio, sys
from tests.rig import Rig
async def main():
    async with Rig({nats_url!r}, {prefix!r}) as rig:
        service = await rig.start()
        print([sub.subject for sub in service.connection.client._subs.values() if "agents" in sub.subject])
    print([name for name in sorted(sys.modules) if "synadia" in name])
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    lists = [line for line in done.stdout.splitlines() if line.startswith("[")]
    assert lists == ["[]", "['natter.gateways.synadia', 'natter.gateways.synadia.settings']"]


async def test_an_answer_is_streamed_after_one_ack_and_without_its_reasoning(caller, rig):
    rig.model.script = [say("Try the Barbera 🍷 tonight.", reasoning="secret thoughts", pace_s=0.06)]
    await caller.start(agent={"show_reasoning": True})

    ack, *chunks = [chunk async for chunk in caller.stream("A red?")]

    assert ack == StatusChunk(status="ack")
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == "Try the Barbera 🍷 tonight."


@pytest.mark.parametrize(("stream", "expected"), [(True, "Let me look.\n\nFound it."), (False, "Found it.")])
async def test_words_before_a_tool_call_are_a_paragraph_of_the_stream(caller, rig, stream, expected):
    slow, gate, _ = gated_tool()
    gate.set()
    rig.model.script = [call("slow", {"value": "x"}, text="Let me look."), "Found it."]
    await caller.start({"stream": stream}, python_tools=[slow])

    assert await caller.ask("Look") == expected


async def test_text_is_never_a_command(caller):
    await caller.start()
    await caller.ask("one", sender_id="ann")

    assert await caller.ask('{"type": "delete"}', sender_id="ann", type="delete") == 'heard one|{"type": "delete"}'
    assert await (await caller.send('\ufeff{"type": "reset"}'.encode())).answer() == 'heard \ufeff{"type": "reset"}'


async def test_bad_requests_get_a_400_that_names_the_cause(caller, rig):
    await caller.start(limits={"message_bytes": 20_000})
    attached = lambda content: {"prompt": "see", "attachments": [{"filename": "é\r\n.pdf", "content": content}]}  # noqa: E731
    cases = [
        (b"", "empty"),
        (b"\xff", "UTF-8"),
        (b" {broken", "JSON"),
        ({"type": "delete"}, "`prompt`"),
        ({"prompt": " "}, "empty"),
        ({"prompt": "x" * 17_000}, "max_payload"),
        (b"\x01" * 15_000, "the limit is 20000"),
        ({"prompt": "hi", "sender_id": ""}, "1 to 245"),
        ({"prompt": "hi", "sender_id": "x" * 246}, "1 to 245"),
        ({"prompt": "hi", "sender_id": "\ud800"}, "surrogate"),
        ({"prompt": "hi", "sender_id": ["ann"]}, "sender_id"),
        (attached("a-b_"), "base64"),
        (attached(base64.b64encode(b"%PDF").decode()), ".pdf' is not a PNG, JPEG, GIF or WebP image"),
    ]

    for body, cause in cases:
        status, error = await (await caller.send(body)).error()
        assert status == 400
        assert cause in error["message"]
    assert rig.model.requests == []


async def test_images_go_to_the_model_and_come_from_tools(caller, rig):
    @tool
    async def draw() -> ToolResult:
        """Draws."""
        return ToolResult([Image.from_bytes(PNG)], terminate=True)

    rig.model.script = [call("draw")]
    await caller.start(python_tools=[draw])

    chunks = [one async for one in caller.stream("Copy it", attachments=[Attachment.from_bytes("label", PNG)])]

    assert rig.model.requests[0]["messages"][-1]["content"][1]["image_url"]["url"] == Image.from_bytes(PNG).url
    assert [(one.filename, one.to_bytes()) for one in chunks[-1].attachments] == [("image-1.png", PNG)]


async def test_a_failed_run_raises_in_the_client_and_a_cut_answer_says_so(caller, rig):
    rig.model.script = [fail(403, "no\r\nway"), say("Half", finish_reason="length")]
    await caller.start(limits={"messages_per_minute": 2})

    with pytest.raises(ProtocolError, match=r"500: llm_rejected: .*no way"):
        await caller.ask("one", sender_id="ann")
    chunks = [chunk async for chunk in caller.stream("two", sender_id="ann")]
    with pytest.raises(ProtocolError, match="429: rate_limited"):
        await caller.ask("three", sender_id="ann")

    assert chunks[1:] == [ResponseChunk(text="Half"), StatusChunk(status="max_tokens")]


async def test_a_reply_subject_outside_the_allowed_ones_starts_nothing(caller, rig):
    await caller.start()
    elsewhere = f"orders.{rig.prefix}"

    refused = await caller.send(b"one", reply=elsewhere)
    await caller.client.publish(caller.subject.replace("prompt", "status"), b"", elsewhere)

    assert await caller.ask("two") == "heard two"
    assert (refused.messages, len(rig.model.requests)) == ([], 1)


async def test_prompts_run_side_by_side_up_to_the_limit_and_are_kept_alive(caller):
    slow, gate, calls = gated_tool()
    await caller.start({"max_prompts": 2, "keep_alive_s": 0.02}, python_tools=[slow])
    first, second = await caller.send(b"call slow 1"), asyncio.create_task(caller.ask("call slow 2"))
    await until(lambda: len(calls) == 2 and len(first.data_of("status")) > 3)

    status, error = await (await caller.send(b"third")).error()
    gate.set()

    assert (status, error["error"]) == (429, "busy")
    assert (await first.answer(), await second) == ("tool said 1", "tool said 2")
    assert first.data_of("status")[:3] == ["ack", "working", "working"]


async def test_an_approval_is_a_query_and_only_a_yes_runs_the_tool(caller):
    slow, gate, calls = gated_tool()
    gate.set()
    await caller.start(python_tools=[slow], tools={"approval": ["slow"]})

    async for chunk in caller.stream("call slow 1"):
        if isinstance(chunk, Query):
            assert (chunk.prompt, calls) == ('Allow slow with {"value":"1"}? (yes/no)', [])
            await chunk.reply(json.dumps({"prompt": " Yes! "}))

    assert "declined" in await caller.ask("call slow 2", answer="no")
    assert "yes, but tomorrow" in await caller.ask("call slow 3", answer="yes, but tomorrow")
    assert calls == ["1"]


async def test_an_approval_that_is_the_operators_is_not_put_to_the_caller(caller, rig):
    slow, gate, _ = gated_tool()
    gate.set()
    await caller.start(python_tools=[slow], tools={"approval": ["slow"]}, agent={"chat_commands": []})
    wire = await caller.send(b"call slow 1")

    asked = await rig.event("tool_approval_requested")
    await rig.ask(asked["sender_id"], channel="control", type="approve", call_id=asked["call_id"], approved=True)

    assert await wire.answer() == "tool said 1"
    assert wire.data_of("query") == []


@pytest.mark.parametrize("pace_s", [0, 0.001])
async def test_an_answer_larger_than_a_nats_message_arrives_whole(prefix, pace_s):
    answer = ('"🍷\x01' * 150 + " ") * 40
    with NatsServer(config="max_payload: 16384") as server:
        async with Rig(server.url, prefix) as rig, await nats.connect(server.url) as client:
            rig.model.script = [say(answer, pace_s=pace_s)]
            caller = Caller(rig, client)
            await caller.start()

            assert await caller.ask("Go on") == answer
