"""One message from the inbox, until it is acknowledged."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from natter.bus.connection import Connection

_OVERHEAD_BYTES = 16 << 10  # a session, a task and a request come with a sender's first input
_QUEUED_BYTES = 1 << 10


class InputBudget:
    """Counts the bytes of input in memory. Over the limit nothing more is pulled, and the backlog waits in NATS."""

    def __init__(self, limit_bytes: int) -> None:
        self.held_bytes = 0
        self._limit = limit_bytes
        self.has_room = asyncio.Event()
        self.has_room.set()

    @property
    def room_for(self) -> int:
        """About how many more small inputs fit."""
        return (self._limit - self.held_bytes) // _OVERHEAD_BYTES

    def change(self, by_bytes: int) -> None:
        self.held_bytes += by_bytes
        if self.held_bytes < self._limit:
            self.has_room.set()
        else:
            self.has_room.clear()


@dataclass(slots=True, eq=False)
class Delivery:
    """`subject` is the one it was sent to. `arrived` is when the inbox stored it, in nanoseconds."""

    subject: str
    data: bytes
    headers: Mapping[str, str]
    partition: int
    sequence: int
    arrived: int
    ack_subject: str
    budget: InputBudget
    charged: int = 0
    has_data: bool = True

    @property
    def identity(self) -> tuple[int, int]:
        """The same on a redelivery. A sequence alone is used again by a server that has lost its store."""
        return self.sequence, self.arrived

    def drop_data(self) -> None:
        """The inbox keeps it, under `sequence`, until it is acknowledged."""
        self.data, self.has_data = b"", False

    def charge(self, *, is_first: bool = True, extra_bytes: int = 0) -> None:
        """Counts it against the budget. `is_first` says that its sender has no other input here."""
        self._set_charge(len(self.data) + (_OVERHEAD_BYTES if is_first else _QUEUED_BYTES) + extra_bytes)

    def limit_charge(self, most_bytes: int) -> None:
        self._set_charge(min(self.charged, most_bytes))

    def ack(self, connection: Connection) -> None:
        """A lost acknowledgement only brings the input again."""
        connection.notify(self.ack_subject)
        self._set_charge(0)

    def _set_charge(self, size: int) -> None:
        self.budget.change(size - self.charged)
        self.charged = size


@dataclass(slots=True, eq=False, kw_only=True)
class DirectDelivery(Delivery):
    """A command that came past the inbox, and is stored nowhere. `origin` is its key and when it came.

    It stands right after the input that this replica has seen, whose `arrived` it takes. A `delete` thus covers
    that input, and none that is still to be pulled and answered.
    """

    origin: tuple[str, int]

    @property
    def identity(self) -> tuple[int, int]:
        return -1, id(self)

    def drop_data(self) -> None:
        """There is no other copy."""

    def ack(self, connection: Connection) -> None:
        self._set_charge(0)
