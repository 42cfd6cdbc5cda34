"""Every private name of nats-py that natter uses, each for a guarantee that its public interface cannot give.

tests/bus/test_nats_py.py lists them, and fails when nats-py changes one. Other users of nats-py are not affected.
"""

import asyncio
import re
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.aio.transport import TcpTransport
from nats.micro.request import Request
from nats.micro.service import Service, ServiceConfig
from nats.protocol.parser import Parser

from natter.protocol.subjects import is_allowed
from natter.version import __version__

_ADDRESS = rb"[ \t]+([^ \t\n]+)[ \t]+(\d+)[ \t]+(?:([^ \t\n]+)[ \t]+)?"
_MSG = re.compile(rb"MSG" + _ADDRESS + rb"()(\d+)\r\n")
_HMSG = re.compile(rb"HMSG" + _ADDRESS + rb"(\d+)[ \t]+(\d+)\r\n")
_HANG_UP = re.compile(r"authorization violation|authentication|maximum (payload|.*connections)|slow consumer")


class _MessageParser(Parser):
    """Reads messages itself, and leaves the protocol's other lines to nats-py.

    nats-py's read loop dies on a subject that is not UTF-8 or holds a form feed or a CR. The inbox would deliver that
    message again after each reconnect, and no replica would ever get past it.
    """

    def reset(self) -> None:
        super().reset()
        self._unread = bytearray()

    async def parse(self, data: bytes = b"") -> None:
        self._unread += data
        while start := self._unread.find(b"\n") + 1:
            unread = self._unread  # an error line resets it
            if not (line := _MSG.match(unread) or _HMSG.match(unread)):
                other = bytes(unread[:start])
                del unread[:start]
                await super().parse(other)
                continue
            subject, sid, reply, header_size, size = line.groups(b"")
            middle, end = start + int(header_size or 0), start + int(size)
            if len(unread) < end + 2:
                return
            headers, payload = bytes(unread[start:middle]), bytes(unread[middle:end])
            del unread[: end + 2]
            if not (_is_utf8(subject) and _is_utf8(reply)):
                subject = urllib.parse.quote_from_bytes(subject, safe="%$").encode()
                # Escaped, it would reach nobody, and could be so long that the server hangs up on whoever answers.
                reply = reply if _is_utf8(reply) else b""
            await self.nc._process_msg(int(sid), subject, reply, payload, headers)


class NatsClient(Client):
    """Keeps reading whatever a publisher sends, keeps reconnecting, and sends nothing late."""

    def __init__(self) -> None:
        super().__init__()
        self.public_nkey: Callable[[], str] | None = None
        """Asked at each login. nats-py would keep the first key for good."""
        self._ps = _MessageParser(self)
        self._inline: dict[int, Callable[[Msg], None]] = {}

    @property
    def server_info(self) -> dict[str, Any]:
        """What the server said of itself when the connection was made."""
        return self._server_info

    def send(self, frame: bytes) -> None:
        """Never waits, so messages keep their order. All of one pass of the event loop is one write."""
        assert self._flush_queue
        if self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.Future())
        self._pending.append(frame)
        self._pending_data_size += len(frame)
        self.stats["out_msgs"] += 1

    async def subscribe_inline(self, subject: str, handler: Callable[[Msg], None]) -> Subscription:
        """The read loop calls the handler itself, which keeps the order among subscriptions and needs no task."""
        subscription = await self.subscribe(subject)
        self._inline[subscription._id] = handler
        return subscription

    def take_unsent(self) -> list[bytes]:
        """For a lost connection. The client would send this after the reconnect, however late that is."""
        unsent, self._pending, self._pending_data_size = self._pending, [], 0
        return unsent

    def _connect_command(self) -> bytes:
        if self.public_nkey:
            self._public_nkey = self.public_nkey()
        return super()._connect_command()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """An account's or a user's own `max_payload` comes after the login, when nats-py no longer looks."""
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    async def _process_err(self, err_msg: str) -> None:
        """nats-py closes for good when the server ends a login, though a rotated secret may be waiting in its file."""
        if _HANG_UP.search(err_msg) and self.is_connected:
            error = nats.errors.Error("nats: " + err_msg.strip("'"))
            await self._error_cb(error)
            await self._process_op_err(error)
        else:
            await super()._process_err(err_msg)

    async def _attempt_reconnect(self) -> None:
        """nats-py gives up for good on an error that it does not expect, such as uvloop's for a closed socket."""
        while not self.is_closed:
            self._status = Client.RECONNECTING
            self._hang_up()
            try:
                await super()._attempt_reconnect()
                return
            except Exception as error:
                await self._error_cb(error)
                await asyncio.sleep(self.options["reconnect_time_wait"])

    def _hang_up(self) -> None:
        """nats-py closes gracefully: it waits until a silent server has taken the rest, which then arrives late."""
        writer = self._transport._io_writer if isinstance(self._transport, TcpTransport) else None
        if writer and not writer.is_closing():
            writer.transport.abort()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if not (handler := self._inline.get(sid)):
            await super()._process_msg(sid, subject, reply, data, headers)
            return
        self.stats["in_msgs"] += 1
        parsed = await self._process_headers(headers) if headers else None
        try:
            handler(Msg(self, subject.decode(), reply.decode(), data, parsed))
        except Exception as error:
            await self._error_cb(error)

    def _remove_sub(self, sid: int, max_msgs: int = 0) -> None:
        self._inline.pop(sid, None)
        super()._remove_sub(sid, max_msgs)

    async def _process_headers(self, headers: bytes | None) -> dict[str, str] | None:
        """A malformed header block would end the read loop too."""
        try:
            return await super()._process_headers(headers) if headers else None
        except (IndexError, UnicodeDecodeError):
            return None


class GuardedService(Service):
    """A micro service that answers discovery only on `reply_subjects`.

    nats-py would answer on any subject that the caller names, with natter's permissions and not the caller's.
    """

    def __init__(self, client: NatsClient, reply_subjects: list[str], **config: Any) -> None:
        super().__init__(client, ServiceConfig(version=__version__, **config))
        self._reply_subjects = reply_subjects

    async def _handle_ping_request(self, msg: Msg) -> None:
        await self._if_allowed(super()._handle_ping_request, msg)

    async def _handle_info_request(self, msg: Msg) -> None:
        await self._if_allowed(super()._handle_info_request, msg)

    async def _handle_stats_request(self, msg: Msg) -> None:
        await self._if_allowed(super()._handle_stats_request, msg)

    async def _if_allowed(self, answer: Callable[[Msg], Awaitable[None]], request: Msg) -> None:
        if is_allowed(request.reply, self._reply_subjects):
            await answer(request)


def message_of(request: Request) -> Msg:
    """micro does not show a request's reply subject, which has to be checked before anything is sent there."""
    return request._msg


def _is_utf8(subject: bytes) -> bool:
    return subject.isascii() or subject.decode(errors="ignore").encode() == subject
