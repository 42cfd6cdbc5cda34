"""A deployment as NATS sees it. No replica is asked, so this also works when none is running."""

import asyncio
import time
from typing import Literal

from msgspec import Struct

from natter.bus.backlog import read_backlog
from natter.bus.consumers import read_claims
from natter.bus.jetstream import JetStream
from natter.bus.membership import Members, read_members, read_unanswered_since
from natter.bus.storage import is_reserve_spent, read_usage
from natter.bus.streams import read_inbox
from natter.bus.subjects import Names

ReplicaState = Literal["serving", "draining", "gone"]
StorageState = Literal["ok", "nearly_full", "full"]


class ReplicaStatus(Struct):
    """One that is `gone` has stopped beating, and still has partitions to be taken from it."""

    name: str
    state: ReplicaState
    partitions: list[int]


class PartitionStatus(Struct):
    """`routes` is the subject of a routing partition. The counts are those of `Backlog`."""

    number: int
    owner: str | None
    waiting: int
    in_progress: int
    oldest_s: float
    routes: str | None


class Status(Struct):
    """`oldest_unanswered_s` is of all input, pulled or not, but for what waits for an approval."""

    replicas: list[ReplicaStatus]
    partitions: list[PartitionStatus]
    inbox_messages: int
    inbox_bytes: int
    inbox_max_bytes: int
    dead_letters: int
    oldest_unanswered_s: float = 0.0
    storage: StorageState = "ok"
    storage_used_bytes: int = 0
    storage_limit_bytes: int | None = None


async def read_status(js: JetStream, names: Names) -> Status:
    inbox = await read_inbox(js, names)
    claims, members = await read_claims(js, names), await read_members(js, names)
    live = {claim.partition: claim for claim in claims if claim.replica in members.alive}

    async def partition(number: int) -> PartitionStatus:
        claim, routes = live.get(number), inbox.subject_of(number, names) if number >= inbox.partitions else None
        backlog = await read_backlog(js, names, inbox, number, claim)
        owner = claim.replica if claim else None
        return PartitionStatus(number, owner, backlog.waiting, backlog.in_progress, round(backlog.oldest_s, 1), routes)

    replicas = [
        ReplicaStatus(name, _state(name, members), sorted(one.partition for one in claims if one.replica == name))
        for name in sorted(members.alive | {claim.replica for claim in claims})
    ]
    partitions = await asyncio.gather(*map(partition, inbox.numbers))
    stream, dead = await js.info(names.inbox_stream), await js.info(names.dead_stream)
    used = stream.state
    since, usage = await read_unanswered_since(js, names), await read_usage(js, names)
    return Status(
        replicas,
        partitions,
        used.messages,
        used.bytes,
        stream.config["max_bytes"],
        dead.state.messages,
        max(0.0, round(time.time() - since, 1) if since else 0.0, *(one.oldest_s for one in partitions)),
        "full" if await is_reserve_spent(js, names) else "nearly_full" if usage.is_nearly_full else "ok",
        usage.used_bytes,
        usage.limit_bytes,
    )


def _state(name: str, members: Members) -> ReplicaState:
    return "draining" if name in members.leaving else "serving" if name in members.alive else "gone"
