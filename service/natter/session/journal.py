"""A session's journal: the notes that it holds beside the entries, and what a store has to do with them.

These types are stored, so a field is never renamed or removed.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, get_args

from msgspec.structs import replace

from natter.agent.errors import ErrorCode, Format1Code
from natter.agent.events import Reply
from natter.agent.messages import Usage, has_file
from natter.agent.state import (
    ApprovalAsked,
    ApprovalDecided,
    CallFinished,
    CallLeftOpen,
    CallResumed,
    CallStarted,
    Joined,
    Prepared,
    ResultAwaited,
    ResultDelivered,
    ReturnAddress,
    Stored,
    StoredV2,
    Wait,
)
from natter.agent.text import cut
from natter.session.entries import Entry, RequestInfo


class Header(Stored, frozen=True, tag="session"):
    version: int
    id: str
    timestamp: str
    parent_session: str | None
    metadata: dict[str, Any]


class Attempted(Stored, frozen=True, tag="attempted"):
    input_id: str
    replica: str


class Held(Stored, frozen=True, tag="held"):
    """This replica has given up the sender's partition, but is still finishing a step, for at most so long."""

    replica: str
    seconds: float


class Released(Stored, frozen=True, tag="released"):
    """The replica left the run on purpose, so the next attempt does not follow a crash.

    Parking is said in fields of this note, which format 1 passes over: it then resumes the run, and waits in memory.
    """

    parked_on: Sequence[str] = ()
    returns: Sequence[ReturnAddress] = ()
    """Of the run's inputs that are acknowledged now."""
    seconds: float = 0.0
    published: Sequence[str] = ()
    """The owed replies that the outbox has."""


class Scheduled(StoredV2, frozen=True, tag="scheduled"):
    """Makes a schedule, replaces it, or moves it on to its next time."""

    schedule_id: str
    content: str
    next_at: float
    cron: str | None = None
    timezone: str | None = None
    by_sender: bool = False
    metadata: dict[str, Any] | None = None


class Unscheduled(StoredV2, frozen=True, tag="unscheduled"):
    schedule_id: str


class PauseChanged(StoredV2, frozen=True, tag="pause_changed"):
    paused: bool


class HelperStarted(StoredV2, frozen=True, tag="helper_started"):
    """This call waits for a helper, whose own journal is named by `helper_id`."""

    helper_id: str
    agent: str
    task: str
    run_id: str
    call_id: str
    tool_name: str
    metadata: dict[str, Any] | None = None


class HelperChanged(StoredV2, frozen=True, tag="helper_changed"):
    """What a helper's journal now says. `usage` is all that it has spent."""

    helper_id: str
    is_working: bool
    waits: list[Wait]
    usage: Usage
    timestamp: str


class HelperEnded(StoredV2, frozen=True, tag="helper_ended"):
    helper_id: str


class Replied(Stored, frozen=True, tag="replied"):
    """An error code that format 1 lacks stands apart in `code`, so that no error makes a session unreadable to it."""

    reply: Reply
    arrived: int
    code: ErrorCode | None = None
    request: RequestInfo | None = None
    """With an error. It has a `version` if that request was sent, and no answer to it is stored."""

    @classmethod
    def of(cls, reply: Reply, arrived: int, request: RequestInfo | None = None) -> Self:
        if not (error := reply.error) or error.code in get_args(Format1Code):
            return cls(reply, arrived, None, request)
        return cls(replace(reply, error=replace(error, code="llm_rejected")), arrived, error.code, request)

    @property
    def as_sent(self) -> Reply:
        reply = self.reply
        return replace(reply, error=replace(reply.error, code=self.code)) if self.code and reply.error else reply

    @property
    def has_failed(self) -> bool:
        return self.reply.status == "error" and self.reply.kind != "refusal"

    @property
    def format(self) -> int:
        return 2 if has_file(self.reply.content) else 1


class Deleted(Stored, frozen=True, tag="deleted"):
    """All before this is erased. Input from before this inbox sequence and time must not run again."""

    sequence: int
    arrived: int
    one_thread: bool = False
    """The sender's other threads, and what they share, were kept."""


Note = (
    Header
    | Joined
    | Prepared
    | Attempted
    | CallStarted
    | CallFinished
    | ApprovalAsked
    | ApprovalDecided
    | ResultAwaited
    | ResultDelivered
    | CallResumed
    | CallLeftOpen
    | Scheduled
    | Unscheduled
    | PauseChanged
    | HelperStarted
    | HelperChanged
    | HelperEnded
    | Held
    | Released
    | Replied
    | Deleted
)
Item = Entry | Note


def ends_run(note: Replied, first: Joined) -> bool:
    """Whether this is the reply of the run that began with `first`."""
    return note.reply.run_id == first.run_id or first.input_id in note.reply.in_reply_to


def describe_unreadable(error: Exception) -> str:
    """Why an item could not be decoded. A type that is not known here is no damage."""
    if found := re.fullmatch(r"Invalid value '(\w{1,50})' - at `\$(\[\d+\])?\.type`", str(error)):
        return f"was written by a newer natter (it has an item of the type {found[1]!r})"
    return f"is damaged: {cut(str(error), 300)}"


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

    def save_snapshot(self, state: bytes, format: int) -> None:
        raise NotImplementedError
