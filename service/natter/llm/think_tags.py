"""Parts a leading `<think>` block from the reply, wherever the chunks end."""

from natter.agent.model import DeltaKind

_TAGS = ("<think>", "<thinking>", "<thought>")
_MAX_LEADING_SPACE = 256


class ThinkTags:
    """Once `passed` is true, all further text is reply and need not come here."""

    __slots__ = ("_closing", "_held", "_thought", "passed")

    def __init__(self) -> None:
        self.passed = False
        self._held = ""
        self._closing = ""
        self._thought = False

    def feed(self, piece: str) -> list[tuple[DeltaKind, str]]:
        text, self._held = self._held + piece, ""
        if self._closing:
            return self._inside(text)
        start = text.lstrip()
        if self._thought:
            self.passed = bool(start)
            return [("text", start)]
        if len(text) - len(start) <= _MAX_LEADING_SPACE and start[:1] in "<":
            for tag in _TAGS:
                if start.startswith(tag):
                    self._closing = f"</{tag[1:]}"
                    return self._inside(start[len(tag) :])
                if tag.startswith(start):
                    self._held = text
                    return []
        self.passed = True
        return [("text", text)]

    def end(self) -> tuple[DeltaKind, str]:
        """What was held back as the possible start of a tag."""
        return "reasoning" if self._closing else "text", self._held

    def _inside(self, text: str) -> list[tuple[DeltaKind, str]]:
        reasoning, closed, rest = text.partition(self._closing)
        if closed:
            self._closing, self._thought = "", True
            return [("reasoning", reasoning), *self.feed(rest)]
        start = text.rfind("<")
        if start >= 0 and self._closing.startswith(text[start:]):
            reasoning, self._held = text[:start], text[start:]
        return [("reasoning", reasoning)]
