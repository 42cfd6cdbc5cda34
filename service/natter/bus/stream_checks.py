"""Which settings of an existing stream natter cannot work with. An operator may have made it, or tuned it since."""

from collections.abc import Iterator
from typing import Any

from natter.agent.errors import ConfigError
from natter.protocol.subjects import Names

Config = dict[str, Any]


def check_identity(found: Config, wanted: Config) -> None:
    """Raises `ConfigError` unless this is natter's stream, for this prefix and these partitions."""
    name, metadata = wanted["name"], found.get("metadata") or {}
    if (subject := wanted["subjects"][0]) not in found.get("subjects", []):
        raise ConfigError(f"nats.prefix: the stream {name} exists, but not for this prefix: it does not take {subject}")
    if missing := [key for key in wanted.get("metadata", ()) if not metadata.get(key)]:
        raise ConfigError(f"the stream {name} exists, but its metadata lacks {' and '.join(missing)}")
    if (
        "metadata" in wanted
        and (partitions := metadata["natter.partitions"]) != wanted["metadata"]["natter.partitions"]
    ):
        raise ConfigError(f"nats.partitions: the stream {name} was made with {partitions}, and that cannot change")


def unfit_settings(config: Config, wanted: Config, names: Names, max_payload: int) -> Iterator[str]:
    """Each setting of `config` that would lose data or stall natter, with what it has to be."""
    name = wanted["name"]
    for key, effect in (
        ("sealed", "takes no writes"),
        ("no_ack", "confirms no write"),
        ("deny_purge", "erases nothing"),
    ):
        if config.get(key):
            yield f"`{key}` must be off, or it {effect}"
    if config["retention"] != (retention := wanted.get("retention", "limits")):
        yield f"`retention` must be {retention}"
    if _transform(config) != _transform(wanted):
        transform = wanted.get("subject_transform")
        yield "`subject_transform` must be " + ("from {src} to {dest}".format(**transform) if transform else "unset")
    if name in (names.inbox_stream, names.journal_stream):
        yield from _lossy_settings(config, "history" if name == names.journal_stream else "accepted input")
    if (
        name in (names.journal_stream, names.outbox_stream, names.dead_stream)
        and 0 < config["max_msg_size"] < max_payload
    ):
        yield f"`max_msg_size` must be unset, or at least the max_payload of {max_payload}"
    if name == names.index_stream:
        yield from _lossy_settings(config | {"max_msgs_per_subject": 0}, "timers")
        if config["max_msgs_per_subject"] != 1:
            yield "`max_msgs_per_subject` must be 1"
    if name == f"KV_{names.members_bucket}" and config["max_age"] != wanted["max_age"]:
        yield f"`max_age` must be {wanted['max_age'] / 1e9:g} s, which is the replicas' lease"


def _lossy_settings(config: Config, content: str) -> Iterator[str]:
    for key in ("max_age", "max_msgs_per_subject"):
        if config[key] > 0:
            yield f"`{key}` must be unset, or it drops {content}"
    if config["discard"] != "new" and (config["max_bytes"] > 0 or config["max_msgs"] > 0):
        yield f"`discard` must be new, or it drops {content} when it is full"
    if config["storage"] != "file":
        yield f"`storage` must be file, or a restart of NATS loses {content}"
    if config.get("persist_mode") == "async":
        yield f"`persist_mode` must be the default, or a crash of NATS loses {content}"
    if config["retention"] == "workqueue" and config.get("allow_rollup_hdrs"):
        yield f"`allow_rollup_hdrs` must be off, or a sender's header drops {content}"


def _transform(config: Config) -> list[str]:
    """NATS takes the functions in it with spaces, and with capitals."""
    transform = config.get("subject_transform") or {}
    return [transform.get(key, "").replace(" ", "").lower() for key in ("src", "dest")]
