"""Lists conversations by their latest activity. The journals' own order says that, so no turn has to write a list."""

import asyncio

from msgspec import Struct

from natter.agent.errors import Fenced, UnreadableSession
from natter.agent.messages import ToolMessage, text_of
from natter.agent.text import cut
from natter.bus.jetstream import JetStream, StoredMessage, with_retries
from natter.bus.journal import JetStreamJournal
from natter.bus.paging import newest
from natter.protocol.subjects import Names, SessionId
from natter.session.entries import MessageEntry
from natter.session.tree import Tree, read_recent

TEXT_CHARS = 300

_RECORDS_AT_ONCE = 32
_RECORDS_A_PAGE = 2048


class Conversation(Struct):
    """`text` is the latest message. In a list of flags, it is the error's message or the thumb down's comment."""

    sender_id: str
    thread_id: str
    at: str
    text: str
    code: str | None = None
    entry_id: str | None = None
    run_id: str | None = None


class Conversations(Struct):
    """Newest first. A page may be short, or even empty, and still have a `next`."""

    conversations: list[Conversation]
    next: int | str | None


async def recent_conversations(js: JetStream, names: Names, before: int | None, limit: int) -> Conversations:
    """Of all senders. A thread is listed where its journal ends, so it is on one page only."""
    seen: set[str] = set()
    found: list[Conversation] = []
    for _ in range(_RECORDS_A_PAGE // _RECORDS_AT_ONCE):
        records = await _records_before(js, names, before)
        ends: dict[int, SessionId] = {}
        for record in records:
            token = record.subject.removeprefix(names.journal(""))
            if token not in seen and (session := SessionId.from_token(token)):
                seen.add(token)
                ends[record.seq] = session
        read = await asyncio.gather(*(_conversation(js, names, session, end) for end, session in ends.items()))
        for end, conversation in zip(ends, read, strict=True):
            if conversation and len(found) == limit:
                return Conversations(found, end + 1)
            found += [conversation] if conversation else []
        if len(records) < _RECORDS_AT_ONCE:
            return Conversations(found, None)
        before = records[-1].seq
    return Conversations(found, before)


async def _records_before(js: JetStream, names: Names, before: int | None) -> list[StoredMessage]:
    """Newest first. The journals have few gaps, so most records can be asked for by number, and all at once."""
    stream = names.journal_stream
    before = before or (await with_retries(js.info, stream)).state.last_seq + 1
    numbers = range(max(1, before - _RECORDS_AT_ONCE), before)
    read = await asyncio.gather(*(with_retries(js.get, stream, number) for number in reversed(numbers)))
    records = [one for one in read if one and one.subject.startswith(names.journal(""))]
    if missing := len(numbers) - len(records):
        records += await newest(js, stream, names.journal(">"), numbers.start, missing)
    return records


async def describe(js: JetStream, names: Names, sessions: list[SessionId]) -> list[Conversation]:
    """Leaves out those that are erased, or that never began."""
    found: list[Conversation | None] = []
    for start in range(0, len(sessions), _RECORDS_AT_ONCE):
        some = sessions[start : start + _RECORDS_AT_ONCE]
        found += await asyncio.gather(*(_conversation(js, names, session) for session in some))
    return [one for one in found if one]


async def _conversation(js: JetStream, names: Names, session: SessionId, end: int | None = None) -> Conversation | None:
    """With `end`, only if its journal ends there."""
    last = await js.last(names.journal_stream, names.journal(session.token))
    if not last or end not in (None, last.seq):
        return None
    journal = JetStreamJournal(js, names, session.token)
    journal.position = last.seq
    try:
        tree = await read_recent(journal, lambda tree: bool(tree.header or _latest_text(tree)), references=True)
    except UnreadableSession as error:
        return Conversation(*session, last.timestamp, str(error), "internal")
    except Fenced:  # erased meanwhile
        return None
    return Conversation(*session, last.timestamp, _latest_text(tree)) if tree.header or tree.entries else None


def _latest_text(tree: Tree) -> str:
    messages = (entry.message for entry in reversed(tree.entries.values()) if isinstance(entry, MessageEntry))
    texts = (text_of(message.content) for message in messages if not isinstance(message, ToolMessage))
    return cut(next(filter(None, texts), ""), TEXT_CHARS)
