"""A request that takes several round trips: the server asks the user something first, or answers with a task."""

import asyncio
import contextlib
from typing import Any, Protocol
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError, ToolError
from natter.agent.messages import Text
from natter.agent.questions import Continuation, Question, Resumption
from natter.agent.text import cut
from natter.agent.tool import ToolResult
from natter.mcp import wire
from natter.mcp.results import NEEDS_INPUT
from natter.mcp.wire import RpcError, as_object
from natter.tools.schema import ArgumentSchema

MAX_QUESTIONS = 20
MAX_STATE_BYTES = 128 << 10
_MAX_MESSAGE_CHARS = 8000
_POLL_S, _MIN_POLL_S, _MAX_POLL_S = 5, 0.5, 3600
_FIRST_PAUSE_S, _LAST_PAUSE_S = 0.05, 2


class Send(Protocol):
    async def __call__(self, method: str, params: dict[str, Any], member: str | None) -> Any:
        """The result of one request. `member` is the one of the queue group that should get it, if it still lives."""


class _State(Struct, omit_defaults=True):
    """What is stored between two steps."""

    request_state: str | None = None
    task_id: str | None = None
    poll_s: float | None = None
    member: str | None = None
    held: str | None = None
    """The name under which a bridge holds the call open."""
    asked: int = 0
    unasked: dict[str, dict[str, Any]] = {}
    """The server's open requests by their keys. The user has been shown the first."""
    answers: dict[str, Any] = {}
    """Those that the server does not have yet."""
    answered: list[str] = []
    """The keys that a task may go on listing for a while."""
    is_retry: bool = False
    """The server named links in an error, as in 2025-11-25, and takes no answers."""


class Steps:
    """Takes one request as far as it can go now."""

    def __init__(self, send: Send, server: str, method: str, params: dict[str, Any], resumption: Resumption | None):
        self._send, self._server, self._method, self._params = send, server, method, params
        self._resumption = resumption
        self._state = msgspec.convert(resumption.state, _State) if resumption else _State()

    async def take(self) -> Any:
        """The request's result, or a `ToolResult` that waits. Raises `ToolError`, `RpcError` or `BusError`."""
        state, resumption = self._state, self._resumption
        if resumption and resumption.abandoned:
            return await self._abandon()
        if resumption and (answer := resumption.answer):
            if state.is_retry and answer.action != "accept":
                raise ToolError("The user did not open the link that the tool needs, so the call was not completed.")
            key = next(iter(state.unasked))
            state.answers[key] = msgspec.to_builtins(answer)
            del state.unasked[key]
        pause_s = _FIRST_PAUSE_S
        while not state.unasked:
            if state.task_id:
                return await self._poll()
            result = await self._request()
            if (kind := as_object(result).get("resultType")) not in ("input_required", "task"):
                return result
            meta = {key: value for key, value in as_object(result.get("_meta")).items() if isinstance(value, str)}
            state.member, state.held = meta.get(wire.MEMBER), meta.get(wire.HELD)
            if kind == "task":
                return await self._begin_task(result)
            state.request_state, state.unasked = result.get("requestState"), _requests_in(result)
            if not isinstance(state.request_state, str | None):
                raise ToolError("The tool's `requestState` is not a string, so the call was not completed.")
            if not state.unasked:
                if state.request_state is None:
                    raise ToolError(NEEDS_INPUT)
                await asyncio.sleep(pause_s)  # the server is not ready, and the call's timeout ends this
                pause_s = min(pause_s * 2, _LAST_PAUSE_S)
        return self._ask()

    async def _request(self) -> Any:
        state, params = self._state, dict(self._params)
        if state.request_state is not None:
            params["requestState"] = state.request_state
        if state.answers and not state.is_retry:
            params["inputResponses"] = state.answers
        state.answers, state.is_retry = {}, False
        try:
            return await self._send(self._method, params, state.member)
        except RpcError as error:
            links = as_object(error.data).get("elicitations")
            if error.code != wire.URL_ELICITATION_REQUIRED or not (links and isinstance(links, list)):
                raise
            state.is_retry = True
            requests = {str(index): {"method": wire.ELICIT, "params": link} for index, link in enumerate(links)}
            return {"resultType": "input_required", "inputRequests": requests}

    async def _begin_task(self, task: dict[str, Any]) -> Any:
        if not (isinstance(task_id := task.get("taskId"), str) and task_id):
            raise ToolError("The tool started a task, but did not name it: outcome unknown.")
        self._state.task_id, self._state.request_state, self._state.poll_s = task_id, None, _interval(task)
        return self._working(task) if task.get("status", "working") == "working" else await self._poll()

    async def _poll(self) -> Any:
        state, named = self._state, {"taskId": self._state.task_id}
        try:
            if state.answers:
                await self._send("tasks/update", named | {"inputResponses": state.answers}, state.member)
                state.answered, state.answers = [*state.answered, *state.answers], {}
            task = as_object(await self._send("tasks/get", named, state.member))
        except (BusError, RpcError) as error:
            if isinstance(error, RpcError) and error.code != wire.INTERNAL_ERROR:
                raise ToolError(f"The tool server no longer tells of its task ({error}): outcome unknown.") from None
            return self._working({})  # the task may well outlast the outage
        match task.get("status"):
            case "completed":
                return task.get("result")
            case "failed":
                problem = as_object(task.get("error"))
                reason = problem.get("message") or task.get("statusMessage") or "no reason given"
                raise RpcError(problem.get("code"), str(reason), problem.get("data"))
            case "cancelled":
                raise ToolError(f"The tool's task was cancelled. {task.get('statusMessage') or ''}".rstrip())
        interval_s = _interval(task)
        if not state.poll_s or not state.poll_s / 2 < interval_s < state.poll_s * 2:  # a change is journaled
            state.poll_s = interval_s
        state.unasked = {key: params for key, params in _requests_in(task).items() if key not in state.answered}
        return self._ask() if state.unasked else self._working(task)

    async def _abandon(self) -> ToolResult:
        state = self._state
        with contextlib.suppress(BusError, RpcError):
            if name := state.task_id or state.held:
                await self._send("tasks/cancel", {"taskId": name}, state.member)
        return ToolResult([])

    def _ask(self) -> ToolResult:
        state = self._state
        if state.asked + len(state.unasked) > MAX_QUESTIONS:
            raise ToolError(f"The tool has more than {MAX_QUESTIONS} questions, so the call was not completed.")
        state.asked += 1
        # All are read, so that the user answers none in vain.
        first, *_ = [_question(state.asked, self._server, params) for params in state.unasked.values()]
        return self._waiting(f"The user has been asked: {first.message}", first)

    def _working(self, task: dict[str, Any]) -> ToolResult:
        return self._waiting(str(task.get("statusMessage") or "The tool is working on it."), None)

    def _waiting(self, note: str, question: Question | None) -> ToolResult:
        if len(msgspec.json.encode(self._state)) > MAX_STATE_BYTES:
            raise ToolError(f"The tool's questions and state are over {MAX_STATE_BYTES} bytes: outcome unknown.")
        continuation = Continuation(msgspec.to_builtins(self._state), question, self._state.poll_s)
        return ToolResult([Text(note)], waits_for="input" if question else "result", continuation=continuation)


def _interval(task: dict[str, Any]) -> float:
    asked_ms = task.get("pollIntervalMs")
    return min(max(asked_ms / 1000, _MIN_POLL_S), _MAX_POLL_S) if isinstance(asked_ms, int | float) else _POLL_S


def _requests_in(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    requests = {key: as_object(request) for key, request in as_object(result.get("inputRequests")).items()}
    if others := [request.get("method") for request in requests.values() if request.get("method") != wire.ELICIT]:
        raise ToolError(f"{NEEDS_INPUT} It sent the request {cut(str(others[0]), 100)}.")
    return {key: as_object(request.get("params")) for key, request in requests.items()}


def _question(number: int, server: str, params: dict[str, Any]) -> Question:
    message = cut(str(params.get("message") or ""), _MAX_MESSAGE_CHARS)
    try:
        if params.get("mode") == "url":
            return Question(number, server, "url", message, url=_web_address(str(params.get("url"))))
        schema = ArgumentSchema(as_object(params.get("requestedSchema"))).schema
        return Question(number, server, "form", message, schema=schema)
    except ValueError as error:
        raise ToolError(f"The tool's question cannot be shown, so the call was not completed: {error}.") from None


def _web_address(url: str) -> str:
    """Frontends make a link of it, so the likes of `javascript:` must not pass."""
    parts = urlsplit(url)
    if not (url.lower().startswith(("http://", "https://")) and parts.hostname and url.isprintable()):
        raise ValueError("its link is not an http:// or https:// URL")
    if "\\" in parts.netloc:  # a browser would go to another host than the one that is shown
        raise ValueError("its link has a backslash in the host")
    return url
