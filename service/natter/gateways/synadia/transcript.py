"""Turns a run's events into text that is only ever appended, since the protocol cannot take any back."""

import re

from natter.agent.events import AnyEvent, MessageEnd, MessageUpdate, Reply
from natter.agent.messages import AssistantMessage, text_of

_CUT_TO_FIT = re.compile(r"\n\[cut: \d+ more characters\]\Z")


class Transcript:
    """Each method returns the text to send next.

    A message that starts over is followed in silence for as long as it repeats what was sent. Deltas are only
    trusted so far: what was sent of a message is checked against the stored message, or the reply, in the end.
    """

    def __init__(self) -> None:
        self.is_wrong = False
        """The caller has text that is no part of the answer."""
        self._draft = self._sent = self._previous = ""
        self._settled_entries: set[str] = set()

    def take(self, event: AnyEvent) -> str:
        match event:
            case MessageUpdate(kind="text") if not _CUT_TO_FIT.search(event.delta):
                if event.offset in (0, len(self._draft)):
                    self._draft = self._draft[: event.offset] + event.delta
                # White space alone may be left out of the stored message.
                return self._advance(self._draft) if self._draft.strip() else ""
            case MessageEnd(message=AssistantMessage() as message) if message.calls:
                if event.entry_id not in self._settled_entries:
                    self._settled_entries.add(event.entry_id)
                    return self._settle(text_of(message.content))
        return ""

    def finish(self, reply: Reply) -> str:
        # A run that a hook stops is answered with the words that came with its last calls.
        is_said = reply.stop_reason == "stopped" and not self._sent and reply.text == self._previous
        return "" if is_said else self._settle(reply.text)

    def _settle(self, whole: str) -> str:
        self.is_wrong |= not whole.startswith(self._sent)
        rest = self._advance(whole)
        self._previous, self._draft, self._sent = whole or self._previous, "", ""
        return rest

    def _advance(self, text: str) -> str:
        if self.is_wrong or len(text) <= len(self._sent) or not text.startswith(self._sent):
            return ""
        gap = "\n\n" if self._previous and not self._sent else ""
        new, self._sent = text[len(self._sent) :], text
        return gap + new
