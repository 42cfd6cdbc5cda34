"""The request/reply endpoints. Any replica answers for any sender: `ask` goes through the inbox, the rest read."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import structlog
from msgspec.structs import replace
from nats.aio.msg import Msg
from nats.micro.request import Request

from natter.agent.errors import AgentError, BusError, Fenced, JetStreamError, NotSent, PayloadTooLarge, StorageError
from natter.agent.events import Failure
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import decode_json, new_id
from natter.bus.index import ThreadList
from natter.bus.journal import JetStreamJournal
from natter.bus.nats_py import GuardedService, message_of
from natter.bus.storage import STORAGE_FULL, is_out_of_room, is_out_of_storage
from natter.cluster.router import trace_headers
from natter.conversation.schedules import schedule_views
from natter.protocol.inputs import Delete, refusal
from natter.protocol.parser import REPLY_TO_HEADER
from natter.protocol.responses import (
    ApiError,
    MemoryList,
    Schedules,
    Threads,
    fit,
)
from natter.protocol.subjects import SessionId, check_native, from_token, is_allowed, to_token
from natter.runtime.direct import Direct, may_go_direct
from natter.runtime.indexer import summary_of
from natter.runtime.replica import Replica
from natter.runtime.views import About, Page, ThreadPage, history_view, state_view, stats_view
from natter.session.images import read_images
from natter.session.session import Session
from natter.session.tree import read_recent

T = TypeVar("T")
log = structlog.get_logger()

_MAX_ASKS = 4096
_MAX_READS = 256
_READS_AT_ONCE = 16
_READ_TIMEOUT_S = 30
_STATUS = {"invalid_message": "400", "not_found": "404", "too_large": "413", "busy": "503", "timeout": "504"}
Endpoint = Callable[[str, Msg], Awaitable[object]]


class Api:
    def __init__(self, replica: Replica, reply_subjects: list[str], direct: Direct) -> None:
        self._replica, self._reply_subjects, self._direct = replica, reply_subjects, direct
        self._connection = replica.js.connection
        self._service: GuardedService | None = None
        self._asks: set[asyncio.Task[None]] = set()
        self._reads: set[asyncio.Task[None]] = set()
        self._read_slots = asyncio.Semaphore(_READS_AT_ONCE)

    async def start(self) -> None:
        names = self._replica.names
        await self._direct.start()
        self._service = GuardedService(
            self._connection.client, self._reply_subjects, name="natter", metadata={"prefix": names.prefix}
        )
        await self._service.start()
        endpoints = {"ask": self._ask, "history": self._history, "state": self._state, "stats": self._stats}
        endpoints |= {"threads": self._threads, "schedules": self._schedules, "memory": self._memory}
        for verb, endpoint in endpoints.items():
            await self._service.add_endpoint(
                name=verb, subject=names.api(verb, ">"), handler=self._handler(verb, endpoint)
            )

    async def stop(self) -> None:
        if self._service and self._connection.is_connected:
            await self._service.stop()
        if under_way := self._asks | self._reads:
            await asyncio.wait(under_way, timeout=1)

    def close(self) -> None:
        for task in self._asks | self._reads:
            task.cancel()

    def _handler(self, verb: str, endpoint: Endpoint) -> Callable[[Request], Awaitable[None]]:
        """micro runs one handler at a time, so each request gets a task."""
        tasks, limit = (self._asks, _MAX_ASKS) if verb == "ask" else (self._reads, _MAX_READS)
        start = len(self._replica.names.api(verb, ""))

        async def handle(request: Request) -> None:
            message = message_of(request)
            if (message.reply or verb != "ask") and not is_allowed(message.reply, self._reply_subjects):
                stem = message.reply.partition(".")[0][:64]
                log.warning("api_reply_subject_refused", verb=verb, starts_with=stem, advice="see nats.reply_subjects")
                if verb != "ask":  # an ask goes on, to be refused on `reply.<token>`
                    return
            if len(tasks) >= limit:
                self._fail(message, AgentError("busy", "too many requests are under way"))
            else:
                task = asyncio.create_task(self._answer(endpoint, message.subject[start:], message))
                tasks.add(task)
                task.add_done_callback(tasks.discard)

        return handle

    async def _answer(self, endpoint: Endpoint, typed: str, message: Msg) -> None:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                try:
                    answer = await endpoint(_sender(typed), message)
                except Fenced:  # erased while it was being read
                    answer = await endpoint(_sender(typed), message)
        except AgentError as error:
            self._fail(message, error)
        except TimeoutError:
            self._fail(message, AgentError("timeout", f"no answer within {_READ_TIMEOUT_S} s"))
        except (StorageError, BusError) as error:
            self._fail(message, AgentError("internal", str(error)))
        except Exception:
            log.exception("api_failed")
            self._fail(message, AgentError("internal", "an unexpected error; the service's log has the details"))
        else:
            if answer is not None:
                self._respond(message, answer)

    async def _ask(self, sender_id: str, message: Msg) -> object:
        """The reply subject travels with the message, so the answer comes even if this replica dies."""
        headers = trace_headers(message.headers or {}) | ({REPLY_TO_HEADER: message.reply} if message.reply else {})
        try:
            await self._pass_on(sender_id, message.data, headers)
        except AgentError as refused:
            error = refused
        except PayloadTooLarge:
            error = AgentError("too_large", "the message and its headers are over the NATS limit")
        except (JetStreamError, NotSent) as failure:
            cause = STORAGE_FULL if is_out_of_storage(failure) else "the inbox did not take the message"
            error = AgentError("busy", f"{cause}: {failure}")
        else:
            return None
        body = self._replica.parser.read(message.data, sender_id)
        body.id, body.key = body.id or new_id(), new_id()
        return refusal(sender_id, body, error)

    async def _pass_on(self, sender_id: str, data: bytes, headers: dict[str, str]) -> None:
        token = to_token(sender_id)
        try:
            await self._store(token, data, headers)
        except JetStreamError as error:
            body = self._replica.parser.read(data, sender_id, reply_to=headers.get(REPLY_TO_HEADER))
            if not (is_out_of_room(error) and may_go_direct(body, data)):
                raise
            if not is_out_of_storage(error):
                await self._direct.send(token, data, headers)
                return
            if not isinstance(body.command, Delete):
                raise  # it could not be journaled
            await self._direct.send(token, data, headers)
            if body.command.thread_id is None and await self._direct.erase_if_unserved(sender_id, body.id):
                await self._store(token, data, headers)  # for the reply, and for the sender's workspace

    async def _store(self, token: str, data: bytes, headers: dict[str, str]) -> None:
        js, storage, subject = self._replica.js, self._replica.storage, self._replica.names.chat(token)
        try:
            await js.publish(subject, data, headers)
        except JetStreamError as error:
            if not is_out_of_storage(error):
                raise
            storage.note_refusal(error)
            await storage.look()
            await js.publish(subject, data, headers)

    async def _history(self, sender_id: str, message: Msg) -> object:
        page = _body(message, Page)
        async with self._read_slots:
            journal = self._journal(SessionId(sender_id, page.thread))
            await journal.open()
            tree = await read_recent(journal, page.lies_within, references=True)
        show_reasoning = self._replica.setup.settings.show_reasoning
        view = history_view(sender_id, tree, page, show_reasoning, self._connection.max_payload // 2)
        return replace(view, entries=await read_images(journal, view.entries))

    async def _state(self, sender_id: str, message: Msg) -> object:
        thread_id = _thread_in(message)
        return state_view(await self.load(sender_id, thread_id), self._replica.setup, thread_id)

    async def _stats(self, sender_id: str, message: Msg) -> object:
        return stats_view(await self.load(sender_id, _thread_in(message)))

    async def _schedules(self, sender_id: str, message: Msg) -> object:
        thread_id = _body(message, About).thread
        return Schedules(sender_id, thread_id, schedule_views((await self.load(sender_id, thread_id)).state))

    async def _memory(self, sender_id: str, message: Msg) -> object:
        async with self._read_slots:
            return MemoryList(sender_id, await self._replica.setup.memories.keeper.read(sender_id))

    async def _threads(self, sender_id: str, message: Msg) -> object:
        page, index = _body(message, ThreadPage), self._replica.index
        if index.problem:
            raise AgentError("busy", f"threads cannot be used yet: {index.problem}")
        default = summary_of(DEFAULT_THREAD, (await self.load(sender_id)).state)
        async with self._read_slots:
            found = await ThreadList(index, to_token(sender_id)).newest(page.limit + 1, page.before, default)
        threads = found[: page.limit]
        while len(msgspec.json.encode(threads)) > self._connection.max_payload // 2:
            del threads[len(threads) // 2 :]
        return Threads(sender_id, threads, len(threads) < len(found))

    async def load(self, sender_id: str, thread_id: str = DEFAULT_THREAD) -> Session:
        async with self._read_slots:
            return await Session.load(
                sender_id, self._journal(SessionId(sender_id, thread_id)), self._replica.image_limits
            )

    def _journal(self, session: SessionId) -> JetStreamJournal:
        return JetStreamJournal(self._replica.js, self._replica.names, session.token)

    def _fail(self, message: Msg, error: AgentError) -> None:
        headers = {"Nats-Service-Error": error.code, "Nats-Service-Error-Code": _STATUS.get(error.code, "500")}
        self._respond(message, ApiError(Failure(error.code, error.message)), headers)

    def _respond(self, message: Msg, answer: object, headers: dict[str, str] | None = None) -> None:
        if is_allowed(message.reply, self._reply_subjects):
            self._connection.notify(message.reply, fit(answer, self._connection.max_payload), headers=headers)


def _body(message: Msg, kind: type[T]) -> T:
    try:
        return decode_json(message.data.strip() or b"{}", msgspec.json.Decoder(kind))
    except msgspec.DecodeError as error:
        raise AgentError("invalid_message", str(error)) from None


def _thread_in(message: Msg) -> str:
    """`state` and `stats` take any body, as long as it names no thread."""
    return _body(message, About).thread if b"thread_id" in message.data else DEFAULT_THREAD


def _sender(typed: str) -> str:
    try:
        sender_id = from_token(typed)
        to_token(sender_id)
        check_native(sender_id)
    except ValueError as error:
        raise AgentError("invalid_message", f"the subject names no usable sender: {error}") from None
    return sender_id
