"""`natter.Agent`: the service's conversation, hosted by the caller's own event loop."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from natter.agent.errors import AgentError, NatterError
from natter.agent.events import Event, ToolApprovalRequested
from natter.agent.messages import Content, CustomMessage, Message, Usage
from natter.agent.model import Model, ModelRequest, ThinkingLevel
from natter.agent.reply import Reply
from natter.agent.stamps import new_id
from natter.agent.text import plain
from natter.agent.tool import Tool
from natter.conversation.approvals import request_event
from natter.conversation.inputs import Abort, Command, Continue, Input, Mode, Prompt, Reset
from natter.library.arguments import build_setup, to_history, to_metadata, to_prompt
from natter.library.host import LocalHost
from natter.session.memory import MemoryStore
from natter.session.store import Store

AnyModel = Model | Callable[[ModelRequest], Awaitable[Any]]
Said = str | Sequence[Content] | CustomMessage

_CLOSED = "the agent is closed"
_open_agents: "weakref.WeakSet[Agent]" = weakref.WeakSet()


@dataclass(frozen=True, slots=True)
class AgentState:
    """`entry_ids` runs parallel to `messages`, the current context. `usage` is over all branches."""

    messages: Sequence[Message]
    entry_ids: Sequence[str]
    is_running: bool
    waiting: int
    pending_approvals: Sequence[ToolApprovalRequested]
    model: str
    thinking_level: ThinkingLevel | None
    tools: Sequence[str] | None
    usage: Usage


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
        self._setup = build_setup(model, models or {}, tools, system_prompt, hooks, settings or {})
        self._host = LocalHost(self._setup, store or MemoryStore(), session_id, to_history(messages))
        _open_agents.add(self)

    async def prompt(self, content: Said, *, metadata: dict[str, Any] | None = None) -> Reply:
        """Runs after whatever is under way."""
        return await self.follow_up(content, metadata=metadata)

    def steer(self, content: Said, *, metadata: dict[str, Any] | None = None) -> asyncio.Future[Reply]:
        """Joins the run under way once its current tool batch ends, and shares its reply."""
        return self._say(content, "steer", metadata)

    def follow_up(self, content: Said, *, metadata: dict[str, Any] | None = None) -> asyncio.Future[Reply]:
        return self._say(content, "follow_up", metadata)

    def abort(self) -> asyncio.Future[Reply]:
        return self._send(Abort())

    def reset(self) -> asyncio.Future[Reply]:
        return self._send(Reset())

    def approve(self, call_id: str, approved: bool = True, reason: str | None = None) -> asyncio.Future[Reply]:
        return self.command("approve", call_id=call_id, approved=approved, reason=reason)

    def command(self, type: str, **fields: Any) -> asyncio.Future[Reply]:
        """Any command of the protocol, such as `command("configure", model="fast")`."""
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

    async def wait_for_idle(self) -> None:
        await self._host.wait_for_idle()

    @property
    def state(self) -> AgentState:
        """A stored session shows once the agent has been entered or used."""
        state, conversation = self._host.state, self._host.conversation
        branch, run = state.branch, state.run
        return AgentState(
            messages=tuple(branch.messages),
            entry_ids=tuple(branch.entry_ids),
            is_running=not self._host.is_idle,
            waiting=len(conversation.waiting.inputs) if conversation else 0,
            pending_approvals=[request_event(run, asked) for asked in run.asked.values()] if run else [],
            model=self._setup.model_name(branch.model),
            thinking_level=branch.thinking_level,
            tools=branch.active_tools,
            usage=state.totals.usage,
        )

    async def aclose(self) -> None:
        """Aborts what is under way, and closes the connections of the models that no other agent uses."""
        try:
            if not self._host.is_idle:
                await self.abort()
        finally:
            await self._host.close(NatterError(_CLOSED))
            await self._setup.hooks.aclose()
            _open_agents.discard(self)
            for model in self._setup.models.values():
                if not any(model is used for other in _open_agents for used in other._setup.models.values()):
                    await model.aclose()

    async def __aenter__(self) -> Self:
        await self._host.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _say(self, content: Said, mode: Mode, metadata: dict[str, Any] | None) -> asyncio.Future[Reply]:
        return self._send(Prompt(to_prompt(content), mode), to_metadata(metadata))

    def _send(self, body: Prompt | Command, metadata: dict[str, Any] | None = None) -> asyncio.Future[Reply]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("call the agent from its event loop; a sync tool or hook runs on a thread") from None
        input_id = new_id()
        return self._host.send(Input(input_id, input_id, body, time.time_ns(), metadata=metadata))
