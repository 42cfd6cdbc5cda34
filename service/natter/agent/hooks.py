"""The points at which a developer's own rules enter the loop."""

import asyncio
import collections
import copy
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

import structlog

from natter.agent.errors import Blocked, ConfigError
from natter.agent.events import Event
from natter.agent.hook_method import GUARDS, HookArgument, HookMethod, warn_of_misspellings
from natter.agent.messages import (
    DEFAULT_THREAD,
    AssistantMessage,
    Content,
    CustomMessage,
    Message,
    Reasoning,
    ToolCall,
    ToolMessage,
    UserMessage,
    storable,
)
from natter.agent.model import ThinkingLevel
from natter.agent.text import cut, well_formed
from natter.agent.tool import Tool, ToolResult

log = structlog.get_logger()

T = TypeVar("T")
Maybe: TypeAlias = T | Awaitable[T | None] | None

_MAX_WAITING_EVENTS = 10_000
_Part = Content | Reasoning | ToolCall


@dataclass(frozen=True, slots=True)
class RunInfo(HookArgument):
    """Whose run this is. `metadata` is merged from its messages, and is the sender's own claim."""

    sender_id: str
    run_id: str
    message_ids: Sequence[str]
    metadata: Mapping[str, Any]
    thread_id: str = DEFAULT_THREAD
    agent: str = "default"


@dataclass(frozen=True, slots=True)
class RunStart(HookArgument):
    """A run that is about to start. `messages` start empty; those put there are stored after the sender's `prompt`."""

    system_prompt: str
    prompt: Sequence[Message]
    messages: Sequence[UserMessage | CustomMessage] = ()


@dataclass(frozen=True, slots=True)
class Request(HookArgument):
    """One model call, before it is made. `model` is one of the operator's names. Changes are not stored."""

    turn: int
    model: str
    thinking_level: ThinkingLevel | None
    system_prompt: str
    messages: Sequence[Message]
    tools: Sequence[Tool]


@dataclass(frozen=True, slots=True)
class Turn(HookArgument):
    """A model's message, and the results of its calls."""

    number: int
    message: AssistantMessage
    results: Sequence[ToolMessage]


@dataclass(frozen=True, slots=True)
class SummaryRequest(HookArgument):
    """The messages that a compaction or a move to another branch is about to summarise."""

    kind: Literal["compaction", "branch"]
    messages: Sequence[Message]
    previous_summary: str | None = None
    instructions: str | None = None


@dataclass(frozen=True, slots=True)
class Block:
    """Returned by a hook to stop a message, a tool call or a summary."""

    reason: str


class PartlyUnusable(Exception):
    """From a check of what a hook returned. `rest` is the value with the rest of the hook's changes."""

    def __init__(self, cause: str, rest: Any) -> None:
        super().__init__(cause)
        self.rest = rest


@dataclass(frozen=True, slots=True)
class Ask:
    """Returned by `before_tool` to have a call approved first: by the sender, or only by an `operator`."""

    reason: str = ""
    operator: bool = False


def checked_start(start: RunStart) -> RunStart:
    """A hook's `RunStart` as it can be stored. Raises `TypeError` or `ValueError`."""
    _check_all([start.system_prompt], str, "system_prompt")
    _check_all(start.messages, UserMessage | CustomMessage, "messages")
    return RunStart(well_formed(start.system_prompt), start.prompt, [storable(one) for one in start.messages])


def checked_request(request: Request) -> Request:
    """A hook's `Request` as it can be sent. Raises `TypeError` or `ValueError`."""
    _check_all([request.system_prompt], str, "system_prompt")
    _check_all(request.messages, Message, "messages")
    _check_all([part for message in request.messages for part in message.content], _Part, "content")
    _check_all(request.tools, Tool, "tools")
    if request.thinking_level not in (None, *get_args(ThinkingLevel)):
        raise ValueError("`thinking_level` is not a thinking level")
    return replace(request, system_prompt=well_formed(request.system_prompt))


def _check_all(items: Sequence[object], kind: Any, name: str) -> None:
    for index in range(len(items)):
        if not isinstance(items[index], kind):
            raise TypeError(f"`{name}` cannot hold a {type(items[index]).__name__}")


class Hooks:
    """Override what you need, with `def` or `async def`. Returning None changes nothing.

    Any object or module with some of these names will do in place of a subclass.
    """

    def check_input(self, run: RunInfo, message: UserMessage | CustomMessage) -> Maybe[Message | Block]:
        """Changes or blocks what the sender says, before it is stored. If it fails, the input is blocked."""
        return None

    def check_output(self, run: RunInfo, message: Message) -> Maybe[Message | Block]:
        """Changes or blocks what a model or a tool says, before it is stored or shown. If it fails, that is blocked."""
        return None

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
        """Gives the key for one attempt at a model call."""
        return None

    def on_response(self, run: RunInfo, status: int, headers: Mapping[str, str]) -> Maybe[None]:
        """Sees the status and headers of the provider's answer."""
        return None

    def before_tool(self, run: RunInfo, call: ToolCall) -> Maybe[Block | Ask]:
        """Sees validated arguments, and again after an approval. If it fails, the call is blocked."""
        return None

    def tool_headers(self, run: RunInfo, call: ToolCall) -> Maybe[Mapping[str, str]]:
        """Gives the user's own credentials for one request to a tool server. If it fails, the request is not sent."""
        return None

    def after_tool(self, run: RunInfo, call: ToolCall, result: ToolResult) -> Maybe[ToolResult]:
        """Replaces a tool's result before it is stored."""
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
    """Calls hooks in order, each with its own copy of the arguments.

    One that raises, hangs or returns the wrong type is logged, and passed over unless it is a guard.
    With `fail`, only `on_event` is passed over. The others raise `Blocked`, as does a guard that blocks.
    """

    def __init__(self, hooks: Iterable[object] = (), timeout_s: float = 10, *, fail: bool = False) -> None:
        self._methods: dict[str, list[HookMethod]] = {}
        for hook in hooks:
            for method in _methods_of(hook() if isinstance(hook, type) else hook, timeout_s):
                method.is_required = method.point in GUARDS or (fail and method.point != "on_event")
                self._methods.setdefault(method.point, []).append(method)
        self._stop_quoting_if_guarded()
        self._events: collections.deque[Event] = collections.deque()
        self._event_task: asyncio.Task[None] | None = None

    def followed_by(self, other: "HookChain") -> "HookChain":
        """Events stay with this chain, which has the one queue for them."""
        chain = copy.copy(self)
        chain._methods = {point: list(methods) for point, methods in self._methods.items()}
        for point, methods in other._methods.items():
            chain._methods.setdefault(point, []).extend(methods)
        chain._stop_quoting_if_guarded()
        return chain

    def with_output_guards_of(self, other: "HookChain") -> "HookChain":
        """Adds those that this chain lacks."""
        own, added = self._methods.get("check_output", ()), HookChain()
        if lacking := [method for method in other._methods.get("check_output", ()) if method not in own]:
            added._methods["check_output"] = lacking
        return self.followed_by(added)

    def __bool__(self) -> bool:
        return bool(self._methods)

    def __contains__(self, point: str) -> bool:
        return point in self._methods

    async def pass_along(self, point: str, *args: Any, value: T, check: Callable[[T], T] = lambda value: value) -> T:
        """Each hook gets the value last, as the one before left it. `check` mends a changed value, or raises."""
        for method in self._methods.get(point, ()):
            changed = await method.call((*args, value), type(value) | Block if point in GUARDS else type(value), None)
            if changed is None:
                continue
            if isinstance(changed, Block):
                raise Blocked(cut(well_formed(str(changed.reason)), 1000))
            try:
                value = _with_original_tools(check(changed), value)
            except PartlyUnusable as error:
                method.fail(str(error))
                value = _with_original_tools(error.rest, value)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                method.fail(str(error).partition(":")[0], error)  # what follows a colon may quote a message
        return value

    async def first(self, point: str, *args: Any, of: Any, on_failure: Any = None) -> Any:
        """The first answer that is not None or False."""
        for method in self._methods.get(point, ()):
            if answer := await method.call(args, of, on_failure):
                return answer
        return None

    async def answers(self, point: str, *args: Any, of: Any, on_failure: Any = None) -> AsyncIterator[Any]:
        """Each answer that is not None or False."""
        for method in self._methods.get(point, ()):
            if answer := await method.call(args, of, on_failure):
                yield answer

    def publish(self, event: Event) -> None:
        """Queues the event for `on_event`, without waiting."""
        if "on_event" not in self._methods:
            return
        if len(self._events) >= _MAX_WAITING_EVENTS:
            log.warning("hook_event_dropped", dropped=event.type)
            return
        self._events.append(event)
        if not self._event_task or self._event_task.done():
            self._event_task = asyncio.create_task(self._deliver_events())

    async def aclose(self) -> None:
        """Gives queued events a second to be delivered."""
        if self._event_task:
            await asyncio.wait([self._event_task], timeout=1)
            self._event_task.cancel()

    def _stop_quoting_if_guarded(self) -> None:
        """A hook's exception may hold what a guard has yet to take out."""
        if any(point in self._methods for point in GUARDS):
            for method in itertools.chain(*self._methods.values()):
                method.may_be_quoted = False

    async def _deliver_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            for method in self._methods["on_event"]:
                await method.call((event,), object, None)


def _methods_of(hook: object, timeout_s: float) -> list[HookMethod]:
    warn_of_misspellings(hook, _POINTS)
    if not (points := [point for point in _POINTS if _implements(hook, point)]):
        raise ConfigError(f"the hook {hook!r} has none of: {', '.join(_POINTS)}")
    return [HookMethod(hook, getattr(Hooks, point), timeout_s) for point in points]


def _implements(hook: object, point: str) -> bool:
    method = getattr(hook, point, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Hooks, point)


def _with_original_tools(changed: T, original: T) -> T:
    """Swaps back the copies that a hook left as they were, as providers cache their encoding by identity."""
    if not isinstance(changed, Request) or not isinstance(original, Request):
        return changed
    by_name = {tool.name: tool for tool in original.tools}

    def restored(tool: Tool) -> Tool:
        old = by_name.get(tool.name, tool)
        return old if all(getattr(old, one.name) == getattr(tool, one.name) for one in fields(Tool)) else tool

    return cast(T, replace(changed, tools=tuple(map(restored, changed.tools))))
