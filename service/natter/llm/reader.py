"""Turns the body of a response, streamed or whole, into a message. Each API's subclass reads its own JSON."""

import codecs
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from natter.agent.errors import ContextOverflow, ModelUnavailable
from natter.agent.messages import AssistantMessage, Reasoning, StopReason, Text, ToolCall
from natter.agent.model import DeltaKind, ModelRequest
from natter.agent.text import nested_deeper_than, parse_json
from natter.llm.author import ASKED, Author
from natter.llm.calls import CallAssembler
from natter.llm.failures import FailedAttempt
from natter.llm.settings import ModelSettings
from natter.llm.sse import EventParser
from natter.llm.usage import read_usage

Part = Text | Reasoning | ToolCall

_STOP_REASONS: dict[str, StopReason] = {
    "length": "max_tokens",
    "max_tokens": "max_tokens",
    "model_length": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "content_filter": "content_filter",
    "refusal": "content_filter",
    "safety": "content_filter",
    "sensitive": "content_filter",
}
_FAILED = ("error", "abort", "network_error", "insufficient_system_resource", "malformed_function_call")
_LEADING = codecs.BOM_UTF8 + b" \t\r\n"


class AnswerReader(ABC):
    """Reads one attempt. `size` is how much the model has written, and `done` that the stream has said its last."""

    def __init__(self, request: ModelRequest, settings: ModelSettings, author: Author) -> None:
        self.size = 0
        self.done = False
        self.finish_reason = ""
        self._settings = settings
        self._asked = self._author = author
        self._calls = CallAssembler(request.tools)
        self._usage: dict[str, Any] = {}
        self._replay: dict[str, Any] = {}
        self._error_message: str | None = None
        self._on_delta = request.on_delta
        self._unsent: list[str] = []
        self._unsent_kind: DeltaKind = "text"
        self._events: EventParser | None = None
        self._body = bytearray()

    @abstractmethod
    def read_whole(self, answer: Any) -> None:
        """Takes an answer that came in one piece, as decoded JSON."""

    @abstractmethod
    def _read_event(self, data: bytes) -> None:
        """Raises `msgspec.DecodeError`, having read nothing, if the data is not JSON."""

    @abstractmethod
    def _content(self, calls: list[ToolCall]) -> list[Part]:
        """All that was written, with the calls in their places."""

    def feed(self, packet: bytes) -> None:
        if self._events is None:
            # The first byte tells a stream from plain JSON more reliably than the content type does.
            start = b"{" if self._body else packet.lstrip(_LEADING)[:1]
            if start in b"{[":
                self._body += packet if self._body else packet.lstrip(_LEADING)
                self._check_size(len(self._body))
                return
            self._events = EventParser(self._settings.max_answer_bytes)
        self._read_events(self._events.feed(packet))

    def finish(self) -> AssistantMessage:
        """The message, or `FailedAttempt` if what came is not a whole answer."""
        self._read_rest()
        reason = self.finish_reason.lower()
        if reason in _FAILED:
            raise FailedAttempt(f"the model stopped with the reason {reason!r}")
        if not reason and not (self.done and self.size):
            raise FailedAttempt("the model's answer broke off" if self.size else "the model sent no answer")
        if reason == "model_context_window_exceeded" and not self.size:
            raise ContextOverflow("the model's context window is full")
        stop_reason = _STOP_REASONS.get(reason)
        calls = self._calls.finish(at_limit=stop_reason == "max_tokens")
        content = self._content(calls)
        self._flush()
        if self._author != self._asked:
            self._replay[ASKED] = list(self._asked)
        return AssistantMessage(
            content,
            "tool_use" if calls else stop_reason or "end_turn",
            read_usage(self._usage, self._settings.prices),
            *self._author,
            self._error_message,
            self._replay or None,
        )

    def _read_rest(self) -> None:
        if self._events and not self.done:
            try:
                self._read_events(self._events.end())
            except FailedAttempt:
                if not self.finish_reason:  # otherwise only the usage was lost
                    raise
        elif self._body:
            try:
                answer = parse_json(bytes(self._body))
            except msgspec.DecodeError:
                self._read_lines(bytes(self._body))
            else:
                self.read_whole(answer)

    def _read_events(self, events: list[bytes]) -> None:
        for data in events:
            if self.done:
                break
            try:
                self._read_event(data)
            except msgspec.DecodeError:
                self._read_lines(data)
        self._flush()

    def _read_lines(self, data: bytes) -> None:
        """Reads what is not one JSON value: the end marker, a keep-alive word, or events with no blank line between."""
        for line in map(bytes.strip, data.splitlines()):
            if line == b"[DONE]":
                self.done = True
            elif line.startswith((b"{", b"[")):
                try:
                    self._read_event(line)
                except msgspec.DecodeError:
                    raise FailedAttempt("the model sent broken JSON") from None

    def _emit(self, kind: DeltaKind, delta: str) -> None:
        """Deltas that arrive in one packet are passed on as one."""
        if kind != self._unsent_kind:
            self._flush()
            self._unsent_kind = kind
        self._unsent.append(delta)

    def _flush(self) -> None:
        delta = "".join(self._unsent)
        self._unsent.clear()
        self.size += len(delta)
        self._check_size(self.size)
        if delta:
            self._on_delta(self._unsent_kind, delta)

    def _opaque(self, value: Any) -> Any:
        """Admits JSON that is stored only to be sent back."""
        if nested_deeper_than(value, 32):
            raise FailedAttempt("the model sent JSON that is nested too deeply")
        self.size += len(msgspec.json.encode(value))
        return value

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_answer_bytes:
            raise ModelUnavailable(f"the model's answer is over max_answer_bytes ({self._settings.max_answer_bytes})")


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in a list, or the one object that stands in place of a list."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def argument_text(arguments: Any) -> str:
    """Arguments as they would have been streamed."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    if nested_deeper_than(arguments, 200):
        raise FailedAttempt("the model sent JSON that is nested too deeply")
    return msgspec.json.encode(arguments).decode()
