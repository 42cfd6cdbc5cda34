"""Reads the end of a snapshot from NATS 2.10, the only place where that version says that the snapshot failed.

It fails when a block of messages is removed before its turn, which ordinary traffic can cause. The snapshot then ends
with a file `errors.txt`, and restores without complaint and without the later messages. A snapshot is a tar archive
in the S2 format, an extension of Snappy that Snappy's libraries cannot read.
"""

import collections

_COMPRESSED, _PLAIN = 0, 1
_FRAME_HEAD = _CHECKSUM = 4
_TAR_BLOCK = 512


class Ending:
    """Keeps the last two frames of a snapshot, of at most a megabyte each."""

    def __init__(self) -> None:
        self._unframed = bytearray()
        self._frames: collections.deque[bytearray] = collections.deque(maxlen=2)

    def feed(self, chunk: bytes) -> None:
        """Takes the snapshot's next bytes."""
        rest = self._unframed
        rest += chunk
        while len(rest) >= (size := _FRAME_HEAD + int.from_bytes(rest[1:_FRAME_HEAD], "little")):
            if rest[0] in (_COMPRESSED, _PLAIN):
                self._frames.append(rest[:size])
            del rest[:size]

    def is_whole(self) -> bool:
        """Whether the archive is closed, and its last file is no report of an error."""
        tail = b"".join(_content(frame) for frame in self._frames)
        # The report's header, one or two blocks of text, and the two empty blocks that close an archive.
        has_report = any(tail[-blocks * _TAR_BLOCK :].startswith(b"errors.txt\0") for blocks in (4, 5))
        return not self._unframed and tail.endswith(bytes(2 * _TAR_BLOCK)) and not has_report


def _content(frame: bytearray) -> bytearray:
    data = frame[_FRAME_HEAD + _CHECKSUM :]
    return data if frame[0] == _PLAIN else _decompress(data)


def _decompress(block: bytearray) -> bytearray:
    out, offset = bytearray(), 0
    at = next(index for index, byte in enumerate(block) if byte < 0x80) + 1  # past the length

    def number(size: int) -> int:
        nonlocal at
        at += size
        return int.from_bytes(block[at - size : at], "little")

    while at < len(block):
        value, kind = divmod(number(1), 4)
        if kind == 0:  # literal bytes
            length = 1 + (value if value < 60 else number(value - 59))
            out += block[at : at + length]
            at += length
            continue
        if kind > 1:
            length, offset = value + 1, number(2 if kind == 2 else 4)
        elif near := (value >> 3) << 8 | number(1):
            length, offset = (value & 7) + 4, near
        else:  # the last offset again
            length = 4 + (value if value < 5 else number(value - 4) + (4, 1 << 8, 1 << 16)[value - 5])
        source = out[len(out) - offset : len(out) - offset + length]
        out += (source * (length // len(source) + 1))[:length]
    return out
