"""One connection of the bridge to its server. Whatever version that speaks, callers see MCP 2026-07-28."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, cast

import mcp_types
from mcp import Client
from mcp.client.extension import advertise
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import TypeAdapter

from natter.mcp import wire
from natter.mcp.client import MAX_PAGES, MAX_TOOLS
from natter.mcp.held import Call, Caller, HeldCalls, until_news
from natter.mcp.transports import OUTPUT_SCHEMA, HttpFailure, Transport, calling_for, http_failures, watched
from natter.mcp.wire import RpcError, as_object

LIST_S = 30
_QUESTION_S = 2  # for a task that needs input to send its question
_MAY_ASK = ("tools/call", "resources/read", "prompts/get")
_JSON: TypeAdapter[Any] = TypeAdapter(dict[str, Any])


class _Request(mcp_types.Request[dict[str, Any], str]):
    pass


class _TaskRequest(_Request):
    name_param: ClassVar[str] = "taskId"


async def _ignore(_: object) -> None:
    pass


class Upstream:
    """Enter `client` to connect. `on_end` is called when the server hangs up."""

    def __init__(
        self,
        transport: Transport,
        mode: str,
        on_end: Callable[[], None],
        on_message: Callable[[Any], Awaitable[None]] = _ignore,
    ) -> None:
        self.held = HeldCalls()
        self.client = Client(
            cast(Any, watched(transport, on_end)),
            mode=mode,
            client_info=mcp_types.Implementation(**wire.IMPLEMENTATION),  # type: ignore[arg-type]
            message_handler=on_message,  # type: ignore[arg-type]
            elicitation_callback=self._on_question,
            extensions=[advertise(wire.TASKS)],
            cache=None,
            validate_tool_results=False,
        )
        self._task_tools: set[str] = set()

    @property
    def is_older(self) -> bool:
        return self.client.protocol_version in wire.HANDSHAKE_VERSIONS

    def describe(self) -> dict[str, Any]:
        has = self.client.server_capabilities
        kinds: dict[str, Any] = {kind: {} for kind in ("resources", "prompts") if getattr(has, kind) is not None}
        instructions = {"instructions": text} if (text := self.client.instructions) else {}
        return {"capabilities": kinds | {"extensions": {wire.TASKS: {}}}, **instructions}

    async def list_tools(self) -> list[dict[str, Any]]:
        tools: dict[str, dict[str, Any]] = {}
        cursors: list[str | None] = [None]
        async with asyncio.timeout(LIST_S):
            while len(cursors) <= MAX_PAGES and len(tools) < MAX_TOOLS:
                page = await self._tool_page(cursors[-1])
                tools |= {one.name: one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in page.tools}
                if page.next_cursor in cursors:
                    break
                cursors.append(page.next_cursor)
        needs = {name: as_object(tool.pop("execution", None)).get("taskSupport") for name, tool in tools.items()}
        self._task_tools = {name for name, need in needs.items() if need == "required" and self.is_older}
        for tool in tools.values():
            if schema := tool.get("_meta", {}).pop(OUTPUT_SCHEMA, None):
                tool["outputSchema"] = schema
        return list(tools.values())

    async def _tool_page(self, cursor: str | None) -> mcp_types.ListToolsResult:
        """A server with only resources or prompts is asked too, as its answer shows that it is there."""
        try:
            with http_failures():
                return await self.client.session.list_tools(params=mcp_types.PaginatedRequestParams(cursor=cursor))
        except (MCPError, HttpFailure) as error:
            answer = error if isinstance(error, MCPError) else error.answer
            if self.client.server_capabilities.tools is None and answer and answer.code == wire.METHOD_NOT_FOUND:
                return mcp_types.ListToolsResult(tools=[])
            raise

    async def request(self, method: str, params: dict[str, Any], caller: Caller) -> dict[str, Any]:
        """Raises `HttpFailure`, the SDK's `MCPError`, or a `ValueError` for an answer that is not MCP."""
        if str(state := params.get("requestState")).startswith(wire.HELD):
            if call := self.held.find(str(state).removeprefix(wire.HELD), caller):
                return await self.held.resume(call, caller, params.get("inputResponses"))
            return wire.error_result("The tool server's connection ended while its question was open: outcome unknown.")
        if not self.is_older:
            return await self._send(method, params, caller)
        if method.startswith("tasks/"):
            return await self._about_task(method, params, caller)
        if method == "tools/call" and params["name"] in self._task_tools:
            task = as_object((await self._send(method, params | {"task": {}}, caller)).get("task"))
            self.held.add_task(str(task.get("taskId")), caller)
            return _newer(task) | {"resultType": "task"}
        if method in _MAY_ASK:
            send = functools.partial(self._send, method, params, caller)
            return await self.held.start(caller, str(params.get("name", method)), send)
        return await self._send(method, params, caller)

    async def _about_task(self, method: str, params: dict[str, Any], caller: Caller) -> dict[str, Any]:
        """In 2025-11-25 the result, and with it any question, comes by `tasks/result`, which blocks."""
        named = {"taskId": str(params.get("taskId"))}
        call = self.held.find(named["taskId"], caller)
        if method == "tasks/cancel":
            if call:
                self.held.drop(call)
            return await self._send(method, named, caller) if not call or call.is_task else {}
        if call:
            call.answer(caller, params.get("inputResponses"))
            self.held.keep(call)
        if method == "tasks/update":
            return {}
        task = _newer(await self._send(method, named, caller))
        if task.get("status") == "input_required":
            return task | await self._questions(call or self.held.add_task(named["taskId"], caller))
        if task.get("status") == "working":
            return task
        if call:
            self.held.drop(call)
        if task.get("status") == "cancelled":
            return task
        try:
            return task | {"status": "completed", "result": await self._send("tasks/result", named, caller)}
        except MCPError as error:
            if isinstance(error, ConnectionClosedError):
                raise
            return task | {"status": "failed", "error": {"code": error.code, "message": error.message}}

    async def _questions(self, call: Call) -> dict[str, Any]:
        if not call.request or call.request.done():
            call.request = asyncio.ensure_future(self._send("tasks/result", {"taskId": call.id}, call.caller))
        if not call.questions:
            await until_news(call, _QUESTION_S)
        return {"inputRequests": call.input_requests} if call.questions else {"status": "working"}

    async def _send(self, method: str, params: dict[str, Any], caller: Caller) -> dict[str, Any]:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            caller.progress(message or "", progress=progress, total=total)

        request = (_TaskRequest if method.startswith("tasks/") else _Request)(method=method, params=params)
        with calling_for(caller), http_failures():
            reports = on_progress if method == "tools/call" else None
            return dict(await self.client.session.send_request(request, _JSON, progress_callback=reports))

    async def _on_question(self, context: object, params: Any) -> mcp_types.ElicitResult | mcp_types.ErrorData:
        try:
            answer = await self.held.ask(params.model_dump(mode="json", by_alias=True, exclude_none=True))
        except RpcError as error:
            return mcp_types.ErrorData(code=error.code, message=error.message)
        return mcp_types.ElicitResult.model_validate(answer)


def _newer(task: dict[str, Any]) -> dict[str, Any]:
    """The same task in the extension's names."""
    names = {"ttl": "ttlMs", "pollInterval": "pollIntervalMs"}
    return {names.get(key, key): value for key, value in task.items()}
