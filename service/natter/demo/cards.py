"""Guards that mask payment card numbers in both directions: `agent.hooks = ["natter.demo.cards"]`."""

import re
from typing import Any

from msgspec.structs import replace

import natter

_DIGITS = re.compile(r"\d(?:[ -]?\d){12,}")


def check_input(run: natter.RunInfo, message: Any) -> Any:
    """Masks what the sender wrote."""
    return _masked(message)


def check_output(run: natter.RunInfo, message: Any) -> Any:
    """Masks the model's text, reasoning and arguments, and what tools return."""
    return _masked(message)


def _masked(value: Any) -> Any:
    match value:
        case str():
            return _DIGITS.sub(lambda found: "[card number]" if _holds_a_card(found[0]) else found[0], value)
        case int() if _holds_a_card(str(abs(value))):
            return "[card number]"
        case list() | tuple():
            return [_masked(item) for item in value]
        case dict():
            return {_masked(key): _masked(item) for key, item in value.items()}
        case natter.Text() | natter.Reasoning():
            return replace(value, text=_masked(value.text))
        case natter.File():
            return replace(value, filename=_masked(value.filename), text=_masked(value.text))
        case natter.ToolCall():
            return replace(value, arguments=_masked(value.arguments))
        case natter.UserMessage() | natter.AssistantMessage():
            return replace(value, content=_masked(value.content))
        case natter.ToolMessage() | natter.CustomMessage():
            return replace(value, content=_masked(value.content), details=_masked(value.details))
    return value


def _holds_a_card(digits: str) -> bool:
    """Other numbers may stand beside it, such as its expiry date, so each run of groups is tried."""
    groups = re.split("[ -]", digits)
    runs = ("".join(groups[start : start + count]) for start in range(len(groups)) for count in range(1, 20))
    return any(13 <= len(run) <= 19 and _passes_luhn(run) for run in runs)


def _passes_luhn(number: str) -> bool:
    return sum(sum(divmod(int(digit) << place % 2, 10)) for place, digit in enumerate(reversed(number))) % 10 == 0
