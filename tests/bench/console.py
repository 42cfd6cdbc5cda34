"""Whether the operators' lists slow down as senders are added."""

import statistics
import time

import msgspec

from natter.agent.text import timestamp
from natter.bus.jetstream import JetStream
from natter.protocol.responses import PendingApproval
from natter.protocol.subjects import Names
from natter.reports.conversations import Conversation
from natter.reports.waiting import WaitingThread
from tests.bench.gateway import gateway_world
from tests.bench.waiting import stored
from tests.bench.world import senders

FEW, MANY = 100, 100_000
RARE = 25
REQUESTS = 15
LISTS = {
    "inbox": ("inbox", "threads", 20),
    "conversations": ("conversations", "conversations", 20),
    "one_senders": ("conversations?sender=s50", "conversations", 1),
    "errors": ("conversations?flag=error", "conversations", 20),
    "feedback": ("conversations?flag=feedback", "conversations", 20),
    "timeline": ("senders/s50/threads/default/timeline", "steps", 5),
    "status": ("status", "replicas", 1),
    "dead_letters": ("dead-letters", "letters", 20),
    "usage": ("usage", "rows", None),
}
_NAMES = Names()


def waiting_thread(sender):
    approval = PendingApproval("c", "tool0", {"value": "Turin"}, timestamp(), operator=True)
    return WaitingThread(sender, "default", [approval], [], paused=False, unanswered=False)


async def store(js, number, messages):
    """Every hundredth sender's wait for their receipts, since a stream drops what it cannot keep up with."""
    for subject, message in messages:
        data = message if isinstance(message, bytes) else msgspec.json.encode(message)
        if number % 100 == 99:
            await js.publish(subject, data, timeout_s=30)
        else:
            js.connection.publish(subject, data)


async def fill_inbox(world, count):
    js = JetStream(world.connection)
    for number, sender in enumerate(senders(count)):
        await store(js, number, [(_NAMES.flag("waiting", f"{sender}.default"), waiting_thread(sender))])


async def fill(world, count):
    """Copies a standard turn's journal to each sender. The rare ones are spread out, which makes them hard to find."""
    js, now = JetStream(world.connection), timestamp()
    await world.turn("first")
    records = await stored(js, _NAMES.journal_stream, _NAMES.journal("first"))
    for number, sender in enumerate(senders(count)):
        flag, tokens = Conversation(sender, "default", now, "It went wrong."), f"{sender}.default"
        listed = {_NAMES.flag("error", tokens): flag}
        listed[_NAMES.dead(sender)] = {"reason": "it went wrong", "subject": _NAMES.chat(sender), "timestamp": now}
        if number % (count // RARE) == 0:
            listed[_NAMES.flag("feedback", tokens)] = flag
            listed[_NAMES.flag("waiting", tokens)] = waiting_thread(sender)
        await store(js, number, [*((_NAMES.journal(sender), one.data) for one in records), *listed.items()])
    assert (await js.info(_NAMES.dead_stream)).state.messages == count
    assert (await js.info(_NAMES.journal_stream)).state.messages >= count * len(records)


async def open_ms(door, token, path, key, rows):
    began = time.perf_counter()
    answer = await door.request("GET", f"/v1/admin/{path}", token=token)
    took_ms = (time.perf_counter() - began) * 1000
    assert answer.status == 200 and rows in (None, len(answer.body[key])), answer.body
    return took_ms


async def console_lists():
    """The first page of each list, with 100 and with 100,000 senders in turn. Medians, and the very first request."""
    async with gateway_world(0) as (small, few, _), gateway_world(0) as (large, many, _):
        await fill(small, FEW)
        await fill(large, MANY)
        figures = {}
        for name, request in LISTS.items():
            figures |= await compare(name, request, few, many)
        await fill_inbox(small, FEW)
        await fill_inbox(large, MANY)
        return figures | await compare("full_inbox", LISTS["inbox"], few, many)


async def compare(name, request, *doors):
    logins = [(door, door.token("desk", scope="natter:operate")) for door in doors]
    pairs = [[await open_ms(*login, *request) for login in logins] for _ in range(REQUESTS)]
    few_ms, many_ms = map(statistics.median, zip(*pairs, strict=True))
    return {f"{name}_ms": many_ms, f"{name}_times": many_ms / few_ms, f"{name}_first_ms": pairs[0][1]}


MEASURES = {"console_lists": console_lists}
