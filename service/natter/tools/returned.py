"""Turns what a Python tool returns or yields into a result."""

import collections
import ipaddress
import os
from collections.abc import AsyncGenerator, AsyncIterator, Generator, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import msgspec

from natter.agent.messages import Content, File, Image, Text
from natter.agent.text import plain
from natter.agent.tool import Deferred, ToolResult
from natter.tools.annotations import is_pydantic_type

_MAX_ITEMS = 10_000
_CUT = f"[cut: the tool was stopped after {_MAX_ITEMS} items]"
_AS_TEXT = (os.PathLike, ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)


def drain(iterator: Iterator[Any]) -> Any:
    """The items as a list, followed by what a generator returns."""
    items: list[Any] = []
    try:
        while len(items) <= _MAX_ITEMS:
            items.append(next(iterator))
    except StopIteration as end:
        return items if end.value is None else [*items, end.value] if items else end.value
    if isinstance(iterator, Generator):
        iterator.close()
    return [*items[:_MAX_ITEMS], _CUT]


async def drain_async(iterator: AsyncIterator[Any]) -> list[Any]:
    """The items as a list."""
    items: list[Any] = []
    async for item in iterator:
        if len(items) == _MAX_ITEMS:
            if isinstance(iterator, AsyncGenerator):
                await iterator.aclose()
            return [*items, _CUT]
        items.append(item)
    return items


def to_result(value: Any) -> ToolResult:
    """A list that ends in a `ToolResult`, as a generator's may, is that result with the other items before it."""
    if isinstance(value, Deferred):
        return ToolResult([Text(str(value.note))], waits_for="result", timeout_s=value.timeout_s)
    if isinstance(value, ToolResult):
        return value if value.details is None else msgspec.structs.replace(value, details=jsonable(value.details))
    if isinstance(value, list) and value and isinstance(value[-1], ToolResult | Deferred):
        last = to_result(value[-1])
        earlier = [part for item in value[:-1] for part in _content(item)]
        return msgspec.structs.replace(last, content=[*earlier, *last.content])
    return ToolResult(_content(value))


def jsonable(value: Any) -> Any:
    """The value itself, unless it holds what `plain` would give as its `repr`, such as pydantic models and paths."""
    converted = False

    def convert(item: Any) -> Any:
        nonlocal converted
        if isinstance(item, type):
            return repr(item)
        if hasattr(item, "model_dump"):
            item = item.model_dump(mode="json", by_alias=True)
        elif hasattr(item, "__fields_set__"):  # a model of pydantic 1
            item = item.dict(by_alias=True)
        elif isinstance(item, Mapping):
            item = dict(item)
        elif isinstance(item, collections.deque | range | KeysView | ValuesView | ItemsView):
            item = list(item)
        elif isinstance(item, _AS_TEXT) or is_pydantic_type(type(item)):
            item = str(item)
        else:
            return plain(item)
        converted = True
        return item

    try:
        builtins = msgspec.to_builtins(value, enc_hook=convert)
    except (TypeError, ValueError, RecursionError):
        return value
    return builtins if converted else value


def _content(value: Any) -> list[Content]:
    if isinstance(value, Text | Image | File):
        return [value]
    if isinstance(value, list | tuple) and any(isinstance(item, Text | Image | File) for item in value):
        return [part for item in value for part in _content(item)]
    if value is None or (isinstance(value, str) and not value):
        return [Text("(no output)")]
    return [Text(value if isinstance(value, str) else msgspec.json.encode(plain(jsonable(value))).decode())]
