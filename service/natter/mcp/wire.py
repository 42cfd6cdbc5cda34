"""JSON-RPC on a NATS subject: the names and shapes that both ends of MCP share, and the client that sends requests."""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Callable
from typing import Any

import msgspec
import nats.errors
from msgspec import Raw, Struct
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from natter.agent.errors import BusError, NatterError, NotSent
from natter.agent.text import cut, decode_json, new_id, parse_json
from natter.agent.tool import ToolContext
from natter.bus.connection import Connection
from natter.bus.links import NO_LINKS, Links
from natter.mcp.credentials import hide, secrets_in
from natter.protocol import msghandler
from natter.version import __version__

VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
IMPLEMENTATION = {"name": "natter", "version": __version__}

NOTIFY_TO = "Mcp-Notify-To"
RESERVED_META = "io.modelcontextprotocol/"
SENDER_ID = "natter/senderId"
THREAD_ID = "natter/threadId"
CALL_ID = "natter/callId"
DEFERRED = "natter/deferred"
TIMEOUT = "natter/timeoutSeconds"
IDEMPOTENCY_KEY = "natter/idempotencyKey"
DETAILS = "natter/details"
TERMINATE = "natter/terminate"
ACTIVATE_TOOLS = "natter/activateTools"
USAGE = "natter/usage"
MEMBER = "natter/member"
HELD = "natter/held"
CUT = "natter/cut"
TASKS = f"{RESERVED_META}tasks"
ELICIT = "elicitation/create"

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

_HANDSHAKE_S = 10
_PING_S = 5
_MAX_HANDSHAKES = 3  # for one request; each may reach another member of a queue group
_STATELESS_META = {
    f"{RESERVED_META}protocolVersion": VERSION,
    f"{RESERVED_META}clientCapabilities": {"elicitation": {"form": {}, "url": {}}, "extensions": {TASKS: {}}},
    f"{RESERVED_META}clientInfo": IMPLEMENTATION,
}
_PURPOSES = {"tools/list": "mcp_tools_list", "tools/call": "mcp_tool_call"}
_INPUT_REQUESTS = (ELICIT, "sampling/createMessage", "roots/list")
_NOT_INITIALIZED = re.compile(
    r"^((bad request: )?(mcp )?(server|session|connection|client) (is |has |was )?)?not (yet |been )*initiali[sz]ed"
    r"|request before (server )?initiali[sz]ation|during session initiali[sz]ation|\binitialize\W+(first|required)",
    re.IGNORECASE,
)
# A string need not end, or a broken one would be scanned again from each quote in it.
_STRING_OR_NON_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')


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
    """Reaches every member of the queue group, so it also carries the requests that are for one of them."""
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


def as_tool_result(resource: Any) -> dict[str, Any]:
    """The result of `resources/read` in the shape of a tool's."""
    contents = as_object(resource).get("contents")
    return {
        "content": [{"type": "resource", "resource": one} for one in (contents if isinstance(contents, list) else ())]
    }


async def reconnected(connection: Connection) -> bool:
    """Waits out an outage of NATS, and says whether it ended in time."""
    deadline = time.monotonic() + _OUTAGE_S
    while not (connection.is_connected or connection.client.is_closed) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return connection.is_connected


class _Response(Struct):
    result: Raw = Raw()
    error: Any = None
    method: Any = None


class _ProgressParams(Struct, rename="camel"):
    progress_token: str
    progress: float | None = None
    total: float | None = None
    message: str | None = None


class _ProgressNotification(Struct):
    params: _ProgressParams


_RESPONSE = msgspec.json.Decoder(_Response)
_PROGRESS = msgspec.json.Decoder(_ProgressNotification, strict=False)


class RpcClient:
    """Requests to one server, with progress, cancellation and the handshake of older servers."""

    def __init__(self, connection: Connection, subject: str, *, enveloped: bool, links: Links = NO_LINKS) -> None:
        self._connection = connection
        self._subject = subject
        self._enveloped, self._links = enveloped, links
        # A cancellation reaches every member of the queue group, so IDs are unique among all clients.
        self._ids = map(f"{new_id()}-{{}}".format, itertools.count())
        self._meta: dict[str, Any] = _STATELESS_META
        self.hello: dict[str, Any] = {}
        """What the server said in its handshake, if it has one."""
        self._handshakes = 0
        self._handshaking = asyncio.Lock()
        self._headers: dict[str, str] = {}
        self._listeners: dict[str, ToolContext] = {}
        self._subscriptions: list[Subscription] = []

    async def listen(self, changed: Callable[[], None]) -> None:
        """Subscribes, once, to the server's list changes and to the progress of all calls."""
        if self._subscriptions:
            return

        async def on_changed(_: Msg) -> None:
            changed()

        inbox = self._headers[NOTIFY_TO] = self._connection.client.new_inbox()
        for subject, handler in ((changed_subject(self._subject), on_changed), (inbox, self._on_progress)):
            self._subscriptions.append(await self._connection.subscribe(subject, handler))

    async def aclose(self) -> None:
        while self._subscriptions:
            with contextlib.suppress(nats.errors.Error):
                await self._subscriptions.pop().unsubscribe()

    async def request(
        self,
        method: str,
        params: dict[str, Any],
        meta: dict[str, Any] | None = None,
        *,
        call: ToolContext | None = None,
        repeatable: bool = True,
    ) -> bytes:
        """The JSON of the result, or `RpcError`, `NotSent` or `NoAnswer`. The caller sets the deadline.

        A request that is not `repeatable` waits through an outage of NATS, as its answer is the only one there is.
        """
        retries = _MAX_HANDSHAKES
        while True:
            handshakes, request_id = self._handshakes, next(self._ids)
            full_meta = self._meta | (meta or {})
            if call:
                full_meta["progressToken"] = request_id
                self._listeners[request_id] = call
            try:
                return await self._exchange(request_id, method, params | {"_meta": full_meta}, repeatable)
            except RpcError as error:
                # Servers word the demand in many ways. Listing does no harm, so there any refusal may be one.
                demanded = demands_handshake(error) or (method == "tools/list" and "cursor" not in params)
                if not (retries and demanded and await self._negotiate(handshakes)):
                    raise
                retries -= 1
                if call:
                    await call.go_ahead()
            finally:
                self._listeners.pop(request_id, None)

    async def has_member(self, member: str) -> bool:
        """Whether this member of the queue group is there to take the requests that name it."""
        try:
            async with asyncio.timeout(_PING_S):
                await self.request("ping", {}, {MEMBER: member})
        except (BusError, TimeoutError):
            return not self._connection.is_connected
        return True

    async def _exchange(self, request_id: str, method: str, params: dict[str, Any], repeatable: bool) -> bytes:
        data = msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
        call = self._listeners.get(request_id)
        subject = cancel_subject(self._subject) if MEMBER in params.get("_meta", ()) else self._subject

        async def send(body: bytes | msghandler.Payload) -> Msg:
            if call and not isinstance(body, bytes) and body.link:
                await call.go_ahead()  # the upload took time
            return await self._connection.request(
                subject,
                self._wrap(body, method, self._subject),
                timeout_s=None,
                headers={**call._headers, **self._headers} if call else None,
                survive_disconnect=not repeatable,
            )

        try:
            answer = await (self._links.request("payload", data, send) if self._enveloped else send(data))
        except asyncio.CancelledError:
            if method != "initialize":  # which the specification forbids to cancel
                self._notify(cancel_subject(self._subject), "cancelled", {"requestId": request_id})
            raise
        return await self._result_of(answer, secrets_in(call._headers) if call and call._headers else [])

    async def _negotiate(self, handshakes: int) -> bool:
        """Shakes hands, unless that has been done since `handshakes`. Says whether a request may now fare better."""
        async with self._handshaking:
            if handshakes != self._handshakes:
                return True
            params = {
                "protocolVersion": HANDSHAKE_VERSIONS[0],
                "capabilities": {},
                "clientInfo": IMPLEMENTATION,
            }
            try:
                async with asyncio.timeout(_HANDSHAKE_S):
                    hello = await self._exchange(next(self._ids), "initialize", params, repeatable=True)
            except RpcError:
                if self._meta:
                    return False
                self._meta, self.hello = _STATELESS_META, {}  # the server has been replaced by one without a handshake
            except (BusError, TimeoutError):
                return False
            else:
                self._notify(self._subject, "initialized", {})
                self._meta, self.hello = {}, as_object(parse_json(hello))
            self._handshakes += 1
            return True

    def _notify(self, subject: str, name: str, params: dict[str, Any]) -> None:
        # With a reply subject, since simple servers answer everything and fail where there is none.
        data = self._wrap(notification(name, params), f"notifications/{name}", subject)
        with contextlib.suppress(NotSent):
            self._connection.publish(subject, data, reply=self._headers.get(NOTIFY_TO, ""))

    def _wrap(self, data: bytes | msghandler.Payload, method: str, subject: str) -> bytes:
        if isinstance(data, bytes):
            if not self._enveloped:
                return data
            data = msghandler.Payload.of("payload", "dictionary", data)
        purpose = _PURPOSES.get(method) or f"mcp_{method.replace('/', '_')}"
        return msghandler.encode([data], send_to=subject, purpose=purpose)

    async def _unwrap(self, data: bytes, links: Links = NO_LINKS) -> bytes:
        return await links.read(msghandler.decode(data).first()) if self._enveloped and b'"payloads"' in data else data

    async def _result_of(self, answer: Msg, secrets: list[bytes]) -> bytes:
        if answer.headers and (failure := answer.headers.get("Nats-Service-Error")):
            raise RpcError(None, hide(failure.encode(), secrets).decode())
        try:
            response = _read_response(hide(await self._unwrap(answer.data, self._links), secrets))
        except (ValueError, msgspec.DecodeError) as error:
            raise UnreadableAnswer(f"its answer cannot be read: {error}") from None
        if isinstance(problem := response.error, dict):
            raise RpcError(problem.get("code"), str(problem.get("message") or "no reason given"), problem.get("data"))
        if problem:
            raise RpcError(None, str(problem))
        if response.method in _INPUT_REQUESTS:  # before 2026-07-28, servers asked with requests of their own
            raise RpcError(MISSING_CAPABILITY, f"it sent the request {response.method}")
        if response.method and not response.result:  # such as progress, so the call may well go on
            raise UnreadableAnswer(f"it sent {str(response.method)[:100]} in place of an answer")
        if not response.result:
            raise UnreadableAnswer("its answer has neither a result nor an error")
        return bytes(response.result)

    async def _on_progress(self, message: Msg) -> None:
        try:
            params = decode_json(await self._unwrap(message.data), _PROGRESS).params
        except (ValueError, msgspec.DecodeError):
            return
        if call := self._listeners.get(params.progress_token):
            text = hide((params.message or "").encode(), secrets_in(call._headers)).decode()
            call.progress(text[:2000], progress=params.progress, total=params.total)


def _read_response(data: bytes) -> _Response:
    """Python's `json` writes `NaN` and `Infinity` bare. They are read as strings, so as not to lose the rest."""
    try:
        return decode_json(data, _RESPONSE)
    except msgspec.DecodeError:
        quoted = _STRING_OR_NON_FINITE.sub(lambda found: b'"%s"' % found[1] if found[1] else found[0], data)
        return decode_json(quoted, _RESPONSE)


def demands_handshake(error: RpcError) -> bool:
    """Whether the request was turned away at the door. A tool's own "database not initialized" must not pass."""
    if error.code == UNSUPPORTED_VERSION or (error.code == INVALID_PARAMS and error.data == ""):
        return True  # the second is all that the official Python SDK 1.x says
    if error.code in (NOT_INITIALIZED, INVALID_REQUEST):
        return "initiali" in error.message.lower()
    return error.code != INTERNAL_ERROR and bool(_NOT_INITIALIZED.search(error.message))
