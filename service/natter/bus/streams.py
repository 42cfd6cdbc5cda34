"""Creates natter's streams, or checks those that exist."""

import hashlib
from typing import Any

from msgspec import Struct

from natter.agent.errors import BusError, ConfigError, JetStreamError, NoResponders
from natter.agent.stamps import new_id
from natter.bus.jetstream import STREAM_NAME_IN_USE, STREAM_NOT_FOUND, JetStream, Response, StreamInfo
from natter.bus.settings import NatsSettings
from natter.bus.subjects import Names

MEMBER_TTL_S = 3.0

_NS = 1_000_000_000
_DAY = 86400 * _NS
_JETSTREAM_OFF = (10039, 10076)
_NEVER_WORKS = {
    10047: "NATS has too little storage left for `nats.inbox_max_bytes`",
    10065: "another stream already takes some of its subjects; check `nats.prefix` and `nats.inbox_subjects`",
    10074: "`nats.stream_replicas` above 1 needs a cluster",
    10113: "the NATS account requires a size limit on every stream",
    10027: "the NATS account allows no more streams",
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


async def check_server(js: JetStream) -> None:
    client = js.connection.client
    version = client.connected_server_version
    if (version.major, version.minor) < (2, 10):
        raise ConfigError(f"the NATS server is {version.major}.{version.minor}; natter needs 2.10 or newer")
    try:
        await js.call("INFO", None, Response)
    except (NoResponders, JetStreamError) as error:
        # A cluster that is still starting has no responder either, but its servers say that they have JetStream.
        absent = isinstance(error, NoResponders) and not client._server_info.get("jetstream")
        if absent or (isinstance(error, JetStreamError) and error.number in _JETSTREAM_OFF):
            raise ConfigError("JetStream is off: start nats-server with -js, and enable it for this account") from None
        raise


async def ensure_streams(js: JetStream, settings: NatsSettings) -> Inbox:
    """Raises `ConfigError` for what waiting will not mend, and `BusError` for the rest."""
    await check_server(js)
    names = Names(settings.prefix)
    common = {"storage": "file", "num_replicas": settings.stream_replicas}
    for wanted in _other_streams(names):
        await _ensure(js, wanted | common)
    return _inbox_of(await _ensure(js, _inbox_stream(names, settings) | common), names)


async def read_inbox(js: JetStream, names: Names) -> Inbox:
    """For those who only look, and create nothing."""
    try:
        config = (await js.info(names.inbox_stream)).config
    except JetStreamError as error:
        if error.number != STREAM_NOT_FOUND:
            raise
        config = {}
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
        "max_bytes": settings.inbox_max_bytes,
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


async def _ensure(js: JetStream, wanted: dict[str, Any]) -> dict[str, Any]:
    name = wanted["name"]
    try:
        found = await _find_or_create(js, wanted)
        _check(found, wanted)
        if changes := _changes(found, wanted):
            found = (await js.call(f"STREAM.UPDATE.{name}", found | changes, StreamInfo)).config
    except JetStreamError as error:
        if error.number in _NEVER_WORKS:
            raise ConfigError(f"cannot set up the stream {name}: {_NEVER_WORKS[error.number]}") from None
        raise
    return found


async def _find_or_create(js: JetStream, wanted: dict[str, Any]) -> dict[str, Any]:
    name = wanted["name"]
    try:
        return (await js.info(name)).config
    except JetStreamError as error:
        if error.number != STREAM_NOT_FOUND:
            raise
    try:
        return (await js.call(f"STREAM.CREATE.{name}", wanted, StreamInfo)).config
    except JetStreamError as error:
        if error.number != STREAM_NAME_IN_USE:
            raise
    return (await js.info(name)).config


def _check(found: dict[str, Any], wanted: dict[str, Any]) -> None:
    name, partitions = wanted["name"], (found.get("metadata") or {}).get("natter.partitions")
    if wanted["subjects"][0] not in found.get("subjects", []) or ("metadata" in wanted and not partitions):
        raise ConfigError(f"nats.prefix: the stream {name} exists, but was not made by natter for this prefix")
    if "metadata" in wanted and partitions != wanted["metadata"]["natter.partitions"]:
        raise ConfigError(f"nats.partitions: the stream {name} was made with {partitions}, and that cannot change")


def _changes(found: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Subjects and copies are only ever added. Whatever else an operator has tuned by hand stays."""
    target = {
        "subjects": [*found["subjects"], *(one for one in wanted["subjects"] if one not in found["subjects"])],
        "num_replicas": max(found["num_replicas"], wanted["num_replicas"]),
        "max_bytes": wanted.get("max_bytes", found["max_bytes"]),
    }
    return {key: value for key, value in target.items() if value != found[key]}
