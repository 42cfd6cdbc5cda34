"""What a sender can say to a conversation. The commands are also their own wire format."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from natter.agent.messages import CustomMessage, UserMessage
from natter.agent.model import ThinkingLevel
from natter.agent.settings import Count, Section

Mode = Literal["steer", "follow_up", "interrupt", "reject"]
CommandName = Literal[
    "abort", "approve", "reset", "continue", "compact", "configure", "navigate", "label", "name", "delete"
]


class Prompt(Struct, frozen=True):
    message: UserMessage | CustomMessage | None
    """None while the host keeps it elsewhere. It is fetched when its turn comes."""
    mode: Mode | None = None


class _Command(Struct, frozen=True, tag_field="type"):
    pass


class Abort(_Command, frozen=True, tag="abort"):
    pass


class Approve(_Command, frozen=True, tag="approve"):
    call_id: str
    approved: bool
    reason: str | None = None
    arguments: Any = None
    """If given, they must be those that were shown."""


class Reset(_Command, frozen=True, tag="reset"):
    pass


class Continue(_Command, frozen=True, tag="continue"):
    pass


class Compact(_Command, frozen=True, tag="compact"):
    instructions: str | None = None


class Configure(_Command, frozen=True, tag="configure"):
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    tools: list[str] | UnsetType | None = UNSET


class Navigate(_Command, frozen=True, tag="navigate"):
    entry_id: str
    summarize: bool = False


class SetLabel(_Command, frozen=True, tag="label"):
    entry_id: str
    label: str | None = None


class SetName(_Command, frozen=True, tag="name"):
    name: str | None


class Delete(_Command, frozen=True, tag="delete"):
    pass


class Open(_Command, frozen=True, tag="open"):
    """Starts the session and does nothing else. Only envelopes can express it."""


Command = Abort | Approve | Reset | Continue | Compact | Configure | Navigate | SetLabel | SetName | Delete


class Input(Struct, frozen=True):
    """`id` is the sender's name for it. `key` is natter's: new for each sending, the same on a redelivery."""

    id: str
    key: str
    body: Prompt | Command | Open
    arrived: int
    """Nanoseconds, by the clock of whatever queued it."""
    sequence: int = 0
    first_arrived: int | None = None
    """For input that was queued a second time, under its sender's own subject."""
    metadata: dict[str, Any] | None = None
    from_operator: bool = False
    trace_headers: Mapping[str, str] | None = None


def refusal_id(key: str) -> str:
    """A redelivered input is refused under the same ID."""
    return f"{key}-refusal"


class Limits(Section, frozen=True):
    """The `[limits]` section."""

    message_bytes: Count = 1 << 20
    file_bytes: Count = 20 << 20
    json_depth: Annotated[int, Meta(ge=4, le=100)] = 32
    messages_per_minute: Count = 100
    model_calls: Count = 256
    input_bytes: Count = 64 << 20
    session_loads: Count = 32
    running_bytes: Count = 128 << 20
    request_image_bytes: Count = 20 << 20
    image_bytes: Count = 80 << 20
