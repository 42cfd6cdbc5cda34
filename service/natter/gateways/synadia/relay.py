"""One prompt: into the inbox, and its run back to the caller. Whichever replica owns the session does the work."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

import structlog

from natter.agent.errors import AgentError, JetStreamError, NatterError, NotSent, PayloadTooLarge
from natter.agent.events import AnyEvent, Reply, ToolApprovalRequested, ToolApprovalResolved
from natter.agent.messages import Image
from natter.bus.connection import Connection, Headers
from natter.client.client import Client
from natter.client.feed import LiveFeed, Update
from natter.client.requests import Body, Requests
from natter.gateways.synadia.chunks import Chunks
from natter.gateways.synadia.queries import ask_caller
from natter.gateways.synadia.request import Prompt
from natter.gateways.synadia.settings import SynadiaSettings
from natter.gateways.synadia.transcript import Transcript
from natter.protocol.parser import RELAYED_HEADER
from natter.protocol.responses import SessionState

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Backend:
    """What a replica lends to its relays."""

    connection: Connection
    prefix: str
    callers_may_approve: bool
    trace_headers: Callable[[Headers], Headers]
    read_state: Callable[[str], Awaitable[SessionState]]
    read_reply: Callable[[str, str], Awaitable[Reply | None]]
    """The whole reply to a sender's message."""
    erase_one_off: Callable[[str], Awaitable[None]]


class _RelayedRequests(Requests):
    """On the control subject, with a header that says that they have only a sender's rights."""

    def subject_for(self, body: Body) -> str:
        return self.names.control(self.token)


class _CallerClient(Client):
    """A caller's ID is reserved: the chat subject and the API refuse it, so that no native client can speak as them."""

    def __init__(self, backend: Backend, sender_id: str, trace_headers: Headers) -> None:
        super().__init__(None, backend.connection, prefix=backend.prefix, timeout_s=math.inf)
        self.sender_id, self._backend = sender_id, backend
        self._headers = {**trace_headers, RELAYED_HEADER: "1"}

    def prompt(self, prompt: Prompt, *, deltas: bool) -> AsyncGenerator[Update]:
        message = {"id": prompt.message_id, "content": prompt.content}
        return self._exchange(message, LiveFeed(self._connection, self._names, self._token, None, deltas=deltas))

    async def state(self) -> SessionState:
        return await self._backend.read_state(self.sender_id)

    def _requests(self, headers: Headers | None = None) -> Requests:
        return _RelayedRequests(self._connection, self._names, self._token, headers=self._headers)


class Relay:
    def __init__(
        self, backend: Backend, settings: SynadiaSettings, prompt: Prompt, chunks: Chunks, trace_headers: Headers
    ) -> None:
        self._backend, self._settings, self._prompt, self._chunks = backend, settings, prompt, chunks
        self._client = _CallerClient(backend, prompt.sender_id, trace_headers)
        self._transcript = Transcript()
        self._questions: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Ends the stream if it returns. If it raises, that is left to do."""
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                reply = await self._follow()
                self._conclude(await self._uncut(reply) if reply.truncated else reply)
        except TimeoutError:
            raise AgentError(
                "timeout", f"no answer within {self._settings.timeout_s:g} s; the run is not stopped"
            ) from None
        finally:
            for task in (keep_alive, *self._questions.values()):
                task.cancel()

    async def _follow(self) -> Reply:
        stream = self._settings.stream
        try:
            async with self._client, contextlib.aclosing(self._client.prompt(self._prompt, deltas=stream)) as updates:
                while not isinstance(item := (await anext(updates)).item, Reply):
                    self._track_approvals(item)
                    if stream:
                        self._chunks.text(self._transcript.take(item))
        except PayloadTooLarge:
            raise AgentError("too_large", "written as JSON, the prompt is over the NATS limit") from None
        except (JetStreamError, NotSent) as error:
            raise AgentError("busy", f"the inbox did not take the prompt: {error}") from None
        return item

    def _conclude(self, reply: Reply) -> None:
        if reply.error:
            self._chunks.fail(reply.error.code, reply.error.message)
        elif reply.status == "aborted":
            self._chunks.fail("aborted", "the run was aborted")
        else:
            self._send_rest(reply)

    def _send_rest(self, reply: Reply) -> None:
        chunks = self._chunks
        chunks.text(self._transcript.finish(reply))
        for number, image in enumerate((part for part in reply.content if isinstance(part, Image)), 1):
            chunks.image(image, number)
        if self._transcript.is_wrong or chunks.may_have_holes:
            cause = "the model started over" if self._transcript.is_wrong else "the connection to NATS broke"
            chunks.fail("text_void", f"discard the text so far: {cause}. The run itself succeeded", answer=reply.text)
            return
        if reply.stop_reason in ("max_tokens", "content_filter"):
            chunks.status(reply.stop_reason)
        chunks.end()

    def _track_approvals(self, event: AnyEvent) -> None:
        if isinstance(event, ToolApprovalRequested) and self._backend.callers_may_approve and not event.operator:
            self._questions[event.call_id] = asyncio.create_task(self._get_decision(event))
        elif isinstance(event, ToolApprovalResolved) and (question := self._questions.pop(event.call_id, None)):
            question.cancel()

    async def _get_decision(self, call: ToolApprovalRequested) -> None:
        """A decision that cannot be stored is asked for again."""
        while True:
            command = await ask_caller(self._backend.connection, self._chunks, call)
            try:
                await self._client.send_json(command)
                return
            except NatterError as error:
                log.warning("approval_not_stored", session_id=self._prompt.sender_id, error=str(error))

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._settings.keep_alive_s)
            self._chunks.status("working")  # a stream has only one `ack`

    async def _uncut(self, reply: Reply) -> Reply:
        """The journal has all of a reply that was cut to fit one message."""
        if reply.status != "ok":
            return reply
        if whole := await self._backend.read_reply(self._prompt.sender_id, self._prompt.message_id):
            return whole
        raise AgentError("not_found", "the session was erased before its answer could be read")
