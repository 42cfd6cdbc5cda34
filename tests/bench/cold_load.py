"""A conversation of 10,000 messages in a 4,000-token window, through the service; then how fast it loads cold.

Run it as `python -m tests.bench.cold_load`. Loads of the long and the short session take turns, so that their ratio
holds on a busy machine. The records since a session's last snapshot count for more than its length, so both go on
for some turns, and are loaded after each.
"""

import asyncio
import statistics
import time

from natter.runtime.config import LogSettings
from natter.runtime.observability.logs import configure_logging
from natter.runtime.store import JetStreamStore
from natter.session.session import Session
from natter.testing import NatsServer
from tests.rig import Rig
from tests.session.talk import is_summary, words

LENGTHS = {"short": 100, "long": 10_000}
WINDOW = 4000
FURTHER_TURNS = 32
LOADS = 5


class Statuses(list):
    async def on_response(self, run, status, headers):
        self.append(status)


async def take_turn(rig, sender, number):
    reply = await rig.api("ask", sender, content=words(40 + number * 37 % 300))
    assert reply["status"] == "ok", reply


async def load_ms(store, sender):
    started = time.perf_counter()
    await Session.load(sender, store.journal(sender))
    return (time.perf_counter() - started) * 1000


async def measure(rig):
    rig.model.context_window = WINDOW
    rig.model.script = lambda request: words(600) if is_summary(request) else words(40)
    statuses, store = Statuses(), JetStreamStore(rig.js, rig.names)
    await rig.start(hooks=[statuses], llm={"context_window": WINDOW}, limits={"messages_per_minute": 1_000_000})
    for sender, length in LENGTHS.items():
        for number in range(length // 2):
            await take_turn(rig, sender, number)
        stats = await rig.api("stats", sender)
        print(f"{sender}: {stats['messages']} messages, {stats['compactions']} compactions")

    times = {sender: [] for sender in LENGTHS}
    for number in range(FURTHER_TURNS):
        for sender, taken in times.items():
            await take_turn(rig, sender, number)
            taken.append(min([await load_ms(store, sender) for _ in range(LOADS)]))
    short, long = (statistics.mean(times[sender]) for sender in LENGTHS)
    refused = sum(status != 200 for status in statuses)
    print(f"model requests: {len(statuses)}, refused: {refused}")
    print(f"cold load: short {short:.2f} ms, long {long:.2f} ms, ratio {long / short:.2f}")
    await rig.js.purge(rig.names.snapshot_stream, rig.names.snapshot("long"))
    print(f"cold load of the long one without its snapshot: {await load_ms(store, 'long'):.0f} ms")
    assert not refused


async def main():
    configure_logging(LogSettings(level="warning"))
    with NatsServer() as server:
        async with Rig(server.url, "bench", watch=False) as rig:
            await measure(rig)


if __name__ == "__main__":
    asyncio.run(main())
