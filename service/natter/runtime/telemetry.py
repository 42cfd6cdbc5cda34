"""Turns what happens to sessions into metrics and log lines. No message text goes into either."""

import time

import structlog

from natter.agent.events import Compacted, Event, LlmRetry, ToolExecutionEnd
from natter.agent.reply import Reply
from natter.agent.tool import Toolbox
from natter.runtime.metrics import Metrics

log = structlog.get_logger()

_UNKNOWN_TOOL = "(unknown)"


class Telemetry:
    def __init__(self, metrics: Metrics, toolbox: Toolbox) -> None:
        self._metrics, self._toolbox = metrics, toolbox

    def event(self, event: Event) -> None:
        if isinstance(event, ToolExecutionEnd):
            self._tool_ended(event)
        elif isinstance(event, Compacted):
            self._metrics.compactions.inc()
            log.info("compaction", session_id=event.sender_id, before=event.tokens_before, after=event.tokens_after)
        elif isinstance(event, LlmRetry):
            log.warning("llm_retry", session_id=event.sender_id, attempt=event.attempt, delay_s=event.delay_s)

    def joined_run(self, arrived: int) -> None:
        self._metrics.queue_wait.observe(_seconds_since(arrived))

    def replied(self, reply: Reply, input_id: str, arrived: int) -> None:
        outcome, latency = reply.error.code if reply.error else reply.status, _seconds_since(arrived)
        self._metrics.inputs.labels(outcome).inc()
        if reply.kind != "refusal":
            self._metrics.latency.observe(latency)
        log.info(
            reply.kind,
            session_id=reply.sender_id,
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
        known = any(tool.name == event.tool_name for tool in self._toolbox.tools)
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


def _seconds_since(arrived: int) -> float:
    return max(0.0, (time.time_ns() - arrived) / 1e9)
