"""Reads and writes W3C and B3 trace context."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from opentelemetry.context import Context
from opentelemetry.propagators.b3 import B3MultiFormat, B3SingleFormat
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_W3C = TraceContextTextMapPropagator()
_B3_BY_HEADER: dict[str, TextMapPropagator] = {"b3": B3SingleFormat(), "x-b3-traceid": B3MultiFormat()}
_formats: ContextVar[tuple[TextMapPropagator, ...]] = ContextVar("trace_formats", default=(_W3C,))


def read_context(headers: Mapping[str, str]) -> Context:
    """W3C wins over B3. What cannot be read gives an empty context, and so a new trace."""
    # B3 without a sampling decision leaves it to the receiver; the library would take it for a no.
    decided = {"x-b3-sampled": "1", **headers}
    if decided.get("b3", "").count("-") == 1:
        decided["b3"] += "-1"
    return _W3C.extract(headers, _B3_BY_HEADER["b3"].extract(decided, Context()))


@contextlib.contextmanager
def answering_in_kind(headers: Mapping[str, str]) -> Iterator[None]:
    """Within it, `current_headers` adds B3 in the form that these headers have it."""
    token = _formats.set((_W3C, *(form for name, form in _B3_BY_HEADER.items() if name in headers)))
    try:
        yield
    finally:
        _formats.reset(token)


def current_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    for form in _formats.get():
        form.inject(headers)
    return headers
