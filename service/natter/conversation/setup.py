"""What all conversations of a process share, what their model is offered, and what each needs from its host."""

import asyncio
import contextlib
import fnmatch
import functools
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from natter.agent.errors import AgentError
from natter.agent.events import Cause, Event, Reply
from natter.agent.hooks import HookChain
from natter.agent.messages import Usage, UserMessage
from natter.agent.model import DEFAULT_MODEL, Model
from natter.agent.run import Ending
from natter.agent.text import new_id
from natter.agent.tool import LIST_TOOLS, SEARCH_TOOLS, Match, Tool, Toolbox
from natter.conversation.memory import Memories, MemorySettings
from natter.conversation.prompts import Prompt
from natter.conversation.settings import DEFAULT_AGENT, AgentSettings, Budget
from natter.files.reader import FileReader, FileSettings
from natter.protocol.inputs import Input
from natter.protocol.subjects import SessionId
from natter.session.branch import Branch
from natter.session.compaction import CompactionSettings
from natter.session.entries import RequestInfo
from natter.session.journal import Deleted
from natter.session.memories import ProcessKeeper
from natter.session.session import Session
from natter.session.state import State
from natter.tools.catalogue import LOAD_SKILL
from natter.tools.settings import ToolSettings

_BUILT_IN = (LIST_TOOLS, LOAD_SKILL)


class Resources(Protocol):
    """Skills and prompt templates."""

    def extend_prompt(self, system_prompt: str, skills: tuple[str, ...] = ("*",)) -> str:
        """Adds the list of the skills that match these patterns."""

    def has_skill(self, name: str) -> bool: ...

    def for_skills(self, loader: Tool, skills: tuple[str, ...]) -> Tool:
        """The tool that loads skills, for those alone that match these patterns."""

    def expand(self, text: str) -> str:
        """The text with a leading `/command` replaced by what it stands for."""

    def describe_templates(self) -> list[tuple[str, str, str]]:
        """The name, description and argument hint of each."""


class ServerTexts(Protocol):
    """The instructions and prompts of tool servers."""

    def with_instructions(self, system_prompt: str, tools: tuple[Tool, ...]) -> str:
        """Adds those of the servers that these tools are from."""

    def describe_prompts(self) -> list[tuple[str, str, str]]:
        """Like `Resources.describe_templates`."""

    def names_prompt(self, message: object) -> bool: ...

    async def expand(self, message: UserMessage, session: SessionId) -> UserMessage:
        """The message with the server's prompt in place of its `/command`. Raises `AgentError` to refuse it."""


class RunWatch(Protocol):
    """Follows one run, for tracing."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def join(self, one: Input) -> None: ...

    def park(self) -> None: ...

    def finish(self, input_ids: list[str], ending: Ending, usage: Usage) -> None:
        """Not called for a run that is left to another process."""


WatchRun = Callable[[SessionId, str, Input | None, Cause | None], RunWatch]
"""Takes the session, the run's ID and, unless the run is resumed, its first input."""


@dataclass(frozen=True, slots=True)
class AgentDefinition:
    """All that makes an agent. `model` is one of the operator's names."""

    system_prompt: str
    toolbox: Toolbox
    hooks: HookChain
    resources: Resources | None = None
    model: str = DEFAULT_MODEL
    name: str = DEFAULT_AGENT
    skills: tuple[str, ...] = ("*",)
    handoffs: Mapping[str, str] = field(default_factory=dict)
    """By the names of their tools: the agents that it may hand over to."""
    helpers: Mapping[str, str] = field(default_factory=dict)
    """Likewise, those that it may give a task."""


@dataclass(slots=True)
class Setup:
    """`agent` has what all agents share: the whole catalogue, all skills, and the hooks of `[agent]`."""

    models: Mapping[str, Model]
    agent: AgentDefinition
    settings: AgentSettings = field(default_factory=AgentSettings)
    tools: ToolSettings = field(default_factory=ToolSettings)
    budget: Budget = field(default_factory=Budget)
    compaction: CompactionSettings = field(default_factory=CompactionSettings)
    tools_may_come: Callable[[], bool] = lambda: False
    """Whether a tool server has yet to say what it offers."""
    rank_tools: Callable[[str, Container[str]], Awaitable[list[Match]]] | None = None
    """The catalogue's tools that fit a text best, of those with the given names."""
    can_show: Callable[[dict[str, Any]], bool] = lambda _: True
    """Whether a request for approval with these arguments reaches frontends uncut."""
    watch_run: WatchRun | None = None
    keep_prompt: Callable[[str, Prompt], None] | None = None
    """Stores a version of a prompt, unless it has. Without it, the journal says nothing of requests."""
    why_not_upgraded: Callable[[], str | None] = lambda: None
    """What keeps this deployment from using what format 2 has added."""
    memories: Memories = field(default_factory=lambda: Memories(ProcessKeeper(), MemorySettings()))
    files: FileReader = field(default_factory=lambda: FileReader(FileSettings()))
    replica: str = field(default_factory=new_id)
    quarantines: dict[int, asyncio.Semaphore] = field(default_factory=dict)
    """By how many runs each lets through at a time."""
    servers: ServerTexts | None = None
    agents: Mapping[str, AgentDefinition] = field(default_factory=dict)
    depth: int = 0
    """0 for a thread, 1 for its helpers, 2 for theirs."""
    known_metadata: dict[str, Any] = field(default_factory=dict)
    """For a helper: what the model that asked it was told of the sender."""

    def agent_of(self, branch: Branch) -> AgentDefinition:
        """A stored handoff may name an agent that the operator has since removed."""
        return self.agents.get(branch.agent or DEFAULT_AGENT) or self.agents.get(DEFAULT_AGENT, self.agent)

    def model_name(self, branch: Branch) -> str:
        """Likewise, the sender's stored choice may name a model that is gone."""
        return branch.model if branch.model and branch.model in self.models else self.agent_of(branch).model

    def attribution(self, branch: Branch) -> RequestInfo | None:
        """Whose usage a summary or an error is."""
        if not self.keep_prompt:
            return None
        return RequestInfo(agent=self.agent_of(branch).name, model=self.models[self.model_name(branch)].name)

    def why_not_format_2(self, state: State) -> str | None:
        return self.why_not_upgraded() if state.format < 2 else None

    def require_format_2(self, state: State, feature: str) -> None:
        """Raises `AgentError` rather than write what another replica could not read."""
        if problem := self.why_not_format_2(state):
            raise AgentError("busy", f"{feature} cannot be used yet: {problem}")


class Host(Protocol):
    """The service's thread, or the library's `Agent`."""

    def on_event(self, event: Event) -> None: ...

    async def on_reply(self, reply: Reply) -> None:
        """Hands over a reply that has been stored."""

    async def on_saved(self) -> None:
        """Brings what follows from the state up to date: lists, and a `Timer` at the session's next deadline."""

    def inputs_to_park(self, input_ids: list[str]) -> list[Input]:
        """Those of these that are not acknowledged yet; none if they have to stay so."""

    def acknowledge(self, inputs: list[Input]) -> None: ...

    def on_idle(self, error: Exception | None) -> None:
        """The work has run out, been suspended or, with an error, left the conversation unusable."""

    async def fetch(self, waiting: Input) -> UserMessage:
        """The content of a message that was submitted without, after the guards. Raises `AgentError` to refuse it."""

    async def load_helper(self, helper_id: str) -> Session:
        """The session of one of the thread's helpers, at any depth. It is empty at first."""

    def on_helper_event(self, event: Event) -> None:
        """An event that the sender does not get."""

    def on_helper_end(self, helper_id: str) -> None:
        """The helper's session is not needed any more."""

    async def wait_for_lease(self) -> bool:
        """Returns once this process may act. True if it had to wait, when another may have acted meanwhile."""

    async def erase_other_data(self, marker: Deleted, *, all_threads: bool) -> None:
        """Erases what is kept of the thread outside its journal, or all else that is kept of the sender."""


def system_prompt(setup: Setup, branch: Branch) -> str:
    agent = setup.agent_of(branch)
    base, resources = agent.system_prompt, agent.resources
    if branch.active_tools == []:
        return base
    prompt = resources.extend_prompt(base, agent.skills) if resources else base
    return setup.servers.with_instructions(prompt, agent.toolbox.tools) if setup.servers else prompt


def offered_tools(setup: Setup, branch: Branch) -> tuple[Tool, ...]:
    agent = setup.agent_of(branch)
    tools = agent.toolbox.tools
    if branch.active_tools == []:
        return ()
    if setup.tools.discovery == "search" or (setup.tools.discovery == "lazy" and not branch.tools_listed):
        return _with_found(_split(setup, branch), tuple(branch.found_tools))
    return tools if branch.active_tools is None else _subset(tools, frozenset(branch.active_tools))


def findable_tools(setup: Setup, branch: Branch) -> Mapping[str, Tool]:
    """By name: those that the agent and the sender's choice allow, and that are offered only once they are found."""
    return _split(setup, branch).findable


@dataclass(frozen=True, slots=True, eq=False)
class _Split:
    pinned: tuple[Tool, ...]
    findable: Mapping[str, Tool]


def _split(setup: Setup, branch: Branch) -> _Split:
    agent, active = setup.agent_of(branch), branch.active_tools
    pinned = (*_BUILT_IN, *agent.handoffs, *agent.helpers, *setup.tools.pinned)
    if setup.tools.discovery == "search":  # no word of a message calls for the tools of memory
        pinned += (SEARCH_TOOLS, *(tool.name for tool in setup.memories.tools))
        active = active and [*active, SEARCH_TOOLS]
    tools = agent.toolbox.tools if active is None else _subset(agent.toolbox.tools, frozenset(active))
    return _split_by(tools, pinned)


@functools.lru_cache(maxsize=64)
def _split_by(tools: tuple[Tool, ...], patterns: tuple[str, ...]) -> _Split:
    pinned = tuple(tool for tool in tools if any(fnmatch.fnmatchcase(tool.name, one) for one in patterns))
    return _Split(pinned, {tool.name: tool for tool in tools if tool not in pinned})


@functools.lru_cache(maxsize=1024)
def _with_found(split: _Split, found: tuple[str, ...]) -> tuple[Tool, ...]:
    return (*split.pinned, *(split.findable[name] for name in found if name in split.findable))


@functools.lru_cache(maxsize=64)  # providers encode a tuple of tools once, and know it by its identity
def _subset(tools: tuple[Tool, ...], names: frozenset[str]) -> tuple[Tool, ...]:
    return tuple(tool for tool in tools if tool.name in names or tool.name in _BUILT_IN)
