"""IDs and timestamps."""

import functools
import os
import time

_IDS_A_DRAW = 64
_FRACTIONS = [f".{milliseconds:03d}Z" for milliseconds in range(1000)]

_drawn_ids: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drawn_ids.clear)


def new_id() -> str:
    """96 random bits: safe in subjects and headers, and not to be guessed. One system call serves many."""
    try:
        return _drawn_ids.pop()
    except IndexError:
        first, *others = os.urandom(12 * _IDS_A_DRAW).hex(" ", 12).split()
        _drawn_ids.extend(others)
        return first


def timestamp(seconds: float | None = None) -> str:
    """RFC 3339 in UTC with milliseconds; now by default."""
    milliseconds = int((time.time() if seconds is None else seconds) * 1000)
    return _to_the_second(milliseconds // 1000) + _FRACTIONS[milliseconds % 1000]


@functools.lru_cache(maxsize=4)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
