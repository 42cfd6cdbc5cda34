"""A deployment and its backlog as NATS sees them. No replica is asked, so this also works when none is running."""

import asyncio
import datetime
import time
from typing import Literal

from msgspec import UNSET, Struct, UnsetType, field

from natter.agent.errors import JetStreamError
from natter.bus.index import Index
from natter.bus.jetstream import CONSUMER_NOT_FOUND, JetStream, Response
from natter.bus.storage import is_reserve_spent, read_usage
from natter.bus.streams import Inbox, read_inbox
from natter.cluster.membership import Members, read_members, read_unanswered_since
from natter.cluster.ownership import Claim, read_claims
from natter.cluster.timers import time_of
from natter.cluster.tool_servers import ToolServerStatus
from natter.protocol.subjects import Names

ReplicaState = Literal["serving", "draining", "gone"]
StorageState = Literal["ok", "nearly_full", "full"]

_OVERDUE_S = 120  # those that have fired are removed when their minute is over


class Backlog(Struct, frozen=True):
    """`waiting` has not been pulled; `in_progress` has, and is not answered yet."""

    waiting: int = 0
    in_progress: int = 0
    oldest_s: float = 0.0


class _Delivered(Struct):
    stream_seq: int = 0


class _Consumer(Response):
    delivered: _Delivered = field(default_factory=_Delivered)
    num_pending: int = 0
    num_ack_pending: int = 0


async def read_backlog(js: JetStream, names: Names, inbox: Inbox, partition: int, claim: Claim | None) -> Backlog:
    """`claim` is that of a live owner. What a dead one had pulled is waiting again."""
    subject, stream = inbox.subject_of(partition, names), names.inbox_stream
    consumer = await _consumer(js, stream, claim.consumer) if claim else None
    if consumer is None:
        consumer = _Consumer(num_pending=sum((await js.subjects(stream, subject)).values()))
    if not consumer.num_pending:
        return Backlog(0, consumer.num_ack_pending)
    first = await js.next(stream, subject, consumer.delivered.stream_seq)
    oldest_s = max(0.0, (datetime.datetime.now(datetime.UTC) - first.time).total_seconds()) if first else 0.0
    return Backlog(consumer.num_pending, consumer.num_ack_pending, oldest_s)


async def _consumer(js: JetStream, stream: str, name: str) -> _Consumer | None:
    try:
        return await js.call(f"CONSUMER.INFO.{stream}.{name}", None, _Consumer)
    except JetStreamError as error:
        if error.number == CONSUMER_NOT_FOUND:
            return None
        raise


class ReplicaStatus(Struct):
    """One that is `gone` has stopped beating, and still has partitions to be taken from it."""

    name: str
    state: ReplicaState
    partitions: list[int]
    tool_servers: list[ToolServerStatus] | UnsetType = UNSET


class PartitionStatus(Struct):
    """`routes` is the subject of a routing partition. The counts are those of `Backlog`."""

    number: int
    owner: str | None
    waiting: int
    in_progress: int
    oldest_s: float
    routes: str | None


class IndexStatus(Struct):
    """With a `problem`, nothing is counted. A timer is `overdue` if it is still stored 2 minutes after its time."""

    problem: str | None = None
    sessions_awaiting_approval: int | UnsetType = 0
    timers: int | UnsetType = 0
    timers_overdue: int | UnsetType = 0


async def _read_index(js: JetStream, names: Names, count_waits: bool) -> IndexStatus:
    index = await Index(js, names).check()
    if not count_waits:
        return IndexStatus(index.problem, UNSET, UNSET, UNSET)
    if index.problem:
        return IndexStatus(index.problem)
    now, times = time.time(), [time_of(subject) / 1000 for subject in await index.subjects(names.index("timer", ">"))]
    approvals = await index.subjects(names.index("approvals", ">"))
    return IndexStatus(None, len(approvals), sum(at > now for at in times), sum(at < now - _OVERDUE_S for at in times))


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
    index: IndexStatus = field(default_factory=IndexStatus)
    older_replicas: list[str] = []
    """While there are any, what needs the present format is refused."""


async def read_status(js: JetStream, names: Names, *, count_waits: bool = True) -> Status:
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
        await _read_index(js, names, count_waits),
        sorted(members.older),
    )


def _state(name: str, members: Members) -> ReplicaState:
    return "draining" if name in members.leaving else "serving" if name in members.alive else "gone"
