"""Reads a function's parameters as a JSON Schema, and turns JSON arguments into their types."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Protocol

import msgspec

from natter.agent.callbacks import underlying
from natter.agent.errors import ToolError
from natter.agent.tool import ToolContext
from natter.tools.annotations import Requirements, evaluate, for_msgspec, is_pydantic_field, is_pydantic_type, rewritten
from natter.tools.dialects import Schema, subschemas

_FIELDS = (type(msgspec.field()), dataclasses.Field)
_DECIMAL = {"type": ["number", "string"], "pattern": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"}


class _Parameter(Protocol):
    name: str
    required: bool

    def schema(self, prefix: str) -> tuple[Schema, Schema]: ...

    def convert(self, value: Any) -> Any: ...


class Signature:
    """Raises `TypeError` for a function whose parameters JSON cannot fill.

    With `unbound`, the first parameter is a method's `self` or `cls`, and is passed over.
    """

    def __init__(self, function: Callable[..., Any], *, unbound: bool = False) -> None:
        written = underlying(function)
        namespace = getattr(written, "__globals__", None) or getattr(inspect.getmodule(written), "__dict__", {})
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        parameters = [one for one in parameters_of(function)[unbound:] if one.name not in fixed]
        self._positional = [one.name for one in parameters if one.kind is one.POSITIONAL_ONLY]
        self._context_names: list[str] = []
        self._parameters: dict[str, _Parameter] = {}
        for one in parameters:
            if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                raise TypeError(f"the parameter {one} has no name for the model; a decorator needs functools.wraps")
            try:
                annotation = Any if one.annotation is one.empty else evaluate(one.annotation, namespace)
                if _is_context(annotation):
                    self._context_names.append(one.name)
                else:
                    self._parameters[one.name] = _parameter(one, annotation)
            except (TypeError, ValueError, NameError, AttributeError, SyntaxError) as error:
                raise TypeError(f"the parameter {one.name}: {error}") from error

    def schema(self) -> Schema:
        """The arguments that the model gives."""
        properties: Schema = {}
        definitions: Schema = {}
        for name, parameter in self._parameters.items():
            if parameter.name in properties:
                raise TypeError(f"two parameters are named {parameter.name}")
            for prefix in ("", f"{name}."):  # two classes may have one name
                properties[parameter.name], own = parameter.schema(prefix)
                if all(definitions.get(prefix + key, value) == value for key, value in own.items()):
                    break
            definitions |= {prefix + key: value for key, value in own.items()}
        required = [parameter.name for parameter in self._parameters.values() if parameter.required]
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        schema |= {"$defs": definitions} if definitions else {}
        for node in subschemas(schema):
            if node.get("format") == "decimal":
                del node["format"]
                node |= _DECIMAL
            if node.get("type") == "object" and node.get("properties"):
                # Conversion would drop an unknown field in silence, after it had been shown for approval.
                node.setdefault("additionalProperties", False)
        return schema

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Arguments of the annotated types, or a `ToolError` for what a schema cannot see, such as a date."""
        converted = {}
        for name, parameter in self._parameters.items():
            try:
                converted[name] = parameter.convert(arguments.get(parameter.name, msgspec.UNSET))
            except ValueError as error:
                raise ToolError(f"Invalid arguments: {parameter.name}: {error}") from None
        return converted

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> tuple[list[Any], dict[str, Any]]:
        """What to call the function with, by position and by keyword."""
        keywords = self.convert(arguments)
        for name in self._context_names:  # the run's own metadata goes on into replies and the journal
            metadata, active = copy.deepcopy(dict(context.metadata)), copy.copy(context.active_tools)
            keywords[name] = dataclasses.replace(context, metadata=metadata, active_tools=active)
        return [keywords.pop(name) for name in self._positional], keywords


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters, with no annotation evaluated that may name what is not there."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())
    return list(inspect.signature(function).parameters.values())


def _is_context(annotation: Any) -> bool:
    if typing.get_origin(annotation) is Annotated:
        return _is_context(typing.get_args(annotation)[0])
    return annotation is ToolContext or annotation == ToolContext | None


def _parameter(parameter: inspect.Parameter, annotation: Any) -> _Parameter:
    """msgspec takes what it can enforce in full, and pydantic the rest, if it is installed."""
    needs = Requirements(rewritten(annotation, _without_limits))
    if is_pydantic_field(parameter.default) or needs.pydantic:
        if needs.pydantic and not importlib.util.find_spec("pydantic"):
            raise TypeError(f"install pydantic to have {needs.pydantic[0]} enforced")
        return _pydantic_parameter(parameter.name, annotation, parameter.default)
    if needs.has_models:
        with contextlib.suppress(TypeError):  # it refuses structs, and `typing.TypedDict` on Python 3.11
            return _pydantic_parameter(parameter.name, annotation, parameter.default)
    try:
        return _MsgspecParameter(parameter.name, rewritten(annotation, for_msgspec), parameter.default)
    except (TypeError, ValueError):
        with contextlib.suppress(ImportError, TypeError):
            return _pydantic_parameter(parameter.name, annotation, parameter.default)
        raise


def _without_limits(extra: Any) -> list[Any]:
    """Drops what either library can be told."""
    with contextlib.suppress(TypeError, ValueError):  # as for a limit that is a date
        return [one for one in for_msgspec(extra) if not isinstance(one, msgspec.Meta)]
    return [extra]


def _pydantic_parameter(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> _Parameter:
    from natter.tools.pydantic_types import PydanticParameter

    return PydanticParameter(name, annotation, _as_field(default))


class _MsgspecParameter:
    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        given = _as_field(default)
        field = msgspec.field(default=given.default, default_factory=given.default_factory)  # type: ignore[call-overload]
        self._struct = msgspec.defstruct("_ToolParameter", [("value", annotation, field)])
        self._models: dict[type, _Parameter] = {}
        self.name = given.name or name
        self.required = msgspec.structs.fields(self._struct)[0].required
        self.schema("")

    def schema(self, prefix: str) -> tuple[Schema, Schema]:
        of_models: Schema = {}
        unknown: list[type] = []

        def describe(kind: type) -> Schema:
            if not is_pydantic_type(kind):
                if kind is not object and not issubclass(kind, PurePath):
                    unknown.append(kind)
                return {"description": "Any value"} if kind is object else {"type": "string"}
            self._models[kind] = _pydantic_parameter("", kind)
            schema, definitions = self._models[kind].schema(f"{prefix}{kind.__name__}.")
            of_models.update({f"{kind.__name__}.{key}": value for key, value in definitions.items()})
            return schema

        template = f"#/$defs/{prefix}{{name}}"
        _, definitions = msgspec.json.schema_components([self._struct], schema_hook=describe, ref_template=template)
        for kind in unknown:
            advice = "use pydantic 2" if hasattr(kind, "__fields_set__") else "bind one with functools.partial"
            raise TypeError(f"no {kind.__name__} can be made from JSON; {advice}")
        return definitions.pop("_ToolParameter")["properties"]["value"], definitions | of_models

    def convert(self, value: Any) -> Any:
        given = {} if value is msgspec.UNSET else {"value": value}
        try:
            converted: Any = msgspec.convert(given, self._struct, strict=False, str_keys=True, dec_hook=self._custom)
        except msgspec.ValidationError as error:
            raise ValueError(str(error).removesuffix(" - at `$.value`").replace("`$.value", "`$")) from None
        return converted.value

    def _custom(self, kind: type, value: Any) -> Any:
        if kind in self._models:
            return self._models[kind].convert(value)
        return kind(value) if issubclass(kind, PurePath) else value


def _as_field(default: Any) -> Any:
    """Any way of giving a default, or none, as a `msgspec.field`. pydantic's own `Field` stays as it is."""
    if is_pydantic_field(default):
        return default
    name = None
    if isinstance(default, _FIELDS):
        if callable(default.default_factory):
            return msgspec.field(default_factory=default.default_factory, name=default.name)
        name, default = default.name, default.default
    if any(default is missing for missing in (inspect.Parameter.empty, dataclasses.MISSING, msgspec.NODEFAULT, ...)):
        return msgspec.field(name=name)
    if isinstance(default, PurePath):  # msgspec cannot write it into a schema
        return msgspec.field(default_factory=lambda: default, name=name)
    if default.__hash__ is None:
        return msgspec.field(default_factory=lambda: copy.deepcopy(default), name=name)
    return msgspec.field(default=default, name=name)
