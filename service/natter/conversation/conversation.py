"""One sender's agent. The service and the library differ only in the `Host` they give it."""

import asyncio
import itertools
from typing import Any

from natter.agent.errors import AgentError, Suspended
from natter.agent.events import ToolsUpdate
from natter.agent.messages import last_batch
from natter.agent.run import Ending
from natter.conversation import commands
from natter.conversation.audit import actor_of
from natter.conversation.budgets import RateLimit, check_day
from natter.conversation.job import ABORTED, Job, answer_at_once
from natter.conversation.queue import InputQueue
from natter.conversation.run import AgentRun
from natter.conversation.setup import Host, Setup, offered_tools
from natter.conversation.summaries import CommandJob
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import (
    Abort,
    Approve,
    Compact,
    Configure,
    Continue,
    Delete,
    Input,
    Navigate,
    Prompt,
    Reset,
    SetLabel,
    SetName,
    refusal_id,
)
from natter.session.journal import Deleted, Held, Released
from natter.session.session import Session


class Conversation:
    """`submit` is called for one input at a time, and returns soon; a worker task does what takes long.

    After a `StorageError`, close the conversation, load the session again and submit what is unanswered.
    """

    def __init__(self, setup: Setup, session: Session, host: Host) -> None:
        self.session = session
        self.writer = SessionWriter(session, host, setup.hooks)
        self.waiting = InputQueue(setup.agent)
        self._setup, self._host = setup, host
        self._rate = RateLimit(setup.messages_per_minute) if setup.messages_per_minute else None
        self._memo: dict[object, Any] = {}
        self._announced_tools = setup.toolbox.tools
        self._worker: asyncio.Task[None] | None = None
        self._job: Job | None = None
        self._aborting = self._suspending = self._withdrawing = False

    @property
    def is_working(self) -> bool:
        return self._worker is not None

    async def resume(self) -> None:
        """Picks up the run that the journal shows as unfinished, if there is one."""
        if self.session.state.run:
            await self._start()

    def knows(self, input_id: str, key: str) -> bool:
        return self._is_pending(input_id) or self.session.has_reply(input_id, refusal_id(key))

    async def submit(self, new: Input) -> None:
        """Sees to it that the input gets its one reply, however often it comes."""
        is_answered = self.session.has_reply(new.id, refusal_id(new.key))
        self.writer.commands.expect(new, is_repeat=is_answered)
        if self._is_pending(new.id) and refusal_id(new.key) not in self.session.state.refused:
            return
        if is_answered:
            await self.writer.save()
            self.writer.resend(await self.session.stored_reply(new.id, refusal_id(new.key)))
        else:
            try:
                if await self._accept(new):
                    return
            except AgentError as error:
                self.writer.refuse(new, error)
        await self.writer.save()

    def pause(self) -> None:
        """Lets the step under way finish, and begins no other."""
        self._suspending = True
        if self._job and self._job.pause() and self._worker and not self._withdrawing:
            self._withdrawing = True
            self._worker.cancel()

    async def hold(self, seconds: float) -> None:
        """Tells the next owner to wait for the step under way."""
        if self._job:
            self.session.stage(Held(self._setup.replica, seconds))
            await self.writer.save()

    async def release(self) -> None:
        """Stops at once, and tells the next owner that this was no crash."""
        interrupted = self._job is not None
        await self.close()
        if interrupted:
            self.session.stage(Released())
            await self.writer.save()

    def abandon(self) -> None:
        """Stops at once, as a crash would."""
        self._suspending, self._aborting, self._withdrawing = True, False, False
        if self._worker:
            self._worker.cancel()

    async def close(self) -> None:
        self.abandon()
        if self._worker:
            await asyncio.wait([self._worker])

    def _is_pending(self, input_id: str) -> bool:
        return input_id in self.waiting or (self._job is not None and input_id in self._job.input_ids)

    async def _accept(self, new: Input) -> bool:
        """True if the input is left to the worker. Raises `AgentError` to refuse it."""
        body = new.body
        if self._rate and not new.from_operator and not isinstance(body, Abort | Approve | Delete):
            self._rate.count(new.first_arrived or new.arrived)
        if isinstance(body, Prompt):
            await self._make_way_for(body)
        elif isinstance(body, Continue):
            self._check_can_continue()
        elif not isinstance(body, Compact | Navigate):
            answer_at_once(self.writer, [new], Ending(result=await self._carry_out(new)))
            self._wake()
            return False
        self.waiting.add(new)
        self._wake()
        await self._start()
        return True

    async def _make_way_for(self, prompt: Prompt) -> None:
        check_day(self.session.state.totals, self._setup.budget)
        mode = prompt.mode or self._setup.agent.default_mode
        if mode == "reject":
            self._check_idle()
        elif mode == "interrupt":
            await self._abort()

    def _check_idle(self) -> None:
        if self._job or self.waiting.inputs:
            raise AgentError("busy", "a run is under way")

    def _check_can_continue(self) -> None:
        self._check_idle()
        messages = self.session.state.branch.messages
        last, _ = last_batch(messages)
        if not messages or (last and not last.calls and not last.is_empty):
            raise AgentError("invalid_message", "there is nothing to continue: no message is waiting for the model")

    async def _carry_out(self, command: Input) -> commands.Result | None:
        match body := command.body:
            case Abort():
                return {"aborted": await self._abort()}
            case Reset():
                await self._abort()
                return commands.reset(self.writer)
            case Delete():
                await self._delete(command)
            case Approve():
                return commands.approve(self.writer, body, command.first_arrived or command.arrived, actor_of(command))
            case Configure():
                return commands.configure(self._setup, self.writer, body)
            case SetLabel():
                return await commands.set_label(self.writer, body)
            case SetName():
                return commands.set_name(self.writer, body)
        return None

    async def _abort(self) -> list[str]:
        """Returns the IDs of the inputs that it cut short."""
        aborted, queued = self._job.input_ids if self._job else [], self.waiting.take_all()
        if worker := self._worker:
            if self._job:
                self._aborting = True
                self._job.pause()  # no further step, even if users' code swallows the cancellation
                worker.cancel()
            await asyncio.wait([worker])
        for _, alike in itertools.groupby(queued, lambda one: isinstance(one.body, Prompt) or one.id):
            answer_at_once(self.writer, list(alike), ABORTED)
        await self.writer.save()
        return [*aborted, *(one.id for one in queued)]

    async def _delete(self, command: Input) -> None:
        """The reply comes last, so a crash at any point has the command redelivered and done again."""
        await self._abort()
        await self.session.erase(Deleted(command.sequence, command.arrived))
        self._memo.clear()
        await self._host.erase_other_data()

    def _wake(self) -> None:
        if isinstance(self._job, AgentRun):
            self._job.wake()

    async def _start(self) -> None:
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())
            self._worker.add_done_callback(self._worker_done)
            await asyncio.sleep(0)  # the next input must find the run under way

    async def _work(self) -> None:
        try:
            await self._work_until_suspended()
        except Exception as error:
            self._suspending = True
            self._worker_done(asyncio.current_task(), error)
        else:
            self._worker_done(asyncio.current_task())

    def _worker_done(self, worker: object, error: Exception | None = None) -> None:
        """Also the worker's done-callback, since a task that is cancelled before it starts runs no clean-up."""
        if self._worker is worker:
            self._worker = None
            self._host.on_idle(error)

    async def _work_until_suspended(self) -> None:
        try:
            while not self._suspending and (job := await self._next_job()):
                job.finish(await self._attempt(job))
                await self.writer.save()
        except Suspended:
            self.session.stage(Released())
            await self.writer.save()

    async def _next_job(self) -> Job | None:
        if self.session.state.run:
            return AgentRun(self._setup, self.writer, self.waiting, self._memo, ())
        if not (inputs := await self.waiting.take_next(self.writer)):
            return None
        if isinstance(inputs[0].body, Compact | Navigate):
            return CommandJob(self._setup, self.writer, inputs[0])
        if self._announced_tools is not self._setup.toolbox.tools:
            self._announced_tools = self._setup.toolbox.tools
            self.writer.emit(ToolsUpdate([tool.name for tool in offered_tools(self._setup, self.session.state.branch)]))
        return AgentRun(self._setup, self.writer, self.waiting, self._memo, inputs)

    async def _attempt(self, job: Job) -> Ending:
        """The only stretch in which an abort cancels the worker: never while a reply is on its way."""
        self._job = job
        if self._suspending:  # since its input was being fetched
            job.pause()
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
