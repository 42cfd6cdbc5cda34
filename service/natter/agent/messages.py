"""What a conversation is made of. These types are stored, so a field is never renamed or removed."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from msgspec import Struct

StopReason = Literal["end_turn", "tool_use", "max_tokens", "content_filter", "aborted"]

_MAGIC_BYTES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


class _Part(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    pass


class Text(_Part, frozen=True, tag="text"):
    text: str


class Image(_Part, frozen=True, tag="image"):
    """A `data:` URL, or a URL that the provider fetches."""

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str | None = None) -> Self:
        media_type = media_type or image_type(data)
        if media_type is None:
            raise ValueError("not a PNG, JPEG, GIF or WebP image")
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")


class Reasoning(_Part, frozen=True, tag="reasoning"):
    """`replay` is JSON that only the provider understands, such as a signature. It goes back unchanged."""

    text: str
    replay: Any = None


class ToolCall(_Part, frozen=True, tag="tool_call"):
    """`id` is natter's own and unique; `provider_id` is whatever the model called it.

    A call with a `problem`, such as arguments that were cut off, is not run: the model is told the problem.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    provider_id: str | None = None
    problem: str | None = None
    replay: Any = None


Content = Text | Image


class Usage(Struct, frozen=True):
    """`input_tokens` is the whole prompt, including what was read from or written to the cache."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float = 0.0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.cost + other.cost,
        )


class _Message(Struct, frozen=True, omit_defaults=True, tag_field="role"):
    @property
    def role(self) -> str:
        return str(self.__struct_config__.tag)


class UserMessage(_Message, frozen=True, tag="user"):
    content: Sequence[Content]


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """`api`, `provider` and `model` say who wrote it, and so who may be sent its `replay` data."""

    content: Sequence[Text | Reasoning | ToolCall]
    stop_reason: StopReason
    usage: Usage
    api: str = ""
    provider: str = ""
    model: str = ""
    error_message: str | None = None
    replay: Any = None

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.content if isinstance(part, ToolCall)]

    @property
    def is_empty(self) -> bool:
        """Whether it has neither text nor a call."""
        return not any(
            isinstance(part, ToolCall) or (type(part) is Text and part.text.strip()) for part in self.content
        )


class ToolMessage(_Message, frozen=True, tag="tool"):
    """The result of one call. `details` is for frontends and hooks; the model never sees it."""

    call_id: str
    tool_name: str
    content: Sequence[Content]
    is_error: bool = False
    details: Any = None
    terminate: bool = False


class CustomMessage(_Message, frozen=True, tag="custom"):
    """A message of the application's own type. The model reads `content`, if there is any, as the user's."""

    custom_type: str
    content: Sequence[Content] = ()
    details: Any = None


ModelMessage = UserMessage | AssistantMessage | ToolMessage
Message = UserMessage | AssistantMessage | ToolMessage | CustomMessage


def text_of(content: Iterable[object]) -> str:
    return "".join([part.text for part in content if isinstance(part, Text)])


def image_type(data: bytes) -> str | None:
    """The media type by the magic bytes, for the formats that providers take."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((media_type for magic, media_type in _MAGIC_BYTES.items() if data.startswith(magic)), None)
