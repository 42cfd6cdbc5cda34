"""Server-sent events, from packets that may end anywhere."""

import codecs

import msgspec

from natter.agent.errors import ModelUnavailable


class EventParser:
    """Works on bytes, so lines end at CR and LF only and a character may be split across packets."""

    __slots__ = ("_after_cr", "_data", "_is_error", "_limit", "_line")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data: bytes | bytearray | None = None
        self._is_error = False
        self._after_cr = False

    def feed(self, packet: bytes) -> list[bytes]:
        """The data of each event that this packet completes. An error event comes as `{"error": "<its data>"}`."""
        if packet.startswith(b"data: ") and packet.endswith(b"\n\n") and self._is_between_events:
            # Nearly every packet is whole events of one line each, and needs no walk through its lines.
            whole = packet[6:-2].split(b"\n\ndata: ")
            if packet.count(b"\n") == 2 * len(whole) and b"\r" not in packet:
                return whole
        events = []
        data = self._data
        for line in self._lines(packet):
            if not line:
                if data is not None:
                    events.append(_as_error(data) if self._is_error else bytes(data))
                data, self._is_error = None, False
            elif data is None and line.startswith(b"data: "):
                data = line[6:]
            else:
                data = self._read_field(line, data)
        self._data = data
        if len(self._line) + len(data or b"") > self._limit:
            raise ModelUnavailable(f"the model sent an event of more than {self._limit} bytes")
        return events

    def end(self) -> list[bytes]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\r\n\r\n")

    @property
    def _is_between_events(self) -> bool:
        return self._data is None and not (self._line or self._is_error or self._after_cr)

    def _lines(self, packet: bytes) -> list[bytes]:
        if not packet:
            return []
        lines = packet.splitlines()
        if self._after_cr and packet[0] == 10:
            del lines[0]
        self._after_cr = packet[-1] == 13
        unfinished = b"" if packet[-1] in b"\r\n" else lines.pop()
        if self._line and lines:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += unfinished
        return lines

    def _read_field(self, line: bytes, data: bytes | bytearray | None) -> bytes | bytearray | None:
        name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        value = value.removeprefix(b" ")
        # llama.cpp has used `error` as the name of a field.
        if name == b"error" or (name == b"event" and value == b"error"):
            self._is_error = True
        if name not in (b"data", b"error"):
            return data
        if data is None:
            return value
        joined = data if isinstance(data, bytearray) else bytearray(data)
        joined += b"\n" + value
        return joined


def _as_error(data: bytes | bytearray) -> bytes:
    return msgspec.json.encode({"error": data.decode(errors="replace") or "no reason given"})
