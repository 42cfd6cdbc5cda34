"""Log lines: JSON, or readable on a terminal. Other libraries' lines take the same form."""

import logging
import sys
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, Processor

from natter.agent.stamps import timestamp
from natter.agent.text import plain
from natter.runtime.settings import LogSettings

_encode = msgspec.json.Encoder(enc_hook=repr).encode


def configure_logging(settings: LogSettings) -> None:
    as_json = settings.format == "json" or (settings.format == "auto" and not sys.stderr.isatty())
    processors: list[Processor] = [structlog.contextvars.merge_contextvars, _stamp]
    if as_json:
        processors += [structlog.processors.format_exc_info, _to_json]
    else:
        # The default formatter would print local variables, and with them keys and messages.
        processors.append(structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback))
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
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


def _to_json(_: Any, __: str, line: EventDict) -> str:
    line["event_type"] = line.pop("event")
    try:
        return _encode(line).decode()
    except UnicodeEncodeError:
        return _encode(plain(line)).decode()
