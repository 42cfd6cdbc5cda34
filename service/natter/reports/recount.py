"""Reads journals in full: for usage by sender, which is stored nowhere else, and to rebuild the reports."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable

from natter.agent.errors import Fenced, UnreadableSession
from natter.agent.text import timestamp
from natter.bus.index import Index
from natter.bus.jetstream import JetStream, with_retries
from natter.bus.journal import JetStreamJournal
from natter.protocol.subjects import Names, SessionId, from_token, to_token
from natter.reports.conversations import Conversation
from natter.reports.flags import FlagKind, Flags, changes_flags, flags_of
from natter.reports.recorder import FLUSH_S
from natter.reports.usage import DailySums, Tally, UsageRow, grouped
from natter.session.journal import Attempted, Header, Item, Replied

Progress = Callable[[int, int], None]
"""Takes how many journals have been read, and of how many."""

_READERS = 16
_SETTLED_S = 12 * FLUSH_S
"""What is younger may still be in a replica's memory, and would be counted twice."""


class Recount:
    """One pass over the journals of every sender, or of one. `unreadable` names those that it had to leave out."""

    def __init__(self, js: JetStream, names: Names, sender_id: str | None = None) -> None:
        self._js, self._names, self._token = js, names, to_token(sender_id) if sender_id else "*"
        self.unreadable: dict[str, str] = {}

    async def usage(self, days: list[str], progress: Progress) -> list[UsageRow]:
        """By day, model, agent and sender. A journal that ends before the first day is not read."""
        tallies: dict[str, Tally] = {}

        async def count(token: str) -> None:
            last = await with_retries(self._js.last, self._names.journal_stream, self._names.journal(token))
            if last and last.time.date().isoformat() >= days[0]:
                sender = from_token(token.partition(".")[0])
                await self._read(token, tallies.setdefault(sender, Tally(sender)).add)

        await self._each_journal(count, progress)
        return [row for one in tallies.values() for (day, _, _), row in one.rows.items() if days[0] <= day <= days[-1]]

    async def rebuild(self, index: Index, *, is_served: bool) -> None:
        """Lists the flagged threads, and raises each day's sums to what the journals show."""
        tally, settled = Tally(), timestamp(time.time() - _SETTLED_S * is_served)
        flagged: list[tuple[FlagKind, Conversation, str, int]] = []

        async def count(token: str) -> None:
            flagging: list[Item] = []

            def take(items: list[Item]) -> None:
                tally.add(item for item in items if _time_of(item) <= settled)
                flagging.extend(filter(changes_flags, items))

            position = await self._read(token, take)
            if ".h." not in token.partition(".t.")[2] and (session := SessionId.from_token(token)):
                flagged.extend((*pair, token, position) for pair in flags_of(session, flagging).items())

        await self._each_journal(count, lambda *_: None)
        for kind, flag, token, position in sorted(flagged, key=lambda one: one[1].at):
            # Not for a thread that has been erased since it was read.
            stored = await with_retries(self._js.get, self._names.journal_stream, position) if position else None
            if stored and stored.subject == self._names.journal(token):
                await Flags(index).put(kind, flag)
        days = collections.defaultdict(list)
        for row in grouped(tally.rows.values(), ("day", "model", "agent")) if self._token == "*" else ():
            days[str(row.day)].append(row)
        for day, rows in days.items():
            await DailySums(index).raise_to(day, rows)

    async def _each_journal(self, visit: Callable[[str], Awaitable[None]], progress: Progress) -> None:
        names, tokens = self._names, []
        for pattern in (self._token, f"{self._token}.t.*", f"{self._token}.t.*.h.*"):
            subjects = await with_retries(self._js.subjects, names.journal_stream, names.journal(pattern))
            tokens += [subject.removeprefix(names.journal("")) for subject in subjects]
        tokens = [token for token in tokens if SessionId.from_token(".".join(token.split(".")[:3]))]
        numbered = enumerate(tokens, 1)

        async def work_through() -> None:
            for number, token in numbered:
                await visit(token)
                progress(number, len(tokens))

        workers = [asyncio.create_task(work_through()) for _ in range(_READERS)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _read(self, token: str, take: Callable[[list[Item]], None]) -> int:
        """Where the journal ends. What was imported or forked was spent elsewhere, and is passed over."""
        journal = JetStreamJournal(self._js, self._names, token)
        await journal.open()
        try:
            async with contextlib.aclosing(journal.read()) as batches:
                async for _, items in batches:
                    kinds = set(map(type, items))
                    if Header not in kinds or Attempted in kinds:
                        take(list(items))
        except UnreadableSession as error:
            self.unreadable[token] = str(error)
        except Fenced:
            return 0  # erased while it was being read
        return journal.position


def _time_of(item: Item) -> str:
    return item.reply.timestamp if isinstance(item, Replied) else getattr(item, "timestamp", "")
