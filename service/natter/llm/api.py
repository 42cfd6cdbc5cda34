"""What the request formats of all APIs have in common. Each message of a session is encoded once."""

import hashlib
import re
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from natter.agent.messages import (
    AssistantMessage,
    Content,
    File,
    Image,
    ModelMessage,
    Text,
    ToolCall,
    UserMessage,
    files_as_text,
    has_file,
)
from natter.agent.model import ModelRequest
from natter.agent.text import plain
from natter.agent.tool import Tool
from natter.llm.reader import AnswerReader
from natter.llm.schemas import acceptable_argument
from natter.llm.settings import ModelSettings, base_url_of, dialect_of, reads_pdf
from natter.llm.signatures import ModelIdentity
from natter.llm.tool_selection import ToolLimits, ToolSelection, ToolSelector

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,35}")
_SMALL_RUN_BYTES = 8 << 10

NO_TEXT = "(empty)"

_CONTINUE = UserMessage([Text("Continue.")])
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class CallIds:
    """The ID that each call has on the wire.

    A model gets its own IDs back, as signatures and chat templates depend on them, unless it has used one twice.
    Any other call gets an ID made from natter's own.
    """

    __slots__ = ("_short", "_taken", "_wire")

    def __init__(self, *, short: bool) -> None:
        self._short = short
        self._wire: dict[str, str] = {}
        self._taken: set[str] = set()

    def of_call(self, call: ToolCall, *, own: bool) -> str:
        if own and call.provider_id and call.provider_id not in self._taken and call.id not in self._wire:
            self._wire[call.id] = call.provider_id
            self._taken.add(call.provider_id)
        return self.of(call.id)

    def of(self, call_id: str) -> str:
        if call_id in self._wire:
            return self._wire[call_id]
        if not self._short and _PORTABLE_ID.fullmatch(call_id):
            return f"call_{call_id}"
        return hashlib.sha256(call_id.encode()).hexdigest()[: 9 if self._short else 32]

    def clear(self) -> None:
        self._wire.clear()
        self._taken.clear()


class EncodedHistory:
    """Messages are encoded in runs: `joins` says which neighbours cannot be encoded apart."""

    __slots__ = ("_encode_run", "_ends", "_ids", "_joins", "_messages", "_runs")

    def __init__(
        self,
        encode_run: Callable[[Sequence[ModelMessage], CallIds], bytes],
        joins: Callable[[ModelMessage, ModelMessage], bool],
        ids: CallIds,
    ) -> None:
        self._encode_run, self._joins, self._ids = encode_run, joins, ids
        self._messages: list[ModelMessage] = []
        self._runs: list[bytes] = []
        self._ends: list[int] = []

    def encode(self, messages: list[ModelMessage]) -> list[bytes]:
        """The JSON of each run. It keeps `messages` up to the first large image, and may keep the list it returns."""
        unchanged = _common_length(self._messages, messages)
        while self._ends and (self._ends[-1] > unchanged or not self._ends_run(messages, self._ends[-1])):
            del self._ends[-1], self._runs[-1]
        if not self._ends:
            self._ids.clear()
        self._messages = messages
        start = self._ends[-1] if self._ends else 0
        with_image: tuple[int, int] | None = None
        for end in range(start + 1, len(messages) + 1):
            if self._ends_run(messages, end):
                run = self._encode_run(messages[start:end], self._ids)
                if len(run) > _SMALL_RUN_BYTES and not with_image and _has_image(messages[start:end]):
                    with_image = len(self._runs), start
                self._runs.append(run)
                self._ends.append(start := end)
        runs = self._runs
        if with_image:  # images are in memory only for the request
            count, start = with_image
            self._messages, self._runs, self._ends = messages[:start], runs[:count], self._ends[:count]
        return runs

    def _ends_run(self, messages: list[ModelMessage], end: int) -> bool:
        return end == len(messages) or not self._joins(messages[end - 1], messages[end])


def _has_image(messages: list[ModelMessage]) -> bool:
    return any(isinstance(part, Image | File) for message in messages for part in message.content)


def _common_length(old: list[ModelMessage], new: list[ModelMessage]) -> int:
    # Lists compare by identity first, so a history that only grew costs no Python step for each message.
    if new[: len(old)] == old:
        return len(old)
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a is not b and a != b), len(new))


class Api(ABC):
    """Writes requests. The same history always gives the same bytes, so that providers' prompt caches hit."""

    path: ClassVar[str]
    key_variable: ClassVar[str]
    key_header: ClassVar[str]
    headers: ClassVar[dict[str, str]] = {}
    history_field: ClassVar[bytes] = b"messages"
    reader: ClassVar[type[AnswerReader]]

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.dialect = dialect_of(settings)
        self.streams = settings.stream and settings.api != "nats"
        place = settings.subject if settings.api == "nats" else urllib.parse.urlsplit(base_url_of(settings)).hostname
        provider = place or "" if self.dialect.name == "other" else self.dialect.name
        self.author = ModelIdentity(settings.api, provider, settings.model)
        self._renames_arguments = settings.api == "anthropic" or "claude" in settings.model.lower()
        self.tool_selector = ToolSelector(settings.model, self._limits(), self._encode_tools)

    @abstractmethod
    def options(self, request: ModelRequest) -> dict[str, Any]:
        """The fields that a request can do without, should the server refuse one."""

    @abstractmethod
    def _fields(self, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
        """Any other fields but the model, the messages and the tools."""

    @abstractmethod
    def _output_format(self, schema: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        """The field that holds the answer to a schema, with what `fields` already has in it."""

    @abstractmethod
    def _tool(self, tool: Tool) -> dict[str, Any]:
        """The tool comes with its schema already adapted to the provider."""

    @abstractmethod
    def _joins(self, previous: ModelMessage, message: ModelMessage) -> bool: ...

    @abstractmethod
    def _run(self, messages: Sequence[ModelMessage], ids: CallIds) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _framed(self, request: ModelRequest, runs: list[bytes]) -> list[bytes]:
        """A new list of the encoded messages, with whatever this request alone adds to them."""

    def body(self, request: ModelRequest, options: dict[str, Any], selection: ToolSelection | None = None) -> bytes:
        """The request as JSON, with the tools of `selection`, or else all that the provider is known to take."""
        fields = {"model": self.settings.model, "stream": self.streams, **options, **self._fields(request, options)}
        fields |= self.settings.body
        if request.output_schema is not None:
            fields |= self._output_format(request.output_schema, fields)
        head = encode(fields)[:-1]
        tools = (selection or self.tool_selector.first(request)).encoded
        # The one join is the only time that a long history is copied.
        parts = self._framed(request, self._history(request))
        parts[0] = b'%s%s,"%s":[%s' % (head, tools, self.history_field, parts[0])
        parts[-1] += b"]}"
        return b",".join(parts)

    def reader_for(self, request: ModelRequest, options: dict[str, Any]) -> AnswerReader:
        """A reader for the answer to one attempt."""
        return self.reader(request, self.settings, self.author)

    def _limits(self) -> ToolLimits:
        return ToolLimits(self.dialect.schema_form, renames_arguments=self._renames_arguments)

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        """The arguments of a call in the history, under the names that the model is offered."""
        if not self._renames_arguments:
            return call.arguments
        return {acceptable_argument(name): value for name, value in call.arguments.items()}

    def _history(self, request: ModelRequest) -> list[bytes]:
        history: EncodedHistory | None = request.memo.get(self)
        if history is None:
            ids = CallIds(short=self.dialect.short_call_ids)
            history = request.memo[self] = EncodedHistory(self._encode_run, self._joins, ids)
        messages = list(request.messages)
        # Providers refuse a history that ends with the assistant, or take it as text to go on from.
        if not messages or isinstance(messages[-1], AssistantMessage):
            messages.append(_CONTINUE)
        return history.encode(messages)

    def _encode_run(self, messages: Sequence[ModelMessage], ids: CallIds) -> bytes:
        return encode(self._run([self._readable(message) for message in messages], ids))[1:-1]

    def _readable(self, message: ModelMessage) -> ModelMessage:
        if isinstance(message, AssistantMessage) or not has_file(message.content):
            return message
        return replace(message, content=files_as_text(message.content, but_pdfs=reads_pdf(self.settings)))

    def _encode_tools(self, tools: list[Tool]) -> bytes:
        return b',"tools":' + encode([self._tool(tool) for tool in tools])


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):
        return msgspec.json.encode(plain(value))


def acceptable_name(name: str) -> str:
    """For a call in the history, whose name the model may have made up."""
    return _NOT_IN_A_NAME.sub("_", name[:64]) or "unnamed"


def pdf_name(file: File) -> str:
    """OpenAI tells a file's type by its name."""
    return file.filename if file.filename.endswith(".pdf") else f"{file.filename}.pdf"


def not_blank(content: Sequence[object]) -> list[Content]:
    """The images and PDFs, and the texts that are not blank."""
    return [
        part for part in content if (isinstance(part, Text) and part.text.strip()) or isinstance(part, Image | File)
    ]
