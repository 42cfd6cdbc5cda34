"""What the loop needs from whoever runs it, and what it keeps while it runs."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from msgspec import Struct

from natter.agent.events import Event, Failure, MessageUpdate, Status
from natter.agent.hooks import Ask, HookChain, Request, RunInfo
from natter.agent.messages import AssistantMessage, Content, Message, ToolCall
from natter.agent.model import DeltaKind, ModelRequest
from natter.agent.state import ApprovalDecided, CallFinished, CallLeftOpen, CallStarted, RunState, Wait
from natter.agent.tool import Attachments, OwnSchedules, Tool, ToolResult

BEAT_S = 0.048
_EARLY_S = 0.002


def next_beat(now: float) -> float:
    """All streams share one beat, so their deltas cost one wake-up and one write. A timer may fire a little early."""
    return ((now + _EARLY_S) // BEAT_S + 1) * BEAT_S


class Deltas:
    """Sends the first piece at once, and after that joins pieces for up to 50 ms."""

    def __init__(self, entry_id: str, emit: Callable[[Event], None], show_reasoning: bool) -> None:
        self.entry_id, self._emit, self._show = entry_id, emit, show_reasoning
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._kind: DeltaKind = "text"
        self._pieces: list[str] = []
        self._text: list[str] = []
        self._offsets: dict[DeltaKind, int] = {}
        self._quiet_at = 0.0

    @property
    def text(self) -> str:
        """The text that has been sent."""
        return "".join(self._text)

    def add(self, kind: DeltaKind, piece: str) -> None:
        if not piece:
            return
        if kind != self._kind:
            if kind == "reasoning" and not self._show:
                return
            self.flush()
            self._kind = kind
        self._pieces.append(piece)
        if self._timer is None:
            wait = self._quiet_at - self._loop.time()
            if wait > _EARLY_S:
                self._timer = self._loop.call_later(wait, self.flush)
            else:
                self.flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._pieces:
            return
        delta, offset = "".join(self._pieces), self._offsets.get(self._kind, 0)
        self._pieces.clear()
        self._offsets[self._kind] = offset + len(delta)
        self._quiet_at = next_beat(self._loop.time())
        if self._kind == "text":
            self._text.append(delta)
        self._emit(MessageUpdate(self.entry_id, self._kind, offset, delta))

    def start_over(self) -> None:
        self._pieces.clear()
        self._text.clear()
        self._offsets.clear()
        self._quiet_at = 0.0
        self.flush()


class Ending(Struct, frozen=True):
    """How a run ended: the makings of its reply."""

    status: Status = "ok"
    content: Sequence[Content] = ()
    stop_reason: str | None = None
    error: Failure | None = None
    result: dict[str, Any] | None = None
    source: Message | None = None
    """The message that `content` is from."""
    data: Any = None


class CallRules(Protocol):
    @property
    def execution(self) -> Literal["auto", "sequential", "parallel"]: ...
    @property
    def max_parallel(self) -> int: ...
    @property
    def max_result_chars(self) -> int: ...
    @property
    def max_result_image_bytes(self) -> int: ...


@dataclass(slots=True)
class Live:
    """What a run has under way in this process. None of it is stored."""

    streaming: Deltas | None = None
    open_turn: int | None = None
    executing: dict[str, float] = field(default_factory=dict)
    """When each call now under way began, by the monotonic clock."""
    returned: set[str] = field(default_factory=set)
    """Calls that have succeeded. A result is not used until `after_tool` has seen it, as that may redact it."""
    changed_by_hooks: tuple[str, ...] = ()
    """The parts of the latest request that are not as the journal has them."""
    has_given_way: bool = False
    """A call has just been left open, for the sake of what waits behind the run."""


class Context(Protocol):
    """What the model is sent."""

    show_reasoning: bool
    max_repeats: int
    model_names: Collection[str]

    @property
    def active_tools(self) -> Sequence[str] | None: ...

    async def next_request(self) -> Request:
        """What to ask, after making room in the context if that is needed."""

    def with_images(self, messages: Sequence[Message]) -> AbstractAsyncContextManager[Sequence[Message]]:
        """The session's messages as a model or a hook may see them: the same object, unless images had to be read."""

    async def complete(self, model: str, request: ModelRequest) -> AssistantMessage: ...

    async def make_room(self, window: int | None) -> bool:
        """Compacts after an overflow. Says whether asking again is worth it."""


class Waits(Protocol):
    """Has calls wait. A `ToolError` says that one cannot."""

    def request_approval(self, call: ToolCall, tool: Tool, ask: Ask | None) -> None: ...

    def decision(self, call: ToolCall) -> ApprovalDecided | None: ...

    def await_result(self, call: ToolCall, tool: Tool, result: ToolResult, note: Sequence[Content]) -> None: ...

    def must_give_way(self, wait: Wait) -> bool:
        """Whether something waits behind the run that this call may not hold up."""


class Run(Protocol):
    """Changes are staged at once and made durable by `save`, so neighbouring steps share one write."""

    state: RunState
    live: Live
    rules: CallRules

    @property
    def hooks(self) -> HookChain: ...

    @property
    def context(self) -> Context: ...

    @property
    def waits(self) -> Waits: ...

    @property
    def schedules(self) -> OwnSchedules | None: ...

    @property
    def files(self) -> Attachments: ...

    @property
    def info(self) -> RunInfo: ...

    @property
    def messages(self) -> Sequence[Message]: ...

    def add(self, message: Message, entry_id: str | None = None) -> None:
        """Stages a message. With an `entry_id`, its `message_start` has been emitted already."""

    def stage(self, note: CallStarted | CallFinished | CallLeftOpen) -> None: ...

    def emit(self, event: Event) -> None:
        """The event is held back until what has been staged is saved."""

    async def save(self) -> None: ...

    async def go_ahead(self) -> None:
        """Saves, and returns only while this process has the right to cause effects."""

    def check_suspended(self) -> None:
        """Raises `Suspended` if no new step should begin here."""

    async def begin_turn(self) -> str | None:
        """Adds the sender's waiting messages. Returns the reason to stop, if the model is not to be asked.

        Raises the `AgentError` of a limit that forbids another model call.
        """

    def spend(self, tool: Tool, usage: object) -> None:
        """Counts what a tool says that it has used, unless that is no valid `Usage`."""

    def activate(self, call: ToolCall, names: object) -> None:
        """Offers the tools that the call's result names, as far as the agent may use them."""

    def find_tool(self, name: str) -> Tool | None: ...

    async def wait_for_tool(self, name: str) -> Tool | None:
        """Like `find_tool`, but gives a tool server that has not answered yet some time."""
