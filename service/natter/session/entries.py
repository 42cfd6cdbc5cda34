"""The entries of a session's tree. These types are stored, so a field is never renamed or removed."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from natter.agent.messages import Content, ModelMessage, Usage
from natter.agent.model import ThinkingLevel

FORMAT_VERSION = 1

WITHHELD = "natter.withheld"
"""The `custom_type` of an entry that takes refused content out of the context. Its data is a `Withheld`."""


class Withheld(Struct, frozen=True, omit_defaults=True):
    entry_ids: list[str]
    images: bool
    answer_ids: list[str] = []
    """The model's own messages, which go with their calls' results. Apart, so that older versions pass them over."""


class Stored(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class _Entry(Stored, frozen=True):
    id: str
    parent_id: str | None
    timestamp: str


class MessageEntry(_Entry, frozen=True, tag="message"):
    """`message_id` is the sender's own ID for a user message."""

    message: ModelMessage
    message_id: str | None = None


class ModelChange(_Entry, frozen=True, tag="model_change"):
    model: str


class ThinkingLevelChange(_Entry, frozen=True, tag="thinking_level_change"):
    thinking_level: ThinkingLevel


class ActiveToolsChange(_Entry, frozen=True, tag="active_tools_change"):
    """None means every tool."""

    tools: list[str] | None


class Compaction(_Entry, frozen=True, tag="compaction"):
    """The summary stands for all messages before `first_kept_id`, or for all of them if that is None."""

    summary: str
    first_kept_id: str | None
    tokens_before: int
    usage: Usage


class BranchSummary(_Entry, frozen=True, tag="branch_summary"):
    summary: str
    from_id: str | None
    usage: Usage


class Custom(_Entry, frozen=True, tag="custom"):
    """Data that the model does not see."""

    custom_type: str
    data: Any = None


class CustomMessageEntry(_Entry, frozen=True, tag="custom_message"):
    custom_type: str
    content: Sequence[Content]
    details: Any = None


class Label(_Entry, frozen=True, tag="label"):
    target_id: str
    label: str


class SessionInfo(_Entry, frozen=True, tag="session_info"):
    name: str


class Leaf(_Entry, frozen=True, tag="leaf"):
    """Moves the leaf to `target_id`, or with None to before the first entry. Every other entry becomes the leaf."""

    target_id: str | None


Entry = (
    MessageEntry
    | ModelChange
    | ThinkingLevelChange
    | ActiveToolsChange
    | Compaction
    | BranchSummary
    | Custom
    | CustomMessageEntry
    | Label
    | SessionInfo
    | Leaf
)
