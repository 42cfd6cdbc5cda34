"""What a conversation is made of, and how to read a history. These types are stored, so no field is removed."""

import base64
import mimetypes
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.text import plain

DEFAULT_THREAD = "default"
PERSON = "person"
"""The `api` of an assistant message that a person wrote."""
NOT_APPROVED = "The call was not approved, and was not run"
"""How the result of a denied call starts."""

MOMENT = "natter.moment"
"""The `custom_type` of a note with the time and chosen metadata. Its `details` are that metadata."""

READ_FILE = "read_attachment"
PAGE_CHARS = 10_000

WaitsFor = Literal["result", "client", "input", "helper"]
StopReason = Literal["end_turn", "tool_use", "max_tokens", "content_filter", "aborted"]
_MAGIC_BYTES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


class _Part(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    pass


class Text(_Part, frozen=True, tag="text"):
    """A piece of text in a message or a tool's result."""

    text: str


class Image(_Part, frozen=True, tag="image"):
    """A `data:` URL, or a URL that the provider fetches."""

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str | None = None) -> Self:
        """As a `data:` URL. With no `media_type`, raises `ValueError` unless it is PNG, JPEG, GIF or WebP."""
        media_type = media_type or image_type(data)
        if media_type is None:
            raise ValueError("not a PNG, JPEG, GIF or WebP image")
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")


class File(_Part, frozen=True, tag="file"):
    """A PDF, or text such as Markdown, CSV or JSON. Make one with `from_bytes` or `from_path`.

    Once natter has read it, it has an `id` and its `text`. `url` is then empty, unless it is a PDF of
    `pdf_pages` pages that a model can be given as it is.
    """

    filename: str
    url: str = ""
    text: str = ""
    id: str = ""
    pdf_pages: int = 0
    _page_count: int = 0  # in a session's memory, where `text` is only the first page

    @classmethod
    def from_bytes(cls, data: bytes, filename: str) -> Self:
        """As a `data:` URL. The bytes decide how it is read, and an image becomes an `Image`."""
        media_type = mimetypes.guess_type(filename)[0] or "application/octet-stream"
        return cls(filename, f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Under its own name, without its folder. Raises `OSError`."""
        return cls.from_bytes(Path(path).read_bytes(), Path(path).name)

    def split(self) -> list[str]:
        """The text in the pages that a model reads it in. They end with a line, unless that is very long."""
        pages, start, text = [], 0, self.text
        while len(text) - start > PAGE_CHARS:
            end = text.rfind("\n", start + PAGE_CHARS // 2, start + PAGE_CHARS) + 1 or start + PAGE_CHARS
            pages.append(text[start:end])
            start = end
        return [*pages, text[start:]]

    @property
    def is_long(self) -> bool:
        """Whether its text has more than one page."""
        return self._page_count > 1 or len(self.text) > PAGE_CHARS

    def as_text(self) -> Text:
        """What a model is shown of it: the first page, and how to get any others."""
        pages, name = self.split(), msgspec.json.encode(self.filename).decode()
        if self.url and not self.id:
            return Text(f"[The file {name} was left out: only those of senders and tools are read.]")
        shown = f"<file name={name}>\n{pages[0].rstrip()}\n</file>"
        if self.is_long:
            count = self._page_count or len(pages)
            shown += f"\n[That was page 1 of {count}. Read on or search with {READ_FILE} and the id {self.id}.]"
        return Text(shown)


class Reasoning(_Part, frozen=True, tag="reasoning"):
    """The model's thinking.

    `replay` is JSON that only the provider understands, such as a signature. It goes back unchanged.
    """

    text: str
    replay: Any = None


class ToolCall(_Part, frozen=True, tag="tool_call"):
    """The model's request to run a tool.

    `id` is natter's own and unique; `provider_id` is whatever the model called it.
    A call with a `problem`, such as arguments that were cut off, is not run: the model is told the problem.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    provider_id: str | None = None
    problem: str | None = None
    replay: Any = None


Content = Text | Image | File


class Usage(Struct, frozen=True):
    """The tokens that model calls used, and their cost.

    `input_tokens` is the whole prompt, including what was read from or written to the cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float = 0.0

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.cost + other.cost,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) - getattr(other, name) for name in self.__struct_fields__))


class _Message(Struct, frozen=True, omit_defaults=True, tag_field="role"):
    @property
    def role(self) -> str:
        """`user`, `assistant`, `tool` or `custom`."""
        return str(self.__struct_config__.tag)


class UserMessage(_Message, frozen=True, tag="user"):
    """What the sender said."""

    content: Sequence[Content]


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """What the model said. `api`, `provider` and `model` say who wrote it, and so who may be sent its `replay` data."""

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
        """The tool calls in `content`, in order."""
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
    decided_by: str | None = None
    """Who approved or denied the call."""


class CustomMessage(_Message, frozen=True, tag="custom"):
    """A message of the application's own type. The model reads `content`, if there is any, as the user's."""

    custom_type: str
    content: Sequence[Content] = ()
    details: Any = None


ModelMessage = UserMessage | AssistantMessage | ToolMessage
Message = UserMessage | AssistantMessage | ToolMessage | CustomMessage


def is_blank(content: Iterable[object]) -> bool:
    return all(isinstance(part, Text) and not part.text.strip() for part in content)


def text_of(content: Iterable[object]) -> str:
    return "".join([part.text for part in content if isinstance(part, Text)])


def size_of(part: Content) -> int:
    """In characters."""
    return len(part.text) if isinstance(part, Text) else len(part.url) + len(getattr(part, "text", ""))


def has_file(content: Iterable[object]) -> bool:
    return File in map(type, content)


def files_as_text(content: Sequence[Content], *, but_pdfs: bool = False) -> list[Content]:
    return [one.as_text() if type(one) is File and not (but_pdfs and one.pdf_pages) else one for one in content]


def image_type(data: bytes) -> str | None:
    """The media type by the magic bytes, for the formats that providers take."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((media_type for magic, media_type in _MAGIC_BYTES.items() if data.startswith(magic)), None)


M = TypeVar("M", bound=Message)


def last_batch(messages: Sequence[Message]) -> tuple[AssistantMessage | None, list[ToolMessage]]:
    """The assistant message and the results that the history ends with, if it ends that way."""
    results: list[ToolMessage] = []
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return message, results[::-1]
        if not isinstance(message, ToolMessage):
            break
        results.append(message)
    return None, []


def open_calls(messages: Sequence[Message]) -> list[ToolCall]:
    assistant, results = last_batch(messages)
    if assistant is None:
        return []
    answered = {result.call_id for result in results}
    return [call for call in assistant.calls if call.id not in answered]


def last_prompts(messages: Sequence[Message]) -> list[int]:
    """Where the messages stand that the model was given since it last finished an answer."""
    found = []
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, UserMessage) or (isinstance(message, CustomMessage) and message.custom_type != MOMENT):
            found.append(index)
        elif isinstance(message, AssistantMessage) and not message.calls and not message.is_empty:
            break
    return found[::-1]


def since_last_prompt(messages: Sequence[Message]) -> Sequence[Message]:
    """The model's messages and the results that the history ends with."""
    start = len(messages)
    while start and isinstance(messages[start - 1], AssistantMessage | ToolMessage):
        start -= 1
    return messages[start:]


def for_model(messages: Sequence[Message]) -> list[ModelMessage]:
    if CustomMessage not in map(type, messages):  # no Python step for each message of a long history
        return list(messages)  # type: ignore[arg-type]
    return [
        UserMessage(message.content) if type(message) is CustomMessage else message  # type: ignore[misc]
        for message in messages
        if type(message) is not CustomMessage or message.content
    ]


def paired(messages: Sequence[Message]) -> list[Message]:
    """Mends a history that was pruned or written by hand: each call gets its result next, and no result is alone."""
    results = {message.call_id: message for message in messages if isinstance(message, ToolMessage)}
    mended: list[Message] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            mended += [message, *(results.get(call.id) or _missing(call) for call in message.calls)]
        elif not isinstance(message, ToolMessage):
            mended.append(message)
    return mended


def _missing(call: ToolCall) -> ToolMessage:
    return ToolMessage(call.id, call.name, [Text("[The result is no longer available.]")])


def storable(message: M) -> M:
    """A copy of a message from users' code that will read back the same, or a `ValueError`."""
    try:
        fields = msgspec.to_builtins(message, enc_hook=repr, str_keys=True)
        checked: M = msgspec.convert(plain(fields), Message)
    except (TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"not a valid message: {error}") from None
    return checked


def without_replay(message: AssistantMessage) -> AssistantMessage:
    """For a message that was edited: the provider's own data may repeat the old text, and would no longer fit."""
    content = [part if isinstance(part, Text) else replace(part, replay=None) for part in message.content]
    return replace(message, content=content, api="" if message.api != PERSON else PERSON, replay=None)


def visible(message: M, show_reasoning: bool) -> M:
    """The message as frontends may see it."""
    if not isinstance(message, AssistantMessage):
        return message
    if message.replay is None and all(_is_public(part) for part in message.content):
        return message
    content = [
        part if isinstance(part, Text) else replace(part, replay=None)
        for part in message.content
        if show_reasoning or not isinstance(part, Reasoning)
    ]
    return replace(message, content=content, replay=None)


def _is_public(part: Text | Reasoning | ToolCall) -> bool:
    return isinstance(part, Text) or (isinstance(part, ToolCall) and part.replay is None)
