"""The spans of a run, a model call and a tool call."""

import asyncio
import contextlib
import dataclasses
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import structlog
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from natter.agent.errors import AgentError
from natter.agent.messages import AssistantMessage, Usage
from natter.agent.model import ModelRequest, constrains
from natter.agent.run import Ending
from natter.agent.tool import Tool, ToolContext, ToolResult
from natter.llm.provider import Provider
from natter.llm.settings import ModelSettings, base_url_of, dialect_of
from natter.mcp.client import trace_context
from natter.protocol.inputs import Input
from natter.runtime.observability.propagation import answering_in_kind, current_headers, read_context
from natter.tools.catalogue import Catalogue
from natter.tools.source import RemoteTool

_PROVIDER_NAMES = {"azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}


class RunSpan:
    """A `RunWatch`. It stays open beyond the loop, since only then is an abort told apart from a stop."""

    def __init__(self, span: Span, headers: Mapping[str, str], on_finish: Callable[[list[str]], None]) -> None:
        self._span, self._headers, self._on_finish = span, headers, on_finish
        self._worker = asyncio.current_task()
        if self._worker:
            self._worker.add_done_callback(self._interrupt)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _current(self._span), answering_in_kind(self._headers):
            yield

    def join(self, one: Input) -> None:
        origin = trace.get_current_span(read_context(one.trace_headers or {})).get_span_context()
        if origin.is_valid and one.trace_headers is not self._headers:
            self._span.add_link(origin)

    def finish(self, input_ids: list[str], ending: Ending, usage: Usage) -> None:
        if self._worker:
            self._worker.remove_done_callback(self._interrupt)
        self._span.set_attributes({"natter.message.ids": input_ids, **_token_counts(usage)})
        self._on_finish(input_ids)
        self._end(ending.status, ending.error.code if ending.error else ending.status)

    def park(self) -> None:
        """The run gets another span when it is woken."""
        if self._worker:
            self._worker.remove_done_callback(self._interrupt)
        self._span.set_attribute("natter.run.status", "waiting")
        self._span.end()

    def _interrupt(self, _: object) -> None:
        self._end("interrupted", "interrupted")

    def _end(self, status: str, error_type: str) -> None:
        self._span.set_attribute("natter.run.status", status)
        if status != "ok":
            _fail(self._span, error_type)
        self._span.end()


class TracedModel:
    """One span for a call, with its retries as events."""

    def __init__(self, model: Provider, tracer: Tracer) -> None:
        self.name, self.context_window = model.name, model.context_window
        self._model, self._tracer = model, tracer
        self._attributes = _model_attributes(model.settings)

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        with _child(self._tracer, f"chat {self.name}", SpanKind.CLIENT, self._attributes) as span:

            def on_retry(attempt: int, delay_s: float, reason: str) -> None:
                span.add_event("natter.retry", {"natter.attempt": attempt, "natter.delay_s": delay_s})
                request.on_retry(attempt, delay_s, reason)

            headers = {**(request.headers or {}), **current_headers()}
            message = await self._model.complete(dataclasses.replace(request, headers=headers, on_retry=on_retry))
            span.set_attributes(
                {
                    "gen_ai.response.finish_reasons": [message.stop_reason],
                    "gen_ai.usage.cache_read.input_tokens": message.usage.cache_read_tokens,
                    "gen_ai.usage.cache_write.input_tokens": message.usage.cache_write_tokens,
                    **_token_counts(message.usage),
                }
            )
            return message

    def constrains(self, schema: dict[str, Any], *, with_tools: bool = True) -> bool:
        """Whether the model's provider holds an answer to this schema."""
        return constrains(self._model, schema, with_tools=with_tools)

    async def aclose(self) -> None:
        await self._model.aclose()


class TracedToolbox:
    def __init__(self, toolbox: Catalogue, tracer: Tracer) -> None:
        self.workspace = toolbox.workspace
        self._toolbox, self._tracer = toolbox, tracer
        self._plain: tuple[Tool, ...] = ()
        self._traced: tuple[Tool, ...] = ()

    @property
    def tools(self) -> tuple[Tool, ...]:
        if self._plain is not self._toolbox.tools:
            self._plain = self._toolbox.tools
            self._traced = tuple(map(self._trace, self._plain))
        return self._traced

    def _trace(self, tool: Tool) -> Tool:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.type": "extension" if isinstance(tool, RemoteTool) else "function",
        }

        async def execute(arguments: dict[str, Any], context: ToolContext) -> ToolResult:
            with _child(self._tracer, f"execute_tool {tool.name}", SpanKind.INTERNAL, attributes) as span:
                span.set_attribute("gen_ai.tool.call.id", context.call_id)
                trace_context.set(current_headers())  # each call has a task, and so a context, of its own
                result = await tool.execute(arguments, context)
                if getattr(result, "is_error", False):
                    _fail(span, "tool_error")
                if waits_for := getattr(result, "waits_for", None):
                    span.set_attribute("natter.tool.waits_for", waits_for)
                return result

        return dataclasses.replace(tool, execute=execute)


def log_fields(span: Span) -> dict[str, str]:
    ids = span.get_span_context()
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"} if ids.is_valid else {}


@contextlib.contextmanager
def _current(span: Span) -> Iterator[None]:
    """An exception is not recorded, as its text may quote a message."""
    with (
        trace.use_span(span, record_exception=False, set_status_on_exception=False),
        structlog.contextvars.bound_contextvars(**log_fields(span)),
    ):
        yield


@contextlib.contextmanager
def _child(tracer: Tracer, name: str, kind: SpanKind, attributes: Mapping[str, Any]) -> Iterator[Span]:
    span = tracer.start_span(name, kind=kind, attributes=attributes)
    try:
        with _current(span):
            yield span
    except asyncio.CancelledError:
        _fail(span, "cancelled")
        raise
    except Exception as error:
        _fail(span, error.code if isinstance(error, AgentError) else type(error).__name__)
        raise
    finally:
        span.end()


def _fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def _token_counts(usage: Usage) -> dict[str, int]:
    return {"gen_ai.usage.input_tokens": usage.input_tokens, "gen_ai.usage.output_tokens": usage.output_tokens}


def _model_attributes(settings: ModelSettings) -> dict[str, Any]:
    provider = dialect_of(settings).name
    api_owner = "openai" if settings.api == "responses" else settings.api
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": api_owner if provider == "other" else _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": settings.model,
        "gen_ai.request.temperature": settings.temperature,
    }
    if settings.api != "nats":
        url = urllib.parse.urlsplit(base_url_of(settings))
        attributes["gen_ai.request.stream"] = settings.stream or None
        attributes |= {"server.address": url.hostname, "server.port": url.port or (80 if url.scheme == "http" else 443)}
    return {name: value for name, value in attributes.items() if value is not None}
