"""Carries one attempt to a model over HTTP, with its timeouts and the environment's proxy and certificates."""

import asyncio
import contextlib
import re
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Mapping
from typing import Any, Self, cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from natter.agent.errors import ConfigError, ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import File, Image
from natter.agent.model import ModelRequest
from natter.agent.run import BEAT_S, next_beat
from natter.agent.settings import is_loopback, trusted_certificates
from natter.agent.text import describe
from natter.llm.api import Api, encode
from natter.llm.reader import AnswerReader
from natter.llm.retry import FailedAttempt, from_response
from natter.llm.settings import ModelSettings, base_url_of
from natter.version import __version__

# The transport passes on those of aiohttp's errors for which httpx has no name.
_BROKEN = (httpx.RequestError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_CONNECT_S = 15
# No limit on connections, nor on the wait for a response: the caller has both.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=30)
_EXTENSIONS = {"timeout": {"connect": _CONNECT_S}}
_LARGE_BODY = 1 << 20  # aiohttp wants a larger one as a stream
_MAX_ERROR_BYTES = 64 << 10
_MANY_STREAMS = 32
_PACKETS_AHEAD = 256
_READ_AT_ONCE_S = 60
_SHORT_HISTORY_BYTES = 512
_SMALL_PACKET = 4096  # after a larger one, more is likely to be waiting already

_CHECK_EVERY_S = 1
_USAGE_WAIT_S = 10

_NAME = re.compile(r"[A-Za-z0-9_.-]+")


class AttemptTimeout:
    """An attempt's three time limits, on one timer that packets never touch. Raises the failure that matches."""

    def __init__(self, settings: ModelSettings, reader: AnswerReader) -> None:
        self._settings, self._reader, self._loop = settings, reader, asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self._failure: Exception | None = None
        self._began = self._heard = self._wrote = self._loop.time()
        self._seen = reader.size, reader.finish_reason

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._schedule()
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(*raised)
        except TimeoutError as error:
            raise self._failure or error from None

    def heard(self) -> None:
        """Notes a packet, which may be no more than a keep-alive."""
        self._heard = self._loop.time()

    def _check(self) -> None:
        now = self._loop.time()
        if self._seen != (seen := (self._reader.size, self._reader.finish_reason)):
            self._seen, self._wrote = seen, self._heard
        silent_s = now - self._wrote
        # Keep-alives count only where output is withheld, and for no longer than a first token may take.
        if self._reader.writes_unseen and not seen[1] and silent_s < self._settings.first_token_timeout_s:
            silent_s = now - self._heard
        self._failure = self._overdue(now - self._began, silent_s)
        if self._failure:
            self._timeout.reschedule(now)
        else:
            self._schedule()

    def _schedule(self) -> None:
        limits = self._settings
        shortest = min(limits.first_token_timeout_s, limits.silence_timeout_s, limits.timeout_s)
        self._timer = self._loop.call_later(min(shortest / 4, _CHECK_EVERY_S), self._check)

    def _overdue(self, running_s: float, silent_s: float) -> Exception | None:
        limits, reader = self._settings, self._reader
        if running_s >= limits.timeout_s:
            return ModelUnavailable(f"the model's answer took more than timeout_s ({limits.timeout_s:g} s)")
        if reader.done or (reader.finish_reason and silent_s >= _USAGE_WAIT_S):
            return FailedAttempt("the model left the response open")
        if not reader.size and running_s >= limits.first_token_timeout_s:
            return FailedAttempt(f"the model sent no first token in {limits.first_token_timeout_s:g} s")
        if reader.size and silent_s >= limits.silence_timeout_s:
            return FailedAttempt(f"the model fell silent for {limits.silence_timeout_s:g} s")
        return None


class SharedTimer:
    """Lets many streams sleep until the next beat on one timer."""

    def __init__(self) -> None:
        self._at = 0.0
        self._sleepers: list[asyncio.Future[None]] = []

    def wait(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        if (now := loop.time()) >= self._at or not self._sleepers:
            self._at, self._sleepers = next_beat(now), []
            loop.call_at(self._at, _wake, self._sleepers)
        self._sleepers.append(loop.create_future())
        return self._sleepers[-1]


def _wake(sleepers: list[asyncio.Future[None]]) -> None:
    for sleeper in sleepers:
        if not sleeper.cancelled():
            sleeper.set_result(None)
    sleepers.clear()


class HttpChannel:
    """POSTs to the one URL of an API, and feeds the response to a reader.

    Requests go straight to the transport. httpx's client would add only what is unwanted here: redirects,
    cookies shared between senders, and a log line with a URL whose query may hold a key.
    """

    def __init__(self, api: Api, section: str) -> None:
        self._settings = settings = api.settings
        try:
            self._url = _endpoint(api)
        except httpx.InvalidURL:
            raise ConfigError(f"{section}.base_url: not a valid URL") from None
        self._key_header = settings.api_key_header or api.dialect.key_header or api.key_header
        self._headers = httpx.Headers(
            {
                "Content-Type": "application/json",
                "Accept": "text/event-stream, application/json" if api.streams else "application/json",
                "Accept-Encoding": "identity",
                "User-Agent": f"natter/{__version__}",
            }
            | api.headers
        )
        self._headers.update(settings.headers)
        self._signed = "", self._headers
        self._open_streams, self._timer = 0, SharedTimer()
        self._ends_cleanly, self._read_at_once_until = False, 0.0
        self._trust, self._proxy = trust_and_proxy(self._url)
        self._transport: httpx.AsyncBaseTransport | None = None

    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        headers = self._headers_for(key, request.headers)
        sent = httpx.Request("POST", self._url, headers=headers, stream=httpx.ByteStream(body), extensions=_EXTENSIONS)
        if len(body) > _LARGE_BODY:
            sent.headers["Content-Length"] = str(len(body))
        else:
            sent.read()  # The transport then sends it as bytes, in one write with the headers.
        try:
            async with AttemptTimeout(self._settings, reader) as timeout:
                await self._exchange(sent, request, reader, timeout)
        except (FailedAttempt, ModelUnavailable, *_BROKEN) as error:
            if reader.done or (reader.finish_reason and not isinstance(error, ModelUnavailable)):
                return  # The answer is whole; at most its usage is lost.
            if isinstance(error, FailedAttempt | ModelUnavailable):
                raise
            raise FailedAttempt(f"the connection to the model failed: {_cause(error)}") from None

    async def aclose(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            await transport.aclose()

    async def _exchange(
        self, sent: httpx.Request, request: ModelRequest, reader: AnswerReader, timeout: AttemptTimeout
    ) -> None:
        self._transport = self._transport or AiohttpTransport(verify=self._trust, proxy=self._proxy, limits=_LIMITS)
        response = await self._transport.handle_async_request(sent)
        raw = cast(httpx.AsyncByteStream, response.stream)
        self._open_streams += 1
        try:
            # httpx's decoding costs something on each packet, and compression was not asked for.
            is_compressed = "content-encoding" in response.headers
            stream = response.aiter_bytes() if is_compressed else raw
            if request.on_response:
                hook = request.on_response(response.status_code, response.headers)
                async with contextlib.aclosing(_packets_after(hook, stream)) as packets:
                    await self._read(response, packets, request, reader, timeout)
            else:
                await self._read(response, stream, request, reader, timeout)
        finally:
            self._open_streams -= 1
            await raw.aclose()

    async def _read(
        self,
        response: httpx.Response,
        stream: AsyncIterable[bytes],
        request: ModelRequest,
        reader: AnswerReader,
        timeout: AttemptTimeout,
    ) -> None:
        """Reads on past the last event, which is what lets the connection be used again.

        Among many streams, a fast one is read once a beat: its deltas are joined until then anyway,
        and waking up for each small packet is most of what it costs. But aiohttp drops what is unread when a
        connection breaks, and some servers end every answer that way, so this waits for one that ended cleanly.
        """
        if response.status_code >= 300:
            failure = from_response(response.status_code, response.headers, await _error_body(stream))
            if response.status_code == 413 and isinstance(failure, ContextOverflow) and not _can_shrink(request):
                raise ModelRejected(failure.message, blames_content=True)
            raise failure
        loop, asked_at = asyncio.get_running_loop(), 0.0
        try:
            async for packet in stream:
                timeout.heard()
                reader.feed(packet)
                if self._open_streams >= _MANY_STREAMS and len(packet) < _SMALL_PACKET and not reader.finish_reason:
                    if self._ends_cleanly and self._read_at_once_until < loop.time() < asked_at + BEAT_S:
                        await self._timer.wait(loop)
                    asked_at = loop.time()
        except _BROKEN:
            self._ends_cleanly, self._read_at_once_until = False, loop.time() + _READ_AT_ONCE_S
            raise
        self._ends_cleanly = True

    def _headers_for(self, key: str, extra: Mapping[str, str] | None) -> httpx.Headers:
        if key != self._signed[0]:
            value = f"Bearer {key}" if self._key_header.lower() == "authorization" else key
            self._signed = key, _merged(self._headers, {self._key_header: value}) if key else self._headers
        return _merged(self._signed[1], extra) if extra else self._signed[1]


async def _packets_after(hook: Awaitable[None], stream: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Reads ahead while the hook runs, as aiohttp drops what is unread when a connection breaks."""
    packets: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(_PACKETS_AHEAD)

    async def read_ahead() -> None:
        try:
            async for packet in stream:
                await packets.put(packet)
            await packets.put(None)
        except Exception as error:
            await packets.put(error)

    reading = asyncio.create_task(read_ahead())
    try:
        await hook
        while (packet := await packets.get()) is not None:
            if isinstance(packet, Exception):
                raise packet
            yield packet
    finally:
        reading.cancel()


def _cause(error: Exception) -> str:
    """aiohttp's own words would quote the whole URL, or the address of a Python object."""
    match error.__cause__ or error:
        case aiohttp.ClientConnectorError() as cause:
            return f"cannot connect to {cause.host}:{cause.port}: {cause.os_error}"
        case aiohttp.ConnectionTimeoutError():
            return f"no connection within {_CONNECT_S} s"
    return re.sub(r", url=.*", "", describe(error))


def _endpoint(api: Api) -> httpx.URL:
    base = httpx.URL(base_url_of(api.settings))
    path = base.raw_path.partition(b"?")[0].decode().rstrip("/")
    if not path.endswith(api.path):
        needs_version = not path or (api.settings.api == "anthropic" and not path.endswith("/v1"))
        path += f"/v1{api.path}" if needs_version else api.path
    url = base.copy_with(path=path, fragment=None)
    return url.copy_merge_params(api.settings.query) if api.settings.query else url


def _can_shrink(request: ModelRequest) -> bool:
    """Whether compaction can help a body that is too large: not if it is short, or mostly the newest images."""
    size = sum(len(encode(message.content)) for message in request.messages)
    images = [part for message in request.messages[-1:] for part in message.content if isinstance(part, Image | File)]
    return size > max(_SHORT_HISTORY_BYTES, 2 * sum(len(image.url) for image in images))


def _merged(headers: httpx.Headers, extra: Mapping[str, str]) -> httpx.Headers:
    merged = headers.copy()
    merged.update(checked_headers(extra))
    return merged


async def _error_body(stream: AsyncIterable[bytes]) -> bytes:
    body = b""
    async for packet in stream:
        body += packet
        if len(body) > _MAX_ERROR_BYTES:
            break
    return body


def checked_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    if not all(_NAME.fullmatch(name) and value.isascii() and value.isprintable() for name, value in headers.items()):
        raise ModelRejected("an API key or a header for the model is not one line of ASCII")
    return headers


def trust_and_proxy(url: httpx.URL) -> tuple[ssl.SSLContext, httpx.Proxy | None]:
    proxy = _proxy_for(url)
    uses_tls = url.scheme == "https" or (proxy and proxy.url.scheme == "https")
    # Loading certificates takes tens of milliseconds, which plain HTTP can do without.
    trust = trusted_certificates(httpx.create_ssl_context) if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return trust, proxy


def _proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    address = proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}"
    try:
        if address.startswith(("http://", "https://")):
            return httpx.Proxy(address)
    except httpx.InvalidURL:
        pass
    raise ConfigError(f"{scheme.upper()}_PROXY must be an http:// or https:// URL")
