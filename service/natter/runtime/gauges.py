"""Keeps the gauges up to date."""

import asyncio
import time
from collections.abc import Callable

from natter.agent.errors import BusError
from natter.bus.backlog import read_backlog
from natter.bus.delivery import InputBudget
from natter.runtime.metrics import Metrics
from natter.runtime.replica import Replica
from natter.runtime.sessions import Sessions

_LAG_EVERY_S = 0.25
_BACKLOG_EVERY_S = 5.0


def export_gauges(replica: Replica, sessions: Sessions, budget: InputBudget, is_ready: Callable[[], bool]) -> None:
    """Those that are read at each scrape."""
    metrics = replica.metrics
    metrics.ready.set_function(is_ready)
    metrics.busy.set_function(lambda: _count_busy(sessions))
    metrics.sessions.set_function(lambda: len(sessions.actors))
    metrics.cache_bytes.set_function(lambda: sessions.size_bytes)
    metrics.input_bytes.set_function(lambda: budget.held_bytes)
    metrics.running_bytes.set_function(lambda: replica.admission.running_bytes)
    metrics.waiting.set_function(lambda: replica.admission.waiting)
    metrics.owned.set_function(lambda: replica.ownership.owned)


def _count_busy(sessions: Sessions) -> int:
    """More replicas would not help a session that waits for a person."""
    working = (actor.conversation for actor in sessions.actors.values() if not actor.is_idle)
    runs = (conversation.session.state.run if conversation else None for conversation in working)
    return sum(not (run and run.asked) for run in runs)


async def watch_loop_lag(metrics: Metrics) -> None:
    while True:
        due = time.monotonic() + _LAG_EVERY_S
        await asyncio.sleep(_LAG_EVERY_S)
        metrics.loop_lag.observe(max(0.0, time.monotonic() - due))


async def watch_backlog(replica: Replica) -> None:
    """Every replica reports on all partitions, since one that nobody serves has no owner to report it."""
    while True:
        await asyncio.sleep(_BACKLOG_EVERY_S)
        try:
            await sample_backlog(replica)
        except BusError:
            replica.metrics.forget_backlog()


async def sample_backlog(replica: Replica) -> None:
    js, names, metrics, ownership = replica.js, replica.names, replica.metrics, replica.ownership
    partitions = replica.inbox.numbers
    live = {claim.partition: claim for claim in ownership.claims if claim.replica in ownership.members.alive}
    metrics.partitions.set(len(partitions))
    metrics.unserved.set(len(partitions) - len(live))
    unanswered = (await js.info(names.inbox_stream)).state.messages
    backlogs = [await read_backlog(js, names, replica.inbox, one, live.get(one)) for one in partitions if unanswered]
    metrics.unanswered.set(unanswered)
    metrics.backlog.set(sum(backlog.waiting for backlog in backlogs))
    metrics.backlog_age.set(max((backlog.oldest_s for backlog in backlogs), default=0))
