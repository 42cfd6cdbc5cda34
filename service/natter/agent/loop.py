"""The loop: look at where the history ends, and do what comes next. Starting and resuming are the same."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from msgspec.structs import replace

from natter.agent.calls import close_calls, finish_late_call, run_calls
from natter.agent.errors import ContextOverflow, ModelRefused, ModelUnavailable
from natter.agent.events import LlmRetry, MessageEnd, MessageStart, TurnEnd, TurnStart
from natter.agent.guards import checked_answer
from natter.agent.hooks import HookChain, PartlyUnusable, Request, RunInfo, Turn, checked_request
from natter.agent.messages import (
    AssistantMessage,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    for_model,
    is_blank,
    last_batch,
    open_calls,
    paired,
    since_last_prompt,
    text_of,
)
from natter.agent.model import ModelRequest
from natter.agent.repeats import flag_repeats
from natter.agent.run import Deltas, Ending, Run
from natter.agent.text import cut, new_id
from natter.agent.tool import Tool

_TRIES_FOR_AN_ANSWER = 3
_COMPACTIONS_AFTER_OVERFLOW = 3


async def run_loop(run: Run) -> Ending:
    """Raises `Parked` at calls that wait."""
    if run.state.late_call_id:
        await finish_late_call(run, run.state.late_call_id)
    empty_answers = 0
    while True:
        if ending := await _ending(run, ask_again=empty_answers < _TRIES_FOR_AN_ANSWER) or await _take_turn(run):
            return ending
        empty_answers = empty_answers + 1 if isinstance(run.messages[-1], AssistantMessage) else 0


def close_run(run: Run, *, aborted: bool) -> AssistantMessage | None:
    """Leaves the history valid after the loop was cut short. Returns what is kept of an aborted answer."""
    partial = close_stream(run, keep_text=aborted)
    close_calls(run, "The run was aborted" if aborted else "The run ended early")
    _close_turn(run)
    return partial


async def _take_turn(run: Run) -> Ending | None:
    if calls := open_calls(run.messages):
        open_turn(run, run.state.turns)
    else:
        run.check_suspended()
        if stop_reason := await run.begin_turn():
            _close_turn(run)
            return _cut_short(run, stop_reason)
        calls = (await ask_model(run)).calls
    await run_calls(run, calls)
    _close_turn(run)
    return None


def open_turn(run: Run, number: int) -> None:
    """A turn stays open while its run is parked."""
    if run.live.open_turn is None:
        run.live.open_turn = number
        run.emit(TurnStart(number))


def _close_turn(run: Run) -> None:
    if run.live.open_turn is not None:
        run.emit(TurnEnd(run.live.open_turn))
        run.live.open_turn = None


async def _ending(run: Run, *, ask_again: bool) -> Ending | None:
    """The end of the run, if its last turn is complete and calls for no other."""
    message, results = last_batch(run.messages)
    if not run.state.turns or message is None or len(results) < len(message.calls):
        return None
    if run.live.has_given_way:
        return None
    stopped = False
    if "after_turn" in run.hooks:
        await run.save()
        async with run.context.with_images(results) as shown:
            turn = Turn(run.state.turns, message, cast("Sequence[ToolMessage]", shown))
            stopped = await run.hooks.first("after_turn", run.info, turn, of=bool)
    if results and all(result.terminate for result in results):
        content = [part for result in results for part in result.content]
        if is_blank(content):
            return _cut_short(run, "terminate")
        return Ending(content=content, stop_reason="terminate", source=results[-1])
    if results:
        return _cut_short(run, "stopped") if stopped else None
    if not message.is_empty:
        return _answer(message, message.stop_reason)
    if message.stop_reason == "content_filter":
        raise ModelRefused(message.error_message or "the model declined to answer, or its provider filtered the answer")
    if message.stop_reason == "max_tokens":
        raise ModelUnavailable("the model used up its output tokens before it wrote an answer")
    return None if ask_again and not stopped else _earlier_answer(run)


def _earlier_answer(run: Run) -> Ending:
    """A model that has answered beside a call may have nothing to add after the result."""
    if message := _last_written(run):
        return _answer(message, "end_turn")
    raise ModelUnavailable("the model ended its turn without an answer")


def _cut_short(run: Run, stop_reason: str) -> Ending:
    """For a run that ends before the model has answered."""
    message = _last_written(run)
    return _answer(message, stop_reason) if message else Ending(stop_reason=stop_reason)


def _last_written(run: Run) -> AssistantMessage | None:
    """The latest message with text, unless a call has failed since: the text may take its success for granted."""
    for message in reversed(since_last_prompt(run.messages)):
        if isinstance(message, ToolMessage) and message.is_error:
            break
        if isinstance(message, AssistantMessage) and text_of(message.content).strip():
            return message
    return None


def _answer(message: AssistantMessage, stop_reason: str) -> Ending:
    text = [part for part in message.content if isinstance(part, Text)]
    return Ending(content=text, stop_reason=stop_reason, source=message)


async def ask_model(run: Run) -> AssistantMessage:
    await run.go_ahead()
    for _ in range(_COMPACTIONS_AFTER_OVERFLOW):
        try:
            return await _ask_once(run)
        except ContextOverflow as overflow:
            close_stream(run, keep_text=False)
            if not await run.context.make_room(overflow.window):
                raise
    return await _ask_once(run)


def close_stream(run: Run, *, keep_text: bool) -> AssistantMessage | None:
    """Ends a message that was left unfinished, and returns what is kept of it."""
    deltas, run.live.streaming = run.live.streaming, None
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
    request = await run.context.next_request()
    async with run.context.with_images(request.messages) as messages:
        if messages is not request.messages:
            request = dataclasses.replace(request, messages=messages)
        return await _stream(run, await _after_hooks(run, request))


async def _after_hooks(run: Run, request: Request) -> Request:
    if "before_request" not in run.hooks:
        return request
    original = request
    request = dataclasses.replace(request, messages=list(request.messages))  # a hook must not reach the session's list

    def check(changed: Request) -> Request:
        changed = checked_request(changed)
        if not isinstance(changed.model, str) or changed.model not in run.context.model_names:
            rest = dataclasses.replace(changed, model=request.model)  # tools that it withheld stay withheld
            raise PartlyUnusable(f"there is no model named {cut(repr(changed.model), 100)}", rest)
        return changed

    changed = await run.hooks.pass_along("before_request", run.info, value=request, check=check)
    is_same = {
        "system_prompt": changed.system_prompt == original.system_prompt,
        "messages": list(changed.messages) == list(original.messages),
    }
    run.live.changed_by_hooks = tuple(part for part, same in is_same.items() if not same)
    return dataclasses.replace(changed, messages=paired(changed.messages))


async def _stream(run: Run, request: Request) -> AssistantMessage:
    entry_id = new_id()
    deltas = Deltas(entry_id, run.emit, run.context.show_reasoning)

    def on_retry(attempt: int, delay_s: float, reason: str) -> None:
        deltas.start_over()
        run.emit(LlmRetry(entry_id, attempt, delay_s, reason))

    call = ModelRequest(
        request.system_prompt,
        for_model(request.messages),
        tuple(request.tools),
        request.thinking_level,
        on_delta=deltas.add,
        on_retry=on_retry,
    )
    if run.hooks:
        attach_hooks(run.hooks, run.info, call)
    run.emit(MessageStart(entry_id, "assistant"))
    run.live.streaming = deltas
    try:
        if "check_output" in run.hooks:
            message = await checked_answer(run, request.model, call, deltas)
        else:
            message = await run.context.complete(request.model, call)
    finally:
        deltas.flush()
    run.live.streaming = None
    message = _flag_unoffered_calls(message, request.tools)
    if run.state.turns >= run.context.max_repeats:
        message = flag_repeats(message, run.messages, run.context.max_repeats)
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
