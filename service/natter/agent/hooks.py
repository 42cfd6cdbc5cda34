"""The points at which a developer's own rules enter the loop."""

import asyncio
import collections
import copy
import difflib
import inspect
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import CodeType, ModuleType
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

import msgspec
import structlog

from natter.agent.callbacks import Callback, underlying, within
from natter.agent.errors import ConfigError, TimedOut
from natter.agent.events import Event
from natter.agent.messages import (
    DEFAULT_THREAD,
    AssistantMessage,
    Content,
    CustomMessage,
    File,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
    storable,
)
from natter.agent.model import ThinkingLevel
from natter.agent.text import describe, plain, well_formed
from natter.agent.tool import Tool, ToolResult

log = structlog.get_logger()

T = TypeVar("T")
Maybe: TypeAlias = T | Awaitable[T | None] | None

_MAX_WAITING_EVENTS = 10_000
_Part = Content | Reasoning | ToolCall
_IMMUTABLE = frozenset([str, int, float, bool, type(None), Text, Image, File, Usage])
_EDITED_IN_PLACE = ("before_request", "edit_payload")  # their values serve one model call, and are never stored
_RETURN_TO_CHANGE = ("before_run", "before_tool", "after_tool")  # where a change in place was surely meant to count


@dataclass(frozen=True, slots=True)
class RunInfo:
    """Whose run this is. `metadata` is merged from its messages, and is the sender's own claim."""

    sender_id: str
    run_id: str
    message_ids: Sequence[str]
    metadata: Mapping[str, Any]
    thread_id: str = DEFAULT_THREAD
    agent: str = "default"


@dataclass(frozen=True, slots=True)
class RunStart:
    """A run that is about to start. `messages` start empty; those put there are stored after the sender's `prompt`."""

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
    """A model's message, and the results of its calls."""

    number: int
    message: AssistantMessage
    results: Sequence[ToolMessage]


@dataclass(frozen=True, slots=True)
class SummaryRequest:
    """The messages that a compaction or a move to another branch is about to summarise."""

    kind: Literal["compaction", "branch"]
    messages: Sequence[Message]
    previous_summary: str | None = None
    instructions: str | None = None


@dataclass(frozen=True, slots=True)
class Block:
    """Returned by a hook to stop a tool call or a summary."""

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

    One that raises, hangs or returns the wrong type is logged and passed over.
    """

    def __init__(self, hooks: Iterable[object] = (), timeout_s: float = 10) -> None:
        self._methods: dict[str, list[_Method]] = {}
        for hook in hooks:
            for method in _methods_of(hook() if isinstance(hook, type) else hook, timeout_s):
                self._methods.setdefault(method.point, []).append(method)
        self._events: collections.deque[Event] = collections.deque()
        self._event_task: asyncio.Task[None] | None = None

    def followed_by(self, other: "HookChain") -> "HookChain":
        """Events stay with this chain, which has the one queue for them."""
        chain = copy.copy(self)
        chain._methods = {point: list(methods) for point, methods in self._methods.items()}
        for point, methods in other._methods.items():
            chain._methods.setdefault(point, []).extend(methods)
        return chain

    def __bool__(self) -> bool:
        return bool(self._methods)

    def __contains__(self, point: str) -> bool:
        return point in self._methods

    async def pass_along(self, point: str, *args: Any, value: T, check: Callable[[T], T] = lambda value: value) -> T:
        """Each hook gets the value last, as the one before left it. `check` mends a changed value, or raises."""
        for method in self._methods.get(point, ()):
            if (changed := await method.call((*args, value), type(value), None)) is None:
                continue
            try:
                value = _with_original_tools(check(changed), value)
            except PartlyUnusable as error:
                method.log_failure(str(error))
                value = _with_original_tools(error.rest, value)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                method.log_failure(str(error).partition(":")[0], error)  # what follows a colon may quote a message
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

    async def _deliver_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            for method in self._methods["on_event"]:
                await method.call((event,), object, None)


class _Method:
    """One hook at one point."""

    def __init__(self, hook: object, point: str, timeout_s: float) -> None:
        function = getattr(hook, point)
        self.point, self._timeout_s = point, timeout_s
        self._callback = Callback(function)
        self._name = _name_of(hook, function)
        self._code = _code_of(function)
        self._warned = False
        wanted = list(inspect.signature(getattr(Hooks, point)).parameters)[1:]
        if not _accepts(function, wanted):
            self._warn("hook_signature_wrong", error=f"it must take ({', '.join(wanted)})")

    async def call(self, args: tuple[Any, ...], expected: Any, on_failure: Any) -> Any:
        try:
            given = _copied(args)
            watched = self.point in _RETURN_TO_CHANGE and not self._warned
            before = _contents(given[-1]) if watched else None
            answer = await within(self._timeout_s, self._callback(*given))
        except Exception as error:
            self.log_failure(describe(error) if isinstance(error, TimedOut) else type(error).__name__, error)
            return on_failure
        if answer is not None and not isinstance(answer, expected):
            wanted = " or ".join([kind.__name__ for kind in get_args(expected) or [expected]])
            self.log_failure(f"it returned a {type(answer).__name__} in place of {wanted}")
            return on_failure
        if answer is None and self.point in _EDITED_IN_PLACE:
            return given[-1]
        if answer is None and watched and _contents(given[-1]) != before:
            self._warned = True
            self._warn("hook_change_ignored", error=f"it changed its copy of the {type(given[-1]).__name__} in place")
        return answer

    def log_failure(self, cause: str, error: Exception | None = None) -> None:
        """`cause` quotes nobody. What the exception says may, so that is kept for the level debug."""
        self._warn("hook_failed", error, error=cause)
        if error and self.point != "tool_headers":  # which may quote a token
            log.debug("hook_exception", hook=self.point, name=self._name, exc_info=error)

    def _warn(self, event: str, raised: Exception | None = None, **details: str) -> None:
        place = None
        if code := self._code:
            frames = traceback.walk_tb(raised.__traceback__ if raised else None)
            lines = [line for frame, line in frames if frame.f_code.co_filename == code.co_filename]
            place = f"{code.co_filename}:{lines[-1] if lines else code.co_firstlineno}"
        log.warning(event, hook=self.point, name=self._name, place=place, **details)


def _methods_of(hook: object, timeout_s: float) -> list[_Method]:
    for name, meant in _misspellings(hook):
        log.warning("hook_misspelt", name=_name_of(hook, getattr(hook, name)), method=name, closest=meant)
    if not (points := [point for point in _POINTS if _implements(hook, point)]):
        raise ConfigError(f"the hook {hook!r} has none of: {', '.join(_POINTS)}")
    return [_Method(hook, point, timeout_s) for point in points]


def _implements(hook: object, point: str) -> bool:
    method = getattr(hook, point, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Hooks, point)


def _misspellings(hook: object) -> Iterator[tuple[str, str]]:
    """Functions that are named like a hook and that nothing beside them uses, each with the closest real name."""
    members = {name: inspect.getattr_static(hook, name, None) for name in dir(hook)}  # runs no property
    functions = {
        name: member
        for name, member in members.items()
        if isinstance(member, classmethod) or (callable(member) and not isinstance(member, type))
    }
    used = {name for function in functions.values() for name in _names_in(_code_of(function))}
    for name in functions:
        if name not in _POINTS and name not in used and not name.startswith("_"):
            cutoff = 0 if name.lower().startswith(("before", "after")) else 0.8
            for meant in difflib.get_close_matches(name.lower(), _POINTS, 1, cutoff):
                yield name, meant


def _names_in(code: CodeType | None) -> list[str]:
    if code is None:
        return []
    return [*code.co_names, *[name for one in code.co_consts if isinstance(one, CodeType) for name in _names_in(one)]]


def _code_of(function: Any) -> CodeType | None:
    code = getattr(underlying(function), "__code__", None)
    return code if isinstance(code, CodeType) else None


def _name_of(hook: object, function: Any) -> str:
    """As `agent.hooks` would name it. A bare namespace goes by its function."""
    if isinstance(hook, ModuleType):
        return hook.__name__
    named = underlying(function) if type(hook).__module__ == "types" else type(hook)
    return f"{getattr(named, '__module__', '')}:{getattr(named, '__qualname__', '')}"


def _accepts(function: Callable[..., Any], arguments: list[str]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return False
    except (ValueError, NameError):
        pass  # a built-in, or an annotation that cannot be evaluated
    return True


def _copied(value: Any) -> Any:
    """A deep copy of what hooks are given. Unlike `copy.deepcopy`, it is quick enough for a whole history."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if isinstance(value, tuple):
        return tuple([_copied(item) for item in value])
    if isinstance(value, ToolResult):
        try:
            details = copy.deepcopy(value.details)  # any object of the tool's
        except Exception:
            details = plain(value.details)
        return msgspec.structs.replace(value, content=_copied(value.content), details=details)
    if isinstance(value, msgspec.Struct):
        held = msgspec.structs.asdict(value).items()
        return msgspec.structs.replace(value, **{key: _copied(one) for key, one in held if type(one) not in _IMMUTABLE})
    if isinstance(value, Tool):
        return replace(value, parameters=_copied(value.parameters))
    if isinstance(value, RunInfo | RunStart | Request | Turn | SummaryRequest):
        return replace(value, **{field.name: _copied(getattr(value, field.name)) for field in fields(value)})
    return value


def _contents(value: Any) -> Any:
    """What the value holds now, to compare with later."""
    try:
        return msgspec.to_builtins(value, enc_hook=id)
    except (TypeError, ValueError, RecursionError):
        return None


def _with_original_tools(changed: T, original: T) -> T:
    """Swaps back the copies that a hook left as they were, as providers cache their encoding by identity."""
    if not isinstance(changed, Request) or not isinstance(original, Request):
        return changed
    by_name = {tool.name: tool for tool in original.tools}

    def restored(tool: Tool) -> Tool:
        old = by_name.get(tool.name, tool)
        return old if all(getattr(old, one.name) == getattr(tool, one.name) for one in fields(Tool)) else tool

    return cast(T, replace(changed, tools=tuple(map(restored, changed.tools))))
