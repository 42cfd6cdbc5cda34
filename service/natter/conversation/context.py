"""What a run sends its model: the system prompt, the tools and the history, within the model's window."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import structlog
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.guards import checked
from natter.agent.hooks import Request, RunStart, checked_start
from natter.agent.messages import AssistantMessage, Message, last_prompts
from natter.agent.model import ModelRequest
from natter.agent.state import Prepared
from natter.agent.tool import Tool, ToolContext, ToolResult
from natter.conversation.agents import within_limits
from natter.conversation.answers import schema_to_send, with_answer_tool
from natter.conversation.discovery import offer_fitting
from natter.conversation.files import with_file_tool
from natter.conversation.job import with_images
from natter.conversation.prompts import describe_request
from natter.conversation.setup import offered_tools, system_prompt
from natter.conversation.summaries import compact
from natter.session.branch import fixed_tokens, message_tokens
from natter.session.compaction import is_due
from natter.session.entries import RequestInfo
from natter.tools.schema import ArgumentSchema

if TYPE_CHECKING:
    from natter.conversation.run import AgentRun

log = structlog.get_logger()


class RunContext:
    """The loop's `Context`. `memo` outlasts the run, so that a provider keeps what it has encoded."""

    def __init__(self, run: "AgentRun", memo: dict[object, Any]) -> None:
        settings = run.setup.settings
        self.show_reasoning, self.max_repeats = settings.show_reasoning, settings.max_repeats
        self._run, self._setup, self._session, self._memo = run, run.setup, run.session, memo
        self.model_names: Collection[str] = run.setup.models
        self._compaction_failed = self._has_preface = False
        self._unanswered: RequestInfo | None = None
        self._model = ""

    @property
    def active_tools(self) -> Sequence[str] | None:
        active, toolbox = self._session.state.branch.active_tools, self._run.agent.toolbox
        if toolbox is self._setup.agent.toolbox:
            return active
        return [tool.name for tool in toolbox.tools if active is None or tool.name in active]

    @property
    def tools(self) -> tuple[Tool, ...]:
        """With the frontend's own, as the run's latest message that names any has them."""
        tools = within_limits(self._setup, self._session.state, offered_tools(self._setup, self._session.state.branch))
        if self._session.state.branch.long_files and self.active_tools != []:
            tools = with_file_tool(tools)
        for one in reversed(self._run.state.inputs):
            if one.client_tools:
                described = msgspec.json.encode(one.client_tools)
                tools = _with_client_tools(tools, self._setup.agent.toolbox.tools, described)
                break
        if (schema := self._run.state.output_schema) is not None:
            return with_answer_tool(
                tools, self._setup.models[self._setup.model_name(self._session.state.branch)], schema
            )
        return tools

    async def next_request(self) -> Request:
        run, setup = self._run, self._setup
        if "before_run" in run.hooks and not run.state.prepared and (not run.state.turns or run.state.handoffs):
            await self._before_run()
        if setup.tools.discovery == "search":
            await offer_fitting(setup, self._session, self._memo)
        branch = self._session.state.branch
        model, prompt, tools = setup.model_name(branch), self._system_prompt(), self.tools
        fixed = fixed_tokens(prompt, tools)
        if preface := await self._memory_preface():
            fixed += message_tokens(preface)
        if is_due(branch, fixed, setup.models[model].context_window, setup.compaction):
            await self._compact_in_time(fixed)
            preface = await self._memory_preface()
        self._has_preface = preface is not None
        messages = [preface, *branch.messages] if preface else branch.messages
        return Request(run.state.turns + 1, model, branch.thinking_level, prompt, messages, tools)

    def with_images(self, messages: Sequence[Message]) -> contextlib.AbstractAsyncContextManager[Sequence[Message]]:
        return with_images(self._run, messages)

    async def complete(self, model: str, request: ModelRequest) -> AssistantMessage:
        request.memo = self._memo
        if (schema := self._run.state.output_schema) is not None:
            request.output_schema = schema_to_send(request.tools, schema)
        if keep_prompt := self._setup.keep_prompt:
            run, agent = self._run, self._run.agent
            self._model = model
            self._unanswered, prompt = describe_request(
                system_prompt(self._setup, self._session.state.branch),
                agent.toolbox.tools,
                request.tools,
                agent.name,
                request.thinking_level,
                (*run.live.changed_by_hooks, "payload") if request.edit_payload else run.live.changed_by_hooks,
                self._has_preface,
            )
            keep_prompt(self._unanswered.version, prompt)
        return await self._run.complete(model, request)

    def take_request(self, *, with_model: bool = False) -> RequestInfo | None:
        """The latest request, once: for its answer, or else for the error that it has led to."""
        info, self._unanswered = self._unanswered, None
        return replace(info, model=self._setup.models[self._model].name) if info and with_model else info

    async def make_room(self, window: int | None) -> bool:
        if not self._setup.compaction.enabled:
            return False
        outcome = await compact(self._run, fixed_tokens(self._system_prompt(), self.tools), "overflow", window=window)
        await self._run.save()
        return not isinstance(outcome, str)

    def close(self) -> None:
        """The run refers to its context too. As a cycle, they would keep all of a turn until the collector runs."""
        del self._run

    async def _memory_preface(self) -> Message | None:
        if self._setup.depth:
            return None  # a helper knows only its task
        return await self._setup.memories.preface(self._session.id, self._run.messages, self._memo)

    def _system_prompt(self) -> str:
        prepared = self._run.state.prepared
        if prepared and prepared.system_prompt is not None:
            return prepared.system_prompt
        return system_prompt(self._setup, self._session.state.branch)

    async def _before_run(self) -> None:
        run = self._run
        count, messages = sum(not one.is_command for one in run.inputs), run.messages
        prompts = (
            [messages[at] for at in last_prompts(messages)] if run.state.turns else messages[len(messages) - count :]
        )
        async with self.with_images(prompts) as prompt:
            offered = RunStart(self._system_prompt(), prompt)
            start = await run.hooks.pass_along("before_run", run.info, value=offered, check=checked_start)
        added = () if run.state.turns else start.messages  # after a handoff, only the prompt is new
        for message in [await checked("check_output", run.hooks, run.info, one) for one in added]:
            run.add(message)
        self._session.stage(Prepared(None if start.system_prompt == offered.system_prompt else start.system_prompt))
        await run.save()

    async def _compact_in_time(self, fixed: int) -> None:
        """The request may well fit all the same, so a failure here does not end the run."""
        if self._compaction_failed:
            return
        try:
            await compact(self._run, fixed, "threshold")
        except AgentError as error:
            self._compaction_failed = True
            log.warning("compaction_failed", session_id=self._session.id, code=error.code)
        await self._run.save()


def check_client_tools(described: list[dict[str, Any]], catalogue: tuple[Tool, ...]) -> None:
    """Raises the `AgentError` that refuses the message."""
    taken = {tool.name for tool in catalogue}
    for one in described:
        try:
            if one["name"] in taken:
                raise ValueError("the agent has a tool of that name")
            ArgumentSchema(one["parameters"], one["name"])
        except ValueError as error:
            raise AgentError("invalid_message", f"`client_tools`: {one['name']!r}: {error}") from None


@functools.lru_cache(maxsize=64)  # providers encode a tuple of tools once, and know it by its identity
def _with_client_tools(offered: tuple[Tool, ...], catalogue: tuple[Tool, ...], described: bytes) -> tuple[Tool, ...]:
    taken = {tool.name for tool in catalogue}  # a server may have come up since the message was checked
    taken |= {tool.name for tool in offered}
    return (*offered, *(_client_tool(**one) for one in msgspec.json.decode(described) if one["name"] not in taken))


def _client_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    """Nothing happens until the wait is stored, so the call can safely be made again."""
    schema = ArgumentSchema(parameters, name)
    return Tool(name, description, schema.schema, _leave_to_client, schema.prepare, read_only=True)


async def _leave_to_client(_: dict[str, Any], __: ToolContext) -> ToolResult:
    return ToolResult([], waits_for="client")
