"""IDs and timestamps."""

import functools
import os
import time


def new_id() -> str:
    """96 random bits: safe in subjects and headers, and not to be guessed."""
    return os.urandom(12).hex()


def timestamp(seconds: float | None = None) -> str:
    """RFC 3339 in UTC with milliseconds; now by default."""
    return _format(int((time.time() if seconds is None else seconds) * 1000))


@functools.lru_cache(maxsize=4)
def _format(milliseconds: int) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:03d}Z"
