"""Finds what a tool's result says twice, and the base64 in it, since either only costs the model its context."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from natter.agent.text import parse_json

_ABOVE = "[shown above]"
_WRAPPERS = ("result", "content")  # the keys under which SDKs and the official servers put a whole answer
_MIN_QUOTED = 80  # a shorter string is cheaper to repeat than to refer to
_MAX_DEPTH = 32
_MIN_UNDECLARED = 4096  # anything shorter may be a token or a cursor that the model has to pass on
_BASE64 = re.compile(r"[A-Za-z0-9+/]{24,}+={0,2}")
_SIGNATURES = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR", "JVBERi0")  # PNG, JPEG, GIF, WebP or WAV, PDF
_LINE_BREAK = re.compile(r"\r?\n|(?:\\r)?\\n")  # also as JSON writes it
# As MIME and the `base64` command break a file. With no sign of a file, such lines may be a list of tokens.
_IN_LINES = re.compile(
    rf"(?:(?<=;base64,)|(?<![A-Za-z0-9+/])(?={'|'.join(_SIGNATURES)}))"
    rf"(?:[A-Za-z0-9+/]{{60,76}}+(?:{_LINE_BREAK.pattern}))++[A-Za-z0-9+/]*+={{0,2}}"
)
_MIXED = (re.compile("[a-z]"), re.compile("[A-Z]"), re.compile("[0-9]"))


class ContentBlocks:
    """A result's content blocks, in every form in which `structuredContent` may repeat them."""

    def __init__(self, blocks: list[Any]) -> None:
        self._texts = [text for block in blocks if (text := _text_of(block)) is not None]
        self._joined = "\n".join(self._texts)
        self._trimmed = self._joined.strip()
        self._count = len(blocks)
        self._values = [_parsed(text) for text in self._texts]
        self._blocks = {_key(_without_nulls(block)) for block in blocks}
        self._known = {_key(value) for value in (*self._texts, *self._values, self._joined) if self._texts}
        self._payloads = set(payloads(blocks))

    def rest_of(self, structured: Any) -> Any:
        """What the blocks do not say, or None."""
        if structured in self._values or self._has(structured):
            return None
        if not (isinstance(structured, dict) and structured):
            return self._shortened(structured, _MAX_DEPTH)
        rest = {
            key: self._shortened(value, _MAX_DEPTH)
            for key, value in structured.items()
            if not (key in _WRAPPERS and (value in self._values or self._has(value)))
        }
        return None if list(rest.values()) in ([], [_ABOVE]) else rest

    def _has(self, value: Any) -> bool:
        """SDKs give each item of a list a block of its own."""
        is_list = isinstance(value, list) and 0 < len(value) <= self._count
        if is_list and (value == self._values or all(map(self._has_whole, value))):
            return True
        return self._has_whole(value)

    def _has_whole(self, value: Any) -> bool:
        if isinstance(value, str) and value in self._payloads:
            return True
        return _key(value) in self._known or (isinstance(value, dict) and _key(_without_nulls(value)) in self._blocks)

    def _shortened(self, value: Any, depth: int) -> Any:
        """A repeat gives way to a marker, so that its key still says what it is."""
        if isinstance(value, str):
            return self._reference(value) or value
        if not (depth and isinstance(value, dict | list)):
            return value
        if depth >= _MAX_DEPTH - 1 and len(_key(value)) > len(_ABOVE) and self._is_all(value):
            return _ABOVE
        if isinstance(value, list):
            return [self._shortened(item, depth - 1) for item in value]
        return {key: self._shortened(item, depth - 1) for key, item in value.items()}

    def _is_all(self, value: Any) -> bool:
        """Only then is a bare marker unambiguous."""
        return value in (self._values, self._texts) or (self._count == 1 and self._has(value))

    def _reference(self, text: str) -> str | None:
        if len(text) > len(_ABOVE) and text.strip() == self._trimmed:
            return _ABOVE
        # Searching only for a hundredth of the text or more keeps the work linear.
        may_be_part = len(text) * 100 >= len(self._joined)
        if len(text) >= _MIN_QUOTED and (_key(text) in self._known or (may_be_part and text in self._joined)):
            return None if text in self._payloads else f"[shown above: {text[:24]}…{text[-12:]}]"
        return None


def payloads(value: Any) -> Iterator[str]:
    """The strings that are declared as base64, in MCP's own shapes, at any depth."""
    for node in walk(value):
        match node:
            case {"blob": str(data), "uri": _} | {"data": str(data), "mimeType": _}:
                yield data
            case {"type": "image" | "audio", "data": str(data)}:
                yield data


def walk(value: Any) -> Iterator[Any]:
    """The value and all that is in it, in the order written."""
    pending = [value]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, dict | list):
            pending.extend(reversed(node.values() if isinstance(node, dict) else node))


def without_base64(text: str, declared: Collection[str] = ()) -> str:
    """The text with a note in place of each declared payload, data URL, well-known file type and very long run."""

    def replace(found: re.Match[str]) -> str:
        run, in_url = found[0], text.endswith(";base64,", 0, found.start())
        is_file = len(run) >= 64 and run.startswith(_SIGNATURES)
        is_long = len(run) >= _MIN_UNDECLARED and all(kind.search(run) for kind in _MIXED)  # not hex, nor a genome
        if not (in_url or is_file or is_long or run in declared):
            return run
        return f"[{len(run.rstrip('=')) * 3 // 4} bytes of base64 data, not shown as text]"

    text = _IN_LINES.sub(lambda found: _LINE_BREAK.sub("", found[0]), text)
    return _BASE64.sub(replace, text)


def may_be_encoded(text: str) -> bool:
    """Whether any of the text could be base64."""
    return bool(_BASE64.search(text))


def is_encoded_file(text: str) -> bool:
    """Whether the whole text is the base64, or the data URL, of a well-known type of file."""
    data = text.partition(";base64,")[2] if text.startswith("data:") else text
    return data.startswith(_SIGNATURES) and bool(_BASE64.fullmatch(data))


def _text_of(block: Any) -> str | None:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
            return text
    return None


def _parsed(text: str) -> Any:
    try:
        return parse_json(text.encode())
    except msgspec.DecodeError:
        return text


def _without_nulls(block: Any, depth: int = 2) -> Any:
    """pydantic writes a block's unset fields as null in `structuredContent`, and leaves them out in `content`."""
    if not (depth and isinstance(block, dict)):
        return block
    return {key: _without_nulls(value, depth - 1) for key, value in block.items() if value is not None}


def _key(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")
