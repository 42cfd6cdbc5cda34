"""Creates natter's streams, or checks those that exist."""

import asyncio
import hashlib
from typing import Any

import structlog
from msgspec import Struct

from natter.agent.errors import BusError, ConfigError, JetStreamError, NoPermission
from natter.agent.text import new_id
from natter.bus.account import StreamChange, check_server
from natter.bus.jetstream import STREAM_NAME_IN_USE, STREAM_NOT_FOUND, JetStream, StreamInfo
from natter.bus.settings import NatsSettings
from natter.bus.stream_checks import check_identity, unfit_settings
from natter.protocol.subjects import Names

log = structlog.get_logger()

MEMBER_TTL_S = 3.0

_NS = 1_000_000_000
_DAY = 86400 * _NS
_MEMBERS_BYTES = 1 << 20
_DUPLICATE_WINDOW_S = 120
"""NATS's default, and twice the time after which unacknowledged input comes again."""
_STREAM_SIZE = "nats.stream_max_bytes"
_WATCH_S = 30.0
_INVALID_CONFIG = 10052
_NEVER_WORKS = {
    10002: "the NATS account has too little storage left for `{size_key}`",
    10027: "the NATS account allows no more streams (max_streams)",
    10047: "NATS has too little storage left for `{size_key}`",
    _INVALID_CONFIG: "NATS refuses its settings: {error}",
    10065: "another stream already takes some of its subjects; check `nats.prefix` and `nats.inbox_subjects`",
    10074: "`nats.stream_replicas` above 1 needs a cluster",
    10113: "the NATS account requires a size limit on every stream: set `{size_key}`",
    10120: "the NATS account has no tier for `nats.stream_replicas`",
    10122: "`{size_key}` is more than the NATS account allows a stream",
}


class Inbox(Struct, frozen=True):
    """What every replica reads from the inbox stream, and so agrees on.

    After the senders' partitions comes a routing partition for each routed subject. They cannot share a consumer:
    on NATS 2.10, one with several filters skips messages.
    """

    partitions: int
    routed_subjects: list[str]
    salt: bytes

    @property
    def numbers(self) -> range:
        return range(self.partitions + len(self.routed_subjects))

    def subject_of(self, partition: int, names: Names) -> str:
        routing = partition - self.partitions
        return names.partition(partition) if routing < 0 else self.routed_subjects[routing]

    def digest(self, *facts: object) -> str:
        """The same on every replica, and not to be guessed by a sender."""
        return hashlib.blake2b(repr(facts).encode(), key=self.salt, digest_size=12).hexdigest()


async def plan_streams(js: JetStream, settings: NatsSettings) -> list[StreamChange]:
    """Only reads. Each stream as it is and as it has to be, the inbox last. Raises as `ensure_streams` does."""
    # The account comes first, so that a stream which another replica makes meanwhile is not counted twice.
    account, names = await check_server(js), Names(settings.prefix)
    common = {"storage": "file", "num_replicas": settings.stream_replicas}
    changes, problems = [], []
    for wanted in [*_other_streams(names), _inbox_stream(names, settings)]:
        name, size_key = wanted["name"], _size_key(wanted["name"], names)
        if size_key and (size := getattr(settings, size_key.removeprefix("nats."))):
            wanted["max_bytes"] = size
        if info := await find_stream(js, name):
            check_identity(info.config, wanted)
            change = StreamChange(info.config, _updated(info.config, wanted | common), size_key)
            _check_shrinking(change, info.state.bytes)
            if unfit := list(unfit_settings(change.config, wanted, names, js.connection.max_payload)):
                problems.append(f"the stream {name} cannot be used: {'; '.join(unfit)}")
        else:
            if not size_key and account.tier(settings.stream_replicas).limits.max_bytes_required:
                wanted["max_bytes"] = _MEMBERS_BYTES
            if name in (names.journal_stream, names.outbox_stream):
                wanted["compression"] = "s2"
            change = StreamChange(None, wanted | common, size_key)
        changes.append(change)
    if problems:
        raise ConfigError("; ".join(problems))
    account.check_streams([change for change in changes if change.action])
    account.check_consumers(changes[-1].config, len(_inbox_of(changes[-1].config, names).numbers))
    return changes


async def ensure_streams(js: JetStream, settings: NatsSettings) -> Inbox:
    """Raises `ConfigError` for what waiting will not mend, and `BusError` for the rest."""
    changes, names = await plan_streams(js, settings), Names(settings.prefix)
    for _ in changes:  # each race that is lost leaves one stream fewer to make
        try:
            configs = [await _apply(js, change) for change in changes]
        except JetStreamError as error:
            if error.number != STREAM_NAME_IN_USE:
                raise
            changes = await plan_streams(js, settings)
        else:
            if warning := duplicate_warning(configs, names):
                log.warning("duplicate_window_short", error=warning)
            return _inbox_of(configs[-1], names)
    raise BusError("others keep changing natter's streams")


async def ensure_index(js: JetStream, settings: NatsSettings, *, dry_run: bool = False) -> str | None:
    """Why the index cannot be used, or None. Permissions or limits from before it existed may leave it out."""
    names, connection = Names(settings.prefix), js.connection
    js, wanted = JetStream(connection, fail_if_refused=True), index_stream(names, settings)
    try:
        info = await find_stream(js, names.index_stream)
        found = info.config if info else None
        change = StreamChange(found, _updated(found, wanted) if found else wanted, _STREAM_SIZE)
        if info:
            check_identity(info.config, wanted)
            _check_shrinking(change, info.state.bytes)
            if unfit := list(unfit_settings(change.config, wanted, names, connection.max_payload)):
                raise ConfigError("; ".join(unfit))
        if dry_run:
            (await check_server(js)).check_streams(
                [one for one in (*await plan_streams(js, settings), change) if one.action]
            )
        else:
            await _apply(js, change)
    except ConfigError as error:
        return f"the stream {names.index_stream} cannot be used: {error}"
    except NoPermission:
        return f"this NATS user has no permission for the stream {names.index_stream}"
    except JetStreamError as error:
        if error.number != STREAM_NAME_IN_USE:
            raise
    return None


def index_stream(names: Names, settings: NatsSettings) -> dict[str, Any]:
    config = {"name": names.index_stream, "subjects": [names.index(">")], "max_msgs_per_subject": 1, "discard": "new"}
    config |= {"max_bytes": settings.stream_max_bytes} if settings.stream_max_bytes else {}
    return config | {"storage": "file", "num_replicas": settings.stream_replicas}


async def watch_streams(js: JetStream, settings: NatsSettings) -> None:
    """Logs an error for as long as a stream has been given a setting that natter would not start with."""
    names = Names(settings.prefix)
    while True:
        await asyncio.sleep(_WATCH_S)
        for wanted in [*_other_streams(names), _inbox_stream(names, settings)]:
            try:
                config = (await js.info(wanted["name"])).config
            except BusError:  # NATS is away, which others report
                break
            _log_unfit(js, config, wanted, names)


async def check_index(js: JetStream, settings: NatsSettings) -> bool:
    """For an index that is in use: logs an error if it is gone or has an unfit setting. False if it is gone."""
    names = Names(settings.prefix)
    if info := await find_stream(js, names.index_stream):
        _log_unfit(js, info.config, index_stream(names, settings), names)
    else:
        log.error("index_lost", stream=names.index_stream, advice="run `natter sessions reindex`")
    return bool(info)


def _log_unfit(js: JetStream, config: dict[str, Any], wanted: dict[str, Any], names: Names) -> None:
    if unfit := list(unfit_settings(config, wanted, names, js.connection.max_payload)):
        log.error("stream_misconfigured", stream=wanted["name"], error="; ".join(unfit))


def duplicate_warning(configs: list[dict[str, Any]], names: Names) -> str | None:
    """A short window loses nothing, so it is no reason to refuse."""
    for config in configs:
        seconds = config.get("duplicate_window", 0) / _NS
        if config["name"] == names.outbox_stream and 0 < seconds < _DUPLICATE_WINDOW_S:
            return f"{config['name']} has a duplicate_window of {seconds:g} s, so a crash may store a reply twice"
    return None


async def read_inbox(js: JetStream, names: Names) -> Inbox:
    """For those who only look, and create nothing."""
    info = await find_stream(js, names.inbox_stream)
    config = info.config if info else {}
    if "natter.salt" not in (config.get("metadata") or {}):
        raise BusError(f"natter has not run on this NATS with the prefix {names.prefix!r}")
    return _inbox_of(config, names)


def _inbox_of(config: dict[str, Any], names: Names) -> Inbox:
    prefix, metadata = names.prefix, config["metadata"]
    extra = [subject for subject in config["subjects"] if not subject.startswith(f"{prefix}.")]
    # Whatever the transform has left where it was: several tokens, or a single one that is `*` or `>`.
    routed = [f"{prefix}.chat", f"{prefix}.chat.>", f"{prefix}.control.>", *extra]
    return Inbox(int(metadata["natter.partitions"]), routed, metadata["natter.salt"].encode())


def _inbox_stream(names: Names, settings: NatsSettings) -> dict[str, Any]:
    prefix, partition = names.prefix, f"{{{{partition({settings.partitions},2)}}}}"
    return {
        "name": names.inbox_stream,
        "subjects": [f"{prefix}.chat", f"{prefix}.chat.>", f"{prefix}.control.>", *settings.inbox_subjects],
        "subject_transform": {
            "src": f"{prefix}.*.*",
            "dest": f"{prefix}.in.{partition}.{{{{wildcard(1)}}}}.{{{{wildcard(2)}}}}",
        },
        "retention": "workqueue",
        "discard": "new",
        "metadata": {"natter.partitions": str(settings.partitions), "natter.salt": new_id()},
    }


def _other_streams(names: Names) -> list[dict[str, Any]]:
    files, members = names.files_bucket, names.members_bucket
    bucket = {"discard": "new", "allow_rollup_hdrs": True, "allow_direct": True}
    return [
        {"name": names.journal_stream, "subjects": [names.journal(">")], "discard": "new"},
        {"name": names.snapshot_stream, "subjects": [names.snapshot("*")], "max_msgs_per_subject": 1},
        {
            "name": names.outbox_stream,
            "subjects": [names.reply("*"), names.event("*", "*")],
            "max_age": _DAY,
            "duplicate_window": 600 * _NS,
        },
        {"name": names.dead_stream, "subjects": [names.dead(), names.dead("*")], "max_age": 7 * _DAY},
        {"name": f"OBJ_{files}", "subjects": [f"$O.{files}.C.>", f"$O.{files}.M.>"], **bucket},
        {
            "name": f"KV_{members}",
            "subjects": [f"$KV.{members}.>"],
            "max_msgs_per_subject": 1,
            "max_age": int(MEMBER_TTL_S * _NS),
            **bucket,
        },
    ]


def _size_key(stream: str, names: Names) -> str | None:
    own = {
        names.inbox_stream: "nats.inbox_max_bytes",
        names.journal_stream: "nats.journal_max_bytes",
        f"KV_{names.members_bucket}": None,
    }
    return own.get(stream, _STREAM_SIZE)


async def find_stream(js: JetStream, name: str) -> StreamInfo | None:
    try:
        return await js.info(name)
    except JetStreamError as error:
        if error.number != STREAM_NOT_FOUND:
            raise
    return None


def _updated(found: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Subjects and copies are only ever added. Whatever else an operator has tuned by hand stays."""
    return found | {
        "subjects": [*found["subjects"], *(one for one in wanted["subjects"] if one not in found["subjects"])],
        "num_replicas": max(found["num_replicas"], wanted["num_replicas"]),
        "max_bytes": wanted.get("max_bytes", found["max_bytes"]),
    }


def _check_shrinking(change: StreamChange, stored_bytes: int) -> None:
    """NATS drops the oldest messages to meet a lowered limit, even from a stream that discards new ones."""
    config = change.config
    if change.added_bytes and config["discard"] == "new" and config["max_bytes"] < stored_bytes:
        raise ConfigError(
            f"{change.size_key}: {config['name']} holds {stored_bytes} bytes, and a lower limit would drop some"
        )


async def _apply(js: JetStream, change: StreamChange) -> dict[str, Any]:
    config, name = change.config, change.config["name"]
    if not change.action:
        return config
    try:
        return (await js.call(f"STREAM.{change.action.upper()}.{name}", config, StreamInfo)).config
    except JetStreamError as error:
        if error.number == _INVALID_CONFIG and "duplicates window" in str(error) and config.get("duplicate_window"):
            # The server has a limit that no client can read. With 0 it chooses a window within it.
            return await _apply(js, StreamChange(change.found, config | {"duplicate_window": 0}, change.size_key))
        if cause := _NEVER_WORKS.get(error.number):
            cause = cause.format(size_key=change.size_key or "max_bytes", error=error)
            raise ConfigError(f"cannot set up the stream {name}: {cause}") from None
        raise
