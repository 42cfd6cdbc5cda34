"""Named agents: what each is made of, and the tools by which one hands over to another or asks it for help."""

import dataclasses
import difflib
import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from natter.agent.callbacks import import_object
from natter.agent.errors import ConfigError
from natter.agent.hooks import HookChain
from natter.agent.messages import READ_FILE, CustomMessage, last_batch
from natter.agent.state import CALL_RESULT, LEFT_OPEN
from natter.agent.tool import LIST_TOOLS, SEARCH_TOOLS, Tool, ToolContext, ToolResult
from natter.conversation.settings import DEFAULT_AGENT, NamedAgent
from natter.conversation.setup import AgentDefinition, Setup
from natter.session.branch import Branch
from natter.session.state import State
from natter.tools.catalogue import LOAD_SKILL, with_approval_rules
from natter.tools.schema import ArgumentSchema

HANDOFF_PREFIX = "transfer_to_"
HELPER_PREFIX = "ask_"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,50}")  # it has to fit into a tool's name
_MAX_TASK_CHARS = 50_000
_NOTHING = ArgumentSchema({})
_TASK = ArgumentSchema(
    {
        "properties": {
            "task": {
                "type": "string",
                "pattern": r"\S",
                "maxLength": _MAX_TASK_CHARS,
                "description": "What to do. The helper cannot see this conversation, so say all that it needs.",
            }
        },
        "required": ["task"],
    }
)


def define_agents(setup: Setup, named: Mapping[str, NamedAgent]) -> dict[str, AgentDefinition]:
    """Raises a `ConfigError` that names the key."""
    for name in named:
        if name == DEFAULT_AGENT:
            raise ConfigError(f"agents.{name}: that agent is configured in [agent]")
        if not _NAME.fullmatch(name):
            raise ConfigError(f"agents.{name}: a name has 1 to 50 ASCII letters, digits, _ and -")
    default = msgspec.structs.replace(msgspec.convert(setup.settings, NamedAgent, from_attributes=True), hooks=())
    everyone = {DEFAULT_AGENT: default, **named}
    return {name: _define(setup, name, everyone) for name in everyone}


def _define(setup: Setup, name: str, everyone: Mapping[str, NamedAgent]) -> AgentDefinition:
    shared, agent, key = setup.agent, everyone[name], _key_of(name)
    if agent.model not in setup.models:
        raise ConfigError(f"{key}.model: there is no model {agent.model!r}; choose among: {', '.join(setup.models)}")
    for field in ("handoffs", "helpers"):
        if unknown := [other for other in getattr(agent, field) if other not in everyone]:
            raise ConfigError(f"{key}.{field}: there is no agent {unknown[0]!r}; choose among: {', '.join(everyone)}")
    for skill in filter(_is_literal, agent.skills):
        if not (shared.resources and shared.resources.has_skill(skill)):
            raise ConfigError(f"{key}.skills: there is no skill {skill!r} in resources.skills")
    if name in agent.handoffs:
        raise ConfigError(f"{key}.handoffs: an agent cannot hand over to itself")
    own = [import_object(path, f"{key}.hooks") for path in agent.hooks]
    hooks = HookChain(own, setup.settings.hook_timeout_s, fail=setup.settings.hook_failure == "fail")
    if "on_event" in hooks:
        raise ConfigError(f"{key}.hooks: `on_event` follows every agent, so it belongs in agent.hooks")
    handoffs = {other: _handoff(other, everyone[other]) for other in agent.handoffs}
    helpers = {other: _helper(other, everyone[other]) for other in agent.helpers}
    extra = [with_approval_rules(tool, setup.tools) for tool in (*handoffs.values(), *helpers.values())]
    has_everything = agent.tools == agent.skills == ("*",) and not extra
    return dataclasses.replace(
        shared,
        name=name,
        system_prompt=agent.system_prompt,
        model=agent.model,
        toolbox=shared.toolbox
        if has_everything
        else _OwnTools(shared, agent, extra, setup.tools.discovery == "search"),
        hooks=shared.hooks.followed_by(hooks),
        skills=agent.skills,
        handoffs={tool.name: other for other, tool in handoffs.items()},
        helpers={tool.name: other for other, tool in helpers.items()},
    )


def check_tool_names(setup: Setup, named: Mapping[str, NamedAgent]) -> None:
    """Raises `ConfigError` for a tool that an agent names in full, and the catalogue does not have at the moment."""
    tools = [tool.name for tool in setup.agent.toolbox.tools]
    for name, patterns in [(DEFAULT_AGENT, setup.settings.tools), *((name, one.tools) for name, one in named.items())]:
        agent = setup.agents[name]
        known = {*tools, *agent.handoffs, *agent.helpers, LIST_TOOLS, LOAD_SKILL, READ_FILE}
        if unknown := [one for one in patterns if _is_literal(one) and one not in known]:
            closest = "".join(f"; did you mean {one!r}?" for one in difflib.get_close_matches(unknown[0], tools, 1))
            raise ConfigError(f"{_key_of(name)}.tools: there is no tool {unknown[0]!r}{closest}")


def _key_of(name: str) -> str:
    return "agent" if name == DEFAULT_AGENT else f"agents.{name}"


def _is_literal(pattern: str) -> bool:
    return not re.search(r"[*?[]", pattern)


class _OwnTools:
    """The `Toolbox` of one agent: its part of the catalogue, and its handoffs and helpers."""

    def __init__(self, shared: AgentDefinition, agent: NamedAgent, extra: Sequence[Tool], searches: bool) -> None:
        self._shared, self._agent, self._extra, self._searches = shared, agent, extra, searches
        self._all: tuple[Tool, ...] | None = None
        self._own: tuple[Tool, ...] = ()

    @property
    def tools(self) -> tuple[Tool, ...]:
        if self._all is not self._shared.toolbox.tools:
            self._all = self._shared.toolbox.tools
            self._own = (*self._choose({tool.name: tool for tool in self._all}), *self._extra)
        return self._own

    def _choose(self, tools: dict[str, Tool]) -> list[Tool]:
        agent, resources = self._agent, self._shared.resources
        listing, loader = tools.pop(LIST_TOOLS, None), tools.pop(LOAD_SKILL, None)
        if self._searches:  # otherwise the name is anybody's
            listing = tools.pop(SEARCH_TOOLS, None)
        for tool in self._extra:
            tools.pop(tool.name, None)
        own = [tool for name, tool in tools.items() if any(fnmatch.fnmatchcase(name, one) for one in agent.tools)]
        if listing and agent.tools:
            own.append(listing)
        if loader and resources and agent.skills:
            own.append(resources.for_skills(loader, agent.skills))
        return own


def within_limits(setup: Setup, state: State, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    """Without the handoffs and helpers that may not be used now, so that the model answers by itself."""
    agent, settings = setup.agent_of(state.branch), setup.settings
    if not (agent.handoffs or agent.helpers):
        return tools
    is_too_early, withheld = bool(setup.why_not_format_2(state)), set[str]()
    if is_too_early or (state.run and state.run.handoffs >= settings.max_handoffs):
        withheld.update(agent.handoffs)
    if is_too_early or setup.depth >= settings.max_helper_depth:
        withheld.update(agent.helpers)
    return _without(tools, frozenset(withheld)) if withheld else tools


@functools.lru_cache(maxsize=64)  # providers encode a tuple of tools once, and know it by its identity
def _without(tools: tuple[Tool, ...], names: frozenset[str]) -> tuple[Tool, ...]:
    return tuple(tool for tool in tools if tool.name not in names)


def handed_to(setup: Setup, branch: Branch) -> str | None:
    """The agent that the last batch of calls hands over to, unless it has taken over. Of several, the last stands."""
    names = {HANDOFF_PREFIX + name for name in setup.agents}
    results = last_batch(branch.messages)[1]
    done = [one.tool_name for one in results if not one.is_error and one.details != LEFT_OPEN]
    match branch.messages[-1:]:
        case [CustomMessage(custom_type=kind, details={"tool_name": name, "is_error": False})] if kind == CALL_RESULT:
            done = [name]  # it had to wait for an approval
    handoffs = [name for name in done if name in names]
    return setup.agent_of(branch).handoffs.get(handoffs[-1]) if handoffs else None


def _handoff(name: str, agent: NamedAgent) -> Tool:
    async def execute(_: dict[str, Any], __: ToolContext) -> ToolResult:
        return ToolResult.text(f"The conversation is now with the agent {name}. As that agent, carry on.")

    description = f"Hands the conversation over to the agent {name}. {agent.description}".strip()
    label = f"Hand over to {name}"
    return Tool(HANDOFF_PREFIX + name, description, _NOTHING.schema, execute, _NOTHING.prepare, label, read_only=True)


def _helper(name: str, agent: NamedAgent) -> Tool:
    """The helper starts when the wait is stored, so this call itself does nothing that could not be repeated."""

    async def execute(_: dict[str, Any], __: ToolContext) -> ToolResult:
        return ToolResult([], waits_for="helper")

    description = f"Gives the agent {name} a task, and returns its answer. {agent.description}".strip()
    return Tool(HELPER_PREFIX + name, description, _TASK.schema, execute, _TASK.prepare, f"Ask {name}", read_only=True)
