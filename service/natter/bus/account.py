"""What the NATS server and the account allow, held against what natter is about to ask of them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import nats.errors
from msgspec import Struct, field

from natter.agent.errors import ConfigError, JetStreamError, NoResponders
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, Response
from natter.bus.settings import NatsSettings

_JETSTREAM_OFF = (10039, 10076)
_MIN_PAYLOAD = 4000
_OWN_SUBSCRIPTIONS = 21
"""Besides the connection's inbox: 3 routing partitions, 7 endpoints, 9 for discovery, direct commands, presence."""


class _Limits(Struct):
    max_storage: int = -1
    max_streams: int = -1
    max_consumers: int = -1
    storage_max_stream_bytes: int = -1
    max_bytes_required: bool = False


class StreamChange(Struct, frozen=True):
    """A stream as it is, if it exists, and as it has to be. `size_key` is the setting behind its `max_bytes`."""

    found: dict[str, Any] | None
    config: dict[str, Any]
    size_key: str | None

    @property
    def action(self) -> str | None:
        """None if there is nothing to do."""
        return "create" if self.found is None else "update" if self.found != self.config else None

    @property
    def added_bytes(self) -> int:
        """How much more storage one copy reserves afterwards."""
        return int(max(self.config.get("max_bytes", 0), 0) - max((self.found or {}).get("max_bytes", 0), 0))


class Tier(Response):
    """Usage and limits: of a whole account, or of its streams with a certain number of copies."""

    storage: int = 0
    streams: int = 0
    reserved_storage: int = 0
    limits: _Limits = field(default_factory=_Limits)


class Account(Tier):
    """JetStream's answer to `INFO`."""

    tiers: dict[str, Tier] | None = None

    def tier(self, copies: int) -> Tier:
        """Raises `ConfigError` if the account has tiers, and none for so many copies."""
        if not self.tiers:
            return self
        if tier := self.tiers.get(f"R{copies}"):
            return tier
        offered = ", ".join(sorted(self.tiers))
        raise ConfigError(f"nats.stream_replicas: the NATS account has no tier R{copies}, only {offered}")

    def check_streams(self, changes: Sequence[StreamChange]) -> None:
        """Raises `ConfigError` if the account's limits rule these changes out."""
        for copies in {change.config["num_replicas"] for change in changes}:
            tier, own = self.tier(copies), [change for change in changes if change.config["num_replicas"] == copies]
            _check_count(tier, own)
            _check_sizes(tier.limits, own)
            _check_reservations(tier, own, 1 if self.tiers else copies)  # a tier's limit is for one copy

    def check_consumers(self, inbox: dict[str, Any], needed: int) -> None:
        """Both limits are for each stream. With too few, some senders would never be answered."""
        limits = {"the NATS account": self.tier(inbox["num_replicas"]).limits.max_consumers}
        limits[f"the stream {inbox['name']}"] = inbox.get("max_consumers", -1)
        for owner, limit in limits.items():
            if 0 < limit < needed:
                raise ConfigError(
                    f"nats.partitions: natter needs {needed} consumers, one for each partition and routed subject, "
                    f"but {owner} has max_consumers {limit}"
                )


async def check_server(js: JetStream) -> Account:
    """Raises `ConfigError` if natter can never work here, and `BusError` if JetStream may yet come up."""
    client, domain = js.connection.client, js.connection.jetstream_domain
    version = client.connected_server_version
    if (version.major, version.minor) < (2, 10):
        raise ConfigError(f"the NATS server is {version.major}.{version.minor}; natter needs 2.10 or newer")
    try:
        account = await js.call("INFO", None, Account)
    except NoResponders:
        if domain:  # the link to it may be down
            raise NoResponders(f"nats.jetstream_domain: no JetStream answers in the domain {domain!r}") from None
        # A cluster that is still starting has no responder either, but its servers say that they have JetStream.
        if not client.server_info.get("jetstream"):
            raise _jetstream_off() from None
        raise
    except JetStreamError as error:
        if error.number in _JETSTREAM_OFF:
            raise _jetstream_off() from None
        raise
    if client.max_payload < _MIN_PAYLOAD:
        raise ConfigError(f"NATS has max_payload {client.max_payload}; natter needs at least {_MIN_PAYLOAD} bytes")
    return account


async def check_subscriptions(connection: Connection, settings: NatsSettings, mcp_servers: int) -> None:
    """Tries as many as a replica holds when it serves alone, since no client can read the limit.

    Over the limit it raises `ConfigError`, and the connection is closed.
    """
    client = connection.client
    count = _OWN_SUBSCRIPTIONS + settings.partitions + len(settings.inbox_subjects) + 2 * mcp_servers
    with contextlib.suppress(nats.errors.Error):
        subscriptions = [await client.subscribe(f"{client.new_inbox()}.*") for _ in range(count)]
        await connection.flush()
        for subscription in subscriptions:
            await subscription.unsubscribe()
    if "maximum subscriptions" in str(client.last_error):
        raise ConfigError(f"NATS says maximum subscriptions exceeded: natter needs max_subscriptions of {count + 1}")


def _jetstream_off() -> ConfigError:
    return ConfigError(
        "JetStream is off: start nats-server with -js, and enable it for this account; "
        "on a leaf node, name the hub's in nats.jetstream_domain"
    )


def _check_count(tier: Tier, changes: Sequence[StreamChange]) -> None:
    new = sum(change.found is None for change in changes)
    if new and 0 < tier.limits.max_streams < tier.streams + new:
        raise ConfigError(
            f"natter needs {new} more streams, but the NATS account has max_streams {tier.limits.max_streams} "
            f"and uses {tier.streams}"
        )


def _check_sizes(limits: _Limits, changes: Sequence[StreamChange]) -> None:
    unlimited = [change for change in changes if change.config.get("max_bytes", 0) <= 0]
    if limits.max_bytes_required and unlimited:
        raise ConfigError(f"the NATS account requires a size limit on every stream: set {_size_keys(unlimited)}")
    most = limits.storage_max_stream_bytes
    if large := [change for change in changes if 0 < most < change.config.get("max_bytes", 0)]:
        raise ConfigError(f"{_size_keys(large)}: the NATS account allows a stream at most {most} bytes")


def _check_reservations(tier: Tier, changes: Sequence[StreamChange], copies: int) -> None:
    # NATS 2.10 counts -1 for a stream without a limit, and reports the sum as unsigned.
    # The sum is for one copy of each stream, so on a cluster the server may yet refuse what passes here.
    reserved = tier.reserved_storage if tier.reserved_storage < 1 << 63 else 0
    added, limit = copies * sum(change.added_bytes for change in changes), tier.limits.max_storage
    if added > 0 and 0 <= limit < reserved + added:
        raise ConfigError(
            f"{_size_keys([change for change in changes if change.added_bytes > 0])}: natter would reserve {added} "
            f"more bytes, but the NATS account may store only {limit}, of which streams have reserved {reserved}"
        )


def _size_keys(changes: Sequence[StreamChange]) -> str:
    return " and ".join(sorted({change.size_key for change in changes if change.size_key})) or "max_bytes"
