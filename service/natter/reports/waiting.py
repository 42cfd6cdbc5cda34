"""The list of the threads that wait for an operator: a message in the index for each, beside the flags."""

import contextlib

import msgspec
from msgspec import Struct

from natter.agent.events import ToolApprovalRequested, ToolCallWaiting
from natter.agent.messages import AssistantMessage, UserMessage
from natter.bus.index import Index
from natter.bus.jetstream import with_retries
from natter.bus.paging import FlagPages
from natter.conversation.waits import wait_events
from natter.protocol.responses import PendingApproval, WaitingCall, fit
from natter.protocol.subjects import SessionId
from natter.session.state import State

_KIND = "waiting"
_PAGE_BYTES = 4 << 20


class WaitingThread(Struct):
    """`approvals` need an operator, and `calls` a result. A `paused` thread is `unanswered` if its sender spoke last.

    `since` is when any of that last changed. If it is `truncated`, the thread's state has the whole arguments.
    """

    sender_id: str
    thread_id: str
    approvals: list[PendingApproval]
    calls: list[WaitingCall]
    paused: bool
    unanswered: bool
    since: str = ""
    truncated: bool = False


class WaitingThreads(Struct):
    """The one that has waited longest first."""

    threads: list[WaitingThread]
    next: int | None


def may_be_listed(state: State) -> bool:
    """All that waits for an operator is of format 2, so a plain conversation never touches the list."""
    return state.format > 1


class WaitingList:
    """`Index.erase` removes a thread with the rest of it."""

    def __init__(self, index: Index) -> None:
        self._index, self._js, self._stream = index, index.js, index.names.index_stream

    def encode(self, session: SessionId, state: State) -> bytes:
        """What the list should hold for the thread, which is empty if nothing waits."""
        waits = wait_events(state)
        approvals = [one for one in waits if isinstance(one, ToolApprovalRequested) and one.operator]
        calls = [one for one in waits if isinstance(one, ToolCallWaiting) and one.waits_for == "result"]
        if not (approvals or calls or state.paused):
            return b""
        said = (one for one in reversed(state.branch.messages) if isinstance(one, UserMessage | AssistantMessage))
        thread = WaitingThread(
            *session,
            msgspec.convert(approvals, list[PendingApproval], from_attributes=True),
            msgspec.convert(calls, list[WaitingCall], from_attributes=True),
            state.paused,
            state.paused and isinstance(next(said, None), UserMessage),
        )
        return fit(thread, self._js.connection.max_payload)

    async def put(self, session: SessionId, data: bytes) -> None:
        """`data` is from `encode`. A thread that has not changed keeps its place."""
        subject = self._subject(session.tokens)
        stored = await with_retries(self._js.last, self._stream, subject)
        if data != (stored.data if stored else b""):
            await (self._index.put(subject, data) if data else self._index.remove(subject))

    async def sessions(self, token: str) -> set[SessionId]:
        """Those that are listed, of one sender or of `*`."""
        return await self._index.sessions(self._subject(f"{token}.*"), skip=3)

    async def page(self, after: int, limit: int) -> WaitingThreads:
        threads: list[WaitingThread] = []
        room = _PAGE_BYTES
        async with contextlib.aclosing(FlagPages(self._js, self._index.names, _KIND).oldest(after)) as listed:
            async for stored in listed:
                if len(threads) == limit or room <= 0:
                    return WaitingThreads(threads, after)
                after, room = stored.seq, room - len(stored.data)
                with contextlib.suppress(msgspec.DecodeError):  # not natter's
                    threads.append(msgspec.json.decode(stored.data, type=WaitingThread))
                    threads[-1].since = stored.timestamp
        return WaitingThreads(threads, None)

    def _subject(self, tokens: str) -> str:
        return self._index.names.flag(_KIND, tokens)
