"""nats-py's client, kept reading whatever a publisher sends.

Its read loop dies on a subject that is not UTF-8 or holds a form feed, and on a malformed header block.
The inbox would deliver that message again after each reconnect, and no replica would ever get past it.
"""

import dataclasses
import re
import urllib.parse

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol import parser

_FIELDS = rb"[ \t]+([^ \t\r\n]+)[ \t]+(\d+)[ \t]+(([^ \t\r\n]+)[ \t]+)?(\d+)"
parser.MSG_RE = re.compile(rb"\AMSG" + _FIELDS + rb"\r\n")
parser.HMSG_RE = re.compile(rb"\AHMSG" + _FIELDS + rb"[ \t]+(\d+)\r\n")


@dataclasses.dataclass
class NumberedMsg(Msg):
    arrival: int = 0

    def __post_init__(self) -> None:
        self.arrival = self._client.stats["in_msgs"]


class HardyClient(Client):
    _message_type: type[Msg] = Msg

    def number_arrivals(self) -> None:
        """Makes each later message a `NumberedMsg`, since the order among subscriptions is lost in their queues."""
        self._message_type = NumberedMsg

    def discard_unsent(self) -> None:
        """For a lost connection. The client would send this after the reconnect, however late that is."""
        self._pending, self._pending_data_size = [], 0

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        try:
            return self._message_type(self, subject.decode(), reply.decode(), data, headers, _sid=sid)
        except UnicodeDecodeError:
            return self._message_type(self, _escaped(subject), _escaped(reply), data, headers, _sid=sid)

    async def _process_headers(self, headers: bytes | None) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers) if headers else None
        except (IndexError, UnicodeDecodeError):
            return None


def _escaped(subject: bytes) -> str:
    return urllib.parse.quote_from_bytes(subject, safe="%$")
