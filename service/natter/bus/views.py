"""What `api.history`, `api.state` and `api.stats` answer with."""

from typing import Any

from msgspec import Struct

from natter.agent.events import Failure
from natter.agent.model import ThinkingLevel
from natter.session.entries import Entry


class History(Struct):
    """The current branch, oldest first. For the next page, pass the last entry's ID as `after`."""

    sender_id: str
    entries: list[Entry]
    has_more: bool
    labels: dict[str, str]
    truncated: bool = False


class RunView(Struct):
    id: str
    message_ids: list[str]
    turns: int


class PendingApproval(Struct):
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires_at: str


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


class ApiError(Struct):
    error: Failure
