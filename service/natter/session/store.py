"""A place that keeps sessions, and what can be done with them whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from natter.agent.errors import AgentError, Fenced
from natter.agent.stamps import timestamp
from natter.agent.text import plain, well_formed
from natter.session.entries import FORMAT_VERSION, Entry
from natter.session.fork import forked_entries
from natter.session.journal import Journal
from natter.session.notes import Header
from natter.session.session import Session
from natter.session.transfer import export_tree, import_tree
from natter.session.tree import Tree, read_tree

_MAX_ID_BYTES = 256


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

    async def create(self, session_id: str, *, metadata: Mapping[str, Any] | None = None) -> None:
        """Needed only for `metadata`: an agent makes its session when it first writes."""
        await self._begin(Header(FORMAT_VERSION, session_id, timestamp(), None, plain(dict(metadata or {}))), ())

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
        header = Header(FORMAT_VERSION, new_id, timestamp(), source_id, source.header.metadata)
        await self._begin(header, forked_entries(source, at, before))

    async def export_jsonl(self, session_id: str) -> bytes:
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
