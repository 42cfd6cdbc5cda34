"""Text, JSON, IDs and timestamps that are safe to store."""

import functools
import os
import re
import time
from typing import Any, TypeVar

import msgspec
import webencodings

T = TypeVar("T")

_ESCAPE = re.compile(rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})|\\.", re.IGNORECASE)
_ANY = msgspec.json.Decoder()
_MAX_DEPTH = 100
_MAX_INTEGER_BITS = 10_000  # Python will not write or read more than 4,300 digits
_IDS_A_DRAW = 64
_FRACTIONS = [f".{milliseconds:03d}Z" for milliseconds in range(1000)]
_drawn_ids: list[str] = []


def decode_json(data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Decodes JSON, reading lone surrogates and bad UTF-8 as U+FFFD. Raises only `msgspec.DecodeError`."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            mended = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)
            return decoder.decode(mended.decode(errors="replace"))
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None


def parse_json(data: bytes) -> Any:
    """`decode_json` for JSON of any shape."""
    return decode_json(data, _ANY)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """A file's text: UTF-8, or what its BOM says. Unless errors are replaced, a `ValueError` names the bad line."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors)[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}; save the file as UTF-8") from None
    if errors != "replace" and "\0" in text:  # as in UTF-16 without a BOM
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds NUL characters; save the file as UTF-8")
    return text


def encoding_of(data: bytes) -> str:
    """The name of the encoding that `decode_text` takes the data to be in."""
    return str(webencodings.decode(data[:3], "utf-8", "replace")[1].name)


def well_formed(text: str) -> str:
    """The text with lone surrogates, which no encoder accepts, replaced."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain(value: Any, _parents: tuple[int, ...] = ()) -> Any:
    """A copy that is JSON and reads back the same. What JSON cannot hold becomes its `repr`."""
    if isinstance(value, str):
        return well_formed(str.__str__(value))
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        return value if value.bit_length() <= _MAX_INTEGER_BITS else "[an integer too large for JSON]"
    if len(_parents) == _MAX_DEPTH or id(value) in _parents:
        return "[nested too deeply]"
    parents = (*_parents, id(value))
    if isinstance(value, dict):
        return {well_formed(str(key)): plain(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, parents) for item in value]
    try:
        return _ANY.decode(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError):
        return well_formed(repr(value))


def nested_deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def cut(text: str, limit: int) -> str:
    """At most `limit` characters of the text, then a marker that says how much is missing."""
    return text if len(text) <= limit else f"{text[:limit]}\n[cut: {len(text) - limit} more characters]"


def describe(error: BaseException) -> str:
    """One short line about an exception, with no stack trace."""
    detail = cut(well_formed(str(error)), 2000)
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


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
