"""A place that keeps sessions, what can be done with them whole, and the store in memory."""

import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from natter.agent.errors import AgentError, Fenced
from natter.agent.messages import UserMessage
from natter.agent.text import new_id, plain, timestamp, well_formed
from natter.session.branch import message_in
from natter.session.entries import Entry, Label, MessageEntry, SessionInfo
from natter.session.journal import Deleted, Header, Item, Journal
from natter.session.memories import MemoryKeeper, ProcessKeeper
from natter.session.session import Session
from natter.session.transfer import export_tree, import_tree
from natter.session.tree import Tree, read_tree

_MAX_ID_BYTES = 256
_Sessions = dict[str, list[Sequence[Item]]]


class Store(ABC):
    """A wrong ID raises `AgentError`; trouble with the storage or with what is stored raises `StorageError`.

    A session is made in one write, so it is there whole or not at all, and never in the place of another.
    """

    @abstractmethod
    def journal(self, session_id: str) -> Journal:
        """The journal of this session, not opened yet."""

    @abstractmethod
    async def list(self) -> list[str]:
        """The IDs of all sessions, sorted."""

    @abstractmethod
    async def delete(self, session_id: str) -> None:
        """Also for a session that is damaged, or is not there."""

    @functools.cached_property
    def memories(self) -> MemoryKeeper:
        """What is remembered of each sender, who is named by their session's ID. `delete` erases it too."""
        return ProcessKeeper()

    async def create(self, session_id: str, *, metadata: Mapping[str, Any] | None = None) -> None:
        """Needed only for `metadata`: an agent makes its session when it first writes."""
        await self._begin(Header(1, session_id, timestamp(), None, plain(dict(metadata or {}))), ())

    async def open(self, session_id: str) -> Tree:
        """The session as it is now, with every branch, to be read."""
        journal = self.journal(session_id)
        await journal.open()
        tree = await read_tree(journal)
        if tree.header is None:
            raise AgentError("not_found", f"there is no session {session_id!r}")
        return tree

    async def fork(self, source_id: str, new_id: str, *, at: str | None = None, before: str | None = None) -> None:
        """Copies the whole tree, the branch down to the entry `at`, or the branch `before` a user message."""
        source = await self.open(source_id)
        assert source.header
        header = Header(1, new_id, timestamp(), source_id, source.header.metadata)
        await self._begin(header, forked_entries(source, at, before))

    async def export_jsonl(self, session_id: str) -> bytes:
        """The session with all its branches, as JSONL that `import_jsonl` reads."""
        return export_tree(await self.open(session_id))

    async def import_jsonl(self, data: bytes, session_id: str | None = None) -> str:
        """Returns the session's ID, which is the one in the header unless another is given."""
        tree = import_tree(data)
        assert tree.header
        header = tree.header if session_id is None else replace(tree.header, id=session_id)
        await self._begin(header, tree.entries.values())
        return header.id

    async def _begin(self, header: Header, entries: Iterable[Entry]) -> None:
        session = await Session.load(header.id, self.journal(header.id))
        if session.state.header:
            raise AgentError("invalid_message", f"the session {header.id!r} exists already")
        session.stage_tree(Tree([header, *entries]))
        try:
            await session.commit()
        except Fenced:
            raise AgentError("busy", f"someone else has just written to the session {header.id!r}") from None


def checked_id(session_id: str) -> str:
    """The rule for senders holds in every store, so that a session can move between them."""
    is_text = isinstance(session_id, str) and well_formed(session_id) == session_id
    if not is_text or not 1 <= len(session_id.encode()) <= _MAX_ID_BYTES:
        raise AgentError("invalid_message", f"a session ID is text of 1 to {_MAX_ID_BYTES} bytes in UTF-8")
    return session_id


def forked_entries(source: Tree, at: str | None, before: str | None) -> list[Entry]:
    if at is not None and before is not None:
        raise AgentError("invalid_message", "a fork is made `at` an entry or `before` one, not both")
    if at is not None:
        return _branch(source, source.get(at).id)
    if before is None:
        return source.copied_entries()
    if not isinstance(message_in(entry := source.get(before)), UserMessage):
        raise AgentError("invalid_message", f"the entry {before!r} is not a user message")
    return _branch(source, entry.parent_id)


def _branch(source: Tree, leaf_id: str | None) -> list[Entry]:
    """Labels and the name are written anew, since their latest entries may lie on any branch."""
    fork = Tree()
    for entry in source.path(leaf_id):
        if not isinstance(entry, Label | SessionInfo):
            fork.apply(replace(entry, parent_id=fork.leaf_id))
    for result in source.missing_results(leaf_id):
        fork.apply(MessageEntry(new_id(), fork.leaf_id, timestamp(), result))
    for target_id, label in source.labels.items():
        if target_id in fork.entries:
            fork.apply(Label(new_id(), fork.leaf_id, timestamp(), target_id, label))
    if source.name:
        fork.apply(SessionInfo(new_id(), fork.leaf_id, timestamp(), source.name))
    return list(fork.entries.values())


class MemoryJournal(Journal):
    def __init__(self, sessions: _Sessions, session_id: str) -> None:
        self._sessions, self._id = sessions, session_id
        self._batches: list[Sequence[Item]] = []

    async def open(self) -> None:
        self._batches = self._sessions.get(self._id, [])
        self.position = len(self._batches)

    async def read(self, after: int = 0) -> AsyncGenerator[tuple[int, Sequence[Item]]]:
        for index in range(after, self.position):
            yield index + 1, self._batches[index]

    async def append(self, items: Sequence[Item]) -> None:
        if not self.position:
            self._batches = self._sessions.setdefault(self._id, [])
        if self._sessions.get(self._id) is not self._batches or self.position != len(self._batches):
            raise Fenced("another writer has changed this session")
        self._batches.append(items)
        self.position += 1

    async def erase(self, marker: Deleted) -> None:
        await self.append([marker])
        self._batches[:-1] = [()] * (self.position - 1)


class MemoryStore(Store):
    """Keeps sessions in this process's memory, so they end with it."""

    def __init__(self) -> None:
        self._sessions: _Sessions = {}

    def journal(self, session_id: str) -> Journal:
        return MemoryJournal(self._sessions, checked_id(session_id))

    async def list(self) -> list[str]:
        return sorted(
            session_id
            for session_id, batches in self._sessions.items()
            if any(isinstance(item, Header) for batch in batches for item in batch)
        )

    async def delete(self, session_id: str) -> None:
        self._sessions.pop(checked_id(session_id), None)
        await self.memories.erase(session_id)
