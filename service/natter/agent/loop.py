"""The loop: look at where the history ends, and do what comes next. Starting and resuming are the same."""

from natter.agent.answer import ask_model, close_stream
from natter.agent.calls import close_calls, run_calls
from natter.agent.events import TurnEnd, TurnStart
from natter.agent.history import last_batch, open_calls
from natter.agent.hooks import Turn
from natter.agent.messages import AssistantMessage, Text
from natter.agent.run import Ending, Run


async def run_loop(run: Run) -> Ending:
    while (ending := await _ending(run)) is None:
        await _take_turn(run)
    return ending


def wind_up(run: Run, *, aborted: bool) -> list[Text]:
    """Leaves the history valid after the loop was cut short. Returns the text of an aborted answer."""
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
        run.admit()
        calls = (await ask_model(run)).calls
    await run_calls(run, calls)
    _close_turn(run)


def _close_turn(run: Run) -> None:
    if run.open_turn is not None:
        run.emit(TurnEnd(run.open_turn))
        run.open_turn = None


async def _ending(run: Run) -> Ending | None:
    """The end of the run, if its last turn is complete and calls for no other."""
    message, results = last_batch(run.messages)
    if not run.turns or message is None or len(results) < len(message.calls):
        return None
    stopped = False
    if "after_turn" in run.hooks:
        await run.save()
        stopped = await run.hooks.first("after_turn", run.info, Turn(run.turns, message, results), of=bool)
    if not results:
        return _answer(message, message.stop_reason)
    if all(result.terminate for result in results):
        return Ending(content=[part for result in results for part in result.content], stop_reason="terminate")
    return _answer(message, "stopped") if stopped else None


def _answer(message: AssistantMessage, stop_reason: str) -> Ending:
    return Ending(content=[part for part in message.content if isinstance(part, Text)], stop_reason=stop_reason)
