"""One sender in the service: reads their input in order, and hands each to its thread."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from typing import Literal

from natter.agent.errors import AgentError, BusError, StorageError, UnreadableSession
from natter.agent.events import Event, SessionEnd
from natter.agent.messages import DEFAULT_THREAD
from natter.bus.erasure import erase_sender_data
from natter.bus.inbox import Delivery
from natter.bus.index import ThreadList
from natter.conversation.budgets import SenderLimits
from natter.conversation.conversation import Conversation
from natter.protocol.inputs import Delete, Input, Timer
from natter.protocol.subjects import SessionId
from natter.runtime.mailbox import Mailbox
from natter.runtime.replica import Replica
from natter.runtime.thread import Thread
from natter.session.journal import Deleted
from natter.tools.catalogue import erase_files

_IDLE_THREADS = 8
_BUSY_THREADS = 64
_RETRY_S = 0.05

EndReason = Literal["idle", "memory", "moved"]


class Actor:
    def __init__(
        self, replica: Replica, sender_id: str, token: str, partition: int, on_idle: Callable[["Actor"], None]
    ) -> None:
        self.replica, self.sender_id, self.token, self.partition = replica, sender_id, token, partition
        self.mailbox = Mailbox(replica, sender_id, token)
        self.limits = SenderLimits(replica.limits.messages_per_minute, replica.limits.running_threads)
        self.thread_list = ThreadList(replica.index, token)
        self.threads: dict[str, Thread] = {}
        """Those in memory, the one that was used last at the end."""
        self.is_suspended = self.is_handed_over = False
        self.decided_at = 0
        self._on_idle = on_idle
        self._alarms: collections.deque[Input] = collections.deque()
        self._reader: asyncio.Task[None] | None = None
        self._is_waiting = False

    @property
    def conversations(self) -> list[Conversation]:
        return [thread.conversation for thread in self.threads.values() if thread.conversation]

    @property
    def is_idle(self) -> bool:
        return self._reader is None and not any(thread.is_working for thread in self.threads.values())

    @property
    def may_leave_memory(self) -> bool:
        """False while input or a timer waits that only this process knows of."""
        return self.mailbox.is_empty and not any(thread.indexer.alarm.is_set for thread in self.threads.values())

    @property
    def size_bytes(self) -> int:
        return sum(thread.size_bytes for thread in self.threads.values())

    @property
    def unanswered_since(self) -> int | None:
        """In nanoseconds. The time up to the last approval was a person's, and does not count."""
        arrived = self.mailbox.oldest_arrival(but=[one.id for one in self.threads.values() if one.is_parked])
        return None if arrived is None else max(arrived, self.decided_at)

    def deliver(self, delivery: Delivery) -> None:
        self.mailbox.add(delivery)
        self.wake()

    def ring(self, timer: Input) -> None:
        """For a timer that did not come through the inbox."""
        self._alarms.append(timer)
        self.wake()

    def wake(self, _: object = None) -> None:
        """Starts the reader if it has work, or else reports an actor that has none at all."""
        if self._reader is None and self._has_work:
            self._reader = asyncio.create_task(self._read_mailbox())
            self._reader.add_done_callback(self._reader_done)
        elif self.is_idle:
            self._on_idle(self)

    def tell(self, make_event: Callable[[], Event]) -> None:
        """News from outside the sessions. One that was deleted stays silent."""
        for thread in self.threads.values():
            _tell(thread, make_event())

    def check_busy_threads(self) -> None:
        """Raises `AgentError` to refuse a message that would set yet another thread to work."""
        if self._has_most_threads_busy:
            raise AgentError("busy", f"{_BUSY_THREADS} of this sender's threads already have work")

    def erase_for_room(self) -> None:
        """Lets deletions go first, for a store that has no room left."""
        for deletion, is_direct in self.mailbox.deletions() if not self.is_suspended else ():
            assert isinstance(deletion.command, Delete)
            for thread in self.threads.values():
                if deletion.command.thread_id is None or thread.id == deletion.thread_id:
                    thread.discard_for(deletion, is_direct)

    async def free_room(self) -> None:
        """The part of a `delete` that needs no write."""
        await self.replica.files.erase(self.token)
        await self.replica.outbox.erase(self.token)

    async def erase_all(self, marker: Deleted) -> None:
        """All but the default thread's journal. What the other threads have unanswered is aborted first."""
        replica = self.replica
        if not replica.index.problem:
            for listed in await self.thread_list.all():
                if listed.waiting or listed.running:
                    with contextlib.suppress(UnreadableSession):
                        await self._open(self._thread(listed.thread_id), None)
        for thread in [one for one in self.threads.values() if one.id != DEFAULT_THREAD]:
            if thread.conversation and not thread.failure:
                with contextlib.suppress(StorageError):
                    await thread.conversation.abort()
            self.threads.pop(thread.id).abandon()
            self.mailbox.ack_kept(thread.id)
            self.mailbox.read_again(self.mailbox.inputs(thread.id))  # to be found erased
        await erase_sender_data(self.thread_list, replica.index, self.token, marker, replica.ownership.wait_for_lease)
        await replica.ownership.wait_for_lease()
        await erase_files(replica.setup.agent.toolbox, self.sender_id)

    def suspend(self) -> None:
        self.is_suspended = True
        for conversation in self.conversations:
            conversation.suspend()
        if self._reader and self._is_waiting:
            self._reader.cancel()  # nothing has begun, so the next owner can have it at once

    async def finish_step(self, seconds: float) -> None:
        """Goes on with the steps under way after the partition has gone. The next owner publishes any reply."""
        await self._stop_reading()
        for conversation in self.conversations:
            with contextlib.suppress(StorageError, BusError):
                await conversation.hold(seconds)
        self.is_handed_over = True
        self.mailbox.release()

    def evict(self, reason: EndReason) -> None:
        for thread in list(self.threads.values()):
            self._evict(thread, reason)
        self.mailbox.release()

    async def release(self) -> None:
        """Cuts short what has not finished in time."""
        await self._stop_reading()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(*(one.release() for one in self.conversations), return_exceptions=True)

    def abandon(self) -> None:
        """Stops at once and writes nothing more."""
        self.is_suspended = True
        if self._reader:
            self._reader.cancel()
        for thread in self.threads.values():
            thread.abandon()
        self.mailbox.release()

    @property
    def _has_work(self) -> bool:
        has_input = self.mailbox.unread or self._alarms
        return not self.is_suspended and bool(has_input or any(thread.failure for thread in self.threads.values()))

    @property
    def _has_most_threads_busy(self) -> bool:
        return (
            len(self.threads) > _BUSY_THREADS and sum(one.is_working for one in self.threads.values()) >= _BUSY_THREADS
        )

    def _reader_done(self, _: object) -> None:
        self._reader = None
        self.wake()

    async def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    async def _read_mailbox(self) -> None:
        while self._has_work:
            thread = next((thread for thread in self.threads.values() if thread.failure), None)
            try:
                if thread and thread.failure:
                    await thread.start_over(thread.failure)
                elif one := self._alarms.popleft() if self._alarms else await self.mailbox.read_next():
                    thread = self._thread(one.thread_id)
                    self._evict_idle_threads()
                    await self._open(thread, one)
                    if not self.is_suspended:
                        await thread.submit(one)
            except Exception as error:
                (thread or self._thread(DEFAULT_THREAD)).failure = error

    def _thread(self, thread_id: str) -> Thread:
        thread = self.threads.pop(thread_id, None) or Thread(self, SessionId(self.sender_id, thread_id))
        self.threads[thread_id] = thread
        return thread

    async def _open(self, thread: Thread, first: Input | None) -> None:
        """Without an input, its work is not resumed. A timer cannot be refused, so it waits for room."""
        if thread.conversation:
            return
        self._is_waiting = first is not None
        try:
            while first and isinstance(first.command, Timer) and self._has_most_threads_busy:
                await asyncio.sleep(_RETRY_S)
            while not (thread.conversation or self.is_suspended):
                await thread.open()
        finally:
            self._is_waiting = False
        if first and thread.conversation:
            await thread.resume(first)

    def _evict_idle_threads(self) -> None:
        for thread in list(self.threads.values())[:-_IDLE_THREADS]:
            if not (
                thread.is_working or thread.failure or thread.indexer.alarm.is_set or self.mailbox.inputs(thread.id)
            ):
                self._evict(thread, "memory")

    def _evict(self, thread: Thread, reason: EndReason) -> None:
        _tell(thread, SessionEnd(reason))
        self.threads.pop(thread.id).leave_memory()


def _tell(thread: Thread, event: Event) -> None:
    if thread.is_announced and thread.conversation:
        thread.conversation.writer.emit(event)
