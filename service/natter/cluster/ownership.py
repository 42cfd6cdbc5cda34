"""Takes, keeps and hands over partitions, by comparing on every tick what the server says with what should be.

A work queue allows one consumer for each partition, so having that consumer is owning the partition.
"""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, Protocol

import structlog
from msgspec import Struct

from natter.agent.errors import BusError, JetStreamError
from natter.bus.inbox import Delivery, InputBudget, PartitionConsumer
from natter.bus.jetstream import CONSUMER_NOT_FOUND, JetStream, Response
from natter.bus.streams import MEMBER_TTL_S, Inbox
from natter.cluster.membership import Members, Membership, read_members
from natter.protocol.subjects import Names

log = structlog.get_logger()

_NAME = re.compile(r"(\d+)_([A-Za-z0-9-]+)_\d+")
_ACK_WAIT_NS = 60_000_000_000
_TICK_S = 0.5


class Claim(Struct, frozen=True, order=True):
    consumer: str
    partition: int
    replica: str


class _Names(Response):
    consumers: list[str] | None = None


def consumer_name(partition: int, replica: str, serial: int) -> str:
    """Never used twice, so deleting by name cannot hit a successor."""
    return f"{partition}_{replica}_{serial}"


async def read_claims(js: JetStream, names: Names) -> list[Claim]:
    listed = await js.call(f"CONSUMER.NAMES.{names.inbox_stream}", {}, _Names)
    matches = (_NAME.fullmatch(name) for name in listed.consumers or ())
    return sorted(Claim(match[0], int(match[1]), match[2]) for match in matches if match)


async def create_consumer(js: JetStream, names: Names, name: str, subject: str) -> None:
    # Input that is still being worked on comes again after `ack_wait` and is recognised, so it needs no heartbeats.
    config: dict[str, Any] = {"durable_name": name, "ack_policy": "explicit", "ack_wait": _ACK_WAIT_NS}
    config |= {"max_ack_pending": -1, "deliver_policy": "all", "filter_subject": subject}
    stream = names.inbox_stream
    await js.call(f"CONSUMER.CREATE.{stream}.{name}", {"stream_name": stream, "config": config}, Response)


async def delete_consumer(js: JetStream, names: Names, name: str) -> None:
    try:
        await js.call(f"CONSUMER.DELETE.{names.inbox_stream}.{name}", None, Response)
    except JetStreamError as error:
        if error.number != CONSUMER_NOT_FOUND:
            raise


def assign(partitions: range, members: Collection[str], owners: Mapping[int, str]) -> dict[int, str]:
    """Shares differ by at most one, and no partition moves unless that requires it."""
    if not members:
        return {}
    owned = {member: [number for number in partitions if owners.get(number) == member] for member in members}
    share, spare = divmod(len(partitions), len(members))
    ranked = sorted(members, key=lambda member: (-len(owned[member]), member))
    quotas = {member: share + (rank < spare) for rank, member in enumerate(ranked)}
    target = {number: member for member in members for number in owned[member][: quotas[member]]}
    free = (number for number in partitions if number not in target)
    vacancies = (member for member in sorted(members) for _ in range(quotas[member] - len(owned[member])))
    return target | dict(zip(free, vacancies, strict=True))


class PartitionWorker(Protocol):
    """What works on the partitions that this replica owns."""

    def deliver(self, delivery: Delivery) -> None: ...

    def drop(self, partition: int) -> None:
        """Another replica has it: stop at once, and write nothing more."""

    async def hand_over(self, partition: int) -> None:
        """Returns within a few seconds, when the next owner may start."""

    def on_takeover(self) -> None: ...


class Ownership:
    def __init__(self, js: JetStream, names: Names, replica: str, budget: InputBudget) -> None:
        self.membership = Membership(js, names, replica)
        self.members = Members()
        self.claims: list[Claim] = []
        self.surveyed_at = float("-inf")
        self._js, self._names, self._replica, self._budget = js, names, replica, budget
        self._feeds: dict[int, PartitionConsumer | None] = {}
        """The partitions being served. None while one is between two consumers of this replica."""
        self._moves: dict[int, asyncio.Task[None]] = {}
        self._seen_at: dict[str, float] = {}
        self._serials = itertools.count()
        self._surveyed = asyncio.Event()
        self._is_leaving = False
        self._news = asyncio.Event()
        self.membership.on_return = self.look_again

    @property
    def owned(self) -> int:
        return len(self._feeds)

    def owns(self, partition: int) -> bool:
        return partition in self._feeds and self.has_lease and not self._is_leaving

    def consumer_of(self, partition: int) -> str | None:
        """While this replica owns the partition. It changes whenever another may have had it."""
        feed = self._feeds.get(partition)
        return feed.consumer if feed and self.owns(partition) else None

    def serves(self, partition: int) -> bool:
        """Like `owns`, but also without a lease, which cannot be renewed in a full store."""
        feed = self._feeds.get(partition)
        return feed is not None and not feed.is_broken and not self._is_leaving

    @property
    def has_lease(self) -> bool:
        """True while no other replica can have taken a partition from this one unnoticed."""
        membership = self.membership
        return membership.is_alive and self.surveyed_at >= membership.steady_since and self._js.connection.is_connected

    async def wait_for_lease(self) -> bool:
        """Says whether it had to wait. A lost partition's work is cancelled before this returns."""
        waited = False
        while not self.has_lease:
            waited = True
            await self._surveyed.wait()
        return waited

    async def tick(self, inbox: Inbox, worker: PartitionWorker) -> None:
        """Raises `BusError` if the server cannot be asked."""
        # What the survey says about a partition that is moving meanwhile may be out of date.
        self._moves = {number: move for number, move in self._moves.items() if not move.done()}
        started_at = time.monotonic()
        self._news.clear()
        self.claims = await read_claims(self._js, self._names)  # first: an owner has its key before its consumer
        self.members = await read_members(self._js, self._names, self.members)
        self._note_sightings(started_at)
        owners = {claim.partition: claim.replica for claim in reversed(self.claims) if not self._is_dead(claim.replica)}
        serving = self.members.serving - ({self._replica} if self._is_leaving else set())
        # The routing partitions carry less, so they are shared out apart from the senders'.
        senders, routing = inbox.numbers[: inbox.partitions], inbox.numbers[inbox.partitions :]
        target = assign(senders, serving, owners) | assign(routing, serving, owners)
        for number in inbox.numbers:
            if number not in self._moves and (move := self._plan(number, target.get(number), inbox, worker)):
                self._moves[number] = asyncio.create_task(self._carry_out(number, move))
        self.surveyed_at = started_at
        self._surveyed.set()
        self._surveyed = asyncio.Event()

    async def settle(self) -> None:
        """Waits for the next tick. Right after a move it comes early, as one move often leads to another."""
        if self._moves:
            await asyncio.wait(self._moves.values(), timeout=_TICK_S)
        await asyncio.sleep(_TICK_S / 10)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TICK_S / 10 if self._moves else _TICK_S * 0.9):
                await self._news.wait()

    def look_again(self) -> None:
        """Brings the next tick forward."""
        self._news.set()

    async def start_leaving(self) -> None:
        """Takes no more input. Partitions go as soon as there is a replica to take them."""
        self._is_leaving = True
        await self._stop_feeds()
        await self.membership.announce_leaving()

    async def leave(self) -> None:
        """Call it once ticks and beats have stopped."""
        await self.close()
        with contextlib.suppress(BusError):
            await self._js.connection.flush()
            claims = await read_claims(self._js, self._names)
            await asyncio.gather(*(self._delete(claim) for claim in claims if claim.replica == self._replica))
        await self.membership.leave()

    async def close(self) -> None:
        for move in self._moves.values():
            move.cancel()
        await self._stop_feeds()

    async def _stop_feeds(self) -> None:
        for feed in list(self._feeds.values()):
            if feed:
                await feed.stop()

    def _plan(
        self, number: int, target: str | None, inbox: Inbox, worker: PartitionWorker
    ) -> Coroutine[Any, Any, None] | None:
        claims = [claim for claim in self.claims if claim.partition == number]
        standing = [claim for claim in claims if claim.replica == self._replica or not self._is_dead(claim.replica)]
        rival = bool(standing) and standing[0].replica != self._replica
        feed, own = self._feeds.get(number), [claim for claim in claims if claim.replica == self._replica]
        if number in self._feeds and (rival or (feed and feed.consumer not in [claim.consumer for claim in own])):
            log.warning("partition_lost", partition=number)
            del self._feeds[number]
            worker.drop(number)
            return self._discard(feed, own)
        if feed:
            feed.check()
        if not self.membership.is_alive or self._replica not in self.members.alive:
            return None
        if number in self._feeds and target not in (None, self._replica) and (self._is_leaving or self.is_steady):
            return self._hand_over(number, own, worker)
        if number in self._feeds:
            return (
                None if self._is_leaving or (feed and not feed.is_broken) else self._take(number, claims, inbox, worker)
            )
        if target == self._replica and not rival:
            return self._take(number, claims, inbox, worker)
        return self._discard(None, own) if own else None

    async def _carry_out(self, number: int, move: Coroutine[Any, Any, None]) -> None:
        try:
            await move
        except BusError as error:
            log.warning("partition_move_failed", partition=number, error=str(error))
        except Exception:
            log.exception("partition_move_failed", partition=number)

    async def _take(self, number: int, stale: list[Claim], inbox: Inbox, worker: PartitionWorker) -> None:
        """Also replaces this replica's own broken consumer, while its sessions go on."""
        old = self._feeds.get(number)
        if old:
            log.warning("partition_restarted", partition=number)
            self._feeds[number] = None
        await self._discard(old, stale)
        name = consumer_name(number, self._replica, next(self._serials))
        await create_consumer(self._js, self._names, name, inbox.subject_of(number, self._names))
        feed = self._feeds[number] = PartitionConsumer(
            self._js.connection, self._names, number, name, self._budget, worker.deliver
        )
        if dead := [claim.replica for claim in stale if claim.replica != self._replica]:
            log.info("partition_taken_over", partition=number, previous_owner=dead[0])
            worker.on_takeover()
        if not self._is_leaving:
            await feed.start()

    async def _hand_over(self, number: int, own: list[Claim], worker: PartitionWorker) -> None:
        await self._discard(self._feeds[number], [])
        await worker.hand_over(number)
        del self._feeds[number]
        await self._js.connection.flush()
        await self._discard(None, own)

    async def _discard(self, feed: PartitionConsumer | None, claims: list[Claim]) -> None:
        if feed:
            await feed.stop()
        for claim in claims:
            await self._delete(claim)

    async def _delete(self, claim: Claim) -> None:
        await delete_consumer(self._js, self._names, claim.consumer)

    @property
    def is_steady(self) -> bool:
        return self.membership.is_alive and time.monotonic() - self.membership.steady_since > MEMBER_TTL_S

    def _note_sightings(self, at: float) -> None:
        owners = {claim.replica for claim in self.claims}
        self._seen_at = {name: seen for name, seen in self._seen_at.items() if name in owners}
        self._seen_at |= dict.fromkeys(self.members.alive, at)

    def _is_dead(self, replica: str) -> bool:
        """After an outage every key has expired. A missing one counts only if it went missing since, or stays so."""
        if replica in self.members.alive:
            return False
        return self.is_steady or self._seen_at.get(replica, float("-inf")) >= self.membership.steady_since
