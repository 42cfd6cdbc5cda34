"""nats-py's client, kept reading whatever a publisher sends, and with a short way in and out.

Its read loop dies on a subject that is not UTF-8 or holds a form feed or a CR, and on a malformed header block.
The inbox would deliver that message again after each reconnect, and no replica would ever get past it.
"""

import asyncio
import dataclasses
import re
import urllib.parse
from collections.abc import Callable
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.aio.transport import TcpTransport
from nats.protocol import parser

_FIELDS = rb"[ \t]+([^ \t\n]+)[ \t]+(\d+)[ \t]+(([^ \t\n]+)[ \t]+)?(\d+)"
parser.MSG_RE = re.compile(rb"\AMSG" + _FIELDS + rb"\r\n")
parser.HMSG_RE = re.compile(rb"\AHMSG" + _FIELDS + rb"[ \t]+(\d+)\r\n")

_HANG_UP = re.compile(r"authorization violation|authentication|maximum (payload|.*connections)|slow consumer")


@dataclasses.dataclass
class NumberedMsg(Msg):
    arrival: int = 0

    def __post_init__(self) -> None:
        self.arrival = self._client.stats["in_msgs"]


class NatsClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self.public_nkey: Callable[[], str] | None = None
        """Asked at each login. nats-py would keep the first key for good."""
        self._message_type: type[Msg] = Msg
        self._inline: dict[int, Callable[[Msg], None]] = {}

    @property
    def server_info(self) -> dict[str, Any]:
        """What the server said of itself when the connection was made."""
        return self._server_info

    def send(self, frame: bytes) -> None:
        """Adds to what the flusher writes next, so that all of one pass of the event loop is one write."""
        assert self._flush_queue
        if self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.Future())
        self._pending.append(frame)
        self._pending_data_size += len(frame)
        self.stats["out_msgs"] += 1

    async def subscribe_inline(self, subject: str, handler: Callable[[Msg], None]) -> Subscription:
        """The read loop calls the handler itself, which saves a queue and a task's wake-up for each message."""
        subscription = await self.subscribe(subject)
        self._inline[subscription._id] = handler
        return subscription

    def number_arrivals(self) -> None:
        """Makes each later message a `NumberedMsg`, since the order among subscriptions is lost in their queues."""
        self._message_type = NumberedMsg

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
            handler(self._build_message(sid, subject, reply, data, parsed))
        except Exception as error:
            await self._error_cb(error)

    def _remove_sub(self, sid: int, max_msgs: int = 0) -> None:
        self._inline.pop(sid, None)
        super()._remove_sub(sid, max_msgs)

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        try:
            return self._message_type(self, subject.decode(), reply.decode(), data, headers, _sid=sid)
        except UnicodeDecodeError:
            return self._message_type(self, _escaped(subject), _answerable(reply), data, headers, _sid=sid)

    async def _process_headers(self, headers: bytes | None) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers) if headers else None
        except (IndexError, UnicodeDecodeError):
            return None


def _escaped(subject: bytes) -> str:
    return urllib.parse.quote_from_bytes(subject, safe="%$")


def _answerable(reply: bytes) -> str:
    """Escaped, it would reach nobody, and could be so long that the server hangs up on whoever answers."""
    try:
        return reply.decode()
    except UnicodeDecodeError:
        return ""
