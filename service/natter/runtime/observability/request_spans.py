"""A span for each request to the HTTP gateway. Needs the extra `otel`. No span holds a path's IDs or a body."""

from opentelemetry import trace

from natter.gateways.http.traces import RequestTrace
from natter.runtime.observability.propagation import answering_in_kind, current_headers, read_context


class RequestSpan(RequestTrace):
    def __init__(self, tracer: trace.Tracer, headers: dict[str, str]) -> None:
        self._span = tracer.start_span("HTTP", read_context(headers), trace.SpanKind.SERVER)
        with trace.use_span(self._span), answering_in_kind(headers):
            super().__init__(current_headers())

    def responded(self, method: str, route: str, status: int) -> None:
        self._span.update_name(f"{method} {route}")
        self._span.set_attributes(
            {"http.request.method": method, "http.route": route, "http.response.status_code": status}
        )
        if status >= 500:
            self._span.set_attribute("error.type", str(status))
            self._span.set_status(trace.StatusCode.ERROR)

    def end(self) -> None:
        self._span.end()
