"""Reads what a caller sends, and rewrites it as a native message."""

import base64
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from natter.agent.errors import AgentError
from natter.agent.messages import Image
from natter.agent.text import decode_json, new_id
from natter.protocol.subjects import MAX_SENDER_BYTES, RESERVED_PREFIX

NAMED = f"{RESERVED_PREFIX}id:"
ONE_OFF = f"{RESERVED_PREFIX}once:"

_MAX_ID_BYTES = MAX_SENDER_BYTES - len(NAMED)


class _Attachment(Struct, frozen=True):
    filename: str
    content: str


class _Text(Struct, frozen=True):
    prompt: str


class _Envelope(_Text, frozen=True):
    attachments: list[_Attachment] | None = None
    sender_id: str | int | None = None
    message_id: str | int | None = None


_TEXT = msgspec.json.Decoder(_Text)
_ENVELOPE = msgspec.json.Decoder(_Envelope)


@dataclass(frozen=True, slots=True)
class Prompt:
    """`sender_id` is the session's. `content` always travels in JSON, so no text can be taken for a command."""

    sender_id: str
    message_id: str
    content: list[dict[str, str]]

    @property
    def is_one_off(self) -> bool:
        return self.sender_id.startswith(ONE_OFF)


def read_prompt(data: bytes, max_bytes: int) -> Prompt:
    """Raises `AgentError` to refuse it."""
    if len(data) > max_bytes:
        raise AgentError("too_large", f"the request has {len(data)} bytes; max_payload is {max_bytes}")
    try:
        text = data.decode()
        return _to_prompt(decode_json(data, _ENVELOPE) if _is_json(data) else _Envelope(text))
    except UnicodeDecodeError:
        raise AgentError("invalid_message", "the request is not UTF-8") from None
    except ValueError as error:
        raise AgentError("invalid_message", str(error)) from None


def read_answer(data: bytes) -> str:
    """The text of an answer to a query; empty if it has none."""
    try:
        return decode_json(data, _TEXT).prompt if _is_json(data) else data.decode()
    except ValueError:
        return ""


def _is_json(data: bytes) -> bool:
    return data.lstrip(b" \t\r\n").startswith(b"{")


def _to_prompt(envelope: _Envelope) -> Prompt:
    if not envelope.prompt.strip():
        raise ValueError("the prompt is empty")
    sender, given_id = _checked_id(envelope.sender_id, "sender_id"), _checked_id(envelope.message_id, "message_id")
    content = [{"type": "text", "text": envelope.prompt}, *map(_image_part, envelope.attachments or ())]
    session_id = NAMED + sender if sender else ONE_OFF + new_id()
    return Prompt(session_id, given_id or new_id(), content)


def _checked_id(value: str | int | None, field: str) -> str | None:
    if value is None:
        return None
    text = str(value)
    if not 1 <= len(text.encode()) <= _MAX_ID_BYTES:
        raise ValueError(f"`{field}` has 1 to {_MAX_ID_BYTES} bytes")
    if "\ufffd" in text:  # every lone surrogate is read as this, so two IDs would become one
        raise ValueError(f"`{field}` holds a lone surrogate or U+FFFD")
    return text


def _image_part(attachment: _Attachment) -> dict[str, str]:
    name = repr(attachment.filename[:100])
    try:
        data = base64.b64decode(attachment.content, validate=True)
    except ValueError:
        raise ValueError(f"the attachment {name} is not standard, padded base64") from None
    try:
        return {"type": "image_url", "image_url": Image.from_bytes(data).url}
    except ValueError as error:
        raise ValueError(f"the attachment {name} is {error}; only those are taken") from None
