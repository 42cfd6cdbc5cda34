"""Every failure as an HTTP status, with the body `{"error": {"code", "message"}}`."""

from typing import Any

import structlog
from litestar import Request, Response
from litestar.exceptions import HTTPException
from msgspec import Struct

from natter.agent.errors import (
    AgentError,
    BusError,
    NatterError,
    NoAnswer,
    PayloadTooLarge,
    StorageError,
    UnreadableSession,
)
from natter.agent.text import cut

log = structlog.get_logger()

_STATUS = {
    "invalid_message": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "too_large": 413,
    "context_overflow": 413,
    "max_turns": 422,
    "blocked": 422,
    "rate_limited": 429,
    "budget_exceeded": 429,
    "llm_rejected": 502,
    "invalid_output": 502,
    "busy": 503,
    "llm_unavailable": 503,
    "timeout": 504,
}
_CODES = {404: "not_found", 413: "too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}}


class Problem(Struct):
    """`code` is one of natter's error codes, `unauthorized` or `forbidden`."""

    code: str
    message: str


class ErrorBody(Struct):
    """The body of every response with a status of 400 or more."""

    error: Problem


class HttpError(NatterError):
    """A refusal by the gateway itself. Its status follows from `code`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


def status_of(code: str) -> int:
    return _STATUS.get(code, 500)


def problem_of(error: Exception) -> Problem:
    """What the user is told. Trouble with NATS names subjects and permissions, so it goes to the log alone."""
    match error:
        case AgentError() | HttpError():
            return Problem(error.code, error.message)
        case PayloadTooLarge():
            return Problem("too_large", str(error))
        case RecursionError():
            return Problem("too_large", "the JSON is nested too deeply")
        case HTTPException(detail="client disconnected prematurely"):  # Litestar counts it as the server's fault
            return Problem("invalid_message", "the request's body broke off")
        case HTTPException() if error.status_code < 500:
            return Problem(_CODES.get(error.status_code, "invalid_message"), cut(_detail(error), 500))
        case UnreadableSession():
            return Problem("internal", str(error))
        case BusError() | StorageError():
            log.warning("gateway_nats_failed", error=str(error))
            if isinstance(error, NoAnswer):
                return Problem("timeout", "natter did not answer in time; it is safe to try again with the same `id`")
            return Problem("busy", "natter cannot take this now; try again later")
    log.error("gateway_request_failed", exc_info=error)
    return Problem("internal", "an unexpected error; the gateway's log has the details")


def error_response(_: Request[Any, Any, Any], error: Exception) -> Response[ErrorBody]:
    problem = problem_of(error)
    status = status_of(problem.code)
    if isinstance(error, HTTPException) and error.status_code < 500:
        status = error.status_code
    return Response(ErrorBody(problem), status_code=status, headers=_HEADERS.get(status))


def _detail(error: HTTPException) -> str:
    if isinstance(error.extra, list):
        return "; ".join(f"`{one.get('key', 'body')}`: {one['message']}" for one in error.extra)
    return error.detail
