"""What the requests of the API answer with, and how anything that goes out is fitted into one NATS message."""

from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.events import Failure, Status
from natter.agent.messages import DEFAULT_THREAD, WaitsFor
from natter.agent.model import ThinkingLevel
from natter.agent.questions import Question
from natter.agent.text import cut
from natter.session.entries import Entry, Feedback
from natter.session.memories import Memory

HEADER_ROOM = 512
_encode = msgspec.json.Encoder().encode
_SHORTEST = 300  # IDs are shorter, and so stay whole
_NEVER_CUT = ("in_reply_to", "message_ids")
_ANY_SHAPE = ("metadata", "arguments")  # outsiders can make these too bushy to be cut down


class RunEnding(Struct, omit_defaults=True):
    """How a run ended that gave no ordinary answer. The fields are those of its reply."""

    run_id: str
    status: Status
    stop_reason: str
    error: Failure | None = None


class History(Struct):
    """The current branch, oldest first. For the next page, pass the last entry's ID as `after`."""

    sender_id: str
    entries: list[Entry]
    has_more: bool
    labels: dict[str, str]
    truncated: bool = False
    feedback: dict[str, Feedback] = {}
    """By the IDs of this page's entries, like `labels`."""
    endings: dict[str, RunEnding] = {}
    """By the ID of the entry after which the run ended."""


class RunView(Struct):
    id: str
    message_ids: list[str]
    turns: int


class PendingApproval(Struct, omit_defaults=True):
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires_at: str
    reason: str = ""
    operator: bool = False


class WaitingCall(Struct):
    """A call that waits for the command `resolve`."""

    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    waits_for: WaitsFor
    expires_at: str
    note: str = ""
    question: Question | None = None


class ScheduleView(Struct, omit_defaults=True):
    """A schedule has `at` if it fires once, and else `cron` and `timezone`."""

    schedule_id: str
    content: str
    next_at: str
    at: str | None = None
    cron: str | None = None
    timezone: str | None = None


class Schedules(Struct):
    """A thread's schedules, the next one first."""

    sender_id: str
    thread_id: str
    schedules: list[ScheduleView]


class ThreadSummary(Struct, frozen=True):
    """A thread is `running` while a run works, and `waiting` while any of its calls waits."""

    thread_id: str
    name: str | None
    updated_at: str
    running: bool
    waiting: bool


class Threads(Struct):
    """Newest first. For the next page, pass the last thread's ID as `before`."""

    sender_id: str
    threads: list[ThreadSummary]
    has_more: bool


class TemplateView(Struct):
    name: str
    description: str
    argument_hint: str


class SessionState(Struct):
    sender_id: str
    running: bool
    run: RunView | None
    pending_approvals: list[PendingApproval]
    name: str | None
    leaf_id: str | None
    model: str
    thinking_level: ThinkingLevel | None
    tools: list[str] | None
    context_tokens: int
    templates: list[TemplateView] = []
    thread_id: str = DEFAULT_THREAD
    waiting_calls: list[WaitingCall] = []
    paused: bool = False
    agent: str = "default"


class Stats(Struct):
    """Over all branches."""

    sender_id: str
    messages: int
    user_messages: int
    assistant_messages: int
    tool_results: int
    compactions: int
    input_tokens: int
    cached_tokens: int
    uncached_tokens: int
    output_tokens: int
    total_tokens: int
    cost: float


class MemoryList(Struct):
    """What is remembered of a sender, oldest first."""

    sender_id: str
    memories: list[Memory]


class ApiError(Struct):
    error: Failure


def fit(value: object, max_payload: int) -> bytes:
    """JSON of an object. If that is too large, its longest strings and lists are cut and it says `truncated`."""
    data, limit = _encode(value), max_payload - HEADER_ROOM
    if len(data) <= limit:
        return data
    whole, chars = msgspec.json.decode(data), limit
    if "data" in whole and len(data := _encode(whole | {"content": [], "truncated": True})) > limit:
        del whole["data"]  # cut, it would no longer fit its schema
    while len(data) > limit and chars > 1:
        chars = chars * 3 // 4
        shrunk = {key: item if key in _NEVER_CUT else _shrink(item, chars) for key, item in whole.items()}
        data = _encode(shrunk | {"truncated": True})
    if len(data) > limit:
        data = _encode(msgspec.json.decode(data) | {key: {} for key in _ANY_SHAPE if key in whole})
    return data


def fits_with_room(value: object, max_payload: int) -> bool:
    """Whether it leaves a quarter of a message for whatever is sent around it."""
    return len(_encode(value)) <= max_payload * 3 // 4


def _shrink(value: Any, chars: int) -> Any:
    if isinstance(value, str):
        limit = max(chars, _SHORTEST)
        # Part of an image or a PDF is of no use.
        return cut(
            value, 0 if len(value) > limit and value.startswith(("data:image/", "data:application/pdf")) else limit
        )
    if isinstance(value, list):
        return [_shrink(item, chars) for item in value[:chars]]
    if isinstance(value, dict):
        return {key[: max(chars, _SHORTEST)]: _shrink(value[key], chars) for key in list(value)[: max(chars, 16)]}
    return value
