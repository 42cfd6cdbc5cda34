"""The limits on what a sender and a run may use."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Iterator

from natter.agent.errors import AgentError
from natter.agent.text import timestamp
from natter.conversation.settings import Budget
from natter.session.state import RunState, Totals

_MINUTE_NS = 60_000_000_000


def check_run(run: RunState, max_turns: int, budget: Budget) -> None:
    if run.turns >= max_turns:
        raise AgentError("max_turns", f"no answer after {max_turns} model calls")
    if budget.run_tokens and run.usage.total_tokens >= budget.run_tokens:
        raise AgentError("budget_exceeded", f"the run has used {run.usage.total_tokens} of {budget.run_tokens} tokens")
    if budget.run_cost and run.usage.cost >= budget.run_cost:
        raise AgentError("budget_exceeded", f"the run has cost {run.usage.cost:g}; the budget is {budget.run_cost:g}")


def check_day(totals: Totals, budget: Budget) -> None:
    if budget.daily_tokens and totals.tokens_on(timestamp()) >= budget.daily_tokens:
        raise AgentError("budget_exceeded", f"today's {budget.daily_tokens} tokens are used up, until 00:00 UTC")


class RateLimit:
    """Goes by when input was sent, not by when it is read, so a backlog is not taken for a flood."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._arrivals: collections.deque[int] = collections.deque()

    def count(self, arrived: int) -> None:
        while self._arrivals and self._arrivals[0] <= arrived - _MINUTE_NS:
            self._arrivals.popleft()
        if len(self._arrivals) >= self._per_minute:
            wait_s = (self._arrivals[0] + _MINUTE_NS - arrived) // 1_000_000_000 + 1
            raise AgentError("rate_limited", f"more than {self._per_minute} messages a minute; try again in {wait_s} s")
        self._arrivals.append(arrived)


class RunClock:
    """A run's wall time. It stands still while the run waits for a person."""

    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._stops = 0
        self._time_left = 0.0

    @contextlib.asynccontextmanager
    async def limit(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds) as self._timeout:
                yield
        except TimeoutError:
            raise AgentError("timeout", f"the run took more than {seconds:g} s") from None

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        timeout, now = self._timeout, asyncio.get_running_loop().time
        if timeout is None or timeout.expired():
            yield
            return
        if (deadline := timeout.when()) is not None:
            self._time_left = deadline - now()
            timeout.reschedule(None)
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
            if not self._stops:
                timeout.reschedule(now() + self._time_left)
