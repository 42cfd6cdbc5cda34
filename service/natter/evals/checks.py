"""What a conversation showed, and the checks on it that need no model."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.events import Failure
from natter.agent.text import cut
from natter.evals.cases import Expect, ExpectedCall, listed
from natter.tools.dialects import compile_schema


class Call(Struct, omit_defaults=True):
    """As the model asked for it, whether or not it was allowed to run."""

    tool: str
    arguments: dict[str, Any]
    result: str = ""
    is_error: bool = False


class Exchange(Struct, omit_defaults=True):
    """A message, and all that followed from it. `calls` has those of helpers too."""

    said: str
    calls: list[Call] = []
    answer: str = ""
    data: Any = None
    agent: str = "default"
    error: Failure | None = None


def fits(actual: Any, wanted: Any) -> bool:
    """An object may have more keys than are wanted, at any depth. All else has to be equal."""
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(key in actual and fits(actual[key], one) for key, one in wanted.items())
    if isinstance(wanted, list):
        return isinstance(actual, list) and len(actual) == len(wanted) and all(map(fits, actual, wanted))
    return bool(actual == wanted) and isinstance(actual, bool) == isinstance(wanted, bool)


def failed_checks(expect: Expect, exchanges: Sequence[Exchange]) -> Iterator[str]:
    """Calls and text are those of all the exchanges. Data, the agent and the error are the last one's."""
    calls, last = [call for one in exchanges for call in one.calls], exchanges[-1]
    yield from _failed_calls(expect, calls)
    text = "\n".join(one.answer for one in exchanges)
    for words in listed(expect.contains):
        if _folded(words) not in _folded(text):
            yield f"the answer does not contain {words!r}"
    for words in listed(expect.not_contains):
        if _folded(words) in _folded(text):
            yield f"the answer contains {words!r}"
    for pattern in listed(expect.matches):
        if not re.search(pattern, text):
            yield f"the answer does not match {pattern!r}"
    if expect.data is not None and not fits(last.data, expect.data):
        yield f"the data is {as_json(last.data)}, which lacks {as_json(expect.data)}"
    if expect.data_schema is not None:
        for error in compile_schema(expect.data_schema, mask=None).iter_errors(last.data):
            yield f"the data: {error.message}"
    if expect.agent not in (None, last.agent):
        yield f"the agent is {last.agent}, not {expect.agent}"
    if expect.error and not (last.error and last.error.code == expect.error):
        yield f"the reply is not the error {expect.error}"


def _failed_calls(expect: Expect, calls: list[Call]) -> Iterator[str]:
    """Each expected call needs one of its own, after that of the one before."""
    start = 0
    for wanted in map(_as_call, expect.calls):
        found = [index for index, call in enumerate(calls) if _is_like(call, wanted)]
        if later := [index for index in found if index >= start]:
            start = later[0] + 1
        else:
            made = [as_json(call.arguments) for call in calls if call.tool == wanted.tool]
            hint = ", not in this order" if found else f", only with {' and '.join(made)}" if made else ""
            yield f"{_described(wanted)} was not called{hint}"
    for unwanted in map(_as_call, expect.not_calls):
        if call := next((call for call in calls if _is_like(call, unwanted)), None):
            yield f"{call.tool} was called, with {as_json(call.arguments)}"


def _as_call(wanted: str | ExpectedCall) -> ExpectedCall:
    return ExpectedCall(wanted) if isinstance(wanted, str) else wanted


def _is_like(call: Call, wanted: ExpectedCall) -> bool:
    if call.tool != wanted.tool or not fits(call.arguments, wanted.arguments):
        return False
    return wanted.schema is None or compile_schema(wanted.schema).is_valid(call.arguments)


def _described(call: ExpectedCall) -> str:
    conditions = [as_json(call.arguments)] if call.arguments else []
    return " ".join([call.tool, *conditions, *([f"fitting {as_json(call.schema)}"] if call.schema else [])])


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def as_json(value: object) -> str:
    return cut(msgspec.json.encode(value).decode(), 500)
