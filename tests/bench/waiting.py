"""What threads, waiting calls and timers cost those who do not use them, and how listing threads scales."""

import asyncio
import contextlib
import re
import statistics
import subprocess
import tempfile
import time

import msgspec

from natter.agent.text import timestamp
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream
from natter.cluster.timers import timer_subject
from natter.protocol.responses import ThreadSummary
from natter.protocol.subjects import Names, SessionId
from tests.bench.measures import warmed_up
from tests.bench.world import HERE, World, model_server, senders, tool_definition
from tests.faults.audit import stored
from tests.faults.fleet import sender_in
from tests.rig import until

WAITING = 100_000
BEFORE_THREADS = "2b5b8a8^"

_NAMES = Names()
_PARTITIONS = 16
_IN_FLIGHT = 2000
_DAY_S = 86400


async def waiting():
    """Two replicas with 100,000 waiting approvals and a timer for each, against two with none."""
    with model_server() as url:
        async with contextlib.AsyncExitStack() as stack:
            worlds = {name: World(url, 2, TOOLS__OPERATOR_APPROVAL="crunch") for name in ("none", "full")}
            for world in worlds.values():
                world.tools[-1] = tool_definition(9) | {"name": "crunch"}
                await stack.enter_async_context(world)
            call_id = await park_in_bulk(worlds["full"], WAITING)
            figures = await compare("start_s", start_s, worlds, 3)
            for world in worlds.values():
                await warmed_up(world)
            figures |= await compare("latency_ms", latency_ms, worlds, 40)
            figures |= await compare("memory_mb", lambda world: asyncio.sleep(0, world.peak_mb()), worlds, 1)
            figures |= await compare("takeover_s", takeover_s, worlds, 1)
            figures["latest_timer_s"] = max(await lateness_s(worlds["full"], 200))
            approval = {"type": "approve", "call_id": call_id, "approved": True}
            await woken(worlds["full"], f"parked{WAITING - 1}", approval)
    return figures


async def compare(key, measure, worlds, times):
    """The worlds take turns, so that a change in the machine's speed hits both."""
    samples = [[await measure(world) for world in worlds.values()] for _ in range(times)]
    medians = [statistics.median(column) for column in zip(*samples, strict=True)]
    ratio = statistics.median(second / first for first, second in samples)
    return {f"{name}_{key}": median for name, median in zip(worlds, medians, strict=True)} | {
        f"{key.rpartition('_')[0]}_ratio": ratio
    }


async def park_in_bulk(world, count):
    """Parks one real session, and stores copies of it that expire over the next 30 days. Returns the call's ID."""
    js, index = JetStream(world.connection), Index(JetStream(world.connection), _NAMES)
    world.send("original", "crunch")
    await until(lambda: index.subjects(_NAMES.index("approvals", ">")))
    await until(lambda: is_empty(js, _NAMES.inbox_stream))
    await world.stop()
    records = [one.data for one in await stored(js, _NAMES.journal_stream, _NAMES.journal("original"))]
    [listed] = await stored(js, _NAMES.index_stream, _NAMES.index("approvals", ">"))
    for number in range(count):
        session, expires = SessionId(f"parked{number}"), time.time() + _DAY_S + 29 * _DAY_S * number / count
        for record in records:
            copy = re.sub(rb'"expires":[\d.]+', b'"expires":%f' % expires, record)
            world.connection.publish(_NAMES.journal(session.token), copy.replace(b"original", session.token.encode()))
        world.connection.publish(_NAMES.index("approvals", session.tokens), listed.data)
        timer = timer_subject(_NAMES, _PARTITIONS, session, expires)
        if number % _IN_FLIGHT and number < count - 1:
            world.connection.publish(timer)
        else:  # a stream drops what it cannot keep up with, so wait for both
            await js.publish(timer, b"", timeout_s=60)
            await until(lambda session=session: js.last(_NAMES.journal_stream, _NAMES.journal(session.token)), 60)
    assert (await js.info(_NAMES.index_stream)).state.messages >= 2 * (count + 1)
    await world.start_and_settle()
    return msgspec.json.decode(listed.data)["approvals"][0]["call_id"]


async def is_empty(js, stream):
    return not (await js.info(stream)).state.messages


async def probe(world):
    """Returns once a sender in each partition has had a turn."""
    stem = f"probe{time.monotonic_ns()}-"
    await asyncio.gather(*(world.turn(sender_in(partition, stem)) for partition in range(_PARTITIONS)))


async def start_s(world):
    await world.stop()
    began = time.monotonic()
    world.start()
    await probe(world)
    seconds = time.monotonic() - began
    await until(world.is_settled, 60)
    return seconds


async def latency_ms(world):
    return statistics.mean(await world.talk(senders(5, f"by{time.monotonic_ns()}-"), 2, at_once=1)) * 1000


async def takeover_s(world):
    world.replicas[0].kill()
    began = time.monotonic()
    await probe(world)
    return time.monotonic() - began


async def lateness_s(world, count):
    """From each schedule's time to the start of its run. They are due over 2 s."""
    due, late = {sender: time.time() + 1.5 + 2 * n / count for n, sender in enumerate(senders(count, "due"))}, []

    async def started(message):
        late.append(time.time() - due[message.subject.split(".")[2]])

    subscription = await world.connection.subscribe(_NAMES.event("*", "agent_start"), started)
    for sender, at in due.items():
        command = {"type": "schedule", "content": "weather?", "at": timestamp(at)}
        world.connection.publish(_NAMES.control(sender), msgspec.json.encode(command))
    await until(lambda: len(late) == count)
    await subscription.unsubscribe()
    return late


async def woken(world, sender, command):
    """Shows that a copy is a session that really waits."""
    replies = await world.connection.client.subscribe(_NAMES.reply(sender))
    world.connection.publish(_NAMES.control(sender), msgspec.json.encode(command))
    while b"word49" not in (await replies.next_msg(20)).data:
        pass


async def threads():
    """The time to list a sender's 10 newest threads, of 10 and of 10,000."""
    with model_server() as url:
        async with World(url) as world:
            index, now = Index(JetStream(world.connection), _NAMES), time.time()
            for count in (10, 10_000):
                listed = [ThreadSummary(f"t{n}", f"Trip {n}", timestamp(now - n), False, False) for n in range(count)]
                assert await ThreadList(index, f"of{count}").rebuild(listed, "", {}, None)

            async def list_ms(sender):
                began = time.perf_counter()
                answer = await world.connection.request(_NAMES.api("threads", sender), b'{"limit": 10}', timeout_s=20)
                assert len(msgspec.json.decode(answer.data)["threads"]) == 10
                return (time.perf_counter() - began) * 1000

            return await compare("list_ms", list_ms, {"of_10": "of10", "of_10000": "of10000"}, 300)


async def unused():
    """CPU a standard turn, against the last commit that had no threads. It needs the repository's history."""
    with model_server() as url, tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", BEFORE_THREADS, "service"], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        async with World(url, source=f"{folder}/service") as before, World(url) as now:
            worlds = {"before": await warmed_up(before), "now": await warmed_up(now)}
            assert "INDEX" not in str(await before.connection.client.jetstream().streams_info())

            async def cpu_ms(world):
                return (await world.measure(senders(100, f"s{time.monotonic_ns()}-"), 3))["cpu_ms"]

            return await compare("cpu_ms", cpu_ms, worlds, 6)


MEASURES = {one.__name__: one for one in (waiting, threads, unused)}
