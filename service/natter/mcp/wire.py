"""The names and JSON-RPC shapes that both ends of MCP over NATS share."""

import asyncio
import time
from typing import Any

import msgspec

from natter.agent.errors import BusError, NatterError
from natter.agent.text import cut
from natter.bus.connection import Connection
from natter.version import __version__

VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
IMPLEMENTATION = {"name": "natter", "version": __version__}

NOTIFY_TO = "Mcp-Notify-To"
RESERVED_META = "io.modelcontextprotocol/"
SENDER_ID = "natter/senderId"
IDEMPOTENCY_KEY = "natter/idempotencyKey"
DETAILS = "natter/details"
TERMINATE = "natter/terminate"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
NOT_INITIALIZED = -32002  # by custom, not by the specification
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042

_OUTAGE_S = 30  # both ends wait equally long for NATS to come back


class RpcError(NatterError):
    """A JSON-RPC error, received or to be sent."""

    def __init__(self, code: Any, message: str, data: Any = None) -> None:
        self.code = code
        self.message = cut(message, 2000)
        self.data = data
        super().__init__(self.message if code is None else f"{self.message} ({code})")


class UnreadableAnswer(BusError):
    """Something answered, but not in MCP."""


def cancel_subject(subject: str) -> str:
    return f"{subject}.cancel"


def changed_subject(subject: str) -> str:
    return f"{subject}.changed"


def notification(name: str, params: dict[str, Any]) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params})


def as_object(value: Any) -> dict[str, Any]:
    """For a field that should hold an object, and whose being anything else is no reason to fail."""
    return value if isinstance(value, dict) else {}


def error_result(text: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], "isError": True}


async def reconnected(connection: Connection) -> bool:
    """Waits out an outage of NATS, and says whether it ended in time."""
    deadline = time.monotonic() + _OUTAGE_S
    while not (connection.is_connected or connection.client.is_closed) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return connection.is_connected
