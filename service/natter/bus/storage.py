"""How full JetStream's storage is, and the reserve that lets natter go on working when it is.

A full store refuses every write, error replies and heartbeats too, and an account cannot see the server's own limit.
So some ballast lies in the journal stream, to be given up at the first refusal. Its absence tells every replica, and
`natter status`, that the storage is full.
"""

import asyncio
import contextlib
import math
import re
import time

import structlog
from msgspec import Struct

from natter.agent.errors import BusError, JetStreamError, StorageError
from natter.bus.account import Account
from natter.bus.connection import Headers
from natter.bus.jetstream import STORE_FAILED, WRONG_LAST_SEQUENCE, JetStream
from natter.protocol.subjects import Names

log = structlog.get_logger()

NEARLY_FULL = 0.8
STORAGE_FULL = "the storage of NATS is full"

_OVER_LIMIT = (10002, 10023)  # the account's; the server's
_STREAM_FULL = re.compile(r"maximum (bytes|messages) exceeded|no space left|quota exceeded")
_COMPLETE = b"complete"
_LEAST_BYTES, _MOST_BYTES, _PIECE_BYTES = 256 << 10, 8 << 20, 64 << 10
_SHARE = 16
_RETRY_S = 0.25
_LOOK_EVERY_S = 2.0
_REFILL_EVERY_S = 15.0


class StorageFull(StorageError):
    """A write was refused for lack of room, and nobody waits for room."""


def is_out_of_storage(error: BaseException) -> bool:
    """Whether the account or the server is at its limit."""
    return isinstance(error, JetStreamError) and error.number in _OVER_LIMIT


def is_out_of_room(error: BaseException) -> bool:
    """Like `is_out_of_storage`, but the limit may also be the stream's own."""
    at_limit = isinstance(error, JetStreamError) and error.number == STORE_FAILED and _STREAM_FULL.search(str(error))
    return bool(at_limit) or is_out_of_storage(error)


class Usage(Struct, frozen=True):
    """Of the account's file storage, or of the journal if its `max_bytes` is nearer. The server's limit is unknown."""

    used_bytes: int
    limit_bytes: int | None = None

    @property
    def free_bytes(self) -> float:
        """Infinite without a known limit."""
        return math.inf if self.limit_bytes is None else self.limit_bytes - self.used_bytes

    @property
    def is_nearly_full(self) -> bool:
        """Never without a known limit."""
        return self.limit_bytes is not None and self.used_bytes >= NEARLY_FULL * self.limit_bytes


def account_usage(account: Account, copies: int) -> Usage:
    """Of the account, or of its tier for streams with so many copies."""
    used, limit = account.storage, account.limits.max_storage
    if tier := (account.tiers or {}).get(f"R{copies}"):
        used, limit = tier.storage, tier.limits.max_storage * copies  # a tier's limit is for one copy
    return Usage(used, limit if limit > 0 else None)


async def read_usage(js: JetStream, names: Names) -> Usage:
    """What is used of the nearest limit that an account can see."""
    account, journal = await js.call("INFO", None, Account), await js.info(names.journal_stream)
    usages = [account_usage(account, journal.config["num_replicas"])]
    if (max_bytes := journal.config["max_bytes"]) > 0:
        usages.append(Usage(journal.state.bytes, max_bytes))
    return min(usages, key=lambda usage: usage.free_bytes)


async def is_reserve_spent(js: JetStream, names: Names) -> bool:
    """False also where only versions without a reserve have run."""
    last = await js.last(names.journal_stream, names.reserve)
    is_there = last is not None and last.data == _COMPLETE
    return not is_there and await js.last(names.journal_stream, names.reserve_mark) is not None


async def spend_reserve(js: JetStream, names: Names) -> None:
    """Frees the reserve's room. Replicas refuse new messages until it fits again."""
    await js.purge(names.journal_stream, names.reserve)


async def publish_when_room(
    js: JetStream, storage: "Storage | None", subject: str, data: bytes, headers: Headers | None = None
) -> int:
    """With `storage`, a message that is refused for lack of room waits for it."""
    while True:
        try:
            return await js.publish(subject, data, headers)
        except JetStreamError as error:
            if not (storage and is_out_of_room(error)):
                raise
            await storage.wait_to_retry(error)


class Storage:
    """One replica's view. It `is_full` from the first refused write until the reserve fits again."""

    def __init__(self, js: JetStream, names: Names, inbox_max_bytes: int) -> None:
        self.is_full = False
        self._js, self._names = js, names
        self._size = min(max(inbox_max_bytes // _SHARE, _LEAST_BYTES), _MOST_BYTES)
        self._looking, self._refused = asyncio.Lock(), asyncio.Event()
        self._refusal = ""
        self._waiting_writes = 0
        self._looked_at = self._freed_at = self._exhausted_at = self._snapshots_purged_at = -math.inf
        self._refill_at, self._refill_below = -math.inf, Usage(0)
        self._unfinished = (0, 0.0)

    @property
    def is_exhausted(self) -> bool:
        """Whether writes are being refused although the reserve is spent."""
        return self.is_full and time.monotonic() - self._exhausted_at < _LOOK_EVERY_S

    def note_refusal(self, error: BusError) -> None:
        """Has the next `look` make room."""
        if time.monotonic() - self._freed_at > _RETRY_S:  # else it may be from before room was made
            self._refusal = str(error)
            self._refused.set()

    async def wait_to_retry(self, error: BusError) -> None:
        """For a write that was refused. To give it up would lose a tool's result, or pay for a model call again."""
        self.note_refusal(error)
        self._waiting_writes += 1
        try:
            await asyncio.sleep(2 * _RETRY_S if self.is_exhausted else _RETRY_S)
        finally:
            self._waiting_writes -= 1

    async def wait_to_look(self) -> None:
        """Returns when a `look` is due."""
        await asyncio.sleep(_RETRY_S / 5)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_EVERY_S):
                await self._refused.wait()

    async def look(self) -> None:
        """Makes room after a refusal, or else sees to the reserve. Callers who come together share one look."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._looked_at > asked_at:
                return
            self._looked_at = time.monotonic()
            with contextlib.suppress(BusError):  # NATS is away, which others report
                if self._refused.is_set():
                    await self._make_room()
                elif not self._waiting_writes:
                    await self._keep_reserve()

    async def _make_room(self) -> None:
        js, names, was_full = self._js, self._names, self.is_full
        self._refused.clear()
        self._set_full(self._refusal)
        if not was_full or await js.last(names.journal_stream, names.reserve):
            await spend_reserve(js, names)
        elif time.monotonic() - self._snapshots_purged_at > _REFILL_EVERY_S:
            await js.purge(names.snapshot_stream, names.snapshot("*"))
            self._snapshots_purged_at = time.monotonic()
            log.error("storage_exhausted", error=self._refusal)
        else:
            self._exhausted_at = time.monotonic()
            return
        self._freed_at = time.monotonic()
        self._refused.clear()

    async def _keep_reserve(self) -> None:
        js, names = self._js, self._names
        last = await js.last(names.journal_stream, names.reserve)
        if last is None:
            await self._refill()
        elif last.data == _COMPLETE:
            self._set_full(None)
        elif last.seq != self._unfinished[0]:
            self._unfinished = last.seq, time.monotonic()
        elif time.monotonic() - self._unfinished[1] > _LOOK_EVERY_S:  # whoever was writing it has stopped
            await js.purge(names.journal_stream, names.reserve, last.seq + 1)

    async def _refill(self) -> None:
        usage, below = await read_usage(self._js, self._names), self._refill_below
        size = min(self._size, usage.limit_bytes // _SHARE) if usage.limit_bytes else self._size
        piece = min(_PIECE_BYTES, self._js.connection.max_payload // 2, size // 4 + 1)
        kept = math.ceil(size / piece)
        spare = kept // 2  # written and removed again, so that the next message does not fill the store anew
        if usage.free_bytes < (kept + spare) * piece:
            self._set_full(f"{usage.used_bytes} of {usage.limit_bytes} bytes are used")
            with contextlib.suppress(JetStreamError):
                await self._mark()
            return
        # A try that fails fills the store for a moment, so it needs a reason.
        has_changed = usage.limit_bytes != below.limit_bytes or usage.used_bytes <= below.used_bytes
        if not has_changed and time.monotonic() < self._refill_at:
            return
        sequences = [0]
        try:
            await self._mark()
            for data in [bytes(piece)] * (spare + kept) + [_COMPLETE]:
                # Each piece names the one before, so only one replica writes, and a purge meanwhile stops it.
                condition = {"Nats-Expected-Last-Subject-Sequence": str(sequences[-1])}
                sequences.append(await self._js.publish(self._names.reserve, data, condition))
        except JetStreamError as error:
            if error.number in WRONG_LAST_SEQUENCE:
                return
            await spend_reserve(self._js, self._names)
            missing = max(1, kept + spare + 1 - len(sequences)) * piece
            self._freed_at, self._refill_at = time.monotonic(), time.monotonic() + _REFILL_EVERY_S
            self._refill_below = Usage(usage.used_bytes - missing, usage.limit_bytes)
            self._refused.clear()
            if is_out_of_room(error):
                self._set_full(str(error))
            else:
                log.warning("storage_reserve_failed", error=str(error))
                self._set_full(None)
            return
        await self._js.purge(self._names.journal_stream, self._names.reserve, sequences[spare] + 1)
        self._set_full(None)

    async def _mark(self) -> None:
        if not await self._js.last(self._names.journal_stream, self._names.reserve_mark):
            await self._js.publish(self._names.reserve_mark, b"")

    def _set_full(self, cause: str | None) -> None:
        if cause is not None and not self.is_full:
            log.error("storage_full", error=cause, advice="delete sessions, or give NATS or its account more storage")
        elif cause is None and self.is_full:
            log.info("storage_recovered")
            self._refill_at = self._exhausted_at = -math.inf
        self.is_full = cause is not None
