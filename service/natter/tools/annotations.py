"""Evaluates a parameter's annotation, and finds out which library can enforce all of it."""

import ast
import collections.abc
import dataclasses
import functools
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from natter.agent.text import describe
from natter.agent.tool import ToolContext

T = TypeVar("T")

_LIMITS = {"Gt": "gt", "Ge": "ge", "Lt": "lt", "Le": "le", "MultipleOf": "multiple_of"}
_LIMITS |= {"MinLen": "min_length", "MaxLen": "max_length"}


def evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    """The annotation with every string in it evaluated. Raises `TypeError` for a name that cannot be found."""
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    hints = functools.partial(typing.get_type_hints, holder, namespace, {}, include_extras=True)
    return _with_imports(hints, namespace)["value"]


def _with_imports(attempt: Callable[[], T], namespace: dict[str, Any]) -> T:
    """Makes the imports under `TYPE_CHECKING` that the attempt turns out to need, and no others."""
    while True:
        try:
            return attempt()
        except NameError as error:
            if not error.name or error.name in namespace:
                raise TypeError(str(error)) from error
            namespace[error.name] = _import(error.name, namespace)


def _import(name: str, namespace: dict[str, Any]) -> Any:
    found = {key: namespace.get(key) for key in ("__name__", "__package__", "__spec__")}
    for statement in _type_checking_imports(namespace):
        statement.names = [one for one in statement.names if (one.asname or one.name.partition(".")[0]) == name]
        if statement.names:
            try:
                exec(compile(ast.Module([statement], []), namespace.get("__file__", ""), "exec"), found)
            except Exception as error:
                raise TypeError(f"{name} is imported under TYPE_CHECKING, which fails: {describe(error)}") from error
    if name == "ToolContext":
        return found.get(name, ToolContext)  # also where there is no source to read
    if name not in found:
        raise TypeError(f"{name} is neither imported nor defined at the top level of the module before the tool")
    return found[name]


def _type_checking_imports(namespace: dict[str, Any]) -> Iterator[ast.Import | ast.ImportFrom]:
    try:
        module = ast.parse(inspect.getsource(sys.modules[namespace["__name__"]]))
    except (KeyError, OSError, TypeError):
        return
    for block in ast.walk(module):
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            inner = [node for statement in block.body for node in ast.walk(statement)]
            yield from [node for node in inner if isinstance(node, ast.Import | ast.ImportFrom)]


def rewritten(annotation: Any, translate: Callable[[Any], list[Any]]) -> Any:
    """The annotation with each item of `Annotated` translated, at any depth short of a class's fields."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        extras = [new for extra in arguments[1:] for new in translate(extra)]
        inner = rewritten(arguments[0], translate)
        return Annotated[inner, *extras] if extras else inner
    if origin is None or origin is Literal:
        return annotation
    changed = tuple([rewritten(argument, translate) for argument in arguments])
    if origin in (collections.abc.Iterable, collections.abc.Collection):
        return types.GenericAlias(list, changed)
    if all(map(operator.is_, changed, arguments)):
        return annotation
    generic: Any = typing.Union if origin is types.UnionType else origin
    return generic[changed]


def description_in(extra: Any) -> str | None:
    """A string in `Annotated` is a description, and so is `typing_extensions.Doc`."""
    return extra if isinstance(extra, str) else getattr(extra, "documentation", None)


def for_msgspec(extra: Any) -> list[Any]:
    """An item of `Annotated` as `msgspec.Meta`, where that can say the same."""
    if description := description_in(extra):
        return [msgspec.Meta(description=description)]
    if _package_of(extra) == "annotated_types":
        if getattr(extra, "__is_annotated_types_grouped_metadata__", False):
            return [new for inner in extra for new in for_msgspec(inner)]
        if key := _LIMITS.get(type(extra).__name__):
            return [msgspec.Meta(**{key: getattr(extra, key)})]
        if type(extra).__name__ == "Timezone" and extra.tz in (None, ...):
            return [msgspec.Meta(tz=extra.tz is not None)]
    return [extra]


def is_pydantic_type(kind: Any) -> bool:
    """Whether a class brings its own validation for pydantic, as a model does."""
    return isinstance(kind, type) and hasattr(kind, "__get_pydantic_core_schema__")


def is_pydantic_field(value: Any) -> bool:
    """Whether it is what `pydantic.Field` returns."""
    return _package_of(value) == "pydantic" and hasattr(value, "is_required")


class Requirements:
    """What is in an annotation, down to its classes' fields, that only one library would enforce."""

    def __init__(self, annotation: Any) -> None:
        self.msgspec: list[str] = []
        self.pydantic: list[str] = []
        self.has_models = False
        self._seen: set[int] = set()
        self._visit(annotation)

    def _visit(self, annotation: Any) -> None:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            self._visit(arguments[0])
            for extra in arguments[1:]:
                self._visit_extra(extra)
        elif origin is not None and origin is not Literal:
            for inner in (origin, *arguments):
                self._visit(inner)
        elif id(annotation) not in self._seen:
            self._seen.add(id(annotation))
            if isinstance(annotation, type):
                self._visit_class(annotation)
            elif inner := getattr(annotation, "__value__", getattr(annotation, "__supertype__", None)):
                self._visit(inner)  # of a `type` statement or a `NewType`

    def _visit_extra(self, extra: Any) -> None:
        package = _package_of(extra)
        if package == "msgspec" or (package == "annotated_types" and type(extra).__name__ == "Timezone"):
            self.msgspec.append(repr(extra))
        if package in ("pydantic", "annotated_types") or hasattr(extra, "__get_pydantic_core_schema__"):
            self.pydantic.append(repr(extra))

    def _visit_class(self, kind: Any) -> None:
        namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        if is_pydantic_type(kind):
            self.has_models = True
            if hasattr(kind, "model_rebuild"):
                _with_imports(functools.partial(kind.model_rebuild, _parent_namespace_depth=0), namespace)
            return
        if issubclass(kind, msgspec.Struct) or hasattr(kind, "__attrs_attrs__"):
            self.msgspec.append(kind.__name__)
        elif hasattr(kind, "__dataclass_fields__"):
            if hasattr(kind, "__pydantic_fields__") or any(
                is_pydantic_field(f.default) for f in dataclasses.fields(kind)
            ):
                self.pydantic.append(kind.__name__)
        elif not issubclass(kind, dict | tuple):  # a `TypedDict` or a `NamedTuple`
            return
        hints = _with_imports(functools.partial(typing.get_type_hints, kind, include_extras=True), namespace)
        for hint in hints.values():
            self._visit(hint)


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
