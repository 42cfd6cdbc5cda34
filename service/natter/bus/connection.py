"""One NATS connection with publishes that never block and requests that cancel cleanly.

nats-py leaves headers out of its size check, buffers publishes across an outage, and can swallow
a cancellation inside `request`. Everything therefore goes out through one queue and one writer task.
"""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

import nats.errors
import structlog
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import NoAnswer, NoResponders, NotSent, PayloadTooLarge
from natter.agent.text import describe
from natter.bus.advice import advice_on
from natter.bus.client import HardyClient

log = structlog.get_logger()

Headers = Mapping[str, str]

_MAX_QUEUED_BYTES = 64 << 20
_HEADER_FRAME = len("NATS/1.0\r\n\r\n")


def wire_size(data: bytes, headers: Headers | None) -> int:
    """What counts toward `max_payload`."""
    if not headers:
        return len(data)
    return len(data) + _HEADER_FRAME + sum([len(key) + len(value.encode()) + 4 for key, value in headers.items()])


class Connection:
    def __init__(self) -> None:
        self.client = HardyClient()
        self.reconnects = 0
        self.last_error: Exception | None = None
        self._logged_errors: collections.deque[str] = collections.deque(maxlen=16)
        self._queue: collections.deque[tuple[str, bytes, str, Headers | None]] = collections.deque()
        self._queued_bytes = 0
        self._has_work = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._inbox = ""
        self._numbers = itertools.count()
        self._awaited: dict[str, asyncio.Future[Msg]] = {}
        self._fail_on_disconnect: set[asyncio.Future[Msg]] = set()

    @classmethod
    async def open(cls, url: str | list[str], *, wait_s: float = 5, **options: Any) -> Self:
        """Connects within `wait_s` or raises `NotSent`. `options` are those of `nats.connect`."""
        connection = cls()
        try:
            async with asyncio.timeout(wait_s):
                await connection.connect(url, **options)
        except TimeoutError:
            cause = describe(connection.last_error) if connection.last_error else "no answer"
            raise NotSent(f"cannot connect to NATS: {cause}") from None
        return connection

    async def connect(self, url: str | list[str], **options: Any) -> None:
        """Waits for a server for as long as it takes, and reconnects likewise."""
        defaults: dict[str, Any] = {"reconnect_time_wait": 0.25, "ping_interval": 2, "max_outstanding_pings": 3}
        await self.client.connect(
            url,
            max_reconnect_attempts=-1,
            error_cb=self._on_error,
            disconnected_cb=self._on_disconnect,
            reconnected_cb=self._on_reconnect,
            **defaults | options,
        )
        self._inbox = self.client.new_inbox()
        await self.client.subscribe(f"{self._inbox}.*", cb=self._on_answer)
        self._writer = asyncio.create_task(self._write())

    @property
    def is_connected(self) -> bool:
        return self.client.is_connected

    @property
    def max_payload(self) -> int:
        return self.client.max_payload

    def publish(self, subject: str, data: bytes = b"", *, reply: str = "", headers: Headers | None = None) -> None:
        """Queues a message behind all earlier ones, or raises `NotSent`."""
        size = wire_size(data, headers)
        if size > self.client.max_payload:
            raise PayloadTooLarge(f"a message of {size} bytes is over the NATS limit of {self.max_payload}")
        if not self.client.is_connected:
            raise NotSent("not connected to NATS")
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            raise NotSent("NATS is not taking messages fast enough")
        self._queue.append((subject, data, reply, headers))
        self._queued_bytes += len(data)
        self._has_work.set()

    def notify(self, subject: str, data: bytes = b"", *, headers: Headers | None = None) -> bool:
        """`publish` for what may be lost in an outage. Says whether it was queued."""
        try:
            self.publish(subject, data, headers=headers)
        except NotSent:
            return False
        return True

    async def request(
        self,
        subject: str,
        data: bytes = b"",
        *,
        timeout_s: float | None,
        headers: Headers | None = None,
        survive_disconnect: bool = False,
    ) -> Msg:
        """Raises `NotSent` or `NoAnswer`. Pass no timeout only where the caller's own deadline cancels it.

        With `survive_disconnect` it keeps waiting through a reconnect, after which the answer may still come.
        """
        loop = asyncio.get_running_loop()
        reply = f"{self._inbox}.{next(self._numbers)}"
        self.publish(subject, data, reply=reply, headers=headers)
        answer: asyncio.Future[Msg] = loop.create_future()
        self._awaited[reply] = answer
        if not survive_disconnect:
            self._fail_on_disconnect.add(answer)
        timer = loop.call_later(timeout_s, _fail, answer, "no answer in time") if timeout_s else None
        try:
            message = await answer
        finally:
            del self._awaited[reply]
            self._fail_on_disconnect.discard(answer)
            if timer:
                timer.cancel()
        if not message.data and message.headers and message.headers.get("Status") == "503":
            raise NoResponders(f"nothing answers on {subject}")
        return message

    async def subscribe(self, subject: str, handler: Callable[[Msg], Awaitable[None]], queue: str = "") -> Subscription:
        """The handler gets one message at a time, so it must not wait for anything slow."""
        return await self.client.subscribe(subject, queue=queue, cb=handler)

    async def flush(self, timeout_s: float = 2) -> None:
        """Waits, at most so long, until the server has what was published so far."""
        with contextlib.suppress(TimeoutError, nats.errors.Error):
            async with asyncio.timeout(timeout_s):
                while self._queue:
                    await asyncio.sleep(0.001)
                if self.is_connected:
                    # nats-py's ping overtakes what it has buffered, so only the second one follows all of it.
                    await self.client.flush()
                    await self.client.flush()

    async def close(self) -> None:
        await self.flush()
        if self._writer:
            self._writer.cancel()
        with contextlib.suppress(TimeoutError, OSError, RuntimeError, nats.errors.Error):
            async with asyncio.timeout(2):
                await self.client.close()
        for answer in self._awaited.values():
            _fail(answer, "the connection was closed")

    async def _write(self) -> None:
        queue, publish = self._queue, self.client.publish
        while not self.client.is_closed:
            await self._has_work.wait()
            while queue and self.is_connected:
                subject, data, reply, headers = queue.popleft()
                self._queued_bytes -= len(data)
                try:
                    await publish(subject, data, reply, headers)  # type: ignore[arg-type]
                except (nats.errors.Error, OSError, ValueError) as error:
                    await self._on_error(error)
            self._has_work.clear()

    async def _on_answer(self, message: Msg) -> None:
        answer = self._awaited.get(message.subject)
        if answer and not answer.done():
            answer.set_result(message)

    async def _on_disconnect(self) -> None:
        # A tool call must not go out late, when another replica may have taken over.
        self.client.discard_unsent()
        while self._queue:
            answer = self._awaited.get(self._queue.pop()[2])
            if answer and not answer.done():
                answer.set_exception(NotSent("the connection to NATS was lost"))
        self._queued_bytes = 0
        for answer in self._fail_on_disconnect:
            _fail(answer, "the connection to NATS was lost")

    async def _on_reconnect(self) -> None:
        self.reconnects += 1
        self.last_error = None
        self._logged_errors.clear()
        log.info("nats_reconnected")

    async def _on_error(self, error: Exception) -> None:
        if isinstance(error, ConnectionResetError) and self.last_error and not self.is_connected:
            return  # the hang-up after a refusal would hide its cause
        if repr(error) not in self._logged_errors:
            self._logged_errors.append(repr(error))
            log.warning("nats_error", error=describe(error), advice=advice_on(describe(error)))
        self.last_error = error


def _fail(answer: asyncio.Future[Msg], why: str) -> None:
    if not answer.done():
        answer.set_exception(NoAnswer(why))
