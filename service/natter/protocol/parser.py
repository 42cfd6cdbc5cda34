"""Reads the body of an input: plain text, natter's JSON, or an envelope."""

import codecs
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Protocol, get_args

import msgspec
from msgspec import Meta, Struct

from natter.agent.errors import AgentError
from natter.agent.messages import Content, File, Image, Text
from natter.agent.text import cut, nested_deeper_than, parse_json, plain
from natter.protocol import envelopes
from natter.protocol.inputs import (
    MAX_ID_CHARS,
    Command,
    CommandName,
    Input,
    Limits,
    Mode,
    ObjectName,
    Open,
    Part,
    Reset,
    Resolve,
    Timer,
)
from natter.protocol.subjects import check_thread, is_allowed, subject_of_topic, to_token

REPLY_TO_HEADER = "Natter-Reply-To"
RELAYED_HEADER = "Natter-Relayed"
"""On the control subject: this is the sender's own input, and has none of an operator's rights."""

_MAX_METADATA_BYTES = 16 << 10
_MAX_PARTS = 100
_MAX_CLIENT_TOOLS = 64
_MAX_CLIENT_TOOLS_BYTES = 64 << 10
_COMMANDS = get_args(CommandName)
_IMAGE_URL = re.compile(r"https?://\S+\Z|data:image/[\w.+-]+;base64,[A-Za-z0-9+/]", re.IGNORECASE)


class _Url(Struct, frozen=True):
    url: str


class _ImageUrl(Struct, frozen=True, tag="image_url"):
    image_url: _Url | str


class _FileData(Struct, frozen=True):
    file_data: str
    filename: str = ""


class _FilePart(Struct, frozen=True, tag="file"):
    file: _FileData


class _Message(Struct, frozen=True):
    content: str | list[Text | _ImageUrl | _FilePart | ObjectName] | None = None
    text: str | None = None
    mode: Mode | None = None
    role: str | None = None


class _ClientTool(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]
    description: str = ""
    parameters: dict[str, Any] = {}


class _Offer(Struct, frozen=True):
    client_tools: Annotated[list[_ClientTool], Meta(max_length=_MAX_CLIENT_TOOLS)]


class NativeMessage(_Message, frozen=True):
    """A message from a sender."""

    client_tools: Annotated[list[_ClientTool], Meta(max_length=_MAX_CLIENT_TOOLS)] | None = None
    output_schema: dict[str, Any] | None = None


class Address(Struct, frozen=True):
    """What any input may have, for the schema. The parser reads these one by one, so that a refusal finds its way."""

    id: Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARS)] | int | None = None
    sender_id: str | int | None = None
    thread_id: str | int | None = None
    reply_to: str | None = None
    metadata: dict[str, Any] | None = None


class SenderRights(Protocol):
    """The keys of `[agent]` that say what a sender may send."""

    @property
    def chat_commands(self) -> Sequence[str]: ...

    @property
    def reset_phrases(self) -> Sequence[str]: ...

    @property
    def client_tools(self) -> bool: ...


class Parser:
    def __init__(self, limits: Limits, agent: SenderRights, reply_subjects: list[str]) -> None:
        self._limits, self._agent, self._reply_subjects = limits, agent, reply_subjects
        self._reset_phrases = {phrase.strip().casefold() for phrase in agent.reset_phrases}

    def read(self, data: bytes, sender_id: str, *, from_operator: bool = False, reply_to: str | None = None) -> Input:
        body = Input(from_operator=from_operator)
        try:
            try:
                self._read(body, data, sender_id)
            finally:
                self._add_reply_to(body, reply_to)
            self._check_channel(body, from_operator)
        except AgentError as error:
            body.error = error
        except ValueError as error:
            body.error = AgentError("invalid_message", cut(str(error), 500))
        return body

    def _read(self, body: Input, data: bytes, sender_id: str) -> None:
        text = _text(data)
        fields = self._read_addressing(body, text, sender_id) if text.startswith("{") else {"content": text}
        if len(data) > self._limits.message_bytes:
            raise AgentError(
                "too_large", f"the message has {len(data)} bytes; the limit is {self._limits.message_bytes}"
            )
        if body.envelope:
            fields, body.parts, body.command = body.envelope.contents()
        kind = fields.get("type")
        if kind in _COMMANDS:
            body.command = msgspec.convert(fields, Command)
        elif kind == "timer" and body.from_operator:
            body.command = msgspec.convert(fields, Timer)
        elif kind not in (None, "message", "text"):
            raise ValueError(f"unknown `type` {cut(str(kind), 50)!r}; the commands are: {', '.join(_COMMANDS)}")
        elif not body.command:
            self._read_message(body, fields, sender_id)

    def _read_addressing(self, body: Input, text: str, sender_id: str) -> dict[str, Any]:
        try:
            fields: dict[str, Any] = parse_json(text.encode())
        except msgspec.DecodeError:
            # Python writes NaN, and people write raw line breaks. The refusal should still find its way back.
            with contextlib.suppress(ValueError, RecursionError):
                lenient = json.loads(text, strict=False)
                self._read_return_address(
                    body, {key: plain(lenient.get(key)) for key in ("id", "reply_to", "thread_id")}
                )
            raise
        body.envelope = envelopes.detect(fields)
        address = body.envelope.address() if body.envelope else fields
        self._read_return_address(body, address)
        depth = self._limits.json_depth
        if text.count("{") + text.count("[") > depth and nested_deeper_than(fields, depth):
            raise AgentError("too_large", f"the JSON is nested more than {depth} levels deep")
        body.metadata = _metadata(address.get("metadata"))
        if _name(address.get("sender_id"), "sender_id") not in (None, sender_id):
            raise ValueError("`sender_id` differs from the sender that the subject names")
        return fields

    def _read_return_address(self, body: Input, address: dict[str, Any]) -> None:
        given = _name(address.get("id"), "id")
        if given is not None and not 1 <= len(given) <= MAX_ID_CHARS:
            raise ValueError(f"`id` has 1 to {MAX_ID_CHARS} characters")
        body.id = given or ""
        try:
            self._add_reply_to(body, address.get("reply_to"))
        finally:
            if (thread_id := _name(address.get("thread_id"), "thread_id")) is not None:
                body.thread_id = check_thread(thread_id)

    def _add_reply_to(self, body: Input, subject: object) -> None:
        if isinstance(subject, str) and "/" in subject and not is_allowed(subject, self._reply_subjects):
            subject = subject_of_topic(subject)
        if subject is None or subject == "" or subject in body.reply_to:
            return
        if not isinstance(subject, str) or not is_allowed(subject, self._reply_subjects):
            raise ValueError(f"`reply_to` must be a subject that matches {' or '.join(self._reply_subjects)}")
        body.reply_to.append(subject)

    def _read_message(self, body: Input, fields: dict[str, Any], sender_id: str) -> None:
        given = (*message_parts(fields), *body.parts)
        parts = [part for part in given if not isinstance(part, Text) or part.text.strip()]
        if any(isinstance(part, ObjectName) and not part.name.startswith(f"{to_token(sender_id)}/") for part in parts):
            raise ValueError(f"an object's name must start with {to_token(sender_id)}/")
        if not parts:
            raise ValueError("`content` is missing or empty")
        if len(parts) > _MAX_PARTS:
            raise AgentError("too_large", f"`content` has more than {_MAX_PARTS} parts")
        body.parts, body.mode = parts, fields.get("mode")
        if fields.get("client_tools"):
            body.client_tools = self._client_tools(fields)
        body.output_schema = fields.get("output_schema")
        if not isinstance(body.output_schema, dict | None):
            raise ValueError("`output_schema` must be a JSON Schema, as an object")
        if self._reset_phrases and len(parts) == 1 and isinstance(parts[0], Text):
            body.command = Reset() if parts[0].text.strip().casefold() in self._reset_phrases else None

    def _client_tools(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        if not self._agent.client_tools:
            raise ValueError("`client_tools` needs `agent.client_tools = true`")
        tools = msgspec.convert(fields, _Offer).client_tools
        if len(msgspec.json.encode(tools)) > _MAX_CLIENT_TOOLS_BYTES:
            raise AgentError("too_large", f"`client_tools` has more than {_MAX_CLIENT_TOOLS_BYTES} bytes")
        if len({tool.name for tool in tools}) < len(tools):
            raise ValueError("two of `client_tools` have the same name")
        return list(msgspec.to_builtins(tools))

    def _check_channel(self, body: Input, from_operator: bool) -> None:
        if body.command is None:
            if from_operator:
                raise ValueError("the control subject takes only commands")
        elif not from_operator and not isinstance(body.command, Open | Resolve):  # who may, depends on the call
            name = body.command.__struct_config__.tag
            if name not in self._agent.chat_commands:
                raise ValueError(f"only an operator may send `{name}`")


def message_parts(fields: dict[str, Any]) -> list[Part]:
    message = msgspec.convert(fields, _Message)
    if message.role and message.role.lower() != "user":
        raise ValueError(f'`role` must be "user", not {cut(message.role, 50)!r}')
    content = message.text if message.content is None else message.content
    return [Text(content)] if isinstance(content, str) else [_part(part) for part in content or ()]


def inline_content(content: object, *, with_files: bool = False) -> list[Content]:
    """The `content` of a command: text, or parts as in a message. Raises `ValueError`."""
    parts = message_parts({"content": content})
    inline = [part for part in parts if isinstance(part, Text | Image) or (with_files and isinstance(part, File))]
    if len(parts) > _MAX_PARTS or len(inline) < len(parts):
        raise ValueError(f"`content` is text, or up to {_MAX_PARTS} `text` and `image_url` parts")
    return [part for part in inline if not isinstance(part, Text) or part.text.strip()]


def sender_in(data: bytes) -> str:
    """The sender that a body names, for subjects that name none. Raises `ValueError` with the reason."""
    text = _text(data)
    if not text.startswith("{"):
        raise ValueError("the body is not a JSON object, so it names no sender")
    fields = parse_json(text.encode())
    envelope = envelopes.detect(fields)
    sender_id = _name((envelope.address() if envelope else fields).get("sender_id"), "sender_id")
    if sender_id is None:
        raise ValueError("`sender_id` is missing")
    if "\ufffd" in sender_id and not re.search(r"\ufffd|\\ufffd", text, re.IGNORECASE):
        raise ValueError("`sender_id` holds a lone surrogate")  # mended, two IDs would become one
    return sender_id


def _text(data: bytes) -> str:
    try:
        return data.lstrip().removeprefix(codecs.BOM_UTF8).decode().lstrip()
    except UnicodeDecodeError:
        raise ValueError("the body is not UTF-8") from None


def _name(value: object, field_name: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if type(value) is not int:
        raise ValueError(f"`{field_name}` must be a string or an integer")
    return str(value)


def _metadata(value: object) -> dict[str, Any] | None:
    if value is None:
        return None
    if not isinstance(value, dict):
        raise ValueError("`metadata` must be an object")
    if len(msgspec.json.encode(value)) > _MAX_METADATA_BYTES:
        raise AgentError("too_large", f"`metadata` has more than {_MAX_METADATA_BYTES} bytes")
    return value


def _part(part: Text | _ImageUrl | _FilePart | ObjectName) -> Part:
    if isinstance(part, _FilePart):
        return File(part.file.filename, part.file.file_data)
    if isinstance(part, _ImageUrl):
        url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
        if not _IMAGE_URL.match(url):
            raise ValueError("`image_url` must be an http(s) URL or a base64 `data:image/` URL")
        return Image(url)
    return part
