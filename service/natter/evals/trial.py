"""One conversation of a case, played and checked."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from msgspec import Struct

from natter.agent.errors import AgentError, NatterError
from natter.agent.events import Event, Failure, MessageEnd, ToolApprovalRequested
from natter.agent.messages import AssistantMessage, Text, ToolMessage, Usage, UserMessage
from natter.agent.text import new_id
from natter.evals.cases import Case, Customer, Expect, Suite, Turn, listed
from natter.evals.checks import Call, Exchange, failed_checks
from natter.evals.roles import Roles
from natter.evals.target import Playback, Target
from natter.library.host import LocalHost
from natter.protocol.inputs import Approve, Input
from natter.reports.timeline import plain_text
from natter.session.store import MemoryStore


class Outcome(Struct):
    """It has passed if there are no `failures`. `usage` and `seconds` are the agent's alone."""

    failures: list[str] = []
    exchanges: list[Exchange] = []
    usage: Usage = Usage()
    seconds: float = 0.0


class _Host(LocalHost):
    def on_helper_event(self, event: Event) -> None:
        self.listeners.tell(event)


class _Stopped(Exception):
    """The conversation cannot go on, and the outcome says why."""


class Trial:
    def __init__(self, target: Target, suite: Suite, case: Case, roles: Roles) -> None:
        self._case, self._roles, self._outcome = case, roles, Outcome()
        self._playback = Playback(case.tools, suite.tools)
        self._setup = target.isolated(self._playback)
        self._host = _Host(self._setup, MemoryStore(), case.sender, ())
        self._host.listeners.add(self._on_event)
        self._calls: dict[str, Call] = {}
        self._approves = case.approve

    async def run(self, timeout_s: float) -> Outcome:
        case, outcome = self._case, self._outcome
        try:
            async with asyncio.timeout(timeout_s):
                for turn in case.turns:
                    await self._say(turn)
                if case.customer:
                    await self._play_customer(case.customer)
                await self._check(case.expect, "", only_last=False)
        except TimeoutError:
            outcome.failures.append(f"the case took more than {timeout_s:g} s")
        except _Stopped as stop:
            outcome.failures.append(str(stop))
        finally:
            outcome.usage = self._host.state.totals.usage
            await self._host.close(NatterError("the case has ended"))
        outcome.failures[:0] = dict.fromkeys(self._playback.missing)
        return outcome

    async def _play_customer(self, customer: Customer) -> None:
        exchanges = self._outcome.exchanges
        for turns in range(customer.max_turns + 1):
            with _blaming("the customer's model"):
                move = await self._roles.next_move(customer, exchanges)
            if move.end and not exchanges:
                raise _Stopped("the customer's model ended the conversation before it began")
            if move.end == "gave up":
                self._outcome.failures.append("the customer gave up")
            if move.end:
                return
            if turns < customer.max_turns:
                await self._say(Turn(move.text))
        self._outcome.failures.append(f"the customer did not reach the goal in {customer.max_turns} turns")

    async def _say(self, turn: Turn) -> None:
        case, outcome, started = self._case, self._outcome, time.monotonic()
        outcome.exchanges.append(exchange := Exchange(turn.say))
        where = f"turn {len(outcome.exchanges)}: "
        self._approves = case.approve if turn.approve is None else turn.approve
        self._playback.start_turn(turn.tools)
        message = Input(message=UserMessage([Text(turn.say)]), mode="follow_up", output_schema=turn.output_schema)
        message.metadata = (case.metadata or {}) | (turn.metadata or {}) or None
        try:
            reply = await self._host.send(_new(message))
            exchange.answer, exchange.data = plain_text(reply.content), reply.data
        except AgentError as error:
            exchange.error = Failure(error.code, error.message)
            if error.code not in (turn.expect.error, case.expect.error):
                raise _Stopped(f"{where}the reply is the error {error.code}: {error.message}") from None
        finally:
            outcome.seconds += time.monotonic() - started
        exchange.agent = self._setup.agent_of(self._host.state.branch).name
        await self._check(turn.expect, where, only_last=True)

    async def _check(self, expect: Expect, where: str, *, only_last: bool) -> None:
        exchanges, failures = self._outcome.exchanges, self._outcome.failures
        failures += [where + failure for failure in failed_checks(expect, exchanges[-1:] if only_last else exchanges)]
        for criterion in listed(expect.judge):
            with _blaming("the judge's model"):
                verdict = await self._roles.judge(criterion, exchanges, only_last=only_last)
            if not verdict.passed:
                failures.append(f"{where}the judge failed {criterion!r}: {verdict.reason}")

    def _on_event(self, event: Event) -> None:
        match event:
            case ToolApprovalRequested():
                self._host.send(_new(Input(command=Approve(event.call_id, self._approves), from_operator=True)))
            case MessageEnd(message=AssistantMessage(calls=calls)):
                made = {call.id: Call(call.name, call.arguments) for call in calls}
                self._calls |= made
                self._outcome.exchanges[-1].calls += made.values()
            case MessageEnd(message=ToolMessage() as result) if call := self._calls.get(result.call_id):
                call.result, call.is_error = plain_text(result.content), result.is_error


@contextlib.contextmanager
def _blaming(role: str) -> Iterator[None]:
    try:
        yield
    except AgentError as error:
        raise _Stopped(f"{role} failed: {error.message}") from None


def _new(one: Input) -> Input:
    one.id = one.key = new_id()
    one.arrived = one.first_arrived = time.time_ns()
    return one
