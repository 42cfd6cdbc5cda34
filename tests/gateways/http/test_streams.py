"""Server-sent events: how they end, and how they resume."""

import asyncio
import contextlib
import time

import aiohttp

from natter.testing import call, say
from tests.gateways.http.door import read_until
from tests.rig import text_of, until

THREAD = "/v1/threads/t"


async def stored(rig):
    """What the outbox has for ann, in its order."""
    messages, after = [], 0
    while message := await rig.js.next(rig.names.outbox_stream, f"{rig.prefix}.>", after):
        messages.append(message)
        after = message.seq
    return messages


async def test_a_stream_ends_with_its_token_and_goes_on_with_a_new_one(rig, door):
    await rig.start()
    await door.start()

    async with door.stream("GET", f"{THREAD}/events", token=door.token("ann", exp=time.time() + 1.5)) as frames:
        first, last = [frame async for frame in frames]
    await rig.answer("ann", "meanwhile", thread_id="t")

    assert (last.event, last.data["error"]["code"]) == ("error", "unauthorized")
    async with door.stream("GET", f"{THREAD}/events", cursor=first.id) as frames:
        assert text_of((await read_until(frames, {"kind": "answer"}))[-1].data) == "heard meanwhile"


async def test_nothing_is_missed_or_doubled_through_the_kill_of_a_gateway_and_of_a_replica(rig, door):
    hold, seen = asyncio.Event(), []

    async def model(request):
        if request["messages"][-1]["role"] == "user":
            return call("")
        await hold.wait()
        return say("It is late.")

    rig.model.script = model
    tools = {"python": ["natter.tools.clock"]}
    first = await rig.start(tools=tools)
    process = await door.spawn()
    with contextlib.suppress(aiohttp.ClientError):
        async with door.stream("POST", f"{THREAD}/messages", body={"content": "When?"}) as frames:
            seen += await read_until(frames, {"type": "agent_start"})
            process.kill()
    await until(lambda: len(rig.model.requests) == 2)

    await door.start()
    async with door.stream("GET", f"{THREAD}/events", cursor=seen[-1].id) as frames:
        seen += await read_until(frames, {"type": "tool_execution_end"})
        await rig.crash(first, forget=True)
        hold.set()
        await rig.start(tools=tools)
        seen += await read_until(frames, {"kind": "answer"})

    sequences = [int(frame.id.partition("-")[0]) for frame in seen if frame.id]
    span = range(sequences[0], sequences[-1] + 1)
    assert sequences == [message.seq for message in await stored(rig) if message.seq in span]
    assert text_of(seen[-1].data) == "It is late."
    assert sum(frame.data.get("type") == "tool_execution_end" for frame in seen) == 1


async def test_a_stream_resumes_from_any_of_its_cursors_and_has_only_its_thread(rig, door):
    await rig.start()
    await door.start()
    async with door.stream("GET", f"{THREAD}/events") as frames:
        await rig.answer("ann", "elsewhere")
        await rig.answer("ann", "here", thread_id="t")
        kept = [frame for frame in await read_until(frames, {"kind": "answer"}) if frame.id]

    assert {frame.data["thread_id"] for frame in kept} == {"t"}
    for place, frame in enumerate(kept[:-1], 1):
        async with door.stream("GET", f"{THREAD}/events", cursor=frame.id) as frames:
            assert await read_until(frames, {"kind": "answer"}) == kept[place:]
    for cursor, refusal in {"soon": (400, "invalid_message"), "999999-1": (404, "not_found")}.items():
        assert (await door.request("GET", f"{THREAD}/events", headers={"Last-Event-ID": cursor})).refusal == refusal


async def test_a_shutdown_ends_streams_and_a_waiting_message_is_not_lost(rig, door):
    hold = asyncio.Event()

    async def model(_):
        await hold.wait()
        return "done"

    rig.model.script = model
    await rig.start()
    await door.start(keep_alive_s=0.05)
    message = {"content": "hi", "id": "m"}
    waiting = asyncio.create_task(door.request("POST", f"{THREAD}/messages", body=message))
    await until(lambda: rig.model.requests)

    async with door.stream("GET", "/v1/threads/idle/events") as frames:
        _, keep_alive = await anext(frames), await anext(frames)
        await door.stop()
        *_, last = [frame async for frame in frames]

    assert (keep_alive, last.data["error"]["code"]) == ((None, None, None), "busy")
    assert ((await waiting).status, (await waiting).body["id"]) == (202, "m")
    hold.set()
    await door.start()
    assert text_of((await door.request("POST", f"{THREAD}/messages", body=message)).body) == "done"
    assert len(rig.model.requests) == 1
