"""Model calls, errors, tokens and cost: what an item of a journal adds to them, and each day's sums in the index."""

import contextlib
import datetime
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from natter.agent.errors import AgentError
from natter.agent.messages import PERSON, AssistantMessage, Usage
from natter.bus.index import Index
from natter.bus.jetstream import with_retries
from natter.session.entries import (
    TOOL_USAGE,
    BranchSummary,
    Compaction,
    Custom,
    MessageEntry,
    RequestInfo,
    reported_usage,
)
from natter.session.journal import Item, Replied

Dimension = Literal["day", "model", "agent", "sender"]
COUNTS = ("turns", "errors", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cost")
MAX_DAYS = 1000

_MAX_ROWS = 256
_OTHER, _TOOLS = "(other)", "(tools)"
_REMEMBERED_WRITERS = 64
_UNKNOWN = RequestInfo()


class UsageRow(Struct):
    """`turns` are model calls, and `errors` the runs that failed. What the rows are not told apart by is None."""

    day: str | None = None
    model: str | None = None
    agent: str | None = None
    sender: str | None = None
    turns: int = 0
    errors: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float = 0.0

    def merge(self, other: "UsageRow", combine: Callable[[float, float], float] = lambda a, b: a + b) -> None:
        for name in COUNTS:
            setattr(self, name, combine(getattr(self, name), getattr(other, name)))


class Tally:
    """Sums by day, model and agent. Replicas and recounts share it, so they count alike."""

    def __init__(self, sender: str | None = None) -> None:
        self.rows: dict[tuple[str, str, str], UsageRow] = {}
        self._sender = sender

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            if type(item) is MessageEntry:
                if type(message := item.message) is AssistantMessage and message.api != PERSON:
                    self._add_turn(item.timestamp, item.request or _UNKNOWN, message.model, message.usage)
            elif type(item) is Replied:
                if item.has_failed:
                    request = item.request or _UNKNOWN
                    self._row(item.reply.timestamp, request.model, request.agent).errors += 1
            elif (type(item) is Compaction or type(item) is BranchSummary) and item.usage.total_tokens:
                self._add_turn(item.timestamp, item.request or _UNKNOWN, "", item.usage)
            elif type(item) is Custom and item.custom_type == TOOL_USAGE and (usage := reported_usage(item.data)):
                self._add_turn(item.timestamp, RequestInfo(agent=str(item.data.get("agent", ""))), _TOOLS, usage, 0)

    def _add_turn(self, at: str, request: RequestInfo, model: str, usage: Usage, turns: int = 1) -> None:
        row = self._row(at, model or request.model, request.agent)
        row.turns += turns
        row.input_tokens += usage.input_tokens
        row.output_tokens += usage.output_tokens
        row.cache_read_tokens += usage.cache_read_tokens
        row.cache_write_tokens += usage.cache_write_tokens
        row.cost += usage.cost

    def _row(self, at: str, model: str, agent: str) -> UsageRow:
        if (key := (at[:10], model, agent)) not in self.rows:
            self.rows[key] = UsageRow(*key, self._sender)
        return self.rows[key]


def grouped(rows: Iterable[UsageRow], by: Sequence[Dimension]) -> list[UsageRow]:
    """Summed over all other dimensions, and sorted by these."""
    groups: dict[tuple[str, ...], UsageRow] = {}
    for row in rows:
        key = tuple(getattr(row, name) for name in by)
        groups.setdefault(key, UsageRow(**{name: getattr(row, name) for name in by})).merge(row)
    for row in groups.values():
        row.cost = round(row.cost, 9)
    return [groups[key] for key in sorted(groups)]


def days_between(since: datetime.date, until: datetime.date) -> list[str]:
    """Both are included. Raises `AgentError`."""
    if not 1 <= (count := (until - since).days + 1) <= MAX_DAYS:
        raise AgentError("invalid_message", f"from {since} until {until} is not a span of 1 to {MAX_DAYS} days")
    return [(since + datetime.timedelta(days=number)).isoformat() for number in range(count)]


class Batch(NamedTuple):
    """A replica numbers what it adds, so that a write whose receipt was lost is not counted twice."""

    writer: str
    number: int


class _Day(Struct):
    rows: list[UsageRow] = []
    last_batches: dict[str, int] = {}

    def row_for(self, new: UsageRow) -> UsageRow:
        """A server may name a new model in each answer, and the record has to fit into a message."""
        for key in ((new.model, new.agent), (_OTHER, _OTHER)):
            if found := next((row for row in self.rows if (row.model, row.agent) == key), None):
                return found
            if len(self.rows) < _MAX_ROWS:
                break
        self.rows.append(UsageRow(new.day, *key))
        return self.rows[-1]


class DailySums:
    """One record for each UTC day, whatever the number of senders. It says nothing of any of them."""

    def __init__(self, index: Index) -> None:
        self._index = index

    async def read(self, day: str) -> list[UsageRow]:
        return (await self._read(day))[0].rows

    async def add(self, day: str, rows: Sequence[UsageRow], batch: Batch) -> None:
        def change(record: _Day) -> None:
            if record.last_batches.pop(batch.writer, 0) < batch.number:
                for row in rows:
                    record.row_for(row).merge(row)
            record.last_batches = dict([*record.last_batches.items(), batch][-_REMEMBERED_WRITERS:])

        await self._update(day, change)

    async def raise_to(self, day: str, rows: Sequence[UsageRow]) -> None:
        """For a recount. It lowers nothing, since the journals have lost what was erased."""

        def change(record: _Day) -> None:
            for row in rows:
                record.row_for(row).merge(row, max)

        await self._update(day, change)

    async def _update(self, day: str, change: Callable[[_Day], None]) -> None:
        while True:  # a write fails only because another has succeeded
            record, sequence = await self._read(day)
            change(record)
            if await self._index.replace(self._subject(day), msgspec.json.encode(record), sequence):
                return

    async def _read(self, day: str) -> tuple[_Day, int]:
        stored = await with_retries(self._index.js.last, self._index.names.index_stream, self._subject(day))
        record = _Day()
        with contextlib.suppress(msgspec.DecodeError):
            record = msgspec.json.decode(stored.data if stored else b"{}", type=_Day)
        return record, stored.seq if stored else 0

    def _subject(self, day: str) -> str:
        return self._index.names.index("usage", day)
