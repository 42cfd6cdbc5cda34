"""How near a text is to each tool in meaning, by the operator's function `tools.embed`."""

import asyncio
import time
from typing import Any

import numpy
import structlog
from numpy.typing import NDArray

from natter.agent.callbacks import Callback, import_object, within
from natter.agent.errors import ConfigError, NatterError

log = structlog.get_logger()

_BATCH = 32  # some endpoints stop there
_BATCH_TIMEOUT_S = 60
_WAIT_S = 5
_PAUSE_S = 30

_Vectors = NDArray[numpy.float32]


class Embeddings:
    def __init__(self, path: str) -> None:
        if not callable(function := import_object(path, "tools.embed")):
            raise ConfigError(f"tools.embed: {path!r} is not a function")
        self._function = Callback(function, may_compute=True)
        self._known: dict[str, _Vectors] = {}
        self._filling: asyncio.Task[tuple[list[str], _Vectors]] | None = None
        self._paused_until = 0.0

    async def similarities(self, passages: list[str], text: str) -> list[float] | None:
        """A cosine for each passage. None while the function fails or is slow, so that no message waits long for it."""
        if time.monotonic() < self._paused_until:
            return None
        try:
            return await within(_WAIT_S, self._similarities(passages, text))
        except Exception as error:
            self._paused_until = time.monotonic() + _PAUSE_S
            # The function's own message may quote a key, or what the sender wrote.
            cause = str(error) if isinstance(error, NatterError) else type(error).__name__
            log.warning("tool_embedding_failed", error=cause)
            return None

    def close(self) -> None:
        if self._filling:
            self._filling.cancel()

    async def _similarities(self, passages: list[str], text: str) -> list[float]:
        matrix, (vector,) = await self._matrix(passages), await self._embed([text])
        if len(vector) != matrix.shape[1]:
            self._known, self._filling = {}, None
            raise NatterError("the vectors have another size than before, so the tools will be embedded again")
        return list((matrix @ vector).tolist())

    async def _matrix(self, passages: list[str]) -> _Vectors:
        """One task embeds for all who ask, and goes on when they stop waiting."""
        while True:
            task = self._filling
            if not task or (task.done() and (task.cancelled() or task.exception() or task.result()[0] is not passages)):
                task = self._filling = asyncio.create_task(self._fill(passages))
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            filled, matrix = await asyncio.shield(task)
            if filled is passages:
                return matrix

    async def _fill(self, passages: list[str]) -> tuple[list[str], _Vectors]:
        known = self._known = {passage: self._known[passage] for passage in passages if passage in self._known}
        new = [passage for passage in passages if passage not in known]
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            known.update(zip(batch, await within(_BATCH_TIMEOUT_S, self._embed(batch)), strict=True))
        return passages, numpy.array([known[passage] for passage in passages])

    async def _embed(self, texts: list[str]) -> _Vectors:
        vectors: Any = numpy.array(list(await self._function(texts)), numpy.float32)
        lengths = numpy.linalg.norm(vectors, axis=-1, keepdims=True)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not (numpy.isfinite(lengths) & (lengths > 0)).all():
            raise NatterError("tools.embed did not return one vector for each text")
        return numpy.asarray(vectors / lengths)
