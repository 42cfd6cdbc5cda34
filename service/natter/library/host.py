"""Hosts a conversation in the caller's process: futures stand in for the inbox and the outbox."""

import asyncio
import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import structlog
from msgspec.structs import replace

from natter.agent.errors import AgentError, NatterError
from natter.agent.events import Event, Reply
from natter.agent.messages import Message, UserMessage
from natter.agent.text import describe
from natter.conversation.budgets import SenderLimits
from natter.conversation.conversation import Conversation
from natter.conversation.schedules import Alarm
from natter.conversation.setup import Setup
from natter.protocol.inputs import Input, Timer
from natter.protocol.subjects import SessionId
from natter.session.branch import Branch
from natter.session.journal import Deleted
from natter.session.session import Session
from natter.session.state import State
from natter.session.store import Store
from natter.tools.catalogue import erase_files

log = structlog.get_logger()
T = TypeVar("T")

_HELPER = "helper-"
_MAX_UNSUBMITTED = 1000
_MAX_LISTENER_TASKS = 10_000


class Listeners(Generic[T]):
    def __init__(self) -> None:
        self._listeners: dict[object, Callable[[T], object]] = {}
        self._tasks: set[asyncio.Future[object]] = set()

    def add(self, listener: Callable[[T], object]) -> Callable[[], None]:
        handle = object()
        self._listeners[handle] = listener

        def unsubscribe() -> None:
            self._listeners.pop(handle, None)

        return unsubscribe

    def tell(self, event: T) -> None:
        for listener in list(self._listeners.values()):
            try:
                if len(self._tasks) >= _MAX_LISTENER_TASKS:
                    raise RuntimeError("async listeners are too far behind")
                if inspect.isawaitable(result := listener(event)):
                    self._tasks.add(task := asyncio.ensure_future(result))
                    task.add_done_callback(self._finished)
            except Exception as error:
                log.warning("listener_failed", error=describe(error))

    def _finished(self, task: asyncio.Future[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("listener_failed", error=describe(error))


class LocalHost:
    def __init__(self, setup: Setup, store: Store, session_id: str, seed: Sequence[Message]) -> None:
        self.conversation: Conversation | None = None
        self.listeners, self.reply_listeners = Listeners[Event](), Listeners[Reply]()
        self._setup, self._store, self._session_id, self._seed = setup, store, session_id, seed
        self._mailbox: collections.deque[Input] = collections.deque()
        self._futures: dict[str, asyncio.Future[Reply]] = {}
        self._reader: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self._idle = asyncio.Event()
        self._alarm = Alarm(self._on_timer)
        self._ended_helpers: list[str] = []
        self._is_resumed = False
        self._closed: NatterError | None = None

    @property
    def state(self) -> State:
        return self.conversation.session.state if self.conversation else State(branch=Branch(list(self._seed)))

    @property
    def is_idle(self) -> bool:
        return self._reader is None and not self._futures and not (self.conversation and self.conversation.is_working)

    @property
    def only_waits(self) -> bool:
        """Whether all that is under way is a run which the store can keep parked for another process."""
        conversation = self.conversation
        if not conversation or self._reader or conversation.has_helpers_work:
            return False
        return conversation.waits.outlast_messages

    async def open(self) -> Conversation:
        async with self._opening:
            if self.conversation is None:
                session = await Session.load(self._session_id, self._store.journal(self._session_id))
                if self._seed and session.state.leaf_id is None and not session.state.totals.user_messages:
                    for message in self._seed:
                        session.add_message(message)
                    await session.commit()
                self._seed = ()
                self.conversation = Conversation(self._setup, SessionId(session.id), session, self, SenderLimits())
                self._is_resumed = False
                # A run that was cut short waits for `resume`.
                if not session.state.run or self.conversation.waits.outlast_messages:
                    await self.on_saved()
            return self.conversation

    def send(self, new: Input) -> asyncio.Future[Reply]:
        if self._closed:
            raise self._closed
        if len(self._mailbox) >= _MAX_UNSUBMITTED:
            raise AgentError("busy", f"{_MAX_UNSUBMITTED} inputs are already waiting")
        self._mailbox.append(new)
        self._reader = self._reader or asyncio.create_task(self._read_mailbox())
        return self._expect(new.id)

    async def resume(self) -> asyncio.Future[Reply] | None:
        """The reply of a stored run that nobody is working on, if there is one."""
        conversation = await self.open()
        if not (run := conversation.session.state.run) or conversation.is_working or not run.input_ids:
            return None
        reply = self._futures.get(run.inputs[0].input_id) or self._expect(run.inputs[0].input_id)
        await self._resume(conversation)
        return reply

    async def wait_for_idle(self) -> None:
        while not self.is_idle:
            self._idle.clear()
            await self._idle.wait()

    async def close(self, reason: NatterError) -> None:
        self._closed = reason
        self._alarm.set(None)
        if self.conversation:
            await self.conversation.close()
        self._fail_all(reason)

    def on_event(self, event: Event) -> None:
        self.listeners.tell(event)

    async def on_reply(self, reply: Reply) -> None:
        while self._ended_helpers:
            await self._store.delete(_HELPER + self._ended_helpers.pop())
        self.reply_listeners.tell(reply)
        for input_id in reply.in_reply_to:
            if (future := self._futures.pop(input_id, None)) and not future.done():
                if reply.error:
                    _fail(future, AgentError(reply.error.code, reply.error.message))
                else:
                    future.set_result(reply)

        self._idle.set()

    async def on_saved(self) -> None:
        if self.conversation:
            self._alarm.set(self.state.next_deadline(self.conversation.waits.timer_at))

    def inputs_to_park(self, input_ids: list[str]) -> list[Input]:
        return []

    def acknowledge(self, inputs: list[Input]) -> None:
        pass

    def on_idle(self, error: Exception | None) -> None:
        if error:
            self._break(error)
        self._idle.set()

    async def fetch(self, waiting: Input) -> UserMessage:
        raise AssertionError("the library's messages come with their content")

    async def load_helper(self, helper_id: str) -> Session:
        return await Session.load(_HELPER + helper_id, self._store.journal(_HELPER + helper_id))

    def on_helper_event(self, event: Event) -> None:
        pass

    def on_helper_end(self, helper_id: str) -> None:
        self._ended_helpers.append(helper_id)

    async def wait_for_lease(self) -> bool:
        return False

    async def erase_other_data(self, marker: Deleted, *, all_threads: bool) -> None:
        if all_threads:
            await self._setup.memories.keeper.erase(self._session_id)
        await erase_files(self._setup.agent.toolbox, self._session_id)

    def _on_timer(self, timer: Timer) -> None:
        self._mailbox.append(Input(command=timer))
        self._reader = self._reader or asyncio.create_task(self._read_mailbox())

    async def _resume(self, conversation: Conversation) -> None:
        if not self._is_resumed:
            self._is_resumed = True
            await self.on_saved()
            await conversation.resume()
            conversation.waits.announce()
            await conversation.writer.save()

    def _expect(self, input_id: str) -> asyncio.Future[Reply]:
        future = self._futures[input_id] = asyncio.get_running_loop().create_future()
        return future

    async def _read_mailbox(self) -> None:
        try:
            while self._mailbox:
                conversation = await self.open()
                await self._resume(conversation)
                if self._mailbox and await self._read_files(self._mailbox[0]):
                    await conversation.submit(self._mailbox.popleft())
        except Exception as error:
            self._break(error)
        finally:
            self._reader = None
            self._idle.set()

    async def _read_files(self, first: Input) -> bool:
        """Whether the input is still the first in the mailbox. One with a file that cannot be used is refused."""
        try:
            if first.message:
                content = await self._setup.files.read(self._session_id, first.message.content)
                first.message = replace(first.message, content=content)
        except AgentError as error:
            if first in self._mailbox:
                self._mailbox.remove(first)
                _fail(self._futures.pop(first.id), error)
        return bool(self._mailbox) and self._mailbox[0] is first

    def _break(self, error: Exception) -> None:
        """The store has failed. The next input loads the session again."""
        if self.conversation:
            self.conversation.abandon()
        self.conversation = None
        self._fail_all(error)

    def _fail_all(self, error: Exception) -> None:
        self._mailbox.clear()
        while self._futures:
            _fail(self._futures.popitem()[1], error)


def _fail(future: asyncio.Future[Reply], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
        future.exception()  # nobody has to await it
