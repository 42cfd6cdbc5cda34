"""One thread's agent. The service and the library differ only in the `Host` they give it."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any

from natter.agent.errors import AgentError, Parked, Suspended
from natter.agent.events import Cause, ToolsUpdate
from natter.agent.messages import CustomMessage, Text, last_batch
from natter.agent.run import Ending
from natter.agent.state import Joined, ReturnAddress, RunState
from natter.agent.text import new_id
from natter.conversation import commands
from natter.conversation.answers import check_output_schema
from natter.conversation.budgets import SenderLimits
from natter.conversation.context import check_client_tools
from natter.conversation.helpers import Helpers
from natter.conversation.job import ABORTED, Job, answer_at_once
from natter.conversation.queue import InputQueue
from natter.conversation.run import AgentRun
from natter.conversation.schedules import after_firing
from natter.conversation.screening import has_guards, screen
from natter.conversation.setup import Host, Setup, offered_tools
from natter.conversation.summaries import CommandJob
from natter.conversation.waits import Waits
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import (
    Abort,
    Append,
    Approve,
    Clear,
    Compact,
    Continue,
    Delete,
    Input,
    Navigate,
    Reset,
    Resolve,
    Timer,
    refusal_id,
)
from natter.protocol.subjects import SessionId
from natter.session.journal import Deleted, Held, Released
from natter.session.session import Session

_MAX_RETURNS = 64
_CLEARED = Ending("aborted", stop_reason="aborted", result={"cleared": True})


class Conversation:
    """`submit` is called for one input at a time, and returns soon; a worker task does what takes long.

    After a `StorageError`, close the conversation, load the session again and submit what is unanswered.
    """

    def __init__(self, setup: Setup, name: SessionId, session: Session, host: Host, limits: SenderLimits) -> None:
        self.session = session
        self.writer = SessionWriter(setup, name, session, host, limits)
        self.queue = InputQueue(setup)
        self.waits = Waits(setup, self.writer, self.queue)
        self.helpers = Helpers(setup, self)
        self._setup, self._host, self._limits = setup, host, limits
        self._memo: dict[object, Any] = {}
        self._announced_tools = setup.agent.toolbox.tools
        self._worker: asyncio.Task[None] | None = None
        self._job: Job | None = None
        self._aborting = self._suspending = self._withdrawing = self._yielding = self._halted = False

    @property
    def is_working(self) -> bool:
        return self._worker is not None or bool(self.helpers.loaded)

    @property
    def has_own_work(self) -> bool:
        """Whether the journal has work that no unanswered input would bring a replica back to."""
        state, run = self.session.state, self.session.state.run
        if (run and not run.is_parked and (run.returns or run.inputs[0].cause)) or self.has_helpers_work:
            return True
        return bool(state.owed) or (state.may_wait and bool(self.waits.due_call or self.waits.due_schedule))

    @property
    def has_helpers_work(self) -> bool:
        return bool(self.session.state.helpers) and self.helpers.have_work

    async def resume(self) -> None:
        """For a session that has just been loaded: picks up what the journal shows as unfinished."""
        for reply_id in list(self.session.state.owed):
            self.writer.resend(await self.session.owed_reply(reply_id))
        await self.start()

    async def start(self) -> None:
        """Starts the worker, if there is anything to do."""
        has_work = self.queue.inputs or self.session.state.run or self.has_own_work or self.waits.polls.are_due
        if self._worker is None and has_work and not self._halted:
            self._worker = asyncio.create_task(self._work())
            self._worker.add_done_callback(self._worker_done)
            await asyncio.sleep(0)  # the next input must find the run under way

    def knows(self, one: Input) -> bool:
        return self._is_pending(one.id) or self.session.has_reply(one.id, refusal_id(one.key))

    async def submit(self, new: Input) -> None:
        """Sees to it that the input gets its one reply, however often it comes."""
        is_answered = self.session.has_reply(new.id, refusal_id(new.key))
        if not self._setup.depth:
            self.writer.commands.expect(new, is_repeat=is_answered)
        if isinstance(new.command, Timer):
            self.waits.timer_at = max(self.waits.timer_at, new.command.at)
            self.waits.expire(new.command.at)
            self.waits.polls.on_timer(new.command.at)
            await self.helpers.on_timer(new.command)
        elif self._is_pending(new.id) and refusal_id(new.key) not in self.session.state.refused:
            pass  # a parked run may have to take note of the copy
        elif is_answered:
            await self.writer.save()
            self.writer.resend(await self.session.stored_reply(new.id, refusal_id(new.key)))
        else:
            try:
                if await self._accept(new):
                    await self.start()
                    return
            except AgentError as error:
                self.writer.refuse(new, error)
        await self.writer.save()
        await self.start()

    async def screen(self, one: Input) -> None:
        """Leaves in the input what the guards let through. Raises `AgentError` to refuse it."""
        if has_guards(hooks := self._setup.agent_of(self.session.state.branch).hooks):
            await screen(self._setup, hooks, self.writer.name.sender_id, one)

    async def abort(self) -> list[str]:
        """Ends the run and all that waits behind it. Returns the IDs of the inputs that it cut short."""
        self._halted = True  # or a helper that ends meanwhile would start the worker
        try:
            return await self._abort()
        finally:
            self._halted = False

    async def _abort(self) -> list[str]:
        aborted, queued = self._job.input_ids if self._job else [], self.queue.take_all()
        if worker := self._worker:
            self._yielding = True
            if self._job:
                self._aborting = True
                self._job.suspend()  # no further step, even if users' code swallows the cancellation
                worker.cancel()
            await asyncio.wait([worker])
        notices = [] if self._suspending else await self.helpers.abort()
        if self.session.state.run and not self._suspending:
            parked = self._run()
            parked.finish(ABORTED)
            aborted = parked.input_ids
        for notice in notices:
            self.session.add_message(notice)
        for _, alike in itertools.groupby(queued, lambda one: not one.command or one.id):
            answer_at_once(self.writer, list(alike), ABORTED)
        await self.writer.save()
        return [*aborted, *(one.id for one in queued)]

    def suspend(self) -> None:
        """Lets the step under way finish, and begins no other."""
        self._suspending = self.helpers.is_suspended = True
        for helper in self.helpers.conversations:
            helper.suspend()
        if self._job and self._job.suspend() and self._worker and not self._withdrawing:
            self._withdrawing = True
            self._worker.cancel()

    async def hold(self, seconds: float) -> None:
        """Tells the next owner to wait for the step under way."""
        for helper in self.helpers.conversations:
            await helper.hold(seconds)
        if self._job:
            self.session.stage(Held(self._setup.replica, seconds))
            await self.writer.save()

    async def release(self) -> None:
        """Stops at once, and tells the next owner that this was no crash."""
        interrupted, self.helpers.is_suspended = self._job is not None, True
        await asyncio.gather(*(helper.release() for helper in self.helpers.conversations))
        await self.close()
        if interrupted:
            self.session.stage(Released())
            await self.writer.save()

    def abandon(self) -> None:
        """Stops at once, as a crash would."""
        self._suspending, self._aborting, self._withdrawing = True, False, False
        self.helpers.is_suspended = True
        for helper in self.helpers.conversations:
            helper.abandon()
        if self._worker:
            self._worker.cancel()

    async def close(self) -> None:
        self.abandon()
        if self._worker:
            await asyncio.wait([self._worker])
        for helper in self.helpers.conversations:
            await helper.close()

    def on_helper_idle(self, error: Exception | None) -> None:
        if error:
            self.abandon()
        if error or not (self.is_working or self._halted):
            self._host.on_idle(error)

    def _is_pending(self, input_id: str) -> bool:
        working = self._job or self.session.state.run
        return input_id in self.queue or (working is not None and input_id in working.input_ids)

    async def _accept(self, new: Input) -> bool:
        """True if the input is left to the worker. Raises `AgentError` to refuse it."""
        if not new.from_operator and not isinstance(new.command, Abort | Clear | Approve | Resolve | Delete):
            self._limits.count(new.first_arrived)
        await self.screen(new)
        if (command := new.command) is None:
            await self._make_way_for(new)
        elif isinstance(command, Continue):
            self._check_can_continue()
        elif isinstance(command, Append):
            self._setup.require_format_2(self.session.state, "`append`")
            commands.appended_message(command)
        elif not isinstance(command, Compact | Navigate):
            answer_at_once(self.writer, [new], Ending(result=await self._carry_out(new)))
            return False
        self.queue.add(new)
        return True

    async def _make_way_for(self, message: Input) -> None:
        state = self.session.state
        if message.client_tools:
            self._setup.require_format_2(state, "`client_tools`")
            check_client_tools(message.client_tools, self._setup.agent.toolbox.tools)
        if message.output_schema is not None:
            self._setup.require_format_2(state, "`output_schema`")
            check_output_schema(message.output_schema)
        if not state.paused:
            self.writer.check_day()
        mode = message.mode or self._setup.settings.default_mode
        if mode in ("reject", "interrupt") and not self.waits.outlast_messages:
            if mode == "reject":
                self._check_idle()
            else:
                await self.abort()

    def _check_idle(self) -> None:
        if self._job or self.queue.inputs or self.session.state.run:
            raise AgentError("busy", "a run is under way")

    def _check_can_continue(self) -> None:
        self._check_idle()
        messages = self.session.state.branch.messages
        last, _ = last_batch(messages)
        if not messages or (last and not last.calls and not last.is_empty):
            raise AgentError("invalid_message", "there is nothing to continue: no message is waiting for the model")

    async def _carry_out(self, one: Input) -> commands.Result | None:
        match one.command:
            case Abort():
                return {"aborted": await self.abort()}
            case Clear(mode):
                # No commit lies between their reply and the command's, so a crash clears all of them or none.
                if cleared := self.queue.take_messages(mode):
                    answer_at_once(self.writer, cleared, _CLEARED)
                return {"cleared": [one.id for one in cleared]}
            case Reset():
                await self.abort()
                return commands.reset(self.writer)
            case Delete() as delete:
                # The reply comes last, so a crash at any point has the command redelivered and done again.
                await self.helpers.discard()
                await self.abort()
                marker = Deleted(one.sequence, one.arrived, one_thread=delete.thread_id is not None)
                await self.session.erase(marker)
                self._memo.clear()
                await self._host.erase_other_data(marker, all_threads=delete.thread_id is None)
                return None
            case Approve() | Resolve() as command if self.helpers.has_call(command.call_id):
                return await self.helpers.settle(one, command)
        return await commands.carry_out(self._setup, self.writer, self.waits, one)

    async def _work(self) -> None:
        try:
            try:
                while not (self._suspending or self._yielding) and await self._do_next():
                    pass
            except Suspended:
                self.session.stage(Released())
                await self.writer.save()
        except Exception as error:
            self._suspending = True
            self._worker_done(asyncio.current_task(), error)
        else:
            self._worker_done(asyncio.current_task())

    def _worker_done(self, worker: object, error: Exception | None = None) -> None:
        """Also the worker's done-callback, since a task that is cancelled before it starts runs no clean-up."""
        if self._worker is worker:
            self._worker, self._yielding = None, False
            if error or not self.helpers.loaded:
                self._host.on_idle(error)

    async def _do_next(self) -> bool:
        """False if there was nothing to do."""
        state, had_input = self.session.state, bool(self.queue.inputs)
        if owed := list(state.owed):
            await self.writer.save()
            self.session.stage(Released(published=owed))
        elif self.waits.polls.are_due:
            await self.waits.polls.run()
        elif state.helpers and await self.helpers.update():
            pass
        elif state.run and state.run.is_parked and not self.waits.interrupt(state.run.parked_on):
            return await self._park(state.run, state.run.parked_on)
        elif not (job := await self._next_job()):
            return had_input  # it was refused, and other work may have come while it was fetched
        else:
            try:
                job.finish(await self._attempt(job))
            except Parked as parked:
                assert isinstance(job, AgentRun)
                await self._park(job.state, parked.call_ids, job.seconds)
        await self.writer.save()
        return True

    async def _next_job(self) -> Job | None:
        if self.session.state.run:
            return self._run()
        if self.waits.due_call or self.waits.is_schedule_next:
            await self.session.close_open_calls()
            if not self._yielding and (run := self._due_run()):
                return run
        if not (inputs := await self.queue.take_next(self.writer)):
            return None
        if isinstance(inputs[0].command, Compact | Navigate):
            return CommandJob(self._setup, self.writer, inputs[0])
        if isinstance(inputs[0].command, Append):
            return commands.AppendJob(self._setup, self.writer, inputs[0])
        if self._announced_tools is not self._setup.agent.toolbox.tools:
            self._announced_tools = self._setup.agent.toolbox.tools
            self.writer.emit(ToolsUpdate([tool.name for tool in offered_tools(self._setup, self.session.state.branch)]))
        return self._run(inputs)

    def _due_run(self) -> AgentRun | None:
        """The run that a settled call or a schedule starts. Using that up and starting the run are one write."""
        state = self.session.state
        if call_id := self.waits.due_call:
            return self._run(cause=_caused_by(Cause("call", call_id), state.open_calls.metadata[call_id]))
        if not (schedule := state.schedules.get(self.waits.due_schedule or "")):
            return None
        self.session.stage(after_firing(schedule))
        run = self._run(cause=_caused_by(Cause("schedule", schedule.schedule_id), schedule.metadata))
        run.add(CustomMessage("natter.schedule", [Text(schedule.content)], {"schedule_id": schedule.schedule_id}))
        return run

    def _run(self, fresh: Sequence[Input] = (), cause: Joined | None = None) -> AgentRun:
        return AgentRun(self._setup, self.writer, self.queue, self.waits, self._memo, fresh, cause)

    async def _attempt(self, job: Job) -> Ending:
        """The only stretch in which an abort cancels the worker: never while a reply is on its way."""
        self._job = job
        if self._suspending:  # since its input was being fetched
            job.suspend()
        try:
            return await job.attempt()
        except (asyncio.CancelledError, Suspended):
            assert self._worker
            if self._withdrawing and not self._aborting:
                self._worker.uncancel()
                raise Suspended from None
            if not self._aborting:
                raise
            self._worker.uncancel()
            return ABORTED
        finally:
            self._job, self._aborting = None, False

    async def _park(self, run: RunState, call_ids: list[str], seconds: float | None = None) -> bool:
        """Journals what the reply will need, and has the run's inputs acknowledged. False if that was all done.

        `seconds` is given for a run that has just stopped. Later, only further copies of its inputs can come.
        """
        inputs = self._host.inputs_to_park(run.input_ids)
        returns = [address for address in map(_return_address, inputs) if _is_new(address, run.returns)]
        if returns or seconds is not None:
            self.session.stage(Released(call_ids, returns, round(seconds or 0, 3)))
        elif not inputs:
            return False
        await self.writer.save()
        self._host.acknowledge(inputs)
        return True


def _caused_by(cause: Cause, metadata: dict[str, Any] | None) -> Joined:
    return Joined(new_id(), new_id(), 0, inherited=metadata, cause=cause)


def _return_address(one: Input) -> ReturnAddress:
    return ReturnAddress(one.id, one.first_arrived, one.reply_to, one.envelope.head() if one.envelope else None)


def _is_new(address: ReturnAddress, known: list[ReturnAddress]) -> bool:
    copies = [one.reply_to for one in known if one.input_id == address.input_id]
    return not copies or (bool(address.reply_to) and address.reply_to not in copies and len(known) < _MAX_RETURNS)
