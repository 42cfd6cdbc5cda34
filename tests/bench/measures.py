"""What is measured. Each measure is one round, and returns its figures by name."""

import asyncio
import contextlib
import statistics
import sys
import time

from tests.bench.overload import give_histories
from tests.bench.peer_runner import PI, PYTHON_PEERS, run_peer
from tests.bench.world import World, cpu_seconds, model_server, senders, tool_definition
from tests.programs import output_of
from tests.rig import until


async def warmed_up(world, turns=5):
    await world.talk(senders(50, "warm"), turns)
    return world


async def beside(peers, count, pace_s=0.0):
    with model_server(pace_s) as url:
        async with World(url) as world:
            own = await (await warmed_up(world)).measure(senders(count), 5)
        figures = {"natter_ms": own["cpu_ms"], "nats_server_ms": own["server_cpu_ms"], "natter_mb": own["memory_mb"]}
        bare = output_of(sys.executable, "-m", "tests.bench.http_alone", url, str(count), "5", "1" if pace_s else "0")
        figures |= {"http_alone_ms": float(bare), "http_alone_share": float(bare) / own["cpu_ms"]}
        for name in peers:
            peer = run_peer(name, url, count, 5)
            figures |= {f"{name}_ms": peer["cpu_ms"], f"{name}_times": peer["cpu_ms"] / own["cpu_ms"]}
            figures[f"{name}_version"] = peer["version"]
    return figures


async def turn():
    """CPU a turn, 100 senders."""
    return await beside([PI, *PYTHON_PEERS], 100)


async def paced():
    """The same with 20 ms between chunks, 200 senders."""
    return await beside([PI], 200, 0.02)


async def alone():
    """One sender alone, from message to reply, in conversations of 5 turns."""
    with model_server() as url:
        async with World(url) as world:
            own = await (await warmed_up(world)).measure(senders(100), 5, at_once=1)
        peer = run_peer(PI, url, 1, 500)
    return {"natter_ms": own["turn_ms"], f"{PI}_ms": peer["turn_ms"], "ratio": own["turn_ms"] / peer["turn_ms"]}


async def context():
    """CPU a turn with 1,000 messages in context against 10. A turn adds 4 messages."""
    with model_server() as url:
        async with World(url, LIMITS__MESSAGES_PER_MINUTE=1000) as world:
            await world.talk(short := senders(600, "short"), 2, at_once=20)
            await world.talk(long := senders(20, "long"), 250)
            with_10 = (await world.measure(short, 1, at_once=20))["cpu_ms"]
            with_1000 = (await world.measure(long, 30))["cpu_ms"]
            assert await world.metric("natter_compactions_total") == [0]
    return {"with_10_ms": with_10, "with_1000_ms": with_1000, "ratio": with_1000 / with_10}


async def replicas():
    """CPU a turn over 4 replicas against 1 with 100 senders at once: with 100 for each replica, and 100 among them.

    As a control, 4 services that know nothing of each other share the same cores, with 25 senders each.
    """
    cpu_ms = {}
    with model_server() as url:
        for count, loads in {1: {"one": 100}, 4: {"four_each": 400, "four_among": 100}}.items():
            async with World(url, count) as world:
                await world.talk(senders(100 * count, "warm"), 2)
                for name, at_once in loads.items():
                    cpu_ms[name] = (await world.measure(senders(400, name), 5, at_once))["cpu_ms"]
        cpu_ms["four_apart"] = await apart(url, 4)
    ratios = {f"{name}_ratio": cpu_ms[name] / cpu_ms["one"] for name in cpu_ms if name != "one"}
    return {f"{name}_ms": value for name, value in cpu_ms.items()} | ratios


async def apart(url, count):
    async with contextlib.AsyncExitStack() as stack:
        worlds = [await stack.enter_async_context(World(url)) for _ in range(count)]
        await asyncio.gather(*(world.talk(senders(100, "warm"), 2) for world in worlds))
        figures = await asyncio.gather(*(world.measure(senders(400 // count), 5, 100 // count) for world in worlds))
    return statistics.mean(one["cpu_ms"] for one in figures)


async def streams():
    """2,000 answers streaming at once, 5 chunks a second each. Any reply but a whole answer fails the run."""
    with model_server(0.2) as url:
        async with World(url, LIMITS__MODEL_CALLS=2000) as world:
            cpu, began, peak_mb = cpu_seconds(world.replicas), time.monotonic(), 0
            talking = asyncio.create_task(world.talk(senders(2000), 1))
            while not talking.done():
                peak_mb = max(peak_mb, world.memory_mb())
                await asyncio.wait([talking], timeout=0.25)
            log = "".join(path.read_text() for path in world.server.folder.glob("natter-*.log"))
            return {
                "slowest_s": max(talking.result()),
                "cores": (cpu_seconds(world.replicas) - cpu) / (time.monotonic() - began),
                "peak_mb": peak_mb,
                "partitions_lost": log.count("partition_lost") + log.count("partition_restarted"),
                "retries": sum(await world.metric("natter_model_retries_total")),
            }


async def crowd():
    """Memory as 100,000 senders write once each."""
    with model_server() as url:
        async with World(url) as world:
            figures = {"at_0_mb": world.memory_mb()}
            for part in range(1, 6):
                await world.talk(senders(20_000, f"p{part}-"), 1, at_once=100)
                figures[f"at_{part * 20_000}_mb"] = world.memory_mb()
            figures["sessions_in_memory"] = sum(await world.metric("agent_sessions_active"))
    return figures


async def stored():
    """Bytes that a sender's first turn stores, over 20,000: as NATS counts them, and on disk, compressed."""
    figures = {}
    with model_server() as url:
        async with World(url) as world:
            await world.talk(senders(20_000), 1, at_once=100)
            await asyncio.sleep(2)
            for name in ("JOURNAL", "OUTBOX"):
                info = await world.connection.client.jetstream().stream_info(f"NATTER_{name}")
                files = world.server.folder.glob(f"**/streams/NATTER_{name}/msgs/*")
                figures[f"{name.lower()}_counted"] = info.state.bytes / 20_000
                figures[f"{name.lower()}_on_disk"] = sum(file.stat().st_size for file in files) / 20_000
    return figures


async def cold():
    """The next turn of a sender who is not in memory, with 7 turns in 7 old blocks of the journal.

    Eight turns would have made a snapshot, so this is the longest way for a short conversation.
    """
    figures = {}
    with model_server() as url:
        for compression in ("s2", "none"):
            async with World(url) as world:
                js = world.connection.client.jetstream()
                await js.update_stream((await js.stream_info("NATTER_JOURNAL")).config, compression=compression)
                await give_histories(world, senders(12_000), 7)
                await asyncio.sleep(15)  # NATS keeps a block in memory for 10 s
                for turn in ("cold", "next"):
                    seconds = [await world.turn(f"s{number}") for number in range(100, 12_000, 2000)]
                    figures[f"{compression}_{turn}_ms"] = statistics.median(seconds) * 1000
    return figures | {"ratio": figures["s2_cold_ms"] / figures["none_cold_ms"]}


async def listing():
    """CPU to list 200 tools in 10 pages, with every schema new and with none, less that of an idle replica."""
    with model_server() as url:
        async with World(url) as world:
            figures = {"turn_ms": (await (await warmed_up(world)).measure(senders(100), 5))["cpu_ms"]}
            idle_share = await cores_used(world, 5)
            for name, revisions in {"new": range(1, 21), "unchanged": [20] * 20}.items():
                cpu, began = cpu_seconds(world.replicas), time.monotonic()
                for revision in revisions:
                    world.tools, listings = [tool_definition(number, revision) for number in range(200)], world.listings
                    world.connection.publish("mcp.bench.changed")
                    await until(lambda listings=listings: world.listings > listings)
                await asyncio.sleep(0.2)
                spent = cpu_seconds(world.replicas) - cpu - idle_share * (time.monotonic() - began)
                figures[f"{name}_ms"] = spent / len(revisions) * 1000
                figures[f"{name}_turns"] = figures[f"{name}_ms"] / figures["turn_ms"]
    return figures


async def idle():
    """The share of a core that a replica takes with nothing to do, with no sessions in memory and with 2,000."""
    with model_server() as url:
        async with World(url) as world:
            empty = await cores_used(world, 10)
            await world.talk(senders(2000), 1, at_once=100)
            await asyncio.sleep(1)
            return {"empty_percent": empty * 100, "full_percent": await cores_used(world, 10) * 100}


async def cores_used(world, seconds):
    before = cpu_seconds(world.replicas)
    await asyncio.sleep(seconds)
    return (cpu_seconds(world.replicas) - before) / seconds


MEASURES = {
    one.__name__: one for one in (turn, paced, alone, context, replicas, streams, crowd, stored, cold, listing, idle)
}
