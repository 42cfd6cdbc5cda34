"""The limits on what a sender and a run may use."""

import asyncio
import collections

from natter.agent.errors import AgentError
from natter.agent.messages import Usage
from natter.agent.state import RunState
from natter.agent.text import timestamp
from natter.conversation.settings import Budget
from natter.session.state import Totals

_MINUTE_NS = 60_000_000_000


def check_run(run: RunState, max_turns: int, budget: Budget) -> None:
    if run.turns >= max_turns:
        raise AgentError("max_turns", f"no answer after {max_turns} model calls")
    check_spending(run.usage, budget)


def check_spending(usage: Usage, budget: Budget) -> None:
    if budget.run_tokens and usage.total_tokens >= budget.run_tokens:
        raise AgentError("budget_exceeded", f"the run has used {usage.total_tokens} of {budget.run_tokens} tokens")
    if budget.run_cost and usage.cost >= budget.run_cost:
        raise AgentError("budget_exceeded", f"the run has cost {usage.cost:g}; the budget is {budget.run_cost:g}")


class SenderLimits:
    """What counts over all of a sender's threads."""

    def __init__(self, per_minute: int | None = None, running_threads: int = 1) -> None:
        self.runs = asyncio.Semaphore(running_threads)
        self.day, self.day_tokens = "", dict[str, int]()
        """What each thread has spent on that day. The host keeps it up to date."""
        self._per_minute = per_minute
        self._arrivals: collections.deque[int] = collections.deque()

    def count(self, arrived: int) -> None:
        """Goes by when input was sent, not by when it is read, so a backlog is not taken for a flood."""
        if not self._per_minute:
            return
        while self._arrivals and self._arrivals[0] <= arrived - _MINUTE_NS:
            self._arrivals.popleft()
        if len(self._arrivals) >= self._per_minute:
            wait_s = (self._arrivals[0] + _MINUTE_NS - arrived) // 1_000_000_000 + 1
            raise AgentError("rate_limited", f"more than {self._per_minute} messages a minute; try again in {wait_s} s")
        self._arrivals.append(arrived)

    def check_day(self, thread_id: str, totals: Totals, budget: Budget) -> None:
        if not budget.daily_tokens:
            return
        now = timestamp()
        spent = (self.day_tokens if now.startswith(self.day) else {}) | {thread_id: totals.tokens_on(now)}
        if sum(spent.values()) >= budget.daily_tokens:
            raise AgentError("budget_exceeded", f"today's {budget.daily_tokens} tokens are used up, until 00:00 UTC")
