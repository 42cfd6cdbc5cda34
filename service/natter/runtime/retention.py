"""Sweeps out idle sessions now and then. The replica that owns partition 0 does it."""

import asyncio
import datetime
import functools
from collections.abc import Callable

import structlog

from natter.agent.errors import NatterError
from natter.bus.retention import Sweep
from natter.conversation.audit import audit
from natter.runtime.replica import Replica
from natter.tools.catalogue import erase_files

log = structlog.get_logger()

_LONGEST_INTERVAL_S = 3600
_LOOK_EVERY_S = 10


async def keep_sweeping(replica: Replica, retention_days: float) -> None:
    keep = datetime.timedelta(days=retention_days)
    interval_s = min(max(keep.total_seconds() / 10, 0.1), _LONGEST_INTERVAL_S)
    is_mine = functools.partial(replica.ownership.owns, 0)

    async def erase_workspace(sender_id: str) -> None:
        """The journal is erased by now, so the line is due whatever becomes of the workspace."""
        outcome = "failed"
        try:
            await erase_files(replica.setup.agent.toolbox, sender_id)
            outcome = "ok"
        finally:
            audit("erasure", "retention", outcome, session_id=sender_id)

    def new_sweep() -> Sweep:
        return Sweep(replica.js, replica.names, replica.inbox, keep, is_mine, erase_workspace, replica.index)

    await repeat_sweep(new_sweep, is_mine, interval_s)


async def repeat_sweep(new_sweep: Callable[[], Sweep], is_mine: Callable[[], bool], interval_s: float) -> None:
    while True:
        # Soon after the start, or replicas that never last an hour would never sweep.
        await asyncio.sleep(min(interval_s, _LOOK_EVERY_S))
        if not is_mine():
            continue
        try:
            await new_sweep().run()
        except (NatterError, OSError) as error:
            log.warning("sweep_broke_off", error=str(error))
        await asyncio.sleep(interval_s)
