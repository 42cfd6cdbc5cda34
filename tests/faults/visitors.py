"""The part of the chaos traffic that comes through two HTTP gateways, and its audit."""

import asyncio
import collections
import contextlib
import itertools
import random
import time

import aiohttp

from tests.faults.audit import is_turned_away, repeats, stored_replies
from tests.faults.fleet import PATIENCE_S
from tests.gateways.http.door import Door, Provider, free_port

_BROKEN = (aiohttp.ClientError, TimeoutError)


class Visitors:
    """Senders who post one message after another, and follow their events. Each request goes to either gateway."""

    def __init__(self, rig, traffic, seed, count):
        self.senders, self.posted = [f"visitor{number}" for number in range(count)], 0
        self._rig, self._traffic, self._rng = rig, traffic, random.Random(seed)
        self._gateways, self._heard, self._cursors = {}, collections.defaultdict(list), {}
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def start(self):
        if not self.senders:
            return
        provider = await self._stack.enter_async_context(Provider())
        for _ in range(2):
            await self._spawn(await self._stack.enter_async_context(Door(self._rig, provider)), free_port())
        for sender in self.senders:
            self._stack.callback(asyncio.create_task(self._follow(sender)).cancel)
        while len(self._cursors) < len(self.senders):
            await asyncio.sleep(0.1)

    async def kill_gateway(self):
        door = self._rng.choice(list(self._gateways))
        process, port = self._gateways[door]
        process.kill()
        process.wait()
        await self._spawn(door, port)

    async def flow(self, faults):
        async def talk(sender):
            for number in itertools.count():
                await self._post(sender, f"{sender}-{number}")
                if (await asyncio.wait([faults], timeout=self._rng.uniform(0, 1)))[0]:
                    return

        await asyncio.gather(*map(talk, self.senders))

    async def audit(self):
        """Each stream has had the outbox's replies, once and in order. The main audit checks the outbox itself."""
        counts, deadline = collections.Counter(), time.monotonic() + PATIENCE_S
        for sender in self.senders:
            stored = [reply["id"] for reply in await stored_replies(self._rig.js, self._rig.names, sender)]
            while len(heard := self._heard[sender]) < len(stored) and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
            counts.update({"doubled in a stream": repeats(heard), "streams astray": heard != stored})
        return counts

    async def _spawn(self, door, port):
        self._gateways[door] = await door.spawn(port, log={"level": "error"}), port

    def _door(self):
        return self._rng.choice(list(self._gateways))

    async def _post(self, sender, input_id):
        """Sends it again under the same ID until a reply comes. The audit counts one that never does."""
        self._traffic.sent[sender].append(input_id)
        self.posted += 1
        body, deadline = {"id": input_id, "content": f"buy {input_id}"}, time.monotonic() + 2 * PATIENCE_S
        while time.monotonic() < deadline and input_id not in self._traffic.answered:
            self._traffic.copies[input_id] += 1
            with contextlib.suppress(*_BROKEN):
                answer = await self._door().request("POST", "/v1/threads/default/messages", sender, body)
                if "in_reply_to" in answer.body:
                    self._traffic.note(answer.body)
                    await asyncio.sleep(2 if is_turned_away(answer.body) else 0)
                    return
            await asyncio.sleep(0.5)

    async def _follow(self, sender):
        while True:
            with contextlib.suppress(AssertionError, *_BROKEN):  # the former for a gateway that has no NATS
                async with self._door().stream("GET", "/v1/events", sender, cursor=self._cursors.get(sender)) as frames:
                    async for frame in frames:
                        if frame.id:
                            self._cursors[sender] = frame.id
                        if frame.id and frame.data and "in_reply_to" in frame.data:
                            self._heard[sender].append(frame.data["id"])
            await asyncio.sleep(0.2)
