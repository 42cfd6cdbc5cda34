"""Makes a tool of a typed Python function, and runs it: on the loop, on a thread or in a process of its own."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from multiprocessing.connection import Connection
from types import MethodType
from typing import Any, TypedDict, Unpack, overload

import msgspec

from natter.agent.callbacks import Callback, underlying
from natter.agent.errors import ToolError
from natter.agent.text import describe, plain
from natter.agent.tool import Tool, ToolContext, ToolResult
from natter.tools.returned import drain, drain_async, jsonable, to_result
from natter.tools.schema import ArgumentSchema
from natter.tools.signature import Signature, parameters_of

_Function = Callable[..., Any]


# In its module a decorated function's name stands for the tool, so pickle cannot find the function.
_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


class _Options(TypedDict, total=False):
    name: str
    description: str
    label: str
    prepare: Callable[[dict[str, Any]], Any]
    validate: Callable[[dict[str, Any]], Any]
    details: Callable[[Any], Any]
    timeout_s: float
    read_only: bool
    idempotent: bool
    parallel: bool
    process: bool


@overload
def tool(function: _Function, /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[_Function], Tool]: ...
def tool(function: _Function | None = None, /, **options: Unpack[_Options]) -> Tool | Callable[[_Function], Tool]:
    """Decorates a function or a method. Its annotations give the schema, its docstring the description.

    `prepare` gets the model's arguments before they are checked, and returns better ones. `validate` gets them
    afterwards, and raises `ToolError` or `ValueError` to refuse them. `details` gets what the function returned,
    and returns what frontends are shown. With `process`, each call runs in a process of its own.
    """
    if function is None:
        return lambda function: _decorate(function, options)
    return _decorate(function, options)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MethodTool(Tool):
    """A decorated method in its class. Read from an instance, it gives that instance's own tool."""

    function: _Function
    options: _Options
    of_class: bool
    bound: "weakref.WeakValueDictionary[int, Tool]" = dataclasses.field(default_factory=weakref.WeakValueDictionary)

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        target = (instance if isinstance(instance, type) else owner) if self.of_class else instance
        if target is None:
            return self
        # The tool holds its target, so the ID is not used again while the entry lasts.
        if (found := self.bound.get(id(target))) is None:
            options: _Options = {**self.options, "description": self.description}
            found = self.bound[id(target)] = _build(MethodType(self.function, target), _BoundTool, **options)
        return found


class _BoundTool(Tool):
    """Has no slots, so that it can be referred to weakly."""


def as_tool(function_or_tool: Tool | _Function) -> Tool:
    """The tool itself, or one made of the function. Raises `TypeError` with the reason why there can be none."""
    found: Any = function_or_tool
    if inspect.ismethod(found) and isinstance(method := found.__func__, MethodTool):  # under `@classmethod`
        return method.__get__(found.__self__)
    found = found if isinstance(found, Tool) else _decorate(found, {})
    if isinstance(found, MethodTool):
        raise TypeError(f"the tool {found.name}: it is a method, so take it from an instance of its class")
    made: Tool = found
    return made


def tools_of(found: Any) -> list[Tool]:
    """The decorated methods of an object or a class, or else the one tool that `as_tool` makes of it."""
    kind = found if isinstance(found, type) else type(found)
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    decorated = [
        name
        for name, member in members.items()
        if isinstance(member.__func__ if isinstance(member, classmethod | staticmethod) else member, Tool)
    ]
    return [as_tool(getattr(found, name)) for name in decorated if not name.startswith("_")] or [as_tool(found)]


def _decorate(function: Any, options: _Options) -> Tool:
    of_class = isinstance(function, classmethod)
    if isinstance(function, classmethod | staticmethod):
        function = function.__func__
    receiver = _receiver(function)
    if not of_class and receiver not in ("self", "cls"):
        return _build(function, Tool, **options)

    async def refuse(*_: object) -> Any:
        raise ToolError(f"The tool is a method of {function.__qualname__.rpartition('.')[0]}, and has no instance.")

    def unbound(*fields: Any, **more: Any) -> Tool:
        made = MethodTool(*fields, **more, function=function, options=options, of_class=of_class or receiver == "cls")
        return dataclasses.replace(made, execute=refuse, prepare=refuse)

    return _build(function, unbound, unbound=True, **options)


def _receiver(function: Any) -> str | None:
    """The first parameter of a function that was written in a class and is not yet bound."""
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    if not scope or scope.endswith("<locals>") or not inspect.isfunction(inspect.unwrap(function)):
        return None
    return next((parameter.name for parameter in parameters_of(function)), None)


def _build(
    function: _Function,
    make: Callable[..., Tool],
    *,
    unbound: bool = False,
    name: str = "",
    description: str = "",
    label: str = "",
    prepare: _Function | None = None,
    validate: _Function | None = None,
    details: _Function | None = None,
    timeout_s: float = 180,
    read_only: bool = False,
    idempotent: bool = False,
    parallel: bool = False,
    process: bool = False,
) -> Tool:
    if not callable(function):
        raise TypeError(f"a tool is made of a function, not of a {type(function).__name__}")
    inner = function.func if isinstance(function, functools.partial) else function
    name = name or getattr(inner, "__name__", type(inner).__name__)
    if timeout_s <= 0:
        raise ValueError(f"the tool {name}: timeout_s must be above 0")
    try:
        runner = _Runner(function, name, Signature(function, unbound=unbound), prepare, validate, details, process)
    except (TypeError, ValueError, NameError) as error:
        raise TypeError(f"the tool {name}: {error}") from error
    return make(
        name,
        description if make is _BoundTool else description or _docstring(inner),  # `getdoc` would bind it again
        runner.schema.schema,
        runner.execute,
        runner.prepare,
        label=label,
        read_only=read_only,
        idempotent=idempotent,
        parallel=parallel,
        timeout_s=timeout_s,
    )


def _docstring(function: _Function) -> str:
    return inspect.getdoc(function) or inspect.cleandoc(underlying(function).__doc__ or "")


class _Runner:
    def __init__(
        self,
        function: _Function,
        name: str,
        signature: Signature,
        prepare: _Function | None,
        validate: _Function | None,
        details: _Function | None,
        process: bool,
    ) -> None:
        self._signature = signature
        self.schema = ArgumentSchema(signature.schema(), name)
        called = function if inspect.iscoroutinefunction(function) else _draining(function)
        self._function = Subprocess(function) if process else Callback(called, may_compute=True)
        self._drain, self._drain_async = Callback(drain), Callback(drain_async)
        self._prepare = Callback(prepare) if prepare else None
        self._validate = Callback(validate) if validate else None
        self._details = Callback(details) if details else None

    async def prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # Users' functions get copies, since the arguments are part of the history.
        try:
            if self._prepare:
                arguments = copy.deepcopy(arguments)
                prepared = await self._prepare(arguments)
                arguments = plain(jsonable(arguments if prepared is None else prepared))
            arguments = self.schema.check(arguments)
            self._signature.convert(arguments)
            if self._validate and await self._validate(copy.deepcopy(arguments)) is False:
                raise ValueError("the tool refused them")
        except ValueError as error:
            raise ToolError(f"Invalid arguments: {error}") from error
        return arguments

    async def execute(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        positional, keywords = self._signature.bind(plain(arguments), context)
        value = await self._function(*positional, **keywords)
        if isinstance(value, AsyncIterator):
            value = await self._drain_async(value)
        elif isinstance(value, Iterator):
            value = await self._drain(value)
        result = to_result(value)
        return (
            msgspec.structs.replace(result, details=jsonable(await self._details(value))) if self._details else result
        )


def _draining(function: _Function) -> _Function:
    """Runs a generator on the thread that made it, which a database cursor may insist on."""

    def call(*positional: Any, **keywords: Any) -> Any:
        value = function(*positional, **keywords)
        return drain(value) if isinstance(value, Iterator) else value

    return call


class Subprocess:
    """Starts a process for each call, so that a timeout or an abort can end it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        if is_async or not inspect.isfunction(function) or not function.__qualname__.isidentifier():
            raise TypeError("process=True needs a sync function at the top level of a module")
        if any("ToolContext" in str(one.annotation) for one in inspect.signature(function).parameters.values()):
            raise TypeError("a ToolContext cannot be passed to another process")
        self._name = function.__module__, function.__qualname__
        _FUNCTIONS[self._name] = function
        self._slots = asyncio.Semaphore(os.cpu_count() or 1)

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the function returns. Raises `ToolError` if it raises or its process dies."""
        async with self._slots:
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=_work, args=(self._name, theirs), daemon=True)
            with theirs:
                process.start()
            try:
                value, failure = await Callback(_exchange)(ours, args, kwargs)
            except (EOFError, ConnectionError):
                raise ToolError("The tool's process ended without a result.") from None
            finally:
                process.kill()
                threading.Thread(target=process.join, daemon=True).start()  # or it would stay as a zombie
        if failure is not None:
            raise ToolError(failure)
        return value


def _exchange(pipe: Connection, *arguments: Any) -> Any:
    with pipe:
        pipe.send(arguments)
        return pipe.recv()


def _work(name: tuple[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent drains
    with contextlib.suppress(AttributeError, OSError):
        os.nice(10)
    try:
        args, kwargs = pipe.recv()
        value = _FUNCTIONS[importlib.import_module(name[0]).__name__, name[1]](*args, **kwargs)
        pipe.send((drain(value) if isinstance(value, Iterator) else value, None))
    except Exception as error:
        pipe.send((None, str(error) if isinstance(error, ToolError) else describe(error)))


async def call_directly(tool: Tool, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
    """Checks and runs the call within the tool's timeout. Any failure becomes an error result."""
    try:
        async with asyncio.timeout(tool.timeout_s) as deadline:
            return await tool.execute(await tool.prepare(arguments), context)
    except ToolError as error:
        return ToolResult.error(str(error))
    except Exception as error:
        if not deadline.expired():
            return ToolResult.error(describe(error))
        outcome = "" if tool.repeatable else ": outcome unknown"
        return ToolResult.error(f"The tool timed out after {tool.timeout_s:g} s{outcome}.")
