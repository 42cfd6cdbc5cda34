"""One assistant message: the request, its hooks, its stream and the retry after an overflow."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from natter.agent.deltas import Deltas
from natter.agent.errors import ContextOverflow
from natter.agent.events import LlmRetry, MessageEnd, MessageStart
from natter.agent.history import for_model, paired
from natter.agent.hooks import HookChain, PartlyUnusable, Request, RunInfo, checked_request
from natter.agent.messages import AssistantMessage, Text, ToolCall, Usage
from natter.agent.model import ModelRequest
from natter.agent.repeats import flag_repeats
from natter.agent.run import Run
from natter.agent.stamps import new_id
from natter.agent.text import cut
from natter.agent.tool import Tool

_COMPACTIONS_AFTER_OVERFLOW = 3


async def ask_model(run: Run) -> AssistantMessage:
    await run.go_ahead()
    for _ in range(_COMPACTIONS_AFTER_OVERFLOW):
        try:
            return await _ask_once(run)
        except ContextOverflow as overflow:
            close_stream(run, keep_text=False)
            if not await run.make_room(overflow.window):
                raise
    return await _ask_once(run)


def close_stream(run: Run, *, keep_text: bool) -> AssistantMessage | None:
    """Ends a message that was left unfinished, and returns what is kept of it."""
    deltas, run.streaming = run.streaming, None
    if deltas is None:
        return None
    if keep_text and deltas.text.strip():
        # The sender has read this much, so the model should know that it said it.
        message = AssistantMessage([Text(deltas.text)], "aborted", Usage())
        run.add(message, deltas.entry_id)
        return message
    run.emit(MessageEnd(deltas.entry_id, "assistant", None))
    return None


async def _ask_once(run: Run) -> AssistantMessage:
    request = await run.next_request()
    async with run.with_images(request.messages) as messages:
        if messages is not request.messages:
            request = dataclasses.replace(request, messages=messages)
        return await _stream(run, await _after_hooks(run, request))


async def _after_hooks(run: Run, request: Request) -> Request:
    if "before_request" not in run.hooks:
        return request
    request = dataclasses.replace(request, messages=list(request.messages))  # a hook must not reach the session's list

    def check(changed: Request) -> Request:
        changed = checked_request(changed)
        if not isinstance(changed.model, str) or changed.model not in run.model_names:
            rest = dataclasses.replace(changed, model=request.model)  # tools that it withheld stay withheld
            raise PartlyUnusable(f"there is no model named {cut(repr(changed.model), 100)}", rest)
        return changed

    changed = await run.hooks.pass_along("before_request", run.info, value=request, check=check)
    return dataclasses.replace(changed, messages=paired(changed.messages))


async def _stream(run: Run, request: Request) -> AssistantMessage:
    entry_id = new_id()
    deltas = Deltas(entry_id, run.emit, run.show_reasoning)

    def on_retry(attempt: int, delay_s: float, reason: str) -> None:
        deltas.start_over()
        run.emit(LlmRetry(entry_id, attempt, delay_s, reason))

    call = ModelRequest(
        request.system_prompt,
        for_model(request.messages),
        tuple(request.tools),
        request.thinking_level,
        memo=run.memo,
        on_delta=deltas.add,
        on_retry=on_retry,
    )
    if run.hooks:
        attach_hooks(run.hooks, run.info, call)
    run.emit(MessageStart(entry_id, "assistant"))
    run.streaming = deltas
    try:
        message = await run.complete(request.model, call)
    finally:
        deltas.flush()
    run.streaming = None
    message = _flag_unoffered_calls(message, request.tools)
    if run.turns >= run.max_repeats:
        message = flag_repeats(message, run.messages, run.max_repeats)
    run.add(message, entry_id)
    return message


def attach_hooks(hooks: HookChain, info: RunInfo, call: ModelRequest) -> None:
    if "api_key" in hooks:
        call.get_api_key = lambda model: hooks.first("api_key", info, model, of=str)
    if "edit_payload" in hooks:

        async def edit_payload(payload: dict[str, Any]) -> dict[str, Any]:
            return await hooks.pass_along("edit_payload", info, value=payload)

        call.edit_payload = edit_payload
    if "on_response" in hooks:

        async def on_response(status: int, headers: Mapping[str, str]) -> None:
            await hooks.first("on_response", info, status, headers, of=type(None))

        call.on_response = on_response


def _flag_unoffered_calls(message: AssistantMessage, offered: Sequence[Tool]) -> AssistantMessage:
    """Stored with the message, so a tool that a hook withheld stays withheld after a crash."""
    if not (calls := message.calls):
        return message
    names = [tool.name for tool in offered]
    if all(call.name in names for call in calls):
        return message
    choice = f"Available tools: {cut(', '.join(names), 2000)}" if names else "No tools are available."
    content = [
        replace(part, problem=f"There is no tool named {cut(part.name, 200)!r}. {choice}")
        if isinstance(part, ToolCall) and part.name not in names and not part.problem
        else part
        for part in message.content
    ]
    return replace(message, content=content)
