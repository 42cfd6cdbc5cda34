"""What a sender can say to a conversation. The commands are also their own wire format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol

from msgspec import UNSET, Meta, Struct, UnsetType

from natter.agent.errors import AgentError
from natter.agent.events import Failure, Reply
from natter.agent.messages import DEFAULT_THREAD, Content, CustomMessage, Usage, UserMessage
from natter.agent.model import ThinkingLevel
from natter.agent.settings import Count, Section
from natter.agent.text import timestamp

MAX_ID_CHARS = 256

Mode = Literal["steer", "follow_up", "interrupt", "reject"]
SenderCommand = Literal[
    "abort",
    "approve",
    "reset",
    "continue",
    "compact",
    "configure",
    "navigate",
    "label",
    "name",
    "delete",
    "forget",
    "feedback",
]
CommandName = Literal[SenderCommand, "resolve", "schedule", "unschedule", "append", "pause", "unpause", "clear"]


class _Command(Struct, frozen=True, tag_field="type"):
    pass


class Abort(_Command, frozen=True, tag="abort"):
    pass


class Clear(_Command, frozen=True, tag="clear"):
    mode: Literal["steer", "follow_up"] | None = None
    """Without it, both kinds of waiting message go."""


class Approve(_Command, frozen=True, tag="approve"):
    call_id: str
    approved: bool
    reason: str | None = None
    arguments: Any = None
    """From an operator, a correction. From the sender, they must be those that were shown."""
    by: str | None = None


class Resolve(_Command, frozen=True, tag="resolve"):
    call_id: str
    content: Any
    is_error: bool = False


class Schedule(_Command, frozen=True, tag="schedule"):
    content: str
    at: str | None = None
    cron: str | None = None
    timezone: str | None = None
    schedule_id: str | None = None


class Unschedule(_Command, frozen=True, tag="unschedule"):
    schedule_id: str


class Append(_Command, frozen=True, tag="append"):
    role: Literal["user", "assistant", "note"]
    content: Any
    by: str | None = None


class Pause(_Command, frozen=True, tag="pause"):
    pass


class Unpause(_Command, frozen=True, tag="unpause"):
    pass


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


class GiveFeedback(_Command, frozen=True, tag="feedback"):
    entry_id: str
    score: Literal[-1, 0, 1]
    """0 takes earlier feedback back."""
    comment: str | None = None


class SetName(_Command, frozen=True, tag="name"):
    name: str | None


class Delete(_Command, frozen=True, tag="delete"):
    thread_id: str | int | None = None
    """Without it, all of the sender's threads are erased."""


class Forget(_Command, frozen=True, tag="forget"):
    memory_id: str | None = None
    all: bool = False

    def __post_init__(self) -> None:
        if self.all == (self.memory_id is not None):
            raise ValueError('`forget` takes either `memory_id` or `"all": true`')


class Timer(_Command, frozen=True, tag="timer"):
    """natter's own, and not answered: the Unix time `at` has come, so what was due by then is to be done."""

    at: float


class Open(_Command, frozen=True, tag="open"):
    """Starts the session and does nothing else. Only envelopes can express it."""


Command = (
    Abort
    | Clear
    | Approve
    | Reset
    | Continue
    | Compact
    | Configure
    | Navigate
    | SetLabel
    | GiveFeedback
    | SetName
    | Delete
    | Forget
    | Resolve
    | Schedule
    | Unschedule
    | Append
    | Pause
    | Unpause
)


class ObjectName(Struct, frozen=True, tag="object"):
    """An object in the files bucket. Its `filename` is by default what follows the last slash of its `name`."""

    name: str
    filename: str = ""


class Link(Struct, frozen=True):
    """A msghandler payload that lies on a file server."""

    url: str
    payload_type: str


Part = Content | ObjectName | Link


@dataclass(slots=True, eq=False)
class Input:
    """A message or a command. It is filled in as far as it can be read, so that even a refusal finds its way back.

    `id` is the sender's name for it. `key` is natter's: new for each sending, the same on a redelivery.
    """

    id: str = ""
    key: str = ""
    thread_id: str = DEFAULT_THREAD
    command: Command | Open | Timer | None = None
    parts: list[Part] = field(default_factory=list)
    """A message's content as it was sent."""
    message: UserMessage | CustomMessage | None = None
    """The content with its files read. While it is None, the host fetches it when its turn comes."""
    mode: Mode | None = None
    client_tools: list[dict[str, Any]] | None = None
    output_schema: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    reply_to: list[str] = field(default_factory=list)
    envelope: "Envelope | None" = None
    error: AgentError | None = None
    from_operator: bool = False
    arrived: int = 0
    """Nanoseconds, by the clock of whatever queued it."""
    first_arrived: int = 0
    """Earlier for input that was queued a second time, under its sender's own subject."""
    sequence: int = 0
    trace_headers: Mapping[str, str] | None = None
    is_expanded: bool = False
    """If the message named a tool server's prompt, it now has that prompt's text."""


Contents = tuple[dict[str, Any], list[Part], Command | Open | None]
"""The fields of a native message, further content parts, and a command in place of both."""


class Envelope(Protocol):
    """The format of an older frontend, around one input."""

    has_links: bool

    def address(self) -> dict[str, Any]:
        """`id`, `sender_id`, `reply_to` and `metadata`, under their native names."""

    def head(self) -> dict[str, Any]:
        """An empty envelope that wraps a reply in the same way."""

    def contents(self) -> Contents:
        """Hands them over, once. The envelope is kept until the reply, and should not hold a photo for that long."""

    def wrap(self, reply: Reply, text: str, subject: str, agent_name: str, link: str | None = None) -> dict[str, Any]:
        """`link` is where the whole text lies, if the format `has_links`."""


def refusal_id(key: str) -> str:
    """A redelivered input is refused under the same ID."""
    return f"{key}-refusal"


def refusal(sender_id: str, refused: Input, error: AgentError) -> Reply:
    return Reply(
        id=refusal_id(refused.key),
        kind="refusal",
        sender_id=sender_id,
        in_reply_to=[refused.id],
        status="error",
        role="assistant",
        content=[],
        usage=Usage(),
        timestamp=timestamp(),
        error=Failure(error.code, error.message),
        metadata=None if refused.metadata is None else {refused.id: refused.metadata},
        thread_id=None if refused.thread_id == DEFAULT_THREAD else refused.thread_id,
    )


class Limits(Section, frozen=True):
    """The `[limits]` section."""

    message_bytes: Count = 1 << 20
    file_bytes: Count = 20 << 20
    json_depth: Annotated[int, Meta(ge=4, le=100)] = 32
    messages_per_minute: Count = 100
    threads: Count = 10_000
    running_threads: Count = 4
    model_calls: Count = 256
    input_bytes: Count = 64 << 20
    session_loads: Count = 32
    running_bytes: Count = 128 << 20
    request_image_bytes: Count = 20 << 20
    image_bytes: Count = 80 << 20
