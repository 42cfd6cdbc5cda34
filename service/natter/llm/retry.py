"""Sorts a provider's errors into retry, too long and refused. This is the one place where a model call is retried."""

import email.utils
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
import tenacity

from natter.agent.errors import AgentError, ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import ModelRequest
from natter.agent.text import cut, parse_json
from natter.llm.settings import ModelSettings

_OVERFLOW = re.compile(
    r"context[_ ](length|window|size|limit)[_ ](has been |is )?exceeded|maximum (context|prompt) length"
    r"|(prompt|input) (is )?too long|input token count|available context size|greater than the context length"
    r"|exceed(s|ed)? (the |this )?(model's |model |max |maximum )*(context|token limit)"
    r"|reduce the length of the messages|longer than the (maximum model|model's context) length"
    r"|context length of only|`inputs` tokens \+ `max_new_tokens`"
    r"|prompt token count of|max_prompt_tokens_exceeded|context window exceeds|range of input length"
    r"|prompt exceeds max length|maximum (allowed )?input length|input tokens exceed|configured context size"
    r"|exceed_context_size|current length is \d+ while limit|too many (input |prompt )?tokens",
    re.IGNORECASE,
)
# Some local servers answer 500 to an image that they cannot read, and OpenRouter 404. Asking again never helps.
_IMAGE = re.compile(
    r"image input|(load|decode|process) (the )?image|invalid image|image: unknown format", re.IGNORECASE
)
# Some providers answer 400 to a fault of the account, the configuration or the model's own tool call.
_SETUP = re.compile(
    r"api[ _]key|credit balance|billing|(unsupported|unknown|unrecognized) (parameter|request argument)"
    r"|invalid model|model_not_found|not a valid model|does not support tools|invalid schema for function"
    r"|tool choice requires|requires --jinja|invalid 'tools|\btools\.\d|max_tokens(:| is too large)"
    r"|only for api versions|tool_use_failed|failed_generation|output_parse_failed"
    r"|decommissioned|\bmodel\b[^\n]{0,100}?(deprecated|retired|no longer|not (be )?found|not exist|not available)"
    r"|(unknown|unavailable|unsupported|invalid)[ _]model|model[ _](is )?not[ _]supported|not a chat model"
    r"|no models? (is |are )?loaded|failed to load model|model is (required|unloaded)|DeploymentNotFound"
    r"|OperationNotSupported|(supported|available) [^\n]{0,80}?\bv1/(chat|responses)"
    r"|location is not supported|unsupported_country|(in|from) your (country|region)|FAILED_PRECONDITION"
    r"|organization[ _](must be verified|has been|restricted)|terms_required|authentication_error|permission_error",
    re.IGNORECASE,
)
# Waiting does not lift these, whatever the status. Gemini's limit for a minute also speaks of quota and billing.
_ACCOUNT = re.compile(
    r"insufficient[_ ](quota|balance|credits?|funds)|credit[_ ]balance|(spend|usage)_limit_(exceeded|reached)"
    r"|billing_(error|not_active|hard_limit)|specified (workspace )?API usage limits|exceeded_current_quota"
    r"|credits are depleted|monthly spending (limit|cap)|Arrearage|request too large for [^\n]{0,300}tokens per",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate.?limit|throttl|too many requests|tokens per min", re.IGNORECASE)
# A filter refused the prompt. OpenRouter says so with a 403, and inside a stream there may be no status.
_FLAGGED = re.compile(
    r'flagged_input|input was flagged|"(content_filter|content_policy_violation|invalid_prompt|data_inspection_failed)"'
)
_PASSING_STATUSES = (408, 409, 425, 429, 498, 499)  # 498 is Groq out of capacity, and 499 a call cancelled upstream
_CONTENT_STATUSES = (400, 415, 422)


class FailedAttempt(Exception):
    """Another attempt may succeed. `verdict` is what to raise if none does, where `ModelUnavailable` would mislead."""

    def __init__(self, message: str, retry_after_s: float | None = None, verdict: AgentError | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.retry_after_s = retry_after_s
        self.verdict = verdict


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> FailedAttempt | AgentError:
    """What to raise for an HTTP status other than 2xx."""
    raw = body.decode(errors="replace")
    message = f"the model answered {status}: {_explanation(raw)}"
    if 300 <= status < 400:
        return ModelRejected(f"the model answered {status}, a redirect: check base_url")
    if refusal := _refusal(status, raw, message):
        return refusal
    if headers.get("x-should-retry") == "false":
        return ModelUnavailable(message)
    return FailedAttempt(message, _retry_after(headers))


def from_answer(error: Any) -> FailedAttempt | AgentError:
    """What to raise for an error inside an answer that began well."""
    raw = error if isinstance(error, str) else msgspec.json.encode(error).decode()
    message = f"the model reported an error: {_explanation(raw)}"
    status = re.search(r'"(?:code|status|status_code)":\s*"?([45]\d\d)\b', raw)
    refusal = _refusal(int(status[1]) if status else 500, raw, message)
    if refusal and (isinstance(refusal, ContextOverflow) or _ACCOUNT.search(raw)):
        return refusal
    return FailedAttempt(message, verdict=refusal)


def _refusal(status: int, raw: str, message: str) -> AgentError | None:
    if status in (401, 402) or _ACCOUNT.search(raw):
        return ModelRejected(message)
    if status in _PASSING_STATUSES:
        return None
    if status == 413 or (_OVERFLOW.search(raw) and not _RATE_LIMIT.search(raw)):
        return ContextOverflow(message)
    if _FLAGGED.search(raw) or (status in (404, 500) and _IMAGE.search(raw)):
        return ModelRejected(message, blames_content=True)
    if status >= 500:
        return None
    return ModelRejected(message, blames_content=status in _CONTENT_STATUSES and not _SETUP.search(raw))


def _explanation(raw: str) -> str:
    """The sentence inside an error body, on one line. It is cut short only once secrets have been taken out."""
    try:
        found = parse_json(raw.encode())
    except msgspec.DecodeError:
        found = re.sub(r"<[^<>]*>", " ", raw)
    upstream = ""
    for _ in range(4):
        if isinstance(found, list) and found:
            found = found[0]
        if isinstance(found, dict):
            if isinstance(metadata := found.get("metadata"), dict):  # OpenRouter's place for the real cause
                upstream = str(metadata.get("raw") or "")
            found = found.get("error") or found.get("message") or found.get("detail")
    text = f"{found if isinstance(found, str) else raw} {upstream}".partition("Traceback (most recent")[0]
    return cut(" ".join(text.split()), 20_000) or "no reason given"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    try:
        date = email.utils.parsedate_tz(headers.get("retry-after", ""))
        return max(0, email.utils.mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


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
