"""A whole session, with every branch."""

from natter.agent.errors import AgentError
from natter.agent.text import cut
from natter.session.entries import Entry, Label, Leaf, SessionInfo
from natter.session.notes import Deleted, Header, Item


class Tree:
    def __init__(self) -> None:
        self._clear()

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
