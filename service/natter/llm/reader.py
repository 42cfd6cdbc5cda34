"""Turns the body of a response, streamed or whole, into a message. Each API's subclass reads its own JSON."""

import codecs
from abc import ABC, abstractmethod
from typing import Any, Literal

import msgspec

from natter.agent.errors import ContextOverflow, ModelUnavailable
from natter.agent.messages import AssistantMessage, Reasoning, StopReason, Text, ToolCall, ToolMessage, Usage, text_of
from natter.agent.model import DeltaKind, ModelRequest
from natter.agent.text import nested_deeper_than, parse_json
from natter.llm.markup import CallFilter, find_calls
from natter.llm.prices import priced
from natter.llm.retry import FailedAttempt
from natter.llm.settings import ModelSettings, Prices
from natter.llm.signatures import ASKED, ModelIdentity
from natter.llm.tool_calls import CallAssembler

Part = Text | Reasoning | ToolCall

Ending = Literal["end_turn", "tool_use", "max_tokens", "content_filter", "failed"]

_REASONS: dict[Ending, str] = {
    "end_turn": "stop end_turn stop_sequence eos eos_token end complete completed finished done normal success",
    "tool_use": "tool_calls tool_call tool_use function_call",
    # A paused turn could go on only with the blocks of the provider's own tools, which natter does not keep.
    "max_tokens": "length max_tokens max_output_tokens model_length model_context_window_exceeded"
    " pause_turn compaction continuation",
    "content_filter": "content_filter content_filtered refusal safety sensitive guardrail_intervened error_toxic"
    " recitation language blocklist prohibited_content spii escalation"
    " image_safety image_prohibited_content image_recitation",
    "failed": "error abort aborted network_error insufficient_system_resource server_timeout schema_enforcement_failed"
    " malformed_function_call malformed_response unexpected_tool_call too_many_tool_calls missing_thought_signature",
}
_ENDINGS = {reason.replace("_", ""): ending for ending, reasons in _REASONS.items() for reason in reasons.split()}
_NO_REASON = ("", "null", "none", "unknown", "finish_reason_unspecified")
_WINDOW_FULL = ("model_context_window_exceeded", "model_length")
_LEADING = codecs.BOM_UTF8 + b" \t\r\n"

_MAX_COUNT = 1 << 40


class AnswerReader(ABC):
    """Reads one attempt. `size` is how much the model has written, and `done` that the stream has said its last."""

    def __init__(self, request: ModelRequest, settings: ModelSettings, author: ModelIdentity) -> None:
        self.size = 0
        self.done = False
        self.finish_reason = ""
        self._settings = settings
        self._asked = self._author = author
        self._tools, self._messages = request.tools, request.messages
        self._is_constrained = request.output_schema is not None
        self._calls = CallAssembler(request.tools)
        self._filter = CallFilter(request.tools)
        self._refused = False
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

    @property
    def writes_unseen(self) -> bool:
        """Whether the model may be at work with nothing to show, as when a long argument is sent only once whole."""
        return self._unsent_kind == "tool_call"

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
        if not reason and not (self.done and self.size):
            raise FailedAttempt("the model's answer broke off" if self.size else "the model sent no answer")
        ending = "content_filter" if self._refused else ending_of(reason or "stop")
        if ending is None or ending == "failed":
            unknown = "" if ending else ", which natter does not know as the end of a whole answer"
            raise FailedAttempt(f"the model stopped with the reason {reason[:100]!r}{unknown}")
        if reason in _WINDOW_FULL and not self.size:
            raise ContextOverflow("the model's context window is full")
        content = self._content(self._calls.finish(at_limit=ending == "max_tokens"))
        self._flush()
        content = self._with_written_calls(content, refused=ending == "content_filter")
        stop_reason: StopReason = ending
        if ending == "content_filter":
            content = [part for part in content if not isinstance(part, ToolCall)]
        elif any(isinstance(part, ToolCall) for part in content):
            stop_reason = "tool_use"
        elif ending == "tool_use":
            if self._tools and text_of(content).strip():  # the text only leads up to a call that was lost
                raise FailedAttempt("the model stopped to call a tool, but the server sent no call")
            stop_reason = "end_turn"
        if self._author != self._asked:
            self._replay[ASKED] = list(self._asked)
        return AssistantMessage(
            content,
            stop_reason,
            read_usage(self._usage, self._settings.prices),
            *self._author,
            self._error_message,
            self._replay or None,
        )

    def _with_written_calls(self, content: list[Part], *, refused: bool) -> list[Part]:
        """Takes calls out of the text. They count only if the server itself found none."""
        text = "".join([part.text for part in content if isinstance(part, Text)])
        is_data = self._is_constrained and text.lstrip().startswith("{")  # however much it looks like a call
        end, written = (len(text), []) if is_data else find_calls(text, self._tools)
        if isinstance(written, FailedAttempt) and self._repeats_result(text):
            end, written = len(text), []
        if written:
            content = _cut_text(content, end if text[:end].strip() else 0)
            if not (refused or any(isinstance(part, ToolCall) for part in content)):
                if isinstance(written, FailedAttempt):
                    raise written
                calls = CallAssembler(self._tools)
                for name, arguments in written:
                    calls.start(None, "", name, argument_text(arguments))
                content += calls.finish(at_limit=False)
        if unshown := self._filter.end(text[:end], len(text) - end):
            self._on_delta("text", unshown)
        return content

    def _repeats_result(self, text: str) -> bool:
        last = self._messages[-1] if self._messages else None
        return isinstance(last, ToolMessage) and text_of(last.content).strip() == text.strip()

    def _stop(self, reason: Any) -> None:
        """Notes a finish reason. A gateway's closing "stop" does not undo an earlier one that told of trouble."""
        is_whole = not self.finish_reason or ending_of(self.finish_reason) in ("end_turn", "tool_use")
        if is_whole and string(reason).lower() not in _NO_REASON:
            self.finish_reason = reason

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
        if delta and ("<" in delta or "[" in delta or not self._filter.idle) and self._unsent_kind == "text":
            delta = self._filter.feed(delta)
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


def ending_of(reason: str) -> Ending | None:
    """What a finish reason means, in any spelling, or None. Gemini puts a detail after a colon."""
    kind, _, detail = reason.lower().replace("_", "").replace("-", "").replace(" ", "").partition(":")
    return _ENDINGS.get(kind) or _ENDINGS.get(detail)


def _cut_text(content: list[Part], length: int) -> list[Part]:
    kept: list[Part] = []
    for part in content:
        if not isinstance(part, Text):
            kept.append(part)
        elif length > 0:
            kept.append(Text(part.text[:length]))
            length -= len(part.text)
    return kept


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


class EventParser:
    """Works on bytes, so lines end at CR and LF only and a character may be split across packets."""

    __slots__ = ("_after_cr", "_data", "_is_error", "_limit", "_line")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data: bytes | bytearray | None = None
        self._is_error = False
        self._after_cr = False

    def feed(self, packet: bytes) -> list[bytes]:
        """The data of each event that this packet completes. An error event comes as `{"error": "<its data>"}`."""
        if packet.startswith(b"data: ") and packet.endswith(b"\n\n") and self._is_between_events:
            # Nearly every packet is whole events of one line each, and needs no walk through its lines.
            whole = packet[6:-2].split(b"\n\ndata: ")
            if packet.count(b"\n") == 2 * len(whole) and b"\r" not in packet:
                return whole
        events = []
        data = self._data
        for line in self._lines(packet):
            if not line:
                if data is not None:
                    events.append(_as_error(data) if self._is_error else bytes(data))
                data, self._is_error = None, False
            elif data is None and line.startswith(b"data: "):
                data = line[6:]
            else:
                data = self._read_field(line, data)
        self._data = data
        if len(self._line) + len(data or b"") > self._limit:
            raise ModelUnavailable(f"the model sent an event of more than {self._limit} bytes")
        return events

    def end(self) -> list[bytes]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\r\n\r\n")

    @property
    def _is_between_events(self) -> bool:
        return self._data is None and not (self._line or self._is_error or self._after_cr)

    def _lines(self, packet: bytes) -> list[bytes]:
        if not packet:
            return []
        lines = packet.splitlines()
        if self._after_cr and packet[0] == 10:
            del lines[0]
        self._after_cr = packet[-1] == 13
        unfinished = b"" if packet[-1] in b"\r\n" else lines.pop()
        if self._line and lines:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += unfinished
        return lines

    def _read_field(self, line: bytes, data: bytes | bytearray | None) -> bytes | bytearray | None:
        name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        value = value.removeprefix(b" ")
        # llama.cpp has used `error` as the name of a field.
        if name == b"error" or (name == b"event" and value == b"error"):
            self._is_error = True
        if name not in (b"data", b"error"):
            return data
        if data is None:
            return value
        joined = data if isinstance(data, bytearray) else bytearray(data)
        joined += b"\n" + value
        return joined


def _as_error(data: bytes | bytearray) -> bytes:
    return msgspec.json.encode({"error": data.decode(errors="replace") or "no reason given"})


def read_usage(reported: dict[str, Any], prices: Prices | None) -> Usage:
    """What cannot be read counts as zero. Without prices, the cost is the provider's own figure, if it gives one."""
    if not reported:
        return Usage()
    details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details")
    fields = reported | details if isinstance(details, dict) else reported
    read = _count(fields, "cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens", "cache_read_tokens")
    written = _count(fields, "cache_write_tokens", "cache_creation_input_tokens")
    # Anthropic alone leaves the cache out of its input count.
    uncounted = _count(reported, "cache_read_input_tokens") + _count(reported, "cache_creation_input_tokens")
    prompt = _count(reported, "prompt_tokens") or _count(reported, "input_tokens", "inputTokens") + uncounted
    output = _count(reported, "completion_tokens", "output_tokens", "outputTokens")
    if prompt:  # xAI and Gemini bill reasoning as output, but count it only in the total.
        output = max(output, _count(reported, "total_tokens") - prompt)
    if prices is None:
        return Usage(prompt, output, read, written, _number(reported.get("cost")))
    return priced(Usage(prompt, output, read, written), prices)


def _count(fields: dict[str, Any], *names: str) -> int:
    for name in names:
        if (value := fields.get(name)) and (count := int(_number(value))):
            return count
    return 0


def _number(value: Any) -> float:
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    return float(value) if type(value) in (int, float) and 0 < value < _MAX_COUNT else 0.0
