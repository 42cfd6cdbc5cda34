"""The inbox's consumers. A work queue allows one for each partition, so having it is owning the partition."""

import re
from typing import Any

from msgspec import Struct

from natter.agent.errors import JetStreamError
from natter.bus.jetstream import CONSUMER_NOT_FOUND, JetStream, Response
from natter.bus.subjects import Names

_NAME = re.compile(r"(\d+)_([A-Za-z0-9-]+)_\d+")
_ACK_WAIT_NS = 60_000_000_000


class Claim(Struct, frozen=True, order=True):
    consumer: str
    partition: int
    replica: str


class _Names(Response):
    consumers: list[str] | None = None


def consumer_name(partition: int, replica: str, serial: int) -> str:
    """Never used twice, so deleting by name cannot hit a successor."""
    return f"{partition}_{replica}_{serial}"


async def read_claims(js: JetStream, names: Names) -> list[Claim]:
    listed = await js.call(f"CONSUMER.NAMES.{names.inbox_stream}", {}, _Names)
    matches = (_NAME.fullmatch(name) for name in listed.consumers or ())
    return sorted(Claim(match[0], int(match[1]), match[2]) for match in matches if match)


async def create_consumer(js: JetStream, names: Names, name: str, subject: str) -> None:
    # Input that is still being worked on comes again after `ack_wait` and is recognised, so it needs no heartbeats.
    config: dict[str, Any] = {"durable_name": name, "ack_policy": "explicit", "ack_wait": _ACK_WAIT_NS}
    config |= {"max_ack_pending": -1, "deliver_policy": "all", "filter_subject": subject}
    stream = names.inbox_stream
    await js.call(f"CONSUMER.CREATE.{stream}.{name}", {"stream_name": stream, "config": config}, Response)


async def delete_consumer(js: JetStream, names: Names, name: str) -> None:
    try:
        await js.call(f"CONSUMER.DELETE.{names.inbox_stream}.{name}", None, Response)
    except JetStreamError as error:
        if error.number != CONSUMER_NOT_FOUND:
            raise
