"""One thread in the service: the `Host` of its conversation.

There is one way to recover from anything: load the session again and submit what is unanswered.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, cast

import structlog

from natter.agent.errors import AgentError, BusError, StorageError, Suspended, UnreadableSession
from natter.agent.events import Event, MessageEnd, Reply, SessionStart, ToolApprovalResolved
from natter.agent.messages import UserMessage
from natter.bus.erasure import erase_thread_data
from natter.bus.journal import JetStreamJournal
from natter.bus.storage import STORAGE_FULL
from natter.conversation.conversation import Conversation
from natter.protocol.inputs import Delete, Input, Timer
from natter.protocol.subjects import SessionId
from natter.runtime.indexer import Indexer
from natter.session.journal import Deleted
from natter.session.session import Session
from natter.session.state import State

if TYPE_CHECKING:
    from natter.runtime.actor import Actor

log = structlog.get_logger()

_BASE_BYTES = 11 << 10
_BYTES_IN_MEMORY_FOR_EACH_STORED = 3
_FAULTS_BEFORE_GIVING_UP = 3
_HELD_POLL_S = 0.1
_WATCHDOG_S = 60


class Thread:
    def __init__(self, actor: "Actor", name: SessionId) -> None:
        self.name, self.id = name, name.thread_id
        self.conversation: Conversation | None = None
        self.failure: Exception | None = None
        self.is_announced = False
        self.indexer = Indexer(actor, name)
        self._actor, self._replica, self._mailbox = actor, actor.replica, actor.mailbox
        self._journal: JetStreamJournal | None = None
        self._discarding: asyncio.Task[None] | None = None
        self._faults = 0
        self._is_index_checked = False

    @property
    def is_working(self) -> bool:
        return bool(self.conversation and self.conversation.is_working)

    @property
    def is_parked(self) -> bool:
        run = self.conversation and self.conversation.session.state.run
        return bool(run and run.is_parked)

    @property
    def size_bytes(self) -> int:
        stored = self.conversation.session.size_bytes if self.conversation else 0
        return _BASE_BYTES + _BYTES_IN_MEMORY_FOR_EACH_STORED * stored

    async def open(self) -> None:
        """Leaves `conversation` None if it has to be tried again."""
        replica, journal = self._replica, self._journal_of(self.name.token)
        async with replica.admission.load():
            started = time.monotonic()
            session = await Session.load(self.name.sender_id, journal, replica.image_limits)
        if journal.position:
            replica.metrics.recovery.observe(time.monotonic() - started)
        if self.indexer.is_listed:
            await self.indexer.read_record()
        if await self._wait_for_holder(session, journal) or self._actor.is_suspended:
            return
        session.on_stored = self.indexer.on_stored
        self.conversation = Conversation(replica.setup, self.name, session, self, self._actor.limits)
        self._journal, self._is_index_checked = journal, False
        self.indexer.on_loaded(session.state)
        replica.admission.count(self, self.size_bytes)

    async def resume(self, first: Input) -> None:
        """`first` is the input that the session was loaded for."""
        conversation = self.conversation
        assert conversation
        if conversation.session.state.run or conversation.has_own_work:
            self._announce(conversation)
            if conversation.knows(first):
                await self._catch_up(conversation)  # before the run can acknowledge it
            await conversation.resume()

    async def submit(self, one: Input) -> None:
        conversation, mailbox = self.conversation, self._mailbox
        assert conversation
        state, is_direct = conversation.session.state, mailbox.is_direct(one)
        if one.key and not mailbox.holds(one):
            return  # the run that was resumed for it has answered or parked it
        if is_direct:
            _place(one, state)
        elif await self._is_erased(one, state):
            mailbox.ack(one)
            return
        elif _is_forgotten(one, conversation):
            await mailbox.dead_letter(one, "redelivered after its ID was forgotten; not run again")
            mailbox.ack(one)
            return
        if one.error:
            await mailbox.refuse(one, one.error)
        elif isinstance(one.command, Timer):
            await self._on_timer(conversation, one)
        elif conversation.knows(one):
            await self._submit_again(conversation, one)
        else:
            await self._submit_new(conversation, one)
        if not conversation.is_working:
            self.on_idle(None)
        elif is_direct and conversation.has_own_work and not self._replica.index.problem:
            await self._replica.timers.add(self.name, time.time() + _WATCHDOG_S)  # the inbox has nothing for a crash

    async def start_over(self, error: Exception) -> None:
        if self.conversation:
            await self.conversation.close()
        if self._discarding:  # without its marker, what was unanswered would run again
            await asyncio.gather(self._discarding, return_exceptions=True)
        self.conversation = self.failure = self._discarding = None
        self._replica.admission.count(self, 0)
        names = {"session_id": self.name.sender_id} | ({"thread_id": self.id} if self.name.named_thread else {})
        if isinstance(error, UnreadableSession):
            log.error("session_unreadable", **names, error=str(error))
            await self._give_up(str(error))
        elif isinstance(error, StorageError | BusError):
            log.warning("session_reloaded", **names, error=str(error))
            await asyncio.sleep(0.05)
        else:
            log.error("session_failed", **names, exc_info=error)
            self._faults += 1
            await asyncio.sleep(0.05)
            if self._faults >= _FAULTS_BEFORE_GIVING_UP:
                await self._give_up(
                    "an unexpected error keeps this session from running; the service's log has details"
                )
        self._mailbox.start_over(self.id)

    def discard_for(self, deletion: Input, is_direct: bool) -> None:
        """With no room at all, a `delete` would wait behind writes that need the room which it frees."""
        conversation = self.conversation
        if not (conversation and self._journal) or (self._discarding and not self._discarding.done()):
            return
        state = conversation.session.state
        if is_direct:
            _place(deletion, state)
        elif _is_before(deletion, state.deleted) or _is_forgotten(deletion, conversation):
            return
        if not conversation.knows(deletion):
            assert isinstance(deletion.command, Delete)
            erase = self._actor.free_room if deletion.command.thread_id is None else lambda: asyncio.sleep(0)
            marker = Deleted(deletion.sequence, deletion.arrived, deletion.command.thread_id is not None)
            self._discarding = self._journal.discard(marker, erase)

    def abandon(self) -> None:
        """Stops at once and writes nothing more."""
        self.indexer.alarm.set(None)
        if self._discarding:
            self._discarding.cancel()
        if self.conversation:
            self.conversation.abandon()
        self._replica.admission.count(self, 0)

    def leave_memory(self) -> None:
        """Opens the cycles that hold the history, so that it is freed now and not at the next full collection."""
        self.abandon()
        if self.conversation and not self.is_working:
            del self.conversation.helpers.parent
            self.conversation = None

    def on_event(self, event: Event) -> None:
        replica = self._replica
        replica.outbox.event(self._actor.token, event)
        replica.telemetry.event(event)
        if type(event) is MessageEnd:
            if event.message_id and (one := self._mailbox.joined_run(self.id, event.message_id)):
                replica.telemetry.joined_run(one.first_arrived)
            replica.admission.count(self, 0 if self._actor.is_suspended else self.size_bytes)
        elif type(event) is ToolApprovalResolved:
            self._actor.decided_at = time.time_ns()

    async def on_reply(self, reply: Reply) -> None:
        if self.conversation and not self._actor.is_handed_over:
            owed = self.conversation.session.state.owed.get(reply.id)
            keep = self.conversation.has_own_work
            await self._mailbox.settle(self.id, reply, owed.returns if owed else (), keep=keep)
            self._faults = 0

    def on_saved(self) -> Coroutine[None, None, None]:
        return self.indexer.update(self.conversation)

    def inputs_to_park(self, input_ids: list[str]) -> list[Input]:
        """An older replica would neither expire a parked call nor know where its reply has to go."""
        if self._replica.setup.why_not_upgraded():
            return []
        return [one for one in self._mailbox.inputs(self.id) if one.id in input_ids and not one.error]

    def acknowledge(self, inputs: list[Input]) -> None:
        """While a helper works, they stay in the inbox to bring a replica back after a crash."""
        keep = self.conversation and self.conversation.has_helpers_work
        for one in inputs:
            (self._mailbox.keep if keep else self._mailbox.ack)(one)

    def on_idle(self, error: Exception | None) -> None:
        self._replica.admission.count(self, 0)
        if self._actor.is_suspended:
            pass  # the next owner gets what is kept
        elif error:
            self.failure = error
        elif self.conversation and not self.failure:
            if self.is_parked or not self.conversation.has_own_work:
                self._mailbox.ack_kept(self.id)
            # Were what waits behind an approval to fill the input budget, the decision could not be pulled.
            self._mailbox.stop_counting(self.id)
        self._actor.wake()

    async def fetch(self, waiting: Input) -> UserMessage:
        try:
            if (message := await self._mailbox.fetch(waiting)) and self.conversation:
                await self.conversation.screen(fetched := dataclasses.replace(waiting, message=message))
                return cast(UserMessage, fetched.message)
        except AgentError:
            # A refusal uses no ID up, so the copies that waited for this message's reply now stand for themselves.
            self._mailbox.read_again(self._mailbox.copies(waiting))
            self._actor.wake()
            raise
        raise Suspended  # the partition has gone

    async def load_helper(self, helper_id: str) -> Session:
        replica, token = self._replica, self.name.helper_token(helper_id)
        while True:
            journal = self._journal_of(token)
            journal.keeps_snapshots = False  # a helper has one run
            session = await Session.load(self.name.sender_id, journal, replica.image_limits)
            if not await self._wait_for_holder(session, journal):
                session.on_stored = replica.recorder.tally.add
                return session

    def on_helper_event(self, event: Event) -> None:
        self._replica.telemetry.event(event)

    def on_helper_end(self, helper_id: str) -> None:
        """Its journal stays for operators to read, until the thread is erased."""

    async def wait_for_lease(self) -> bool:
        return await self._replica.ownership.wait_for_lease()

    async def erase_other_data(self, marker: Deleted, *, all_threads: bool) -> None:
        self.is_announced = False
        self.indexer.on_erased()
        if all_threads:
            await self._actor.erase_all(marker)
        else:
            await erase_thread_data(self._replica.index, self.name, self.wait_for_lease)

    def _journal_of(self, token: str) -> JetStreamJournal:
        replica = self._replica
        return JetStreamJournal(replica.js, replica.names, token, replica.ownership.wait_for_lease, replica.storage)

    async def _wait_for_holder(self, session: Session, journal: JetStreamJournal) -> bool:
        """Waits while the previous owner is finishing a step. True if it has written since."""
        if not (held := session.state.held):
            return False
        position, deadline = journal.position, time.monotonic() + held.seconds
        while held.replica in self._replica.ownership.members.alive and time.monotonic() < deadline:
            await asyncio.sleep(_HELD_POLL_S)
            await journal.open()
            if journal.position != position:
                return True
        return False

    async def _is_erased(self, one: Input, state: State) -> bool:
        if (
            self.name.named_thread
            and self.indexer.is_listed
            and _is_before(one, (await self._actor.thread_list.read()).deleted)
        ):
            return True
        return _is_before(one, state.deleted)

    async def _submit_new(self, conversation: Conversation, one: Input) -> None:
        if not isinstance(one.command, Delete):
            self._announce(conversation)
        try:
            await self._check_thread(conversation, one)
            if not one.command:
                await self._check_room()
                if (conversation.is_working or self.is_parked) and self._mailbox.is_large(one):
                    self._mailbox.leave_in_inbox(one)
                else:
                    one.message = await self._mailbox.fetch(one)
        except AgentError as error:
            # Through the journal, since the cause may be gone by the time the input is redelivered.
            conversation.writer.refuse(one, error)
            await conversation.writer.save()
            await conversation.start()
        else:
            await conversation.submit(one)

    async def _submit_again(self, conversation: Conversation, one: Input) -> None:
        await self._catch_up(conversation)
        if self._mailbox.holds(one):
            self._mailbox.keep_copy(one)
            await conversation.submit(one)

    async def _catch_up(self, conversation: Conversation) -> None:
        """Input may come again because of a crash, before the index or the sender had all that followed from it."""
        if not self._is_index_checked:
            self._is_index_checked = True
            self.indexer.on_redelivery()
            if self.is_parked or conversation.session.state.helpers:
                conversation.waits.announce()
            await conversation.writer.save(refresh=True)

    async def _on_timer(self, conversation: Conversation, timer: Input) -> None:
        self._replica.telemetry.timer_fired()
        self.indexer.on_timer()
        await conversation.submit(timer)
        await conversation.writer.save(refresh=True)
        self._mailbox.keep(timer)

    async def _check_thread(self, conversation: Conversation, one: Input) -> None:
        is_new = self.name.named_thread and conversation.session.state.header is None
        names_thread = isinstance(one.command, Delete) and one.command.thread_id is not None
        if (is_new or names_thread) and (problem := self._replica.setup.why_not_upgraded()):
            raise AgentError("busy", f"threads cannot be used yet: {problem}")
        if not one.command and not self.is_working:
            self._actor.check_busy_threads()
        limit = self._replica.limits.threads
        if is_new and not names_thread and (await self._actor.thread_list.read()).count >= limit:
            raise AgentError("too_large", f"this sender has {limit} threads already (limits.threads); delete one")

    async def _check_room(self) -> None:
        if (storage := self._replica.storage).is_full:
            await storage.look()
            if storage.is_full:
                raise AgentError("busy", f"{STORAGE_FULL}, so no new message is taken; send it again later")

    def _announce(self, conversation: Conversation) -> None:
        if not self.is_announced:
            self.is_announced = True
            conversation.writer.emit(SessionStart(restored=conversation.session.state.header is not None))

    async def _give_up(self, reason: str) -> None:
        """Leaves the journal as it is. The dead letters keep the input for when the session can be served."""
        self._mailbox.ack_kept(self.id)
        for one in self._mailbox.inputs(self.id):
            if isinstance(one.command, Timer):
                self._mailbox.ack(one)
                continue
            with contextlib.suppress(KeyError):  # a copy of one that was just refused
                await self._mailbox.dead_letter(one, reason)
                await self._mailbox.refuse(one, AgentError("internal", reason))


def _place(direct: Input, state: State) -> None:
    """Puts a direct command after all input in the journal, some of which a new owner may not have pulled yet."""
    direct.arrived = max(
        direct.arrived,
        state.forgotten_until,
        state.deleted.arrived if state.deleted else 0,
        *(arrived for _, arrived in state.answered.values()),
        *(one.arrived for one in (state.run.inputs if state.run else ())),
    )


def _is_before(one: Input, deleted: Deleted | None) -> bool:
    return deleted is not None and one.sequence < deleted.sequence and one.arrived <= deleted.arrived


def _is_forgotten(one: Input, conversation: Conversation) -> bool:
    is_old = one.arrived <= conversation.session.state.forgotten_until
    return is_old and not (isinstance(one.command, Timer) or conversation.knows(one))
