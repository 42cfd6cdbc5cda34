"""What wakes a call that takes several steps: the user's answer to its question, or a poll that finds its task done."""

import asyncio
import time

import msgspec
import structlog

from natter.agent.calls import tool_headers
from natter.agent.errors import AgentError, ToolError
from natter.agent.hooks import RunInfo
from natter.agent.messages import ToolCall
from natter.agent.questions import Answer, Question, Resumption
from natter.agent.state import CallResumed, ResultAwaited, merged_metadata
from natter.agent.text import cut, plain
from natter.agent.tool import ToolContext, ToolResult
from natter.conversation.setup import Setup
from natter.conversation.writer import SessionWriter
from natter.tools.schema import ArgumentSchema

log = structlog.get_logger()

_POLL_TIMEOUT_S = 10
_ANSWER = 'a question takes {"action": "accept", "content": {...}}, {"action": "decline"} or {"action": "cancel"}'


def checked_answer(question: Question, content: object) -> Answer:
    """The answer as the server gets it, with the form's defaults. Raises `AgentError`, and the question stays open."""
    try:
        answer = msgspec.convert(content, Answer)
    except msgspec.ValidationError as error:
        raise AgentError("invalid_message", f"`content`: {_ANSWER}: {cut(str(error), 300)}") from None
    if answer.number not in (None, question.number):
        raise AgentError("not_found", f"the call waits for the answer to its question {question.number}")
    if answer.action != "accept" or question.schema is None:
        return Answer(answer.action)
    form = ArgumentSchema(question.schema)
    fields = form.schema["properties"]
    values = {name: field.get("default") for name, field in fields.items() if isinstance(field, dict)}
    values |= {name: value for name, value in (answer.content or {}).items() if value is not None}
    try:
        if unknown := [name for name in values if name not in fields]:
            raise ToolError(f"the form has no field {cut(unknown[0], 100)!r}")
        return Answer("accept", form.check({name: value for name, value in values.items() if value is not None}))
    except ToolError as error:
        raise AgentError("invalid_message", f"`content`: {str(error).removeprefix('Invalid arguments: ')}") from None


class Polls:
    """Asks after a session's tasks between its runs. Nothing is journaled until one has news."""

    def __init__(self, setup: Setup, writer: SessionWriter) -> None:
        self._setup, self._writer, self._session = setup, writer, writer.session
        self._polled_at: dict[str, float] = {}
        self._due: list[ResultAwaited] = []
        self._abandoned: list[tuple[ResultAwaited, RunInfo]] = []

    @property
    def are_due(self) -> bool:
        return bool(self._due or self._abandoned)

    def on_timer(self, now: float) -> None:
        waits = [wait for wait in self._session.state.waits if isinstance(wait, ResultAwaited)]
        self._polled_at = {wait.call_id: self._polled_at.get(wait.call_id, 0) for wait in waits}
        self._due = [wait for wait in waits if wait.next_poll(self._polled_at[wait.call_id]) <= now]
        self._polled_at |= {wait.call_id: now for wait in self._due}

    def abandon(self, wait: ResultAwaited) -> None:
        """Has the server told that nobody waits any longer. That is a courtesy, which a crash may lose."""
        if wait.continuation:
            self._abandoned.append((wait, self._run_info(wait)))

    async def run(self) -> None:
        due, abandoned, self._abandoned = [wait for wait in self._due if self._is_open(wait)], self._abandoned, []
        steps = [self._step(wait, self._run_info(wait)) for wait in due]
        results = await asyncio.gather(*steps, *[self._step(*one, abandoned=True) for one in abandoned])
        self._due = []  # also those that fell due meanwhile, so that a slow server cannot keep messages waiting
        for wait, result in zip(due, results, strict=False):
            if result and result.continuation != wait.continuation and self._is_open(wait):
                self._session.stage(CallResumed(wait.call_id))

    def _is_open(self, wait: ResultAwaited) -> bool:
        return self._session.state.calls_with(wait.call_id).wait_of(wait.call_id) == wait

    async def _step(self, wait: ResultAwaited, info: RunInfo, *, abandoned: bool = False) -> ToolResult | None:
        """None if the server cannot be asked now."""
        assert wait.continuation
        tools, hooks = self._setup.agent.toolbox.tools, self._setup.agent_of(self._session.state.branch).hooks
        if not (tool := next((one for one in tools if (one.name, one.server) == (wait.tool_name, wait.server)), None)):
            return None
        try:
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                context = ToolContext(
                    info.sender_id,
                    wait.call_id,
                    f"{wait.run_id}-{wait.call_id}-{time.time_ns()}",
                    lambda *_, **__: None,
                    info.metadata,
                    thread_id=info.thread_id,
                    _headers=await tool_headers(hooks, info, ToolCall(wait.call_id, tool.name, wait.arguments)),
                    _resumption=Resumption(wait.continuation.state, abandoned=abandoned),
                )
                return await tool.execute(plain(wait.arguments), context)
        except Exception as error:
            log.warning("task_not_polled", server=wait.server, tool_name=wait.tool_name, error=type(error).__name__)
            return None

    def _run_info(self, wait: ResultAwaited) -> RunInfo:
        state, name = self._session.state, self._writer.name
        run = state.run if state.calls_with(wait.call_id) is state.run else None
        metadata = merged_metadata(run.inputs) if run else state.open_calls.metadata.get(wait.call_id) or {}
        agent = self._setup.agent_of(state.branch).name
        return RunInfo(name.sender_id, wait.run_id, run.input_ids if run else [], metadata, name.thread_id, agent)
