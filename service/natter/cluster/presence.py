"""Finds a replica whose connection has closed, so that nobody waits for its key to expire.

NATS says at once when a subject has no subscriber. Each replica subscribes to its own, and keeps asking after that of
the next one by name. A frozen replica is still subscribed, and is left to its lease. A wrong verdict costs a
takeover and no more, since it is fencing that keeps two owners apart.
"""

import asyncio
import contextlib
import time

import structlog
from nats.aio.msg import Msg

from natter.agent.errors import BusError, NoAnswer, NoResponders
from natter.bus.jetstream import JetStream
from natter.cluster.ownership import Ownership
from natter.protocol.subjects import Names

log = structlog.get_logger()

_PROBE_S = 0.1
_GRACE_S = 0.25  # enough to connect to another server
_LOOK = b"look"


class Presence:
    def __init__(self, js: JetStream, names: Names, replica: str, ownership: Ownership) -> None:
        self._connection, self._names, self._replica, self._ownership = js.connection, names, replica, ownership
        self._expelled: str | None = None
        """Not to be expelled again before it has been heard of: it may be on a server that this one has lost."""

    async def run(self) -> None:
        if not await self._subscribe():
            await asyncio.Event().wait()
        self._ownership.membership.announce_presence()
        while True:
            if watched := self._watched():
                with contextlib.suppress(BusError):
                    await self._watch(watched)
            await asyncio.sleep(_PROBE_S)

    async def _subscribe(self) -> bool:
        """False under permissions from before the subject existed."""
        connection, subject = self._connection, self._names.presence(self._replica)
        await connection.subscribe(subject, self._on_message)
        while True:
            try:
                await connection.request(subject, timeout_s=1, fail_if_refused=True)
            except NoAnswer:
                return True
            except BusError:
                if connection.is_connected:
                    log.warning("presence_unavailable", advice=f"allow {self._names.presence('*')} for quick takeovers")
                    return False
                await asyncio.sleep(1)

    def _watched(self) -> str | None:
        """None for a while after this replica has reconnected, since the others may have had the same outage."""
        ownership = self._ownership
        others = sorted(ownership.members.present - {self._replica})
        is_first_connection = self._connection.number == 0
        if not (others and (ownership.is_steady or (is_first_connection and ownership.has_lease))):
            return None
        return next((name for name in others if name > self._replica), others[0])

    async def _watch(self, replica: str) -> None:
        missing_since = None
        while self._watched() == replica:
            if await self._is_subscribed(replica):
                missing_since = None
                self._expelled = None
            elif missing_since is None:
                missing_since = time.monotonic()
            elif time.monotonic() - missing_since < _GRACE_S or replica == self._expelled:
                await asyncio.sleep(_PROBE_S)
            else:
                await self._expel(replica)

    async def _is_subscribed(self, replica: str) -> bool:
        """Nobody answers, so the timeout sets the pace."""
        try:
            await self._connection.request(self._names.presence(replica), timeout_s=_PROBE_S)
        except NoResponders:
            return False
        except NoAnswer:
            pass
        return True

    async def _expel(self, replica: str) -> None:
        log.info("replica_disconnected", other=replica)
        self._expelled = replica
        await self._ownership.membership.expel(replica)
        for member in self._ownership.members.present:
            self._connection.notify(self._names.presence(member), _LOOK)

    async def _on_message(self, message: Msg) -> None:
        if message.data == _LOOK:
            self._ownership.look_again()
