"""The serving end of MCP over NATS: one member of a subject's queue group."""

import asyncio
import contextlib
import itertools
import threading
from typing import Any, Protocol, cast, runtime_checkable

import msgspec
import nats.errors
import structlog
from msgspec import Struct
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import NotSent
from natter.agent.messages import File, Image, Text
from natter.agent.text import cut, decode_json, describe, new_id, plain
from natter.agent.tool import HEADER_NAME, Progress, ToolResult
from natter.bus.connection import Connection
from natter.mcp import wire
from natter.mcp.results import read_result, write_result
from natter.mcp.wire import RpcError
from natter.protocol.subjects import is_publishable

log = structlog.get_logger()

_QUEUE_GROUP = "mcp"
_MAX_REQUESTS = 4096
_FRAME_BYTES = 512  # room for the JSON-RPC around a result
_CAPABILITIES = {"tools": {"listChanged": True}}
_FORWARDED = (
    *("resources/list", "resources/templates/list", "resources/read", "prompts/list", "prompts/get"),
    *("tasks/get", "tasks/update", "tasks/cancel"),
)
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class ToolBackend(Protocol):
    """The tools behind an endpoint, in MCP's own JSON shapes. Both methods may raise `RpcError`."""

    async def list_tools(self) -> list[dict[str, Any]]: ...

    async def call_tool(
        self, name: str, arguments: dict[str, Any], meta: dict[str, Any], progress: Progress
    ) -> dict[str, Any]: ...


@runtime_checkable
class WholeServer(Protocol):
    """A backend that has more than tools, and takes all their requests in one way."""

    async def list_tools(self) -> list[dict[str, Any]]: ...

    async def describe(self) -> dict[str, Any]:
        """Its `capabilities` besides tools, and any `instructions`."""

    async def forward(
        self, method: str, params: dict[str, Any], headers: dict[str, str], progress: Progress
    ) -> dict[str, Any]:
        """`headers` are the user's own."""


class _RpcRequest(Struct):
    method: str
    id: str | int | None = None
    params: dict[str, Any] | None = None


_REQUEST = msgspec.json.Decoder(_RpcRequest)


class McpEndpoint:
    def __init__(
        self, connection: Connection, subject: str, backend: ToolBackend | WholeServer, *, page_size: int | None = None
    ) -> None:
        if not is_publishable(subject):
            raise ValueError(f"{subject!r} is not a NATS subject without wildcards")
        self._connection = connection
        self._subject = subject
        self._backend, self._is_whole = backend, isinstance(backend, WholeServer)
        self._page_size = page_size
        self._requests: Subscription | None = None
        self._cancellations: Subscription | None = None
        self._running: dict[asyncio.Task[None], str | int | None] = {}
        self._member = new_id()
        self._closed = False
        self._aborting = False

    async def start(self) -> None:
        """Joins the queue group, unless it has already, and tells clients to list the tools."""
        if self._closed:
            return
        subscribe = self._connection.subscribe
        self._cancellations = self._cancellations or await subscribe(
            wire.cancel_subject(self._subject), self._on_cancel
        )
        self._requests = self._requests or await subscribe(self._subject, self._on_request, _QUEUE_GROUP)
        self.announce()
        await self._connection.flush()

    def announce(self) -> None:
        self._connection.notify(wire.changed_subject(self._subject), wire.notification("tools/list_changed", {}))

    async def pause(self) -> None:
        """Leaves new requests to the rest of the queue group. Those already on their way are still answered."""
        requests, self._requests = self._requests, None
        if requests:
            with contextlib.suppress(nats.errors.Error, TimeoutError):
                async with asyncio.timeout(2):
                    await (requests.drain() if self._connection.is_connected else requests.unsubscribe())  # type: ignore[no-untyped-call]

    async def close(self, grace_s: float = 0) -> None:
        """Lets running calls finish for so long, then tells their callers that the outcome is unknown."""
        self._closed = True
        await self.pause()
        if self._running and grace_s:
            log.info("mcp_waiting_for_calls", subject=self._subject, count=len(self._running), limit_s=grace_s)
            await asyncio.wait(self._running, timeout=grace_s)
        self._aborting = True
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=2)
        if self._cancellations:
            with contextlib.suppress(nats.errors.Error):
                await self._cancellations.unsubscribe()

    @property
    def _max_result_bytes(self) -> int:
        """The bytes that a result may take."""
        return self._connection.max_payload - _FRAME_BYTES

    async def _on_request(self, message: Msg) -> None:
        try:
            request = decode_json(message.data, _REQUEST)
        except msgspec.DecodeError as error:
            code = wire.INVALID_REQUEST if isinstance(error, msgspec.ValidationError) else wire.PARSE_ERROR
            return self._reply(message, None, RpcError(code, f"not a JSON-RPC request: {error}"))
        if not message.reply or request.method.startswith("notifications/"):
            return None
        if len(self._running) >= _MAX_REQUESTS:
            return self._reply(message, request.id, RpcError(wire.INTERNAL_ERROR, "too busy; the call did not run"))
        task = asyncio.create_task(self._serve(message, request))
        self._running[task] = request.id
        task.add_done_callback(self._running.pop)
        return None

    async def _on_cancel(self, message: Msg) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            params = decode_json(message.data, _REQUEST).params or {}
            if wire.as_object(params.get("_meta")).get(wire.MEMBER) == self._member:
                await self._on_request(message)
            wanted = params.get("requestId")
            for task, request_id in self._running.items():
                if request_id == wanted and wanted is not None:
                    task.cancel()

    async def _serve(self, message: Msg, request: _RpcRequest) -> None:
        outcome: dict[str, Any] | RpcError
        try:
            outcome = await self._dispatch(message, request.method, request.params or {})
        except RpcError as error:
            outcome = error
        except Exception as error:
            log.warning("mcp_request_failed", method=request.method[:100], error=type(error).__name__)
            prefix = "outcome unknown: " if request.method == "tools/call" else ""  # the fault may follow the work
            outcome = RpcError(wire.INTERNAL_ERROR, prefix + describe(error))
        except asyncio.CancelledError:
            if self._aborting:
                self._reply(message, request.id, RpcError(wire.INTERNAL_ERROR, "the server stopped: outcome unknown"))
            raise
        if not self._connection.is_connected:  # the caller waits through the outage, and may not ask again
            await wire.reconnected(self._connection)
            await asyncio.sleep(1)  # for the caller's own reconnect
        self._reply(message, request.id, outcome)

    async def _dispatch(self, message: Msg, method: str, params: dict[str, Any]) -> dict[str, Any]:
        match method:
            case "tools/call":
                return await self._call(message, params)
            case "tools/list":
                return await self._list(params.get("cursor")) | _UNCACHED
            case "server/discover":
                return {"supportedVersions": [wire.VERSION], **await self._describe(), **_UNCACHED}
            case "initialize":
                asked = params.get("protocolVersion")
                version = asked if asked in wire.HANDSHAKE_VERSIONS else wire.HANDSHAKE_VERSIONS[0]
                return {"protocolVersion": version, **await self._describe(), "serverInfo": wire.IMPLEMENTATION}
            case "ping":
                return {}
            case _ if method in _FORWARDED and isinstance(self._backend, WholeServer):
                return await self._perform(message, method, params)
        raise RpcError(wire.METHOD_NOT_FOUND, f"Method not found: {method[:100]}")

    async def _describe(self) -> dict[str, Any]:
        described = await self._backend.describe() if isinstance(self._backend, WholeServer) else {}
        return described | {"capabilities": _CAPABILITIES | described.get("capabilities", {})}

    async def _list(self, cursor: Any) -> dict[str, Any]:
        """A cursor is the last name on its page, so it holds for any member of the group and through changes."""
        if not isinstance(cursor, str | None):
            raise RpcError(wire.INVALID_PARAMS, "Invalid cursor")
        tools = sorted(await self._backend.list_tools(), key=lambda tool: tool["name"])
        rest = [tool for tool in tools if tool["name"] > (cursor or "")]
        if not rest:
            return {"tools": []}
        page = fit_page(rest[: self._page_size], self._max_result_bytes)
        if not page:
            log.warning("tool_left_out", tool_name=rest[0]["name"], error="too large for one NATS message")
        last = (page or rest[:1])[-1]
        return {"tools": page} if last is rest[-1] else {"tools": page, "nextCursor": last["name"]}

    async def _call(self, message: Msg, params: dict[str, Any]) -> dict[str, Any]:
        name, arguments = params.get("name"), params.get("arguments") or {}
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise RpcError(wire.INVALID_PARAMS, "tools/call needs a name, and an object as arguments")
        return await self._perform(message, "tools/call", params | {"arguments": arguments})

    async def _perform(self, message: Msg, method: str, params: dict[str, Any]) -> dict[str, Any]:
        meta, headers = wire.as_object(params.get("_meta")), message.headers or {}
        progress = _Reporter(self._connection, headers.get(wire.NOTIFY_TO), meta.get("progressToken"))
        try:
            if self._is_whole:
                own = {name: text for name, text in headers.items() if HEADER_NAME.fullmatch(name)}
                result = await cast(WholeServer, self._backend).forward(method, params, own, progress)
            else:
                result = await cast(ToolBackend, self._backend).call_tool(
                    params["name"], params["arguments"], meta, progress
                )
        finally:
            progress.stop()
        if result.get("resultType") in ("input_required", "task"):  # its next step is for this process's server
            result["_meta"] = wire.as_object(result.get("_meta")) | {wire.MEMBER: self._member}
        limit = self._max_result_bytes
        return result if size_of(result) <= limit else _fit(method, result, limit)

    def _reply(self, message: Msg, request_id: str | int | None, outcome: dict[str, Any] | RpcError) -> None:
        body: dict[str, Any]
        if isinstance(outcome, RpcError):
            fits = outcome.data is not None and size_of(outcome.data) < self._connection.max_payload // 2
            body = {
                "error": {"code": outcome.code, "message": outcome.message} | ({"data": outcome.data} if fits else {})
            }
        else:
            body = {"result": {"resultType": "complete", **outcome}}
        try:
            if message.reply:
                self._connection.publish(
                    message.reply, msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, **body})
                )
        except NotSent as error:
            log.warning("mcp_answer_not_sent", error=str(error))


class _Reporter:
    """Sends one call's progress, from any thread, until it is stopped."""

    def __init__(self, connection: Connection, subject: str | None, token: Any) -> None:
        self._connection = connection
        self._subject = subject if token is not None else None
        self._token = token
        self._steps = itertools.count(1)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    def __call__(self, message: str = "", *, progress: float | None = None, total: float | None = None) -> None:
        subject = self._subject
        if not subject or not is_publishable(subject):
            return
        params = {"progressToken": self._token, "progress": next(self._steps) if progress is None else progress}
        params |= {key: value for key, value in (("total", total), ("message", message)) if value}
        data = wire.notification("progress", plain(params))
        if threading.get_ident() == self._thread:
            self._connection.notify(subject, data)
        else:
            self._loop.call_soon_threadsafe(self._connection.notify, subject, data)

    def stop(self) -> None:
        self._subject = None


def size_of(value: Any) -> int:
    return len(msgspec.json.encode(value))


def _fit(method: str, result: dict[str, Any], limit: int) -> dict[str, Any]:
    if method == "tasks/get" and isinstance(final := result.get("result"), dict):
        return result | {"result": fit_result(final, limit - size_of(result | {"result": None}))}
    if method == "resources/list" and isinstance(listed := result.get("resources"), list):
        return result | {"resources": fit_page(listed, limit - size_of(result | {"resources": []}))}
    if method == "resources/read":
        return fit_result(wire.as_tool_result(result), limit)
    if method == "tools/call":
        return fit_result(result, limit)
    raise RpcError(wire.INVALID_REQUEST, "the answer is too large for one NATS message")


def fit_result(result: dict[str, Any], limit: int) -> dict[str, Any]:
    """The result in at most `limit` bytes: without repeated data, then without its largest images, then cut."""
    read = read_result(result)
    content, given = list(read.content), wire.as_object(result.get("_meta"))
    kept = {key: given[key] for key in (wire.USAGE, wire.ACTIVATE_TOOLS) if key in given}
    kept = {key: value for key, value in kept.items() if size_of(value) <= limit // 8}

    def written() -> dict[str, Any]:
        smaller = write_result(ToolResult(content, read.is_error, terminate=read.terminate))
        return smaller | {"_meta": smaller.get("_meta", {}) | kept | {wire.CUT: True}}

    images = sorted(
        [part for part in content if isinstance(part, Image | File) and part.url], key=lambda one: len(one.url)
    )
    excess = size_of(written()) - limit
    while images and excess > 0:
        image = images.pop()
        content[content.index(image)] = note = _left_out(image)
        excess -= len(image.url) - size_of(note) - 20
    if size_of(written()) <= limit:
        return written()
    text = "\n".join([_left_out(part).text if isinstance(part, Image) else part.text for part in content])
    keep = len(text)
    while keep and (size := size_of(written())) > limit:
        keep = int(keep * limit / size * 0.95)
        content = [Text(cut(text, keep))]
    return written()


def fit_page(tools: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """As many of the first tools as fit."""
    for count, tool in enumerate(tools):
        if (limit := limit - size_of(tool) - 1) < 0:
            return tools[:count]
    return tools


def _left_out(part: Image | File) -> Text:
    what = f"The file {part.filename!r}" if isinstance(part, File) else "An image"
    return Text(f"[{what} of about {len(part.url) * 3 // 4} bytes was left out: too large for one NATS message.]")
