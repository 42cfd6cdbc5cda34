"""How much input waits in each partition, by the server's own account."""

import datetime

from msgspec import Struct, field

from natter.agent.errors import JetStreamError
from natter.bus.consumers import Claim
from natter.bus.jetstream import CONSUMER_NOT_FOUND, JetStream, Response
from natter.bus.streams import Inbox
from natter.bus.subjects import Names


class Backlog(Struct, frozen=True):
    """`waiting` has not been pulled; `in_progress` has, and is not answered yet."""

    waiting: int = 0
    in_progress: int = 0
    oldest_s: float = 0.0


class _Delivered(Struct):
    stream_seq: int = 0


class _Consumer(Response):
    delivered: _Delivered = field(default_factory=_Delivered)
    num_pending: int = 0
    num_ack_pending: int = 0


async def read_backlog(js: JetStream, names: Names, inbox: Inbox, partition: int, claim: Claim | None) -> Backlog:
    """`claim` is that of a live owner. What a dead one had pulled is waiting again."""
    subject, stream = inbox.subject_of(partition, names), names.inbox_stream
    consumer = await _consumer(js, stream, claim.consumer) if claim else None
    if consumer is None:
        consumer = _Consumer(num_pending=sum((await js.subjects(stream, subject)).values()))
    if not consumer.num_pending:
        return Backlog(0, consumer.num_ack_pending)
    first = await js.next(stream, subject, consumer.delivered.stream_seq)
    oldest_s = max(0.0, (datetime.datetime.now(datetime.UTC) - first.time).total_seconds()) if first else 0.0
    return Backlog(consumer.num_pending, consumer.num_ack_pending, oldest_s)


async def _consumer(js: JetStream, stream: str, name: str) -> _Consumer | None:
    try:
        return await js.call(f"CONSUMER.INFO.{stream}.{name}", None, _Consumer)
    except JetStreamError as error:
        if error.number == CONSUMER_NOT_FOUND:
            return None
        raise
