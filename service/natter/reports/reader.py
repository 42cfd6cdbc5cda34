"""Reads the reports from JetStream. It needs no replica, and no read grows with the number of senders."""

import asyncio
import contextlib
import datetime
import itertools
from collections.abc import Sequence

from natter.agent.errors import AgentError, BusError
from natter.agent.messages import DEFAULT_THREAD
from natter.bus.connection import Connection
from natter.bus.index import Index
from natter.bus.jetstream import JetStream
from natter.bus.journal import JetStreamJournal
from natter.conversation.prompts import Prompt
from natter.protocol.subjects import Names, SessionId, check_thread, to_token
from natter.reports.conversations import Conversations
from natter.reports.explain import Explanation, find_run, rebuild
from natter.reports.flags import FlagKind, Flags
from natter.reports.prompts import read_prompt
from natter.reports.timeline import Step, Steps, Timeline
from natter.reports.usage import DailySums, Dimension, UsageRow, days_between, grouped
from natter.session.images import by_reference
from natter.session.journal import Header, Item, Replied
from natter.session.tree import Tree

_MAX_PAGE = 200

_DAYS_AT_ONCE = 32
_FIRST_STRETCH = 256
_Record = tuple[int, list[Item]]


class Reports:
    """A bad argument raises `AgentError`; trouble with NATS raises `BusError` or `StorageError`."""

    def __init__(self, connection: Connection, prefix: str = "natter") -> None:
        self._js, self._names = JetStream(connection, fail_if_refused=True), Names(prefix)

    async def usage(
        self, since: datetime.date, until: datetime.date, by: Sequence[Dimension] = ("day", "model", "agent")
    ) -> list[UsageRow]:
        """The sums of these UTC days, both included. They are not kept by sender."""
        if not {"day", "model", "agent"}.issuperset(by):
            raise AgentError("invalid_message", "usage is summed by day, model and agent")
        days, sums, rows = days_between(since, until), DailySums(await self.index()), []
        for start in range(0, len(days), _DAYS_AT_ONCE):
            rows += await asyncio.gather(*map(sums.read, days[start : start + _DAYS_AT_ONCE]))
        return grouped(itertools.chain(*rows), by)

    async def flagged(self, kind: FlagKind, *, before: int | None = None, limit: int = 50) -> Conversations:
        """A page of the threads that have had an error, or that have bad feedback."""
        _check_page(before, limit)
        if kind not in ("error", "feedback"):
            raise AgentError("invalid_message", "threads are flagged for `error` or `feedback`")
        return await Flags(await self.index()).page(kind, before, limit)

    async def timeline(
        self, sender_id: str, thread_id: str = DEFAULT_THREAD, *, before: int | None = None, limit: int = 20
    ) -> Timeline:
        """The steps of the latest `limit` runs, or of those `before` an earlier page."""
        _check_page(before, limit)
        session = checked_session(sender_id, thread_id)
        journal = await self._open(session.token)
        # Later records are read too, for the feedback and the late results in them.
        end, stretch = min(before or journal.position, journal.position), _FIRST_STRETCH
        later = await _read(journal, end, journal.position)
        records: list[_Record] = []
        while end and len(ends := _ends_of_runs(records)) < limit:
            start = max(0, end - stretch)
            records, end, stretch = await _read(journal, start, end) + records, start, stretch * 4
        cut_at = ends[-limit] if len(ends := _ends_of_runs(records)) >= limit else None
        items = _items([record for record in records if record[0] > (cut_at or 0)])
        if not (cut_at or any(isinstance(item, Header) for item in (*items, *_items(later)))):
            raise _no_thread(session)
        shown = {step.id for step in Steps(items).steps}
        steps = await self._with_helpers(session, Steps([*items, *_items(later)]), shown)
        return Timeline(sender_id, thread_id, steps, cut_at)

    async def explain(
        self, sender_id: str, thread_id: str = DEFAULT_THREAD, reply: str | None = None, turn: int = 1
    ) -> Explanation:
        """The run that has this reply, entry, message or own ID, or else the latest, with its request in `turn`."""
        session = checked_session(sender_id, thread_id)
        items = await self._all_items(session.token)
        if (tree := Tree(items)).header is None:
            raise _no_thread(session)
        run, fold = find_run(items, reply), Steps(items)
        steps = await self._with_helpers(session, fold, {step.id for step in fold.steps if step.run_id == run.id})
        if not run.calls:
            return Explanation(sender_id, thread_id, run.id, None, steps, [])
        if not 1 <= turn <= len(run.calls):
            raise AgentError("not_found", f"this run has no turn {turn}; its last is {len(run.calls)}")
        request, caveats = rebuild(run, turn, await self.prompt(run.calls[turn - 1].info.version), tree)
        return Explanation(sender_id, thread_id, run.id, request, steps, caveats)

    async def prompt(self, version: str) -> Prompt | None:
        return await read_prompt(self._js, self._names, version) if version else None

    async def helpers(self, sender_id: str, thread_id: str) -> dict[str, Step]:
        """The steps of all the thread's helpers, by the IDs of their calls."""
        session = checked_session(sender_id, thread_id)
        steps = await self._with_helpers(session, Steps(await self._all_items(session.token)))
        return {step.id: step for step in steps if step.kind == "helper"}

    async def index(self) -> Index:
        if (index := await Index(self._js, self._names).check()).problem:
            raise BusError(f"this needs the index, but {index.problem}")
        return index

    async def _with_helpers(self, session: SessionId, fold: Steps, shown: set[str] | None = None) -> list[Step]:
        """The steps with these IDs, or all, and within each helper its own."""
        for helper_id, step in fold.helpers.items():
            if shown is None or step.id in shown:
                own = await self._with_helpers(session, Steps(await self._all_items(session.helper_token(helper_id))))
                step.steps = own[2:] if [one.kind for one in own[:2]] == ["handoff", "message"] else own  # its task
        return [step for step in fold.steps if shown is None or step.id in shown]

    async def _all_items(self, token: str) -> list[Item]:
        journal = await self._open(token)
        return _items(await _read(journal, 0, journal.position))

    async def _open(self, token: str) -> JetStreamJournal:
        await self._js.last(self._names.journal_stream, self._names.journal(token))  # a journal would retry a refusal
        journal = JetStreamJournal(self._js, self._names, token)
        await journal.open()
        return journal


async def _read(journal: JetStreamJournal, after: int, until: int) -> list[_Record]:
    records: list[_Record] = []
    async with contextlib.aclosing(journal.read(after)) as batches:
        async for position, items in batches:
            if position > until:
                break
            records.append((position, [by_reference(item, after) for item in items]))
    return records


def _items(records: list[_Record]) -> list[Item]:
    return [item for _, items in records for item in items]


def _ends_of_runs(records: list[_Record]) -> list[int]:
    """The positions at which a run ended and another followed."""
    ends = [at for at, items in records if any(isinstance(one, Replied) and one.reply.run_id for one in items)]
    last = next((at for at, items in reversed(records) if any(one.type == "attempted" for one in items)), 0)
    return [at for at in ends if at < last]


def checked_session(sender_id: str, thread_id: str = DEFAULT_THREAD) -> SessionId:
    """Raises `AgentError` for an ID that is empty or too long."""
    try:
        to_token(sender_id)
        return SessionId(sender_id, check_thread(thread_id))
    except ValueError as error:
        raise AgentError("invalid_message", str(error)) from None


def _no_thread(session: SessionId) -> AgentError:
    return AgentError("not_found", f"the sender {session.sender_id!r} has no thread {session.thread_id!r}")


def _check_page(before: int | None, limit: int) -> None:
    if not 1 <= limit <= _MAX_PAGE or (before is not None and before < 1):
        raise AgentError("invalid_message", f"`limit` is 1 to {_MAX_PAGE}, and `before` is the `next` of a page")
