"""Requests in the format of Anthropic's Messages API."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from natter.agent.messages import (
    AssistantMessage,
    Content,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from natter.agent.model import ModelRequest, ThinkingLevel
from natter.agent.tool import Tool
from natter.llm.anthropic_reader import MessageReader
from natter.llm.api import NO_TEXT, Api, acceptable_name, not_blank
from natter.llm.history import CallIds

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
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
