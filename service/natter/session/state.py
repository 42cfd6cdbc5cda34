"""All that a running session needs to know: a fold over its journal. Its size does not grow with the past."""

from msgspec import Struct, field

from natter.agent.messages import AssistantMessage, ToolMessage, Usage
from natter.session.branch import Branch
from natter.session.entries import BranchSummary, Compaction, Entry, Leaf, MessageEntry, SessionInfo
from natter.session.journal import (
    ApprovalAsked,
    ApprovalDecided,
    Attempted,
    CallFinished,
    CallStarted,
    Deleted,
    Header,
    Held,
    Item,
    Joined,
    Prepared,
    Released,
    Replied,
)

REMEMBERED_IDS = 1000


class RunState(Struct):
    id: str
    inputs: list[Joined] = []
    turns: int = 0
    usage: Usage = Usage()
    prepared: Prepared | None = None
    started: set[str] = set()
    finished: dict[str, ToolMessage] = {}
    asked: dict[str, ApprovalAsked] = {}
    """Approvals that have no decision yet."""
    decided: dict[str, ApprovalDecided] = {}
    shown: dict[str, ApprovalAsked] = {}
    """Every request for approval, decided or not."""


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

    def apply(self, item: Item, position: int) -> "State":
        """The state after the item, which lies past `position`. Only a deletion gives a new object."""
        match item:
            case MessageEntry():
                self._apply_entry(item)
                self._count_message(item)
            case Joined():
                self.run = self.run or RunState(item.run_id)
                self.run.inputs.append(item)
            case Attempted():
                self.attempt = Attempt(item.input_id, item.replica, self.crashes(item.input_id, item.replica) + 1)
                self.held = None
            case Replied():
                self._remember(item, position)
            case Header():
                self.header = item
            case Held():
                self.held = item
            case Released():
                self.attempt = self.held = None
            case Deleted():
                return State(deleted=item)
            case _ if isinstance(item, Entry):
                self._apply_entry(item)
            case _ if self.run:
                self._apply_to_run(self.run, item)
        return self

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

    def _apply_entry(self, entry: Entry) -> None:
        if isinstance(entry, Leaf):
            self.leaf_id, self.branch = entry.target_id, Branch()
            self.branch_is_stale = entry.target_id is not None
            return
        self.branch_is_stale |= entry.parent_id != self.leaf_id  # an imported file may branch without a `leaf`
        self.leaf_id = entry.id
        self.branch.apply(entry)
        if isinstance(entry, SessionInfo):
            self.name = entry.name.strip() or None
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
                run.started.discard(message.call_id)
                run.finished.pop(message.call_id, None)
                run.asked.pop(message.call_id, None)
        else:
            self.totals.user_messages += 1

    def _spend(self, usage: Usage, timestamp: str) -> None:
        self.totals.spend(usage, timestamp)
        if self.run:
            self.run.usage += usage

    def _apply_to_run(self, run: RunState, note: Item) -> None:
        match note:
            case CallStarted():
                run.started.add(note.call_id)
            case CallFinished():
                run.finished[note.result.call_id] = note.result
            case Prepared():
                run.prepared = note
            case ApprovalAsked():
                run.asked[note.call_id] = run.shown[note.call_id] = note
                self.attempt = None  # a crash during the wait is not this input's doing
            case ApprovalDecided():
                run.asked.pop(note.call_id, None)
                run.decided[note.call_id] = note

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
        if self.run and self.run.inputs[0].input_id in reply.in_reply_to:
            self.run = self.held = None
        if self.attempt and self.attempt.input_id in reply.in_reply_to:
            self.attempt = self.held = None
