"""`check_output`: nothing that a model, a tool or a hook wrote is stored or shown before it has passed."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from natter.agent.errors import AgentError, Blocked, ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.events import Event, LlmRetry, ToolExecutionUpdate
from natter.agent.hooks import HookChain, RunInfo
from natter.agent.messages import (
    AssistantMessage,
    File,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    storable,
    text_of,
    without_replay,
)
from natter.agent.model import ModelRequest
from natter.agent.run import Deltas, Run
from natter.agent.tool import ToolResult

M = TypeVar("M", bound=Message)

_PROVIDERS_ERRORS = (ModelRejected, ModelUnavailable, ContextOverflow)
_WAS_BLOCKED = Text("[This answer was blocked.]")
_MALFORMED = "The call was not run: it was cut off, or its name or its arguments could not be read."


async def checked(point: str, hooks: HookChain, info: RunInfo, message: M) -> M:
    """The message as the guards at this point leave it. Raises `Blocked`."""
    if point not in hooks:
        return message
    return await hooks.pass_along(point, info, value=message, check=lambda changed: _adopted(changed, message))


async def checked_text(hooks: HookChain, info: RunInfo, text: str) -> str:
    """For what a model wrote that is no message of its own, such as a summary."""
    message = AssistantMessage([Text(text)], "end_turn", Usage())
    return text_of((await checked("check_output", hooks, info, message)).content)


async def checked_result(run: Run, message: ToolMessage, result: ToolResult) -> ToolResult:
    """`message` is what would be stored of the result. The note of a call that waits is stored from the result."""
    passed = await checked("check_output", run.hooks, run.info, message)
    if passed == message and not getattr(result, "waits_for", None):
        return result
    names = getattr(result, "activate_tools", ())
    return ToolResult(passed.content, passed.is_error, passed.details, passed.terminate, activate_tools=names)


async def checked_question(run: Run, call: ToolCall, result: ToolResult) -> ToolResult:
    """For what a tool server asks the sender. The server relies on the form and the link, so they cannot be masked."""
    if "check_output" not in run.hooks or not (step := result.continuation) or not (question := step.question):
        return result
    asked = ToolMessage(call.id, call.name, [Text(question.message)], details=[question.schema, question.url])
    passed = await checked("check_output", run.hooks, run.info, asked)
    if passed.details != asked.details:
        raise Blocked("a tool's question holds text that is not allowed")
    return replace(result, continuation=replace(step, question=replace(question, message=text_of(passed.content))))


async def checked_answer(run: Run, model: str, request: ModelRequest, deltas: Deltas) -> AssistantMessage:
    """Makes the model call with its deltas held back, and sends those of the checked message instead."""
    request.on_delta = lambda kind, piece: None
    async with checked_errors(run.hooks, run.info):
        message = await run.context.complete(model, request)
    # These two may quote the model, where no guard would look.
    content = [replace(p, problem=_MALFORMED) if isinstance(p, ToolCall) and p.problem else p for p in message.content]
    message = replace(message, content=content, error_message=None)
    try:
        message = await checked("check_output", run.hooks, run.info, message)
    except Blocked as block:
        # Its tokens count all the same. Unless the guard merely failed, the model must not take the question as open.
        stand_in = [] if block.is_failure else [_WAS_BLOCKED]
        run.live.streaming = None
        run.add(replace(without_replay(message), content=stand_in, stop_reason="content_filter"), deltas.entry_id)
        raise
    for part in message.content:
        if isinstance(part, Text | Reasoning):
            deltas.add("text" if isinstance(part, Text) else "reasoning", part.text)
    return message


def without_unchecked_text(event: Event) -> Event:
    """These events cannot wait for a guard, so they go without their free text."""
    if isinstance(event, ToolExecutionUpdate):
        event.message = ""
    elif isinstance(event, LlmRetry):
        event.reason = "the model call failed"
    return event


@contextlib.asynccontextmanager
async def checked_errors(
    hooks: HookChain, info: RunInfo, kinds: tuple[type[AgentError], ...] = _PROVIDERS_ERRORS
) -> AsyncIterator[None]:
    """Goes around a call whose errors quote a server: by default a provider, which may quote what its model wrote."""
    try:
        yield
    except kinds as error:
        try:
            error.message = await checked_text(hooks, info, error.message)
        except Blocked:
            error.message = "the call failed, and a guard withheld the cause"
        raise


def _adopted(changed: M, original: M) -> M:
    """The original with the guard's content. Raises `TypeError` or `ValueError`."""
    if changed == original:
        return original
    new: Any = storable(changed)
    if isinstance(original, AssistantMessage):
        _check_calls(new.calls, original.calls)
        stop_reason = "end_turn" if original.stop_reason == "tool_use" and not new.calls else original.stop_reason
        return without_replay(replace(original, content=new.content, stop_reason=stop_reason))  # type: ignore[return-value]
    fields = {name: getattr(new, name) for name in ("details", "is_error") if hasattr(new, name)}
    fields["content"] = [_without_pdf(part) if part not in original.content else part for part in new.content]
    return replace(original, **fields)


def _without_pdf(part: object) -> object:
    """For a file whose text a guard has changed: the PDF itself still has the old one."""
    return replace(part, url="", pdf_pages=0) if isinstance(part, File) and part.id else part


def _check_calls(calls: Sequence[ToolCall], made: Sequence[ToolCall]) -> None:
    kept = {(call.id, call.name) for call in calls}
    if len(kept) < len(calls) or not kept <= {(call.id, call.name) for call in made}:
        raise ValueError("a guard may drop a call or change its arguments, but cannot add one")
