"""A request's part in a trace, with tracing off. The runtime has the one that makes a span."""

from collections.abc import Iterable

from natter.protocol.subjects import TRACE_HEADERS

_NAMES = {name.encode() for name in TRACE_HEADERS}
_MAX_HEADER_BYTES = 512


class RequestTrace:
    """`headers` is the context that goes on with the request's inputs: here, the one that it came with."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers = headers

    def responded(self, method: str, route: str, status: int) -> None:
        pass

    def end(self) -> None:
        pass


def trace_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """No other header reaches NATS, where some would say how to store or answer the input."""
    given = {name.decode(): value.decode("latin-1") for name, value in headers if name in _NAMES}
    return {name: value for name, value in given.items() if _is_plain(value)}


def _is_plain(value: str) -> bool:
    return 0 < len(value) <= _MAX_HEADER_BYTES and value.isascii() and value.isprintable()
