"""Compaction and navigation: the changes to the context that may need a summary first."""

import dataclasses
from typing import Literal

from natter.agent.errors import ModelRejected
from natter.agent.events import Compacted, SessionTree
from natter.agent.guards import checked_errors, checked_text
from natter.agent.hooks import Block, SummaryRequest
from natter.agent.loop import attach_hooks
from natter.agent.messages import AssistantMessage, Message, Usage
from natter.agent.model import ModelRequest
from natter.agent.run import Ending
from natter.agent.text import new_id, well_formed
from natter.conversation.job import Job, joined, with_images
from natter.conversation.setup import Setup, offered_tools, system_prompt
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Compact, Input, Navigate
from natter.session import compaction
from natter.session.branch import Branch, fixed_tokens
from natter.session.compaction import shortened, summarise
from natter.session.entries import BranchSummary, Compaction

_BRANCH_SUMMARY_TOKENS = 2000


async def compact(
    job: Job,
    fixed: int,
    reason: Literal["threshold", "overflow", "command"],
    instructions: str | None = None,
    window: int | None = None,
) -> Compacted | str:
    """The event for a compaction that has been staged, or why there was none. A failure changes nothing."""
    branch = job.session.state.branch
    plan = compaction.plan(branch, fixed, window or _window(job), job.setup.compaction)
    if plan is None:
        return "there is too little to summarise"
    request = SummaryRequest("compaction", plan.messages, branch.summary, instructions)
    try:
        outcome = await _summary(job, request, plan.summary_tokens, at_any_cost=reason == "overflow")
    except ModelRejected as error:
        # The latest messages would be withheld for this, which is wrong unless the summariser was sent them.
        error.blames_content &= _holds_unanswered(plan.messages, branch)
        raise
    if isinstance(outcome, Block):
        return outcome.reason
    (summary, usage), before = outcome, branch.tokens(fixed)
    is_private, whose = job.session.state.has_notes, job.setup.attribution(branch)
    entry = job.session.add(Compaction, summary, plan.first_kept_id, before, usage, is_private, whose)
    event = Compacted(entry.id, reason, before, branch.tokens(fixed), run_id=job.run_id)
    job.writer.emit(event)
    return event


class CommandJob(Job):
    """`compact` or `navigate`. The change and the reply are stored in one append."""

    def __init__(self, setup: Setup, writer: SessionWriter, command: Input) -> None:
        run_id = new_id()
        super().__init__(setup, writer, run_id, [joined(run_id, command)])
        self._command = command.command

    async def perform(self) -> Ending:
        await self.writer.save()
        if isinstance(self._command, Navigate):
            return await self._navigate(self._command)
        assert isinstance(self._command, Compact)
        return await self._compact(self._command)

    def finish(self, ending: Ending) -> None:
        self.writer.answer(self.inputs, ending, self.summary_usage)

    async def _compact(self, command: Compact) -> Ending:
        await self.session.close_open_calls()
        outcome = await compact(self, _fixed_tokens(self), "command", command.instructions)
        if isinstance(outcome, str):
            return Ending(result={"compacted": False, "reason": outcome})
        sizes = {"tokens_before": outcome.tokens_before, "tokens_after": outcome.tokens_after}
        return Ending(result={"compacted": True, "entry_id": outcome.entry_id, **sizes})

    async def _navigate(self, command: Navigate) -> Ending:
        tree = await self.session.tree()
        target, branch = tree.get(command.entry_id), self.session.state.branch
        shared = {entry.id for entry in tree.path(target.id)}
        left = [one for entry_id, one in zip(branch.entry_ids, branch.messages, strict=True) if entry_id not in shared]
        summary: tuple[str, Usage] | Block | None = None
        if command.summarize and left:
            max_tokens = min(_BRANCH_SUMMARY_TOKENS, _window(self) // 8)
            summary = await _summary(self, SummaryRequest("branch", left), max_tokens)
        if isinstance(summary, Block):
            return Ending(result={"moved": False, "reason": summary.reason})
        previous = self.session.state.leaf_id
        self.session.move_leaf(target.id, tree)
        if summary:
            text, usage = summary
            await self.session.close_open_calls(tree)
            self.session.add(
                BranchSummary, text, previous, usage, self.session.state.has_notes, self.setup.attribution(branch)
            )
        self.writer.emit(SessionTree(self.session.state.leaf_id, previous))
        return Ending(result={"moved": True, "leaf_id": self.session.state.leaf_id})


async def _summary(
    job: Job, request: SummaryRequest, max_tokens: int, *, at_any_cost: bool = False
) -> tuple[str, Usage] | Block:
    supplied = await _ask_hooks(job, request) if "before_summary" in job.hooks else None
    if isinstance(supplied, Block):
        return supplied
    if supplied and supplied.strip():
        return shortened(await _checked(job, well_formed(supplied).strip()), max_tokens), Usage()
    job.writer.check_day()
    model = job.setup.model_name(job.session.state.branch)

    async def complete(call: ModelRequest) -> AssistantMessage:
        attach_hooks(job.hooks, job.info, call)
        return await job.complete(model, call)

    window = int(_window(job) / job.session.state.branch.scale(_fixed_tokens(job)))
    async with checked_errors(job.hooks, job.info):
        text, usage = await summarise(request, max_tokens, window, complete, at_any_cost=at_any_cost)
    job.summary_usage += usage
    return await _checked(job, text), usage


async def _checked(job: Job, summary: str) -> str:
    return await checked_text(job.hooks, job.info, summary)


async def _ask_hooks(job: Job, request: SummaryRequest) -> str | Block | None:
    async with with_images(job, request.messages) as messages:
        shown = dataclasses.replace(request, messages=messages)
        supplied: str | Block | None = await job.hooks.first("before_summary", job.info, shown, of=str | Block)
        return supplied


def _holds_unanswered(summarised: list[Message], branch: Branch) -> bool:
    """Whether any of these, the first of the branch, came after the model's last answer."""
    end = len(summarised) + (branch.summary is not None)
    return bool(summarised) and not any(isinstance(one, AssistantMessage) for one in branch.messages[end - 1 :])


def _fixed_tokens(job: Job) -> int:
    branch = job.session.state.branch
    return fixed_tokens(system_prompt(job.setup, branch), offered_tools(job.setup, branch))


def _window(job: Job) -> int:
    return job.setup.models[job.setup.model_name(job.session.state.branch)].context_window
