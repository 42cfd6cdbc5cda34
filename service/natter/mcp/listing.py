"""Pages through `tools/list`, whatever a server does with its cursors."""

import asyncio
from typing import Any

import msgspec
import structlog
from msgspec import Raw, Struct

from natter.agent.errors import NoAnswer
from natter.agent.text import decode_json
from natter.mcp.channel import Channel
from natter.mcp.settings import McpSettings
from natter.mcp.wire import RpcError, UnreadableAnswer

log = structlog.get_logger()

MAX_PAGES = 1000
MAX_TOOLS = 5000

_PAGE_S = 10
_LIST_S = 60
_MAX_BYTES = 16 << 20
_NULL, _EMPTY = b"null", b'""'


class _Page(Struct, rename="camel"):
    """Raw, so that a cursor goes back as it came and an unchanged tool is known without parsing it."""

    tools: list[Raw] | None
    next_cursor: Raw = Raw(_NULL)


class Annotations(Struct, frozen=True, rename="camel"):
    """A hint counts only if it is `true`, not "true" or 1."""

    title: Any = None
    read_only_hint: Any = None
    idempotent_hint: Any = None


class Definition(Struct, frozen=True, rename="camel"):
    name: str
    description: str | None = None
    title: str | None = None
    label: Any = None
    input_schema: dict[str, Any] | None = None
    annotations: Annotations | None = None
    execution: Any = None


DEFINITION = msgspec.json.Decoder(Definition)
_PAGE = msgspec.json.Decoder(_Page)


async def list_definitions(channel: Channel, settings: McpSettings) -> list[bytes]:
    """The JSON of each tool, once."""
    try:
        async with asyncio.timeout(_LIST_S):
            return await _collect(channel, settings)
    except TimeoutError:
        raise NoAnswer("no answer to tools/list in time") from None


async def _collect(channel: Channel, settings: McpSettings) -> list[bytes]:
    definitions: dict[bytes, None] = {}
    ends = {_NULL, _EMPTY} if settings.envelope == "msghandler" else {_NULL}
    cursor, size = None, 0
    for _ in range(MAX_PAGES):
        try:
            async with asyncio.timeout(min(_PAGE_S, settings.timeout_s)):
                data = await channel.request("tools/list", {"cursor": Raw(cursor)} if cursor else {})
        except RpcError:
            if cursor == _EMPTY:  # so that was this server's way to say "no more"
                return list(definitions)
            raise
        page = _read(data)
        definitions |= dict.fromkeys(map(bytes, page.tools or ()))
        if (cursor := bytes(page.next_cursor)) in ends:
            return list(definitions)[:MAX_TOOLS]
        ends.add(cursor)
        if (size := size + len(data)) > _MAX_BYTES or len(definitions) >= MAX_TOOLS:
            break
    log.warning("tool_list_cut", server=settings.name, count=min(len(definitions), MAX_TOOLS))
    return list(definitions)[:MAX_TOOLS]


def _read(data: bytes) -> _Page:
    try:
        return decode_json(data, _PAGE)
    except msgspec.DecodeError as error:
        raise UnreadableAnswer(f"its tool list cannot be read: {error}") from None
