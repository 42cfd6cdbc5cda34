"""Takes in files, within bounds on the gateway's memory and on what one user can put into NATS."""

import collections
import time
from collections.abc import AsyncIterable

from natter.client.client import Client
from natter.gateways.http.errors import HttpError

_AT_ONCE_PER_USER = 4
_FILES_IN_MEMORY = 8
"""In files of the largest size. Only bytes that have arrived count, so a stalled upload keeps nobody out."""
_LEAST_CHARGE = 16 << 10
_HOUR_S = 3600


class Uploads:
    def __init__(self, file_bytes: int, bytes_per_hour: int) -> None:
        self._file_bytes, self._bytes_per_hour = file_bytes, bytes_per_hour
        self._in_memory = 0
        self._under_way: list[str] = []
        self._charged: collections.Counter[str] = collections.Counter()
        self._hour_began = time.monotonic()

    async def store(self, client: Client, chunks: AsyncIterable[bytes]) -> tuple[str, int]:
        """The object's name and size. It belongs to the client's sender and thread."""
        user, data = client.sender_id, bytearray()
        if self._under_way.count(user) >= _AT_ONCE_PER_USER:
            raise HttpError("rate_limited", f"a user may upload {_AT_ONCE_PER_USER} files at a time")
        self._under_way.append(user)
        try:
            async for chunk in chunks:
                if len(data) + len(chunk) > self._file_bytes:
                    raise HttpError("too_large", f"a file may have {self._file_bytes} bytes")
                if self._in_memory + len(chunk) > _FILES_IN_MEMORY * self._file_bytes:
                    raise HttpError("busy", "too many files are being uploaded; try again")
                data += chunk
                self._in_memory += len(chunk)
            if not data:
                raise HttpError("invalid_message", "the body is empty; send the file's bytes as they are")
            self._charge(user, max(len(data), _LEAST_CHARGE))
            return await client.upload(bytes(data)), len(data)
        finally:
            self._in_memory -= len(data)
            self._under_way.remove(user)

    def _charge(self, user: str, size: int) -> None:
        if time.monotonic() - self._hour_began >= _HOUR_S:
            self._charged, self._hour_began = collections.Counter(), time.monotonic()
        if self._charged[user] + size > self._bytes_per_hour:
            raise HttpError("rate_limited", f"a user may upload {self._bytes_per_hour} bytes an hour")
        self._charged[user] += size
