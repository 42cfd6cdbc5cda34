"""Makes a tool of a typed Python function."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, Unpack, overload

import msgspec

from natter.agent.callbacks import Callback
from natter.agent.errors import ToolError
from natter.agent.messages import Content, Image, Text
from natter.agent.text import plain
from natter.agent.tool import Tool, ToolContext, ToolResult
from natter.tools.schema import ArgumentSchema
from natter.tools.signature import Signature

_Function = Callable[..., Any]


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


@overload
def tool(function: _Function, /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[_Function], Tool]: ...
def tool(function: _Function | None = None, /, **options: Unpack[_Options]) -> Tool | Callable[[_Function], Tool]:
    """Decorates a function, sync or async. Its annotations give the schema, its docstring the description.

    `prepare` gets the model's arguments before they are checked, and returns better ones. `validate` gets them
    afterwards, and raises `ToolError` or `ValueError` to refuse them. `details` gets what the function returned,
    and returns what frontends are shown.
    """
    if function is None:
        return lambda function: _build(function, **options)
    return _build(function, **options)


def as_tool(function_or_tool: Tool | _Function) -> Tool:
    return function_or_tool if isinstance(function_or_tool, Tool) else _build(function_or_tool)


def _build(
    function: _Function,
    *,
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
) -> Tool:
    if not callable(function):
        raise TypeError(f"a tool is made of a function, not of a {type(function).__name__}")
    inner = getattr(function, "func", function)  # of a `functools.partial`
    name = name or getattr(inner, "__name__", type(inner).__name__)
    if timeout_s <= 0:
        raise ValueError(f"the tool {name}: timeout_s must be above 0")
    try:
        runner = _Runner(function, prepare, validate, details)
    except (TypeError, ValueError, NameError) as error:
        raise TypeError(f"the tool {name}: {error}") from error
    return Tool(
        name,
        description or inspect.getdoc(inner) or "",
        runner.schema.schema,
        runner.execute,
        runner.prepare,
        label=label,
        read_only=read_only,
        idempotent=idempotent,
        parallel=parallel,
        timeout_s=timeout_s,
    )


class _Runner:
    def __init__(
        self, function: _Function, prepare: _Function | None, validate: _Function | None, details: _Function | None
    ) -> None:
        self._signature = Signature(function)
        self.schema = ArgumentSchema(self._signature.schema())
        self._function = Callback(function)
        self._prepare = Callback(prepare) if prepare else None
        self._validate = Callback(validate) if validate else None
        self._details = Callback(details) if details else None

    async def prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # Users' functions get copies, since the arguments are part of the history.
        try:
            if self._prepare:
                arguments = copy.deepcopy(arguments)
                prepared = await self._prepare(arguments)
                arguments = plain(arguments if prepared is None else prepared)
            arguments = self.schema.check(arguments)
            self._signature.convert(arguments)
            if self._validate and await self._validate(copy.deepcopy(arguments)) is False:
                raise ValueError("the tool refused them")
        except ValueError as error:
            raise ToolError(f"Invalid arguments: {error}") from error
        return arguments

    async def execute(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        keywords = self._signature.convert(plain(arguments)) | dict.fromkeys(self._signature.context_names, context)
        value = await self._function(**keywords)
        result = value if isinstance(value, ToolResult) else ToolResult(_content(value))
        return msgspec.structs.replace(result, details=await self._details(value)) if self._details else result


def _content(value: Any) -> list[Content]:
    if isinstance(value, Text | Image):
        return [value]
    if isinstance(value, list | tuple) and any(isinstance(item, Text | Image) for item in value):
        return [part for item in value for part in _content(item)]
    if value is None or (isinstance(value, str) and not value):
        return [Text("(no output)")]
    return [Text(value if isinstance(value, str) else msgspec.json.encode(plain(value)).decode())]
