"""The request/reply endpoints. Any replica answers for any sender: `ask` goes through the inbox, the rest read."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec
import structlog
from msgspec import Meta, Struct
from msgspec.structs import replace
from nats.aio.msg import Msg
from nats.micro.request import Request

from natter.agent.errors import AgentError, BusError, JetStreamError, NotSent, PayloadTooLarge, StorageError
from natter.agent.events import Failure
from natter.agent.messages import visible
from natter.agent.text import cut, decode_json, new_id, timestamp
from natter.bus.journal import JetStreamJournal
from natter.bus.nats_py import GuardedService, message_of
from natter.bus.storage import STORAGE_FULL, is_out_of_room, is_out_of_storage
from natter.cluster.router import trace_headers
from natter.conversation.setup import Setup, offered_tools, system_prompt
from natter.conversation.writer import refusal
from natter.protocol.inputs import Delete
from natter.protocol.parser import REPLY_TO_HEADER
from natter.protocol.responses import (
    ApiError,
    History,
    PendingApproval,
    RunView,
    SessionState,
    Stats,
    TemplateView,
    fit,
)
from natter.protocol.subjects import check_native, from_token, is_allowed, to_token
from natter.runtime.direct import Direct, may_go_direct
from natter.runtime.replica import Replica
from natter.session.branch import fixed_tokens
from natter.session.entries import Entry, MessageEntry
from natter.session.images import read_images, stored_size
from natter.session.session import Session
from natter.session.tree import Tree, read_recent

log = structlog.get_logger()

_MAX_ASKS = 4096
_MAX_READS = 256
_READS_AT_ONCE = 16
_READ_TIMEOUT_S = 30
_STATUS = {"invalid_message": "400", "not_found": "404", "too_large": "413", "busy": "503", "timeout": "504"}
Endpoint = Callable[[str, Msg], Awaitable[object]]


class Page(Struct):
    """Pages go forwards from the start or from `after`, and backwards from the `latest` entry or from `before`."""

    after: str | None = None
    before: str | None = None
    latest: bool = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100

    def __post_init__(self) -> None:
        if bool(self.after) + bool(self.before) + self.latest > 1:
            raise ValueError("give only one of `after`, `before` and `latest`")

    @property
    def goes_backwards(self) -> bool:
        return self.latest or bool(self.before)

    def lies_within(self, recent: Tree) -> bool:
        """Whether this much of the journal's end gives the same answer as all of it."""
        path = recent.path(recent.leaf_id)
        if recent.entries and (recent.leaf_id is None or (path and path[0].parent_id is None)):
            return True
        if self.after:
            return self.after in recent.entries
        if self.before:
            return any(entry.id == self.before for entry in path[self.limit + 1 :])
        return self.latest and len(path) > self.limit


def history_view(sender_id: str, tree: Tree, page: Page, show_reasoning: bool, max_bytes: int) -> History:
    step = -1 if page.goes_backwards else 1
    ahead = tree.path(tree.leaf_id)[::step]
    if start := page.after or page.before:
        ids = [entry.id for entry in ahead]
        if start not in ids:
            raise AgentError("not_found", f"the current branch has no entry {cut(start, 100)!r}")
        ahead = ahead[ids.index(start) + 1 :]
    entries: list[Entry] = []
    for entry in ahead[: page.limit]:
        shown = (
            replace(entry, message=visible(entry.message, show_reasoning)) if isinstance(entry, MessageEntry) else entry
        )
        max_bytes -= len(msgspec.json.encode(shown)) + stored_size([shown])
        if entries and max_bytes < 0:
            break
        entries.append(shown)
    labels = {entry.id: tree.labels[entry.id] for entry in entries if entry.id in tree.labels}
    return History(sender_id, entries[::step], len(entries) < len(ahead), labels)


def state_view(session: Session, setup: Setup) -> SessionState:
    state, branch, run = session.state, session.state.branch, session.state.run
    asked = run.asked.values() if run else ()
    return SessionState(
        sender_id=session.id,
        running=run is not None,
        run=RunView(run.id, [one.input_id for one in run.inputs], run.turns) if run else None,
        pending_approvals=[
            PendingApproval(one.call_id, one.tool_name, one.arguments, timestamp(one.expires)) for one in asked
        ],
        name=state.name,
        leaf_id=state.leaf_id,
        model=setup.model_name(branch.model),
        thinking_level=branch.thinking_level,
        tools=branch.active_tools,
        context_tokens=branch.tokens(fixed_tokens(system_prompt(setup, branch), offered_tools(setup, branch))),
        templates=[TemplateView(*one) for one in setup.resources.describe_templates()] if setup.resources else [],
    )


def stats_view(session: Session) -> Stats:
    totals, usage = session.state.totals, session.state.totals.usage
    return Stats(
        sender_id=session.id,
        messages=totals.user_messages + totals.assistant_messages + totals.tool_results,
        user_messages=totals.user_messages,
        assistant_messages=totals.assistant_messages,
        tool_results=totals.tool_results,
        compactions=totals.compactions,
        input_tokens=usage.input_tokens,
        cached_tokens=usage.cache_read_tokens,
        uncached_tokens=usage.input_tokens - usage.cache_read_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        cost=usage.cost,
    )


_PAGE = msgspec.json.Decoder(Page)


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
        body = self._replica.reader.read(message.data, sender_id)
        return refusal(sender_id, body.id or new_id(), new_id(), error, body.metadata)

    async def _pass_on(self, sender_id: str, data: bytes, headers: dict[str, str]) -> None:
        token = to_token(sender_id)
        try:
            await self._store(token, data, headers)
        except JetStreamError as error:
            body = self._replica.reader.read(data, sender_id, reply_to=headers.get(REPLY_TO_HEADER))
            if not (is_out_of_room(error) and may_go_direct(body, data)):
                raise
            if not is_out_of_storage(error):
                await self._direct.send(token, data, headers)
                return
            if not isinstance(body.command, Delete):
                raise  # it could not be journaled
            await self._direct.send(token, data, headers)
            if await self._direct.erase_if_unserved(sender_id, body.id):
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
        try:
            page = decode_json(message.data.strip() or b"{}", _PAGE)
        except msgspec.DecodeError as error:
            raise AgentError("invalid_message", str(error)) from None
        async with self._read_slots:
            journal = self._journal(sender_id)
            await journal.open()
            tree = await read_recent(journal, page.lies_within, references=True)
        show_reasoning = self._replica.setup.agent.show_reasoning
        view = history_view(sender_id, tree, page, show_reasoning, self._connection.max_payload // 2)
        return replace(view, entries=await read_images(journal, view.entries))

    async def _state(self, sender_id: str, _: Msg) -> object:
        return state_view(await self.load(sender_id), self._replica.setup)

    async def _stats(self, sender_id: str, _: Msg) -> object:
        return stats_view(await self.load(sender_id))

    async def load(self, sender_id: str) -> Session:
        async with self._read_slots:
            return await Session.load(sender_id, self._journal(sender_id), self._replica.image_limits)

    def _journal(self, sender_id: str) -> JetStreamJournal:
        return JetStreamJournal(self._replica.js, self._replica.names, to_token(sender_id))

    def _fail(self, message: Msg, error: AgentError) -> None:
        headers = {"Nats-Service-Error": error.code, "Nats-Service-Error-Code": _STATUS.get(error.code, "500")}
        self._respond(message, ApiError(Failure(error.code, error.message)), headers)

    def _respond(self, message: Msg, answer: object, headers: dict[str, str] | None = None) -> None:
        if is_allowed(message.reply, self._reply_subjects):
            self._connection.notify(message.reply, fit(answer, self._connection.max_payload), headers=headers)


def _sender(typed: str) -> str:
    try:
        sender_id = from_token(typed)
        to_token(sender_id)
        check_native(sender_id)
    except ValueError as error:
        raise AgentError("invalid_message", f"the subject names no usable sender: {error}") from None
    return sender_id
