"""Encodes what goes out so that it fits one NATS message."""

from typing import Any

import msgspec

from natter.agent.text import cut

HEADER_ROOM = 512

_encode = msgspec.json.Encoder().encode
_SHORTEST = 300  # IDs are shorter, and so stay whole
_NEVER_CUT = ("in_reply_to", "message_ids")
_ANY_SHAPE = ("metadata", "arguments")  # outsiders can make these too bushy to be cut down


def fit(value: object, max_payload: int) -> bytes:
    """JSON of an object. If that is too large, its longest strings and lists are cut and it says `truncated`."""
    data, limit = _encode(value), max_payload - HEADER_ROOM
    if len(data) <= limit:
        return data
    whole, chars = msgspec.json.decode(data), limit
    while len(data) > limit and chars > 1:
        chars = chars * 3 // 4
        shrunk = {key: item if key in _NEVER_CUT else _shrink(item, chars) for key, item in whole.items()}
        data = _encode(shrunk | {"truncated": True})
    if len(data) > limit:
        data = _encode(msgspec.json.decode(data) | {key: {} for key in _ANY_SHAPE if key in whole})
    return data


def fits_with_room(value: object, max_payload: int) -> bool:
    """Whether it leaves a quarter of a message for whatever is sent around it."""
    return len(_encode(value)) <= max_payload * 3 // 4


def _shrink(value: Any, chars: int) -> Any:
    if isinstance(value, str):
        limit = max(chars, _SHORTEST)
        # Part of an image is of no use.
        return cut(value, 0 if len(value) > limit and value.startswith("data:image/") else limit)
    if isinstance(value, list):
        return [_shrink(item, chars) for item in value[:chars]]
    if isinstance(value, dict):
        return {key[: max(chars, _SHORTEST)]: _shrink(value[key], chars) for key in list(value)[: max(chars, 16)]}
    return value
