"""Reads the answers of Anthropic's Messages API."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.messages import Reasoning, Text, ToolCall
from natter.agent.model import DeltaKind, ModelRequest
from natter.agent.text import cut, decode_json
from natter.llm.author import Author
from natter.llm.failures import FailedAttempt, from_answer
from natter.llm.reader import AnswerReader, Part, argument_text, objects, string
from natter.llm.settings import ModelSettings
from natter.llm.think_tags import split_whole

_BLOCK_OVERHEAD = 64
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "cost")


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
    def __init__(self, request: ModelRequest, settings: ModelSettings, author: Author) -> None:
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
