"""Requests in the format of OpenAI's Responses API. The server stores nothing: each carries the whole history."""

import hashlib
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

import msgspec

from natter.agent.messages import AssistantMessage, Content, File, ModelMessage, Reasoning, Text, ToolCall, ToolMessage
from natter.agent.model import ModelRequest, ThinkingLevel
from natter.agent.tool import Tool
from natter.llm.api import NO_TEXT, Api, CallIds, acceptable_name, encode, not_blank, pdf_name
from natter.llm.responses.reader import BREAK, TEXTS, ResponseReader
from natter.llm.settings import ModelSettings, base_url_of, dialect_of
from natter.llm.tool_selection import ToolSelection

_GPT = re.compile(r"\bgpt-(\d)(?:\.(\d+))?(?!\d)")
_REASONS = re.compile(r"\b(gpt-[5-9]|gpt-oss|o\d\b)")
_NEVER_REASONS = re.compile(r"\b(gpt-[34]|chatgpt)|-chat\b")
_AZURE_PATH = re.compile(r"(.*/openai)(?:/deployments/([^/]+)(?:/chat/completions)?)?/?")
_ROOM_TO_REASON = {"low": 4096, "medium": 8192, "high": 25_000, "xhigh": 32_768, "max": 49_152}
_LEAST_OUTPUT_TOKENS = 16


class Responses(Api):
    """An option with a dot in its name is a field of `reasoning`, so that a server can refuse each by itself."""

    path = "/responses"
    key_variable = "OPENAI_API_KEY"
    key_header = "Authorization"
    history_field = b"input"
    reader = ResponseReader

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._at_openai = self.dialect.name in ("openai", "azure")
        self._may_reason = not _NEVER_REASONS.search(settings.model)
        # An Azure deployment has any name that its owner likes.
        self._reasons_unasked = self._may_reason and bool(self._at_openai or _REASONS.search(settings.model))

    def options(self, request: ModelRequest) -> dict[str, Any]:
        settings = self.settings
        options = self._thinking(request.thinking_level or settings.thinking_level)
        if self._may_reason and settings.send_reasoning is not False:
            options["include"] = ["reasoning.encrypted_content"]
        if max_tokens := request.max_tokens or settings.max_tokens:
            options["max_output_tokens"] = max_tokens
        if settings.temperature is not None:
            options["temperature"] = settings.temperature
        if self._at_openai and settings.prompt_caching:
            options["prompt_cache_key"] = _cache_key(request)
        elif self._at_openai:
            options["prompt_cache_options"] = {"mode": "explicit"}  # with no breakpoint, nothing is cached
        return options

    def _thinking(self, level: ThinkingLevel | None) -> dict[str, Any]:
        thinking_format = self.settings.thinking_format or self.dialect.thinking_format
        options: dict[str, Any] = {}
        if thinking_format == "none":
            return options
        if level and thinking_format == "template":
            options["chat_template_kwargs"] = {"enable_thinking": level != "off"}
        if level and (level != "off" or thinking_format != "template"):
            options["reasoning.effort"] = self._effort(level)
        if level != "off" and (level or self._reasons_unasked):
            options["reasoning.summary"] = "auto"
        return options

    def _effort(self, level: ThinkingLevel) -> str:
        version = _gpt_version(self.settings.model) or ((5, 6) if self._at_openai else (0, 0))
        top = "max" if version >= (5, 6) else "xhigh" if version >= (5, 2) else "high"
        nearest = {"off": "none", "minimal": "low", "xhigh": "high" if top == "high" else "xhigh", "max": top}
        return nearest.get(level, level)

    def body(self, request: ModelRequest, options: dict[str, Any], selection: ToolSelection | None = None) -> bytes:
        fields = {name: value for name, value in options.items() if "." not in name}
        if reasoning := {name.partition(".")[2]: value for name, value in options.items() if "." in name}:
            fields["reasoning"] = reasoning
        if limit := self._output_limit(options):
            fields["max_output_tokens"] = limit
        return super().body(request, fields, selection)

    def reader_for(self, request: ModelRequest, options: dict[str, Any]) -> ResponseReader:
        """A reader that knows the limit, for servers that do not say when an answer has reached it."""
        return ResponseReader(
            request, self.settings, self.author, 0 if self._at_openai else self._output_limit(options)
        )

    def _output_limit(self, options: dict[str, Any]) -> int:
        """The API's limit covers reasoning too; natter's is for the answer alone. It is 0 if there is none."""
        answer: int = options.get("max_output_tokens", 0)
        effort = options.get("reasoning.effort", "medium" if self._reasons_unasked else "none")
        return answer and max(answer + _ROOM_TO_REASON.get(effort, 0), _LEAST_OUTPUT_TOKENS)

    def _fields(self, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
        if request.system_prompt.strip():
            return {"store": False, "instructions": request.system_prompt}
        return {"store": False}

    def _framed(self, request: ModelRequest, runs: list[bytes]) -> list[bytes]:
        return runs.copy()

    def _output_format(self, schema: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        output_format = {"type": "json_schema", "name": "answer", "strict": True, "schema": schema}
        return {"text": (fields.get("text") or {}) | {"format": output_format}}

    def _tool(self, tool: Tool) -> dict[str, Any]:
        # Unless told otherwise, the API makes a schema strict, and so every optional argument a required one.
        described = {"name": tool.name, "description": tool.description, "strict": False}
        return {"type": "function", **described, "parameters": tool.parameters}

    def _joins(self, previous: ModelMessage, message: ModelMessage) -> bool:
        return self.settings.alternate_roles and previous.role != "assistant" and message.role == "user"

    def _run(self, messages: Sequence[ModelMessage], ids: CallIds) -> list[dict[str, Any]]:
        first = messages[0]
        if isinstance(first, AssistantMessage):
            return self._assistant(first, ids)
        said = [part for message in messages if message.role == "user" for part in not_blank(message.content)]
        user = {"type": "message", "role": "user", "content": _input(said, BREAK)}
        if not isinstance(first, ToolMessage):
            return [user]
        return [_result(first, ids), _said("(results received)"), user] if messages[1:] else [_result(first, ids)]

    def _assistant(self, message: AssistantMessage, ids: CallIds) -> list[dict[str, Any]]:
        own = self.author.wrote(message)
        labels = iter(self._labels(message))
        items: list[dict[str, Any]] = []
        for part in message.content:
            if isinstance(part, Text):
                label = next(labels, {})
                if part.text.strip():
                    items.append(_said(part.text.removeprefix(BREAK)) | label)
            elif isinstance(part, ToolCall):
                items.append(self._call(part, ids, own=own))
            elif own and (reasoning := self._reasoning(part, message)):
                items.append(reasoning)
        while items and items[-1]["type"] == "reasoning":  # It is refused without the item that it led to.
            items.pop()
        return _with_fitting_ids(items, message) or [_said(NO_TEXT)]

    def _call(self, call: ToolCall, ids: CallIds, *, own: bool) -> dict[str, Any]:
        function = {"name": acceptable_name(call.name), "arguments": encode(self._arguments(call)).decode()}
        item = {"type": "function_call", "call_id": ids.of_call(call, own=own), **function}
        return item | call.replay if own and isinstance(call.replay, dict) else item

    def _labels(self, message: AssistantMessage) -> list[dict[str, Any]]:
        """The ID and the phase of each text. The provider's other models understand a phase too."""
        if message.provider != self.author.provider or not isinstance(message.replay, dict):
            return []
        labels = message.replay.get(TEXTS, [])
        return labels if len(labels) == sum(isinstance(part, Text) for part in message.content) else []

    def _reasoning(self, part: Reasoning, message: AssistantMessage) -> dict[str, Any] | None:
        wanted = self.settings.send_reasoning
        if wanted is False or not isinstance(part.replay, dict):
            return None
        item = {"type": "reasoning", "summary": [], **part.replay}
        if item.get("encrypted_content"):
            return item
        if part.text and (wanted or message.calls):  # An open model's reasoning is plain text.
            return item | {"content": [{"type": "reasoning_text", "text": part.text}]}
        return None


def prefers_responses(settings: ModelSettings) -> bool:
    """Whether this is a model of OpenAI's own API that cannot both reason and call tools on chat completions."""
    host = urllib.parse.urlsplit(base_url_of(settings)).hostname or ""
    if settings.body or settings.thinking_level == "off":  # These may have been written for chat completions.
        return False
    return f".{host}".endswith(".api.openai.com") and (_gpt_version(settings.model) or (0, 0)) >= (5, 4)


def for_responses(settings: ModelSettings) -> ModelSettings:
    """The same model on the same server's Responses API."""
    model, query, url = settings.model, settings.query, urllib.parse.urlsplit(base_url_of(settings))
    url = url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"))
    if dialect_of(settings).name == "azure" and (found := _AZURE_PATH.fullmatch(url.path or "/openai")):
        # Azure has it under /openai/v1, which takes the deployment as the model, and no dated version.
        model = urllib.parse.unquote(found[2] or "") or model
        query = dict(urllib.parse.parse_qsl(url.query)) | query
        query.pop("api-version", None)
        url = url._replace(path=f"{found[1]}/v1", query="")
    return msgspec.structs.replace(settings, api="responses", base_url=url.geturl(), model=model, query=query)


def _gpt_version(model: str) -> tuple[int, int] | None:
    found = _GPT.search(model)
    return (int(found[1]), int(found[2] or 0)) if found else None


def _cache_key(request: ModelRequest) -> str:
    """The same for as long as a conversation keeps its start, on any replica. It says nothing of the sender."""
    start = [part.text[:1000] for message in request.messages[:1] for part in message.content if isinstance(part, Text)]
    return hashlib.sha256(encode(start)).hexdigest()[:32]


def _with_fitting_ids(items: list[dict[str, Any]], message: AssistantMessage) -> list[dict[str, Any]]:
    """An ID ties an item to the encrypted reasoning before it, and is refused without all of that, or twice."""
    sealed = sum("encrypted_content" in item for item in items)
    tied = sealed > 0 and sealed == sum(isinstance(part, Reasoning) for part in message.content)
    seen = set()
    for item in items:
        if item["type"] == "reasoning" or "id" not in item:
            continue
        if not tied or item["id"] in seen:
            del item["id"]
            continue
        seen.add(item["id"])
        if item["type"] == "message":  # With an ID it is an output message, which has this longer form.
            text = {"type": "output_text", "text": item["content"], "annotations": []}
            item |= {"status": "completed", "content": [text]}
    return items


def _said(text: str) -> dict[str, Any]:
    return {"type": "message", "role": "assistant", "content": text}


def _result(result: ToolMessage, ids: CallIds) -> dict[str, Any]:
    content = not_blank(result.content)
    said_so = content and isinstance(content[0], Text) and content[0].text[:5].lower() == "error"
    if result.is_error and not said_so:  # The format has no flag for it.
        content = [Text("Error:"), *content]
    return {"type": "function_call_output", "call_id": ids.of(result.call_id), "output": _input(content, "\n")}


def _input(content: list[Content], separator: str) -> str | list[dict[str, Any]]:
    texts = [part.text for part in content if isinstance(part, Text)]
    if len(texts) == len(content):  # Every server takes a string; not all take parts.
        return separator.join(texts) or NO_TEXT
    return [_part(part) for part in content]


def _part(part: Content) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, File):
        return {"type": "input_file", "filename": pdf_name(part), "file_data": part.url}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}
