"""What a conversation tells the outside: lifecycle events, and the one reply that each input gets."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from natter.agent.errors import ErrorCode
from natter.agent.messages import Content, Message, Usage, WaitsFor, text_of
from natter.agent.model import DeltaKind, ThinkingLevel
from natter.agent.questions import Question

Status = Literal["ok", "aborted", "error"]


class Cause(Struct, frozen=True):
    """What brought about a reply that no message asked for. `id` is the call's, the schedule's or the command's."""

    type: Literal["call", "schedule", "append"]
    id: str


class Failure(Struct, frozen=True):
    code: ErrorCode
    message: str


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base of all events. `run_id` is set during a run."""

    sender_id: str = ""
    timestamp: str = ""
    run_id: str | None = None
    thread_id: str | None = None
    """None for the default thread."""

    @property
    def type(self) -> str:
        """The event's name in the protocol, such as `agent_start`."""
        return str(self.__struct_config__.tag)


class SessionStart(Event, tag="session_start"):
    """The session has entered memory. With `restored`, it was read from its store."""

    restored: bool


class SessionEnd(Event, tag="session_end"):
    """The session has left a replica's memory. It stays stored."""

    reason: Literal["idle", "memory", "moved"]


class AgentStart(Event, tag="agent_start"):
    """A run has started. `resumed` marks a run that began elsewhere: partial text from before is void."""

    message_ids: list[str]
    resumed: bool = False
    cause: Cause | None = None


class AgentEnd(Event, tag="agent_end"):
    """A run has ended, and its reply follows."""

    message_ids: list[str]
    status: Status
    usage: Usage
    error: Failure | None = None


class TurnStart(Event, tag="turn_start"):
    """A turn has started: one model call, and the tool calls that it asks for."""

    turn: int


class TurnEnd(Event, tag="turn_end"):
    """A turn's model call and tool calls are done."""

    turn: int


class MessageStart(Event, tag="message_start"):
    """A message has started. Its updates and its end have the same `entry_id`."""

    entry_id: str
    role: str


class MessageUpdate(Event, tag="message_update"):
    """A streamed piece of the model's message. `offset` counts the code points of this `kind` that came before."""

    entry_id: str
    kind: DeltaKind
    offset: int
    delta: str


class MessageEnd(Event, tag="message_end"):
    """A message is complete.

    `message` is None if the model call failed and nothing was stored. `message_id` is the sender's ID for it.
    """

    entry_id: str
    role: str
    message: Message | None
    message_id: str | None = None


class ToolExecutionStart(Event, tag="tool_execution_start"):
    """A tool call has started."""

    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    label: str = ""


class ToolExecutionUpdate(Event, tag="tool_execution_update"):
    """A running tool has reported progress."""

    call_id: str
    tool_name: str
    message: str
    progress: float | None = None
    total: float | None = None


class ToolExecutionEnd(Event, tag="tool_execution_end"):
    """A tool call has ended. Its result comes as a message."""

    call_id: str
    tool_name: str
    is_error: bool
    latency_ms: float


class ToolApprovalRequested(Event, tag="tool_approval_requested"):
    """A tool call waits for `approve` until `expires_at`. This is sent again after a restart."""

    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires_at: str
    reason: str = ""
    operator: bool = False
    """Only an operator can decide it."""


class ToolApprovalResolved(Event, tag="tool_approval_resolved"):
    """A call that waited for approval has been allowed or refused."""

    call_id: str
    tool_name: str
    approved: bool
    reason: str = ""
    by: str = ""
    arguments: dict[str, Any] | None = None
    """An operator's correction, with which the call runs."""


class ToolCallWaiting(Event, tag="tool_call_waiting"):
    """A call has gone out, and waits for the command `resolve` to bring its result, or the answer to its `question`."""

    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    waits_for: WaitsFor
    expires_at: str
    note: str = ""
    question: Question | None = None


class LlmRetry(Event, tag="llm_retry"):
    """A model call failed, and is tried again after `delay_s`. Drop the partial text of `entry_id`."""

    entry_id: str
    attempt: int
    delay_s: float
    reason: str


class Compacted(Event, tag="compaction"):
    """Older history has been replaced by a summary."""

    entry_id: str
    reason: Literal["threshold", "overflow", "command"]
    tokens_before: int
    tokens_after: int


class SessionTree(Event, tag="session_tree"):
    """The session goes on from another entry, after `reset` or `navigate`."""

    leaf_id: str | None
    previous_leaf_id: str | None


class ModelUpdate(Event, tag="model_update"):
    """`configure` has changed the session's model."""

    model: str


class AgentUpdate(Event, tag="agent_update"):
    """A handoff has given the thread to this agent."""

    agent: str


class ThinkingLevelUpdate(Event, tag="thinking_level_update"):
    """`configure` has changed the session's thinking level."""

    thinking_level: ThinkingLevel


class ToolsUpdate(Event, tag="tools_update"):
    """The tools that the model is offered have changed."""

    tools: list[str]


class ResourcesUpdate(Event, tag="resources_update"):
    """The skills and templates have been reloaded. These are their names."""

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
    | ToolCallWaiting
    | LlmRetry
    | Compacted
    | SessionTree
    | ModelUpdate
    | AgentUpdate
    | ThinkingLevelUpdate
    | ToolsUpdate
    | ResourcesUpdate
)


class Reply(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The answer to one or more inputs.

    `metadata` maps each input's ID to the metadata it came with. `result` is what a command has to report.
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
    thread_id: str | None = None
    cause: Cause | None = None
    agent: str | None = None
    """The agent that has the thread, where there are several."""
    data: Any = None
    """The answer to a message with an `output_schema`, which it fits."""

    @property
    def text(self) -> str:
        """The text in `content`, without images."""
        return text_of(self.content)
