"""The one reply that each input gets."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from natter.agent.events import Failure, Status
from natter.agent.messages import Content, Usage, text_of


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
