"""Runs the service's own set-up of its streams, with the writing left out."""

from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.errors import ConfigError
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, R, Response
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams

_READS = ("INFO", "STREAM.INFO.")
_SERVER_DEFAULTS = {"max_bytes": -1}


class _Limits(Struct, frozen=True):
    max_storage: int = -1
    max_bytes_required: bool = False


class _Account(Response):
    limits: _Limits = _Limits()


class _ReadOnly(JetStream):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.left_out: dict[str, list[str]] = {}
        """The streams, by what would have been done to them."""

    async def call(self, verb: str, body: object, kind: type[R], *args: Any, **options: Any) -> R:
        if verb.startswith(_READS):
            return await super().call(verb, body, kind, *args, **options)
        action, stream = verb.split(".")[-2:]
        self.left_out.setdefault(action.lower(), []).append(stream)
        return msgspec.convert({"config": _SERVER_DEFAULTS | msgspec.to_builtins(body)}, kind)


async def rehearse_streams(connection: Connection, settings: NatsSettings) -> str:
    """Says what `serve` would do. Raises what it would raise, as far as reading can tell."""
    js = _ReadOnly(connection)
    await ensure_streams(js, settings)
    if not js.left_out:
        return "the streams match the settings"
    limits = (await js.call("INFO", None, _Account)).limits
    if settings.stream_replicas > 1 and not connection.client._server_info.get("cluster"):
        raise ConfigError("nats.stream_replicas: above 1 it needs a cluster, and this server is alone")
    if limits.max_bytes_required and "create" in js.left_out:
        raise ConfigError("the NATS account requires a size limit on every stream")
    if 0 <= limits.max_storage < settings.inbox_max_bytes:
        raise ConfigError(f"nats.inbox_max_bytes: the NATS account may store only {limits.max_storage} bytes")
    return "`serve` will " + "; ".join(f"{action} {', '.join(streams)}" for action, streams in js.left_out.items())
