"""One sender in the service: feeds deliveries to the conversation, and is its `Host`.

There is one way to recover from anything: load the session again and submit what is unanswered.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Literal

import structlog

from natter.agent.errors import AgentError, BusError, StorageError, Suspended, UnreadableSession
from natter.agent.events import (
    Event,
    MessageEnd,
    Reply,
    SessionEnd,
    SessionStart,
    ToolApprovalRequested,
    ToolApprovalResolved,
)
from natter.bus.inbox import Delivery, DirectDelivery
from natter.bus.journal import JetStreamJournal
from natter.bus.storage import STORAGE_FULL
from natter.conversation.conversation import Conversation
from natter.protocol.inputs import Delete, Input, Open, Prompt
from natter.runtime.mailbox import Mailbox, Received
from natter.runtime.replica import Replica
from natter.session.journal import Deleted
from natter.session.session import Session
from natter.session.state import State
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
        self._mailbox = Mailbox(replica, sender_id, token)
        self._reader: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._journal: JetStreamJournal | None = None
        self._discarding: asyncio.Task[None] | None = None
        self._faults = self._decided_at = 0
        self._announced = self._suspended = self._handed_over = False

    @property
    def is_idle(self) -> bool:
        return self._reader is None and not (self.conversation and self.conversation.is_working)

    @property
    def size_bytes(self) -> int:
        stored = self.conversation.session.size_bytes if self.conversation else 0
        return _BASE_BYTES + _BYTES_IN_MEMORY_FOR_EACH_STORED * stored

    @property
    def unanswered_since(self) -> int | None:
        """In nanoseconds. The time up to the last approval was a person's, and does not count."""
        arrived = self._mailbox.oldest_arrival
        return None if arrived is None or self._awaits_approval else max(arrived, self._decided_at)

    def erase_for_room(self) -> None:
        """With no room at all, a `delete` would wait behind writes that need the room which it frees."""
        conversation = self.conversation
        if (
            not (conversation and self._journal)
            or self._suspended
            or (self._discarding and not self._discarding.done())
        ):
            return
        state = conversation.session.state
        for received in self._mailbox.deletions():
            delivery = received.delivery
            _place(delivery, state)
            is_old = _is_erased(delivery, state) or _is_forgotten(delivery, state)
            if not (is_old or conversation.knows(received.id, received.key)):
                marker = Deleted(delivery.sequence, delivery.arrived)
                self._discarding = self._journal.discard(marker, self._erase_stored)
                return

    def deliver(self, delivery: Delivery) -> None:
        self._mailbox.add(delivery)
        self._wake()

    def tell(self, event: Event) -> None:
        """News from outside the session. One that was deleted stays silent."""
        if self._announced and self.conversation:
            self.conversation.writer.emit(event)

    def pause(self) -> None:
        self._suspended = True
        if self.conversation:
            self.conversation.pause()
        elif self._reader:
            self._reader.cancel()  # nothing has begun, so the next owner can have it at once

    async def finish_step(self, seconds: float) -> None:
        """Goes on with the step under way after the partition has gone. The next owner publishes any reply."""
        await self._stop_reading()
        if self.conversation:
            with contextlib.suppress(StorageError, BusError):
                await self.conversation.hold(seconds)
        self._handed_over = True
        self._mailbox.release()

    def evict(self, reason: Literal["idle", "memory", "moved"]) -> None:
        if self._announced and self.conversation:
            self.conversation.writer.emit(SessionEnd(reason))
        self._mailbox.release()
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
        self._suspended = True
        for task in (self._reader, self._discarding):
            if task:
                task.cancel()
        if self.conversation:
            self.conversation.abandon()
        self._mailbox.release()
        self._replica.admission.count(self, 0)

    def on_event(self, event: Event) -> None:
        self._replica.outbox.event(self.token, event)
        self._replica.telemetry.event(event)
        if isinstance(event, MessageEnd):
            if event.message_id and (received := self._mailbox.joined_run(event.message_id)):
                self._replica.telemetry.joined_run(received.first_arrived)
            self._count_size()
        elif isinstance(event, ToolApprovalRequested):
            # Were these to fill the input budget, the approvals that they wait for could not be pulled.
            self._mailbox.stop_counting()
            self._count_size()
        elif isinstance(event, ToolApprovalResolved):
            self._decided_at = time.time_ns()

    async def on_reply(self, reply: Reply) -> None:
        if not self._handed_over:
            await self._mailbox.settle(reply)
            self._faults = 0

    def on_idle(self, error: Exception | None) -> None:
        if error and not self._suspended:
            self._failure = error
            self._wake()
        elif self.is_idle:
            self._become_idle()

    async def fetch(self, waiting: Input) -> Prompt:
        if not (received := self._mailbox.find(waiting.key)):
            raise Suspended  # the partition has gone
        try:
            return await self._mailbox.prompt(received)
        except AgentError:
            self._mailbox.read_copies_again(received)
            self._wake()
            raise

    async def wait_for_lease(self) -> bool:
        return await self._replica.ownership.wait_for_lease()

    async def erase_other_data(self) -> None:
        self._announced = False
        # After a freeze, what is there may belong to the sender's next session.
        await self.wait_for_lease()
        await self._replica.files.erase(self.token)
        await self.wait_for_lease()
        await self._replica.outbox.erase(self.token)
        await self.wait_for_lease()
        await erase_files(self._replica.setup.toolbox, self.sender_id)

    async def _erase_stored(self) -> None:
        await self._replica.files.erase(self.token)
        await self._replica.outbox.erase(self.token)

    def _wake(self) -> None:
        if self._reader is None and not self._suspended:
            self._reader = asyncio.create_task(self._read_mailbox())
            self._reader.add_done_callback(self._reader_done)

    def _reader_done(self, _: object) -> None:
        self._reader = None
        if self._has_work:
            self._wake()
        elif self.is_idle:
            self._become_idle()

    @property
    def _has_work(self) -> bool:
        return bool(self._mailbox.unread or self._failure) and not self._suspended

    @property
    def _awaits_approval(self) -> bool:
        run = self.conversation and self.conversation.session.state.run
        return bool(run and run.asked)

    def _count_size(self) -> None:
        """A session that waits for a person must not keep others out, as the decision may be behind them."""
        self._replica.admission.count(self, 0 if self._suspended or self._awaits_approval else self.size_bytes)

    def _become_idle(self) -> None:
        self._replica.admission.count(self, 0)
        self._on_idle(self)

    async def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    async def _read_mailbox(self) -> None:
        while self._has_work:
            try:
                if self._failure:
                    await self._start_over(self._failure)
                elif self.conversation is None:
                    await self._open()
                elif received := await self._mailbox.read_next():
                    await self._submit(self.conversation, received)
            except Exception as error:
                self._failure = error

    async def _open(self) -> None:
        replica = self._replica
        journal = JetStreamJournal(replica.js, replica.names, self.token, self.wait_for_lease, replica.storage)
        replica.admission.count(self, 0)
        async with replica.admission.load():
            started = time.monotonic()
            session = await Session.load(self.sender_id, journal, replica.image_limits)
        if journal.position:
            replica.metrics.recovery.observe(time.monotonic() - started)
        if await self._wait_for_holder(session, journal) or self._suspended:
            return
        self.conversation, self._journal = Conversation(replica.setup, session, self), journal
        self._count_size()
        if session.state.run:
            self._announce(self.conversation)
            await self.conversation.resume()

    async def _wait_for_holder(self, session: Session, journal: JetStreamJournal) -> bool:
        """Waits while the previous owner is finishing a step. True if it has written since."""
        if not (held := session.state.held):
            return False
        position, deadline = journal.position, time.monotonic() + held.seconds
        while (
            held.replica in self._replica.ownership.members.alive
            and time.monotonic() < deadline
            and not self._suspended
        ):
            await asyncio.sleep(_HELD_POLL_S)
            await journal.open()
            if journal.position != position:
                return True
        return False

    async def _submit(self, conversation: Conversation, received: Received) -> None:
        state, delivery = conversation.session.state, received.delivery
        is_known = conversation.knows(received.id, received.key)
        _place(delivery, state)
        if _is_erased(delivery, state):
            self._mailbox.ack(received)
            return
        if not is_known and _is_forgotten(delivery, state):
            await self._mailbox.dead_letter(received, "redelivered after its ID was forgotten; not run again")
            self._mailbox.ack(received)
            return
        if received.body.error:
            await self._mailbox.refuse(received, received.body.error)
            return
        if not is_known and not isinstance(received.body.command, Delete):
            self._announce(conversation)
        try:
            said = Open() if is_known else await self._prompt_for(conversation, received)
        except AgentError as error:
            # Through the journal, since the file may be there by the time the input is redelivered.
            conversation.writer.refuse(self._mailbox.to_input(received), error)
            await conversation.writer.save()
            return
        if is_known:
            self._mailbox.keep_copy(received)
        await conversation.submit(self._mailbox.to_input(received, said))
        if self._awaits_approval:
            delivery.limit_charge(0)  # like the input that was here when the approval was requested

    async def _prompt_for(self, conversation: Conversation, received: Received) -> Prompt | None:
        """None for a command, and for a large message that has to wait."""
        if received.body.command:
            return None
        if (storage := self._replica.storage).is_full:
            await storage.look()
            if storage.is_full:
                raise AgentError("busy", f"{STORAGE_FULL}, so no new message is taken; send it again later")
        if conversation.is_working and received.is_large:
            self._mailbox.leave_in_inbox(received)
            return None
        return await self._mailbox.prompt(received)

    def _announce(self, conversation: Conversation) -> None:
        if not self._announced:
            self._announced = True
            conversation.writer.emit(SessionStart(restored=conversation.session.state.header is not None))

    async def _start_over(self, error: Exception) -> None:
        if self.conversation:
            await self.conversation.close()
        if self._discarding:  # without its marker, what was unanswered would run again
            await asyncio.gather(self._discarding, return_exceptions=True)
        self.conversation = self._failure = self._discarding = None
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
        self._mailbox.start_over()

    async def _give_up(self, reason: str) -> None:
        """Leaves the journal as it is. The dead letters keep the input for when the session can be served."""
        self._mailbox.start_over()
        while self._mailbox.unread:
            if received := await self._mailbox.read_next():
                await self._mailbox.dead_letter(received, reason)
                await self._mailbox.refuse(received, AgentError("internal", reason))


def _place(delivery: Delivery, state: State) -> None:
    """Puts a direct command after all input in the journal, some of which a new owner may not have pulled yet."""
    if isinstance(delivery, DirectDelivery):
        delivery.arrived = max(
            delivery.arrived,
            state.forgotten_until,
            state.deleted.arrived if state.deleted else 0,
            *(arrived for _, arrived in state.answered.values()),
            *(one.arrived for one in (state.run.inputs if state.run else ())),
        )


def _is_erased(delivery: Delivery, state: State) -> bool:
    deleted = state.deleted
    is_before = deleted is not None and delivery.sequence < deleted.sequence and delivery.arrived <= deleted.arrived
    return is_before and not isinstance(delivery, DirectDelivery)


def _is_forgotten(delivery: Delivery, state: State) -> bool:
    return delivery.arrived <= state.forgotten_until and not isinstance(delivery, DirectDelivery)
