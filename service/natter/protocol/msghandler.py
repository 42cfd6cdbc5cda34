"""The msghandler envelope, version 1: named and typed payloads under one header.

Reading is lenient, as writers differ in what they leave out and in how they encode `data`.
"""

import base64
import contextlib
from collections.abc import Sequence
from typing import Any, Self

import msgspec
from msgspec import Struct

from natter.agent.text import new_id, parse_json, timestamp


class Payload(Struct, frozen=True, kw_only=True):
    id: Any = ""
    dataname: str = ""
    payload_type: str = ""
    transport: str = "direct"
    encoding: str = "base64"
    size: Any = 0
    data: Any = ""
    metadata: Any = {}

    @classmethod
    def of(cls, name: str, payload_type: str, data: bytes) -> Self:
        encoded = base64.b64encode(data).decode()
        return cls(id=new_id(), dataname=name, payload_type=payload_type, size=len(data), data=encoded)

    @classmethod
    def linked(cls, name: str, payload_type: str, url: str, size: int) -> Self:
        return cls(
            id=new_id(),
            dataname=name,
            payload_type=payload_type,
            transport="link",
            encoding="none",
            size=size,
            data=url,
        )

    @property
    def link(self) -> str | None:
        """The URL of a payload that is not in the envelope itself."""
        return str(self.data) if self.transport == "link" else None

    def read(self) -> bytes:
        """Raises `ValueError` for a link, which the caller fetches if it may, and for broken base64."""
        if self.transport != "direct":
            raise ValueError(f"payload {self.dataname!r} has the transport {self.transport!r}, not 'direct'")
        if not isinstance(self.data, str):
            return msgspec.json.encode(self.data)
        if self.encoding == "base64":
            return self._from_base64()
        if self.encoding == "json":  # some writers name the format here, and wrap it in base64 all the same
            with contextlib.suppress(ValueError):
                parse_json(decoded := self._from_base64())
                return decoded
        return self.data.encode()

    def _from_base64(self) -> bytes:
        packed = "".join(self.data.split())
        try:
            return base64.b64decode(packed + "=" * (-len(packed) % 4), validate=True)
        except ValueError:
            raise ValueError(f"payload {self.dataname!r} is not valid base64") from None


class Envelope(Struct, frozen=True, kw_only=True):
    correlation_id: str = ""
    msg_id: str = ""
    timestamp: str = ""
    send_to: str = ""
    msg_purpose: str = ""
    sender_name: str = ""
    sender_id: str = ""
    receiver_name: str = ""
    receiver_id: str = ""
    reply_to: str = ""
    reply_to_msg_id: str = ""
    broker_url: str = ""
    metadata: Any = {}
    payloads: Sequence[Payload]

    def first(self) -> Payload:
        if not self.payloads:
            raise ValueError("the msghandler envelope has no payload")
        return self.payloads[0]


def encode(
    payloads: Sequence[Payload],
    *,
    send_to: str,
    purpose: str,
    sender_name: str = "natter",
    sender_id: str = "",
    answering: Envelope | None = None,
    msg_id: str | None = None,
) -> bytes:
    """A new envelope. One that is `answering` another is addressed to its sender and keeps its `correlation_id`."""
    asked = answering or Envelope(payloads=())
    envelope = Envelope(
        correlation_id=asked.correlation_id or new_id(),
        msg_id=msg_id or new_id(),
        timestamp=timestamp(),
        send_to=send_to,
        msg_purpose=purpose,
        sender_name=sender_name,
        sender_id=sender_id,
        receiver_name=asked.sender_name,
        receiver_id=asked.sender_id,
        reply_to_msg_id=asked.msg_id,
        payloads=payloads,
    )
    return msgspec.json.encode(envelope)


def decode(data: bytes | dict[str, Any]) -> Envelope:
    """Reads JSON, or what was parsed from it. Raises `ValueError` with the cause."""
    try:
        fields = _present(parse_json(data) if isinstance(data, bytes) else data)
        if isinstance(fields, dict) and isinstance(fields.get("payloads"), list):
            fields = {name: str(value) if type(value) is int else value for name, value in fields.items()}
            fields["payloads"] = [_present(payload) for payload in fields["payloads"]]
        return msgspec.convert(fields, Envelope)
    except msgspec.DecodeError as error:
        raise ValueError(f"not a msghandler envelope: {error}") from None


def _present(fields: Any) -> Any:
    """Null counts as left out."""
    return {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
