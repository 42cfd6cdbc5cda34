"""An MCP server on a NATS subject, as a source of tools."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Literal

import msgspec
import structlog
from msgspec import Raw, Struct
from msgspec.structs import replace

from natter.agent.errors import BusError, NoAnswer, NoResponders, NotSent, PayloadTooLarge, ToolError
from natter.agent.messages import Text
from natter.agent.settings import Name, Seconds, Section, Subject
from natter.agent.text import decode_json, parse_json
from natter.agent.tool import Tool, ToolContext, ToolResult
from natter.bus.connection import Connection
from natter.bus.links import NO_LINKS, Links
from natter.mcp import wire
from natter.mcp.offers import Offers
from natter.mcp.output import OutputSchema
from natter.mcp.repeats import without_base64
from natter.mcp.results import NEEDS_INPUT
from natter.mcp.steps import Steps
from natter.mcp.wire import RpcClient, RpcError, UnreadableAnswer
from natter.tools.schema import ArgumentSchema
from natter.tools.source import RemoteTool

log = structlog.get_logger()

MAX_PAGES = 1000
MAX_TOOLS = 5000
_PAGE_S = 10
_LIST_S = 60
_MAX_BYTES = 16 << 20
_NULL, _EMPTY = b"null", b'""'
_NO_RESPONDER_BACKOFF_S = (0.05, 0.1, 0.2, 0.4, 0.5)  # while a server reconnects
_MAX_RESENDS = 3
_EARLIER_TRY = "\nAn earlier try lost its answer, and may or may not have taken effect: outcome unknown."

Read = Callable[[Any], ToolResult]


class McpSettings(Section, frozen=True, kw_only=True):
    """One `[[mcp]]` entry."""

    name: Name
    subject: Subject
    timeout_s: Seconds = 180
    refresh_s: Seconds = 60
    envelope: Literal["none", "msghandler"] = "none"
    use: tuple[Literal["instructions", "resources", "prompts"], ...] = ("instructions", "resources", "prompts")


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
    output_schema: Any = None
    annotations: Annotations | None = None
    execution: Any = None


DEFINITION = msgspec.json.Decoder(Definition)
_PAGE = msgspec.json.Decoder(_Page)


async def list_definitions(rpc: RpcClient, settings: McpSettings) -> list[bytes]:
    """The JSON of each tool, once."""
    try:
        async with asyncio.timeout(_LIST_S):
            return await _collect(rpc, settings)
    except TimeoutError:
        raise NoAnswer("no answer to tools/list in time") from None


async def _collect(rpc: RpcClient, settings: McpSettings) -> list[bytes]:
    definitions: dict[bytes, None] = {}
    ends = {_NULL, _EMPTY} if settings.envelope == "msghandler" else {_NULL}
    cursor, size = None, 0
    for _ in range(MAX_PAGES):
        try:
            async with asyncio.timeout(min(_PAGE_S, settings.timeout_s)):
                data = await rpc.request("tools/list", {"cursor": Raw(cursor)} if cursor else {})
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


trace_context: ContextVar[Mapping[str, str] | None] = ContextVar("trace_context", default=None)
"""The trace headers of the tool call under way, when tracing is on."""


class McpServer:
    """A `ToolSource`."""

    def __init__(self, connection: Connection, settings: McpSettings, links: Links = NO_LINKS) -> None:
        self.name = settings.name
        self.refresh_s = settings.refresh_s
        self._connection = connection
        self._settings = settings
        self._rpc = RpcClient(connection, settings.subject, enveloped=settings.envelope == "msghandler", links=links)
        kinds = settings.use if settings.envelope == "none" else ()
        self.offers = Offers(self.name, self._rpc, kinds, self._complete, settings.timeout_s)
        self._known: dict[bytes, Tool | None] = {}
        self._changed: Callable[[], None] = lambda: None

    async def list_tools(self, changed: Callable[[], None] = lambda: None) -> list[Tool]:
        self._changed = changed
        await self._rpc.listen(lambda: self._changed())
        known, definitions = self._known, await list_definitions(self._rpc, self._settings)
        self._known = {data: known[data] if data in known else self._read_tool(data) for data in definitions}
        await self.offers.refresh(lambda: self._changed())
        return list({tool.name: tool for tool in (*self.offers.tools, *self._known.values()) if tool}.values())

    async def aclose(self) -> None:
        await self.offers.aclose()
        await self._rpc.aclose()

    def _read_tool(self, data: bytes) -> Tool | None:
        name = None
        try:
            definition = decode_json(data, DEFINITION)
            if not (name := definition.name):
                raise ValueError("it has no name")
            if wire.as_object(definition.execution).get("taskSupport") == "required":
                raise ValueError("it runs only as a task of MCP 2025-11-25, which needs the bridge")
            return self._tool(definition, ArgumentSchema(definition.input_schema or {}, name))
        except (ValueError, msgspec.DecodeError) as error:
            log.warning("tool_left_out", server=self.name, tool_name=name, error=str(error))
            return None

    def _tool(self, definition: Definition, schema: ArgumentSchema) -> Tool:
        hints = definition.annotations or Annotations()
        read_only, idempotent = hints.read_only_hint is True, hints.idempotent_hint is True
        call = functools.partial(self._call, definition.name, OutputSchema(definition.output_schema, definition.name))
        return RemoteTool(
            definition.name,
            definition.description or "",
            schema.schema,
            functools.partial(call, read_only or idempotent),
            schema.prepare,
            label=str(definition.title or definition.label or hints.title or ""),
            read_only=read_only,
            idempotent=idempotent,
            timeout_s=self._settings.timeout_s,
            execute_repeatable=functools.partial(call, True),
        )

    async def _call(
        self, name: str, output: OutputSchema, repeatable: bool, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResult:
        params = {"name": name, "arguments": arguments}
        if self._settings.envelope == "msghandler":
            params["sessionId"] = context.sender_id
        return await self._complete("tools/call", params, context, repeatable, output.read)

    async def _complete(
        self, method: str, params: dict[str, Any], context: ToolContext, repeatable: bool, read: Read
    ) -> ToolResult:
        lost: list[NoAnswer] = []

        async def send(method: str, params: dict[str, Any], member: str | None) -> Any:
            meta = {wire.MEMBER: member} if member and await self._rpc.has_member(member) else {}
            if member:
                await context.go_ahead()
            if repeatable:
                return parse_json(await self._send_through_outages(method, params, meta, context, lost))
            return parse_json(await self._send(method, params, meta, context))

        steps = Steps(send, self.name, method, params, context._resumption)
        result = await self._result(steps, read, repeatable, lost)
        if lost and result.is_error:  # whatever the last try says, it speaks only for itself
            return replace(result, content=[*result.content, Text(_EARLIER_TRY)])
        return result

    async def _result(self, steps: Steps, read: Read, repeatable: bool, lost: list[NoAnswer]) -> ToolResult:
        try:
            outcome = await steps.take()
            return outcome if isinstance(outcome, ToolResult) else read(outcome)
        except ToolError as error:
            return ToolResult.error(str(error))
        except wire.RpcError as error:
            return ToolResult.error(self._explain(error))
        except NotSent as error:
            self._changed()  # a server that comes back may have other tools
            verdict = "The call was not sent again" if lost else "The call did not run"
            return ToolResult.error(f"{verdict}. The tool server {self.name} was not reached: {error}.")
        except (BusError, msgspec.DecodeError) as error:
            lost.clear()
            outcome = " It may or may not have taken effect: outcome unknown."
            outcome += " It is safe to repeat." if repeatable else ""
            return ToolResult.error(f"The call to the tool server {self.name} has no result: {error}.{outcome}")

    async def _send(
        self, method: str, params: dict[str, Any], meta: dict[str, Any], context: ToolContext, repeatable: bool = False
    ) -> bytes:
        """Delivers the call at most once. Nothing is awaited before the first try: the lease was checked just now."""
        meta = meta | {wire.SENDER_ID: context.sender_id, wire.IDEMPOTENCY_KEY: context.idempotency_key}
        meta |= {wire.THREAD_ID: context.thread_id, wire.CALL_ID: context.call_id}
        if trace := trace_context.get():
            meta |= {key: trace[key] for key in ("traceparent", "tracestate") if key in trace}
        pauses = iter(_NO_RESPONDER_BACKOFF_S)
        while True:
            try:
                return await self._rpc.request(method, params, meta, call=context, repeatable=repeatable)
            except NoResponders:
                if (pause_s := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause_s)
                await context.go_ahead()

    async def _send_through_outages(
        self, method: str, params: dict[str, Any], meta: dict[str, Any], context: ToolContext, lost: list[NoAnswer]
    ) -> bytes:
        """Adds to `lost` each try that may have arrived."""
        resends = _MAX_RESENDS
        while True:
            try:
                return await self._send(method, params, meta, context, repeatable=True)
            except (NoAnswer, NotSent) as error:
                if isinstance(error, NoAnswer):
                    lost.append(error)
                final = isinstance(error, NoResponders | PayloadTooLarge)
                if final or not resends or not await wire.reconnected(self._connection):
                    raise
                resends -= 1
                await context.go_ahead()

    def _explain(self, error: wire.RpcError) -> str:
        if error.code in (wire.MISSING_CAPABILITY, wire.URL_ELICITATION_REQUIRED):
            return f"{NEEDS_INPUT} The server said: {error.message}"
        if error.code in (wire.INVALID_PARAMS, wire.METHOD_NOT_FOUND):
            self._changed()  # the call fitted the list, so the list may be old
        data = f" {msgspec.json.encode(error.data).decode()}" if error.data else ""
        return f"The tool server {self.name} answered with an error: {error}{without_base64(data)}"
