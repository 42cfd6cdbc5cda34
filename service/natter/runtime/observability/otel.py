"""Tracing with OpenTelemetry, by its GenAI conventions. Needs the extra `otel`. No span holds a message's content."""

import collections
import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

import structlog
from nats.aio.msg import Msg
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from natter.agent.callbacks import Callback, within
from natter.agent.errors import ConfigError, TimedOut
from natter.agent.events import Cause, Reply
from natter.agent.model import Model
from natter.agent.tool import Toolbox
from natter.bus.connection import Connection
from natter.llm.provider import Provider
from natter.mcp.client import trace_context
from natter.protocol.inputs import Input
from natter.protocol.subjects import SessionId
from natter.runtime.observability.metrics import Metrics, Telemetry
from natter.runtime.observability.propagation import read_context
from natter.runtime.observability.request_spans import RequestSpan
from natter.runtime.observability.spans import RunSpan, TracedModel, TracedToolbox, log_fields
from natter.runtime.observability.tracing import Tracing
from natter.tools.catalogue import Catalogue
from natter.version import __version__

log = structlog.get_logger()

_FLUSH_S = 2
_MAX_UNLOGGED = 4096


def build_provider() -> TracerProvider:
    exporter = _choice(("otlp", "none"), "OTEL_TRACES_EXPORTER")
    _choice(("http/protobuf",), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote senders' `tracestate`
    resource = Resource.create({"service.name": "natter", "service.version": __version__})
    try:
        # The SDK's own clean-up at exit would wait half a minute for a collector that is down.
        provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        if exporter == "otlp":
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise ConfigError(f"tracing.enabled: an OTEL_* variable is wrong: {error}") from None
    return provider


def _choice(supported: tuple[str, ...], *variables: str) -> str:
    """The value of the first variable that is set, or else the first that is supported."""
    for variable in variables:
        if value := os.environ.get(variable, "").strip().lower():
            if value not in supported:
                raise ConfigError(f"tracing.enabled: {variable} must be {' or '.join(supported)}")
            return value
    return supported[0]


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot parse, and with it the collector's key."""
    record.msg, record.args = "a header in OTEL_EXPORTER_OTLP_HEADERS is not a URL-encoded name=value", ()
    return True


_Unlogged = collections.OrderedDict[tuple[str, str], dict[str, str]]
"""The trace of each answered input, by sender and ID, until its reply is logged."""


class OtelTracing(Tracing):
    def __init__(self, agent_name: str) -> None:
        self._provider = build_provider()
        self._tracer = self._provider.get_tracer("natter", __version__)
        self._agent_name = agent_name
        self._unlogged = _Unlogged()
        self.watch_run = self._start_run
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(self._provider)  # for the spans of users' own tools and hooks

    def connection(self) -> Connection:
        return _TracedConnection()

    def model(self, model: Model) -> Model:
        assert isinstance(model, Provider)
        return TracedModel(model, self._tracer)

    def toolbox(self, toolbox: Catalogue) -> Toolbox:
        return TracedToolbox(toolbox, self._tracer)

    def telemetry(self, metrics: Metrics, toolboxes: Sequence[Toolbox]) -> Telemetry:
        return _TracedTelemetry(metrics, toolboxes, self._unlogged)

    def request(self, headers: dict[str, str]) -> RequestSpan:
        return RequestSpan(self._tracer, headers)

    async def aclose(self) -> None:
        try:
            await within(_FLUSH_S, Callback(self._provider.shutdown)())
        except TimedOut:
            log.warning("spans_not_flushed", waited_s=_FLUSH_S)

    def _start_run(self, session: SessionId, run_id: str, first: Input | None, cause: Cause | None) -> RunSpan:
        headers = (first and first.trace_headers) or {}
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self._agent_name,
            "gen_ai.conversation.id": session.sender_id,
            **({"natter.thread.id": session.thread_id} if session.named_thread else {}),
            "natter.run.id": run_id,
            "natter.run.resumed": first is None and cause is None,
            **({"natter.run.cause": cause.type} if cause else {}),
        }
        name = f"invoke_agent {self._agent_name}"
        span = self._tracer.start_span(name, read_context(headers), attributes=attributes)
        return RunSpan(span, headers, functools.partial(self._remember, session.sender_id, log_fields(span)))

    def _remember(self, sender_id: str, fields: dict[str, str], input_ids: list[str]) -> None:
        self._unlogged.update({(sender_id, input_id): fields for input_id in input_ids})
        while len(self._unlogged) > _MAX_UNLOGGED:
            self._unlogged.popitem(last=False)


class _TracedConnection(Connection):
    """Puts a tool call's trace context into the headers of its requests."""

    async def request(self, subject: str, data: bytes = b"", **options: Any) -> Msg:
        if headers := trace_context.get():
            options["headers"] = {**(options.get("headers") or {}), **headers}
        return await super().request(subject, data, **options)


class _TracedTelemetry(Telemetry):
    """A reply is logged after its run has ended, by whichever task stored it."""

    def __init__(self, metrics: Metrics, toolboxes: Sequence[Toolbox], unlogged: _Unlogged) -> None:
        super().__init__(metrics, toolboxes)
        self._unlogged = unlogged

    def replied(self, reply: Reply, input_id: str, arrived: int, was_parked: bool = False) -> None:
        with structlog.contextvars.bound_contextvars(**self._unlogged.pop((reply.sender_id, input_id), {})):
            super().replied(reply, input_id, arrived, was_parked)
