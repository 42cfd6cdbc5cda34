"""The actors of this replica's partitions: made on first contact, dropped when idle or over the byte budget."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Iterable

from natter.bus.inbox import Delivery
from natter.cluster.router import Router, channel_and_token
from natter.protocol.subjects import RESERVED_PREFIX, from_token, to_token
from natter.runtime.actor import Actor
from natter.runtime.config import SessionSettings
from natter.runtime.replica import Replica

_GRACE_S = 0.5
_WRITE_S = 3.0
_RESERVED_TOKEN = to_token(RESERVED_PREFIX)


class Actors:
    """The `PartitionWorker` of the partitions."""

    def __init__(self, replica: Replica, settings: SessionSettings) -> None:
        self.actors: dict[str, Actor] = {}
        self.size_bytes = 0
        self._replica, self._settings = replica, settings
        self._sizes: dict[Actor, int] = {}
        self._idle_since: collections.OrderedDict[Actor, float] = collections.OrderedDict()
        self._routers: dict[int, Router] = {}
        self._arrivals: dict[int, int] = {}
        self._leaving: set[Actor] = set()
        self._handovers: set[asyncio.Task[None]] = set()
        self._someone_idle = asyncio.Event()
        self._drain_deadline: float | None = None

    def deliver(self, delivery: Delivery) -> None:
        if self._drain_deadline is not None:
            return  # the next owner gets it
        self._arrivals[delivery.partition] = max(delivery.arrived, self._arrivals.get(delivery.partition, 0))
        channel, token = channel_and_token(delivery.subject, self._replica.names)
        if channel != "control" and token and token.startswith(_RESERVED_TOKEN):
            token = None  # the router makes a dead letter of it
        actor = self.actors.get(token or "") or self._new_actor(token, delivery.partition)
        if actor is None:
            self._router(delivery.partition).deliver(delivery)
            return
        self._idle_since.pop(actor, None)
        actor.deliver(delivery)

    def latest_arrival(self, partition: int) -> int:
        """Of the partition's input that has been pulled, in nanoseconds."""
        return self._arrivals.get(partition, 0)

    def oldest_unanswered(self) -> tuple[int, str] | None:
        """Since when pulled input has waited for natter, and whose it is. Input to be routed is nobody's yet."""
        waits = [(actor.unanswered_since, actor.sender_id) for actor in self.actors.values()]
        waits += [(router.oldest_arrival, "") for router in self._routers.values()]
        return min(((since, sender_id) for since, sender_id in waits if since), default=None)

    async def keep_room(self) -> None:
        """Sees to the storage reserve, and lets deletions go first when even that is used up."""
        storage = self._replica.storage
        while True:
            await storage.wait_to_look()
            await storage.look()
            if storage.is_exhausted:
                for actor in self.actors.values():
                    if not actor.is_idle:
                        actor.erase_for_room()

    def drop(self, partition: int) -> None:
        for actor in self._take_out(partition):
            actor.abandon()

    async def hand_over(self, partition: int) -> None:
        """A slow step does not hold the partition back: its session stays here, and only that sender waits."""
        actors = self._take_out(partition)
        self._leaving.update(actors)
        for actor in actors:
            actor.suspend()
        await self._until_idle(actors, _GRACE_S)
        slow, seconds = [actor for actor in actors if not actor.is_idle], self._time_to_finish()
        for actor in actors:
            if actor.is_idle:
                actor.evict("moved")
                self._leaving.discard(actor)  # a drain may have seen it off already
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WRITE_S):
                await asyncio.gather(*(actor.finish_step(seconds + _WRITE_S) for actor in slow))
        if slow:
            handover = asyncio.create_task(self._finish(slow, seconds))
            self._handovers.add(handover)
            handover.add_done_callback(self._handovers.discard)

    def on_takeover(self) -> None:
        self._replica.metrics.takeovers.inc()

    def drop_idle(self) -> None:
        cutoff = time.monotonic() - self._settings.idle_timeout_s
        while self._idle_since and next(iter(self._idle_since.values())) <= cutoff:
            self._forget(next(iter(self._idle_since))).evict("idle")

    async def drain(self, seconds: float) -> None:
        """Lets the steps under way finish, for at most so long."""
        self._drain_deadline = time.monotonic() + seconds
        actors = [*self.actors.values(), *self._leaving]
        for actor in actors:
            actor.suspend()
        await self._finish(actors, seconds)
        for actor in list(self.actors.values()):
            self._forget(actor).evict("moved")

    def close(self) -> None:
        for handover in self._handovers:
            handover.cancel()
        for router in self._routers.values():
            router.close()
        for actor in (*self.actors.values(), *self._leaving):
            actor.abandon()

    def _new_actor(self, token: str | None, partition: int) -> Actor | None:
        """None unless the token is the one canonical way to write a sender's ID."""
        try:
            sender_id = from_token(token or "")
            if to_token(sender_id) != token:
                return None
        except ValueError:
            return None
        actor = self.actors[token] = Actor(self._replica, sender_id, token, partition, self._on_idle)
        return actor

    def _router(self, partition: int) -> Router:
        if partition not in self._routers:
            parts = self._replica
            router = Router(parts.js, parts.names, parts.inbox, parts.outbox, parts.parser, parts.telemetry.count)
            self._routers[partition] = router
        return self._routers[partition]

    def _on_idle(self, actor: Actor) -> None:
        self._someone_idle.set()
        if self.actors.get(actor.token) is not actor:
            return
        size = actor.size_bytes
        self.size_bytes += size - self._sizes.get(actor, 0)
        self._sizes[actor] = size
        if actor.may_leave_memory:
            self._idle_since[actor] = time.monotonic()
        else:
            self._idle_since.pop(actor, None)
        while self.size_bytes > self._settings.cache_bytes and self._idle_since:
            self._forget(next(iter(self._idle_since))).evict("memory")

    def _forget(self, actor: Actor) -> Actor:
        del self.actors[actor.token]
        self._idle_since.pop(actor, None)
        self.size_bytes -= self._sizes.pop(actor, 0)
        return actor

    def _take_out(self, partition: int) -> list[Actor]:
        self._arrivals.pop(partition, None)
        if router := self._routers.pop(partition, None):
            router.close()
        return [self._forget(actor) for actor in list(self.actors.values()) if actor.partition == partition]

    def _time_to_finish(self) -> float:
        if self._drain_deadline is not None:
            return max(0.0, self._drain_deadline - time.monotonic())
        # This process stays, so nothing need be cut short before its own timeout.
        setup = self._replica.setup
        return max([setup.settings.drain_timeout_s, *(tool.timeout_s + 1 for tool in setup.agent.toolbox.tools)])

    async def _finish(self, actors: list[Actor], seconds: float) -> None:
        await self._until_idle(actors, seconds)
        await asyncio.gather(*(actor.release() for actor in actors if not actor.is_idle))
        for actor in self._leaving.intersection(actors):
            actor.abandon()
        self._leaving.difference_update(actors)

    async def _until_idle(self, actors: Iterable[Actor], seconds: float) -> None:
        busy = list(actors)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while busy := [actor for actor in busy if not actor.is_idle]:
                    self._someone_idle.clear()
                    await self._someone_idle.wait()
