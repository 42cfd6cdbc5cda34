"""What the HTTP gateway costs. Its users log in with RS256, as most providers have them."""

import asyncio
import contextlib
import statistics
import subprocess
import time

import aiohttp
import psutil
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.bench.world import World, cpu_seconds, model_server, senders
from tests.gateways.http.door import Door, Provider, read_until
from tests.rig import Rig

STREAMS = 2000
PAIRS = 100


@contextlib.asynccontextmanager
async def gateway_world(pace_s, **variables):
    with model_server(pace_s) as url:
        async with (
            World(url, **variables) as world,
            Provider() as provider,
            Door(Rig(world.server.url, "natter"), provider) as door,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as door.http,
        ):
            provider.add_key("k1", rsa.generate_private_key(65537, 2048), "RS256")
            yield world, door, await door.spawn(stderr=subprocess.DEVNULL)


async def gateway_streams():
    """2,000 users each hold a stream open on one gateway. Then each is sent a standard turn, 100 at a time."""
    async with gateway_world(0) as (world, door, process), contextlib.AsyncExitStack() as stack:
        users, memory = senders(STREAMS), psutil.Process(process.pid).memory_info
        figures = {"empty_mb": memory().rss / 1e6}
        streams = [await stack.enter_async_context(door.stream("GET", "/v1/events", user)) for user in users]
        figures["open_mb"], cpu, line = memory().rss / 1e6, cpu_seconds([process]), zip(users, streams, strict=True)

        async def one_after_another():
            for user, frames in line:
                await world.turn(user)
                assert "word49" in str((await read_until(frames, {"kind": "answer"}))[-1].data)

        await asyncio.gather(*(one_after_another() for _ in range(100)))
        return figures | {"used_mb": memory().rss / 1e6, "turn_cpu_ms": (cpu_seconds([process]) - cpu) / STREAMS * 1000}


async def gateway_token():
    """From a message to the first word of a standard turn, over NATS and through the gateway in turn. Medians."""
    async with gateway_world(0.002) as (world, door, _):
        heard = asyncio.Queue()

        async def on_delta(_):
            heard.put_nowait(time.perf_counter())

        async def over_nats(user):
            while not heard.empty():
                heard.get_nowait()
            subscription = await world.connection.subscribe(f"natter.delta.{user}", on_delta)
            await world.connection.flush()
            began = time.perf_counter()
            await world.turn(user)
            await world.connection.unsubscribe(subscription)
            return await heard.get() - began

        async def over_http(user):
            token, body, began = door.token(user), {"content": "weather?"}, time.perf_counter()
            async with door.stream("POST", "/v1/threads/default/messages", body=body, token=token) as frames:
                await read_until(frames, {"type": "message_update"})
                took_s = time.perf_counter() - began
                assert [frame async for frame in frames][-1].data["status"] == "ok"
            return took_s

        pairs = [(await over_nats(f"n{n}"), await over_http(f"h{n}")) for n in range(10 + PAIRS)][10:]
    nats_ms, http_ms = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    return {"nats_ms": nats_ms, "gateway_ms": http_ms, "added_ms": http_ms - nats_ms}


MEASURES = {one.__name__: one for one in (gateway_streams, gateway_token)}
