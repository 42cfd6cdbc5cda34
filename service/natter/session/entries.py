"""The entries of a session's tree. These types are stored, so a field is never renamed or removed."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from natter.agent.messages import Content, ModelMessage, Usage, has_file
from natter.agent.model import ThinkingLevel
from natter.agent.state import Stored

FORMAT_VERSION = 2
"""The newest format that can be read. Each record is written in the lowest one that can express it."""

NOTE = "natter.note"
"""The `custom_type` of a message that only the model and operators may read."""


WITHHELD = "natter.withheld"
"""The `custom_type` of an entry that takes refused content out of the context. Its data is a `Withheld`."""

FOUND_TOOLS = "natter.found_tools"
"""The `custom_type` of an entry whose data names all tools that have been found so far, in the order of their offer."""

TOOL_USAGE = "natter.tool_usage"
"""The `custom_type` of an entry whose data is the `Usage` that a tool has reported, with `tool` and `agent`."""

_MAX_REPORTED = 1 << 40


def reported_usage(data: object) -> Usage | None:
    """None unless it has figures, and each is a number that a budget can add up. A negative one would refill it."""
    if not isinstance(data, dict) or data.keys().isdisjoint(Usage.__struct_fields__):
        return None
    try:
        usage = msgspec.convert(data, Usage)
    except msgspec.ValidationError:
        return None
    return usage if all(0 <= figure <= _MAX_REPORTED for figure in msgspec.structs.astuple(usage)) else None


class Withheld(Struct, frozen=True, omit_defaults=True):
    entry_ids: list[str]
    images: bool
    answer_ids: list[str] = []
    """The model's own messages, which go with their calls' results. Apart, so that older versions pass them over."""


FEEDBACK = "natter.feedback"
"""The `custom_type` of an entry that rates an answer. Its data is a `Feedback`, and the latest on any branch wins."""


class Feedback(Struct, frozen=True, omit_defaults=True):
    """A thumb up or down for an answer. A score of 0 takes it back."""

    entry_id: str
    score: Literal[-1, 0, 1]
    comment: str = ""


class RequestInfo(Struct, frozen=True, omit_defaults=True):
    """What the service sent a model, apart from the history. It is for operators, and senders never get it."""

    version: str = ""
    """Names the agent's system prompt and tools, which are stored once for all sessions."""
    agent: str = "default"
    model: str = ""
    """Where no message says it."""
    thinking_level: ThinkingLevel | None = None
    tools: tuple[str, ...] | None = None
    """Those of the version's that were offered, unless all were."""
    other_tools: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    """What hooks changed, or may have."""
    memories: bool = False


class _Entry(Stored, frozen=True):
    id: str
    parent_id: str | None
    timestamp: str


class MessageEntry(_Entry, frozen=True, tag="message"):
    """`message_id` is the sender's own ID for a user message."""

    message: ModelMessage
    message_id: str | None = None
    by: str | None = None
    """Who appended it."""
    request: RequestInfo | None = None

    @property
    def format(self) -> int:
        return 2 if has_file(self.message.content) else 1


class ModelChange(_Entry, frozen=True, tag="model_change"):
    model: str


class ThinkingLevelChange(_Entry, frozen=True, tag="thinking_level_change"):
    thinking_level: ThinkingLevel


class ActiveToolsChange(_Entry, frozen=True, tag="active_tools_change"):
    """None means every tool."""

    tools: list[str] | None


class AgentChange(_Entry, frozen=True, tag="agent_change"):
    """A handoff: from here on, this agent answers."""

    agent: str

    @property
    def format(self) -> int:
        return 2


class Compaction(_Entry, frozen=True, tag="compaction"):
    """The summary stands for all messages before `first_kept_id`, or for all of them if that is None."""

    summary: str
    first_kept_id: str | None
    tokens_before: int
    usage: Usage
    private: bool = False
    """It may tell of a note."""
    request: RequestInfo | None = None

    @property
    def format(self) -> int:
        return 2 if self.private else 1


class BranchSummary(_Entry, frozen=True, tag="branch_summary"):
    summary: str
    from_id: str | None
    usage: Usage
    private: bool = False
    request: RequestInfo | None = None

    @property
    def format(self) -> int:
        return 2 if self.private else 1


class Custom(_Entry, frozen=True, tag="custom"):
    """Data that the model does not see."""

    custom_type: str
    data: Any = None


class CustomMessageEntry(_Entry, frozen=True, tag="custom_message"):
    custom_type: str
    content: Sequence[Content]
    details: Any = None

    @property
    def format(self) -> int:
        return 2 if self.custom_type == NOTE or has_file(self.content) else 1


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
    | AgentChange
    | Compaction
    | BranchSummary
    | Custom
    | CustomMessageEntry
    | Label
    | SessionInfo
    | Leaf
)


def feedback_in(item: object) -> Feedback | None:
    """None also for an imported entry of that type with other data."""
    if type(item) is Custom and item.custom_type == FEEDBACK:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(item.data, Feedback)
    return None
