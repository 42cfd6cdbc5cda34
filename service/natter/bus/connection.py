"""One NATS connection with publishes that never block and requests that cancel cleanly.

nats-py leaves headers out of its size check, buffers publishes across an outage, and can swallow
a cancellation inside `request`. Both are therefore done here, over its connection.
"""

import asyncio
import collections
import contextlib
import itertools
import math
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self, TypeVar

import nats.errors
import structlog
from msgspec import Struct
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import ConfigError, NoAnswer, NoPermission, NoResponders, NotSent, PayloadTooLarge
from natter.agent.text import describe
from natter.bus.nats_py import NatsClient
from natter.protocol.subjects import is_publishable

log = structlog.get_logger()
T = TypeVar("T")

_MAX_QUEUED_BYTES = 64 << 20
_TIMEOUT_GRAIN_S = 0.01
Headers = Mapping[str, str]
_ENDS_A_SUBJECT = re.compile(r"[ \t\r\n]")
_HEADER_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_ADVICE = {
    "authorization violation|authentication (expired|revoked)": (
        "NATS refused the login: check nats.credentials_file, nats.nkey_seed, nats.token, "
        "or nats.user and nats.password"
    ),
    "permissions violation for subscription": (
        "let this NATS user subscribe to the subject, or set nats.inbox_prefix to the inbox that it may use"
    ),
    "permissions violation": "let this NATS user publish to the subject",
    "maximum .*connections": "raise max_connections for the NATS account or server; each replica and command needs one",
    "maximum subscriptions": "raise max_subscriptions for the NATS account or user, or lower nats.partitions",
    "mismatch, certificate": "connect by a name in the server's certificate, or set nats.tls_server_name",
    "certificate verify failed": "set nats.tls_ca_file to the authority that signed the server's certificate",
    "secure connection not available|wrong.version.number": (
        "the server does not offer TLS in this way: check its `tls` block, nats.url and nats.tls_first"
    ),
    "alert|connectionreset|connection lost|brokenpipe|nats: $|unexpected eof": (
        "the server hung up: see its log; if it verifies clients, it must trust nats.tls_cert_file"
    ),
    "timeouterror": "check nats.url and the network; a server with `handshake_first` needs nats.tls_first",
    "connectionrefused|connect call failed|gaierror": "check nats.url, and that nats-server is running",
}


class _Request(Struct):
    answer: asyncio.Future[Msg]
    frame: bytes
    deadline: float
    survives_disconnect: bool
    fails_if_refused: str | None
    """Its subject, if it does."""

    def fail(self, error: Exception) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class Connection:
    """Reconnects for as long as it takes. Whatever cannot be sent meanwhile raises `NotSent`."""

    def __init__(self) -> None:
        self.client = NatsClient()
        self.jetstream_domain: str | None = None
        self.reconnects = 0
        self.last_error: Exception | None = None
        self.on_change: set[Callable[[], None]] = set()
        """Each is called after a reconnect, and when the connection is lost or closed."""
        self._logged_errors: collections.deque[str] = collections.deque(maxlen=16)
        self._inbox = ""
        self._numbers = itertools.count()
        self._requests: dict[str, _Request] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    @classmethod
    async def open(cls, url: str | list[str], *, wait_s: float = 5, **options: Any) -> Self:
        """Connects within `wait_s` or raises `NotSent`. `options` are those of `connect`."""
        connection = cls()
        try:
            async with asyncio.timeout(wait_s):
                await connection.connect(url, **options)
        except TimeoutError:
            cause = describe(connection.last_error) if connection.last_error else "no answer"
            raise NotSent(f"cannot connect to NATS: {cause}") from None
        return connection

    async def connect(
        self,
        url: str | list[str],
        *,
        jetstream_domain: str | None = None,
        public_nkey: Callable[[], str] | None = None,
        **options: Any,
    ) -> None:
        """Waits for a server for as long as it takes, and reconnects likewise. `options` are `nats.connect`'s."""
        if jetstream_domain and ("." in jetstream_domain or not is_publishable(jetstream_domain)):
            raise ConfigError(f"jetstream_domain: {jetstream_domain!r} is not one token of a NATS subject")
        self.jetstream_domain, self.client.public_nkey = jetstream_domain, public_nkey
        defaults: dict[str, Any] = {"reconnect_time_wait": 0.25, "ping_interval": 2, "max_outstanding_pings": 3}
        connecting = self.client.connect(
            url,
            max_reconnect_attempts=-1,
            error_cb=self._on_error,
            disconnected_cb=self._on_disconnect,
            reconnected_cb=self._on_reconnect,
            **defaults | options,
        )
        await cancellable(connecting)
        self._inbox = self.client.new_inbox()
        await self.client.subscribe_inline(f"{self._inbox}.*", self._on_answer)
        await self.flush()  # by then the server has told the account's `max_payload`

    @property
    def is_connected(self) -> bool:
        return self.client.is_connected

    @property
    def number(self) -> int:
        """Unlike `reconnects`, it rises before anything is sent or received on the new connection."""
        return self.client.stats["reconnects"]

    @property
    def max_payload(self) -> int:
        return self.client.max_payload

    def publish(self, subject: str, data: bytes = b"", *, reply: str = "", headers: Headers | None = None) -> None:
        """Queues a message behind all earlier ones, or raises `NotSent`."""
        self._send(subject, data, reply, headers)

    def notify(self, subject: str, data: bytes = b"", *, headers: Headers | None = None) -> bool:
        """`publish` for what may be lost in an outage. Says whether it was queued."""
        try:
            self._send(subject, data, "", headers)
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
        fail_if_refused: bool = False,
    ) -> Msg:
        """Raises `NotSent` or `NoAnswer`. Pass no timeout only where the caller's own deadline cancels it.

        With `survive_disconnect` it keeps waiting through a reconnect, after which the answer may still come.
        With `fail_if_refused`, a missing permission is `NoPermission` at once, and not a timeout. NATS names only the
        subject that it refused, so that is for requests which are safe to repeat.
        """
        loop = asyncio.get_running_loop()
        reply = f"{self._inbox}.{next(self._numbers)}"
        sent = self._send(subject, data, reply, headers)
        deadline = loop.time() + timeout_s if timeout_s else math.inf
        request = self._requests[reply] = _Request(
            loop.create_future(), sent, deadline, survive_disconnect, subject if fail_if_refused else None
        )
        if deadline < self._timer_at:
            self._expire_at(deadline)
        try:
            message = await request.answer
        finally:
            del self._requests[reply]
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
                if self.is_connected:
                    # nats-py's ping overtakes what it has buffered, so only the second one follows all of it.
                    await cancellable(self.client.flush())
                    await cancellable(self.client.flush())

    def check_permission(self, subject: str) -> None:
        """Raises `NotSent` if NATS has just refused a publish or a subscription to this subject. `flush` first."""
        if refusal := _refusal(self.last_error, subject):
            self.last_error = None
            raise refusal

    async def unsubscribe(self, subscription: Subscription) -> None:
        """Does nothing if the subscription or the connection has ended."""
        with contextlib.suppress(nats.errors.Error):
            await subscription.unsubscribe()

    async def close(self) -> None:
        await self.flush()
        with contextlib.suppress(TimeoutError, OSError, RuntimeError, nats.errors.Error):
            async with asyncio.timeout(2):
                await self.client.close()
        self._expire_at(math.inf)
        for request in self._requests.values():
            request.fail(NoAnswer("the connection was closed"))
        self._announce_change()

    def _announce_change(self) -> None:
        for callback in self.on_change:
            callback()

    def _send(self, subject: str, data: bytes, reply: str, headers: Headers | None) -> bytes:
        client = self.client
        framed = frame(subject, data, reply, headers, client.max_payload)
        if not client.is_connected:
            raise NotSent("not connected to NATS")
        if client.pending_data_size > _MAX_QUEUED_BYTES:
            raise NotSent("NATS is not taking messages fast enough")
        client.send(framed)
        return framed

    def _expire_at(self, deadline: float) -> None:
        """One timer serves all requests, since nearly all are answered long before theirs would fire."""
        if self._timer:
            self._timer.cancel()
        self._timer_at = deadline
        self._timer = asyncio.get_running_loop().call_at(deadline, self._expire) if deadline < math.inf else None

    def _expire(self) -> None:
        now, earliest = asyncio.get_running_loop().time(), math.inf
        for request in self._requests.values():
            if request.deadline <= now:
                request.fail(NoAnswer("no answer in time"))
            else:
                earliest = min(earliest, request.deadline)
        self._expire_at(max(earliest, now + _TIMEOUT_GRAIN_S))

    def _on_answer(self, message: Msg) -> None:
        request = self._requests.get(message.subject)
        if request and not request.answer.done():
            request.answer.set_result(message)

    async def _on_disconnect(self) -> None:
        # A tool call must not go out late, when another replica may have taken over.
        unsent = set(self.client.take_unsent())
        for request in self._requests.values():
            if request.frame in unsent:
                request.fail(NotSent("the connection to NATS was lost"))
            elif not request.survives_disconnect:
                request.fail(NoAnswer("the connection to NATS was lost"))
        self._announce_change()

    async def _on_reconnect(self) -> None:
        self.reconnects += 1
        self.last_error = None
        self._logged_errors.clear()
        log.info("nats_reconnected")
        self._announce_change()

    async def _on_error(self, error: Exception) -> None:
        if isinstance(error, ConnectionResetError) and self.last_error and not self.is_connected:
            return  # the hang-up after a refusal would hide its cause
        if repr(error) not in self._logged_errors:
            self._logged_errors.append(repr(error))
            log.warning("nats_error", error=describe(error), advice=advice_on(describe(error)))
        self.last_error = error
        for request in self._requests.values():
            if request.fails_if_refused and (refusal := _refusal(error, request.fails_if_refused)):
                request.fail(refusal)
                self.last_error = None


async def cancellable(wait: Awaitable[T]) -> T:
    """For nats-py's waits. On Python 3.11, their `wait_for` swallows a cancellation that comes with the result."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    result = await wait
    if task.cancelling() > before:
        raise asyncio.CancelledError
    return result


def _refusal(error: Exception | None, subject: str) -> NotSent | None:
    complaint = str(error).lower()
    if "permissions violation" in complaint and f'"{subject.lower()}"' in complaint:
        return NoPermission(f"this NATS user has no permission for {subject}")
    return None


def frame(subject: str, data: bytes, reply: str, headers: Headers | None, max_payload: int) -> bytes:
    """Raises `NotSent` for what the server would drop the connection over. Headers count toward `max_payload`."""
    if not subject or _ENDS_A_SUBJECT.search(subject + reply):
        raise NotSent(f"a subject is empty or holds white space: {subject!r}, {reply!r}")
    try:
        if headers:
            block = _header_block(headers)
            size = len(block) + len(data)
            head = f"HPUB {subject} {reply} {len(block)} {size}\r\n".encode() + block
        else:
            size = len(data)
            head = f"PUB {subject} {reply} {size}\r\n".encode()
    except UnicodeEncodeError:
        raise NotSent("a subject or a header is not valid Unicode") from None
    if size > max_payload:
        raise PayloadTooLarge(f"a message of {size} bytes is over the NATS limit of {max_payload}")
    return b"".join((head, data, b"\r\n"))


def _header_block(headers: Headers) -> bytes:
    block = "NATS/1.0\r\n"
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise NotSent(f"{name!r} cannot be the name of a header")
        one_line = value.strip().replace("\r", " ").replace("\n", " ")
        block += f"{name}: {one_line}\r\n"
    return f"{block}\r\n".encode()


def advice_on(problem: str) -> str | None:
    """`problem` is the error as `describe` puts it."""
    return next((advice for sign, advice in _ADVICE.items() if re.search(sign, problem, re.IGNORECASE)), None)
