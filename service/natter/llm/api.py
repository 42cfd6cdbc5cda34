"""What the request formats of all APIs have in common."""

import re
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from natter.agent.messages import AssistantMessage, Content, Image, ModelMessage, Text, ToolCall, UserMessage
from natter.agent.model import ModelRequest
from natter.agent.text import plain
from natter.agent.tool import Tool
from natter.llm.author import Author
from natter.llm.dialects import base_url_of, dialect_of
from natter.llm.history import CallIds, EncodedHistory
from natter.llm.offers import Limits, Offer, Offers
from natter.llm.reader import AnswerReader
from natter.llm.schemas import acceptable_argument
from natter.llm.settings import ModelSettings

NO_TEXT = "(empty)"

_CONTINUE = UserMessage([Text("Continue.")])
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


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
        self.author = Author(settings.api, provider, settings.model)
        self._renames_arguments = settings.api == "anthropic" or "claude" in settings.model.lower()
        self.offers = Offers(settings.model, self._limits(), self._encode_tools)

    @abstractmethod
    def options(self, request: ModelRequest) -> dict[str, Any]:
        """The fields that a request can do without, should the server refuse one."""

    @abstractmethod
    def _fields(self, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
        """Any other fields but the model, the messages and the tools."""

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

    def body(self, request: ModelRequest, options: dict[str, Any], offer: Offer | None = None) -> bytes:
        """The request as JSON, with the tools of `offer`, or else all that the provider is known to take."""
        fields = {"model": self.settings.model, "stream": self.streams, **options, **self._fields(request, options)}
        head = encode(fields | self.settings.body)[:-1]
        tools = (offer or self.offers.first(request)).encoded
        # The one join is the only time that a long history is copied.
        parts = self._framed(request, self._history(request))
        parts[0] = b'%s%s,"%s":[%s' % (head, tools, self.history_field, parts[0])
        parts[-1] += b"]}"
        return b",".join(parts)

    def _limits(self) -> Limits:
        return Limits(self.dialect.schema_form, renames_arguments=self._renames_arguments)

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
        return encode(self._run(messages, ids))[1:-1]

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


def not_blank(content: Sequence[object]) -> list[Content]:
    """The images, and the texts that are not blank."""
    return [part for part in content if (isinstance(part, Text) and part.text.strip()) or isinstance(part, Image)]
