"""One input, from its sending to its reply."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from natter.agent.errors import NatterError, NoAnswer
from natter.client.feed import Feed, Item
from natter.client.run_filter import RunFilter
from natter.protocol.responses import SessionState

_FIRST_REMINDER_S = 30
_START_S = 0.1  # a new input's run is heard of sooner, which spares it a read of the state


async def exchange(
    feed: Feed,
    input_id: str,
    send: Callable[[float], Awaitable[None]],
    read_state: Callable[[], Awaitable[SessionState]] | None,
    timeout_s: float,
    *,
    may_be_running: bool = False,
) -> AsyncGenerator[Item]:
    """Sends the input, and again whenever its reply may have been missed: a copy only fetches that reply.

    `send` is told how long it may take. `read_state` finds the approvals that were asked for unheard.
    An input that `may_be_running` was perhaps sent before, so the start of its run may have been missed.
    """
    run = RunFilter(input_id)
    deadline, gaps, silence_s = time.monotonic() + timeout_s, 0, _FIRST_REMINDER_S
    async with contextlib.aclosing(feed):
        await feed.open()
        await send(timeout_s)
        sent_at = quiet_since = time.monotonic()
        while True:
            items = await feed.read()
            for event in run.take(items):
                yield event
            if run.reply:
                break
            if (now := time.monotonic()) > deadline:
                raise NoAnswer(f"no reply to {input_id} within {timeout_s:g} s; it may still be answered")
            quiet_since = now if items else quiet_since
            if may_be_running and not run.is_found and now - sent_at > _START_S:
                may_be_running = False
                for question in await _missed_questions(run, read_state):
                    yield question
            if feed.gaps > gaps or now - quiet_since > silence_s:
                silence_s = _FIRST_REMINDER_S if feed.gaps > gaps else silence_s * 2
                gaps, quiet_since = feed.gaps, now
                with contextlib.suppress(NatterError):
                    await send(deadline - now)
                for question in await _missed_questions(run, read_state):
                    yield question
    yield run.reply


async def _missed_questions(run: RunFilter, read_state: Callable[[], Awaitable[SessionState]] | None) -> list[Item]:
    with contextlib.suppress(NatterError, TimeoutError):
        async with asyncio.timeout(2):
            return list(run.take_state(await read_state())) if read_state else []
    return []
