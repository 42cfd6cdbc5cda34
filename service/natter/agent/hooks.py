"""The points at which a developer's own rules enter the loop."""

import asyncio
import collections
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import structlog

from natter.agent.callbacks import Callback, within
from natter.agent.errors import ConfigError
from natter.agent.events import Event
from natter.agent.history import storable
from natter.agent.messages import (
    AssistantMessage,
    Content,
    CustomMessage,
    Message,
    Reasoning,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from natter.agent.model import ThinkingLevel
from natter.agent.text import describe, well_formed
from natter.agent.tool import Tool, ToolResult

log = structlog.get_logger()

T = TypeVar("T")
Maybe: TypeAlias = T | Awaitable[T | None] | None

_MAX_WAITING_EVENTS = 10_000
_Part = Content | Reasoning | ToolCall


@dataclass(frozen=True, slots=True)
class RunInfo:
    """Whose run this is. `metadata` is merged from its messages, and is the sender's own claim."""

    sender_id: str
    run_id: str
    message_ids: Sequence[str]
    metadata: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class RunStart:
    """`messages` start empty; those put there are stored after the sender's `prompt`."""

    system_prompt: str
    prompt: Sequence[Message]
    messages: Sequence[UserMessage | CustomMessage] = ()


@dataclass(frozen=True, slots=True)
class Request:
    """One model call, before it is made. `model` is one of the operator's names. Changes are not stored."""

    turn: int
    model: str
    thinking_level: ThinkingLevel | None
    system_prompt: str
    messages: Sequence[Message]
    tools: Sequence[Tool]


@dataclass(frozen=True, slots=True)
class Turn:
    number: int
    message: AssistantMessage
    results: Sequence[ToolMessage]


@dataclass(frozen=True, slots=True)
class SummaryRequest:
    kind: Literal["compaction", "branch"]
    messages: Sequence[Message]
    previous_summary: str | None = None
    instructions: str | None = None


@dataclass(frozen=True, slots=True)
class Block:
    reason: str


def checked_start(start: RunStart) -> RunStart:
    _check_all(start.messages, UserMessage | CustomMessage, "messages")
    return RunStart(well_formed(start.system_prompt), start.prompt, [storable(one) for one in start.messages])


def checked_request(request: Request) -> Request:
    _check_all(request.messages, Message, "messages")
    _check_all([part for message in request.messages for part in message.content], _Part, "content")
    _check_all(request.tools, Tool, "tools")
    if request.thinking_level not in (None, *get_args(ThinkingLevel)):
        raise ValueError(f"{request.thinking_level!r} is not a thinking level")
    return replace(request, system_prompt=well_formed(request.system_prompt))


def _check_all(items: Sequence[object], kind: Any, name: str) -> None:
    for index in range(len(items)):
        if not isinstance(items[index], kind):
            raise TypeError(f"`{name}` cannot hold a {type(items[index]).__name__}")


class Hooks:
    """Override what you need, with `def` or `async def`. Returning None changes nothing.

    Any object or module with some of these names will do in place of a subclass.
    """

    def before_run(self, run: RunInfo, start: RunStart) -> Maybe[RunStart]:
        """Adds messages, or changes the system prompt for this run."""
        return None

    def before_request(self, run: RunInfo, request: Request) -> Maybe[Request]:
        """Prunes or injects messages, filters tools, or picks the model and thinking level, for one call."""
        return None

    def edit_payload(self, run: RunInfo, payload: dict[str, Any]) -> Maybe[dict[str, Any]]:
        """Changes the body in the provider's own format."""
        return None

    def api_key(self, run: RunInfo, model: str) -> Maybe[str]:
        return None

    def on_response(self, run: RunInfo, status: int, headers: Mapping[str, str]) -> Maybe[None]:
        return None

    def before_tool(self, run: RunInfo, call: ToolCall) -> Maybe[Block]:
        """Sees validated arguments. If it fails, the call is blocked."""
        return None

    def after_tool(self, run: RunInfo, call: ToolCall, result: ToolResult) -> Maybe[ToolResult]:
        return None

    def after_turn(self, run: RunInfo, turn: Turn) -> Maybe[bool]:
        """True ends the run."""
        return None

    def before_summary(self, run: RunInfo, request: SummaryRequest) -> Maybe[str | Block]:
        """Supplies the summary, or cancels the compaction or navigation."""
        return None

    def on_event(self, event: Event) -> Maybe[None]:
        """Gets every event in order, without holding up the run."""
        return None


_POINTS = [name for name in vars(Hooks) if not name.startswith("_")]


class HookChain:
    """Calls hooks in order. One that raises, hangs or returns the wrong type is logged and passed over."""

    def __init__(self, hooks: Iterable[object] = (), timeout_s: float = 10) -> None:
        self._timeout_s = timeout_s
        self._callbacks: dict[str, list[Callback]] = {}
        for hook in hooks:
            self._register(hook() if isinstance(hook, type) else hook)
        self._events: collections.deque[Event] = collections.deque()
        self._event_task: asyncio.Task[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def __contains__(self, point: str) -> bool:
        return point in self._callbacks

    async def pass_along(self, point: str, *args: Any, value: T, check: Callable[[T], T] = lambda value: value) -> T:
        """Each hook gets the value last, as the one before left it. `check` mends a changed value, or raises."""
        for callback in self._callbacks.get(point, ()):
            changed = await self._call(point, callback, (*args, value), type(value), None)
            try:
                value = value if changed is None else check(changed)
            except (AttributeError, TypeError, ValueError) as error:
                log.warning("hook_failed", hook=point, error=describe(error))
        return value

    async def first(self, point: str, *args: Any, of: Any, on_failure: Any = None) -> Any:
        """The first answer that is not None or False."""
        for callback in self._callbacks.get(point, ()):
            if answer := await self._call(point, callback, args, of, on_failure):
                return answer
        return None

    def publish(self, event: Event) -> None:
        if "on_event" not in self._callbacks:
            return
        if len(self._events) >= _MAX_WAITING_EVENTS:
            log.warning("hook_event_dropped", dropped=event.type)
            return
        self._events.append(event)
        if not self._event_task or self._event_task.done():
            self._event_task = asyncio.create_task(self._deliver_events())

    async def aclose(self) -> None:
        if self._event_task:
            await asyncio.wait([self._event_task], timeout=1)
            self._event_task.cancel()

    def _register(self, hook: object) -> None:
        points = [point for point in _POINTS if _implements(hook, point)]
        if not points:
            raise ConfigError(f"the hook {hook!r} has none of: {', '.join(_POINTS)}")
        for point in points:
            self._callbacks.setdefault(point, []).append(Callback(getattr(hook, point)))

    async def _deliver_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            for callback in self._callbacks["on_event"]:
                await self._call("on_event", callback, (event,), object, None)

    async def _call(self, point: str, callback: Callback, args: tuple[Any, ...], expected: Any, on_failure: Any) -> Any:
        try:
            answer = await within(self._timeout_s, callback(*args))
            if answer is not None and not isinstance(answer, expected):
                raise TypeError(f"it returned a {type(answer).__name__}")
        except Exception as error:
            log.warning("hook_failed", hook=point, error=describe(error))
            return on_failure
        return answer


def _implements(hook: object, point: str) -> bool:
    method = getattr(hook, point, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Hooks, point)
