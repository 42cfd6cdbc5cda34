"""What a `ScriptedModel` can be told to answer."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from natter.agent.text import new_id


@dataclass(frozen=True)
class Completion:
    """Made by `say` and `call`. Adding two gives one answer with the text and the calls of both."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    finish_reason: str | None = None
    pace_s: float = 0
    input_tokens: int | None = None
    output_tokens: int | None = None

    def __add__(self, other: "Completion") -> "Completion":
        return replace(
            self,
            text=self.text + other.text,
            reasoning=self.reasoning + other.reasoning,
            calls=self.calls + other.calls,
            finish_reason=other.finish_reason or self.finish_reason,
            pace_s=max(self.pace_s, other.pace_s),
        )

    def chunks(self, input_tokens: int) -> Iterator[dict[str, Any]]:
        for delta in self._deltas():
            yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish()}]}
        yield {"choices": [], "usage": self._usage(input_tokens)}

    def whole(self, input_tokens: int) -> dict[str, Any]:
        calls = [_tool_call(name, arguments) for name, arguments in self.calls]
        message = {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": self._finish()}
        return {"choices": [choice], "usage": self._usage(input_tokens)}

    def _deltas(self) -> Iterator[dict[str, Any]]:
        yield from ({"reasoning_content": word} for word in _words(self.reasoning))
        yield from ({"content": word} for word in _words(self.text))
        for index, (name, arguments) in enumerate(self.calls):
            yield {"tool_calls": [{"index": index, **_tool_call(name, "")}]}
            yield from ({"tool_calls": [{"index": index, "function": {"arguments": w}}]} for w in _words(arguments))

    def _finish(self) -> str:
        return self.finish_reason or ("tool_calls" if self.calls else "stop")

    def _usage(self, input_tokens: int) -> dict[str, int]:
        written = len(self.text) + len(self.reasoning) + sum(len(name + arguments) for name, arguments in self.calls)
        prompt = input_tokens if self.input_tokens is None else self.input_tokens
        completion = (written + 3) // 4 if self.output_tokens is None else self.output_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    headers: Mapping[str, str] | None = None
    code: str | None = None


Answer = str | bytes | Completion | Failure


def say(
    text: str,
    *,
    reasoning: str = "",
    pace_s: float = 0,
    finish_reason: str | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
) -> Completion:
    """Text, streamed a word at a time with `pace_s` between the chunks."""
    return Completion(text, reasoning, (), finish_reason, pace_s, input_tokens, output_tokens)


def call(name: str, arguments: Mapping[str, Any] | str | None = None, *, text: str = "", **options: Any) -> Completion:
    """A tool call; `call(…) + call(…)` makes several. A string of arguments goes out as it is. Options are `say`'s."""
    encoded = arguments if isinstance(arguments, str) else json.dumps(dict(arguments or {}))
    return replace(say(text, **options), calls=((name, encoded),))


def fail(status: int, message: str = "scripted failure", headers: Mapping[str, str] | None = None) -> Failure:
    """An HTTP error with a body like OpenAI's."""
    return Failure(status, message, headers)


def _tool_call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": f"call_{new_id()}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)
