"""The chat formats of older frontends: msgMeta and msghandler. Nothing past the edge knows of them."""

from typing import Any

import msgspec

from natter.agent.events import Reply
from natter.agent.messages import Image, Text
from natter.agent.text import cut, parse_json
from natter.protocol import msghandler
from natter.protocol.inputs import Contents, Delete, Envelope, Link, Open, Part

_PAYLOAD_TYPES = ("text", "dictionary", "image")


def detect(fields: dict[str, Any]) -> Envelope | None:
    if "content" in fields:
        return None
    if "msgMeta" in fields:
        return _MsgMeta(fields)
    return _MsgHandler(fields) if "payloads" in fields else None


def reply_text(reply: Reply) -> str:
    """Older frontends show text and know of no status."""
    if reply.error:
        return f"Error ({reply.error.code}): {reply.error.message}"
    return reply.text or ("" if reply.kind == "answer" and reply.status == "ok" else reply.status)


class _MsgMeta:
    has_links = False

    def __init__(self, fields: dict[str, Any]) -> None:
        self._meta, self._payload = fields["msgMeta"], fields.get("payload")
        if not isinstance(self._meta, dict):
            raise ValueError("`msgMeta` must be an object")

    def address(self) -> dict[str, Any]:
        meta = self._meta
        return {"id": meta.get("msgId") or None, "sender_id": meta.get("senderId"), "reply_to": meta.get("replyTopic")}

    def head(self) -> dict[str, Any]:
        return {"msgMeta": {"msgId": self._meta.get("msgId")}}

    def contents(self) -> Contents:
        purpose = self._meta.get("msgPurpose")
        if purpose in ("delete session", "initialize"):
            return {}, [], Open() if purpose == "initialize" else Delete()
        payload, self._payload = self._payload if isinstance(self._payload, dict) else {}, None
        text = payload.get("text") or payload.get("txt")
        if not isinstance(text, str):
            raise ValueError("`payload.text` is missing, empty or not a string")
        return {"content": text}, [], None

    def wrap(self, reply: Reply, text: str, subject: str, agent_name: str, link: str | None = None) -> dict[str, Any]:
        meta = {
            "msgId": reply.id,
            "replyToMsgId": self._meta.get("msgId"),
            "sendTopic": subject,
            "senderName": agent_name,
            "timestamp": reply.timestamp,
        }
        return {"msgMeta": meta, "payload": {"alias": agent_name, "text": text}}


class _MsgHandler:
    has_links = True

    def __init__(self, fields: dict[str, Any]) -> None:
        # The head is read apart, so that broken payloads still get an addressed refusal.
        self._fields, self._head = fields, msghandler.decode(fields | {"payloads": []})

    def address(self) -> dict[str, Any]:
        head = self._head
        named = {"id": head.msg_id, "sender_id": head.sender_id, "reply_to": head.reply_to, "metadata": head.metadata}
        return {key: value or None for key, value in named.items()}

    def head(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._head))

    def contents(self) -> Contents:
        payloads, self._fields = msghandler.decode(self._fields).payloads, {}
        for payload in payloads:
            if payload.payload_type not in _PAYLOAD_TYPES:
                name = cut(payload.payload_type, 50)
                raise ValueError(f"a payload of type {name!r} cannot be read; send {', '.join(_PAYLOAD_TYPES)}")
        if len(payloads) == 1 and payloads[0].payload_type == "dictionary" and not payloads[0].link:
            return user_message(payloads[0].read()), [], None
        parts: list[Part] = [
            Link(one.link, one.payload_type) if one.link else payload_part(one.payload_type, one.read())
            for one in payloads
        ]
        return {}, parts, None

    def wrap(self, reply: Reply, text: str, subject: str, agent_name: str, link: str | None = None) -> dict[str, Any]:
        if link:
            payload = msghandler.Payload.linked("msg", "text", link, len(reply_text(reply).encode()))
        else:
            payload = msghandler.Payload.of("msg", "text", text.encode())
        data = msghandler.encode(
            [payload], send_to=subject, purpose="chat", sender_name=agent_name, answering=self._head, msg_id=reply.id
        )
        wrapped: dict[str, Any] = msgspec.json.decode(data)
        return wrapped


def user_message(data: bytes) -> dict[str, Any]:
    fields = parse_json(data)
    if not isinstance(fields, dict) or not fields.keys() & {"content", "text"}:
        raise ValueError("a lone dictionary payload must be a user message with `content`")
    return {key: fields[key] for key in ("content", "text", "role") if key in fields}


def payload_part(payload_type: str, data: bytes) -> Text | Image:
    if payload_type == "image":
        return Image.from_bytes(data)
    try:
        return Text(data.decode())
    except UnicodeDecodeError:
        raise ValueError(f"a {payload_type} payload is not UTF-8") from None
