"""A run of the loop over a stored session, be it new or picked up after a crash."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Sequence
from typing import Any

import structlog
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.events import AgentEnd, AgentStart, Event, MessageEnd, MessageStart
from natter.agent.hooks import Request, RunStart, checked_start
from natter.agent.loop import close_run, run_loop
from natter.agent.messages import CustomMessage, Message, Text, ToolCall, ToolMessage, UserMessage, text_of, visible
from natter.agent.repeats import check_repeats
from natter.agent.run import CallRules, Deltas, Ending
from natter.agent.text import new_id
from natter.agent.tool import Tool
from natter.conversation.approvals import Approvals, decide
from natter.conversation.budgets import RunClock, check_day, check_run
from natter.conversation.job import Job, joined, with_images
from natter.conversation.queue import InputQueue
from natter.conversation.setup import Setup, offered_tools, system_prompt
from natter.conversation.summaries import compact
from natter.conversation.withholding import withhold_cause, withhold_refused_turn
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Continue, Input, Prompt
from natter.session import compaction
from natter.session.branch import fixed_tokens
from natter.session.journal import ApprovalAsked, Attempted, CallFinished, CallStarted, Prepared
from natter.session.state import RunState

log = structlog.get_logger()

_UNWATCHED = contextlib.nullcontext()
_TOOL_SERVER_WAIT_S = 120


class AgentRun(Job):
    """The loop's `Run`. With no `fresh` input, it is the run that the journal shows as unfinished."""

    def __init__(
        self, setup: Setup, writer: SessionWriter, waiting: InputQueue, memo: dict[object, Any], fresh: Sequence[Input]
    ) -> None:
        unfinished = writer.session.state.run
        run_id = unfinished.id if unfinished else new_id()
        inputs = unfinished.inputs if unfinished else [joined(run_id, one) for one in fresh]
        super().__init__(setup, writer, run_id, inputs)
        self.hooks, self.show_reasoning, self.memo = setup.hooks, setup.agent.show_reasoning, memo
        self.rules: CallRules = setup.tools
        self.max_repeats = setup.agent.max_repeats
        self.executing: dict[str, float] = {}
        self.returned: set[str] = set()
        self.streaming: Deltas | None = None
        self.open_turn: int | None = None
        self._waiting, self._fresh = waiting, fresh
        self._state = unfinished or RunState(run_id)
        self._clock = RunClock()
        self._approvals: Approvals | None = None
        self._compaction_failed = False
        self._inherited: dict[str, Any] | None = None
        self.emit(AgentStart(self.input_ids, resumed=not fresh))
        self._watch = setup.watch_run(self.session.id, run_id, next(iter(fresh), None)) if setup.watch_run else None

    async def perform(self) -> Ending:
        if self._fresh:
            await self.session.close_open_calls()
            if isinstance(self._fresh[0].body, Continue):
                self._inherited = await self.session.unanswered_metadata() or None
        with self._watch.running() if self._watch else _UNWATCHED:
            if not self.setup.budget.run_seconds:
                return await run_loop(self)
            async with self._clock.limit(self.setup.budget.run_seconds):
                return await run_loop(self)

    def finish(self, ending: Ending) -> None:
        if ending.status != "ok" and not self._fresh:
            for call_id in list(self._state.asked):
                decide(self.writer, self._state, call_id, False, "the run ended")
            if partial := close_run(self, aborted=ending.status == "aborted"):
                ending = replace(ending, content=[Text(text_of(partial.content))], source=partial)
        self.emit(AgentEnd(self.input_ids, ending.status, self._state.usage, ending.error))
        self.writer.answer(self.inputs, ending, self._state.usage)
        if ending.stop_reason == "content_filter":
            withhold_refused_turn(self.session)
        elif self.error and not self._fresh:
            withhold_cause(self.session, self.error)
        if self._watch:
            self._watch.finish(self.input_ids, ending, self._state.usage)

    def pause(self) -> bool:
        self.wake()
        return super().pause()

    def wake(self) -> None:
        """Something has happened that a call waiting for approval should look at."""
        if self._approvals:
            self._approvals.wake()

    @property
    def awaits_approval(self) -> bool:
        return bool(self._state.asked)

    @property
    def messages(self) -> Sequence[Message]:
        return self.session.state.branch.messages

    @property
    def turns(self) -> int:
        return self._state.turns

    @property
    def active_tools(self) -> Sequence[str] | None:
        return self.session.state.branch.active_tools

    @property
    def model_names(self) -> Collection[str]:
        return self.setup.models

    def emit(self, event: Event) -> None:
        event.run_id = self.run_id
        self.writer.emit(event)

    def add(self, message: Message, entry_id: str | None = None, message_id: str | None = None) -> None:
        entry = self.session.add_message(message, entry_id, message_id)
        if entry_id is None:
            self.emit(MessageStart(entry.id, message.role))
        self.emit(MessageEnd(entry.id, message.role, visible(message, self.show_reasoning), message_id))

    async def save(self) -> None:
        await self.writer.save()

    async def go_ahead(self) -> None:
        await self.writer.save()
        while await self.writer.host.wait_for_lease():
            # This write fails if another replica has picked the run up.
            self.session.stage(Attempted(self.inputs[0].input_id, self.setup.replica))
            await self.writer.save()

    def check_limits(self) -> None:
        check_run(self._state, self.setup.agent.max_turns, self.setup.budget)
        check_day(self.session.state.totals, self.setup.budget)
        if self.turns > self.max_repeats:
            check_repeats(self.messages, self.max_repeats)

    async def admit(self) -> None:
        for one in self._fresh or await self._waiting.take_steering(self.writer):
            if isinstance(one.body, Prompt) and one.body.message:
                self.add(self._expanded(one.body.message), message_id=one.id)
            self.session.stage(joined(self.run_id, one, None if isinstance(one.body, Prompt) else self._inherited))
            if self._watch:
                self._watch.join(one)
        assert self.session.state.run
        self._fresh, self._state = (), self.session.state.run
        self.inputs = self._state.inputs

    async def next_request(self) -> Request:
        if "before_run" in self.hooks and not self._state.prepared and not self.turns:
            await self._before_run()
        branch, setup = self.session.state.branch, self.setup
        model, prompt, tools = setup.model_name(branch.model), self._system_prompt(), offered_tools(setup, branch)
        fixed = fixed_tokens(prompt, tools)
        if compaction.is_due(branch, fixed, setup.models[model].context_window, setup.compaction):
            await self._compact_in_time(fixed)
        return Request(self.turns + 1, model, branch.thinking_level, prompt, branch.messages, tools)

    def with_images(self, messages: Sequence[Message]) -> contextlib.AbstractAsyncContextManager[Sequence[Message]]:
        return with_images(self, messages)

    async def make_room(self, window: int | None) -> bool:
        if not self.setup.compaction.enabled:
            return False
        fixed = fixed_tokens(self._system_prompt(), offered_tools(self.setup, self.session.state.branch))
        outcome = await compact(self, fixed, "overflow", window=window)
        await self.save()
        return not isinstance(outcome, str)

    def find_tool(self, name: str) -> Tool | None:
        offered = offered_tools(self.setup, self.session.state.branch)
        return next((tool for tool in offered if tool.name == name), None)

    async def wait_for_tool(self, name: str) -> Tool | None:
        deadline = time.monotonic() + _TOOL_SERVER_WAIT_S
        while not (tool := self.find_tool(name)) and self.setup.tools_may_come() and time.monotonic() < deadline:
            self.check_suspended()
            await self.save()
            await asyncio.sleep(0.1)
        return tool

    def shown_for_approval(self, call: ToolCall) -> ApprovalAsked | None:
        return self._state.shown.get(call.id)

    async def wait_for_approval(self, call: ToolCall, server: str | None) -> str | None:
        if call.id not in self._state.shown and not self.setup.can_show(call.arguments):
            return "its arguments are too large to be shown for approval"
        timeout_s = self.setup.tools.approval_timeout_s
        self._approvals = self._approvals or Approvals(self.writer, self._waiting, self._state, timeout_s)
        if call.id not in self._state.decided:
            self.leave_quarantine()
        with self._clock.stopped():
            return await self._approvals.wait(call, server, self.check_suspended)

    def mark_started(self, call: ToolCall) -> None:
        self.session.stage(CallStarted(call.id))

    def was_started(self, call: ToolCall) -> bool:
        return call.id in self._state.started

    def keep_result(self, result: ToolMessage) -> None:
        self.session.stage(CallFinished(result))

    def kept_result(self, call: ToolCall) -> ToolMessage | None:
        return self._state.finished.get(call.id)

    def _system_prompt(self) -> str:
        prepared = self._state.prepared
        if prepared and prepared.system_prompt is not None:
            return prepared.system_prompt
        return system_prompt(self.setup, self.session.state.branch)

    def _expanded(self, message: UserMessage | CustomMessage) -> Message:
        resources, parts = self.setup.resources, message.content
        if resources and isinstance(message, UserMessage) and isinstance(parts[0], Text):
            return UserMessage([Text(resources.expand(parts[0].text)), *parts[1:]])
        return message

    async def _before_run(self) -> None:
        prompts = sum(not one.is_command for one in self.inputs)
        async with self.with_images(self.messages[len(self.messages) - prompts :]) as prompt:
            offered = RunStart(self._system_prompt(), prompt)
            start = await self.hooks.pass_along("before_run", self.info, value=offered, check=checked_start)
        for message in start.messages:
            self.add(message)
        self.session.stage(Prepared(None if start.system_prompt == offered.system_prompt else start.system_prompt))
        await self.save()

    async def _compact_in_time(self, fixed: int) -> None:
        """The request may well fit all the same, so a failure here does not end the run."""
        if self._compaction_failed:
            return
        try:
            await compact(self, fixed, "threshold")
        except AgentError as error:
            self._compaction_failed = True
            log.warning("compaction_failed", session_id=self.session.id, code=error.code)
        await self.save()
