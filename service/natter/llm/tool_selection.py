"""Which tools a model is offered and in what form, so that no tool makes a provider refuse every request."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec
import structlog

from natter.agent.errors import ToolError
from natter.agent.messages import AssistantMessage, ToolCall, ToolMessage
from natter.agent.model import ModelRequest
from natter.agent.text import cut
from natter.agent.tool import LIST_TOOLS, SEARCH_TOOLS, Tool
from natter.llm.schemas import SchemaForm, acceptable_schema, with_acceptable_arguments

log = structlog.get_logger()

_MAX_REMEMBERED = 1024
_MAX_ROUNDS = 64
_FORMS: tuple[SchemaForm, ...] = ("full", "grammar", "plain")
_LAST_TO_GO = (LIST_TOOLS, SEARCH_TOOLS, "loadSkill")

_BY_NAME = re.compile(
    r"invalid (?:json )?(?:schema|parameters) for (?:function|tool):? \W{0,2}([\w-]+)|`([\w-]+)` functionDeclaration",
    re.IGNORECASE,
)
_BY_POSITION = re.compile(
    r"function_?declarations\[(\d{1,5})\]"
    r"|\btools\W{1,3}(\d{1,5})\W{1,4}(?:(?:function|custom)\W{1,4})?(?:parameters|input_?schema|name|description)\b"
    r"|\btool (\d{1,5}) function has invalid",
    re.IGNORECASE,
)
_TOO_MANY = re.compile(
    r"tools\W+array too long\D+(\d{1,5})|tools\W+maximum number of items is (\d{1,5})"
    r"|(?:at most|more than|maximum of|up to) (\d{1,5}) (?:tools|function)"
    r"|number of tools exceeds (\d{1,5})|maximum tools limit\b.{0,80}?maximum is (\d{1,5})",
    re.IGNORECASE,
)
_SOME_SCHEMA = re.compile(
    r"schema conversion failed|(parse|compile) grammar|unrecognized schema|error resolving ref|invalid (json )?schema"
    r"|schema is (invalid|too complex)|schema produces a constraint|tools\.function\.parameters|field ToolProperty",
    re.IGNORECASE,
)
_ABOUT_TOOLS = re.compile(r"\btools\b|tool_?config", re.IGNORECASE)


async def _refuse(*_: object) -> NoReturn:
    raise ToolError("No tools are available.")


_PLACEHOLDER = Tool("noTools", "No tools are available now. Never call this.", {"type": "object"}, _refuse, _refuse)


@dataclass(frozen=True, eq=False)
class ToolLimits:
    """What is known of the tools that a provider takes."""

    form: SchemaForm = "full"
    max_tools: int | None = None
    renames_arguments: bool = False
    needs_a_tool: bool = False
    """It refuses a history with calls in a request that has no tools."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Its complaints, by the digest of the tool, so that a tool is tried again once it has changed."""


@dataclass(frozen=True, eq=False)
class ToolSelection:
    """The tools of one request. It keeps its own limits, as a complaint names a tool by its place in this list."""

    limits: ToolLimits
    tools: tuple[Tool, ...]
    encoded: bytes
    left_out: Mapping[str, str]
    """The reason, by the tool's name."""
    true_names: Mapping[str, Mapping[str, str]]
    """Of renamed arguments, by the tool's name."""
    rounds: int = 0
    """How many refusals have led to this selection."""

    def restored(self, answer: AssistantMessage) -> AssistantMessage:
        """The answer, with each argument under the name that its tool knows."""
        if not self.true_names:
            return answer
        content = [
            msgspec.structs.replace(
                part, arguments={names.get(key, key): part.arguments[key] for key in part.arguments}
            )
            if isinstance(part, ToolCall) and (names := self.true_names.get(part.name))
            else part
            for part in answer.content
        ]
        return msgspec.structs.replace(answer, content=content)


class ToolSelector:
    """Makes the offers to one model, and learns from its refusals. `encode` writes a request's field of tools."""

    def __init__(self, model: str, limits: ToolLimits, encode: Callable[[list[Tool]], bytes]) -> None:
        self._model, self._limits, self._encode = model, limits, encode
        self._cached = functools.lru_cache(maxsize=16)(self._make)
        self._logged: dict[str, None] = {}

    def first(self, request: ModelRequest) -> ToolSelection:
        """The selection that all that is known allows."""
        return self._selection(request, self._limits)

    def after_refusal(self, selection: ToolSelection, request: ModelRequest, complaint: str) -> ToolSelection | None:
        """The selection to try next, if the complaint is about the tools and something is left to try."""
        limits = _tightened(selection, request, complaint) if selection.rounds < _MAX_ROUNDS else None
        if limits is None:
            return None
        following = self._selection(request, limits)
        if len(request.tools) > 1 and not following.tools:  # The fault is then not with any one of them.
            return None
        return dataclasses.replace(following, rounds=selection.rounds + 1)

    def accepted(self, selection: ToolSelection, request: ModelRequest) -> None:
        """Remembers what led to this selection. Only success proves the cause: an error may quote a sender's words."""
        request.memo[ToolSelection] = selection.left_out
        if selection.rounds:
            known, learnt = self._limits, selection.limits  # Other requests may have learnt something meanwhile.
            self._limits = dataclasses.replace(
                known,
                form=max(known.form, learnt.form, key=_FORMS.index),
                max_tools=min(filter(None, (known.max_tools, learnt.max_tools)), default=None),
                needs_a_tool=known.needs_a_tool or learnt.needs_a_tool,
                refused=_newest({**known.refused, **learnt.refused}),
            )
            if self._limits.form != known.form:
                log.warning("llm_schemas_simplified", model=self._model, form=learnt.form)
        if selection.left_out and (new := [name for name in selection.left_out if name not in self._logged]):
            self._logged = _newest(self._logged | dict.fromkeys(new), len(selection.left_out))
            for name in new:  # The provider's own words stay out of the log, as everywhere.
                reason = selection.left_out[name].partition(":")[0]
                log.warning("llm_tool_left_out", model=self._model, tool_name=name, error=reason)

    def _selection(self, request: ModelRequest, limits: ToolLimits) -> ToolSelection:
        selection = self._cached(request.tools, limits)
        if limits.needs_a_tool and not selection.tools and _has_calls(request):
            return dataclasses.replace(selection, encoded=self._cached((_PLACEHOLDER,), limits).encoded)
        return selection

    def _make(self, tools: tuple[Tool, ...], limits: ToolLimits) -> ToolSelection:
        left_out = {
            tool.name: f"the provider refuses its definition: {complaint}"
            for tool in tools
            if limits.refused and (complaint := limits.refused.get(_digest(tool)))
        }
        if limits.max_tools:
            ranked = sorted(tools, key=lambda tool: tool.name not in _LAST_TO_GO)
            surplus = [tool.name for tool in ranked if tool.name not in left_out][limits.max_tools :]
            left_out |= dict.fromkeys(surplus, f"the provider takes at most {limits.max_tools} tools")
        kept = tuple(tool for tool in tools if tool.name not in left_out)
        adapted, true_names = [], {}
        for tool in kept:
            schema = acceptable_schema(tool.parameters, limits.form)
            if limits.renames_arguments:
                schema, true_names[tool.name] = with_acceptable_arguments(schema)
            description = tool.description if tool.description.strip() else tool.name  # Bedrock refuses a blank one.
            adapted.append(Tool(tool.name, description, schema, tool.execute, tool.prepare))
        renamed = {name: names for name, names in true_names.items() if names}
        return ToolSelection(limits, kept, self._encode(adapted) if adapted else b"", left_out, renamed)


def left_out_of(request: ModelRequest) -> Mapping[str, str]:
    """The tools that the model was not offered when it answered this request, each with the reason."""
    left_out: Mapping[str, str] = request.memo.get(ToolSelection, {})
    return left_out


def _tightened(selection: ToolSelection, request: ModelRequest, complaint: str) -> ToolLimits | None:
    limits = selection.limits
    if not selection.tools:
        wants_one = not limits.needs_a_tool and _ABOUT_TOOLS.search(complaint) and _has_calls(request)
        return dataclasses.replace(limits, needs_a_tool=True) if wants_one else None
    if counts := [count for count in map(int, _captured(_TOO_MANY, complaint)) if 0 < count < len(selection.tools)]:
        return dataclasses.replace(limits, max_tools=counts[0])
    names, positions = _captured(_BY_NAME, complaint), set(map(int, _captured(_BY_POSITION, complaint)))
    blamed = [tool for tool in selection.tools if tool.name in names]
    blamed = blamed or [tool for position, tool in enumerate(selection.tools) if position in positions]
    unnamed = not (names or positions) and _SOME_SCHEMA.search(complaint)
    # A keyword that is refused in several tools at once is one that this provider does not know at all.
    if limits.form != _FORMS[-1] and (len(blamed) > 1 or unnamed):
        return dataclasses.replace(limits, form=_FORMS[_FORMS.index(limits.form) + 1])
    if blamed:
        refused = dict.fromkeys(map(_digest, blamed), cut(complaint, 300))
        return dataclasses.replace(limits, refused={**limits.refused, **refused})
    return None


def _captured(pattern: re.Pattern[str], text: str) -> list[str]:
    return ["".join(groups) for groups in pattern.findall(text)]


def _has_calls(request: ModelRequest) -> bool:
    return any(isinstance(message, ToolMessage) for message in request.messages)


def _digest(tool: Tool) -> str:
    return hashlib.sha256(ascii((tool.name, tool.description, tool.parameters)).encode()).hexdigest()


def _newest(entries: dict[str, Any], at_least: int = 0) -> dict[str, Any]:
    return dict(list(entries.items())[-max(_MAX_REMEMBERED, at_least) :])
