"""A whole session, with every branch."""

import contextlib
from collections.abc import Callable, Iterable

from natter.agent.errors import AgentError
from natter.agent.events import Reply
from natter.agent.messages import AssistantMessage, Text, ToolCall, ToolMessage, open_calls
from natter.agent.state import CallFinished, CallStarted, Joined
from natter.agent.text import cut, new_id, timestamp
from natter.session.entries import Custom, Entry, Feedback, Label, Leaf, MessageEntry, SessionInfo, feedback_in
from natter.session.images import by_reference
from natter.session.journal import Deleted, Header, Item, Journal, Replied, ends_run

_FIRST_STRETCH = 16
_NOT_STARTED = Text("The conversation was copied before this call had started, and it was not run here.")
_NO_RESULT = Text("The conversation has no result for this call; outcome unknown.")


class Tree:
    """`entries` are by ID, in the order they were written. `labels` and `feedback` are by the entry they are on."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._clear()
        for item in items:
            self.apply(item)

    def _clear(self) -> None:
        self.header: Header | None = None
        self.entries: dict[str, Entry] = {}
        self.leaf_id: str | None = None
        self.labels: dict[str, str] = {}
        self.feedback: dict[str, Feedback] = {}
        self.name: str | None = None
        self.inputs: dict[str | None, Joined] = {}
        """The input that each entry came from, where the journal says."""
        self.endings: dict[str | None, Reply] = {}
        """The reply of the last run that ended at each entry with no ordinary answer."""
        self._run: Joined | None = None
        self._not_started: set[str] = set()
        self._kept_results: dict[str, ToolMessage] = {}

    def apply(self, item: Item) -> None:
        if isinstance(item, Entry):
            self.entries[item.id] = item
            self.leaf_id = item.target_id if isinstance(item, Leaf) else item.id
        match item:
            case Header():
                self.header = item
            case Deleted():
                self._clear()
            case SessionInfo():
                self.name = item.name.strip() or None
            case Label() if item.label.strip():
                self.labels[item.target_id] = item.label.strip()
            case Label():
                self.labels.pop(item.target_id, None)
            case Custom() if feedback := feedback_in(item):
                self.feedback.pop(feedback.entry_id, None)
                if feedback.score:
                    self.feedback[feedback.entry_id] = feedback
            case Joined():
                self._run = self._run or item
                if not item.is_command:
                    self.inputs[self.leaf_id] = item
            case Replied(reply=reply):
                if reply.run_id and reply.stop_reason not in (None, "end_turn"):
                    self.endings[self.leaf_id] = reply
                if self._run and ends_run(item, self._run):
                    self._run = None
            case MessageEntry(message=AssistantMessage(calls=calls)) if self._run:  # imported entries have no notes
                self._not_started.update(call.id for call in calls)
            case CallStarted():
                self._not_started.discard(item.call_id)
            case CallFinished():
                self._kept_results[item.result.call_id] = item.result

    def get(self, entry_id: str) -> Entry:
        """An entry that can be on a path, or `not_found`."""
        entry = self.entries.get(entry_id)
        if entry is None or isinstance(entry, Leaf):
            raise AgentError("not_found", f"this session has no entry {cut(entry_id, 100)!r}")
        return entry

    def path(self, leaf_id: str | None) -> list[Entry]:
        """The entries from the root down to this one."""
        path: list[Entry] = []
        while leaf_id in self.entries and len(path) < len(self.entries):  # the length stops a cycle
            path.append(self.entries[leaf_id])
            leaf_id = path[-1].parent_id
        return path[::-1]

    def missing_results(self, leaf_id: str | None) -> list[ToolMessage]:
        """What became of the calls that this branch leaves open, as far as the whole session knows."""
        entries = [entry for entry in self.path(leaf_id) if isinstance(entry, MessageEntry)]
        if not (calls := open_calls([entry.message for entry in entries])):
            return []
        caller = next(entry for entry in reversed(entries) if isinstance(entry.message, AssistantMessage))
        return [self._result(call, caller) for call in calls]

    def _result(self, call: ToolCall, caller: Entry) -> ToolMessage:
        for entry in self.entries.values():
            match entry:
                # An imported session may use one ID for calls on different branches.
                case MessageEntry(message=ToolMessage(call_id=call.id) as result) if caller in self.path(entry.id):
                    return result
        fate = _NOT_STARTED if call.id in self._not_started else _NO_RESULT
        return self._kept_results.get(call.id) or ToolMessage(call.id, call.name, [fate], is_error=True)

    def copied_entries(self) -> list[Entry]:
        """Every entry. A copy has no notes, so it also gets the results of the calls that a run has open."""
        entries, leaf_id = list(self.entries.values()), self.leaf_id
        for result in self.missing_results(leaf_id) if self._run else ():
            entries.append(MessageEntry(new_id(), leaf_id, timestamp(), result))
            leaf_id = entries[-1].id
        return entries


async def read_tree(journal: Journal, *, references: bool = False) -> Tree:
    """The tree of a journal that has been opened. With `references`, its images stay in the journal."""
    return Tree(await _read_between(journal, 0, None, references))


async def read_recent(journal: Journal, is_enough: Callable[[Tree], bool], *, references: bool = False) -> Tree:
    """The latest part of the tree. A journal can only be read forwards, so each stretch starts further back."""
    items: list[Item] = []
    end, stretch = journal.position, _FIRST_STRETCH
    while True:
        start = max(0, end - stretch)
        items = await _read_between(journal, start, end, references) + items
        if is_enough(tree := Tree(items)) or start == 0:
            return tree
        end, stretch = start, stretch * 3


async def _read_between(journal: Journal, after: int, until: int | None, references: bool) -> list[Item]:
    found: list[Item] = []
    async with contextlib.aclosing(journal.read(after)) as batches:
        async for position, items in batches:
            if until is not None and position > until:
                break
            found += [by_reference(item, after) for item in items] if references else items
            after = position
            del items  # its images need not stay during the next read
    return found
