"""A replica under more than it can serve, or beside a greedy sender. Each runs on NATS 2.10 and current."""

import asyncio
import base64
import contextlib
import functools
import itertools
import os
import statistics
import time

from natter.bus.jetstream import JetStream
from natter.testing.nats_binary import debian_nats_server
from tests.bench.world import World, model_server, senders
from tests.rig import until

SUITES = {"2.10": "trixie", "current": "forky"}
WINDOW_S = 10
PHOTO = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + os.urandom(670_000)).decode()


def on_both_servers(measure):
    @functools.wraps(measure)
    async def both():
        figures = {}
        for name, suite in SUITES.items():
            figures |= {f"{name} {key}": value for key, value in (await measure(debian_nats_server(suite))).items()}
        return figures

    return both


async def best_rate(world, names):
    """Turns a second with 100 at once, each sent when another has been answered."""
    began = time.monotonic()
    await world.talk(names, 1, at_once=100)
    return len(names) / (time.monotonic() - began)


async def rate_over(world, seconds):
    answers, began = world.answers, time.monotonic()
    await asyncio.sleep(seconds)
    return (world.answers - answers) / (time.monotonic() - began)


async def at_rate(per_second, act):
    """Calls `act` with a number so often, whether or not anything is answered, until it is cancelled."""
    began, done = time.monotonic(), 0
    while True:
        due = int((time.monotonic() - began) * per_second)
        for number in range(done, due):
            act(number)
        done = due
        await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def meanwhile(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@on_both_servers
async def goodput(binary):
    """Answers a second while new senders write at 10 times the replica's best rate."""
    with model_server() as url:
        async with World(url, binary=binary) as world:
            await world.talk(senders(200, "warm"), 2)
            best = await best_rate(world, senders(4000, "best"))
            async with meanwhile(at_rate(10 * best, lambda number: world.send(f"s{number}", "weather?"))):
                await asyncio.sleep(2)
                rate = await rate_over(world, WINDOW_S)
            return {"best_rate": best, "rate": rate, "share": rate / best, "peak_mb": world.peak_mb()}


@on_both_servers
async def backlog(binary):
    """A replica starts on 50,000 senders who wrote, each with two stored turns, against 100 of them at a time."""
    with model_server() as url:
        async with World(url, binary=binary) as world:
            waiting, others = senders(50_000), senders(2000, "other")
            await give_histories(world, [*waiting[:25_000], *others, *waiting[25_000:]], turns=2)
            best = await best_rate(world, others)
            await world.stop()
            for sender in waiting:
                world.send(sender, "weather?")
            await world.connection.flush(30)
            answers, began = world.answers, time.monotonic()
            world.start()
            await until(lambda: world.answers > answers, 60)
            first_s, rate = time.monotonic() - began, await rate_over(world, 3 * WINDOW_S)
            figures = {"best_rate": best, "rate": rate, "share": rate / best}
            return figures | {"first_answer_s": first_s, "peak_mb": world.peak_mb()}


async def give_histories(world, names, turns):
    """Copies one sender's journal to each, a turn at a time, as if they had all been talking."""
    js, records, after = JetStream(world.connection), [], 0
    await world.talk(["original"], turns)
    while stored := await js.next("NATTER_JOURNAL", "natter.journal.original", after):
        records.append(stored.data)
        after = stored.seq
    size = len(records) // turns
    for turn, start in itertools.product(range(turns), range(0, len(names), 100)):
        for record, name in itertools.product(records[turn * size : (turn + 1) * size], names[start : start + 100]):
            world.connection.publish(f"natter.journal.{name}", record.replace(b"original", name.encode()))
        await js.publish("natter.journal.pace", b"")


async def flood(world):
    await at_rate(2000, lambda _: world.send("loud", "weather?"))


async def photos(world):
    content = [{"type": "image_url", "image_url": {"url": PHOTO}}]
    await at_rate(5, lambda _: world.send("photographer", content, mode="follow_up"))


async def busy_tool(world):
    while True:
        await world.turn("cruncher", "crunch")


async def bystanders_p99_ms(world):
    """Of 50 turns a second, each from a new sender."""
    turns, stem = [], f"b{time.monotonic_ns()}-"
    async with meanwhile(at_rate(50, lambda number: turns.append(asyncio.create_task(world.turn(f"{stem}{number}"))))):
        await asyncio.sleep(WINDOW_S)
    return statistics.quantiles(await asyncio.gather(*turns), n=100)[98] * 1000


async def beside_nuisances(binary, pace_s):
    figures = {}
    for nuisance in (flood, photos, busy_tool):
        with model_server(pace_s) as url:
            async with World(url, binary=binary, TOOLS__PYTHON='["tests.bench.crunch"]') as world:
                await world.talk(senders(50, "warm"), 2)
                quiet = await bystanders_p99_ms(world)
                async with meanwhile(nuisance(world)):
                    await asyncio.sleep(2)
                    loud = await bystanders_p99_ms(world)
                name = nuisance.__name__
                figures |= {f"{name}_quiet_ms": quiet, f"{name}_ratio": loud / quiet, f"{name}_mb": world.peak_mb()}
    return figures


@on_both_servers
async def bystanders(binary):
    """Others' p99 while one sender floods, sends photos or runs a CPU-bound tool. The model takes 5 ms a chunk."""
    return await beside_nuisances(binary, 0.005)


@on_both_servers
async def bystanders_instant(binary):
    """The same with a model that takes no time, so that all of a turn is natter's and NATS's."""
    return await beside_nuisances(binary, 0)


MEASURES = {one.__name__: one for one in (goodput, backlog, bystanders, bystanders_instant)}
