"""A session's journal: the notes that it holds beside the entries, and what a store has to do with them.

These types are stored, so a field is never renamed or removed.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from natter.agent.events import Reply
from natter.agent.messages import ToolMessage
from natter.session.entries import Entry, Stored


class Header(Stored, frozen=True, tag="session"):
    version: int
    id: str
    timestamp: str
    parent_session: str | None
    metadata: dict[str, Any]


class Joined(Stored, frozen=True, tag="joined"):
    """An input is now part of this run. The first one starts it. `arrived` is in nanoseconds."""

    run_id: str
    input_id: str
    arrived: int
    metadata: dict[str, Any] | None = None
    is_command: bool = False
    inherited: dict[str, Any] | None = None
    """For `continue`: the metadata of the messages that it answers."""


class Prepared(Stored, frozen=True, tag="prepared"):
    """The `before_run` hooks have had their say."""

    system_prompt: str | None


class Attempted(Stored, frozen=True, tag="attempted"):
    input_id: str
    replica: str


class CallStarted(Stored, frozen=True, tag="call_started"):
    """Written before a call goes out."""

    call_id: str


class CallFinished(Stored, frozen=True, tag="call_finished"):
    result: ToolMessage


class ApprovalAsked(Stored, frozen=True, tag="approval_asked"):
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires: float
    server: str | None = None
    """Whose tool it is, as another server may come to offer one of that name."""


class ApprovalDecided(Stored, frozen=True, tag="approval_decided"):
    call_id: str
    approved: bool
    reason: str = ""


class Held(Stored, frozen=True, tag="held"):
    """This replica has given up the sender's partition, but is still finishing a step, for at most so long."""

    replica: str
    seconds: float


class Released(Stored, frozen=True, tag="released"):
    """The replica left the run on purpose, so the next attempt does not follow a crash."""


class Replied(Stored, frozen=True, tag="replied"):
    reply: Reply
    arrived: int


class Deleted(Stored, frozen=True, tag="deleted"):
    """All before this is erased. Input from before this inbox sequence and time must not run again."""

    sequence: int
    arrived: int


Note = (
    Header
    | Joined
    | Prepared
    | Attempted
    | CallStarted
    | CallFinished
    | ApprovalAsked
    | ApprovalDecided
    | Held
    | Released
    | Replied
    | Deleted
)
Item = Entry | Note


class Journal(ABC):
    """One session's items, in the order they were appended. Methods raise `StorageError`."""

    position: int = 0
    """Where the journal ended when this object last opened it or wrote to it. Each append adds to it."""

    @abstractmethod
    async def open(self) -> None:
        """Finds the end. A session that does not exist is empty."""

    @abstractmethod
    def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        """What lies past `after`, up to `position`, each batch with its own position."""

    @abstractmethod
    async def append(self, items: Sequence[Item]) -> None:
        """Raises `Fenced` if another writer got there first. If cancelled, it is completed by the next one."""

    @abstractmethod
    async def erase(self, marker: Deleted) -> None:
        """Leaves nothing, or only the marker."""

    async def load_snapshot(self) -> tuple[int, bytes] | None:
        """A position and the state up to it. Snapshots only save time; a journal may keep none."""
        return None

    def wants_snapshot(self, size_bytes: int, *, urgent: bool) -> bool:
        return False

    def save_snapshot(self, state: bytes) -> None:
        raise NotImplementedError
