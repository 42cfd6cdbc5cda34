"""A run of the loop over a stored session, be it new, woken, or picked up after a crash."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import structlog
from msgspec.structs import replace

from natter.agent.errors import AgentError, Parked
from natter.agent.events import AgentEnd, AgentStart, AgentUpdate, Event, MessageEnd, MessageStart
from natter.agent.guards import without_unchecked_text
from natter.agent.loop import close_run, open_turn, run_loop
from natter.agent.messages import (
    AssistantMessage,
    CustomMessage,
    Message,
    Text,
    ToolCall,
    UserMessage,
    text_of,
    visible,
)
from natter.agent.repeats import check_repeats
from natter.agent.run import CallRules, Ending, Live
from natter.agent.state import (
    ApprovalDecided,
    CallFinished,
    CallLeftOpen,
    CallStarted,
    Joined,
    RunState,
    merged_metadata,
)
from natter.agent.text import new_id, plain
from natter.agent.tool import Tool
from natter.conversation.agents import handed_to
from natter.conversation.answers import check_retries, with_data
from natter.conversation.budgets import check_run
from natter.conversation.context import RunContext
from natter.conversation.discovery import activate
from natter.conversation.files import RunFiles
from natter.conversation.job import Job, joined
from natter.conversation.moment import note_moment
from natter.conversation.queue import InputQueue
from natter.conversation.schedules import Scheduler
from natter.conversation.setup import Setup, findable_tools
from natter.conversation.waits import Waits
from natter.conversation.withholding import withhold_cause, withhold_refused_turn
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Continue, Input
from natter.session.entries import TOOL_USAGE, AgentChange, Custom, Entry, MessageEntry, reported_usage
from natter.session.journal import Attempted

log = structlog.get_logger()

_UNWATCHED = contextlib.nullcontext()
_TOOL_SERVER_WAIT_S = 120


class AgentRun(Job):
    """The loop's `Run`. It starts with `fresh` inputs or with a `cause`; otherwise it is the journal's own."""

    def __init__(
        self,
        setup: Setup,
        writer: SessionWriter,
        queue: InputQueue,
        waits: Waits,
        memo: dict[object, Any],
        fresh: Sequence[Input] = (),
        cause: Joined | None = None,
    ) -> None:
        if cause:
            writer.session.stage(cause)
        self.state = state = writer.session.state.run or RunState(new_id())
        super().__init__(setup, writer, state.id, state.inputs or [joined(state.id, one) for one in fresh])
        self.live, self.waits = Live(), waits
        self.rules: CallRules = setup.tools
        self.context = RunContext(self, memo)
        self.seconds = 0.0
        self._queue, self._fresh = queue, fresh
        self._inherited: dict[str, Any] | None = None
        self._is_woken = bool(cause or state.parked_on)
        if not state.parked_on:
            self.emit(AgentStart(self.input_ids, not (fresh or cause), self.inputs[0].cause))
            waits.announce()
        elif not state.late_call_id:
            self.live.open_turn = state.turns
        first, why = next(iter(fresh), None), cause.cause if cause else None
        self._watch = setup.watch_run(writer.name, state.id, first, why) if setup.watch_run else None

    async def perform(self) -> Ending:
        if self._fresh:
            await self.session.close_open_calls()
            if isinstance(self._fresh[0].command, Continue):
                unanswered = await self.session.unanswered_inputs()
                self._inherited = merged_metadata(unanswered) or None
                self._fresh[0].output_schema = unanswered[0].output_schema if unanswered else None
        limit_s, started = self.setup.budget.run_seconds, time.monotonic()
        try:
            with self._watch.running() if self._watch else _UNWATCHED:
                async with asyncio.timeout(limit_s - self.state.seconds) if limit_s else _UNWATCHED:
                    ending, schema = await run_loop(self), self.state.output_schema
                    return ending if schema is None else await with_data(self, ending, schema)
        except TimeoutError:
            if not limit_s:
                raise
            raise AgentError("timeout", f"the run took more than {limit_s:g} s") from None
        except Parked:
            self.seconds = time.monotonic() - started
            if self._watch:
                self._watch.park()
            raise

    def finish(self, ending: Ending) -> None:
        if ending.status != "ok" and not self._fresh:
            for call_id in list(self.state.asked):
                self.waits.decide(ApprovalDecided(call_id, False, "the run ended"))
            for call_id in self.state.awaited.keys() - self.state.delivered.keys() - self.state.finished.keys():
                self.waits.polls.abandon(self.state.awaited[call_id])
            if partial := close_run(self, aborted=ending.status == "aborted"):
                ending = replace(ending, content=[Text(text_of(partial.content))], source=partial)
        self.emit(AgentEnd(self.input_ids, ending.status, self.state.usage, ending.error))
        self.writer.answer(self.inputs, ending, self.state.usage, self.context.take_request(with_model=True))
        if ending.stop_reason == "content_filter":
            withhold_refused_turn(self.session)
        elif self.error and not self._fresh:
            withhold_cause(self.session, self.error)
        if self._watch:
            self._watch.finish(self.input_ids, ending, self.state.usage)
        self.context.close()

    @property
    def messages(self) -> Sequence[Message]:
        return self.session.state.branch.messages

    @property
    def schedules(self) -> Scheduler | None:
        if self.setup.depth:
            return None  # a helper's session ends with its answer
        return Scheduler(self.setup, self.session, dict(self.info.metadata) or None, by_sender=True)

    @property
    def files(self) -> RunFiles:
        return RunFiles(self.setup, self.session)

    def add(self, message: Message, entry_id: str | None = None, message_id: str | None = None) -> None:
        if type(message) is AssistantMessage:
            entry: Entry = self.session.add(
                MessageEntry, message, None, None, self.context.take_request(), entry_id=entry_id
            )
        else:
            entry = self.session.add_message(message, entry_id, message_id)
        if entry_id is None:
            self.emit(MessageStart(entry.id, message.role))
        self.emit(MessageEnd(entry.id, message.role, visible(message, self.context.show_reasoning), message_id))

    def stage(self, note: CallStarted | CallFinished | CallLeftOpen) -> None:
        self.session.stage(note)

    def emit(self, event: Event) -> None:
        event.run_id = self.run_id
        self.writer.emit(without_unchecked_text(event) if "check_output" in self.hooks else event)

    async def save(self) -> None:
        await self.writer.save()

    async def go_ahead(self) -> None:
        await self.writer.save()
        while await self.writer.host.wait_for_lease():
            # This write fails if another replica has picked the run up.
            self.session.stage(Attempted(self.inputs[0].input_id, self.setup.replica))
            await self.writer.save()

    async def begin_turn(self) -> str | None:
        gave_way, self.live.has_given_way, queue = self.live.has_given_way, False, self._queue
        if self.agent.handoffs and (agent := handed_to(self.setup, self.session.state.branch)):
            self.session.add(AgentChange, agent)
            self.emit(AgentUpdate(agent))
        if gave_way and (self.state.output_schema is not None or not queue.has_plain_message_next):
            return "waiting"
        if not self.session.state.paused:
            self._check_limits()
        open_turn(self, self.state.turns + 1)
        admitted = self._fresh or await (queue.take_next if gave_way else queue.take_steering)(self.writer)
        if self.setup.settings.prompt_time or self.setup.settings.prompt_metadata:
            self._note_moment(admitted)
        for one in admitted:
            self._admit(one)
        assert self.session.state.run
        self._fresh, self.state = (), self.session.state.run
        self.inputs = self.state.inputs
        return "paused" if self.session.state.paused else None

    def spend(self, tool: Tool, usage: object) -> None:
        if checked := reported_usage(plain(usage)):
            self.session.add(Custom, TOOL_USAGE, plain(checked) | {"tool": tool.name, "agent": self.agent.name})
        else:
            log.warning("tool_usage_ignored", tool_name=tool.name)

    def activate(self, call: ToolCall, names: object) -> None:
        if self.setup.tools.discovery != "eager":
            listed = names if isinstance(names, list | tuple | set | frozenset) else [names]
            activate(self.setup, self.session, self.find_tool(call.name), map(str, listed))

    def find_tool(self, name: str) -> Tool | None:
        # The agent that made a call which was left open may have handed over since.
        tools = (
            (*self.context.tools, *self.setup.agent.toolbox.tools) if self.state.late_call_id else self.context.tools
        )
        found = next((tool for tool in tools if tool.name == name), None)
        if not found and self.setup.tools.discovery == "search":  # it may have made room since it was called
            return findable_tools(self.setup, self.session.state.branch).get(name)
        return found

    async def wait_for_tool(self, name: str) -> Tool | None:
        deadline = time.monotonic() + _TOOL_SERVER_WAIT_S
        while not (tool := self.find_tool(name)) and self.setup.tools_may_come() and time.monotonic() < deadline:
            self.check_suspended()
            await self.save()
            await asyncio.sleep(0.1)
        return tool

    def _check_limits(self) -> None:
        settings = self.setup.settings
        check_run(self.state, settings.max_turns, self.setup.budget)
        self.writer.check_day()
        if self.state.output_schema is not None:
            check_retries(self)
        if self.state.turns > settings.max_repeats:
            check_repeats(self.messages, settings.max_repeats)

    def _note_moment(self, admitted: Sequence[Input]) -> None:
        is_due, self._is_woken = self._is_woken or bool(admitted), False
        if is_due or self.state.turns:  # before the first turn, `before_run` expects the sender's messages last
            metadata = merged_metadata(joined(self.run_id, one) for one in admitted)
            note_moment(self.setup, self.session, metadata, is_due=is_due)

    def _admit(self, one: Input) -> None:
        if one.message:
            self.add(one.message if one.is_expanded else self._expanded(one.message), message_id=one.id)
        self.session.stage(joined(self.run_id, one, self._inherited if one.command else None))
        if self._watch:
            self._watch.join(one)

    def _expanded(self, message: UserMessage | CustomMessage) -> Message:
        resources, parts = self.setup.agent.resources, message.content
        if resources and isinstance(message, UserMessage) and isinstance(parts[0], Text):
            return UserMessage([Text(resources.expand(parts[0].text)), *parts[1:]])
        return message
