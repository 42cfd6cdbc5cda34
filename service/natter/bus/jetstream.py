"""Every JetStream call that natter makes, in the service and in the client. Reads are answered by the leader."""

import asyncio
import base64
import contextlib
import datetime
import functools
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
import nats.errors
from msgspec import Struct
from nats.aio.msg import Msg

from natter.agent.errors import BusError, JetStreamError, NoAnswer, PayloadTooLarge
from natter.agent.text import describe, new_id, timestamp
from natter.bus.connection import Connection, Headers, cancellable
from natter.session.semaphores import ByteSemaphore

R = TypeVar("R", bound="Response")
T = TypeVar("T")

CONSUMER_NOT_FOUND = 10014
NO_MESSAGE = 10037
MESSAGE_TOO_LARGE = 10054
STREAM_NAME_IN_USE = 10058
STREAM_NOT_FOUND = 10059
STORE_FAILED = 10077
WRONG_LAST_SEQUENCE = (10071, 10164)

_DUPLICATE_IN_PROCESS = 10158
_LARGE_READ_BYTES = 32 << 20
_CHUNK_BYTES = 128 << 10
_TIMEOUT_S = 3.0
_RETRY_FOR_S = 60.0


class _Error(Struct):
    err_code: int = 0
    description: str = ""


class Response(Struct, kw_only=True):
    error: _Error | None = None


class _Receipt(Response):
    seq: int = 0


class _Delivered(Struct, frozen=True):
    consumer_seq: int = 0


class _Consumer(Response):
    num_pending: int = 0
    delivered: _Delivered = _Delivered()


class StoredMessage(Struct):
    subject: str
    seq: int
    time: datetime.datetime
    data: bytes = b""

    @property
    def timestamp(self) -> str:
        return timestamp(self.time.timestamp())


class _Found(Response):
    message: StoredMessage | None = None


class StreamState(Struct):
    messages: int = 0
    bytes: int = 0
    first_seq: int = 0
    first_ts: datetime.datetime | None = None
    last_seq: int = 0
    subjects: dict[str, int] | None = None


class StreamInfo(Response):
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    state: StreamState = msgspec.field(default_factory=StreamState)
    total: int = 0
    ts: datetime.datetime | None = None
    """The server's clock."""


class JetStream:
    """JetStream's API over a `Connection`. `fail_if_refused` is that of `Connection.request`."""

    def __init__(self, connection: Connection, *, fail_if_refused: bool = False) -> None:
        self.connection, self._fail_if_refused = connection, fail_if_refused
        self.large_reads = ByteSemaphore(_LARGE_READ_BYTES)
        """For what is put together from many messages."""

    @property
    def api_prefix(self) -> str:
        """What every subject of JetStream's API starts with, in the connection's domain."""
        domain = self.connection.jetstream_domain
        return f"$JS.{domain}.API" if domain else "$JS.API"

    async def call(self, verb: str, body: object, kind: type[R], timeout_s: float = _TIMEOUT_S) -> R:
        data = b"" if body is None else msgspec.json.encode(body)
        answer = await self.connection.request(
            f"{self.api_prefix}.{verb}", data, timeout_s=timeout_s, fail_if_refused=self._fail_if_refused
        )
        return _checked(answer.data, kind)

    async def publish(
        self, subject: str, data: bytes, headers: Headers | None = None, timeout_s: float = _TIMEOUT_S
    ) -> int:
        """Stores a message and returns its sequence."""
        if self.connection.jetstream_domain and subject.startswith("$KV."):  # these do not cross into a domain
            subject = f"{self.api_prefix}.{subject}"
        answer = await self.connection.request(
            subject, data, headers=headers, timeout_s=timeout_s, fail_if_refused=self._fail_if_refused
        )
        if not (sequence := _checked(answer.data, _Receipt).seq):
            raise NoAnswer(f"something other than JetStream answered on {subject}")
        return sequence

    async def get(self, stream: str, sequence: int) -> StoredMessage | None:
        return await self._get(stream, {"seq": sequence})

    async def last(self, stream: str, subject: str) -> StoredMessage | None:
        return await self._get(stream, {"last_by_subj": subject})

    async def next(self, stream: str, subject: str, after: int) -> StoredMessage | None:
        return await self._get(stream, {"next_by_subj": subject, "seq": after + 1})

    async def replay(self, stream: str, subject: str, since: float, limit: int) -> list[Msg]:
        """What was stored on a subject from a Unix time on. It needs no permission but to create a consumer."""
        client, name = self.connection.client, new_id()
        messages: list[Msg] = []
        try:
            subscription = await client.subscribe(client.new_inbox())
            config = {
                "name": name,
                "filter_subject": subject,
                "deliver_subject": subscription.subject,
                "deliver_policy": "by_start_time",
                "opt_start_time": timestamp(since),
                "ack_policy": "none",
                "mem_storage": True,
                "num_replicas": 1,
            }
            try:
                request = {"stream_name": stream, "config": config}
                consumer = await self.call(f"CONSUMER.CREATE.{stream}.{name}.{subject}", request, _Consumer)
                pending = consumer.num_pending or consumer.delivered.consumer_seq
                while pending and len(messages) < limit:
                    messages.append(await cancellable(subscription.next_msg(_TIMEOUT_S)))
                    pending = messages[-1].metadata.num_pending
            finally:
                await self.connection.unsubscribe(subscription)
        except nats.errors.Error as error:
            raise NoAnswer(f"the replay of {subject} broke off: {describe(error)}") from None
        return messages

    async def put_object(self, bucket: str, name: str, data: bytes) -> None:
        """Stores an object under a new name, as any client of the Object Store reads it."""
        nuid, size = new_id(), min(_CHUNK_BYTES, self.connection.max_payload)
        chunks, starts = f"$O.{bucket}.C.{nuid}", range(0, len(data), size)
        description = {
            "name": name,
            "bucket": bucket,
            "nuid": nuid,
            "size": len(data),
            "chunks": len(starts),
            "mtime": timestamp(),
            "digest": f"SHA-256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()}",
            "options": {"max_chunk_size": size},
        }
        try:
            for start in starts:
                await self.publish(chunks, data[start : start + size])
            subject = f"$O.{bucket}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"
            await self.publish(subject, msgspec.json.encode(description), {"Nats-Rollup": "sub"})
        except JetStreamError:
            with contextlib.suppress(BusError):  # retention removes what is left
                await self.purge(f"OBJ_{bucket}", chunks)
            raise

    async def purge(self, stream: str, subject: str, before: int = 0) -> None:
        if before != 1:  # nothing comes before the first, but the server would take it as no limit
            await self.call(f"STREAM.PURGE.{stream}", {"filter": subject, "seq": before}, Response, timeout_s=30)

    async def info(self, stream: str) -> StreamInfo:
        return await self.call(f"STREAM.INFO.{stream}", None, StreamInfo)

    async def subjects(self, stream: str, pattern: str) -> dict[str, int]:
        """How many messages each matching subject holds."""
        return {name: count async for page in self.subject_pages(stream, pattern) for name, count in page.items()}

    async def subject_pages(self, stream: str, pattern: str) -> AsyncIterator[dict[str, int]]:
        """The server gives up to 100,000 subjects at a time."""
        offset = 0
        while True:
            query = {"subjects_filter": pattern, "offset": offset}
            info = await self.call(f"STREAM.INFO.{stream}", query, StreamInfo)
            yield (page := info.state.subjects or {})
            offset += len(page)
            if not page or offset >= info.total:
                return

    async def _get(self, stream: str, query: dict[str, Any]) -> StoredMessage | None:
        try:
            return (await self.call(f"STREAM.MSG.GET.{stream}", query, _Found)).message
        except JetStreamError as error:
            if error.number == NO_MESSAGE:
                return None
            raise


async def with_retries(attempt: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Repeats an idempotent call through a reconnect or an election, for up to a minute."""
    deadline, pause_s = None, 0.02
    while True:
        try:
            return await attempt(*args)
        except BusError as error:
            deadline = deadline or time.monotonic() + _RETRY_FOR_S
            if isinstance(error, PayloadTooLarge) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 2, 0.5)


@functools.cache
def _decoder(kind: type[R]) -> msgspec.json.Decoder[R]:
    return msgspec.json.Decoder(kind)


def _checked(data: bytes, kind: type[R]) -> R:
    try:
        response: R = _decoder(kind).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise NoAnswer(f"JetStream's answer is unreadable: {error}") from None
    if response.error:
        if response.error.err_code == _DUPLICATE_IN_PROCESS:  # a cluster may yet store the earlier try
            raise NoAnswer(f"JetStream: {response.error.description}")
        raise JetStreamError(response.error.err_code, response.error.description)
    return response
