"""Picks, from all of a sender's events, those of the run that answers one message."""

from collections.abc import Iterable, Iterator

import msgspec

from natter.agent.events import (
    AgentStart,
    AnyEvent,
    LlmRetry,
    MessageEnd,
    MessageUpdate,
    Reply,
    ToolApprovalRequested,
)
from natter.agent.messages import AssistantMessage, text_of
from natter.agent.text import timestamp
from natter.protocol.responses import SessionState


class RunFilter:
    """Deltas are not stored. So after a gap they are held back, and the rest of the text comes as one at its end."""

    def __init__(self, message_id: str) -> None:
        self.reply: Reply | None = None
        self._message_id = message_id
        self._run_id: str | None = None
        self._offsets: dict[tuple[str, str], int] = {}
        self._ended_entries: set[str] = set()
        self._asked_calls: set[str] = set()

    @property
    def is_found(self) -> bool:
        """Whether it is known which run answers the message."""
        return self._run_id is not None

    def take(self, items: Iterable[AnyEvent | Reply]) -> Iterator[AnyEvent]:
        """The events to pass on. It stops at the reply, and sets `reply`."""
        for item in items:
            if not isinstance(item, Reply):
                yield from self._pass_on(item)
            elif self._message_id in item.in_reply_to:
                self.reply = item
                return

    def take_state(self, state: SessionState) -> Iterator[AnyEvent]:
        """The questions whose events were missed."""
        if state.run and self._message_id in state.run.message_ids:
            self._run_id = state.run.id
            for pending in state.pending_approvals:
                question = ToolApprovalRequested(**msgspec.structs.asdict(pending))
                question.sender_id, question.timestamp, question.run_id = state.sender_id, timestamp(), state.run.id
                yield from self._pass_on(question)

    def _pass_on(self, event: AnyEvent) -> Iterator[AnyEvent]:
        if self._names_the_message(event):
            self._run_id = event.run_id
        if self._run_id is None or event.run_id != self._run_id:
            return
        match event:
            case MessageUpdate():
                yield from self._new_part(event)
                return
            case ToolApprovalRequested(call_id=call_id):
                if call_id in self._asked_calls:
                    return
                self._asked_calls.add(call_id)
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
            yield msgspec.structs.replace(update, offset=known, delta=update.delta[known - update.offset :])

    def _missing_text(self, end: MessageEnd) -> Iterator[MessageUpdate]:
        if isinstance(end.message, AssistantMessage):
            whole = MessageUpdate(end.entry_id, "text", 0, text_of(end.message.content))
            whole.sender_id, whole.timestamp, whole.run_id = end.sender_id, end.timestamp, end.run_id
            yield from self._new_part(whole)
