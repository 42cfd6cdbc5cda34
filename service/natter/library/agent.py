"""`natter.Agent`: the service's conversation, hosted by the caller's own event loop."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar, overload

import msgspec
from msgspec import field
from msgspec.structs import replace

from natter.agent.callbacks import import_object
from natter.agent.errors import AgentError, ConfigError, NatterError
from natter.agent.events import Event, Reply, ToolApprovalRequested, ToolCallWaiting
from natter.agent.hooks import HookChain
from natter.agent.messages import Content, CustomMessage, Message, Text, Usage, UserMessage, is_blank, paired, storable
from natter.agent.model import DEFAULT_MODEL, Model, ModelRequest, ThinkingLevel
from natter.agent.settings import Section, to_section
from natter.agent.text import new_id, plain, well_formed
from natter.agent.tool import Tool
from natter.conversation.agents import check_tool_names, define_agents
from natter.conversation.memory import Memories, MemorySettings
from natter.conversation.schedules import schedule_views
from natter.conversation.settings import DEFAULT_AGENT, AgentSettings, Budget, NamedAgent
from natter.conversation.setup import AgentDefinition, Setup
from natter.conversation.waits import wait_events
from natter.files.reader import FileReader, FileSettings
from natter.library.host import LocalHost
from natter.llm.function import FunctionModel
from natter.protocol.inputs import Abort, Command, Continue, Input, Mode, Reset
from natter.protocol.responses import ScheduleView
from natter.resources.settings import ResourceSettings, load_resources
from natter.session.compaction import CompactionSettings
from natter.session.memories import Memory, MemoryKeeper
from natter.session.store import MemoryStore, Store
from natter.tools.catalogue import Catalogue
from natter.tools.loading import load_tools
from natter.tools.output_type import OutputType
from natter.tools.python import tools_of
from natter.tools.settings import ToolSettings
from natter.tools.workspace.settings import WorkspaceSettings, load_workspace

T = TypeVar("T")
AnyModel = Model | Callable[[ModelRequest], Awaitable[Any]]
Said = str | Sequence[Content] | CustomMessage
_CLOSED = "the agent is closed"
_open_agents: "weakref.WeakSet[Agent]" = weakref.WeakSet()


@dataclass(frozen=True, slots=True)
class AgentState:
    """An agent at one moment.

    `entry_ids` runs parallel to `messages`, the current context. `usage` is over all branches.
    """

    messages: Sequence[Message]
    entry_ids: Sequence[str]
    is_running: bool
    waiting: int
    pending_approvals: Sequence[ToolApprovalRequested]
    model: str
    thinking_level: ThinkingLevel | None
    tools: Sequence[str] | None
    usage: Usage
    waiting_calls: Sequence[ToolCallWaiting] = ()
    schedules: Sequence[ScheduleView] = ()
    paused: bool = False
    agent: str = DEFAULT_AGENT


class Agent:
    """One conversation. Every input ends in a `Reply`; one with an error is raised as an `AgentError`.

    The methods that return a future act whether or not it is awaited. `settings` holds sections of the
    configuration. `messages` begin a session that the store lacks.
    """

    def __init__(
        self,
        model: AnyModel,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        system_prompt: str | None = None,
        messages: Iterable[Message | Mapping[str, Any]] = (),
        hooks: Iterable[object] = (),
        models: Mapping[str, AnyModel] | None = None,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        store: Store | None = None,
        session_id: str = "default",
    ) -> None:
        store, self._session_id = store or MemoryStore(), session_id
        self._setup = build_setup(model, models or {}, tools, system_prompt, hooks, settings or {}, store.memories)
        self._host = LocalHost(self._setup, store, session_id, to_history(messages))
        _open_agents.add(self)

    @overload
    async def prompt(
        self, content: Said, *, metadata: dict[str, Any] | None = None, output_schema: Mapping[str, Any] | None = None
    ) -> Reply: ...

    @overload
    async def prompt(self, content: Said, *, metadata: dict[str, Any] | None = None, output: type[T]) -> T: ...

    async def prompt(
        self,
        content: Said,
        *,
        metadata: dict[str, Any] | None = None,
        output_schema: Mapping[str, Any] | None = None,
        output: type[T] | None = None,
    ) -> Reply | T:
        """Runs after whatever is under way. With `output`, returns the answer as that type instead of the reply."""
        if output is None:
            return await self.follow_up(content, metadata=metadata, output_schema=output_schema)
        wanted = OutputType(output, output_schema)
        return wanted.read(await self.follow_up(content, metadata=metadata, output_schema=wanted.schema))

    def steer(self, content: Said, *, metadata: dict[str, Any] | None = None) -> asyncio.Future[Reply]:
        """Joins the run under way once its current tool batch ends, and shares its reply."""
        return self._say(content, "steer", metadata)

    def follow_up(
        self, content: Said, *, metadata: dict[str, Any] | None = None, output_schema: Mapping[str, Any] | None = None
    ) -> asyncio.Future[Reply]:
        """Queues a message that waits until the run under way has ended, and gets its own reply."""
        return self._say(content, "follow_up", metadata, output_schema)

    def abort(self) -> asyncio.Future[Reply]:
        """Stops the run. Its messages, and all that wait, are answered as `aborted`."""
        return self._send(Abort())

    def clear(self, mode: Literal["steer", "follow_up"] | None = None) -> asyncio.Future[Reply]:
        """Answers the waiting messages of that mode, or all of them, as `aborted`. The run goes on."""
        return self.command("clear", mode=mode)

    def reset(self) -> asyncio.Future[Reply]:
        """Aborts, and starts an empty context. The old one stays in the session's tree."""
        return self._send(Reset())

    def approve(
        self,
        call_id: str,
        approved: bool = True,
        reason: str | None = None,
        *,
        arguments: dict[str, Any] | None = None,
        by: str | None = None,
    ) -> asyncio.Future[Reply]:
        """Allows or refuses a tool call that waits for approval. `arguments` correct it, and `by` says who decided."""
        return self.command("approve", call_id=call_id, approved=approved, reason=reason, arguments=arguments, by=by)

    def resolve(self, call_id: str, content: object, *, is_error: bool = False) -> asyncio.Future[Reply]:
        """Delivers the result of a call that was deferred."""
        return self.command("resolve", call_id=call_id, content=content, is_error=is_error)

    async def memories(self) -> list[Memory]:
        """What the model remembers of the user, oldest first. It outlasts `reset`."""
        return await self._setup.memories.keeper.read(self._session_id)

    def forget(self, memory_id: str | None = None, *, all: bool = False) -> asyncio.Future[Reply]:
        """Erases one memory, or `all` of them."""
        return self.command("forget", memory_id=memory_id, all=all)

    def command(self, type: str, **fields: Any) -> asyncio.Future[Reply]:
        """Any command of the protocol, with an operator's rights, such as `command("configure", model="fast")`."""
        try:
            return self._send(msgspec.convert(plain(fields) | {"type": type}, Command))
        except msgspec.ValidationError as error:
            raise AgentError("invalid_message", str(error)) from None

    async def resume(self) -> Reply:
        """Finishes the run that a crash left in the store, or else runs again from where the history ends."""
        if self not in _open_agents:
            raise NatterError(_CLOSED)
        return await (await self._host.resume() or self._send(Continue()))

    def subscribe(self, listener: Callable[[Event], object]) -> Callable[[], None]:
        """The listener gets every event, in order, and must not block. Returns the function that unsubscribes."""
        return self._host.listeners.add(listener)

    def subscribe_replies(self, listener: Callable[[Reply], object]) -> Callable[[], None]:
        """Like `subscribe`, for every reply: also those with a `cause`, which no future waits for."""
        return self._host.reply_listeners.add(listener)

    async def wait_for_idle(self) -> None:
        """Returns once nothing runs or waits."""
        await self._host.wait_for_idle()

    @property
    def state(self) -> AgentState:
        """A stored session shows once the agent has been entered or used."""
        state, conversation = self._host.state, self._host.conversation
        branch, waits = state.branch, wait_events(state)
        return AgentState(
            messages=tuple(branch.messages),
            entry_ids=tuple(branch.entry_ids),
            is_running=not self._host.is_idle,
            waiting=len(conversation.queue.inputs) if conversation else 0,
            pending_approvals=[one for one in waits if isinstance(one, ToolApprovalRequested)],
            model=self._setup.model_name(branch),
            thinking_level=branch.thinking_level,
            tools=branch.active_tools,
            usage=state.totals.usage,
            waiting_calls=[one for one in waits if isinstance(one, ToolCallWaiting)],
            schedules=schedule_views(state),
            paused=state.paused,
            agent=self._setup.agent_of(branch).name,
        )

    async def aclose(self) -> None:
        """Aborts what is under way, and closes the connections of the models that no other agent uses.

        A run that only waits for a late result or an operator stays parked in the store.
        """
        try:
            if self._host.conversation and self._host.only_waits:
                await self._host.conversation.writer.save()
            elif not self._host.is_idle:
                await self.abort()
        finally:
            await self._host.close(NatterError(_CLOSED))
            await self._setup.agent.hooks.aclose()
            _open_agents.discard(self)
            for model in self._setup.models.values():
                if not any(model is used for other in _open_agents for used in other._setup.models.values()):
                    await model.aclose()

    async def __aenter__(self) -> Self:
        await self._host.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _say(
        self, content: Said, mode: Mode, metadata: dict[str, Any] | None, output_schema: object = None
    ) -> asyncio.Future[Reply]:
        new = Input(message=to_prompt(content), mode=mode, metadata=to_object(metadata, "metadata"))
        new.output_schema = to_object(output_schema, "output_schema")
        return self._submit(new)

    def _send(self, command: Command) -> asyncio.Future[Reply]:
        return self._submit(Input(command=command, from_operator=True))

    def _submit(self, new: Input) -> asyncio.Future[Reply]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("call the agent from its event loop; a sync tool or hook runs on a thread") from None
        new.id = new.key = new_id()
        new.arrived = new.first_arrived = time.time_ns()
        return self._host.send(new)


class _Settings(Section, frozen=True):
    agent: AgentSettings = field(default_factory=AgentSettings)
    agents: dict[str, NamedAgent] = field(default_factory=dict)
    tools: ToolSettings = field(default_factory=ToolSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    workspace: WorkspaceSettings = field(default_factory=WorkspaceSettings)
    files: FileSettings = field(default_factory=FileSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    budget: Budget = field(default_factory=Budget)
    compaction: CompactionSettings = field(default_factory=CompactionSettings)


def build_setup(
    model: Any,
    models: Mapping[str, Any],
    tools: Iterable[Tool | Callable[..., Any]],
    system_prompt: str | None,
    hooks: Iterable[object],
    sections: Mapping[str, Mapping[str, Any]],
    keeper: MemoryKeeper,
) -> Setup:
    if DEFAULT_MODEL in models:
        raise ConfigError(f'models: "{DEFAULT_MODEL}" is the name of `model`; choose another')
    settings = to_section(sections, _Settings)
    agent = (
        settings.agent if system_prompt is None else replace(settings.agent, system_prompt=well_formed(system_prompt))
    )
    memories = Memories(keeper, settings.memory)
    all_tools = [*load_tools(settings.tools), *[tool for given in tools for tool in tools_of(given)], *memories.tools]
    named_hooks = [import_object(path, "agent.hooks") for path in agent.hooks]
    workspace = load_workspace(settings.workspace, settings.tools.max_result_chars)
    catalogue = Catalogue(settings.tools, all_tools, list_tools=settings.tools.discovery == "lazy", workspace=workspace)
    resources = load_resources(settings.resources, catalogue, settings.tools.max_result_chars)
    setup = Setup(
        {name: _as_model(one) for name, one in {**models, DEFAULT_MODEL: model}.items()},
        AgentDefinition(
            agent.system_prompt,
            catalogue,
            HookChain([*named_hooks, *hooks], agent.hook_timeout_s, fail=agent.hook_failure == "fail"),
            resources,
        ),
        agent,
        settings.tools,
        settings.budget,
        settings.compaction,
        rank_tools=catalogue.rank,
        memories=memories,
        files=FileReader(
            settings.files, keeps_pdfs=any(getattr(one, "reads_pdf", False) for one in (model, *models.values()))
        ),
    )
    setup.agents = define_agents(setup, settings.agents)
    check_tool_names(setup, settings.agents)
    return setup


def to_prompt(content: str | Sequence[Content] | CustomMessage) -> UserMessage | CustomMessage:
    try:
        if isinstance(content, CustomMessage):
            return storable(content)
        message = storable(UserMessage([Text(content)] if isinstance(content, str) else list(content)))
    except (TypeError, ValueError) as error:
        raise AgentError("invalid_message", str(error)) from None
    if is_blank(message.content):
        raise AgentError("invalid_message", "the message is empty")
    return message


def to_object(given: object, name: str) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise AgentError("invalid_message", f"`{name}` must be a mapping, not a {type(given).__name__}")
    copy: dict[str, Any] = plain(dict(given))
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
