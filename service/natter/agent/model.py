"""What the loop needs to know about a model."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from natter.agent.messages import AssistantMessage, ModelMessage
from natter.agent.tool import Tool

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
DeltaKind = Literal["text", "reasoning", "tool_call"]

DEFAULT_MODEL = "default"


def _ignore(*_: object) -> None:
    pass


@dataclass(slots=True)
class ModelRequest:
    """One model call. Every call in `messages` is followed by its result."""

    system_prompt: str
    messages: Sequence[ModelMessage]
    tools: tuple[Tool, ...] = ()
    thinking_level: ThinkingLevel | None = None
    """None leaves it to the model's own setting."""
    max_tokens: int | None = None
    headers: Mapping[str, str] | None = None
    memo: dict[object, Any] = field(default_factory=dict)
    """Lasts as long as the session is in memory, so a provider can keep what it has already encoded."""

    on_delta: Callable[[DeltaKind, str], None] = _ignore
    on_retry: Callable[[int, float, str], None] = _ignore
    """Takes the number of the failed attempt, the wait in seconds and the cause. Earlier deltas are void."""
    get_api_key: Callable[[str], Awaitable[str | None]] | None = None
    """Takes the model's name, before each attempt. None falls back on the configured key."""
    edit_payload: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]] | None = None
    on_response: Callable[[int, Mapping[str, str]], Awaitable[None]] | None = None

    sender: str = ""
    """Tells one sender's failures from everyone's. It is not sent to the provider."""
    waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Surrounds each wait during which no attempt is under way."""
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    """Waits between two attempts."""
    queued_s: float = 0.0
    """How long retries have waited for a slot, which is not the model's latency."""
    output_schema: dict[str, Any] | None = None
    """The JSON Schema to which the provider should hold the answer's text, where it can."""


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def context_window(self) -> int: ...

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        """The whole answer, after any retries, with a fresh `new_id()` on each call.

        Raises `ModelUnavailable`, `ModelRejected` or `ContextOverflow`. Cancelling it closes the request.
        """

    async def aclose(self) -> None: ...


def constrains(model: Model, schema: dict[str, Any], *, with_tools: bool = True) -> bool:
    """Whether the model holds its answer to `schema` as `output_schema`. It says so with a method of this name."""
    ask = getattr(model, "constrains", None)
    return bool(ask and ask(schema, with_tools=with_tools))
