"""Reads a function's parameters as a JSON Schema, and turns JSON arguments into their types."""

import copy
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from natter.agent.errors import ToolError
from natter.agent.tool import ToolContext

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_STRUCT_NAME = "ToolArguments"


class Signature:
    """Raises `TypeError` or `NameError` for a function whose parameters JSON cannot fill."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        self.context_names = [parameter.name for parameter in parameters if _is_context(parameter.annotation)]
        fields = [_field(parameter) for parameter in parameters if parameter.name not in self.context_names]
        self._struct = msgspec.defstruct(_STRUCT_NAME, fields, kw_only=True, forbid_unknown_fields=True)

    def schema(self) -> dict[str, Any]:
        (root,), definitions = msgspec.json.schema_components([self._struct])
        schema: dict[str, Any] = definitions.pop(root["$ref"].rpartition("/")[2])
        del schema["title"]
        return {**schema, "$defs": definitions} if definitions else schema

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Keyword arguments of the annotated types, or a `ToolError` for what a schema cannot see, such as a date."""
        try:
            return msgspec.structs.asdict(msgspec.convert(arguments, self._struct, strict=False, str_keys=True))
        except msgspec.ValidationError as error:
            raise ToolError(f"Invalid arguments: {error}") from None


def _is_context(annotation: Any) -> bool:
    return annotation is ToolContext or annotation == ToolContext | None


def _field(parameter: inspect.Parameter) -> tuple[str, Any, Any]:
    if parameter.kind not in _BY_KEYWORD:
        raise TypeError(f"the parameter {parameter} cannot be passed by its name")
    annotation = Any if parameter.annotation is parameter.empty else _described(parameter.annotation)
    default = parameter.default
    if default is parameter.empty:
        return parameter.name, annotation, msgspec.NODEFAULT
    if default.__hash__ is None:
        return parameter.name, annotation, msgspec.field(default_factory=lambda: copy.deepcopy(default))
    return parameter.name, annotation, default


def _described(annotation: Any) -> Any:
    """A string in `Annotated` is the parameter's description."""
    if typing.get_origin(annotation) is not Annotated:
        return annotation
    inner, *extras = typing.get_args(annotation)
    return Annotated[inner, *[msgspec.Meta(description=x) if isinstance(x, str) else x for x in extras]]
