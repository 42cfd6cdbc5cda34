"""A response of server-sent events that ends with its token, its client or the gateway."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import msgspec
from litestar import Response
from litestar.response.base import ASGIResponse
from litestar.types import Receive, Scope, Send

from natter.gateways.http.errors import ErrorBody, Problem, problem_of
from natter.gateways.http.gateway import Caller, end_now

MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE = b":\n\n"
"""A comment, which clients pass over. Yield it to send the status before there is an event."""


def frame(data: bytes, cursor: str | None = None) -> bytes:
    """One event. `data` is JSON, in which a line break can only be white space."""
    line = b"data: %b\n\n" % data.replace(b"\n", b" ").replace(b"\r", b" ")
    return b"id: %b\n%b" % (cursor.encode(), line) if cursor else line


def error_frame(problem: Problem) -> bytes:
    return b"event: error\n" + frame(msgspec.json.encode(ErrorBody(problem)))


class EventStream(Response[Any]):
    """Sends `frames`, with keep-alives between them. The generator is closed however the stream ends.

    The status goes out with the first frame or keep-alive, so what the generator raises before that is an ordinary
    error response. After that, an error, the token's expiry or a shutdown ends the stream with what `on_error` gives.
    """

    def __init__(
        self,
        caller: Caller,
        frames: AsyncGenerator[bytes],
        *,
        headers: Mapping[str, str] | None = None,
        on_error: Callable[[Problem], bytes] = error_frame,
    ) -> None:
        super().__init__(None, media_type=MEDIA_TYPE)
        self._sender = _Sender(caller, frames, headers or {}, on_error)

    def to_asgi_response(self, *_: Any, **__: Any) -> ASGIResponse:
        return self._sender


class _Sender(ASGIResponse):
    """Litestar's own stream sends its status first, and leaves an interrupted generator to the garbage collector."""

    def __init__(
        self,
        caller: Caller,
        frames: AsyncGenerator[bytes],
        headers: Mapping[str, str],
        on_error: Callable[[Problem], bytes],
    ) -> None:
        self._caller, self._frames, self._on_error = caller, frames, on_error
        self._headers = {"content-type": f"{MEDIA_TYPE}; charset=utf-8", "x-accel-buffering": "no", **headers}
        self._has_started = self._is_abandoned = False
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        try:
            async with contextlib.aclosing(self._frames), self._caller.gateway.hold(self._caller.user) as deadline:
                watch = asyncio.create_task(self._watch(receive, send, deadline))
                try:
                    async for data in self._frames:
                        await self._write(send, data)
                finally:
                    watch.cancel()
        except Exception as error:
            if not (self._has_started or self._is_abandoned):
                raise
            last = self._on_error(problem_of(error))
        await self._write(send, last, more=False)

    async def _watch(self, receive: Receive, send: Send, deadline: asyncio.Timeout) -> None:
        while not self._is_abandoned:
            try:
                async with asyncio.timeout(self._caller.gateway.settings.keep_alive_s):
                    self._is_abandoned = (await receive())["type"] == "http.disconnect"
            except TimeoutError:
                await self._write(send, KEEP_ALIVE)
        end_now(deadline)

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        async with self._writing:
            if not self._has_started:
                headers = [(name.lower().encode(), value.encode()) for name, value in self._headers.items()]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._has_started = True
            await send({"type": "http.response.body", "body": data, "more_body": more})
