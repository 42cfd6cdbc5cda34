"""A configuration under test. Its agent runs in this process, and its tools answer from recordings."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from natter.agent.errors import ConfigError, NatterError, ToolError
from natter.agent.tool import LIST_TOOLS, SEARCH_TOOLS, Tool, ToolContext, ToolResult
from natter.bus.connection import Connection
from natter.bus.settings import connect
from natter.conversation.agents import HANDOFF_PREFIX, HELPER_PREFIX, define_agents
from natter.conversation.memory import Memories
from natter.conversation.setup import AgentDefinition, Setup
from natter.evals.cases import Definition, ExpectedCall, Recording, Suite
from natter.evals.checks import as_json, fits
from natter.files.reader import FileReader
from natter.llm.models import build_models
from natter.resources.settings import load_resources
from natter.runtime.config import Config
from natter.runtime.service import build_catalogue, build_hooks, server_texts
from natter.session.memories import ProcessKeeper
from natter.tools.catalogue import LOAD_SKILL
from natter.tools.loading import load_tools
from natter.tools.schema import ArgumentSchema

OWN_TOOLS = (LIST_TOOLS, SEARCH_TOOLS, LOAD_SKILL)
"""They only tell the model what the agent has, and so always run."""


class Playback:
    """The recordings of one conversation. `missing` has the calls for which there was none."""

    def __init__(self, *shared: Sequence[Recording]) -> None:
        self.missing: list[str] = []
        self._levels = [(), *shared]
        self._used: set[int] = set()

    def start_turn(self, own: Sequence[Recording]) -> None:
        self._levels[0] = own

    def find(self, name: str, arguments: dict[str, Any]) -> Recording | None:
        """The turn's go before the case's and the file's. Those that fit are used in order, and the last one again."""
        for recordings in self._levels:
            if fitting := [one for one in recordings if one.tool == name and fits(arguments, one.arguments)]:
                found = next((one for one in fitting if id(one) not in self._used), fitting[-1])
                self._used.add(id(found))
                return found
        return None

    async def execute(
        self, name: str, live: Tool | None, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResult:
        if found := self.find(name, arguments):
            text = found.result if isinstance(found.result, str) else msgspec.json.encode(found.result).decode()
            return replace(ToolResult.text(text, terminate=found.terminate), is_error=found.is_error)
        if live:
            return await live.execute(arguments, context)
        self.missing.append(f"there is no recording for the call {name} {as_json(arguments)}")
        raise ToolError("The tool is not available.")


@dataclass(frozen=True)
class _Toolbox:
    tools: tuple[Tool, ...]


class Target:
    """`setup` has the real tools, so only what `isolated` makes of it may hold a conversation."""

    def __init__(self, config: Config, setup: Setup, suite: Suite) -> None:
        self._config, self.setup = config, setup
        tools = {tool.name: tool for tool in setup.agent.toolbox.tools}
        for name in suite.live:
            if name not in tools or not tools[name].read_only:
                raise ConfigError(f"live: {name!r} is not a read-only tool of this configuration")
        self._live = {name: tools[name] for name in (*suite.live, *OWN_TOOLS) if name in tools}

    @property
    def tool_names(self) -> set[str]:
        """Of every agent, with their handoffs and helpers."""
        agents = define_agents(self.setup, self._config.agents).values()
        return {tool.name for agent in agents for tool in agent.toolbox.tools}

    def isolated(self, playback: Playback) -> Setup:
        """For one conversation, which also has a memory of its own."""
        memories = Memories(ProcessKeeper(), self._config.memory)
        live = self._live | {tool.name: tool for tool in memories.tools}
        tools = tuple(
            dataclasses.replace(tool, execute=functools.partial(playback.execute, tool.name, live.get(tool.name)))
            for tool in self.setup.agent.toolbox.tools
        )
        agent = dataclasses.replace(self.setup.agent, toolbox=_Toolbox(tools))
        setup = dataclasses.replace(self.setup, agent=agent, memories=memories)
        setup.agents = define_agents(setup, self._config.agents)
        return setup


@contextlib.asynccontextmanager
async def open_target(config: Config, suite: Suite) -> AsyncIterator[Target]:
    """NATS is needed only to list the tools of MCP servers, and for a model that is reached over it."""
    async with contextlib.AsyncExitStack() as stack:
        tools = Memories(ProcessKeeper(), config.memory).tools
        if suite.definitions is not None:
            config, taken = replace(config, mcp=[]), {tool.name for tool in (*tools, *load_tools(config.tools))}
            taken |= {
                prefix + name for prefix in (HANDOFF_PREFIX, HELPER_PREFIX) for name in ("default", *config.agents)
            }
            tools += [_defined(one) for one in suite.definitions if one.name not in taken]
        connection = Connection()
        if config.mcp or any(one.api == "nats" for one in (config.llm, *config.models.values())):
            connection = await connect(config.nats)
            stack.push_async_callback(connection.close)
        catalogue = await stack.enter_async_context(contextlib.aclosing(build_catalogue(config, connection, tools)))
        resources = load_resources(config.resources, catalogue, config.tools.max_result_chars)
        hooks = await stack.enter_async_context(contextlib.aclosing(build_hooks(config)))
        models = build_models(config.llm, config.models, connection)
        for model in models.values():
            stack.push_async_callback(model.aclose)
        await catalogue.start()
        for server, problem in catalogue.problems.items():
            raise NatterError(f"the tools of {server} cannot be listed: {problem}; start it, or give `definitions`")
        agent = AgentDefinition(config.agent.system_prompt, catalogue, hooks, resources)
        sections = config.agent, config.tools, config.budget, config.compaction
        setup = Setup(
            models, agent, *sections, files=FileReader(config.files), servers=server_texts(catalogue, resources)
        )
        yield Target(config, setup, suite)


def tools_named_in(suite: Suite) -> set[str]:
    """Those that must not be called. A misspelt one would make its check pass for ever."""
    expects = [case.expect for case in suite.cases] + [turn.expect for case in suite.cases for turn in case.turns]
    return {call.tool if isinstance(call, ExpectedCall) else call for expect in expects for call in expect.not_calls}


def _defined(definition: Definition) -> Tool:
    async def execute(_: dict[str, Any], __: ToolContext) -> ToolResult:
        raise ToolError("This tool has only a definition.")

    schema = ArgumentSchema(definition.parameters, definition.name)
    return Tool(definition.name, definition.description, schema.schema, execute, schema.prepare)
