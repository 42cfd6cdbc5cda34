"""Reasoning that a model wrote into its text, between tags such as `<think>`."""

import re

from natter.agent.model import DeltaKind

_CLOSING = "</think>"
_TAGS = {
    "<think>": _CLOSING,
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}
_MAX_LEADING_SPACE = 256
# These models cannot answer without thinking, and their templates put the opening tag into the prompt.
_ALWAYS_THINKS = re.compile(r"qwen.*thinking|qwq|deepseek-r1|minimax-m2", re.IGNORECASE)


def split_unopened(text: str) -> tuple[str, str]:
    """The reasoning before a `</think>` that nothing opened, and the reply. A tag that is only mentioned stays."""
    before, closing, after = text.partition(_CLOSING)
    if not closing or "<think>" in before or before.count("`") % 2:
        return "", text
    if before[-1:] in "\n":
        closes = not after.startswith(" ")
    else:
        closes = before[-1] not in " \t\"'([*\u201c\u2018" or (before.endswith(". ") and after[:1] == "\n")
    return (before, after.lstrip()) if closes else ("", text)


def split_whole(text: str) -> tuple[str, str]:
    """The reasoning and the reply in a whole text."""
    tags = ThinkTags()
    pieces = [*tags.feed(text), tags.end()]
    reasoning, reply = ("".join(piece for kind, piece in pieces if kind == wanted) for wanted in ("reasoning", "text"))
    return (reasoning, reply) if reply != text else split_unopened(text)


class ThinkTags:
    """Once `passed` is true, all further text is reply and need not come here.

    The text of a model that always thinks is held back until its closing tag. `waiting` counts those characters.
    """

    __slots__ = ("_closing", "_held", "_model", "_unopened", "passed", "thought", "waiting")

    def __init__(self, model: str = "") -> None:
        self.passed = False
        self.thought = False
        self.waiting = 0
        self._model = model
        self._held = ""
        self._closing = ""
        self._unopened: list[str] = []

    def reasoning_came_apart(self) -> None:
        """The server parses reasoning itself, so text with no opening tag is reply."""
        self._model = ""

    def feed(self, piece: str) -> list[tuple[DeltaKind, str]]:
        text, self._held = self._held + piece, ""
        if self._closing:
            return self._inside(text)
        if self._unopened:
            return self._wait(text)
        start = text.lstrip()
        if self.thought:
            self.passed = bool(start)
            return [("text", start)]
        if len(text) - len(start) <= _MAX_LEADING_SPACE and start[:1] in "<[":
            for tag, closing in _TAGS.items():
                if start.startswith(tag):
                    self._closing = closing
                    return self._inside(start[len(tag) :])
                if tag.startswith(start):
                    self._held = text
                    return []
        if _ALWAYS_THINKS.search(self._model):
            return self._wait(text)
        self.passed = True
        return [("text", text)]

    def end(self, *, cut_off: bool = False) -> tuple[DeltaKind, str]:
        """What was held back. An answer that was cut off before its closing tag is all reasoning."""
        unopened = "".join(self._unopened)
        thinking = self._closing or (unopened and cut_off and _CLOSING not in unopened)
        return "reasoning" if thinking else "text", unopened + self._held

    def _inside(self, text: str) -> list[tuple[DeltaKind, str]]:
        reasoning, closed, rest = text.partition(self._closing)
        if closed:
            self._closing, self.thought = "", True
            return [("reasoning", reasoning), *self.feed(rest)]
        start = text.rfind(self._closing[0])
        if start >= 0 and self._closing.startswith(text[start:]):
            reasoning, self._held = text[:start], text[start:]
        return [("reasoning", reasoning)]

    def _wait(self, piece: str) -> list[tuple[DeltaKind, str]]:
        if piece:
            self._unopened.append(piece)
            self.waiting += len(piece)
        # What follows the tag tells whether it closes anything.
        if _CLOSING not in "".join(self._unopened[-len(_CLOSING) - 2 :])[:-2]:
            return []
        text = "".join(self._unopened)
        reasoning, reply = split_unopened(text)
        self._unopened, self.waiting = [], 0
        self.thought, self.passed = reply != text, bool(reply)
        return [("reasoning", reasoning), ("text", reply)]
