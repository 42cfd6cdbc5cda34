"""Gives each model its own slots, and notes when it keeps failing."""

import asyncio
import contextlib
import dataclasses
import time

import structlog

from natter.agent.errors import ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import Model, ModelRequest

log = structlog.get_logger()

_SENDERS = 3  # so that what one sender writes cannot get a model skipped
_SKIP_S = 10.0


class Skipped(ModelUnavailable):
    """The model keeps failing, and the caller has another to try."""

    def __init__(self) -> None:
        super().__init__("skipped, as it keeps failing")


class Gate:
    """Lets `slots` calls through at a time, in order, which is fair as a sender has one call at a time."""

    def __init__(self, model: Model, slots: int) -> None:
        self.name, self.context_window = model.name, model.context_window
        self._model, self._slots = model, asyncio.Semaphore(slots)
        self._failed_for: set[str] = set()
        self._failing = asyncio.Event()
        self._next_trial = 0.0

    @property
    def is_failing(self) -> bool:
        """Whether callers that have another model skip this one."""
        return self._failing.is_set()

    async def complete(self, request: ModelRequest, *, may_skip: bool = False) -> AssistantMessage:
        """With `may_skip`, raises `Skipped` rather than wait for a model that keeps failing."""
        is_trial = may_skip and self.is_failing
        if is_trial:
            if time.monotonic() < self._next_trial:
                raise Skipped
            self._next_trial = time.monotonic() + _SKIP_S
        holds_slot = own_key = False

        async def take_slot() -> None:
            nonlocal holds_slot
            with request.waiting():
                holds_slot = await self._slots.acquire()
            if may_skip and self.is_failing and not is_trial:
                raise Skipped

        async def get_api_key(model: str) -> str | None:
            nonlocal own_key
            key = await request.get_api_key(model) if request.get_api_key else None
            own_key = bool(key)
            return key

        async def sleep(seconds: float) -> None:
            nonlocal holds_slot
            if not own_key:
                self._note_failure(request.sender)
            holds_slot = False
            self._slots.release()
            with request.waiting():
                await (self._sleep_or_skip(seconds) if may_skip else asyncio.sleep(seconds))
            woke = time.monotonic()
            await take_slot()
            call.queued_s += time.monotonic() - woke

        call = dataclasses.replace(request, sleep=sleep, get_api_key=request.get_api_key and get_api_key)
        try:
            await take_slot()
            answer = await self._model.complete(call)
        except (ModelUnavailable, ModelRejected) as failure:
            blames_content = isinstance(failure, ModelRejected) and failure.blames_content
            if not (own_key or blames_content or isinstance(failure, Skipped)):
                self._note_failure(request.sender)
            raise
        finally:
            if holds_slot:
                self._slots.release()
        self._note_answer()
        return answer

    async def aclose(self) -> None:
        """Closes the model."""
        await self._model.aclose()

    async def _sleep_or_skip(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._failing.wait()
            raise Skipped

    def _note_failure(self, sender: str) -> None:
        if self.is_failing:
            return
        self._failed_for.add(sender)
        if len(self._failed_for) >= _SENDERS:
            self._failing.set()
            self._next_trial = time.monotonic() + _SKIP_S
            log.warning("llm_failing", model=self.name, effect="calls that have a fallback skip it")

    def _note_answer(self) -> None:
        self._failed_for.clear()
        if self.is_failing:
            self._failing.clear()
            log.info("llm_recovered", model=self.name)
