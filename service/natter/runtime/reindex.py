"""Rebuilds the index from the journals. Replicas may be running meanwhile."""

import asyncio
import collections
import time

from msgspec import Struct

from natter.agent.errors import Fenced, UnreadableSession
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.text import timestamp
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import JetStream, with_retries
from natter.bus.journal import JetStreamJournal
from natter.cluster.membership import read_members
from natter.cluster.timers import first_unread_time, store_timer
from natter.protocol.responses import ThreadSummary
from natter.protocol.subjects import Names, SessionId, to_token
from natter.reports.recount import Recount
from natter.reports.waiting import WaitingList, may_be_listed
from natter.runtime.indexer import approvals_of, summary_of
from natter.session.images import ImageLimits
from natter.session.journal import Deleted
from natter.session.session import Session
from natter.session.state import State

_READERS = 16
_ATTEMPTS = 10
_BY_REFERENCE = ImageLimits(1, 16)  # no image is ever read here


class Report(Struct):
    """`skipped` has the reason for each session that was left as it was."""

    sessions: int = 0
    timers: int = 0
    approvals: int = 0
    skipped: dict[SessionId, str] = {}


class _Indexed(Struct):
    """What is kept of a session that has been read up to `position`."""

    position: int
    summary: ThreadSummary | None = None
    tokens_today: int = 0
    deleted: Deleted | None = None
    has_timer: bool = False
    approvals: int = 0


class Reindex:
    """Raises `NatterError` if NATS fails. It is safe to run again. `is_alone` says that no replica can be running."""

    def __init__(self, index: Index, partitions: int, *, is_alone: bool = False) -> None:
        self._is_alone = is_alone
        self._index, self._partitions, self._js, self._names = index, partitions, index.js, index.names
        self._report = Report()
        self._with_approvals: set[SessionId] = set()
        self._waiting_list = WaitingList(index)
        self._waiting: set[SessionId] = set()

    async def run(self, sender_id: str | None = None) -> Report:
        """Of every sender, or of one."""
        token, names = to_token(sender_id) if sender_id else "*", self._names
        threads: dict[str, set[str]] = collections.defaultdict(set)
        self._with_approvals = await self._index.sessions(names.index("approvals", token, "*"))
        self._waiting = await self._waiting_list.sessions(token)
        for session in (*await stored_sessions(self._js, names, token), *self._with_approvals, *self._waiting):
            threads[session.sender_id].add(session.thread_id)
        listed = {one.sender_id for one in await self._index.sessions(names.index("sender", token))}
        senders = iter(threads.keys() | listed)

        async def work_through() -> None:
            for sender in senders:
                await self._rebuild_sender(sender, threads[sender], has_record=sender in listed)

        workers = [asyncio.create_task(work_through()) for _ in range(_READERS)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        is_served = bool((await with_retries(read_members, self._js, names)).alive)
        await Recount(self._js, names, sender_id).rebuild(self._index, is_served=is_served)
        return self._report

    async def _rebuild_sender(self, sender_id: str, thread_ids: set[str], *, has_record: bool) -> None:
        """Done once no journal has changed since it was read: whatever a replica writes then comes later."""
        found: dict[str, _Indexed] = {}
        is_written = False
        for _ in range(_ATTEMPTS):
            threads = ThreadList(self._index, to_token(sender_id))
            listed = {one.thread_id: one for one in await threads.all()} if has_record else {}
            thread_ids |= listed.keys()
            changed = [await self._refresh(SessionId(sender_id, one), found, listed.get(one)) for one in thread_ids]
            if is_written and not any(changed):
                break
            marker = await self._marker(sender_id, found.get(DEFAULT_THREAD))
            has_record = has_record or bool(marker or thread_ids - {DEFAULT_THREAD})
            summaries = [one.summary for one in found.values() if one.summary]
            tokens = {thread_id: one.tokens_today for thread_id, one in found.items() if one.tokens_today}
            is_written = not has_record or await threads.rebuild(summaries, timestamp()[:10], tokens, marker)
        else:
            self._report.skipped[SessionId(sender_id)] = "the sender's sessions keep changing"
        self._report.sessions += sum(bool(one.position) for one in found.values())
        self._report.timers += sum(one.has_timer for one in found.values())
        self._report.approvals += sum(one.approvals for one in found.values())

    async def _refresh(self, name: SessionId, found: dict[str, _Indexed], listed: ThreadSummary | None) -> bool:
        """Writes a session's timer and approvals. False if it is as it was when they were last written."""
        journal = JetStreamJournal(self._js, self._names, name.token)
        if known := found.get(name.thread_id):
            await journal.open()
            if journal.position == known.position:
                return False
        try:
            state = (await Session.load(name.sender_id, journal, _BY_REFERENCE)).state
        except Fenced:
            found.pop(name.thread_id, None)  # erased while it was being read
            return True
        except UnreadableSession as error:
            self._report.skipped[name], found[name.thread_id] = str(error), _Indexed(journal.position, listed)
            return True
        approvals, wake_at = approvals_of(state), _wake_at(state)
        if wake_at is not None:
            at = wake_at if self._is_alone else max(wake_at, first_unread_time())
            await store_timer(self._index, self._partitions, name, at)
        if approvals or name in self._with_approvals:
            self._with_approvals.add(name)
            await self._index.put_approvals(name, approvals)
        if may_be_listed(state) or name in self._waiting:
            self._waiting.add(name)
            await self._waiting_list.put(name, self._waiting_list.encode(name, state))
        summary = summary_of(name.thread_id, state) if name.named_thread else None
        facts = state.totals.tokens_on(timestamp()), state.deleted, wake_at is not None, len(approvals)
        found[name.thread_id] = _Indexed(journal.position, summary, *facts)
        return True

    async def _marker(self, sender_id: str, default: _Indexed | None) -> Deleted | None:
        """That of a deletion of all threads, while the inbox has input that it may have to keep out."""
        if not (default and default.deleted) or default.deleted.one_thread:
            return None
        inputs = f"{self._names.prefix}.in.*.*.{to_token(sender_id)}"
        return default.deleted if await with_retries(self._js.next, self._names.inbox_stream, inputs, 0) else None


async def stored_sessions(js: JetStream, names: Names, token: str) -> list[SessionId]:
    """Those that have a journal, of one sender or of `*`."""
    found = []
    for pattern in (token, f"{token}.t.*"):
        subjects = await with_retries(js.subjects, names.journal_stream, names.journal(pattern))
        found += [SessionId.from_token(subject.removeprefix(names.journal(""))) for subject in subjects]
    return [session for session in found if session]


def _wake_at(state: State) -> float | None:
    """Work that is under way is looked at now, since the input that started it may be gone."""
    is_at_work = (state.run and not state.run.is_parked) or state.owed or state.open_calls.settled
    is_settled = state.run and state.run.is_parked and not state.run.waits
    has_helper_at_work = any(helper.is_working for helper in state.helpers.values())
    return time.time() if is_at_work or is_settled or has_helper_at_work else state.next_deadline(0)
