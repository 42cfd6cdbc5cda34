"""Limits each model's concurrent calls, and turns to other models when it fails for a reason of its own."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import structlog

from natter.agent.errors import ContextOverflow, FallbackOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import Model, ModelRequest, constrains
from natter.session.branch import fixed_tokens, message_tokens

log = structlog.get_logger()

_SENDERS = 3  # so that what one sender writes cannot get a model skipped
_SKIP_S = 10.0
_NO_WAIT = contextlib.nullcontext()

_FULLEST = 7 / 8  # of a window; the rest is for the answer


class Skipped(ModelUnavailable):
    """The model keeps failing, and the caller has another to try."""

    def __init__(self) -> None:
        super().__init__("skipped, as it keeps failing")


class CircuitBreaker:
    """Notes when a model keeps failing, and lets `slots` calls through to it at a time.

    They go in order, which is fair as a sender has one call at a time.
    """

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
        given_sleep, given_get_api_key = request.sleep, request.get_api_key

        async def take_slot() -> None:
            nonlocal holds_slot
            with request.waiting() if self._slots.locked() else _NO_WAIT:
                holds_slot = await self._slots.acquire()
            if may_skip and self.is_failing and not is_trial:
                raise Skipped

        async def get_api_key(model: str) -> str | None:
            nonlocal own_key
            key = await given_get_api_key(model) if given_get_api_key else None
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
            request.queued_s += time.monotonic() - woke

        request.sleep, request.get_api_key, request.queued_s = sleep, given_get_api_key and get_api_key, 0.0
        try:
            await take_slot()
            answer = await self._model.complete(request)
        except (ModelUnavailable, ModelRejected) as failure:
            blames_content = isinstance(failure, ModelRejected) and failure.blames_content
            if not (own_key or blames_content or isinstance(failure, Skipped)):
                self._note_failure(request.sender)
            raise
        finally:
            request.sleep, request.get_api_key = given_sleep, given_get_api_key
            if holds_slot:
                self._slots.release()
        self._note_answer()
        return answer

    def constrains(self, schema: dict[str, Any], *, with_tools: bool = True) -> bool:
        """Whether the model's provider holds an answer to this schema."""
        return constrains(self._model, schema, with_tools=with_tools)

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


class WithFallbacks:
    """Goes by the name and the context window of the first model, which is tried first unless it keeps failing."""

    def __init__(self, first: Model, others: Sequence[Model]) -> None:
        self._first, self._others = first, others
        self.name = first.name
        self.context_window = first.context_window

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        """Raises `FallbackOverflow` if a shorter history is the only thing left to try."""
        causes: list[str] = []
        too_small: list[int] = []
        first_is_unusable = False
        refusal: ModelRejected | None = None
        # A skipped model goes to the end of the line, so that skipping never costs an answer.
        line = [(model, True) for model in (self._first, *self._others)]
        for place, (model, may_skip) in enumerate(line, 1):
            if causes:
                request.on_retry(len(causes), 0, f"{causes[-1]}; trying {model.name}")
            try:
                self._check_fits(request, model)
                if isinstance(model, CircuitBreaker):
                    return await model.complete(request, may_skip=may_skip and place < len(line))
                return await model.complete(request)
            except (ModelUnavailable, ModelRejected, ContextOverflow) as failure:
                overflows = isinstance(failure, ContextOverflow)
                if isinstance(failure, ModelRejected) and failure.blames_content:
                    refusal = failure
                if model is self._first:
                    if overflows or failure is refusal:
                        raise
                    first_is_unusable = isinstance(failure, ModelRejected)
                causes.append(f"{model.name}: {failure.message}")
                too_small += [model.context_window] if overflows else []
                line += [(model, False)] if isinstance(failure, Skipped) else []
        # A fallback's refusal must not cost the sender a message that the first model would take after its outage.
        # Waiting does not help a model that is retired or unpaid, though, and every later message would fail too.
        if refusal and first_is_unusable:
            raise refusal
        raise FallbackOverflow("; ".join(causes), max(too_small)) if too_small else ModelUnavailable("; ".join(causes))

    def constrains(self, schema: dict[str, Any], *, with_tools: bool = True) -> bool:
        """Only if every model does, as any of them may be the one that answers."""
        return all(constrains(model, schema, with_tools=with_tools) for model in (self._first, *self._others))

    def _check_fits(self, request: ModelRequest, model: Model) -> None:
        """Some servers drop the start of a request that is too long, without a word."""
        if model.context_window >= self.context_window:
            return
        tokens = fixed_tokens(request.system_prompt, request.tools) + sum(map(message_tokens, request.messages))
        if tokens > model.context_window * _FULLEST:
            raise ContextOverflow(f"about {tokens} tokens are too many for its window of {model.context_window}")

    async def aclose(self) -> None:
        for model in (self._first, *self._others):
            await model.aclose()
