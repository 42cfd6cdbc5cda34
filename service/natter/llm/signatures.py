"""Who wrote an answer, and so who may be sent its signatures and call IDs again."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from natter.agent.messages import AssistantMessage, ModelMessage

ASKED = "asked"
"""The key in a message's `replay` that names the model asked, where the answer gave other names for itself."""

STALE_SIGNATURE = re.compile(
    r"thought.signature|thinking`? block|thinking\.signature|`redacted_thinking`|reasoning.details"
    r"|encrypted.content(?!'? is not supported)|without its required (following|'reasoning') item|\brs_\w+' not found",
    re.IGNORECASE,
)
"""How providers refuse signed reasoning, as under another account or after a change to the prompt before it."""

_AFTER_STALE = "after_stale"
_MAX_STALE = 3


class ModelIdentity(NamedTuple):
    """A model as one API of one provider serves it."""

    api: str
    provider: str
    model: str

    def wrote(self, message: AssistantMessage) -> bool:
        """Whether the message is this model's own."""
        if isinstance(message.replay, dict) and ASKED in message.replay:
            return bool(message.replay[ASKED] == list(self))
        return self == (message.api, message.provider, message.model)

    def stale_length(self, messages: Sequence[ModelMessage]) -> int:
        """How many messages from the start have signatures that this model is known to refuse.

        A history that goes stale again and again, as under a prompt that has the time in it, counts as a whole.
        """
        marks = [
            n
            for n, message in enumerate(messages)
            if isinstance(message, AssistantMessage) and _AFTER_STALE in _replay(message) and self.wrote(message)
        ]
        return len(messages) if len(marks) >= _MAX_STALE else max(marks, default=0)

    def unsigned(self, messages: Sequence[ModelMessage], length: int) -> list[ModelMessage]:
        """The history as if another model had written its first `length` messages."""
        return [
            replace(message, api="", replay={k: v for k, v in _replay(message).items() if k != ASKED})
            if n < length and isinstance(message, AssistantMessage) and self.wrote(message)
            else message
            for n, message in enumerate(messages)
        ]


def after_stale(answer: AssistantMessage) -> AssistantMessage:
    """Notes that the signatures before this answer were refused. It is stored, so every replica knows."""
    return replace(answer, replay=_replay(answer) | {_AFTER_STALE: True})


def _replay(message: AssistantMessage) -> dict[str, Any]:
    return message.replay if isinstance(message.replay, dict) else {}
