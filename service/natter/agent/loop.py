"""The loop: look at where the history ends, and do what comes next. Starting and resuming are the same."""

from collections.abc import Sequence
from typing import cast

from natter.agent.answer import ask_model, close_stream
from natter.agent.calls import close_calls, run_calls
from natter.agent.errors import ModelRefused, ModelUnavailable
from natter.agent.events import TurnEnd, TurnStart
from natter.agent.history import last_batch, open_calls, since_last_prompt
from natter.agent.hooks import Turn
from natter.agent.messages import AssistantMessage, Text, ToolMessage, text_of
from natter.agent.run import Ending, Run

_TRIES_FOR_AN_ANSWER = 3


async def run_loop(run: Run) -> Ending:
    empty_answers = 0
    while (ending := await _ending(run, ask_again=empty_answers < _TRIES_FOR_AN_ANSWER)) is None:
        await _take_turn(run)
        last = run.messages[-1]
        empty_answers = empty_answers + 1 if isinstance(last, AssistantMessage) else 0
    return ending


def wind_up(run: Run, *, aborted: bool) -> AssistantMessage | None:
    """Leaves the history valid after the loop was cut short. Returns what is kept of an aborted answer."""
    partial = close_stream(run, keep_text=aborted)
    close_calls(run, "The run was aborted" if aborted else "The run ended early")
    _close_turn(run)
    return partial


async def _take_turn(run: Run) -> None:
    calls = open_calls(run.messages)
    if not calls:
        run.check_paused()
        run.check_limits()
    run.open_turn = run.turns if calls else run.turns + 1
    run.emit(TurnStart(run.open_turn))
    if not calls:
        await run.admit()
        calls = (await ask_model(run)).calls
    await run_calls(run, calls)
    _close_turn(run)


def _close_turn(run: Run) -> None:
    if run.open_turn is not None:
        run.emit(TurnEnd(run.open_turn))
        run.open_turn = None


async def _ending(run: Run, *, ask_again: bool) -> Ending | None:
    """The end of the run, if its last turn is complete and calls for no other."""
    message, results = last_batch(run.messages)
    if not run.turns or message is None or len(results) < len(message.calls):
        return None
    stopped = False
    if "after_turn" in run.hooks:
        await run.save()
        async with run.with_images(results) as shown:
            turn = Turn(run.turns, message, cast("Sequence[ToolMessage]", shown))
            stopped = await run.hooks.first("after_turn", run.info, turn, of=bool)
    if results and all(result.terminate for result in results):
        content = [part for result in results for part in result.content]
        if all(isinstance(part, Text) and not part.text.strip() for part in content):
            return _answer(_last_written(run) or message, "terminate")
        return Ending(content=content, stop_reason="terminate", source=results[-1])
    if results:
        return _answer(_last_written(run) or message, "stopped") if stopped else None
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
