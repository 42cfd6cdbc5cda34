"""Keeps the gauges up to date."""

import asyncio
import math
import time
from collections.abc import Callable

import structlog

from natter.agent.errors import BusError
from natter.bus.inbox import InputBudget
from natter.bus.storage import NEARLY_FULL, read_usage
from natter.cluster.status import read_backlog
from natter.runtime.actors import Actors
from natter.runtime.observability.metrics import Metrics
from natter.runtime.replica import Replica

log = structlog.get_logger()

_LAG_EVERY_S = 0.25
_BACKLOG_EVERY_S = 5.0
_WARN_EVERY_S = 60.0
_OVERDUE_S = 600.0

Warnings = dict[str, dict[str, object]]
"""Log events, each with its fields."""


def export_gauges(replica: Replica, sessions: Actors, budget: InputBudget, is_ready: Callable[[], bool]) -> None:
    """Those that are read at each scrape."""
    metrics = replica.metrics
    metrics.ready.set_function(is_ready)
    metrics.busy.set_function(lambda: _count_busy(sessions))
    metrics.sessions.set_function(lambda: sum(max(1, len(one.threads)) for one in sessions.actors.values()))
    metrics.cache_bytes.set_function(lambda: sessions.size_bytes)
    metrics.input_bytes.set_function(lambda: budget.held_bytes)
    metrics.running_bytes.set_function(lambda: replica.admission.running_bytes)
    metrics.waiting.set_function(lambda: replica.admission.waiting)
    metrics.owned.set_function(lambda: replica.ownership.owned)
    metrics.timer_lag.set_function(lambda: replica.timers.lateness_s)
    metrics.storage_full.set_function(lambda: replica.storage.is_full)
    metrics.unanswered_age.set_function(lambda: _oldest_unanswered(sessions)[0])


def _oldest_unanswered(sessions: Actors) -> tuple[float, str | None]:
    oldest = sessions.oldest_unanswered()
    return (max(0.0, time.time() - oldest[0] / 1e9), oldest[1] or None) if oldest else (0.0, None)


def _count_busy(sessions: Actors) -> int:
    """More replicas would not help a session that waits for a person."""
    busy = (actor for actor in sessions.actors.values() if not actor.is_idle)
    return sum(max(1, sum(thread.is_working for thread in actor.threads.values())) for actor in busy)


async def watch_loop_lag(metrics: Metrics) -> None:
    while True:
        due = time.monotonic() + _LAG_EVERY_S
        await asyncio.sleep(_LAG_EVERY_S)
        metrics.loop_lag.observe(max(0.0, time.monotonic() - due))


async def watch_backlog(replica: Replica, sessions: Actors) -> None:
    """Every replica reports on all partitions, since one that nobody serves has no owner to report it."""
    warned_at: dict[str, float] = {}
    while True:
        await asyncio.sleep(_BACKLOG_EVERY_S)
        warnings = sample_unanswered(replica, sessions)
        try:
            warnings = await sample_backlog(replica) | await sample_storage(replica) | warnings
        except BusError:
            replica.metrics.forget_backlog()
        for event, fields in warnings.items():
            if time.monotonic() - warned_at.get(event, -math.inf) >= _WARN_EVERY_S:
                warned_at[event] = time.monotonic()
                log.warning(event, **fields)


def sample_unanswered(replica: Replica, sessions: Actors) -> Warnings:
    """Has the heartbeats tell `natter status` of input that has been here for a while."""
    age_s, sender_id = _oldest_unanswered(sessions)
    replica.ownership.membership.unanswered_since = round(time.time() - age_s) if age_s > _BACKLOG_EVERY_S else None
    return {"input_unanswered": {"age_s": round(age_s), "session_id": sender_id}} if age_s > _OVERDUE_S else {}


async def sample_storage(replica: Replica) -> Warnings:
    """Reads the limits that an account can see."""
    usage = await read_usage(replica.js, replica.names)
    replica.metrics.storage_used.set(usage.used_bytes)
    replica.metrics.storage_limit.set(usage.limit_bytes or math.nan)
    fields: dict[str, object] = {"used_bytes": usage.used_bytes, "limit_bytes": usage.limit_bytes}
    return {"storage_nearly_full": fields} if usage.is_nearly_full else {}


async def sample_backlog(replica: Replica) -> Warnings:
    js, names, metrics, ownership = replica.js, replica.names, replica.metrics, replica.ownership
    partitions = replica.inbox.numbers
    live = {claim.partition: claim for claim in ownership.claims if claim.replica in ownership.members.alive}
    metrics.partitions.set(len(partitions))
    metrics.unserved.set(len(partitions) - len(live))
    inbox = await js.info(names.inbox_stream)
    unanswered, used, limit = inbox.state.messages, inbox.state.bytes, inbox.config["max_bytes"]
    backlogs = [await read_backlog(js, names, replica.inbox, one, live.get(one)) for one in partitions if unanswered]
    metrics.unanswered.set(unanswered)
    metrics.backlog.set(sum(backlog.waiting for backlog in backlogs))
    metrics.backlog_age.set(age_s := max((backlog.oldest_s for backlog in backlogs), default=0))
    metrics.inbox_bytes.set(used)
    metrics.inbox_limit.set(limit if limit > 0 else math.nan)
    warnings: Warnings = {"input_unanswered": {"age_s": round(age_s)}} if age_s > _OVERDUE_S else {}
    if 0 < NEARLY_FULL * limit <= used:
        warnings["inbox_nearly_full"] = {"used_bytes": used, "limit_bytes": limit}
    return warnings
