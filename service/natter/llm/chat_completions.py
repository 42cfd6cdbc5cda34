"""Chat completions: reads answers in every shape that servers and users' functions give them, and writes requests."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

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
    has_file,
    text_of,
)
from natter.agent.model import DeltaKind, ModelRequest, ThinkingLevel
from natter.agent.text import cut, parse_json
from natter.agent.tool import Tool
from natter.llm.api import NO_TEXT, Api, CallIds, acceptable_name, encode, not_blank, pdf_name
from natter.llm.reader import AnswerReader, Part, argument_text, ending_of, objects, string
from natter.llm.retry import FailedAttempt, from_answer
from natter.llm.settings import ModelSettings
from natter.llm.signatures import ModelIdentity
from natter.llm.think_tags import ThinkTags, split_unopened
from natter.llm.tool_selection import ToolLimits

# Gemini refuses a call that it did not sign, unless it carries this documented stand-in.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_XHIGH_PROVIDERS = ("openai", "azure", "openrouter")
_LACKS_MINIMAL = re.compile(r"gpt-(5\.\d|[6-9])")
# Mistral's models refuse a user message straight after a tool's result, whoever serves them.
_MISTRAL_MODEL = re.compile(r"(mi|mini|magi|dev|code)stral|[mp]ixtral", re.IGNORECASE)
_RESULTS_READ = {"role": "assistant", "content": "(results received)"}


class _Message(Struct, gc=False):
    """A message or a delta of one. Servers disagree on the type of every field."""

    content: Any = None
    tool_calls: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    reasoning_details: Any = None
    extra_content: Any = None
    function_call: Any = None
    refusal: Any = None


class _Choice(Struct, gc=False):
    delta: _Message
    finish_reason: str | None = None
    native_finish_reason: Any = None
    usage: None = None
    error: None = None
    message: None = None


class _Chunk(Struct, gc=False):
    """The usual chunk. One that does not fit, such as one with an error, takes the slow path."""

    choices: tuple[_Choice]
    usage: dict[str, Any] | None = None
    error: None = None
    x_groq: None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_NO_OPEN_MODELS = ("openai", "anthropic", "gemini")
_MESSAGE_FIELDS = frozenset(_Message.__struct_fields__)


class CompletionReader(AnswerReader):
    def __init__(self, request: ModelRequest, settings: ModelSettings, author: ModelIdentity) -> None:
        super().__init__(request, settings, author)
        self._written: dict[DeltaKind, list[str]] = {"text": [], "reasoning": []}
        self._reasoning_field: str | None = None
        self._tags = ThinkTags(settings.model)

    def read_whole(self, answer: Any) -> None:
        if isinstance(answer, str):
            answer = {"content": answer}
        elif isinstance(answer, list) and not any("type" in block for block in objects(answer)):
            answer = next(iter(objects(answer)), None)
        elif isinstance(answer, list):
            answer = {"content": answer}
        if not isinstance(answer, dict):
            raise FailedAttempt("the model's answer is not a message")
        self._error_message = cut(string(answer.get("error_message")), 2000) or None
        self._author = ModelIdentity(*(string(answer.get(k))[:200] or v for k, v in self._asked._asdict().items()))
        found = self._read_leniently(answer, whole=True)
        self._flush()
        if self._error_message and (not self.size or self.finish_reason == "error"):
            raise from_answer(self._error_message)
        if found:
            self.finish_reason = self.finish_reason or "stop"

    def _read_event(self, data: bytes) -> None:
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if data == b"[DONE]":
                self.done = True
                return
            for odd_chunk in objects(parse_json(data)):
                self._read_leniently(odd_chunk, whole=False)
            return
        choice = chunk.choices[0]
        text = choice.delta.content
        if text and type(text) is str and self._tags.passed and choice.delta == _Message(text):
            self._written["text"].append(text)  # the next word and nothing else, as in most chunks
            self._emit("text", text)
        else:
            self._read_message(choice.delta, whole=False)
        if choice.finish_reason:
            self._read_reasons(choice.finish_reason, choice.native_finish_reason)
        if chunk.usage:
            self._usage = chunk.usage

    def _read_leniently(self, answer: dict[str, Any], *, whole: bool) -> bool:
        """Says whether there was a message in it."""
        choice = next(iter(objects(answer.get("choices"))), answer)
        if error := answer.get("error") or choice.get("error") or (answer.get("object") == "error" and answer):
            raise from_answer(self._opaque(error))
        for holder in (*objects(answer.get("x_groq")), choice, answer):
            if isinstance(usage := holder.get("usage"), dict) and usage:
                self._usage = usage
        self._read_reasons(choice.get("finish_reason") or choice.get("stop_reason"), choice.get("native_finish_reason"))
        if isinstance(delta := choice.get("delta"), dict):
            self._read_message(msgspec.convert(delta, _Message), whole=False)
            return True
        message = choice["message"] if isinstance(choice.get("message"), dict) else choice
        # A stream may end by repeating itself as a whole message.
        if self.size or self._unsent or _MESSAGE_FIELDS.isdisjoint(message):
            return False
        self._read_message(msgspec.convert(message, _Message), whole=True)
        return True

    def _read_reasons(self, reason: Any, native: Any) -> None:
        """OpenRouter gives the provider's own reason too, and may call a failure "stop"."""
        if native and ending_of(string(native)) in ("max_tokens", "content_filter", "failed"):
            self._stop(native)
        self._stop(reason)

    def _read_message(self, message: _Message, *, whole: bool) -> None:
        if reasoning := message.reasoning_content or message.reasoning or message.reasoning_text:
            self._reasoning_field = "reasoning_content" if message.reasoning_content else None
            self._write("reasoning", string(reasoning))
        if message.reasoning_details:
            self._read_details(message.reasoning_details, already_shown=bool(reasoning))
        if message.extra_content:
            self._replay["extra_content"] = self._opaque(message.extra_content)
        calls = message.tool_calls or message.function_call
        if calls:
            calls = [call for call in objects(calls) if not (whole and _is_blank(call))]
        if string(message.refusal).strip():
            self._refused = True
        if content := message.content or message.refusal:
            if isinstance(content, str):
                self._read_text(content)
            else:
                in_blocks = self._read_blocks(content)
                calls = calls or in_blocks
        for call in calls or ():
            self._read_call(call, whole=whole)

    def _read_blocks(self, blocks: Any) -> list[dict[str, Any]]:
        """Returns the calls among them."""
        calls = []
        for block in objects(blocks):
            match block.get("type"):
                case "text" | "output_text" | "refusal" as kind:
                    self._refused |= kind == "refusal"
                    self._read_text(string(block.get("text") or block.get("refusal")))
                case "reasoning" | "thinking" as kind:
                    thought = block.get("text") or block.get(kind)
                    nested = "".join([string(part.get("text")) for part in objects(thought)])  # Mistral's
                    self._write("reasoning", string(thought) or nested)
                case "tool_calls":
                    calls += objects(block.get("tool_calls"))
                case "tool_call" | "tool_use":
                    calls.append(block)
        return calls

    def _read_call(self, call: dict[str, Any], *, whole: bool) -> None:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        call_id, name = call.get("id"), string(function.get("name"))
        call_id = str(call_id) if type(call_id) is int else string(call_id)
        arguments = argument_text(function.get("arguments", function.get("input")))
        replay = {"extra_content": self._opaque(call["extra_content"])} if call.get("extra_content") else None
        index = call["index"] if type(call.get("index")) is int else None
        (self._calls.start if whole else self._calls.add)(index, call_id, name, arguments, replay)
        self.size += len(call_id) + len(name)
        if name or arguments:
            self._emit("tool_call", arguments)

    def _read_details(self, details: Any, *, already_shown: bool) -> None:
        """OpenRouter streams each block of reasoning in pieces, and wants it back whole."""
        blocks = self._replay.setdefault("reasoning_details", [])
        for detail in objects(details):
            key = "summary" if detail.get("type") == "reasoning.summary" else "text"
            piece, last = string(detail.get(key)), blocks[-1] if blocks else None
            if last and _continues(last, detail):
                last |= {k: self._opaque(v) for k, v in detail.items() if v and k != key and last.get(k) != v}
                last[key] = string(last.get(key)) + piece
                self.size += len(piece)
            else:
                blocks.append(self._opaque(detail))
            if not already_shown:
                self._write("reasoning", piece)

    def _read_text(self, text: str) -> None:
        if self._tags.passed:
            self._write("text", text)
        else:
            if self._written["reasoning"]:
                self._tags.reasoning_came_apart()
            waiting = self._tags.waiting
            for kind, piece in self._tags.feed(text):
                self._write(kind, piece)
            self.size += self._tags.waiting - waiting

    def _write(self, kind: DeltaKind, piece: str) -> None:
        if piece:
            self._written[kind].append(piece)
            self._emit(kind, piece)

    def _content(self, calls: list[ToolCall]) -> list[Part]:
        self.size -= self._tags.waiting
        self._write(*self._tags.end(cut_off=ending_of(self.finish_reason) == "max_tokens"))
        reasoning, text = "".join(self._written["reasoning"]), "".join(self._written["text"])
        if not (reasoning or self._tags.thought or self._asked.provider in _NO_OPEN_MODELS):
            reasoning, text = split_unopened(text)
        content: list[Part] = [Reasoning(reasoning, self._reasoning_field)] if reasoning.strip() else []
        return [*content, Text(text), *calls] if text else [*content, *calls]


def _is_blank(call: dict[str, Any]) -> bool:
    """Some servers fill every field of an answer, and so send an empty call with plain text."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    return not function.get("name") and function.get("arguments", function.get("input")) in (None, "", "{}", {})


def _continues(block: dict[str, Any], detail: dict[str, Any]) -> bool:
    same = all(block.get(key) == detail.get(key) for key in ("type", "index"))
    return same and detail.get("type") in ("reasoning.text", "reasoning.summary") and not block.get("signature")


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

    def _limits(self) -> ToolLimits:
        return dataclasses.replace(super()._limits(), max_tools=self.dialect.max_tools)

    def _output_format(self, schema: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        named = {"name": "answer", "strict": True, "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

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
            wire |= {k: message.replay[k] for k in ("reasoning_details", "extra_content") if k in message.replay}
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
    if isinstance(part, File):
        return {"type": "file", "file": {"filename": pdf_name(part), "file_data": part.url}}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _results(results: list[ToolMessage], ids: CallIds) -> tuple[list[dict[str, Any]], list[Content]]:
    """The tool messages, and the images and PDFs, which only a user message can hold."""
    wire: list[dict[str, Any]] = []
    shown: list[Content] = []
    for result in results:
        content = not_blank(result.content)
        text = "\n".join([part.text for part in content if isinstance(part, Text)])
        if images := [part for part in content if not isinstance(part, Text)]:
            shown += [Text(f"From the result of {result.tool_name}:"), *images]
        text = text or (f"(see the {'file' if has_file(images) else 'image'} below)" if images else NO_TEXT)
        if result.is_error and text[:5].lower() != "error":  # The format has no flag for it.
            text = f"Error: {text}"
        wire.append({"role": "tool", "tool_call_id": ids.of(result.call_id), "content": text})
    return wire, shown
