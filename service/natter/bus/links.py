"""msghandler payloads that travel as links: read from the listed file servers, and uploaded to Plik."""

import asyncio
import contextlib
import posixpath
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Annotated, TypeVar

import aiohttp
import msgspec
from msgspec import Meta, Struct

from natter.agent.errors import AgentError, NotSent, PayloadTooLarge
from natter.agent.text import cut
from natter.protocol.msghandler import Payload

T = TypeVar("T")

_TIMEOUT_S = 30
_REMOVAL_TIMEOUT_S = 2


class Plik(Struct, frozen=True):
    url: str
    ttl_s: int
    token: Callable[[], str]


class _Created(Struct, rename="camel"):
    """Plik's answer for a new upload, and for a file in it."""

    id: Annotated[str, Meta(pattern=r"\A[\w-]+\Z")]
    upload_token: Annotated[str, Meta(pattern=r"\A[\w-]*\Z")] = ""
    download_domain: str = ""


class Links:
    """`max_bytes` bounds one payload, in either direction. Without servers, no link is read and none is made."""

    def __init__(self, file_servers: Sequence[str] = (), max_bytes: int = 0, plik: Plik | None = None) -> None:
        self._file_servers, self._max_bytes, self._plik = file_servers, max_bytes, plik

    async def read(self, payload: Payload) -> bytes:
        """The data of a payload, wherever it lies. Raises `ValueError` with the cause."""
        if not payload.link:
            return payload.read()

        async def check_size(size: int, _: int) -> None:
            if size > self._max_bytes:
                raise ValueError(f"a link holds more than {self._max_bytes} bytes (limits.file_bytes)")

        try:
            return await self.fetch(payload.link, check_size)
        except AgentError as error:
            raise ValueError(error.message) from None

    async def fetch(self, url: str, on_chunk: Callable[[int, int], Awaitable[None]]) -> bytes:
        """Raises `AgentError`. `on_chunk` gets the size so far and the chunk's, and its time is not the server's."""
        if not any(_is_under(url, server) for server in self._file_servers):
            raise AgentError("invalid_message", "a link points outside the servers in `nats.file_servers`")
        data, loop = bytearray(), asyncio.get_running_loop()
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S) as deadline,
                aiohttp.request("GET", url, allow_redirects=False, timeout=aiohttp.ClientTimeout()) as response,
            ):
                if response.status != 200:
                    raise AgentError("not_found", f"the file server answered a link with status {response.status}")
                async for chunk in response.content.iter_any():
                    data += chunk
                    seconds_left = (deadline.when() or 0) - loop.time()
                    deadline.reschedule(None)
                    await on_chunk(len(data), len(chunk))
                    deadline.reschedule(loop.time() + seconds_left)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise AgentError("not_found", f"a link could not be fetched: {type(error).__name__}") from None
        return bytes(data)

    def can_upload(self, size: int) -> bool:
        return self._plik is not None and size <= self._max_bytes

    async def request(self, name: str, data: bytes, send: Callable[[Payload], Awaitable[T]]) -> T:
        """Sends a dictionary in the envelope if NATS takes that, or else as a link that lasts until the answer."""
        try:
            return await send(Payload.of(name, "dictionary", data))
        except PayloadTooLarge:
            if not self.can_upload(len(data)):
                raise
        async with self._uploaded(data, keep=False) as url:
            return await send(Payload.linked(name, "dictionary", url, len(data)))

    async def upload(self, data: bytes) -> str:
        """The URL, which lasts until the upload expires. Raises `NotSent`."""
        async with self._uploaded(data, keep=True) as url:
            return url

    @contextlib.asynccontextmanager
    async def _uploaded(self, data: bytes, *, keep: bool) -> AsyncIterator[str]:
        """Not Plik's one-shot mode, in which a download that breaks off cannot be repeated."""
        assert self._plik
        base, token = self._plik.url.rstrip("/"), self._plik.token()
        headers = {"X-PlikToken": token} if token else {}
        upload = await _post(f"{base}/upload", headers, aiohttp.JsonPayload({"ttl": self._plik.ttl_s}))
        headers["X-UploadToken"] = upload.upload_token
        form = aiohttp.FormData()
        form.add_field("file", data, filename="payload", content_type="application/octet-stream")
        file = await _post(f"{base}/file/{upload.id}", headers, form)
        yield f"{upload.download_domain.rstrip('/') or base}/file/{upload.id}/{file.id}/payload"
        if not keep:  # after a failure or a cancellation it may yet be read, and is left to expire
            with contextlib.suppress(NotSent):
                await _call("DELETE", f"{base}/upload/{upload.id}", headers, None, _REMOVAL_TIMEOUT_S)


NO_LINKS = Links()


async def _post(url: str, headers: dict[str, str], body: object) -> _Created:
    try:
        return msgspec.json.decode(await _call("POST", url, headers, body, _TIMEOUT_S), type=_Created)
    except ValueError:
        raise NotSent("the upload to Plik failed: the answer from nats.plik_url is not Plik's") from None


async def _call(method: str, url: str, headers: dict[str, str], body: object, timeout_s: float) -> bytes:
    timeout = aiohttp.ClientTimeout(timeout_s)
    try:
        async with aiohttp.request(
            method, url, headers=headers, data=body, timeout=timeout, allow_redirects=False
        ) as response:
            answer = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NotSent(f"the upload to Plik failed: {type(error).__name__}") from None
    if response.status != 200:
        reason = cut(answer.decode(errors="replace").strip(), 200)
        raise NotSent(f"the upload to Plik failed with status {response.status}: {reason}")
    return answer


def _is_under(url: str, server: str) -> bool:
    try:
        link, allowed = urllib.parse.urlsplit(url), urllib.parse.urlsplit(server)
    except ValueError:
        return False
    path = posixpath.normpath(urllib.parse.unquote(link.path).replace("\\", "/"))
    same_origin = (link.scheme, link.netloc.lower()) == (allowed.scheme, allowed.netloc.lower())
    return same_origin and path.startswith(allowed.path.rstrip("/") + "/")
