"""What the loop needs to know about a tool."""

import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from msgspec import Struct

from natter.agent.messages import DEFAULT_THREAD, Content, File, Text, Usage, WaitsFor
from natter.agent.questions import Continuation, Resumption

LIST_TOOLS = "listTools"
SEARCH_TOOLS = "searchTools"
FINAL_ANSWER = "final_answer"
HEADER_NAME = re.compile(
    r"(?!(nats|mcp|content)-|(host|accept|connection|transfer-encoding|status|traceparent|tracestate)$)[a-z0-9_.-]+",
    re.IGNORECASE | re.ASCII,
)
"""Of a header that carries a user's own credentials. The others belong to NATS, MCP, HTTP and tracing."""


class ToolResult(Struct, frozen=True):
    """What a tool call gave.

    `details` is for frontends and hooks. The run ends when every result of a batch sets `terminate`.
    """

    content: Sequence[Content]
    is_error: bool = False
    details: Any = None
    terminate: bool = False
    waits_for: WaitsFor | None = None
    """If set, `content` is only a note, and the result comes later, within `timeout_s`. See `Deferred`."""
    timeout_s: float | None = None
    continuation: Continuation | None = None
    """With `waits_for`, from a tool server: the call is resumed, in place of being given its result."""
    activate_tools: Sequence[str] = ()
    """The names of tools to offer from now on, where `tools.discovery` has kept them back."""
    usage: Usage | None = None
    """What the call itself has spent, such as on a model. It counts against the budgets."""

    @classmethod
    def text(cls, text: str, *, details: Any = None, terminate: bool = False) -> Self:
        """A successful result that holds one text."""
        return cls([Text(text)], details=details, terminate=terminate)

    @classmethod
    def error(cls, text: str) -> Self:
        """A failed result. The model reads the text."""
        return cls([Text(text)], is_error=True)


class Deferred(Struct, frozen=True):
    """Returned by a tool whose result comes later, with the command `resolve` and the context's `call_id`.

    The model reads `note` if the chat goes on meanwhile. `timeout_s` is `tools.result_timeout_s` by default.
    """

    note: str = ""
    timeout_s: float | None = None


class OwnSchedules(Protocol):
    """The schedules that the sender has made in this thread. Call it from an async tool. Raises `AgentError`."""

    def add(
        self, schedule_id: str, content: str, *, at: str | None, cron: str | None, timezone: str | None
    ) -> dict[str, Any]: ...

    def remove(self, schedule_id: str) -> None: ...

    def describe(self) -> Sequence[object]: ...


class Attachments(Protocol):
    """The files of a thread."""

    async def read(self, content: Sequence[Content]) -> list[Content]:
        """A tool's result as it is to be stored, with a note for each file that cannot be used."""

    async def open(self, file_id: str) -> File:
        """A long file with all its text. Raises `ToolError`."""


class Progress(Protocol):
    def __call__(self, message: str = "", *, progress: float | None = None, total: float | None = None) -> None: ...


async def _at_once() -> None:
    pass


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Who a call is for. `progress` may be called from any thread, and does nothing once the call has ended.

    A tool that waits before it acts awaits `go_ahead` afterwards. That returns only while the call is still this
    process's to make.
    """

    sender_id: str
    call_id: str
    idempotency_key: str
    progress: Progress
    metadata: Mapping[str, Any] = field(default_factory=dict)
    active_tools: Sequence[str] | None = None
    go_ahead: Callable[[], Awaitable[None]] = _at_once
    thread_id: str = DEFAULT_THREAD
    _schedules: OwnSchedules | None = None
    _files: Attachments | None = None
    _headers: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)
    _resumption: Resumption | None = field(default=None, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class Tool:
    """A tool, wherever it runs.

    `prepare` mends and validates the model's arguments, and raises `ToolError` to refuse them.
    The loop cancels `execute` on an abort and after `timeout_s`.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    execute: Callable[[dict[str, Any], ToolContext], Coroutine[Any, Any, ToolResult]]
    prepare: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
    label: str = ""
    read_only: bool = False
    idempotent: bool = False
    parallel: bool = False
    needs_approval: bool = False
    timeout_s: float = 180
    server: str = ""
    """The name of the tool server that has it, if there is one."""
    needs_operator: bool = False
    """With `needs_approval`: the sender cannot give it."""

    @property
    def repeatable(self) -> bool:
        """Whether a call that was cut short may safely run again."""
        return self.read_only or self.idempotent


class Match(Struct, frozen=True):
    """A tool that a search has found."""

    tool: Tool
    is_on_topic: bool
    """A word of the text is in its name or description, and not only among its parameters."""


class Toolbox(Protocol):
    @property
    def tools(self) -> tuple[Tool, ...]:
        """Every tool that may be used, in a stable order. The same tuple until something changes."""
