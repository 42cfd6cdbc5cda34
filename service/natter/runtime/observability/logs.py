"""Log lines: JSON, or readable on a terminal. Other libraries' lines take the same form."""

import logging
import sys
import traceback
from typing import Any, TextIO

import msgspec
import structlog
from structlog.typing import EventDict, Processor

from natter.agent.errors import BusError, StorageError, TimedOut
from natter.agent.text import plain, timestamp
from natter.runtime.config import LogSettings

_encode = msgspec.json.Encoder(enc_hook=repr).encode

_QUOTE_NO_MESSAGE = (BusError, TimedOut, StorageError)
_ABOUT_USERS_CODE = ("hook_failed", "listener_failed")
_MAX_CAUSES = 5


def configure_logging(settings: LogSettings, file: TextIO | None = None) -> None:
    file = file or sys.stderr
    as_json = settings.format == "json" or (settings.format == "auto" and not file.isatty())
    processors: list[Processor] = [structlog.contextvars.merge_contextvars, _stamp]
    if settings.level != "debug":
        processors.append(_without_quotes)
    if as_json:
        processors += [structlog.processors.format_exc_info, _to_json]
    else:
        # The default formatter would print local variables, and with them keys and messages.
        processors.append(structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback))
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=structlog.WriteLoggerFactory(file),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        fields = {"logger": record.name, "detail": record.getMessage(), "exc_info": record.exc_info}
        structlog.get_logger().log(level, "library_log", **fields)


def _stamp(_: Any, level: str, line: EventDict) -> EventDict:
    line["timestamp"], line["level"] = timestamp(), "error" if level == "exception" else level
    return line


def _without_quotes(_: Any, __: str, line: EventDict) -> EventDict:
    """An exception's text may quote a message or a key, so only its type and its stack are logged."""
    given = line.pop("exc_info", None)
    if line["event"] in _ABOUT_USERS_CODE:
        given = True
        if not isinstance(sys.exception(), _QUOTE_NO_MESSAGE):
            line["error"] = str(line.get("error")).partition(":")[0]
    elif line["event"] == "library_log":
        line["detail"] = line["detail"].partition("\n")[0]  # asyncio goes on with the `repr` of the task's outcome
    error = sys.exception() if given is True else given[1] if isinstance(given, tuple) else given
    if error:
        line["exception"] = _stack(error)
    return line


def _stack(error: BaseException, causes: int = _MAX_CAUSES) -> str:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if isinstance(error, BaseExceptionGroup):
        cause = error.exceptions[0]
    frames = [
        f'  File "{frame.f_code.co_filename}", line {number}, in {frame.f_code.co_name}\n'
        for frame, number in traceback.walk_tb(error.__traceback__)
    ]
    said = f": {error}" if isinstance(error, _QUOTE_NO_MESSAGE) else ""
    earlier = f"\nCaused by:\n{_stack(cause, causes - 1)}" if cause and causes else ""
    return f"{''.join(frames[-50:])}{type(error).__name__}{said}{earlier}"


def _to_json(_: Any, __: str, line: EventDict) -> str:
    line["event_type"] = line.pop("event")
    try:
        return _encode(line).decode()
    except UnicodeEncodeError:
        return _encode(plain(line)).decode()
