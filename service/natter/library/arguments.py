"""Checks what is passed to `Agent`, and turns it into the service's own types."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from natter.agent.callbacks import import_object
from natter.agent.errors import AgentError, ConfigError
from natter.agent.history import paired, storable
from natter.agent.hooks import HookChain
from natter.agent.messages import Content, CustomMessage, Message, Text, UserMessage
from natter.agent.model import DEFAULT_MODEL, Model
from natter.agent.settings import Section, to_section
from natter.agent.text import plain, well_formed
from natter.agent.tool import Tool
from natter.conversation.settings import AgentSettings, Budget
from natter.conversation.setup import Setup
from natter.llm.function import FunctionModel
from natter.resources.loading import load_shelf
from natter.resources.settings import ResourceSettings
from natter.session.compaction import CompactionSettings
from natter.tools.catalogue import Catalogue
from natter.tools.loading import load_tools
from natter.tools.python import tools_of
from natter.tools.settings import ToolSettings
from natter.tools.workspace.loading import load_workspace
from natter.tools.workspace.settings import WorkspaceSettings


class _Settings(Section, frozen=True):
    agent: AgentSettings = field(default_factory=AgentSettings)
    tools: ToolSettings = field(default_factory=ToolSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    workspace: WorkspaceSettings = field(default_factory=WorkspaceSettings)
    budget: Budget = field(default_factory=Budget)
    compaction: CompactionSettings = field(default_factory=CompactionSettings)


def build_setup(
    model: Any,
    models: Mapping[str, Any],
    tools: Iterable[Tool | Callable[..., Any]],
    system_prompt: str | None,
    hooks: Iterable[object],
    sections: Mapping[str, Mapping[str, Any]],
) -> Setup:
    if DEFAULT_MODEL in models:
        raise ConfigError(f'models: "{DEFAULT_MODEL}" is the name of `model`; choose another')
    settings = to_section(sections, _Settings)
    agent = (
        settings.agent if system_prompt is None else replace(settings.agent, system_prompt=well_formed(system_prompt))
    )
    all_tools = [*load_tools(settings.tools), *[tool for given in tools for tool in tools_of(given)]]
    named_hooks = [import_object(path, "agent.hooks") for path in agent.hooks]
    workspace = load_workspace(settings.workspace, settings.tools.max_result_chars)
    catalogue = Catalogue(settings.tools, all_tools, list_tools=settings.tools.discovery == "lazy", workspace=workspace)
    return Setup(
        {name: _as_model(one) for name, one in {**models, DEFAULT_MODEL: model}.items()},
        catalogue,
        HookChain([*named_hooks, *hooks], agent.hook_timeout_s),
        agent,
        settings.tools,
        settings.budget,
        settings.compaction,
        load_shelf(settings.resources, catalogue, settings.tools.max_result_chars),
    )


def to_prompt(content: str | Sequence[Content] | CustomMessage) -> UserMessage | CustomMessage:
    try:
        if isinstance(content, CustomMessage):
            return storable(content)
        message = storable(UserMessage([Text(content)] if isinstance(content, str) else list(content)))
    except (TypeError, ValueError) as error:
        raise AgentError("invalid_message", str(error)) from None
    if all(isinstance(part, Text) and not part.text.strip() for part in message.content):
        raise AgentError("invalid_message", "the message is empty")
    return message


def to_metadata(metadata: object) -> dict[str, Any] | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise AgentError("invalid_message", f"`metadata` must be a mapping, not a {type(metadata).__name__}")
    copy: dict[str, Any] = plain(dict(metadata))
    return copy


def to_history(messages: Iterable[Message | Mapping[str, Any]]) -> list[Message]:
    """Raises `ValueError`. A mapping is a message as JSON, whose `content` may be a string."""
    return paired([storable(_from_mapping(one) if isinstance(one, Mapping) else one) for one in messages])


def _from_mapping(fields: Mapping[str, Any]) -> Message:
    if fields.get("role") in ("system", "developer"):
        raise ValueError("`messages` cannot hold a system message: pass it as `system_prompt`")
    if fields.get("tool_calls"):
        raise ValueError("`messages` cannot hold `tool_calls`: put `ToolCall` parts in an `AssistantMessage`")
    content = fields.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    message: Message = msgspec.convert({"stop_reason": "end_turn", "usage": {}, **fields, "content": parts}, Message)
    return message


def _as_model(model: Any) -> Model:
    if not hasattr(model, "complete") and not callable(model):
        raise TypeError(f"a model is a ChatModel or an async callable, not a {type(model).__name__}")
    chosen: Model = model if hasattr(model, "complete") else FunctionModel(model)
    return chosen
