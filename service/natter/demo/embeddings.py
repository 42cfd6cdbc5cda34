"""Vectors from an OpenAI-compatible embeddings endpoint."""

import asyncio
import math
import os
from collections.abc import Sequence

import httpx
import msgspec
from msgspec import Struct

from natter.agent.errors import ConfigError, ToolError
from natter.demo.cellar import Unavailable
from natter.llm.http import trust_and_proxy

Vector = list[float]

_KEY_VARIABLE = "EMBEDDINGS_API_KEY"
_TIMEOUT_S = 30
_PROBE = "A dry red wine with dinner."
_SAME_MODEL = 0.98  # the least cosine between two vectors of the probe; batching and hardware move them a little


class Fingerprint(Struct, frozen=True):
    """A model, known by its vector for a fixed sentence: a server may put another model behind the same name."""

    name: str
    probe: Vector

    def __str__(self) -> str:
        return f"{self.name} ({len(self.probe)} dimensions)"

    def matches(self, other: "Fingerprint") -> bool:
        if (self.name, len(self.probe)) != (other.name, len(other.probe)):
            return False
        product = sum(ours * theirs for ours, theirs in zip(self.probe, other.probe, strict=True))
        return product >= _SAME_MODEL * math.hypot(*self.probe) * math.hypot(*other.probe)


class _Embedding(Struct):
    embedding: Vector
    index: int = 0


class _Answer(Struct):
    data: list[_Embedding]


class Embeddings:
    """Errors quote neither the URL nor the endpoint's answer, since either may hold a secret."""

    def __init__(self, base_url: str, model: str) -> None:
        self._url, self._model = _endpoint(base_url), model
        trust, proxy = trust_and_proxy(self._url)
        transport = httpx.AsyncHTTPTransport(trust, proxy=proxy)
        self._http = httpx.AsyncClient(transport=transport, headers=_login(), timeout=_TIMEOUT_S)

    async def embed(self, texts: Sequence[str]) -> tuple[Fingerprint, list[Vector]]:
        """A vector for each text, and which model made them."""
        body = await self._post([_PROBE, *texts])
        try:
            items = msgspec.json.decode(body, type=_Answer).data
        except (msgspec.DecodeError, UnicodeDecodeError):
            items = []
        vectors = [item.embedding for item in sorted(items, key=lambda item: item.index)]
        if len(vectors) != len(texts) + 1 or len(set(map(len, vectors))) != 1 or not all(map(any, vectors)):
            raise ToolError("The embeddings endpoint did not answer with one vector for each text.")
        return Fingerprint(self._model, vectors[0]), vectors[1:]

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _post(self, texts: list[str]) -> bytes:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                answer = await self._http.post(self._url, json={"model": self._model, "input": texts})
        except (httpx.HTTPError, OSError) as error:
            raise _unavailable(type(error).__name__) from None
        status = answer.status_code
        if status in (408, 429) or answer.is_server_error:
            raise _unavailable(f"HTTP {status}")
        if not answer.is_success:
            raise ToolError(f"The embeddings endpoint gave HTTP {status}: check its URL, model and {_KEY_VARIABLE}.")
        return answer.content


def _unavailable(cause: str) -> Unavailable:
    return Unavailable(f"The embeddings endpoint is unavailable: {cause}. A search without a query still works.")


def _login() -> dict[str, str]:
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{_KEY_VARIABLE} must be one line of ASCII")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _endpoint(base_url: str) -> httpx.URL:
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ConfigError("--embeddings-url must look like http://host:8080/v1")
    return url.copy_with(path=f"{url.path.rstrip('/')}/embeddings")
