"""Calls one method of a user's hook: on copies, within a timeout, and with a log that leads to its faults."""

import copy
import difflib
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from types import CodeType, ModuleType
from typing import Any, get_args

import msgspec
import structlog

from natter.agent.callbacks import Callback, underlying, within
from natter.agent.errors import Blocked, TimedOut
from natter.agent.messages import File, Image, Text, Usage
from natter.agent.text import describe, plain
from natter.agent.tool import Tool, ToolResult

log = structlog.get_logger()

_IMMUTABLE = frozenset([str, int, float, bool, type(None), Text, Image, File, Usage])
_EDITED_IN_PLACE = ("before_request", "edit_payload")  # their values serve one model call, and are never stored
GUARDS = ("check_input", "check_output")  # they fail closed, so an edit in place counts too
_RETURN_TO_CHANGE = ("before_run", "before_tool", "after_tool")  # where a change in place was surely meant to count


@dataclass(frozen=True, slots=True)
class HookArgument:
    """A value that each hook gets a deep copy of."""


class HookMethod:
    """One hook at one point. `declared` is that point's method in `Hooks`. If `is_required`, a failure is `Blocked`."""

    def __init__(self, hook: object, declared: Callable[..., Any], timeout_s: float) -> None:
        self.point, self._timeout_s = declared.__name__, timeout_s
        function = getattr(hook, self.point)
        self._callback = Callback(function)
        self._name = _name_of(hook, function)
        self._code = _code_of(function)
        self._warned = self.is_required = False
        self.may_be_quoted = self.point != "tool_headers"  # whose exception may hold a token
        wanted = list(inspect.signature(declared).parameters)[1:]
        if not _accepts(function, wanted):
            self._warn("hook_signature_wrong", error=f"it must take ({', '.join(wanted)})")

    async def call(self, args: tuple[Any, ...], expected: Any, on_failure: Any) -> Any:
        try:
            given = _copied(args)
            watched = self.point in _RETURN_TO_CHANGE and not self._warned
            before = _contents(given[-1]) if watched else None
            answer = await within(self._timeout_s, self._callback(*given))
        except Exception as error:
            self.fail(describe(error) if isinstance(error, TimedOut) else type(error).__name__, error)
            return on_failure
        if answer is not None and not isinstance(answer, expected):
            wanted = " or ".join([kind.__name__ for kind in get_args(expected) or [expected]])
            self.fail(f"it returned a {type(answer).__name__} in place of {wanted}")
            return on_failure
        if answer is None and (self.point in _EDITED_IN_PLACE or self.point in GUARDS):
            return given[-1]
        if answer is None and watched and _contents(given[-1]) != before:
            self._warned = True
            self._warn("hook_change_ignored", error=f"it changed its copy of the {type(given[-1]).__name__} in place")
        return answer

    def fail(self, cause: str, error: Exception | None = None) -> None:
        """`cause` quotes nobody. What the exception says may, so that is kept for the level debug."""
        self._warn("hook_failed", error, error=cause)
        if error and self.may_be_quoted:
            log.debug("hook_exception", hook=self.point, name=self._name, exc_info=error)
        if self.is_required:
            raise Blocked(f"the hook {self.point} failed; the service's log has the details", is_failure=True) from None

    def _warn(self, event: str, raised: Exception | None = None, **details: str) -> None:
        place = None
        if code := self._code:
            frames = traceback.walk_tb(raised.__traceback__ if raised else None)
            lines = [line for frame, line in frames if frame.f_code.co_filename == code.co_filename]
            place = f"{code.co_filename}:{lines[-1] if lines else code.co_firstlineno}"
        log.warning(event, hook=self.point, name=self._name, place=place, **details)


def warn_of_misspellings(hook: object, points: list[str]) -> None:
    """Logs each function that is named like a hook and that nothing beside it uses."""
    members = {name: inspect.getattr_static(hook, name, None) for name in dir(hook)}  # runs no property
    functions = {
        name: member
        for name, member in members.items()
        if isinstance(member, classmethod) or (callable(member) and not isinstance(member, type))
    }
    used = {name for function in functions.values() for name in _names_in(_code_of(function))}
    for name in functions:
        if name not in points and name not in used and not name.startswith("_"):
            cutoff = 0 if name.lower().startswith(("before", "after")) else 0.8
            for meant in difflib.get_close_matches(name.lower(), points, 1, cutoff):
                log.warning("hook_misspelt", name=_name_of(hook, getattr(hook, name)), method=name, closest=meant)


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
    if isinstance(value, HookArgument):
        return replace(value, **{field.name: _copied(getattr(value, field.name)) for field in fields(value)})
    return value


def _contents(value: Any) -> Any:
    """What the value holds now, to compare with later."""
    try:
        return msgspec.to_builtins(value, enc_hook=id)
    except (TypeError, ValueError, RecursionError):
        return None
