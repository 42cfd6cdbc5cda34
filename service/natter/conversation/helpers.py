"""A session's helpers. Each is a conversation with a journal of its own, and the session is its host.

The session's journal says which helpers there are, whether they have work, and what their calls wait for. So a
helper that waits needs no memory, and the thread's state, timers and lists know its waits without reading it.
"""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from natter.agent.errors import AgentError, UnreadableSession
from natter.agent.events import (
    Event,
    Reply,
    ToolApprovalRequested,
    ToolApprovalResolved,
    ToolCallWaiting,
    ToolExecutionStart,
    ToolExecutionUpdate,
    TurnStart,
)
from natter.agent.hooks import HookChain
from natter.agent.messages import CustomMessage, Text, UserMessage
from natter.agent.state import CALL_RESULT, ResultDelivered
from natter.agent.text import cut, timestamp
from natter.conversation.budgets import SenderLimits, check_spending
from natter.conversation.settings import Budget
from natter.conversation.setup import AgentDefinition, Setup
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Approve, Input, Resolve, Timer
from natter.session.entries import AgentChange
from natter.session.journal import Deleted, Header, HelperChanged, HelperEnded, HelperStarted
from natter.session.session import Session
from natter.session.state import Totals

if TYPE_CHECKING:
    from natter.conversation.conversation import Conversation

_SEPARATOR = "."
"""The sender knows a helper's call by the helper's ID, this, and the call's own ID."""
_EFFECTS = "Calls that it had made may have taken effect."


class Helpers:
    """Only those that have something to do are in memory."""

    def __init__(self, setup: Setup, parent: "Conversation") -> None:
        self.parent, self.setup = parent, setup
        self.loaded: dict[str, _Helper] = {}
        self.is_suspended = False

    @property
    def conversations(self) -> list["Conversation"]:
        return [one.conversation for one in self.loaded.values() if one.conversation]

    @property
    def have_work(self) -> bool:
        """By the journal, so also for those that a crash has left unloaded."""
        helpers = self.parent.session.state.helpers.values()
        return any(one.is_working or not self._is_wanted(one.start) for one in helpers)

    @functools.cached_property
    def limits(self) -> SenderLimits:
        return _HelperLimits(self.parent.writer, self.setup)

    async def update(self) -> bool:
        """Sets one helper to work, or stops one that no call waits for. False if none needed it."""
        for helper_id, helper in self.parent.session.state.helpers.items():
            if not self._is_wanted(start := helper.start):
                await self._stop(start)
            elif helper.is_working and helper_id not in self.loaded:
                await self._send(start, None)
            else:
                continue
            return True
        return False

    def has_call(self, call_id: str) -> bool:
        return call_id.partition(_SEPARATOR)[0] in self.parent.session.state.helpers

    async def settle(self, one: Input, command: Approve | Resolve) -> dict[str, Any]:
        """Has the helper carry out a command for one of its calls. Raises `AgentError` to refuse it."""
        helper_id, _, call_id = command.call_id.partition(_SEPARATOR)
        start = self.parent.session.state.helpers[helper_id].start
        reply = await self._send(start, dataclasses.replace(one, command=replace(command, call_id=call_id)))
        if reply is None:
            raise AgentError("not_found", "the helper that made this call has ended")
        if reply.error:
            raise AgentError(reply.error.code, reply.error.message)
        return (reply.result or {}) | {"call_id": command.call_id}

    async def on_timer(self, timer: Timer) -> None:
        for helper in list(self.parent.session.state.helpers.values()):
            if helper.waits:
                await self._send(helper.start, Input(command=timer))

    async def abort(self) -> list[CustomMessage]:
        """Stops them all. Returns what the model has to be told of those whose calls were left open."""
        state, notices = self.parent.session.state, []
        while state.helpers:
            start = next(iter(state.helpers.values())).start
            if state.open_calls.wait_of(start.call_id):
                text = f"[Not from the user: your earlier call {start.tool_name} was aborted.] {_EFFECTS}"
                details = {"call_id": start.call_id, "tool_name": start.tool_name, "is_error": True}
                notices.append(CustomMessage(CALL_RESULT, [Text(text)], details))
            await self._stop(start)
        return notices

    async def discard(self) -> None:
        """For a deletion, which must not wait for room to store how they ended."""
        for conversation in self.conversations:
            await conversation.close()
        self.loaded.clear()
        for helper in list(self.parent.session.state.helpers.values()):
            self.end(helper.start, None)

    def end(self, start: HelperStarted, result: ResultDelivered | None) -> None:
        """Stages the end, once."""
        session, writer = self.parent.session, self.parent.writer
        if start.helper_id in session.state.helpers:
            if result and self._is_wanted(start):
                session.stage(result)
            session.stage(HelperEnded(start.helper_id))
            writer.once_stored(functools.partial(writer.host.on_helper_end, start.helper_id))

    def _is_wanted(self, start: HelperStarted) -> bool:
        return self.parent.session.state.calls_with(start.call_id).wait_of(start.call_id) is not None

    async def _send(self, start: HelperStarted, one: Input | None) -> Reply | None:
        """Has the helper go on, after this input if there is one. Returns the input's reply."""
        try:
            async with self._open(start) as (helper, conversation):
                if one:
                    await conversation.submit(one)
                await helper.go_on(conversation)
                return helper.command_reply if one else None
        except UnreadableSession as error:
            self.end(start, ResultDelivered(start.call_id, [Text(f"The helper failed: {error}. {_EFFECTS}")], True))
            return None

    async def _stop(self, start: HelperStarted) -> None:
        with contextlib.suppress(UnreadableSession):
            async with self._open(start) as (helper, conversation):
                helper.is_stopped = True
                await conversation.abort()
                await conversation.start()  # tells tool servers of the tasks that nobody waits for any more
        self.end(start, None)

    @contextlib.asynccontextmanager
    async def _open(self, start: HelperStarted) -> AsyncIterator[tuple["_Helper", "Conversation"]]:
        """A conversation takes one input at a time."""
        helper = self.loaded[start.helper_id] = self.loaded.get(start.helper_id) or _Helper(self, start)
        helper.users += 1
        try:
            async with helper.lock:
                helper.command_reply = None
                yield helper, helper.conversation or await helper.load()
        finally:
            helper.users -= 1
            helper.unload_if_idle()


class _Helper:
    """The `Host` of one helper's conversation."""

    def __init__(self, helpers: Helpers, start: HelperStarted) -> None:
        self.conversation: Conversation | None = None
        self.command_reply: Reply | None = None
        self.lock, self.users = asyncio.Lock(), 0
        self.is_stopped = self._has_its_task = False
        self._helpers, self._start, self._parent = helpers, start, helpers.parent
        self._writer, self._host = helpers.parent.writer, helpers.parent.writer.host

    async def load(self) -> "Conversation":
        await self._writer.save()  # no helper acts before its parent's journal has it
        setup, session = self._helpers.setup, await self._host.load_helper(self._start.helper_id)
        parent = self._parent.session.state
        agents = _guarded_by(setup.agent_of(parent.branch).hooks, setup.agents)
        setup = dataclasses.replace(setup, depth=setup.depth + 1, agents=agents, known_metadata=parent.known_metadata)
        self.conversation = type(self._parent)(setup, self._writer.name, session, self, self._helpers.limits)
        if self._helpers.is_suspended:
            self.conversation.suspend()
        return self.conversation

    async def go_on(self, conversation: "Conversation") -> None:
        """The task is an input like any other: it starts the run, finds it under way, or gets the stored reply."""
        start, session = self._start, conversation.session
        if self._has_its_task or start.helper_id not in self._parent.session.state.helpers:
            return
        self._has_its_task = True
        if session.state.leaf_id is None:
            if session.state.header is None:
                session.stage(Header(2, session.id, timestamp(), self._parent.session.id, {"call_id": start.call_id}))
            session.add(AgentChange, start.agent)
        task = UserMessage([Text(start.task)])
        await conversation.submit(Input(start.helper_id, start.helper_id, message=task, metadata=start.metadata))
        if not conversation.session.state.attempt:
            conversation.waits.announce()
        await conversation.writer.save(refresh=True)

    def unload_if_idle(self) -> None:
        if not self.users and not (self.conversation and self.conversation.is_working):
            self._helpers.loaded.pop(self._start.helper_id, None)

    def on_event(self, event: Event) -> None:
        """The sender gets a helper's waits, and its steps as the progress of the call that asked it."""
        start, step = self._start, None
        match event:
            case ToolApprovalRequested() | ToolApprovalResolved() | ToolCallWaiting():
                self._writer.emit(replace(event, call_id=self._outer(event.call_id), run_id=start.run_id))
            case TurnStart():
                step = "Thinking"
            case ToolExecutionStart():
                step = event.label or event.tool_name
            case ToolExecutionUpdate():
                step = event.message
            case _:
                self._host.on_helper_event(event)
        if step:
            self._writer.emit(ToolExecutionUpdate(start.call_id, start.tool_name, step, run_id=start.run_id))

    async def on_reply(self, reply: Reply) -> None:
        if self._start.helper_id not in reply.in_reply_to:
            self.command_reply = reply
        elif not (self.is_stopped or self._helpers.is_suspended):
            self._stage_change()
            text = cut(_result_text(reply), self._helpers.setup.tools.max_result_chars)
            self._helpers.end(self._start, ResultDelivered(self._start.call_id, [Text(text)], reply.status != "ok"))
            await self._writer.save()
            await self._parent.start()

    async def on_saved(self) -> None:
        """During a handover the parent's journal may have a new owner, who reads all this again."""
        if not self._helpers.is_suspended:
            self._stage_change()
            await self._writer.save()

    def on_idle(self, error: Exception | None) -> None:
        self.unload_if_idle()
        self._parent.on_helper_idle(error)

    def inputs_to_park(self, input_ids: list[str]) -> list[Input]:
        return []

    def acknowledge(self, inputs: list[Input]) -> None:
        pass

    async def fetch(self, waiting: Input) -> UserMessage:
        raise AssertionError("a task comes with its content")

    async def erase_other_data(self, marker: Deleted, *, all_threads: bool) -> None:
        raise AssertionError("a helper is erased with its thread")

    async def wait_for_lease(self) -> bool:
        return await self._host.wait_for_lease()

    async def load_helper(self, helper_id: str) -> Session:
        return await self._host.load_helper(helper_id)

    def on_helper_event(self, event: Event) -> None:
        self._host.on_helper_event(event)

    def on_helper_end(self, helper_id: str) -> None:
        self._host.on_helper_end(helper_id)

    def _stage_change(self) -> None:
        if not (self.conversation and (known := self._parent.session.state.helpers.get(self._start.helper_id))):
            return
        state = self.conversation.session.state
        is_working = not (state.run and state.run.is_parked) or self.conversation.helpers.have_work
        waits = [replace(wait, call_id=self._outer(wait.call_id)) for wait in state.shown_waits]
        if (is_working, waits, state.totals.usage) != (known.is_working, known.waits, known.usage):
            change = HelperChanged(self._start.helper_id, is_working, waits, state.totals.usage, timestamp())
            self._parent.session.stage(change)

    def _outer(self, call_id: str) -> str:
        return f"{self._start.helper_id}{_SEPARATOR}{call_id}"


class _HelperLimits(SenderLimits):
    """What a helper spends is added to its parent's run and day, so those are what it is held to."""

    def __init__(self, parent: SessionWriter, setup: Setup) -> None:
        super().__init__(running_threads=setup.tools.max_parallel)
        self._parent = parent
        if setup.depth:
            self.runs = parent.limits.runs  # the thread's helpers share them, at any depth

    def check_day(self, thread_id: str, totals: Totals, budget: Budget) -> None:
        self._parent.check_day()
        if run := self._parent.session.state.run:
            check_spending(run.usage, budget)


def _guarded_by(hooks: HookChain, agents: Mapping[str, AgentDefinition]) -> Mapping[str, AgentDefinition]:
    """The sender sees a helper's progress and waiting calls, so they pass the guards of the agent that asked."""
    if "check_output" not in hooks:
        return agents
    return {
        name: dataclasses.replace(agent, hooks=agent.hooks.with_output_guards_of(hooks))
        for name, agent in agents.items()
    }


def _result_text(reply: Reply) -> str:
    if reply.status == "ok":
        return reply.text or "The helper finished with no answer."
    cause = f"failed ({reply.error.code}): {reply.error.message}" if reply.error else "was stopped"
    return f"The helper {cause}. {_EFFECTS}"
