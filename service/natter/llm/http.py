"""Carries one attempt to a model over HTTP."""

import asyncio
from collections.abc import AsyncIterable, Mapping
from typing import cast

import httpx

from natter.agent.deltas import BEAT_S
from natter.agent.errors import ConfigError, ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import Image
from natter.agent.model import ModelRequest
from natter.agent.text import describe
from natter.llm.api import Api, encode
from natter.llm.beat import Beat
from natter.llm.dialects import base_url_of
from natter.llm.failures import FailedAttempt, from_response
from natter.llm.headers import checked_headers
from natter.llm.network import trust_and_proxy
from natter.llm.reader import AnswerReader
from natter.llm.transport import BROKEN, PostTransport
from natter.llm.watchdog import Watchdog
from natter.version import __version__

_MAX_ERROR_BYTES = 64 << 10
_MANY_STREAMS = 32
_SHORT_HISTORY_BYTES = 512
_SMALL_PACKET = 4096  # after a larger one, more is likely to be waiting already


class HttpChannel:
    """Talks to the transport directly: httpx's client layer would add cookies, auth flows and redirects, at a cost."""

    def __init__(self, api: Api, section: str) -> None:
        self._settings = settings = api.settings
        try:
            self._url = _endpoint(api)
        except httpx.InvalidURL:
            raise ConfigError(f"{section}.base_url: not a valid URL") from None
        self._key_header = settings.api_key_header or api.dialect.key_header or api.key_header
        self._headers = httpx.Headers(
            {
                "Host": self._url.netloc.decode(),
                "Content-Type": "application/json",
                "Accept": "text/event-stream, application/json" if api.streams else "application/json",
                "Accept-Encoding": "identity",
                "User-Agent": f"natter/{__version__}",
            }
            | api.headers
        )
        self._headers.update(settings.headers)
        self._signed = "", self._headers
        self._open_streams, self._beat = 0, Beat()
        self._transport = PostTransport(self._url, *trust_and_proxy(self._url))

    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        headers = self._headers_for(key, request.headers)
        sent = httpx.Request("POST", self._url, headers=headers, stream=httpx.ByteStream(body))
        try:
            with Watchdog(self._settings, reader) as watchdog:
                await self._exchange(sent, request, reader, watchdog)
        except (FailedAttempt, ModelUnavailable, *BROKEN) as error:
            if reader.done or (reader.finish_reason and not isinstance(error, ModelUnavailable)):
                return  # The answer is whole; at most its usage is lost.
            if isinstance(error, FailedAttempt | ModelUnavailable):
                raise
            raise FailedAttempt(f"the connection to the model failed: {describe(error)}") from None

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _exchange(
        self, sent: httpx.Request, request: ModelRequest, reader: AnswerReader, watchdog: Watchdog
    ) -> None:
        response = await self._transport.handle_async_request(sent)
        stream = cast(httpx.AsyncByteStream, response.stream)
        self._open_streams += 1
        try:
            if request.on_response:
                await request.on_response(response.status_code, response.headers)
            if response.status_code >= 300:
                failure = from_response(response.status_code, response.headers, await _error_body(stream))
                if response.status_code == 413 and isinstance(failure, ContextOverflow) and not _can_shrink(request):
                    raise ModelRejected(failure.message, blames_content=True)
                raise failure
            await self._read(stream, reader, watchdog)
        finally:
            self._open_streams -= 1
            await stream.aclose()

    async def _read(self, stream: AsyncIterable[bytes], reader: AnswerReader, watchdog: Watchdog) -> None:
        """Reads on past the last event, which is what lets the connection be used again.

        Among many streams, a fast one is read once a beat: its deltas are joined until then anyway,
        and waking up for each small packet is most of what it costs.
        """
        loop, asked_at = asyncio.get_running_loop(), 0.0
        async for packet in stream:
            watchdog.heard()
            reader.feed(packet)
            if self._open_streams >= _MANY_STREAMS and len(packet) < _SMALL_PACKET and not reader.finish_reason:
                if loop.time() - asked_at < BEAT_S:
                    await self._beat.wait(loop)
                asked_at = loop.time()

    def _headers_for(self, key: str, extra: Mapping[str, str] | None) -> httpx.Headers:
        if key != self._signed[0]:
            value = f"Bearer {key}" if self._key_header.lower() == "authorization" else key
            self._signed = key, _merged(self._headers, {self._key_header: value}) if key else self._headers
        return _merged(self._signed[1], extra) if extra else self._signed[1]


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
    images = [part for message in request.messages[-1:] for part in message.content if isinstance(part, Image)]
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
