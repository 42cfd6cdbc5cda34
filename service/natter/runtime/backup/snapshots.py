"""JetStream's snapshot and restore of one stream. Unlike a copy by messages, they keep sequences and times."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from nats.aio.msg import Msg

from natter.agent.errors import BusError, JetStreamError
from natter.bus.jetstream import JetStream, Response
from natter.runtime.backup.archive import CHUNK_BYTES, Stream
from natter.runtime.backup.ending import Ending

_WAIT_S = 30
_UNPACK_WAIT_S = 3600
_QUEUED_CHUNKS = 64


class BrokenCopy(BusError):
    """A copy that may succeed when it is made again."""


class _Snapshot(Response):
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    state: dict[str, Any] = msgspec.field(default_factory=dict)


class _Restore(Response):
    deliver_subject: str = ""


def chunk_size(js: JetStream) -> int:
    """The most bytes to put in one message."""
    return min(CHUNK_BYTES, js.connection.max_payload // 2)


async def download(js: JetStream, name: str, write: Callable[[bytes], None]) -> Stream:
    """Leaves the consumers out: they stand for replicas' claims on partitions."""
    connection, chunks = js.connection, asyncio.Queue[Msg](_QUEUED_CHUNKS)
    inbox, connection_number = connection.client.new_inbox(), connection.number
    server = connection.client.connected_server_version
    ending = Ending() if (server.major, server.minor) < (2, 11) else None
    subscription = await connection.subscribe(inbox, chunks.put)
    try:
        request = {"deliver_subject": inbox, "no_consumers": True, "chunk_size": chunk_size(js)}
        begun = await js.call(f"STREAM.SNAPSHOT.{name}", request, _Snapshot, _WAIT_S)
        count = 0
        while (chunk := await _next(chunks)).data:
            count += 1
            if chunk.reply and not chunk.reply.endswith(f".{count}"):
                raise BrokenCopy(f"a part of {name} was lost on the way")
            write(chunk.data)
            if ending:
                ending.feed(chunk.data)
            if chunk.reply:  # the server sends only a few megabytes ahead of these
                connection.publish(chunk.reply)
    except TimeoutError:
        raise BrokenCopy(f"NATS sent nothing of {name} for {_WAIT_S} s") from None
    finally:
        if connection.is_connected:
            await subscription.unsubscribe()
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError  # nats-py can swallow it
    last = chunk.headers or {}
    if last.get("Status", "204") != "204":
        raise BrokenCopy(f"NATS broke off the copy of {name}: {last.get('Description', last['Status'])}")
    if connection.number != connection_number or not count:
        raise BrokenCopy(f"a part of {name} was lost on the way")
    if ending and not ending.is_whole():
        raise BrokenCopy(f"NATS broke off the copy of {name}, as messages were removed from it")
    return Stream(begun.config, begun.state)


async def upload(js: JetStream, stream: Stream, chunks: Iterable[bytes]) -> None:
    """Makes the stream, which must not exist. After a failure, part of it may."""
    request = {"config": stream.config, "state": stream.state}
    subject = (await js.call(f"STREAM.RESTORE.{stream.name}", request, _Restore, _WAIT_S)).deliver_subject
    try:
        for chunk in chunks:
            _check(await js.connection.request(subject, chunk, timeout_s=_WAIT_S))
    except BaseException:
        with contextlib.suppress(BusError):  # ends the server's wait, so that what it has can be removed
            await js.connection.request(subject, timeout_s=5)
        raise
    _check(await js.connection.request(subject, timeout_s=_UNPACK_WAIT_S))


async def _next(chunks: asyncio.Queue[Msg]) -> Msg:
    await asyncio.sleep(0)  # a full queue must not keep a signal or a ping waiting
    async with asyncio.timeout(_WAIT_S):
        return await chunks.get()


def _check(answer: Msg) -> None:
    try:
        error = msgspec.json.decode(answer.data or b"{}", type=Response).error
    except msgspec.DecodeError:  # NATS 2.10 refuses a chunk in plain text
        raise BusError(answer.data.decode(errors="replace")) from None
    if error:
        raise JetStreamError(error.err_code, error.description)
