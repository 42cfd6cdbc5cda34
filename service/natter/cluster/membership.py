"""Which replicas are alive: each refreshes a key that expires in 3 s."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec import Struct

from natter.agent.errors import BusError
from natter.bus.jetstream import JetStream
from natter.bus.storage import is_out_of_storage
from natter.bus.streams import MEMBER_TTL_S
from natter.protocol.subjects import Names

_BEAT_S = 0.5
_LEASE_S = MEMBER_TTL_S - 0.25
_UNSTEADY_GAP_S = MEMBER_TTL_S / 2
_FORMAT = "format2"
"""A later format adds a key of its own, and keeps this one."""
_UNANSWERED = "unanswered-"


class Members(Struct, frozen=True):
    """`leaving` replicas are alive, and still finishing their work, but take no partitions."""

    alive: frozenset[str] = frozenset()
    leaving: frozenset[str] = frozenset()
    older: frozenset[str] = frozenset()
    """Those that do not say that they read this version's format."""
    present: frozenset[str] = frozenset()
    """Those that subscribe to their presence subject."""

    @property
    def serving(self) -> frozenset[str]:
        return self.alive - self.leaving


async def read_members(js: JetStream, names: Names, before: Members | None = None) -> Members:
    """`before` bridges the moment in which only one of a replica's keys has expired."""
    bucket = names.members_bucket
    keys = [subject.split(".")[-2:] for subject in await js.subjects(f"KV_{bucket}", f"$KV.{bucket}.*.*")]
    alive, leaving, current, present = (
        frozenset(name for kind, name in keys if kind == one) for one in ("alive", "leaving", _FORMAT, "present")
    )
    older = alive - current - (before.alive - before.older if before else frozenset())
    return Members(alive, leaving & alive, older, present & alive)


async def read_unanswered_since(js: JetStream, names: Names) -> int | None:
    """The earliest `Membership.unanswered_since` of any replica. It is read from the names of keys."""
    bucket = names.members_bucket
    kinds = [subject.split(".")[-2] for subject in await js.subjects(f"KV_{bucket}", f"$KV.{bucket}.*.*")]
    times = [kind.removeprefix(_UNANSWERED) for kind in kinds if kind.startswith(_UNANSWERED)]
    return min((int(since) for since in times if since.isdecimal()), default=None)


class Membership:
    def __init__(self, js: JetStream, names: Names, replica: str) -> None:
        self._js, self._bucket, self._replica = js, names.members_bucket, replica
        self._kinds = [_FORMAT, "alive"]
        self._renewed_at, self._renewed_on = -MEMBER_TTL_S, -1
        self.steady_since = float("inf")
        """Since when this replica's beats have come through without a gap, by the monotonic clock."""
        self.unanswered_since: int | None = None
        """Unix time of the oldest input that this replica has left unanswered. The beats pass it on."""
        self.on_no_room: Callable[[BusError], None] = lambda _: None
        self.on_return: Callable[[], None] = lambda: None

    @property
    def is_alive(self) -> bool:
        """Whether every other replica is bound to see this one's key. It may be expelled between two connections."""
        return time.monotonic() - self._renewed_at < _LEASE_S and self._renewed_on == self._js.connection.number

    async def send_heartbeats(self) -> None:
        # Beats overlap, so that one lost answer does not hold up the next.
        async with asyncio.TaskGroup() as beats:
            while True:
                beats.create_task(self.beat())
                await asyncio.sleep(_BEAT_S)

    async def beat(self) -> None:
        sent_at, sent_on = time.monotonic(), self._js.connection.number
        try:
            await asyncio.gather(*(self._js.publish(self._key(kind), b"") for kind in self._kinds))
        except BusError as error:
            if is_out_of_storage(error):
                self.on_no_room(error)
            return
        if self.unanswered_since:
            self._js.connection.notify(self._key(f"{_UNANSWERED}{self.unanswered_since}"))
        if time.monotonic() - self._renewed_at > _UNSTEADY_GAP_S or sent_on > self._renewed_on:
            self.steady_since = time.monotonic()
            self.on_return()
        self._renewed_at, self._renewed_on = max(self._renewed_at, sent_at), max(self._renewed_on, sent_on)

    def announce_presence(self) -> None:
        self._kinds.insert(0, "present")

    async def announce_leaving(self) -> None:
        self._kinds.insert(0, "leaving")
        await self.beat()

    async def leave(self) -> None:
        with contextlib.suppress(BusError):
            await self.expel(self._replica)

    async def expel(self, replica: str) -> None:
        """Its next beat, if there is one, brings it back."""
        await self._js.purge(f"KV_{self._bucket}", f"$KV.{self._bucket}.alive.{replica}")

    def _key(self, kind: str) -> str:
        return f"$KV.{self._bucket}.{kind}.{self._replica}"
