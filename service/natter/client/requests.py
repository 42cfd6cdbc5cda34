"""All that a client sends: input, uploads and queries. Each is safe to repeat, and its errors name the cause."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import tenacity
from msgspec import Struct
from nats.aio.msg import Msg

from natter.agent.errors import AgentError, BusError, JetStreamError, NoAnswer, NoResponders, NotSent, PayloadTooLarge
from natter.agent.events import Failure
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import decode_json, new_id, plain
from natter.bus.connection import Connection, Headers
from natter.bus.jetstream import JetStream
from natter.bus.storage import STORAGE_FULL, is_out_of_room, is_out_of_storage
from natter.protocol.inputs import MAX_ID_CHARS
from natter.protocol.subjects import Names, to_token

T = TypeVar("T")
Body = Mapping[str, Any]

_LONGEST_DELIVERY_S = 60.0
_RECEIPT_TIMEOUT_S = 1.0
_QUERY_TIMEOUT_S = 10.0
_ASK_TIMEOUT_S = 5.0
_BUSY_TRIES = 10
_ELECTION_S = 5.0
"""A stream that exists has no responder for about this long when its leader is lost."""


class _Outcome(Struct):
    error: Failure | None = None


_OUTCOME = msgspec.json.Decoder(_Outcome)


@dataclass(frozen=True, slots=True)
class Requests:
    """One sender's, in one thread. A `thread_id` of None is left out, which means all threads to `delete`."""

    connection: Connection
    names: Names
    token: str
    thread_id: str | None = None
    is_operator: bool = False
    headers: Headers | None = None

    def addressed(self, message: Body) -> Body:
        """With an ID and the thread. Raises `AgentError` for those under which its reply would never be found."""
        given_id, thread_id = message.get("id"), self.thread_id or DEFAULT_THREAD
        if not (given_id is None or (type(given_id) in (str, int) and 1 <= len(str(given_id)) <= MAX_ID_CHARS)):
            raise AgentError("invalid_message", f"`id` is a string of 1 to {MAX_ID_CHARS} characters, or an integer")
        if message.get("thread_id") not in (None, thread_id):
            raise AgentError("invalid_message", f"`thread_id` differs from the client's thread, {thread_id!r}")
        body = {**message, "id": new_id() if given_id is None else plain(given_id)}
        return body | {"thread_id": thread_id} if self.thread_id else body

    def subject_for(self, body: Body) -> str:
        is_command = body.get("type") not in (None, "message", "text")
        return self.names.control(self.token) if self.is_operator and is_command else self.names.chat(self.token)

    async def store(self, body: Body, timeout_s: float) -> None:
        """Returns once the inbox has it."""
        await _store(self._js, self.subject_for(body), _encode(body), timeout_s, self.headers)

    async def deliver(self, body: Body, timeout_s: float) -> None:
        """`store`, with the way past a full inbox for the commands that free something. Only a reply proves it done."""
        try:
            await self.store(body, timeout_s)
        except JetStreamError as error:
            if not (is_out_of_room(error) and body.get("type") in ("abort", "approve", "clear", "delete")):
                raise
            if self.is_operator:
                subject = self.names.direct("control", self.token)
                self.connection.publish(subject, _encode(body), headers=self.headers)
                await self.connection.flush()
                self.connection.check_permission(subject)
                return
            try:
                await _ask_service(self.connection, self.names.api("ask", self.token), _encode(body), timeout_s)
            except NoResponders:
                raise error from None

    async def upload(self, data: bytes) -> str:
        """Returns the object's name, which says with what it is erased."""
        thread = f"{to_token(self.thread_id)}/" if self.thread_id and self.thread_id != DEFAULT_THREAD else ""
        bucket, name = self.names.files_bucket, f"{self.token}/{thread}{new_id()}"
        try:
            await self._js.put_object(bucket, name, data)
        except BusError as error:
            raise NotSent(f"cannot put {len(data)} bytes into the Object Store {bucket}: {error}") from None
        return name

    async def query(self, verb: str, body: Body, result: type[T]) -> T:
        """Asks one of the service's `api` endpoints."""
        answer = await self.connection.request(
            self.names.api(verb, self.token), _encode(body), timeout_s=_QUERY_TIMEOUT_S, fail_if_refused=True
        )
        if failure := _decode(answer, _OUTCOME).error:
            raise AgentError(failure.code, failure.message)
        return _decode(answer, msgspec.json.Decoder(result))

    @property
    def _js(self) -> JetStream:
        return JetStream(self.connection, fail_if_refused=True)


async def _store(js: JetStream, subject: str, data: bytes, timeout_s: float, headers: Headers | None) -> None:
    """Publishes until JetStream has the message, for a minute at most.

    JetStream drops the copies. The service would judge each by itself, and might run one after refusing another.
    """
    connection, unsure, headers = js.connection, False, {**(headers or {}), "Nats-Msg-Id": new_id()}

    def worth_repeating(attempt: tenacity.RetryCallState) -> bool:
        nonlocal unsure
        error = attempt.outcome.exception() if attempt.outcome else None
        if isinstance(error, NoAnswer):
            unsure = True
            return True
        if isinstance(error, NoResponders):
            return unsure or (attempt.seconds_since_start or 0) < _ELECTION_S or connection.reconnects > 0
        return isinstance(error, NotSent) and not isinstance(error, PayloadTooLarge) and not connection.is_connected

    stop = tenacity.stop_after_delay(min(timeout_s, _LONGEST_DELIVERY_S))
    wait = tenacity.wait_exponential(0.05, max=1)
    try:
        async for attempt in tenacity.AsyncRetrying(retry=worth_repeating, stop=stop, wait=wait, reraise=True):
            with attempt:
                await js.publish(subject, data, headers, _RECEIPT_TIMEOUT_S * attempt.retry_state.attempt_number)
    except JetStreamError as error:
        if is_out_of_storage(error):
            raise JetStreamError(error.number, f"{STORAGE_FULL}: {error.description}") from None
        raise
    except (NotSent, NoAnswer) as error:
        if unsure:
            raise NoAnswer(f"no receipt for {subject}, though the message may be stored: {error}") from None
        if isinstance(error, NoResponders):
            raise NoResponders(f"no stream takes {subject}: has natter run here, with this prefix?") from None
        raise


async def _ask_service(connection: Connection, subject: str, data: bytes, timeout_s: float) -> None:
    """Sends a command through `api.ask` until it has a reply, for a minute at most. The reply is in the outbox too."""
    deadline, refusals = time.monotonic() + min(timeout_s, _LONGEST_DELIVERY_S), 0
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            timeout_s = min(left_s, _ASK_TIMEOUT_S)
            answer = await connection.request(subject, data, timeout_s=timeout_s, fail_if_refused=True)
        except NoAnswer:
            continue
        if not (failure := _decode(answer, _OUTCOME).error):
            return
        # Another replica may get it next, and be able to pass it on.
        if failure.code != "busy" or (refusals := refusals + 1) == _BUSY_TRIES:
            raise AgentError(failure.code, failure.message)
        await asyncio.sleep(0.1)
    raise NoAnswer("the inbox or the storage of NATS is full, and the command got no reply; it may still be done")


def _encode(body: Body) -> bytes:
    return msgspec.json.encode(plain(dict(body)))


def _decode(answer: Msg, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decode_json(answer.data, decoder)
    except msgspec.DecodeError as error:
        raise BusError(f"an answer from NATS is not readable: {error}") from None
