"""Puts tool calls together from their fragments, however a server numbers, repeats or splits them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from natter.agent.errors import ModelUnavailable
from natter.agent.messages import ToolCall
from natter.agent.text import cut, nested_deeper_than, new_id, parse_json, plain
from natter.agent.tool import Tool

_MAX_CALLS = 512
_MAX_DEPTH = 64
_MAX_NAME = 256
# Models write raw line breaks inside strings. An integer must be one that msgspec, which loads sessions, can read.
_LENIENT = json.JSONDecoder(strict=False, parse_int=msgspec.json.decode)

_NO_NAME = "The call named no tool, so nothing was run."
_CUT_OFF = "The call was not run: its arguments were cut off at the output limit. Try again with shorter ones."


@dataclass(slots=True)
class _Call:
    index: int | None
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    replay: Any = None
    announced: bool = True


class CallAssembler:
    __slots__ = ("_calls", "_tools")

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._calls: list[_Call] = []

    def add(self, index: int | None, call_id: str, name: str, arguments: str, replay: Any = None) -> None:
        """Takes one fragment. Whatever it lacks is None or empty."""
        call = self._continued(index, call_id, name, arguments)
        if call is None:
            if not (call_id or name or arguments):
                return
            call = self.start(index, "", "")
            call.announced = False
        call.id = call.id or call_id
        if name:
            call.name = (name if name.startswith(call.name) else call.name + name)[:_MAX_NAME]
        if arguments:
            call.pieces.append(arguments)
        call.replay = replay or call.replay

    def start(self, index: int | None, call_id: str, name: str, arguments: str = "", replay: Any = None) -> _Call:
        """Takes what is known to be the start of a call, or all of one."""
        if len(self._calls) >= _MAX_CALLS:
            raise _too_many()
        self._calls.append(_Call(index, call_id, name[:_MAX_NAME], [arguments] if arguments else [], replay))
        return self._calls[-1]

    def finish(self, *, at_limit: bool) -> list[ToolCall]:
        """`at_limit` says that the model was stopped, so its last call may be unfinished."""
        begun = [call for call in self._calls if call.announced or call.name or call.pieces]  # an ID alone is no call
        calls = [made for call in begun for made in _finished(call, at_limit and call is self._calls[-1])]
        if len(calls) > _MAX_CALLS:
            raise _too_many()
        return calls

    def _continued(self, index: int | None, call_id: str, name: str, arguments: str) -> _Call | None:
        """The call that this fragment belongs to, or None if it starts one."""
        candidates = self._calls if index is None else [call for call in self._calls if call.index == index]
        if not candidates:
            return self._renumbered(call_id, name, arguments)
        call = candidates[-1]
        if call_id and call.id and call_id != call.id:
            known = next((other for other in candidates if other.id == call_id), None)
            if known is None and name and (not call.pieces or not arguments or _opens_object(arguments)):
                return None
            call = known or call
        return None if self._names_another(call, name) else call

    def _renumbered(self, call_id: str, name: str, arguments: str) -> _Call | None:
        """Some servers count chunks rather than calls, or give an index only after the first fragment."""
        if name or not self._calls or call_id not in ("", self._calls[-1].id):
            return None
        last = self._calls[-1]
        return None if _opens_object(arguments) and _is_whole(last.pieces) else last

    def _names_another(self, call: _Call, name: str) -> bool:
        if not name or not call.name or name == call.name:
            return False
        if call.pieces:
            return True
        offered = {tool.name for tool in self._tools}
        return call.name in offered and name in offered and call.name + name not in offered


def _too_many() -> ModelUnavailable:
    return ModelUnavailable(f"the model made more than {_MAX_CALLS} tool calls in one answer")


def _opens_object(arguments: str) -> bool:
    return arguments.lstrip().startswith("{")


def _is_whole(pieces: list[str]) -> bool:
    return bool(pieces) and pieces[-1].rstrip().endswith("}")


def _finished(call: _Call, at_limit: bool) -> list[ToolCall]:
    name, problem = call.name.strip(), None
    try:
        objects = _argument_objects(call.pieces)
    except ValueError as error:
        written = cut("".join(call.pieces), 200)
        objects = [{}]
        problem = _CUT_OFF if at_limit else f"The call was not run: its arguments {error}. They were: {written}"
    if at_limit and not "".join(call.pieces).strip():
        problem = _CUT_OFF
    if not name:
        problem = _NO_NAME
    provider_id = call.id if 0 < len(call.id) <= 4096 else None
    return [ToolCall(new_id(), name, arguments, provider_id, problem, call.replay) for arguments in objects]


def _argument_objects(pieces: list[str]) -> list[dict[str, Any]]:
    """One object, or several where a server ran calls together. A `ValueError` says what is wrong with them."""
    try:
        values = _json_values("".join(pieces))
    except ValueError:
        # Some servers send all that they have so far each time.
        if len(pieces) < 2 or not all(pieces[-1].startswith(piece) for piece in pieces):
            raise
        values = _json_values(pieces[-1])
    for _ in range(2):
        if len(values) == 1 and isinstance(values[0], str):
            values = _json_values(values[0])
    objects: list[dict[str, Any]] = []
    for value in values:
        if value is not None and value != [] and not isinstance(value, dict):
            raise ValueError("are not a JSON object")
        if nested_deeper_than(value, _MAX_DEPTH):
            raise ValueError("are nested too deeply")
        if value and value not in objects:
            objects.append(value)
    return objects or [{}]


def _json_values(text: str) -> list[Any]:
    try:
        return [parse_json(text.encode())]
    except msgspec.DecodeError:
        pass
    values: list[Any] = []
    try:
        while text := text.strip():
            value, end = _LENIENT.raw_decode(text)
            values.append(plain(value))
            text = text[end:]
            if len(values) > _MAX_CALLS:
                raise _too_many()
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise ValueError("are cut off or not valid JSON") from None
    return values
