"""Who wrote an answer, and so who may be sent its signatures and call IDs again."""

from typing import NamedTuple

from natter.agent.messages import AssistantMessage

ASKED = "asked"
"""The key in a message's `replay` that names the model asked, where the answer gave other names for itself."""


class Author(NamedTuple):
    api: str
    provider: str
    model: str

    def wrote(self, message: AssistantMessage) -> bool:
        if isinstance(message.replay, dict) and ASKED in message.replay:
            return bool(message.replay[ASKED] == list(self))
        return self == (message.api, message.provider, message.model)
