"""What the routes are given: the gateway's shared parts, and the caller of one request."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from litestar.di import NamedDependency
from litestar.params import SkipValidation

from natter.agent.errors import ConfigError
from natter.client.admin import Admin
from natter.client.client import Client
from natter.gateways.http.errors import HttpError
from natter.gateways.http.login import Login, User
from natter.gateways.http.metrics import GatewayMetrics
from natter.gateways.http.settings import GatewaySettings
from natter.gateways.http.traces import RequestTrace
from natter.gateways.http.uploads import Uploads
from natter.protocol.inputs import Limits
from natter.protocol.subjects import to_token

_LONGEST_HOLD_S = 366 * 86400


class Interrupted(HttpError):
    """A held request was ended by its token's expiry, by the gateway's shutdown or by its client."""


class _Allowance:
    """How many of something each user may have at a time."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what = most, what
        self._taken: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def one_for(self, user: User) -> Iterator[None]:
        name = user.sender_id
        if self._taken[name] >= self._most:
            raise HttpError("rate_limited", f"a user may have {self._most} {self._what} open at a time")
        self._taken[name] += 1
        try:
            yield
        finally:
            self._taken[name] -= 1
            if not self._taken[name]:
                del self._taken[name]


class Gateway:
    """`client` names no sender, and has no timeout of its own. `is_connected` tells of its connection to NATS."""

    def __init__(
        self,
        settings: GatewaySettings,
        limits: Limits,
        client: Client,
        admin: Admin,
        is_connected: Callable[[], bool],
        start_trace: Callable[[dict[str, str]], RequestTrace],
    ) -> None:
        self.settings, self.limits, self.client, self._is_connected = settings, limits, client, is_connected
        self.admin, self.login, self.start_trace = admin, Login(settings), start_trace
        self.uploads = Uploads(limits.file_bytes, settings.upload_bytes_per_hour)
        self._held: set[asyncio.Timeout] = set()
        self._streams = _Allowance(settings.streams_per_user, "streams")
        self._requests = _Allowance(settings.requests_per_user + settings.streams_per_user, "requests")
        self._is_stopping = False
        self.metrics = GatewayMetrics(lambda: len(self._held), lambda: self.why_not_ready() is None)

    def why_not_ready(self) -> str | None:
        if self._is_stopping:
            return "the gateway is stopping"
        return self.login.why_not_ready() if self._is_connected() else "not connected to NATS"

    def stop(self) -> None:
        """Ends what is held, so that its clients go on at another gateway."""
        self._is_stopping = True
        for deadline in self._held:
            end_now(deadline)

    @contextlib.contextmanager
    def serving(self, user: User, trace: dict[str, str]) -> Iterator["Caller"]:
        """Wraps a request from before its body is read, so that one user's bodies cannot fill the memory."""
        # With no claims to pass on, the key is still taken out, so a hook never finds one that a user wrote.
        claims = user.claims if self.settings.claims else None
        client = self.client.sender(user.sender_id, operator=False, metadata={"claims": claims})
        with self._requests.one_for(user):
            yield Caller(self, user, client, trace)

    @contextlib.asynccontextmanager
    async def hold(self, user: User) -> AsyncIterator[asyncio.Timeout]:
        """Wraps whatever may wait for long. It counts as one of the user's streams, and may raise `Interrupted`."""
        if self._is_stopping or len(self._held) >= self.settings.streams:
            raise HttpError("busy", "this gateway takes no more streams; try again")
        with self._streams.one_for(user):
            deadline = asyncio.timeout(min(user.expires_at - time.time(), _LONGEST_HOLD_S))
            self._held.add(deadline)
            try:
                async with deadline:
                    yield deadline
            except TimeoutError:
                if not deadline.expired():
                    raise
                if self._is_stopping:
                    raise Interrupted("busy", "the gateway is stopping; connect again") from None
                raise Interrupted("unauthorized", "the token has expired; connect again with a new one") from None
            finally:
                self._held.remove(deadline)


def end_now(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


@dataclass(frozen=True, slots=True)
class Caller:
    """A route under `/v1` gets this as its parameter `caller: Calling`.

    `client` speaks as the user, with a sender's rights whatever the token's scopes, and puts the token's claims into
    each input. `trace` holds the request's trace headers, for the `headers` of the client's `*_json` methods.
    """

    gateway: Gateway
    user: User
    client: Client
    trace: dict[str, str]

    def thread(self, thread_id: str) -> Client:
        """The client for one of the user's own threads."""
        try:
            return self.client.thread(thread_id)
        except ConfigError as error:
            raise HttpError("invalid_message", str(error)) from None

    @property
    def admin(self) -> Admin:
        """What an operator reads across all senders."""
        self._check_operator()
        return self.gateway.admin

    def operate(self, sender_id: str, thread_id: str) -> Client:
        """A client with an operator's rights over a thread of any sender."""
        self._check_operator()
        try:
            to_token(sender_id)
            client = self.gateway.client.sender(self.user.sender_id, operator=True).thread(thread_id)
        except (ConfigError, ValueError) as error:
            raise HttpError("invalid_message", str(error)) from None
        client.sender_id = sender_id  # an operator also decides for the senders that no frontend may speak as
        return client

    def _check_operator(self) -> None:
        if not self.user.is_operator:
            raise HttpError("forbidden", "this is for operators")


Calling = NamedDependency[SkipValidation[Caller]]
"""The type of a route's parameter `caller`."""
