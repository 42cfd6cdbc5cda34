"""The lists of the threads that have had an error or bad feedback: a message in the index for each thread and list."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import msgspec

from natter.agent.text import cut
from natter.bus.index import Index
from natter.bus.jetstream import StoredMessage, with_retries
from natter.bus.paging import FlagPages
from natter.protocol.subjects import SessionId
from natter.reports.conversations import TEXT_CHARS, Conversation, Conversations
from natter.session.entries import Custom, feedback_in
from natter.session.journal import Item, Replied
from natter.session.tree import Tree

FlagKind = Literal["error", "feedback"]


def changes_flags(item: Item) -> bool:
    return item.has_failed if type(item) is Replied else type(item) is Custom and feedback_in(item) is not None


def flags_of(session: SessionId, items: Iterable[Item]) -> dict[FlagKind, Conversation]:
    """Those that follow from these items of its journal."""
    flags: dict[FlagKind, Conversation] = {}
    bad: dict[str, Conversation] = {}
    for item in items:
        if isinstance(item, Replied) and item.has_failed and (error := (reply := item.as_sent).error):
            text = cut(error.message, TEXT_CHARS)
            flags["error"] = Conversation(*session, reply.timestamp, text, error.code, run_id=reply.run_id)
        elif isinstance(item, Custom) and (feedback := feedback_in(item)):
            bad.pop(rated := feedback.entry_id, None)
            if feedback.score < 0:
                bad[rated] = Conversation(*session, item.timestamp, cut(feedback.comment, TEXT_CHARS), entry_id=rated)
    return flags | ({"feedback": next(reversed(bad.values()))} if bad else {})


class Flags:
    """`Index.erase` removes a thread's with the rest of it."""

    def __init__(self, index: Index) -> None:
        self._index, self._js, self._stream = index, index.js, index.names.index_stream

    async def update(self, session: SessionId, items: list[Item], read_tree: Callable[[], Awaitable[Tree]]) -> None:
        """For items that have just been stored. The whole tree is read only when a listed rating is taken back."""
        flags = flags_of(session, items)
        rated = {feedback.entry_id for feedback in map(feedback_in, items) if feedback}
        if rated and "feedback" not in flags:
            stored = await with_retries(self._js.last, self._stream, self._subject("feedback", session.tokens))
            if stored and (listed := _flag_in(stored)) and listed.entry_id in rated:
                flags |= flags_of(session, (await read_tree()).entries.values())
                if "feedback" not in flags:
                    await self._index.remove(stored.subject)
        for kind, flag in flags.items():
            await self.put(kind, flag)

    async def put(self, kind: FlagKind, flag: Conversation) -> None:
        """It waits for neither room nor a retry, since a reply waits for it."""
        subject = self._subject(kind, SessionId(flag.sender_id, flag.thread_id).tokens)
        await self._js.publish(subject, msgspec.json.encode(flag))

    async def page(self, kind: FlagKind, before: int | None, limit: int) -> Conversations:
        found = await FlagPages(self._js, self._index.names, kind).newest(before, limit + 1)
        threads = [flag for stored in found[:limit] if (flag := _flag_in(stored))]
        return Conversations(threads, found[limit - 1].seq if len(found) > limit else None)

    def _subject(self, kind: FlagKind, tokens: str) -> str:
        return self._index.names.flag(kind, tokens)


def _flag_in(stored: StoredMessage) -> Conversation | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(stored.data, type=Conversation)
    return None
