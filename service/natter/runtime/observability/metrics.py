"""What Prometheus scrapes, and the log lines about sessions. Neither holds a message's text or a sender's label."""

import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, get_args

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from natter.agent.errors import AgentError, ErrorCode
from natter.agent.events import (
    Compacted,
    Event,
    LlmRetry,
    Reply,
    ToolApprovalRequested,
    ToolCallWaiting,
    ToolExecutionEnd,
)
from natter.agent.messages import AssistantMessage, WaitsFor
from natter.agent.model import DeltaKind, Model, ModelRequest, constrains
from natter.agent.tool import Toolbox
from natter.llm.fallback import CircuitBreaker
from natter.version import __version__

log = structlog.get_logger()

_SLOW = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_FAST = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_UNKNOWN_TOOL = "(unknown)"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, gauge, histogram = self._counter, self._gauge, self._histogram

        self.sessions = gauge("agent_sessions_active", "Sessions in memory.")
        self.latency = histogram("message_processing_latency_seconds", "From the inbox to the reply.", _SLOW)
        self.tool_errors = counter("tool_execution_errors", "Tool calls that ended in an error result.", "tool")
        self.recovery = histogram("session_recovery_time_seconds", "Restoring a session from its journal.", _FAST)

        Gauge("natter_build_info", "Always 1.", ["version"], registry=self.registry).labels(__version__).set(1)
        self.ready = gauge("natter_ready", "1 while /readyz answers 200.")
        self.busy = gauge("natter_sessions_busy", "Sessions at work, without those that wait for an approval.")
        self.inputs = counter("natter_inputs", "Inputs by outcome: ok, aborted, dead or an error code.", "outcome")
        self.dead_letters = counter("natter_dead_letters", "Inputs sent to the dead letters.")
        self.queue_wait = histogram("natter_queue_wait_seconds", "From the inbox to joining a run.", _SLOW)
        self.input_bytes = gauge("natter_input_bytes", "Unanswered input in memory.")
        self.cache_bytes = gauge("natter_session_cache_bytes", "Estimated size of the sessions in memory.")
        self.running_bytes = gauge("natter_session_running_bytes", "Estimated size of the sessions at work.")
        self.waiting = gauge("natter_sessions_waiting", "Senders whose session waits for its turn to be loaded.")
        self.compactions = counter("natter_compactions", "Histories summarised.")
        self.waits = counter(
            "natter_waits", "Calls that began to wait: for an approval, a result or the client.", "kind"
        )
        self.timers = counter("natter_timers", "Timers that reached their session.")
        self.timer_lag = gauge("natter_timer_lag_seconds", "How overdue the first timer is that has yet to be sent.")
        self.unasked = counter("natter_unasked_runs", "Runs that a schedule or a late call started.", "cause", "status")
        self.tool_latency = histogram("natter_tool_latency_seconds", "Tool calls.", _SLOW, "tool")

        self.model_failing = Gauge("natter_model_failing", "1 while it is skipped.", ["model"], registry=self.registry)
        self.model_calls = counter("natter_model_calls", "Model calls, retries included in one.", "model", "outcome")
        self.model_latency = histogram("natter_model_latency_seconds", "Model calls that answered.", _SLOW, "model")
        self.first_token = histogram("natter_model_first_token_seconds", "Until the first piece.", _SLOW, "model")
        self.retries = counter("natter_model_retries", "Failed attempts that were repeated.", "model")
        self.tokens = counter("natter_model_tokens", "Input includes cache_read and cache_write.", "model", "kind")
        self.cost = counter("natter_model_cost", "In the currency of the configured prices.", "model")

        self.partitions = gauge("natter_partitions", "Partitions in all, the routing ones included.")
        self.owned = gauge("natter_partitions_owned", "Partitions that this replica serves.")
        self.unserved = gauge("natter_partitions_unserved", "Partitions with no live owner.")
        self.takeovers = counter("natter_takeovers", "Partitions taken from a dead replica.")
        self.backlog = gauge("natter_backlog", "Inputs in the inbox that no replica has pulled yet.")
        self.backlog_age = gauge("natter_backlog_age_seconds", "The age of the oldest of them.")
        self.unanswered = gauge("natter_inbox_messages", "Inputs in the inbox, pulled or not.")
        self.inbox_bytes = gauge("natter_inbox_bytes", "The size of the inputs in the inbox.")
        self.inbox_limit = gauge("natter_inbox_limit_bytes", "The size at which the inbox refuses input.")
        self.unanswered_age = gauge(
            "natter_unanswered_age_seconds", "The age of this replica's oldest input that waits for no approval."
        )
        self.storage_full = gauge("natter_storage_full", "1 while new messages are refused for lack of storage.")
        self.storage_used = gauge("natter_storage_used_bytes", "What counts against the storage limit.")
        self.storage_limit = gauge("natter_storage_limit_bytes", "The account's or the journal's limit, if any.")
        self.loop_lag = histogram("natter_event_loop_lag_seconds", "How late a timer fires.", _FAST)

        self.forget_backlog()
        for outcome in ("ok", "aborted", "dead", *get_args(ErrorCode)):
            self.inputs.labels(outcome)  # a rate needs the zero before the first one
        for kind in ("approval", *get_args(WaitsFor)):
            self.waits.labels(kind)
        for cause, status in itertools.product(("call", "schedule"), ("ok", "error", "aborted")):
            self.unasked.labels(cause, status)

    def watch_models(self, breakers: list[CircuitBreaker]) -> None:
        """Shows which models are skipped. Several sections may name the same model."""
        for name in {breaker.name for breaker in breakers}:
            alike = [breaker for breaker in breakers if breaker.name == name]
            self.model_failing.labels(name).set_function(functools.partial(_any_failing, alike))

    def forget_backlog(self) -> None:
        """Prometheus's `max` passes over NaN, where a stale number would outvote the replicas that know."""
        for gauge in (self.partitions, self.unserved, self.backlog, self.backlog_age, self.unanswered):
            gauge.set(math.nan)
        for gauge in (self.inbox_bytes, self.inbox_limit, self.storage_used, self.storage_limit):
            gauge.set(math.nan)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(name, text, labels, buckets=buckets, registry=self.registry)


def _any_failing(breakers: list[CircuitBreaker]) -> bool:
    return any(breaker.is_failing for breaker in breakers)


class MeteredModel:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self.name, self.context_window = model.name, model.context_window
        self._model, self._calls = model, metrics.model_calls
        self._answered = metrics.model_calls.labels(self.name, "ok")
        self._latency, self._first_token = (
            metrics.model_latency.labels(self.name),
            metrics.first_token.labels(self.name),
        )
        self._retries, self._cost = metrics.retries.labels(self.name), metrics.cost.labels(self.name)
        self._tokens = [
            metrics.tokens.labels(self.name, kind) for kind in ("input", "output", "cache_read", "cache_write")
        ]
        for outcome in ("llm_unavailable", "llm_rejected", "context_overflow"):
            self._calls.labels(self.name, outcome)

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        started, first_at = time.monotonic(), 0.0
        pass_delta, pass_retry = request.on_delta, request.on_retry

        def on_delta(kind: DeltaKind, piece: str) -> None:
            nonlocal first_at
            first_at = first_at or time.monotonic()
            pass_delta(kind, piece)

        def on_retry(attempt: int, delay_s: float, reason: str) -> None:
            self._retries.inc()
            pass_retry(attempt, delay_s, reason)

        request.on_delta, request.on_retry = on_delta, on_retry
        try:
            message = await self._model.complete(request)
        except AgentError as error:
            self._calls.labels(self.name, error.code).inc()
            raise
        finally:
            request.on_delta, request.on_retry = pass_delta, pass_retry
        self._record(message, started + request.queued_s, first_at)
        return message

    def constrains(self, schema: dict[str, Any], *, with_tools: bool = True) -> bool:
        """Whether the model's provider holds an answer to this schema."""
        return constrains(self._model, schema, with_tools=with_tools)

    async def aclose(self) -> None:
        await self._model.aclose()

    def _record(self, message: AssistantMessage, started: float, first_at: float) -> None:
        now, usage = time.monotonic(), message.usage
        self._answered.inc()
        self._latency.observe(now - started)
        self._first_token.observe(max(0, (first_at or now) - started))
        amounts = (
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            usage.cost,
        )
        for counter, amount in zip((*self._tokens, self._cost), amounts, strict=True):
            if amount > 0:
                counter.inc(amount)


class Telemetry:
    def __init__(self, metrics: Metrics, toolboxes: Sequence[Toolbox]) -> None:
        self._metrics, self._toolboxes = metrics, toolboxes

    def event(self, event: Event) -> None:
        if type(event) is ToolExecutionEnd:
            self._tool_ended(event)
        elif type(event) in (ToolApprovalRequested, ToolCallWaiting):
            self._metrics.waits.labels(getattr(event, "waits_for", "approval")).inc()
        elif type(event) is Compacted:
            self._metrics.compactions.inc()
            log.info("compaction", session_id=event.sender_id, before=event.tokens_before, after=event.tokens_after)
        elif type(event) is LlmRetry:
            log.warning("llm_retry", session_id=event.sender_id, attempt=event.attempt, delay_s=event.delay_s)

    def timer_fired(self) -> None:
        self._metrics.timers.inc()

    def unasked(self, reply: Reply) -> None:
        """For a reply that no message asked for, which `replied` never sees."""
        if reply.cause and reply.run_id:
            outcome = reply.error.code if reply.error else reply.status
            self._metrics.unasked.labels(reply.cause.type, reply.status).inc()
            log.info("answer", session_id=reply.sender_id, **_thread(reply), cause=reply.cause.type, outcome=outcome)

    def joined_run(self, arrived: int) -> None:
        self._metrics.queue_wait.observe(_seconds_since(arrived))

    def replied(self, reply: Reply, input_id: str, arrived: int, was_parked: bool = False) -> None:
        outcome, latency = reply.error.code if reply.error else reply.status, _seconds_since(arrived)
        self._metrics.inputs.labels(outcome).inc()
        if reply.kind != "refusal" and not was_parked:
            self._metrics.latency.observe(latency)
        log.info(
            reply.kind,
            session_id=reply.sender_id,
            **_thread(reply),
            message_id=input_id,
            outcome=outcome,
            latency_ms=round(latency * 1000, 1),
        )

    def count(self, outcome: str) -> None:
        """For input that ends with no session's reply."""
        self._metrics.inputs.labels(outcome).inc()
        if outcome == "dead":
            self._metrics.dead_letters.inc()

    def _tool_ended(self, event: ToolExecutionEnd) -> None:
        known = any(tool.name == event.tool_name for toolbox in self._toolboxes for tool in toolbox.tools)
        name = event.tool_name if known else _UNKNOWN_TOOL  # the model may have made it up
        self._metrics.tool_latency.labels(name).observe(event.latency_ms / 1000)
        self._metrics.tool_errors.labels(name).inc(event.is_error)
        log.info(
            "tool_execution_end",
            session_id=event.sender_id,
            tool_name=name,
            is_error=event.is_error,
            latency_ms=event.latency_ms,
        )


def _thread(reply: Reply) -> dict[str, str]:
    return {"thread_id": reply.thread_id} if reply.thread_id else {}


def _seconds_since(arrived: int) -> float:
    return max(0.0, (time.time_ns() - arrived) / 1e9)
