"""Simulated customers: ordinary senders that shop, then check the answers and the stock."""

import asyncio
import collections
import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError, NatterError, ToolError
from natter.agent.events import Reply, ToolApprovalRequested
from natter.agent.messages import ToolMessage, text_of
from natter.agent.text import new_id, parse_json
from natter.bus.connection import Connection
from natter.client.client import Client
from natter.demo.cellar import NOT_ENOUGH, Reservation, Wine
from natter.demo.shop import MAX_WINES, SUBJECT
from natter.mcp.results import read_result
from natter.session.entries import MessageEntry

_WISHES = [
    "A red under 30?",
    "Do you have an Italian red?",
    "A white for grilled fish, please.",
    "Something for a picnic?",
    "Something for a summer afternoon?",
    "Any sparkling wine for a party?",
    "What goes with lamb?",
    "A French wine under 50?",
]
_AMOUNTS = ["one bottle", "two bottles", "three bottles"]
_STOCK_TIMEOUT_S = 30


class Visit(Struct, frozen=True):
    lines: list[str]
    approves: bool


@dataclass
class Report:
    """`sold` counts bottles by the wine's ID."""

    sent: int = 0
    answered: int = 0
    approved: int = 0
    declined: int = 0
    sold: collections.Counter[int] = field(default_factory=collections.Counter)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"{self.answered} of {self.sent} messages answered, {self.approved} calls approved, "
            f"{self.declined} declined, {self.sold.total()} bottles reserved, {len(self.problems)} problems"
        )


def plan_visits(count: int, seed: int) -> Iterator[Visit]:
    chance = random.Random(seed)
    for _ in range(count):
        lines = chance.sample(_WISHES, chance.randint(1, 2))
        lines.append(f"Reserve {chance.choice(_AMOUNTS)} of the {chance.choice(['first', 'last'])}.")
        if chance.random() < 0.3:
            lines.append("How should I serve it?")
        yield Visit(lines, approves=chance.random() < 0.7)


async def send_customers(
    connection: Connection, prefix: str, visits: Iterator[Visit], *, at_once: int, timeout_s: float
) -> Report:
    """The stock adds up only if nobody else reserves meanwhile."""
    report, crowd, queue = Report(), new_id()[-8:], enumerate(visits, 1)

    async def one_after_another() -> None:
        for number, visit in queue:
            async with Client(f"customer-{crowd}-{number}", connection, prefix=prefix, timeout_s=timeout_s) as client:
                await _Customer(client, visit, report).shop()

    before = await _stock(connection)
    await asyncio.gather(*[one_after_another() for _ in range(at_once)])
    try:
        report.problems += _miscounts(before, await _stock(connection), report.sold)
    except NatterError as error:
        report.problems.append(str(error))
    return report


class _Customer:
    def __init__(self, client: Client, visit: Visit, report: Report) -> None:
        self._client, self._visit, self._report = client, visit, report
        self._asked: set[str] = set()

    async def shop(self) -> None:
        try:
            for line in self._visit.lines:
                await self._say(line)
        except NatterError as error:
            self._complain(str(error))
        try:
            self._check(await self._tool_results())
        except NatterError as error:
            self._complain(f"cannot read the history: {error}")

    async def _say(self, line: str) -> None:
        self._report.sent += 1
        async with contextlib.aclosing(self._client.stream(line)) as items:
            async for item in items:
                match item:
                    case ToolApprovalRequested(call_id=call_id):
                        await self._decide(call_id)
                    case Reply(status="ok") if item.text.strip():
                        self._report.answered += 1
                    case Reply():
                        self._complain(f"{line!r} got no answer: {item.error.message if item.error else item.status}")

    async def _decide(self, call_id: str) -> None:
        self._asked.add(call_id)
        await self._client.approve(call_id, self._visit.approves)
        self._report.approved += self._visit.approves
        self._report.declined += not self._visit.approves

    async def _tool_results(self) -> list[ToolMessage]:
        """From the history, which is complete even where a crash lost events."""
        page = await self._client.history()
        entries = list(page.entries)
        while page.has_more:
            page = await self._client.history(after=entries[-1].id)
            entries += page.entries
        messages = [entry.message for entry in entries if isinstance(entry, MessageEntry)]
        return [message for message in messages if isinstance(message, ToolMessage)]

    def _check(self, results: list[ToolMessage]) -> None:
        if not any(result.tool_name == "search_wines" for result in results):
            self._complain("the agent never searched the catalogue")
        for result in results:
            text, asked = text_of(result.content), result.call_id in self._asked
            approved, declined = asked and self._visit.approves, asked and not self._visit.approves
            if result.is_error and not declined and not text.startswith(NOT_ENOUGH):
                self._complain(f"{result.tool_name} failed: {text}")
            elif result.tool_name == "reserve" and not result.is_error:
                self._count(text, approved)

    def _count(self, result: str, approved: bool) -> None:
        if not approved:
            self._complain("bottles were reserved without approval")
        try:
            reservation = msgspec.json.decode(result, type=Reservation)
        except msgspec.DecodeError as error:
            return self._complain(f"reserve gave no reservation: {error}")
        self._report.sold[reservation.wine_id] += reservation.bottles
        return None

    def _complain(self, problem: str) -> None:
        self._report.problems.append(f"{self._client.sender_id}: {problem}")


async def _stock(connection: Connection) -> dict[int, int]:
    """Asks the shop itself, not the agent."""
    params = {"name": "search_wines", "arguments": {"min_stock": 0, "limit": MAX_WINES}}
    request = msgspec.json.encode({"jsonrpc": "2.0", "id": new_id(), "method": "tools/call", "params": params})
    try:
        answer = parse_json((await connection.request(SUBJECT, request, timeout_s=_STOCK_TIMEOUT_S)).data)
        result = read_result(msgspec.convert(answer, dict[str, object]).get("result"))
        if result.is_error:
            raise ToolError(text_of(result.content))
        return {wine.id: wine.stock for wine in msgspec.json.decode(text_of(result.content), type=list[Wine])}
    except (BusError, ToolError, msgspec.DecodeError) as error:
        raise ToolError(f"cannot read the stock on {SUBJECT}: {error}") from None


def _miscounts(before: dict[int, int], after: dict[int, int], sold: collections.Counter[int]) -> list[str]:
    return [
        f"the stock of wine {wine} went from {stock} to {after.get(wine)}, but {sold[wine]} bottles were reserved"
        for wine, stock in before.items()
        if after.get(wine) != stock - sold[wine] or sold[wine] > stock
    ]
