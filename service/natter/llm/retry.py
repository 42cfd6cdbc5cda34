"""The one place where a model call is tried again."""

import random
from collections.abc import Awaitable, Callable

import tenacity

from natter.agent.errors import ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import ModelRequest
from natter.llm.failures import FailedAttempt
from natter.llm.settings import ModelSettings

Attempt = Callable[[ModelRequest], Awaitable[AssistantMessage]]


async def with_retries(attempt: Attempt, request: ModelRequest, settings: ModelSettings) -> AssistantMessage:
    # Nearly every first attempt succeeds, so it is made before paying for tenacity's set-up.
    try:
        return await attempt(request)
    except FailedAttempt as failure:
        last = failure
    try:
        async for trial in _policy(request, settings):
            with trial:
                if trial.retry_state.attempt_number == 1:
                    raise last
                return await attempt(request)
    except FailedAttempt as failure:
        last = failure
    if (last.retry_after_s or 0) > settings.max_retry_wait_s:
        raise ModelUnavailable(f"{last.message} (it asks for a wait of {last.retry_after_s:.0f} s)")
    raise last.verdict or ModelUnavailable(last.message)


def _policy(request: ModelRequest, settings: ModelSettings) -> tenacity.AsyncRetrying:
    backoff = tenacity.wait_exponential(settings.retry_wait_s, max=settings.max_retry_wait_s)

    def worth_retrying(error: BaseException) -> bool:
        return isinstance(error, FailedAttempt) and (error.retry_after_s or 0) <= settings.max_retry_wait_s

    def wait(state: tenacity.RetryCallState) -> float:
        asked = _failure(state).retry_after_s
        return backoff(state) * random.uniform(0.5, 1) if asked is None else asked

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(worth_retrying),
        stop=tenacity.stop_after_attempt(settings.attempts),
        wait=wait,
        sleep=request.sleep,
        before_sleep=lambda state: request.on_retry(
            state.attempt_number, state.upcoming_sleep, _failure(state).message
        ),
        reraise=True,
    )


def _failure(state: tenacity.RetryCallState) -> FailedAttempt:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, FailedAttempt)
    return failure
