"""One input, from its sending to its reply."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

import msgspec

from natter.agent.errors import NatterError, NoAnswer
from natter.agent.events import (
    AgentStart,
    AnyEvent,
    LlmRetry,
    MessageEnd,
    MessageUpdate,
    Reply,
    ToolApprovalRequested,
    ToolCallWaiting,
)
from natter.agent.messages import DEFAULT_THREAD, AssistantMessage, text_of
from natter.agent.text import timestamp
from natter.client.feed import Feed, Update
from natter.protocol.responses import SessionState

_FIRST_RESEND_S = 30.0
_START_S = 0.2  # a new input's run is heard of sooner, which spares it a read of the state
_STATE_TIMEOUT_S = 2

ReadState = Callable[[], Awaitable[SessionState]]


async def exchange(
    feed: Feed,
    input_id: str,
    send: Callable[[float], Awaitable[None]],
    read_state: ReadState | None,
    timeout_s: float,
    *,
    may_be_running: bool = False,
) -> AsyncGenerator[Update]:
    """Sends the input, and again whenever its reply may have been missed: a copy only fetches that reply.

    `send` is told how long it may take. `read_state` finds the calls whose events were missed.
    An input that `may_be_running` was perhaps sent before, so the start of its run may have been missed.
    """
    run = RunFilter(input_id)
    deadline, gaps, silence_s = time.monotonic() + timeout_s, 0, _FIRST_RESEND_S
    async with feed:
        await send(timeout_s)
        quiet_since = time.monotonic()
        look_at = quiet_since + _START_S if may_be_running else math.inf
        while True:
            updates = await feed.read(min(deadline, look_at, quiet_since + silence_s) - time.monotonic())
            for update in updates:
                if not isinstance(update.item, Reply):
                    for event in run.take(update.item):
                        yield update if event is update.item else _made_up(event)
                elif input_id in update.item.in_reply_to:
                    await feed.aclose()  # few callers ask for what comes after the reply
                    yield update
                    return
            if (now := time.monotonic()) >= deadline:
                raise NoAnswer(f"no reply to {input_id} within {timeout_s:g} s; it may still be answered")
            quiet_since = now if updates else quiet_since
            may_have_missed = now >= look_at and not run.is_found
            look_at = math.inf if now >= look_at else look_at
            if feed.gaps > gaps or now >= quiet_since + silence_s:
                silence_s = _FIRST_RESEND_S if feed.gaps > gaps else silence_s * 2
                gaps, quiet_since, may_have_missed = feed.gaps, now, True
                with contextlib.suppress(NatterError):
                    await send(deadline - now)
            if may_have_missed and read_state:
                for event in await _missed_calls(run, read_state):
                    yield _made_up(event)


async def _missed_calls(run: "RunFilter", read_state: ReadState) -> list[AnyEvent]:
    with contextlib.suppress(NatterError, TimeoutError):
        async with asyncio.timeout(_STATE_TIMEOUT_S):
            return list(run.take_state(await read_state()))
    return []


def waiting_events(state: SessionState) -> list[ToolApprovalRequested | ToolCallWaiting]:
    """The events that told of the calls which wait in this state."""
    common: dict[str, Any] = {
        "sender_id": state.sender_id,
        "thread_id": None if state.thread_id == DEFAULT_THREAD else state.thread_id,
        "timestamp": timestamp(),
        "run_id": state.run.id if state.run else None,
    }
    return [
        *(ToolApprovalRequested(**msgspec.structs.asdict(call), **common) for call in state.pending_approvals),
        *(ToolCallWaiting(**msgspec.structs.asdict(call), **common) for call in state.waiting_calls),
    ]


def _made_up(event: AnyEvent) -> Update:
    return Update(event, msgspec.json.encode(event))


class RunFilter:
    """Picks, from all of a thread's events, those of the run that answers one message.

    Deltas are not stored. So after a gap they are held back, and the rest of the text comes as one at its end.
    """

    def __init__(self, message_id: str) -> None:
        self._message_id = message_id
        self._run_id: str | None = None
        self._offsets: dict[tuple[str, str], int] = {}
        self._ended_entries: set[str] = set()
        self._waits: set[tuple[str, str, str]] = set()

    @property
    def is_found(self) -> bool:
        """Whether it is known which run answers the message."""
        return self._run_id is not None

    def take_state(self, state: SessionState) -> Iterator[AnyEvent]:
        """The calls that wait, if their events were missed."""
        if state.run and self._message_id in state.run.message_ids:
            self._run_id = state.run.id
            for event in waiting_events(state):
                yield from self.take(event)

    def take(self, event: AnyEvent) -> Iterator[AnyEvent]:
        """What to pass on in its place."""
        if self._names_the_message(event):
            self._run_id = event.run_id
        if self._run_id is None or event.run_id != self._run_id:
            return
        match event:
            case MessageUpdate():
                yield from self._new_part(event)
                return
            case ToolApprovalRequested() | ToolCallWaiting():
                if (wait := (event.type, event.call_id, event.expires_at)) in self._waits:
                    return
                self._waits.add(wait)
            case MessageEnd():
                yield from self._missing_text(event)
                self._ended_entries.add(event.entry_id)
            case LlmRetry() | AgentStart(resumed=True):
                self._offsets.clear()
        yield event

    def _names_the_message(self, event: AnyEvent) -> bool:
        if isinstance(event, AgentStart):
            return self._message_id in event.message_ids
        return isinstance(event, MessageEnd) and event.message_id == self._message_id

    def _new_part(self, update: MessageUpdate) -> Iterator[MessageUpdate]:
        key = update.entry_id, update.kind
        known, end = self._offsets.get(key, 0), update.offset + len(update.delta)
        if update.offset <= known < end and update.entry_id not in self._ended_entries:
            self._offsets[key] = end
            rest = update.delta[known - update.offset :]
            yield update if known == update.offset else msgspec.structs.replace(update, offset=known, delta=rest)

    def _missing_text(self, end: MessageEnd) -> Iterator[MessageUpdate]:
        if isinstance(end.message, AssistantMessage):
            whole = MessageUpdate(end.entry_id, "text", 0, text_of(end.message.content))
            whole.sender_id, whole.timestamp, whole.run_id = end.sender_id, end.timestamp, end.run_id
            whole.thread_id = end.thread_id
            yield from self._new_part(whole)
