"""Sorts what a provider complains of into: try again, too long, or refused."""

import email.utils
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from natter.agent.errors import AgentError, ContextOverflow, ModelRejected
from natter.agent.text import cut, parse_json

_OVERFLOW = re.compile(
    r"context[_ ](length|window|size|limit)[_ ](has been |is )?exceeded|maximum (context|prompt) length"
    r"|(prompt|input) (is )?too long|input token count|available context size|greater than the context length"
    r"|exceed(s|ed)? (the |this )?(model's |model |max |maximum )*(context|token limit)"
    r"|reduce the length of the messages|longer than the (maximum model|model's context) length"
    r"|context length of only|`inputs` tokens \+ `max_new_tokens`",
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
    r"|only for api versions|tool_use_failed|failed_generation",
    re.IGNORECASE,
)
_CONTENT_STATUSES = (400, 413, 415, 422)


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
    return _refusal(status, raw, message) or FailedAttempt(message, _retry_after(headers))


def from_answer(error: Any) -> FailedAttempt | AgentError:
    """What to raise for an error inside an answer that began well."""
    raw = error if isinstance(error, str) else msgspec.json.encode(error).decode()
    message = f"the model reported an error: {_explanation(raw)}"
    status = re.search(r'"(?:code|status|status_code)":\s*"?([45]\d\d)\b', raw)
    refusal = _refusal(int(status[1]) if status else 500, raw, message)
    return refusal if isinstance(refusal, ContextOverflow) else FailedAttempt(message, verdict=refusal)


def _refusal(status: int, raw: str, message: str) -> AgentError | None:
    if status in (408, 429):
        return None
    if _OVERFLOW.search(raw):
        return ContextOverflow(message)
    if status in (404, 500) and _IMAGE.search(raw):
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
