"""One sender in the service: feeds deliveries to the conversation, and is its `Host`.

There is one way to recover from anything: load the session again and submit what is unanswered.
"""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable
from typing import Literal

import structlog

from natter.agent.errors import AgentError, BusError, StorageError, UnreadableSession
from natter.agent.events import Event, MessageEnd, SessionEnd, SessionStart, ToolApprovalRequested
from natter.agent.reply import Reply
from natter.bus.delivery import Delivery
from natter.bus.journal import JetStreamJournal
from natter.conversation.conversation import Conversation
from natter.conversation.inputs import Delete
from natter.runtime.replica import Replica
from natter.runtime.unanswered import Received, Unanswered
from natter.session.session import Session
from natter.tools.catalogue import erase_files

log = structlog.get_logger()

_BASE_BYTES = 8 << 10
_BYTES_IN_MEMORY_FOR_EACH_STORED = 3
_FAULTS_BEFORE_GIVING_UP = 3
_HELD_POLL_S = 0.1


class Actor:
    def __init__(
        self, replica: Replica, sender_id: str, token: str, partition: int, on_idle: Callable[["Actor"], None]
    ) -> None:
        self.sender_id, self.token, self.partition = sender_id, token, partition
        self.conversation: Conversation | None = None
        self._replica, self._on_idle = replica, on_idle
        self._unanswered = Unanswered(replica, sender_id, token)
        self._mailbox: collections.deque[Received] = collections.deque()
        self._reader: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._faults = 0
        self._announced = self._paused = self._lingering = False

    @property
    def is_idle(self) -> bool:
        return self._reader is None and not (self.conversation and self.conversation.is_working)

    @property
    def size_bytes(self) -> int:
        stored = self.conversation.session.size_bytes if self.conversation else 0
        return _BASE_BYTES + _BYTES_IN_MEMORY_FOR_EACH_STORED * stored

    def deliver(self, delivery: Delivery, from_operator: bool) -> None:
        if received := self._unanswered.add(delivery, from_operator):
            self._mailbox.append(received)
        self._wake()

    def tell(self, event: Event) -> None:
        """News from outside the session. One that was deleted stays silent."""
        if self._announced and self.conversation:
            self.conversation.ledger.emit(event)

    def pause(self) -> None:
        self._paused = True
        if self.conversation:
            self.conversation.pause()

    async def linger(self, seconds: float) -> None:
        """Goes on with the step under way after the partition has gone. The next owner publishes any reply."""
        await self._stop_reading()
        if self.conversation:
            with contextlib.suppress(StorageError, BusError):
                await self.conversation.hold(seconds)
        self._lingering = True
        self._unanswered.let_go()

    def leave_memory(self, reason: Literal["idle", "memory", "moved"]) -> None:
        if self._announced and self.conversation:
            self.conversation.ledger.emit(SessionEnd(reason))
        self._unanswered.let_go()
        self.conversation = None

    async def release(self) -> None:
        """Cuts short what has not finished in time."""
        await self._stop_reading()
        if self.conversation:
            with contextlib.suppress(StorageError, BusError, TimeoutError):
                async with asyncio.timeout(1):
                    await self.conversation.release()

    def abandon(self) -> None:
        """Stops at once and writes nothing more."""
        self._paused = True
        if self._reader:
            self._reader.cancel()
        if self.conversation:
            self.conversation.abandon()
        self._unanswered.let_go()

    def on_event(self, event: Event) -> None:
        self._replica.outbox.event(self.token, event)
        self._replica.telemetry.event(event)
        if isinstance(event, MessageEnd):
            if event.message_id and (received := self._unanswered.find(event.message_id)):
                self._replica.telemetry.joined_run(received.first_arrived)
        elif isinstance(event, ToolApprovalRequested):
            # Were these to fill the input budget, the approvals that they wait for could not be pulled.
            for received in self._unanswered.inputs.values():
                received.delivery.release()

    async def on_reply(self, reply: Reply) -> None:
        if not self._lingering:
            await self._unanswered.settle(reply)
            self._faults = 0

    def on_rest(self, error: Exception | None) -> None:
        if error and not self._paused:
            self._failure = error
            self._wake()
        elif self.is_idle:
            self._on_idle(self)

    async def wait_for_lease(self) -> bool:
        return await self._replica.ownership.wait_for_lease()

    async def erase_traces(self) -> None:
        self._announced = False
        # After a freeze, what is there may belong to the sender's next session.
        await self.wait_for_lease()
        await self._replica.files.erase(self.token)
        await self.wait_for_lease()
        await self._replica.outbox.erase(self.token)
        await self.wait_for_lease()
        await erase_files(self._replica.setup.toolbox, self.sender_id)

    def _wake(self) -> None:
        if self._reader is None and not self._paused:
            self._reader = asyncio.create_task(self._read_mailbox())
            self._reader.add_done_callback(self._reader_done)

    def _reader_done(self, _: object) -> None:
        self._reader = None
        if (self._mailbox or self._failure) and not self._paused:
            self._wake()
        elif self.is_idle:
            self._on_idle(self)

    async def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    async def _read_mailbox(self) -> None:
        while (self._mailbox or self._failure) and not self._paused:
            try:
                if self._failure:
                    await self._start_over(self._failure)
                elif self.conversation is None:
                    await self._open()
                elif (received := self._mailbox.popleft()) in self._unanswered:
                    await self._submit(self.conversation, received)
            except Exception as error:
                self._failure = error

    async def _open(self) -> None:
        replica, started = self._replica, time.monotonic()
        journal = JetStreamJournal(replica.js, replica.names, self.token, self.wait_for_lease)
        session = await Session.load(self.sender_id, journal)
        if journal.position:
            replica.metrics.recovery.observe(time.monotonic() - started)
        if await self._wait_for_holder(session, journal) or self._paused:
            return
        self.conversation = Conversation(replica.setup, session, self)
        if session.state.run:
            self._announce(self.conversation)
            await self.conversation.resume()

    async def _wait_for_holder(self, session: Session, journal: JetStreamJournal) -> bool:
        """Waits while the previous owner is finishing a step. True if it has written since."""
        if not (held := session.state.held):
            return False
        position, deadline = journal.position, time.monotonic() + held.seconds
        while (
            held.replica in self._replica.ownership.members.alive and time.monotonic() < deadline and not self._paused
        ):
            await asyncio.sleep(_HELD_POLL_S)
            await journal.open()
            if journal.position != position:
                return True
        return False

    async def _submit(self, conversation: Conversation, received: Received) -> None:
        state, delivery = conversation.session.state, received.delivery
        is_known = conversation.knows(received.id, received.key)
        if state.deleted and delivery.sequence < state.deleted.sequence and delivery.arrived <= state.deleted.arrived:
            self._unanswered.ack(received)
            return
        if not is_known and delivery.arrived <= state.forgotten_until:
            await self._unanswered.dead_letter(received, "redelivered after its ID was forgotten; not run again")
            self._unanswered.ack(received)
            return
        if received.body.error:
            await self._unanswered.refuse(received, received.body.error)
            return
        if not is_known and not isinstance(received.body.command, Delete):
            self._announce(conversation)
        try:
            new = await self._unanswered.to_input(received, with_files=not is_known)
        except AgentError as error:
            # Through the journal, since the file may be there by the time the input is redelivered.
            conversation.ledger.refuse(await self._unanswered.to_input(received, with_files=False), error)
            await conversation.ledger.save()
            return
        await conversation.submit(new)
        if (run := conversation.session.state.run) and run.asked:
            delivery.release()  # like the input that was here when the approval was requested

    def _announce(self, conversation: Conversation) -> None:
        if not self._announced:
            self._announced = True
            conversation.ledger.emit(SessionStart(restored=conversation.session.state.header is not None))

    async def _start_over(self, error: Exception) -> None:
        if self.conversation:
            await self.conversation.close()
        self.conversation = self._failure = None
        if isinstance(error, UnreadableSession):
            log.error("session_unreadable", session_id=self.sender_id, error=str(error))
            await self._give_up(str(error))
        elif isinstance(error, StorageError | BusError):
            log.warning("session_reloaded", session_id=self.sender_id, error=str(error))
            await asyncio.sleep(0.05)
        else:
            log.error("session_failed", session_id=self.sender_id, exc_info=error)
            self._faults += 1
            await asyncio.sleep(0.05)
            if self._faults >= _FAULTS_BEFORE_GIVING_UP:
                await self._give_up(
                    "an unexpected error keeps this session from running; the service's log has details"
                )
        self._mailbox = collections.deque(self._unanswered.inputs.values())

    async def _give_up(self, reason: str) -> None:
        """Leaves the journal as it is. The dead letters keep the input for when the session can be served."""
        for received in list(self._unanswered.inputs.values()):
            await self._unanswered.dead_letter(received, reason)
            await self._unanswered.refuse(received, AgentError("internal", reason))
