"""A whole session, with every branch."""

import contextlib
from collections.abc import Callable, Iterable

from natter.agent.errors import AgentError
from natter.agent.text import cut
from natter.session.entries import Entry, Label, Leaf, SessionInfo
from natter.session.journal import Journal
from natter.session.notes import Deleted, Header, Item

_FIRST_STRETCH = 16


class Tree:
    """`entries` are by ID, in the order they were written. `labels` are by the ID of the entry that they mark."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._clear()
        for item in items:
            self.apply(item)

    def _clear(self) -> None:
        self.header: Header | None = None
        self.entries: dict[str, Entry] = {}
        self.leaf_id: str | None = None
        self.labels: dict[str, str] = {}
        self.name: str | None = None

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


async def read_tree(journal: Journal) -> Tree:
    """The tree of a journal that has been opened."""
    return Tree([item async for _, items in journal.read() for item in items])


async def read_recent(journal: Journal, is_enough: Callable[[Tree], bool]) -> Tree:
    """The latest part of the tree. A journal can only be read forwards, so each stretch starts further back."""
    items: list[Item] = []
    end, stretch = journal.position, _FIRST_STRETCH
    while True:
        start = max(0, end - stretch)
        items = await _read_between(journal, start, end) + items
        if is_enough(tree := Tree(items)) or start == 0:
            return tree
        end, stretch = start, stretch * 3


async def _read_between(journal: Journal, after: int, until: int) -> list[Item]:
    found: list[Item] = []
    async with contextlib.aclosing(journal.read(after)) as batches:
        async for position, items in batches:
            if position > until:
                break
            found += items
    return found
