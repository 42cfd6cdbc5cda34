"""All that a running session needs to know: a fold over its journal. Its size does not grow with the past."""

import time
from typing import Any

from msgspec import Struct, field

from natter.agent.messages import MOMENT, AssistantMessage, ToolMessage, Usage
from natter.agent.state import (
    CALL_RESULT,
    ApprovalAsked,
    ApprovalDecided,
    CallLeftOpen,
    CallResumed,
    Calls,
    Joined,
    ResultAwaited,
    ResultDelivered,
    ReturnAddress,
    RunState,
    Wait,
    is_for_helper,
)
from natter.session.branch import Branch
from natter.session.entries import (
    NOTE,
    TOOL_USAGE,
    AgentChange,
    BranchSummary,
    Compaction,
    Custom,
    CustomMessageEntry,
    Entry,
    Leaf,
    MessageEntry,
    SessionInfo,
    reported_usage,
)
from natter.session.journal import (
    Attempted,
    Deleted,
    Header,
    Held,
    HelperChanged,
    HelperEnded,
    HelperStarted,
    Item,
    PauseChanged,
    Released,
    Replied,
    Scheduled,
    Unscheduled,
    ends_run,
)

REMEMBERED_IDS = 1000


class OpenCalls(Calls):
    """The calls that runs have gone on without, each with its run's metadata."""

    metadata: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    output_schemas: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def settled(self) -> list[str]:
        return [call_id for call_id in self.metadata if not self.wait_of(call_id)]


class OwedReply(Struct):
    """A reply that no input in the inbox would bring back after a crash. It lies past `position`."""

    position: int
    returns: list[ReturnAddress]


class Helper(Struct):
    """One that has not ended, as its latest `HelperChanged` has it."""

    start: HelperStarted
    is_working: bool = True
    waits: list[Wait] = []
    usage: Usage = Usage()


class Attempt(Struct):
    """`count` is how many replicas in a row have worked on this input without finishing or releasing it."""

    input_id: str
    replica: str
    count: int


class Totals(Struct):
    """Over all branches."""

    user_messages: int = 0
    assistant_messages: int = 0
    tool_results: int = 0
    compactions: int = 0
    usage: Usage = Usage()
    day: str = ""
    day_tokens: int = 0

    def spend(self, usage: Usage, timestamp: str) -> None:
        self.usage += usage
        self.day_tokens = self.tokens_on(timestamp) + usage.total_tokens
        self.day = timestamp[:10]

    def tokens_on(self, timestamp: str) -> int:
        return self.day_tokens if timestamp[:10] == self.day else 0


class State(Struct):
    header: Header | None = None
    leaf_id: str | None = None
    name: str | None = None
    branch: Branch = field(default_factory=Branch)
    branch_is_stale: bool = False
    """The leaf has moved, and only the whole tree can tell what the branch now is."""
    totals: Totals = field(default_factory=Totals)
    run: RunState | None = None
    attempt: Attempt | None = None
    held: Held | None = None
    deleted: Deleted | None = None
    answered: dict[str, tuple[int, int]] = {}
    """For each recent input ID: the journal position before its reply, and when it arrived."""
    refused: dict[str, int] = {}
    """For each recent refusal's own ID: the journal position before it."""
    forgotten_until: int = 0
    """The latest arrival among the inputs that have dropped out of `answered`."""
    format: int = 1
    """The highest among its items."""
    updated_at: str = ""
    open_calls: OpenCalls = field(default_factory=OpenCalls)
    schedules: dict[str, Scheduled] = {}
    owed: dict[str, OwedReply] = {}
    paused: bool = False
    has_notes: bool = False
    helpers: dict[str, Helper] = {}
    known_metadata: dict[str, Any] = {}
    """What the model was last told of the sender's metadata, on any branch."""

    def apply(self, item: Item, position: int) -> "State":
        """The state after the item, which lies past `position`. Only a deletion gives a new object."""
        if item.format > self.format:
            self.format = item.format
        match item:
            case MessageEntry():
                self._apply_entry(item)
                self._count_message(item)
            case Joined():
                self._join(item)
            case Attempted():
                self.attempt = Attempt(item.input_id, item.replica, self.crashes(item.input_id, item.replica) + 1)
                self.held = None
                if self.run:
                    self.run.parked_on = []
            case Replied():
                self._remember(item, position)
            case Header():
                self.header = item
            case Held():
                self.held = item
            case Released():
                self._release(item)
            case Deleted():
                return State(deleted=item)
            case Scheduled():
                self.schedules[item.schedule_id] = item
            case Unscheduled():
                self.schedules.pop(item.schedule_id, None)
            case PauseChanged():
                self.paused = item.paused
            case HelperStarted() | HelperChanged() | HelperEnded():
                self._follow_helper(item)
            case ApprovalDecided() | ResultDelivered() | CallResumed() if item.call_id in self.open_calls.metadata:
                self.open_calls.apply(item)
            case CallLeftOpen() if self.run:
                self.run.move(item.call_id, self.open_calls)
                self.open_calls.metadata[item.call_id] = item.metadata
                if item.output_schema is not None:
                    self.open_calls.output_schemas[item.call_id] = item.output_schema
            case _ if isinstance(item, Entry):
                self._apply_entry(item)
            case _ if self.run:
                self.run.apply(item)
                if isinstance(item, ApprovalAsked):
                    self.attempt = None  # a crash during the wait is not this input's doing
        return self

    @property
    def waits(self) -> list[Wait]:
        """What all of the session's calls wait for."""
        return [*self.open_calls.waits, *(self.run.waits if self.run else ())]

    @property
    def helpers_waits(self) -> list[Wait]:
        return [wait for helper in self.helpers.values() for wait in helper.waits]

    @property
    def shown_waits(self) -> list[Wait]:
        """Those that someone outside has to settle."""
        return [*(wait for wait in self.waits if not is_for_helper(wait)), *self.helpers_waits]

    @property
    def may_wait(self) -> bool:
        """False if it certainly has no waits and no schedules. Quicker than looking."""
        return bool(self.schedules or self.open_calls.metadata or (self.run and (self.run.asked or self.run.awaited)))

    def calls_with(self, call_id: str) -> Calls:
        """Where the notes of this call are, if there are any."""
        return self.open_calls if call_id in self.open_calls.metadata or not self.run else self.run

    def next_deadline(self, after: float) -> float | None:
        """When a wait next expires, a task is next polled or a schedule is next due."""
        waits = [*self.waits, *self.helpers_waits]
        times = [*(wait.expires for wait in waits), *(one.next_at for one in self.schedules.values())]
        times += [wait.next_poll(max(after, time.time())) for wait in waits if isinstance(wait, ResultAwaited)]
        return min((one for one in times if one > after), default=None)

    @property
    def is_complete(self) -> bool:
        """False for a snapshot from a version that did not keep what an approval was for."""
        run = self.run
        return not run or run.shown.keys() >= run.asked.keys() | run.decided.keys()

    def crashes(self, input_id: str, replica: str) -> int:
        """How many other replicas went down in a row while working on this input."""
        attempt = self.attempt
        if attempt is None or attempt.input_id != input_id:
            return 0
        return attempt.count - (attempt.replica == replica)

    def _join(self, note: Joined) -> None:
        run = self.run = self.run or RunState(note.run_id)
        run.inputs.append(note)
        if note.output_schema is not None:
            run.output_schema = note.output_schema
        if note.cause and note.cause.type == "call":
            run.late_call_id = note.cause.id
            self.open_calls.move(note.cause.id, run)
            self.open_calls.metadata.pop(note.cause.id, None)
            run.output_schema = self.open_calls.output_schemas.pop(note.cause.id, None)

    def _follow_helper(self, note: HelperStarted | HelperChanged | HelperEnded) -> None:
        if isinstance(note, HelperStarted):
            self.helpers[note.helper_id] = Helper(note)
        elif isinstance(note, HelperChanged):
            known = self.helpers[note.helper_id]
            self._spend(note.usage - known.usage, note.timestamp)
            self.helpers[note.helper_id] = Helper(known.start, note.is_working, note.waits, note.usage)
        elif self.open_calls.wait_of(call_id := self.helpers.pop(note.helper_id).start.call_id):
            self.open_calls.move(call_id, Calls())  # it was aborted, which starts no run
            del self.open_calls.metadata[call_id]
            self.open_calls.output_schemas.pop(call_id, None)

    def _release(self, note: Released) -> None:
        for reply_id in note.published:
            self.owed.pop(reply_id, None)
        if not note.published:
            self.attempt = self.held = None
        if self.run and note.parked_on:
            self.run.parked_on = list(note.parked_on)
            self.run.returns += note.returns
            self.run.seconds += note.seconds

    def _apply_entry(self, entry: Entry) -> None:
        self.updated_at = entry.timestamp
        if isinstance(entry, Leaf):
            self.leaf_id, self.branch = entry.target_id, Branch()
            self.branch_is_stale = entry.target_id is not None
            return
        self.branch_is_stale |= entry.parent_id != self.leaf_id  # an imported file may branch without a `leaf`
        self.leaf_id = entry.id
        self.branch.apply(entry)
        if isinstance(entry, SessionInfo):
            self.name = entry.name.strip() or None
        elif isinstance(entry, AgentChange) and self.run:
            self.run.handoffs += 1
            self.run.prepared = None
        elif isinstance(entry, CustomMessageEntry):
            self.has_notes |= entry.custom_type == NOTE
            if entry.custom_type == MOMENT and isinstance(entry.details, dict):
                self.known_metadata = entry.details
            if entry.custom_type == CALL_RESULT and self.run and self.run.late_call_id:
                self.run.close_call(self.run.late_call_id)
                self.run.late_call_id = None
        elif isinstance(entry, Custom) and entry.custom_type == TOOL_USAGE:
            self._spend(reported_usage(entry.data) or Usage(), entry.timestamp)
        elif isinstance(entry, Compaction | BranchSummary):
            self.totals.compactions += isinstance(entry, Compaction)
            self._spend(entry.usage, entry.timestamp)

    def _count_message(self, entry: MessageEntry) -> None:
        message, run = entry.message, self.run
        if isinstance(message, AssistantMessage):
            self.totals.assistant_messages += 1
            self._spend(message.usage, entry.timestamp)
            if run:
                run.turns += 1
        elif isinstance(message, ToolMessage):
            self.totals.tool_results += 1
            if run:
                run.close_call(message.call_id)
        else:
            self.totals.user_messages += 1

    def _spend(self, usage: Usage, timestamp: str) -> None:
        self.totals.spend(usage, timestamp)
        if self.run:
            self.run.usage += usage

    def _remember(self, note: Replied, position: int) -> None:
        reply = note.reply
        if reply.kind == "refusal":
            self.refused[reply.id] = position
            if len(self.refused) > REMEMBERED_IDS:
                del self.refused[next(iter(self.refused))]
            return
        for input_id in reply.in_reply_to:
            self.answered[input_id] = (position, note.arrived)
        while len(self.answered) > REMEMBERED_IDS:
            _, arrived = self.answered.pop(next(iter(self.answered)))
            self.forgotten_until = max(self.forgotten_until, arrived)
        ended = self.run if self.run and ends_run(note, self.run.inputs[0]) else None
        if reply.cause or (ended and ended.returns):
            self.owed[reply.id] = OwedReply(position, ended.returns if ended else [])
        if ended:
            self.run = self.held = None
        if self.attempt and (ended or self.attempt.input_id in reply.in_reply_to):
            self.attempt = self.held = None
