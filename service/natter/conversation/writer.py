"""Keeps the outside from hearing of anything that is not stored yet."""

import asyncio
import collections
from collections.abc import Callable, Sequence
from typing import Literal

from natter.agent.errors import AgentError, StorageError
from natter.agent.events import Event, Reply
from natter.agent.messages import Usage
from natter.agent.run import Ending
from natter.agent.state import Joined
from natter.agent.text import new_id, timestamp
from natter.conversation.audit import CommandAudit
from natter.conversation.budgets import SenderLimits
from natter.conversation.setup import Host, Setup
from natter.protocol.inputs import Input, refusal
from natter.protocol.subjects import SessionId
from natter.session.entries import RequestInfo
from natter.session.images import references_in
from natter.session.journal import Replied
from natter.session.session import Session

_NO_USAGE = Usage()


class SessionWriter:
    """Events and replies wait, in order, until what was staged before them is committed."""

    def __init__(self, setup: Setup, name: SessionId, session: Session, host: Host, limits: SenderLimits) -> None:
        self.name, self.session, self.host, self.limits = name, session, host, limits
        self._hooks, self._budget, self._thread_id = setup.agent.hooks, setup.budget, name.named_thread
        self._setup = setup
        self._held: collections.deque[Event | Reply | Callable[[], None]] = collections.deque()
        self.commands = CommandAudit()
        self._saving = asyncio.Lock()
        self._changes = self._changes_told = 0
        self._failure: StorageError | None = None

    def emit(self, event: Event) -> None:
        event.sender_id, event.thread_id, event.timestamp = self.name.sender_id, self._thread_id, timestamp()
        if self._held or self.session.is_dirty:
            self._held.append(event)
        else:
            self._send(event)

    def check_day(self) -> None:
        """Raises `AgentError` if the sender's daily budget is used up."""
        self.limits.check_day(self.name.thread_id, self.session.state.totals, self._budget)

    def once_stored(self, report: Callable[[], None]) -> None:
        """Calls it when what has been staged is committed."""
        self._held.append(report)

    def answer(
        self, inputs: Sequence[Joined], ending: Ending, usage: Usage = _NO_USAGE, unanswered: RequestInfo | None = None
    ) -> None:
        kind: Literal["command", "answer"] = "command" if all(one.is_command for one in inputs) else "answer"
        setup = self._setup
        reply = Reply(
            id=new_id(),
            kind=kind,
            sender_id=self.name.sender_id,
            in_reply_to=[one.input_id for one in inputs if not one.cause],
            status=ending.status,
            role="assistant",
            content=ending.content,
            stop_reason=ending.stop_reason,
            usage=usage,
            timestamp=timestamp(),
            error=ending.error,
            metadata={one.input_id: one.metadata for one in inputs if one.metadata is not None} or None,
            result=ending.result,
            data=ending.data,
            entry_id=self.session.state.branch.entry_id_of(ending.source) if ending.source else None,
            run_id=inputs[0].run_id or None,
            thread_id=self._thread_id,
            cause=inputs[0].cause,
            agent=setup.agent_of(self.session.state.branch).name if len(setup.agents) > 1 else None,
        )
        request = unanswered or setup.attribution(self.session.state.branch) if ending.error else None
        self._stage(reply, max(one.arrived for one in inputs), request)

    def refuse(self, refused: Input, error: AgentError) -> None:
        """Stored, because the same input might not be refused when it is redelivered."""
        self._stage(refusal(self.name.sender_id, refused, error), refused.arrived)

    def resend(self, reply: Reply) -> None:
        self._held.append(reply)

    async def save(self, *, refresh: bool = False) -> None:
        """With `refresh`, the host is told of it even if nothing has changed."""
        self._changes += refresh
        if not (self._held or self.session.is_dirty or self._failure or self._changes_told < self._changes):
            return
        async with self._saving:
            if self._failure:
                raise self._failure
            try:
                await self._flush()
            except StorageError as error:
                self._failure = error
                raise

    async def _flush(self) -> None:
        # What is held during the commit may describe later items, and waits for the next one.
        ready = len(self._held)
        if self.session.is_dirty:
            self._changes += 1
            await self.session.commit()
        if self._changes_told < (changes := self._changes):  # it stays so if an abort cancels this
            await self.host.on_saved()
            self._changes_told = changes
        while self._held and (ready > 0 or not self.session.is_dirty):
            item, ready = self._held[0], ready - 1
            if self.session.image_limits and references_in(item):
                [item] = await self.session.read_images([item])
            if isinstance(item, Reply):
                self.commands.replied(item)
                await self.host.on_reply(item)
            elif callable(item):
                item()
            else:
                self._send(item)
            self._held.popleft()

    def _stage(self, reply: Reply, arrived: int, request: RequestInfo | None = None) -> None:
        self.session.stage(Replied.of(reply, arrived, request))
        self._held.append(reply)

    def _send(self, event: Event) -> None:
        self.host.on_event(event)
        if not self._setup.depth:  # a helper's events reach the hooks as the sender gets them
            self._hooks.publish(event)
