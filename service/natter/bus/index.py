"""The lists of threads and of waiting approvals. They follow from the journals, and can be rebuilt from them."""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.errors import AgentError, JetStreamError, NoPermission
from natter.agent.events import ToolApprovalRequested
from natter.agent.text import cut
from natter.bus.jetstream import STREAM_NOT_FOUND, WRONG_LAST_SEQUENCE, JetStream, with_retries
from natter.bus.storage import Storage, publish_when_room
from natter.protocol.responses import ThreadSummary, fit
from natter.protocol.subjects import Names, SessionId, from_token, to_token
from natter.session.journal import Deleted

_RECENT_THREADS = 32
_COUNTED_THREADS = 32
_GONE = ""  # no thread has this ID, so it can hold what others have spent


class _Approvals(Struct):
    approvals: list[ToolApprovalRequested]


class Index:
    """The index stream. An upgrade may find no permission or room for it, and then `problem` says so."""

    def __init__(self, js: JetStream, names: Names, storage: Storage | None = None) -> None:
        self.js, self.names, self._storage = js, names, storage
        self.problem: str | None = None

    async def check(self) -> "Index":
        """For those who do not create the stream."""
        stream, connection, self.problem = self.names.index_stream, self.js.connection, None
        try:
            await JetStream(connection, fail_if_refused=True).info(stream)
        except NoPermission:
            self.problem = f"this NATS user has no permission for the stream {stream}"
        except JetStreamError as error:
            if error.number != STREAM_NOT_FOUND:
                raise
            self.problem = f"the stream {stream} is missing"
        return self

    async def put(self, subject: str, data: bytes) -> None:
        await with_retries(publish_when_room, self.js, self._storage, subject, data)

    async def replace(self, subject: str, data: bytes, sequence: int) -> int | None:
        """The new sequence, or None if the subject is no longer at the given one."""
        condition = {"Nats-Expected-Last-Subject-Sequence": str(sequence)}

        async def attempt() -> int | None:
            try:
                return await publish_when_room(self.js, self._storage, subject, data, condition)
            except JetStreamError as error:
                if error.number not in WRONG_LAST_SEQUENCE:
                    raise
                return None

        return await with_retries(attempt)

    async def remove(self, subject: str) -> None:
        await with_retries(self.js.purge, self.names.index_stream, subject)

    async def subjects(self, pattern: str) -> list[str]:
        return list(await with_retries(self.js.subjects, self.names.index_stream, pattern))

    async def sessions(self, pattern: str, skip: int = 1) -> set[SessionId]:
        """Those that have a subject of the form `<kind>.<sender>` or `<kind>.<sender>.<thread>`.

        The kind has `skip` tokens.
        """
        found = set()
        for subject in await self.subjects(pattern):
            with contextlib.suppress(ValueError):  # not natter's
                found.add(SessionId(*map(from_token, subject.removeprefix(self.names.index("")).split(".")[skip:])))
        return found

    async def put_approvals(self, session: SessionId, approvals: list[ToolApprovalRequested]) -> None:
        """Replaces the session's waiting approvals."""
        subject = self.names.index("approvals", session.tokens)
        if approvals:
            await self.put(subject, fit(_Approvals(approvals), self.js.connection.max_payload))
        else:
            await self.remove(subject)

    async def approvals(self, sender_id: str | None = None) -> AsyncIterator[ToolApprovalRequested]:
        """Those of every sender or of one, the session that has waited longest first."""
        pattern, after = self.names.index("approvals", to_token(sender_id) if sender_id else "*", "*"), 0
        while stored := await with_retries(self.js.next, self.names.index_stream, pattern, after):
            after, session = stored.seq, SessionId(*map(from_token, stored.subject.split(".")[-2:]))
            with contextlib.suppress(msgspec.DecodeError):
                for one in msgspec.json.decode(stored.data, type=_Approvals).approvals:
                    one.sender_id, one.thread_id = session
                    yield one

    async def erase(self, tokens: str) -> None:
        """The approvals, flags and timers of `sender.thread`, or of `sender.*`."""
        await self.remove(self.names.index("approvals", tokens))
        await self.remove(self.names.flag("*", tokens))
        await self.remove(self.names.index("timer", "*", "*", "*", tokens))


class SenderRecord(Struct, frozen=True, omit_defaults=True):
    """What spans a sender's threads. The default thread is not listed, so that its turns need not write this."""

    recent: list[ThreadSummary] = []
    count: int = 0
    day: str = ""
    day_tokens: dict[str, int] = {}
    deleted: Deleted | None = None


class ThreadList:
    """One sender's record, with the newest threads in it. An older thread has a subject that ends in its time."""

    def __init__(self, index: Index, token: str) -> None:
        self._index, self._token, self._subject = index, token, index.names.index("sender", token)
        self._record: SenderRecord | None = None
        self._sequence = 0
        self._writing = asyncio.Lock()

    async def read(self) -> SenderRecord:
        """It is read once, and again only if a write finds that someone else has changed it."""
        if self._record is None:
            stored = await with_retries(self._index.js.last, self._index.names.index_stream, self._subject)
            self._record, self._sequence = SenderRecord(), stored.seq if stored else 0
            with contextlib.suppress(msgspec.DecodeError):
                self._record = msgspec.json.decode(stored.data if stored else b"{}", type=SenderRecord)
        return self._record

    async def put(self, thread_id: str, summary: ThreadSummary | None, spent: tuple[str, int] | None = None) -> None:
        """Without a summary, the thread is not listed. `spent` is a day and the thread's tokens on it."""
        async with self._writing:
            while not await self._try_put(await self.read(), thread_id, summary, spent):
                pass

    async def newest(self, limit: int, before: str | None, default: ThreadSummary | None) -> list[ThreadSummary]:
        """`before` is a thread's ID or a time. The first page is read from the record alone."""
        record = await self.read()
        known = {one.thread_id: one for one in (*record.recent, *([default] if default else ()))}
        places = {thread_id: _milliseconds(one.updated_at) for thread_id, one in known.items()}
        subjects: dict[str, str] = {}
        if record.count > len(record.recent) and (before is not None or len(record.recent) < limit):
            for subject in sorted(await self._index.subjects(self._older("*", "*"))):
                token, time = subject.split(".")[-2:]
                if (thread_id := from_token(token)) not in known:
                    places[thread_id], subjects[thread_id] = int(time), subject
        order = sorted(((time, thread_id) for thread_id, time in places.items()), reverse=True)
        if before is not None:
            start = (places[before], before) if before in places else (_time_or_not_found(before), "")
            order = [place for place in order if place < start]
        found = [known.get(one) or await self._read_older(subjects[one]) for _, one in order[:limit]]
        return [one for one in found if one]

    async def all(self) -> list[ThreadSummary]:
        """Newest first, and without the default thread."""
        return await self.newest((await self.read()).count, None, None)

    async def rebuild(
        self, summaries: list[ThreadSummary], day: str, tokens: dict[str, int], marker: Deleted | None
    ) -> bool:
        """Lists these threads and no others. False if someone else has written the record since it was read."""
        index, old = self._index, await self.read()
        recent, older = self._split(summaries)
        new = replace(old, recent=recent, count=len(summaries), deleted=old.deleted or marker)
        if old.day != day:  # otherwise it knows more: what deleted threads have spent
            for thread_id, count in tokens.items():
                new = _with_tokens(new, thread_id, (day, count))
        wanted = {self._subject_of(one): one for one in older}
        for subject in set(await index.subjects(self._older("*", "*"))) - wanted.keys():
            await index.remove(subject)
        for subject, summary in wanted.items():
            await index.put(subject, msgspec.json.encode(summary))
        self._record = None
        return await index.replace(self._subject, msgspec.json.encode(new), self._sequence) is not None

    async def erase(self, marker: Deleted | None) -> None:
        """Leaves the marker, which keeps input from before it out of every thread, or nothing."""
        async with self._writing:
            self._record = None
            await self._index.remove(self._older("*", "*"))
            await self._index.remove(self._subject)
            if marker:
                await self._index.put(self._subject, msgspec.json.encode(SenderRecord(deleted=marker)))

    async def _try_put(
        self, record: SenderRecord, thread_id: str, summary: ThreadSummary | None, spent: tuple[str, int] | None
    ) -> bool:
        index, token = self._index, to_token(thread_id)
        old = next((one for one in record.recent if one.thread_id == thread_id), None)
        if old and summary and old.running and summary.running:
            summary = replace(summary, updated_at=old.updated_at)  # a run's steps are not worth a write each
        may_be_older = not old and record.count > len(record.recent)
        older = await index.subjects(self._older(token, "*")) if may_be_older else []
        if summary and older == [self._subject_of(summary)]:
            await index.put(older[0], msgspec.json.encode(summary))
            return True
        recent, pushed_out = self._split([one for one in (*record.recent, summary) if one and one is not old])
        for one in pushed_out:
            await index.put(self._subject_of(one), msgspec.json.encode(one))
        count = record.count + bool(summary) - bool(old or older)
        new = _with_tokens(replace(record, recent=recent, count=count), thread_id, spent)
        if new != record:
            self._record = None  # the write may land even if this is cancelled
            if (sequence := await index.replace(self._subject, msgspec.json.encode(new), self._sequence)) is None:
                return False
            self._record, self._sequence = new, sequence
        for subject in older:
            await index.remove(subject)
        return True

    def _split(self, summaries: list[ThreadSummary]) -> tuple[list[ThreadSummary], list[ThreadSummary]]:
        """Those that fit into the record, and the older ones."""
        ordered = sorted(summaries, key=lambda one: (one.updated_at, one.thread_id), reverse=True)
        count, room = min(len(ordered), _RECENT_THREADS), self._index.js.connection.max_payload // 2
        while count > 1 and len(msgspec.json.encode(ordered[:count])) > room:
            count -= 1
        return ordered[:count], ordered[count:]

    async def _read_older(self, subject: str) -> ThreadSummary | None:
        stored = await with_retries(self._index.js.last, self._index.names.index_stream, subject)
        return msgspec.json.decode(stored.data, type=ThreadSummary) if stored else None

    def _subject_of(self, summary: ThreadSummary) -> str:
        return self._older(to_token(summary.thread_id), _milliseconds(summary.updated_at))

    def _older(self, thread_token: str, time: object) -> str:
        return self._index.names.index("thread", self._token, thread_token, time)


def _with_tokens(record: SenderRecord, thread_id: str, spent: tuple[str, int] | None) -> SenderRecord:
    """What a thread had spent before it was deleted, or before many others came, still counts."""
    if spent is None or spent[0] < record.day:
        return record
    day, tokens = spent
    counts = dict(record.day_tokens) if day == record.day else {}
    gone, earlier = counts.pop(_GONE, 0), counts.pop(thread_id, 0)
    gone += earlier if tokens < earlier else 0
    if len(counts) >= _COUNTED_THREADS:
        gone += counts.pop(next(iter(counts)))
    counts |= {key: count for key, count in ((thread_id, tokens), (_GONE, gone)) if count}
    return replace(record, day=day, day_tokens=counts) if counts else record


def _milliseconds(time: str) -> int:
    """An imported session may have any text for a time."""
    try:
        return round(datetime.datetime.fromisoformat(time).timestamp() * 1000)
    except (ValueError, OverflowError):
        return 0


def _time_or_not_found(before: str) -> int:
    if time := _milliseconds(before):
        return time
    raise AgentError("not_found", f"`before`: there is no thread {cut(before, 100)!r}")
