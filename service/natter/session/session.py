"""A journal and the state folded from it, kept in step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import msgspec

from natter.agent.errors import UnreadableSession
from natter.agent.events import Reply
from natter.agent.messages import CustomMessage, Message, last_prompts, open_calls, since_last_prompt
from natter.agent.state import Joined
from natter.agent.text import new_id, timestamp
from natter.session.branch import Branch
from natter.session.entries import CustomMessageEntry, Entry, Leaf, MessageEntry
from natter.session.images import ImageLimits, by_reference, read_images, references_in, stored_size
from natter.session.journal import Deleted, Header, Item, Journal, Replied
from natter.session.state import State
from natter.session.tree import Tree, read_recent, read_tree

E = TypeVar("E", bound=Entry)
T = TypeVar("T")

_STATE = msgspec.json.Decoder(State)
# In a list, so that versions that know no references fail to decode it, and read the journal instead.
_STATE_WITH_REFERENCES = msgspec.json.Decoder(tuple[State])
_BYTES_AN_ID = 100


class Session:
    """`stage` changes the state at once; `commit` stores all that is staged in one append.

    One commit runs at a time. After a `StorageError` the state is ahead of the journal: load the session again.
    With `image_limits`, the state refers to its images, and `read_images` gets them from the journal.
    """

    def __init__(
        self, session_id: str, journal: Journal, state: State, image_limits: ImageLimits | None = None
    ) -> None:
        self.id = session_id
        self.state = state
        self.image_limits = image_limits
        self.is_dirty = False
        self.on_stored: Callable[[list[Item]], None] | None = None
        """Gets each item once, after its commit."""
        self._journal = journal
        self._unreported: list[Item] = []
        self._staged: list[Item] = []
        self._has_staged_references = self._snapshot_is_urgent = False

    @classmethod
    async def load(cls, session_id: str, journal: Journal, image_limits: ImageLimits | None = None) -> Self:
        await journal.open()
        position, state = 0, State()
        if snapshot := await journal.load_snapshot():
            with contextlib.suppress(msgspec.DecodeError):
                refers = image_limits and snapshot[1].startswith(b"[")
                saved = _STATE_WITH_REFERENCES.decode(snapshot[1])[0] if refers else _STATE.decode(snapshot[1])
                if saved.is_complete:
                    position, state = snapshot[0], saved
        session = cls(session_id, journal, state, image_limits)
        async for end, items in journal.read(position):
            session._apply_all(items, position)
            position = end
            del items  # its images need not stay during the next read
        if session.state.branch_is_stale:
            session._rebuild_branch(await session.tree())
        return session

    @property
    def size_bytes(self) -> int:
        """Roughly what the state takes as JSON."""
        state = self.state
        return state.branch.size_bytes + _BYTES_AN_ID * (len(state.answered) + len(state.refused))

    def stage(self, item: Item) -> None:
        if self.state.header is None and not isinstance(item, Header | Replied):
            self.stage(Header(1, self.id, timestamp(), None, {}))
        self._apply(item, self._journal.position)
        if self.image_limits and references_in(item):
            self._has_staged_references = True
        self._staged.append(item)
        self.is_dirty = True

    def stage_tree(self, tree: Tree) -> None:
        """Begins an empty session with a tree from elsewhere."""
        assert tree.header
        self.stage(tree.header)
        for entry in tree.entries.values():
            self.stage(entry)
        self._rebuild_branch(tree)

    def add(self, kind: type[E], *fields: Any, entry_id: str | None = None) -> E:
        """Stages an entry below the leaf."""
        entry = kind(entry_id or new_id(), self.state.leaf_id, timestamp(), *fields)
        self.stage(entry)
        return entry

    def add_message(self, message: Message, entry_id: str | None = None, message_id: str | None = None) -> Entry:
        if isinstance(message, CustomMessage):
            return self.add(
                CustomMessageEntry, message.custom_type, message.content, message.details, entry_id=entry_id
            )
        return self.add(MessageEntry, message, message_id, entry_id=entry_id)

    async def close_open_calls(self, tree: Tree | None = None) -> None:
        """For calls that no run is working on, as after a navigation. They are not run again."""
        if open_calls(self.state.branch.messages):
            tree = tree or await self.tree()
            for result in tree.missing_results(self.state.branch.entry_ids[-1]):
                self.add_message(result)

    async def unanswered_inputs(self) -> list[Joined]:
        """The latest messages that the model has not finished answering, as they joined their run."""
        branch = self.state.branch
        entry_ids = [branch.entry_ids[index] for index in last_prompts(branch.messages)]
        if not entry_ids:
            return []
        tree = await read_recent(self._journal, lambda tree: entry_ids[0] in tree.entries, references=True)
        inputs = [tree.inputs[entry_id] for entry_id in entry_ids if entry_id in tree.inputs]
        return [one for one in inputs if one.run_id == inputs[-1].run_id]

    def move_leaf(self, target_id: str, tree: Tree) -> None:
        self.add(Leaf, target_id)
        self._rebuild_branch(tree)

    async def commit(self) -> None:
        while self._has_staged_references:
            await self._restore_staged()
        items, self._staged = self._staged, []
        self._unreported += items  # an append that is cancelled is completed by the next one
        await self._journal.append(items)
        items, self._unreported = self._unreported, []
        if self.on_stored:
            self.on_stored(items)
        self.is_dirty = bool(self._staged)
        if not self.is_dirty and self._journal.wants_snapshot(self.size_bytes, urgent=self._snapshot_is_urgent):
            self._journal.save_snapshot(self._snapshot(), self.state.format)
            self._snapshot_is_urgent = False

    async def read_images(self, values: Sequence[T]) -> list[T]:
        """Messages, events or replies with ordinary images in place of references."""
        return await read_images(self._journal, values, self._staged)

    async def erase(self, marker: Deleted) -> None:
        await self._journal.erase(marker)
        self._unreported = []
        self.state, self._staged, self.is_dirty = State(deleted=marker), [], False

    async def tree(self) -> Tree:
        """Reads all that is committed, at a cost that grows with the past."""
        return await read_tree(self._journal, references=self.image_limits is not None)

    def has_reply(self, input_id: str, refusal_id: str | None = None) -> bool:
        return refusal_id in self.state.refused or input_id in self.state.answered

    async def stored_reply(self, input_id: str, refusal_id: str | None = None) -> Reply:
        """The refusal with this ID, or else the reply that answered this input."""
        if refusal_id in self.state.refused:
            return await self._find_reply(self.state.refused[refusal_id], lambda reply: reply.id == refusal_id)
        position, _ = self.state.answered[input_id]
        return await self._find_reply(position, lambda reply: reply.kind != "refusal" and input_id in reply.in_reply_to)

    async def owed_reply(self, reply_id: str) -> Reply:
        return await self._find_reply(self.state.owed[reply_id].position, lambda reply: reply.id == reply_id)

    async def _find_reply(self, position: int, is_wanted: Callable[[Reply], bool]) -> Reply:
        async with contextlib.aclosing(self._journal.read(position)) as batches:
            async for _, items in batches:
                for item in items:
                    if isinstance(item, Replied) and is_wanted(item.reply):
                        return item.as_sent
        raise UnreadableSession("the stored reply to this message is missing from the journal")

    def _apply(self, item: Item, position: int) -> None:
        kept = by_reference(item, position, self._since_last_prompt) if self.image_limits else item
        if kept is not item:
            self._snapshot_is_urgent = True  # it spares the next load the images
        self.state = self.state.apply(kept, position)

    def _apply_all(self, items: Sequence[Item], position: int) -> None:
        for item in items:
            self._apply(item, position)

    def _since_last_prompt(self) -> Sequence[Message]:
        return since_last_prompt(self.state.branch.messages)

    async def _restore_staged(self) -> None:
        """A kept result or a reply may repeat what the state refers to, and the journal holds only bytes."""
        await self._journal.append([])  # completes an append that was cancelled, which may have the images
        staged = list(self._staged)
        self._staged[: len(staged)] = await self.read_images(staged)
        self._has_staged_references = any(map(references_in, self._staged))

    def _snapshot(self) -> bytes:
        state = self.state
        refers = state.branch.stored_image_bytes or (state.run and stored_size(state.run.finished.values()))
        return msgspec.json.encode([state] if refers or (self.image_limits and state.branch.long_files) else state)

    def _rebuild_branch(self, tree: Tree) -> None:
        self.state.branch = Branch.along(tree.path(self.state.leaf_id))
        self.state.branch_is_stale, self._snapshot_is_urgent = False, True
