"""The three time limits of an attempt, on one timer that packets never touch."""

import asyncio

from natter.agent.errors import ModelUnavailable
from natter.llm.failures import FailedAttempt
from natter.llm.reader import AnswerReader
from natter.llm.settings import ModelSettings

_CHECK_EVERY_S = 1
_USAGE_WAIT_S = 10


class Watchdog:
    """Cancels its block when a limit is passed, and raises the matching failure in place of the cancellation."""

    __slots__ = (
        "_began", "_cancelling", "_failure", "_heard", "_loop", "_reader", "_seen", "_settings", "_task", "_timer",
        "_wrote",
    )  # fmt: skip

    def __init__(self, settings: ModelSettings, reader: AnswerReader) -> None:
        task = asyncio.current_task()
        assert task
        self._settings, self._reader, self._task, self._loop = settings, reader, task, task.get_loop()
        self._cancelling = task.cancelling()
        self._failure: Exception | None = None
        self._began = self._heard = self._wrote = self._loop.time()
        self._seen = reader.size, reader.finish_reason

    def __enter__(self) -> "Watchdog":
        self._schedule()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if self._failure and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise self._failure from None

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
            self._task.cancel()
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
