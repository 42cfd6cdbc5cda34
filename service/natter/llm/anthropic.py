"""Anthropic's Messages API: reads its answers and writes its requests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from natter.agent.messages import (
    AssistantMessage,
    Content,
    File,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from natter.agent.model import DeltaKind, ModelRequest, ThinkingLevel
from natter.agent.text import cut, decode_json
from natter.agent.tool import Tool
from natter.llm.api import NO_TEXT, Api, CallIds, acceptable_name, not_blank
from natter.llm.reader import AnswerReader, Part, argument_text, objects, string
from natter.llm.retry import FailedAttempt, from_answer
from natter.llm.settings import ModelSettings
from natter.llm.signatures import ModelIdentity
from natter.llm.think_tags import split_whole

_BLOCK_OVERHEAD = 64
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "cost")

_ANSWER_TOKENS = 8192
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 20_480, "max": 23_552}
_TAKES_A_BUDGET = re.compile(r"claude-3|claude-[a-z]+-4(?![-.]([6-9]|\d\d)(?!\d))")  # before 4.6
_THINKS_UNASKED = re.compile(r"claude-(fable|mythos|[a-z]+-[5-9])")
_FROM_5_5 = r"(5[-.][5-9](?!\d)|[6-9])"
_ALWAYS_THINKS = re.compile(rf"claude-(fable|mythos|opus-{_FROM_5_5})")
_OFF_IS_BETWEEN_TOOLS = re.compile(rf"claude-sonnet-{_FROM_5_5}")
_LACKS_XHIGH = re.compile(r"claude-[a-z]+-4[-.]6")
_CACHE_MARK = b',"cache_control":{"type":"ephemeral"}'
_END_OF_MESSAGE = b"}]}"


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: Any = None
    usage: Any = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


@dataclass(slots=True)
class _Block:
    kind: DeltaKind
    pieces: list[str] = field(default_factory=list)
    replay: dict[str, Any] | None = None


class MessageReader(AnswerReader):
    def __init__(self, request: ModelRequest, settings: ModelSettings, author: ModelIdentity) -> None:
        super().__init__(request, settings, author)
        self._blocks: list[_Block] = []
        self._open: dict[int, _Block] = {}
        self._writing: int | None = None

    @property
    def writes_unseen(self) -> bool:
        """Also during thinking that is not displayed, and while the provider runs a tool of its own."""
        if self._writing is None:
            return False
        block = self._open.get(self._writing)
        return block is None or block.kind == "tool_call" or (block.kind == "reasoning" and not block.pieces)

    def read_whole(self, answer: Any) -> None:
        message = next(iter(objects(answer)), {})
        if message.get("error"):
            raise from_answer(self._opaque(message["error"]))
        if "content" not in message:
            raise FailedAttempt("the model's answer is not a message")
        content = message["content"]
        for index, block in enumerate([{"type": "text", "text": content}] if string(content) else objects(content)):
            self._start_block(index, block)
        self._read_usage(message.get("usage"))
        self._read_stop(message.get("stop_reason"), message.get("stop_details"))
        self.finish_reason = self.finish_reason or "end_turn"

    def _read_event(self, data: bytes) -> None:
        event = decode_json(data, _EVENT)
        if event.error:
            raise from_answer(self._opaque(event.error))
        match event.type:
            case "content_block_delta" if event.delta:
                self._read_delta(event.index, event.delta)
            case "content_block_start" if event.content_block:
                self._start_block(event.index, event.content_block)
                self._writing = event.index
            case "content_block_stop":
                self._writing = None
            case "message_start" if isinstance(event.message, dict):
                self._read_usage(event.message.get("usage"))
            case "message_delta":
                self._read_usage(event.usage)
                if event.delta:
                    self._read_stop(event.delta.stop_reason, event.delta.stop_details)
            case "message_stop":
                self.done = True

    def _read_stop(self, reason: Any, details: Any) -> None:
        self._stop(reason)
        if reason == "refusal" and isinstance(details, dict):
            self._error_message = cut(string(details.get("explanation") or details.get("category")), 2000) or None

    def _start_block(self, index: int, block: dict[str, Any]) -> None:
        """Blocks of other types, such as those of tools that the provider runs itself, are left out."""
        self._open.pop(index, None)
        match block.get("type"):
            case "text":
                self._add(index, _Block("text"), string(block.get("text")))
            case "thinking":
                self._add(index, _Block("reasoning"), string(block.get("thinking")))
                self._sign(self._open[index], string(block.get("signature")))
            case "redacted_thinking":
                self._add(index, _Block("reasoning", replay=self._opaque(block)), "")
            case "tool_use":
                arguments = argument_text(block.get("input") or None)
                call_id, name = string(block.get("id")), string(block.get("name"))
                self._calls.start(index, call_id, name, arguments)
                self.size += len(call_id)
                self._add(index, _Block("tool_call"), arguments)

    def _add(self, index: int, block: _Block, text: str) -> None:
        self._open[index] = block
        self._blocks.append(block)
        self.size += _BLOCK_OVERHEAD
        self._write(block, text)

    def _read_delta(self, index: int, delta: _Delta) -> None:
        block = self._open.get(index)
        if block is None:
            return
        if block.kind == "text":
            self._write(block, delta.text)
        elif block.kind == "reasoning":
            self._write(block, delta.thinking)
            self._sign(block, delta.signature)
        elif delta.partial_json:
            self._calls.add(index, "", "", delta.partial_json)
            self._emit("tool_call", delta.partial_json)

    def _write(self, block: _Block, piece: str | None) -> None:
        if piece:
            block.pieces.append(piece)
            self._emit(block.kind, piece)

    def _sign(self, block: _Block, signature: str | None) -> None:
        if signature:
            self.size += len(signature)
            block.replay = {"signature": (block.replay or {}).get("signature", "") + signature}

    def _read_usage(self, usage: Any) -> None:
        if isinstance(usage, dict):
            self._usage |= {name: usage[name] for name in _COUNTS if usage.get(name)}

    def _content(self, calls: list[ToolCall]) -> list[Part]:
        """The order is kept, as the API refuses thinking blocks that were moved."""
        content: list[Part] = []
        unplaced = iter(calls)
        for block in self._blocks:
            text = "".join(block.pieces)
            if block.kind == "text" and not content and self._asked.provider != "anthropic":
                reasoning, text = split_whole(text)  # an open model on a server that does not parse its reasoning
                content += [Reasoning(reasoning)] if reasoning.strip() else []
            if block.kind == "text" and text:
                content.append(Text(text))
            elif block.kind == "reasoning" and (text or block.replay):
                content.append(Reasoning(text, block.replay))
            elif block.kind == "tool_call":
                content.append(next(unplaced))
        return [*content, *unplaced]


class Messages(Api):
    path = "/messages"
    key_variable = "ANTHROPIC_API_KEY"
    key_header = "x-api-key"
    headers: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}
    reader = MessageReader

    def options(self, request: ModelRequest) -> dict[str, Any]:
        level = request.thinking_level or self.settings.thinking_level
        if level and level != "off" and (thinking := self._thinking(level, request)):
            return thinking  # which rules out a temperature
        options: dict[str, Any] = {}
        if level == "off" and self.settings.thinking_format != "none":
            options |= self._least_thinking()
        if self.settings.temperature is not None:
            options["temperature"] = self.settings.temperature
        return options

    def _least_thinking(self) -> dict[str, Any]:
        if _ALWAYS_THINKS.search(self.settings.model):
            return {"output_config": {"effort": "low"}}
        kind = "between_tools" if _OFF_IS_BETWEEN_TOOLS.search(self.settings.model) else "disabled"
        return {"thinking": {"type": kind}}

    def _thinking(self, level: ThinkingLevel, request: ModelRequest) -> dict[str, Any]:
        default = "budget" if _TAKES_A_BUDGET.search(self.settings.model) else "adaptive"
        match self.settings.thinking_format or default:
            case "adaptive":
                effort = "low" if level == "minimal" else level
                if effort == "xhigh" and _LACKS_XHIGH.search(self.settings.model):
                    effort = "high"
                # Newer models send only signatures unless a summary is asked for.
                return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
            case "budget" if self._turn_began_thinking(request.messages):
                return {"thinking": {"type": "enabled", "budget_tokens": _BUDGETS[level]}}
        return {}

    def _turn_began_thinking(self, messages: Sequence[ModelMessage]) -> bool:
        """Thinking with a budget cannot be turned on among the tool calls of a turn, such as another model's."""
        opening = None
        for message in reversed(messages):
            if isinstance(message, AssistantMessage):
                if not message.calls:
                    break
                opening = message
            elif opening and isinstance(message, UserMessage):
                break
        return opening is None or (self.author.wrote(opening) and any(map(_is_signed, opening.content)))

    def _room_to_think(self, request: ModelRequest, options: dict[str, Any]) -> int:
        """The API's limit covers thinking too; natter's is for the answer alone."""
        match (options | self.settings.body).get("thinking"):
            case {"budget_tokens": int(budget)}:
                return budget
            case {"type": "disabled" | "between_tools"}:
                return 0
            case {"type": _}:
                level = request.thinking_level or self.settings.thinking_level
                return _BUDGETS.get(level or "", _BUDGETS["high"])
        return _BUDGETS["high"] if _THINKS_UNASKED.search(self.settings.model) else 0  # the default effort

    def _fields(self, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
        room = self._room_to_think(request, options)
        fields: dict[str, Any] = {
            "max_tokens": (request.max_tokens or self.settings.max_tokens or _ANSWER_TOKENS) + room
        }
        if request.system_prompt.strip():
            mark = {"cache_control": {"type": "ephemeral"}} if self.settings.prompt_caching else {}
            fields["system"] = [{"type": "text", "text": request.system_prompt, **mark}]
        return fields

    def _framed(self, request: ModelRequest, runs: list[bytes]) -> list[bytes]:
        """Marks the last two user turns: one is where this prompt is cached, the other where the last one was."""
        framed = runs.copy()
        if self.settings.prompt_caching:
            for index in (-1, -3) if len(runs) > 2 else (-1,):
                framed[index] = runs[index].removesuffix(_END_OF_MESSAGE) + _CACHE_MARK + _END_OF_MESSAGE
        return framed

    def _output_format(self, schema: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        output_format = {"type": "json_schema", "schema": schema}
        return {"output_config": (fields.get("output_config") or {}) | {"format": output_format}}

    def _tool(self, tool: Tool) -> dict[str, Any]:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def _joins(self, previous: ModelMessage, message: ModelMessage) -> bool:
        return isinstance(previous, AssistantMessage) == isinstance(message, AssistantMessage)

    def _run(self, messages: Sequence[ModelMessage], ids: CallIds) -> list[dict[str, Any]]:
        blocks: list[dict[str, Any]] = []
        for message in messages:
            if isinstance(message, AssistantMessage):
                blocks += self._assistant(message, ids)
            elif isinstance(message, ToolMessage):
                blocks.append(_result(message, ids))
            else:
                blocks += _blocks(message.content)
        return [{"role": "assistant" if isinstance(messages[0], AssistantMessage) else "user", "content": blocks}]

    def _assistant(self, message: AssistantMessage, ids: CallIds) -> list[dict[str, Any]]:
        own = self.author.wrote(message)
        blocks: list[dict[str, Any]] = []
        for part in message.content:
            if isinstance(part, ToolCall):
                call = {"type": "tool_use", "id": ids.of_call(part, own=own), "name": acceptable_name(part.name)}
                blocks.append(call | {"input": self._arguments(part)})
            elif isinstance(part, Text):
                blocks += [_block(part)] if part.text.strip() else []
            elif own and _is_signed(part):
                redacted = part.replay.get("type") == "redacted_thinking"
                blocks.append(part.replay if redacted else {"type": "thinking", "thinking": part.text, **part.replay})
        if not blocks or blocks[-1]["type"] not in ("text", "tool_use"):
            blocks.append(_block(Text(NO_TEXT)))
        return blocks


def _is_signed(part: object) -> bool:
    return isinstance(part, Reasoning) and isinstance(part.replay, dict)


def _result(message: ToolMessage, ids: CallIds) -> dict[str, Any]:
    content, is_error = message.content, message.is_error
    if is_error and not all(isinstance(part, Text) for part in content):  # The API refuses the flag beside an image.
        content, is_error = [Text("Error:"), *content], False
    result = {"type": "tool_result", "tool_use_id": ids.of(message.call_id), "is_error": is_error}
    return result | {"content": _blocks(content)}


def _blocks(content: Sequence[Content]) -> list[dict[str, Any]]:
    return [_block(part) for part in not_blank(content) or [Text(NO_TEXT)]]


def _block(part: Content) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if not part.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": part.url}}
    header, _, data = part.url.partition(",")
    media_type = header.removeprefix("data:").partition(";")[0]
    source = {"type": "base64", "media_type": media_type, "data": data}
    if isinstance(part, File):
        return {"type": "document", "title": part.filename, "source": source}
    return {"type": "image", "source": source}
