"""natter beside peers that also store every step: CPU, bytes, latency under load, and recovery."""

import asyncio
import collections
import contextlib
import itertools
import json
import math
import random
import signal
import statistics
import subprocess
import sys
import time

import uvloop

from tests.bench.durable_report import report
from tests.bench.durable_systems import SYSTEMS
from tests.bench.peer_runner import CACHE, HERE, python_with
from tests.bench.world import model_server

SENDERS, TURNS = 100, 5
WARM_UP_S = 2
FIRST_RATE, LAST_RATE = 5, 5120
KEEPS_UP_S = 0.5
"""A system keeps up with a load while its p99 is below this."""
INTERRUPTED = 10
STALL_S = 1.5
_numbers = itertools.count()


def run(rounds, seconds, chart):
    print(f"\ndurable: {__doc__}\n", flush=True)
    plot = chart and [python_with("plot", "matplotlib"), HERE / "durable_plot.py", CACHE / "durable.json", chart]
    began = time.monotonic()
    with model_server() as url:
        figures = uvloop.run(measure(url, rounds, seconds))
    (CACHE / "durable.json").write_text(json.dumps(figures))
    print(report(figures))
    print(f"\nRounds: {rounds}. Each load was offered for {seconds:g} s. It took {time.monotonic() - began:.0f} s.")
    if plot:
        subprocess.run(plot, check=True)


async def measure(url, rounds, seconds):
    """The systems take turns within each round, since the machine's speed drifts."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)  # stops the stores
    figures = {system.name: collections.defaultdict(list) for system in SYSTEMS}
    async with running(url, syncs=False) as systems:
        empty = {system: await system.stored() for system in systems}
        for system in systems:
            await talk(system, 20, TURNS, WARM_UP_S)
        for _, system in itertools.product(range(rounds), systems):
            for key, value in (await cost(system, TURNS, seconds)).items():
                figures[system.name][key].append(value)
        for system in systems:
            own = figures[system.name]
            own["version"], own["loads"] = system.version, await loads(system, seconds)
            own["keeps_up"] = [max((one["rate"] for one in own["loads"] if one["keeps_up"]), default=0)]
            for key, size in (await system.stored()).items():
                own[f"{key}_kb"] = [(size - empty[system][key]) / system.calls / 1000]
        for _, system in itertools.product(range(rounds), systems):
            figures[system.name]["restart_s"].append(await recovery(system))
            if system.can_have_spare:
                await system.add_spare()
                figures[system.name]["spare_s"].append(await recovery(system))
    async with running(url, syncs=True) as systems:
        for system in systems:
            await talk(system, 10, 2, 0)
            figures[system.name]["synced_rate"].append((await cost(system, 2, seconds))["rate"])
    return figures


@contextlib.asynccontextmanager
async def running(url, syncs):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(system(url, syncs)) for system in SYSTEMS]


def new_sender():
    return f"s{next(_numbers)}"


def note(system, step):
    print(f"{time.strftime('%X')} {system.name}: {step}", file=sys.stderr, flush=True)


async def talk(system, senders, turns, seconds):
    """That many conversations at once, and again with new senders until the time is up. Returns the number of turns."""

    async def conversation(sender):
        for _ in range(turns):
            await system.turn(sender)

    count, calls, end = 0, system.calls, time.monotonic() + seconds
    while not count or time.monotonic() < end:
        await asyncio.gather(*(conversation(new_sender()) for _ in range(senders)))
        count += senders * turns
    assert system.calls - calls == count, f"{system.name} made {system.calls - calls} tool calls in {count} turns"
    return count


async def cost(system, turns, seconds):
    note(system, f"{SENDERS} senders")
    before, began = system.cpu_seconds(), time.monotonic()
    count = await talk(system, SENDERS, turns, seconds)
    own, store = ((now - then) / count * 1000 for then, now in zip(before, system.cpu_seconds(), strict=True))
    return {"cpu_ms": own + store, "store_ms": store, "rate": count / (time.monotonic() - began)}


async def loads(system, seconds):
    """Doubles the load until the system does not keep up, and then tries halfway back."""
    idle, steps = collections.deque(), []
    while not steps or (steps[-1]["keeps_up"] and steps[-1]["rate"] < LAST_RATE):
        steps.append(await offer(system, FIRST_RATE * 2 ** len(steps), seconds, idle))
    if len(steps) > 1:
        steps.insert(-1, await offer(system, steps[-1]["rate"] * 3 // 4, seconds, idle))
    return steps


async def offer(system, rate, seconds, idle):
    """Messages come at random times, answered or not. Latency counts from when each was due, so lag hides nothing."""

    async def timed(due):
        sender, left = idle.popleft() if idle else (new_sender(), TURNS)
        await system.turn(sender)
        latencies.append(time.perf_counter() - due)
        if left > 1:
            idle.append((sender, left - 1))

    note(system, f"{rate} turns a second")
    chance, latencies, began = random.Random(rate), [], time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for sent, offset in enumerate(sorted(chance.uniform(0, seconds) for _ in range(math.ceil(rate * seconds)))):
            if sent - len(latencies) > 2 * KEEPS_UP_S * rate:  # it has fallen behind for good
                break
            while (early := began + offset - time.perf_counter()) > 0:  # the loop's timers are coarse
                await asyncio.sleep(early if early > 0.001 else 0)
            tasks.create_task(timed(began + offset))
            await asyncio.sleep(0)
    p50, p99 = statistics.median(latencies), sorted(latencies)[math.ceil(len(latencies) * 0.99) - 1]
    return {"rate": rate, "p50_ms": p50 * 1000, "p99_ms": p99 * 1000, "keeps_up": p99 < KEEPS_UP_S}


async def recovery(system):
    """Seconds from SIGKILL, in the middle of their answers, until all the turns are answered."""
    note(system, "a kill")
    senders = [new_sender() for _ in range(INTERRUPTED * system.serving)]
    await asyncio.gather(*(system.turn(sender) for sender in senders))
    turns = [asyncio.create_task(system.turn(sender, f"stall-{next(_numbers)}")) for sender in senders]
    await asyncio.sleep(STALL_S)
    assert not any(turn.done() for turn in turns)
    calls, killed_at = system.calls, time.perf_counter()
    await system.kill_and_replace()
    await asyncio.gather(*turns)
    assert system.calls == calls, f"{system.name} called a tool after the kill"
    return time.perf_counter() - killed_at
