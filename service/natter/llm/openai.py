"""Requests in OpenAI's chat-completions format."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from natter.agent.messages import (
    AssistantMessage,
    Content,
    Image,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
    text_of,
)
from natter.agent.model import ModelRequest, ThinkingLevel
from natter.agent.tool import Tool
from natter.llm.api import NO_TEXT, Api, acceptable_name, encode, not_blank
from natter.llm.history import CallIds
from natter.llm.offers import Limits
from natter.llm.openai_reader import CompletionReader
from natter.llm.settings import ModelSettings

# Gemini refuses a call that it did not sign, unless it carries this documented stand-in.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_XHIGH_PROVIDERS = ("openai", "azure", "openrouter")
_LACKS_MINIMAL = re.compile(r"gpt-(5\.\d|[6-9])")
# Mistral's models refuse a user message straight after a tool's result, whoever serves them.
_MISTRAL_MODEL = re.compile(r"(mi|mini|magi|dev|code)stral|[mp]ixtral", re.IGNORECASE)
_RESULTS_READ = {"role": "assistant", "content": "(results received)"}


class ChatCompletions(Api):
    path = "/chat/completions"
    key_variable = "OPENAI_API_KEY"
    key_header = "Authorization"
    reader = CompletionReader

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        is_mistral = self.dialect.name == "mistral" or _MISTRAL_MODEL.search(settings.model)
        self._after_results = [_RESULTS_READ] if is_mistral or settings.alternate_roles else []

    def options(self, request: ModelRequest) -> dict[str, Any]:
        settings = self.settings
        options: dict[str, Any] = {}
        if self.streams and self.dialect.asks_for_usage:
            options["stream_options"] = {"include_usage": True}
        if max_tokens := request.max_tokens or settings.max_tokens:
            options[self.dialect.max_tokens_field] = max_tokens
        if settings.temperature is not None:
            options["temperature"] = settings.temperature
        if level := request.thinking_level or settings.thinking_level:
            options |= self._thinking(level)
        if self.dialect.name == "openrouter" and settings.prompt_caching and settings.model.startswith("anthropic/"):
            options["cache_control"] = {"type": "ephemeral"}
        return options

    def _thinking(self, level: ThinkingLevel) -> dict[str, Any]:
        top = "xhigh" if self.dialect.name in _XHIGH_PROVIDERS else "high"
        bottom = "minimal" if self.dialect.name in (*_XHIGH_PROVIDERS, "gemini") else "low"
        if _LACKS_MINIMAL.match(self.settings.model):
            bottom = "low"
        effort = {"off": "none", "minimal": bottom, "xhigh": top, "max": top}.get(level, level)
        if self.dialect.name == "mistral" and level != "off":
            effort = "high"  # its only other level
        match self.settings.thinking_format or self.dialect.thinking_format:
            case "effort":
                return {"reasoning_effort": effort}
            case "openrouter":
                return {"reasoning": {"effort": effort}}
            case "switch" if level == "off":
                return {"thinking": {"type": "disabled"}}
            case "switch":
                return {"thinking": {"type": "enabled"}, "reasoning_effort": "max" if level == "max" else effort}
            case "template" if level == "off":
                return {"chat_template_kwargs": {"enable_thinking": False}}
            case "template":
                return {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": effort}}
        return {}

    def _fields(self, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _framed(self, request: ModelRequest, runs: list[bytes]) -> list[bytes]:
        if not request.system_prompt.strip():
            return runs.copy()
        return [encode({"role": "system", "content": request.system_prompt}), *runs]

    def _limits(self) -> Limits:
        return dataclasses.replace(super()._limits(), max_tools=self.dialect.max_tools)

    def _tool(self, tool: Tool) -> dict[str, Any]:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", "function": function}

    def _joins(self, previous: ModelMessage, message: ModelMessage) -> bool:
        if self._after_results and isinstance(previous, ToolMessage) and isinstance(message, UserMessage):
            return True
        if isinstance(message, AssistantMessage) or type(previous) is not type(message):
            return False
        return isinstance(message, ToolMessage) or self.settings.alternate_roles

    def _run(self, messages: Sequence[ModelMessage], ids: CallIds) -> list[dict[str, Any]]:
        first = messages[0]
        if isinstance(first, AssistantMessage):
            return [self._assistant(first, ids)]
        said = [part for message in messages if isinstance(message, UserMessage) for part in not_blank(message.content)]
        if isinstance(first, UserMessage):
            return [_user(said)]
        results, shown = _results([message for message in messages if isinstance(message, ToolMessage)], ids)
        if shown or isinstance(messages[-1], UserMessage):
            return [*results, *self._after_results, _user(shown + said)]
        return results

    def _assistant(self, message: AssistantMessage, ids: CallIds) -> dict[str, Any]:
        own, text, calls = self.author.wrote(message), text_of(message.content), message.calls
        wire: dict[str, Any] = {"role": "assistant", "content": text if text.strip() else None if calls else NO_TEXT}
        if calls:
            wire["tool_calls"] = [self._call(call, ids, own=own) for call in calls]
        wire |= self._reasoning(message, own=own)
        if own and isinstance(message.replay, dict):
            wire |= {
                key: message.replay[key] for key in ("reasoning_details", "extra_content") if key in message.replay
            }
        return wire

    def _call(self, call: ToolCall, ids: CallIds, *, own: bool) -> dict[str, Any]:
        function = {"name": acceptable_name(call.name), "arguments": encode(self._arguments(call)).decode()}
        wire = {"id": ids.of_call(call, own=own), "type": "function", "function": function}
        if own:
            return wire | call.replay if isinstance(call.replay, dict) else wire
        return wire | _UNSIGNED if self.dialect.signs_calls else wire

    def _reasoning(self, message: AssistantMessage, *, own: bool) -> dict[str, str]:
        wanted = self.dialect.send_reasoning if self.settings.send_reasoning is None else self.settings.send_reasoning
        parts = [part for part in message.content if isinstance(part, Reasoning)] if own else []
        came_as_content = any(part.replay == "reasoning_content" for part in parts)  # as from an older vLLM
        field = "reasoning_content" if came_as_content else self.dialect.reasoning_field
        if wanted:  # Those who demand the field refuse it empty.
            return {field: "".join([part.text for part in parts]) or " "}
        if wanted is None and parts and message.calls and (came_as_content or field == "reasoning"):
            return {field: "".join([part.text for part in parts])}
        return {}


def _user(content: list[Content]) -> dict[str, Any]:
    texts = [part.text for part in content if isinstance(part, Text)]
    if len(texts) == len(content):  # Every server takes a string; not all take parts.
        return {"role": "user", "content": "\n\n".join(texts) or NO_TEXT}
    return {"role": "user", "content": [_part(part) for part in content]}


def _part(part: Content) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _results(results: list[ToolMessage], ids: CallIds) -> tuple[list[dict[str, Any]], list[Content]]:
    """The tool messages, and the images, which only a user message can hold."""
    wire: list[dict[str, Any]] = []
    shown: list[Content] = []
    for result in results:
        content = not_blank(result.content)
        text = "\n".join([part.text for part in content if isinstance(part, Text)])
        if images := [part for part in content if isinstance(part, Image)]:
            shown += [Text(f"From the result of {result.tool_name}:"), *images]
        text = text or ("(see the image below)" if images else NO_TEXT)
        if result.is_error and text[:5].lower() != "error":  # The format has no flag for it.
            text = f"Error: {text}"
        wire.append({"role": "tool", "tool_call_id": ids.of(result.call_id), "content": text})
    return wire, shown
