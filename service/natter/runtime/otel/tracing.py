"""Tracing that is on."""

import collections
import functools
from typing import Any

import structlog
from nats.aio.msg import Msg
from opentelemetry import trace

from natter.agent.callbacks import Callback, within
from natter.agent.errors import Overdue
from natter.agent.model import Model
from natter.agent.reply import Reply
from natter.agent.tool import Toolbox
from natter.bus.connection import Connection
from natter.conversation.inputs import Input
from natter.llm.provider import Provider
from natter.mcp.client import trace_context
from natter.runtime.metrics import Metrics
from natter.runtime.otel.exporting import build_provider
from natter.runtime.otel.propagation import read_context
from natter.runtime.otel.spans import RunSpan, TracedModel, TracedToolbox, log_fields
from natter.runtime.telemetry import Telemetry
from natter.runtime.tracing import Tracing
from natter.tools.catalogue import Catalogue
from natter.version import __version__

log = structlog.get_logger()

_FLUSH_S = 2
_MAX_UNLOGGED = 4096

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

    def telemetry(self, metrics: Metrics, toolbox: Toolbox) -> Telemetry:
        return _TracedTelemetry(metrics, toolbox, self._unlogged)

    async def aclose(self) -> None:
        try:
            await within(_FLUSH_S, Callback(self._provider.shutdown)())
        except Overdue:
            log.warning("spans_not_flushed", waited_s=_FLUSH_S)

    def _start_run(self, sender_id: str, run_id: str, first: Input | None) -> RunSpan:
        headers = (first and first.trace_headers) or {}
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self._agent_name,
            "gen_ai.conversation.id": sender_id,
            "natter.run.id": run_id,
            "natter.run.resumed": first is None,
        }
        name = f"invoke_agent {self._agent_name}"
        span = self._tracer.start_span(name, read_context(headers), attributes=attributes)  # type: ignore[arg-type]
        return RunSpan(span, headers, functools.partial(self._remember, sender_id, log_fields(span)))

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

    def __init__(self, metrics: Metrics, toolbox: Toolbox, unlogged: _Unlogged) -> None:
        super().__init__(metrics, toolbox)
        self._unlogged = unlogged

    def replied(self, reply: Reply, input_id: str, arrived: int) -> None:
        with structlog.contextvars.bound_contextvars(**self._unlogged.pop((reply.sender_id, input_id), {})):
            super().replied(reply, input_id, arrived)
