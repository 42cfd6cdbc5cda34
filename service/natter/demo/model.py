"""The clerk's rules behind an OpenAI-compatible endpoint."""

import functools
from typing import Any

import msgspec
from msgspec import Struct

from natter.demo import clerk
from natter.testing.answers import Answer, call, say
from natter.testing.model import ScriptedModel

_PACE_S = 0.015  # a word at a time, slowly enough to see it stream


class _Part(Struct):
    text: str = ""


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else " ".join(part.text for part in self.content or [])


def scripted_model(host: str = "127.0.0.1", port: int = 0, pace_s: float | None = None) -> ScriptedModel:
    """`pace_s` is the pause between the words of a text. Tool calls come at once."""
    return ScriptedModel(functools.partial(_answer, pace_s or _PACE_S), host=host, port=port, keep=0)


def _answer(pace_s: float, request: dict[str, Any]) -> Answer:
    *earlier, last = msgspec.convert(request["messages"], list[_Message])
    if last.role == "tool":
        return say(clerk.explain(last.text), pace_s=pace_s)
    results = (message.text for message in reversed(earlier) if message.role == "tool")
    if request.get("tools") and (chosen := clerk.choose_call(last.text, results)):
        return call(*chosen)
    return say(clerk.HELP, pace_s=pace_s)
