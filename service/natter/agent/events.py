"""What a conversation tells the outside: lifecycle events, and the one reply that each input gets."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from natter.agent.errors import ErrorCode
from natter.agent.messages import Content, Message, Usage, text_of
from natter.agent.model import DeltaKind, ThinkingLevel

Status = Literal["ok", "aborted", "error"]


class Failure(Struct, frozen=True):
    code: ErrorCode
    message: str


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    sender_id: str = ""
    timestamp: str = ""
    run_id: str | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class SessionStart(Event, tag="session_start"):
    restored: bool


class SessionEnd(Event, tag="session_end"):
    reason: Literal["idle", "memory", "moved"]


class AgentStart(Event, tag="agent_start"):
    """`resumed` marks a run that began elsewhere: partial text from before is void."""

    message_ids: list[str]
    resumed: bool = False


class AgentEnd(Event, tag="agent_end"):
    message_ids: list[str]
    status: Status
    usage: Usage
    error: Failure | None = None


class TurnStart(Event, tag="turn_start"):
    turn: int


class TurnEnd(Event, tag="turn_end"):
    turn: int


class MessageStart(Event, tag="message_start"):
    entry_id: str
    role: str


class MessageUpdate(Event, tag="message_update"):
    """`offset` counts the code points of this `kind` that came before."""

    entry_id: str
    kind: DeltaKind
    offset: int
    delta: str


class MessageEnd(Event, tag="message_end"):
    """`message` is None if the model call failed and nothing was stored. `message_id` is the sender's ID for it."""

    entry_id: str
    role: str
    message: Message | None
    message_id: str | None = None


class ToolExecutionStart(Event, tag="tool_execution_start"):
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    label: str = ""


class ToolExecutionUpdate(Event, tag="tool_execution_update"):
    call_id: str
    tool_name: str
    message: str
    progress: float | None = None
    total: float | None = None


class ToolExecutionEnd(Event, tag="tool_execution_end"):
    call_id: str
    tool_name: str
    is_error: bool
    latency_ms: float


class ToolApprovalRequested(Event, tag="tool_approval_requested"):
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires_at: str


class ToolApprovalResolved(Event, tag="tool_approval_resolved"):
    call_id: str
    tool_name: str
    approved: bool
    reason: str = ""


class LlmRetry(Event, tag="llm_retry"):
    entry_id: str
    attempt: int
    delay_s: float
    reason: str


class Compacted(Event, tag="compaction"):
    entry_id: str
    reason: Literal["threshold", "overflow", "command"]
    tokens_before: int
    tokens_after: int


class SessionTree(Event, tag="session_tree"):
    leaf_id: str | None
    previous_leaf_id: str | None


class ModelUpdate(Event, tag="model_update"):
    model: str


class ThinkingLevelUpdate(Event, tag="thinking_level_update"):
    thinking_level: ThinkingLevel


class ToolsUpdate(Event, tag="tools_update"):
    tools: list[str]


class ResourcesUpdate(Event, tag="resources_update"):
    skills: list[str]
    templates: list[str]


AnyEvent = (
    SessionStart
    | SessionEnd
    | AgentStart
    | AgentEnd
    | TurnStart
    | TurnEnd
    | MessageStart
    | MessageUpdate
    | MessageEnd
    | ToolExecutionStart
    | ToolExecutionUpdate
    | ToolExecutionEnd
    | ToolApprovalRequested
    | ToolApprovalResolved
    | LlmRetry
    | Compacted
    | SessionTree
    | ModelUpdate
    | ThinkingLevelUpdate
    | ToolsUpdate
    | ResourcesUpdate
)


class Reply(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`metadata` maps each input's ID to the metadata it came with. `result` is what a command has to report.

    `entry_id` names the entry of the history that `content` is from, and `run_id` is the one in the run's events.
    """

    id: str
    kind: Literal["answer", "command", "refusal"]
    sender_id: str
    in_reply_to: Sequence[str]
    status: Status
    role: Literal["assistant"]
    content: Sequence[Content]
    stop_reason: str | None = None
    usage: Usage
    timestamp: str
    error: Failure | None = None
    metadata: dict[str, Any] | None = None
    result: dict[str, Any] | None = None
    truncated: bool = False
    entry_id: str | None = None
    run_id: str | None = None

    @property
    def text(self) -> str:
        return text_of(self.content)
