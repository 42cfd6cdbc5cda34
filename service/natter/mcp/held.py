"""Before 2026-07-28, a server asks the user with a request of its own while the call stays open.

The bridge holds such a call, and gives its caller the question in the newer form.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import structlog

from natter.agent.text import new_id
from natter.agent.tool import Progress
from natter.mcp import wire
from natter.mcp.wire import RpcError, as_object

log = structlog.get_logger()

MAX_HELD = 1000
HOLD_S = 24 * 3600
_AMBIGUOUS_S = 20  # less than a server waits for its answer, so a call that ends meanwhile is not the one that asked
_CANCELLED_S = 30  # for so long, a server that has ignored a cancellation may still ask
_RELATED_TASK = f"{wire.RESERVED_META}related-task"


@dataclass
class Caller:
    """Who a request is for. A held call keeps its own, and each later step brings it up to date."""

    owner: tuple[object, object]
    """The sender and the thread."""
    headers: dict[str, str]
    progress: Progress
    call_id: str = field(default_factory=new_id)


@dataclass(eq=False)
class Call:
    id: str
    caller: Caller
    name: str
    is_task: bool = False
    request: "asyncio.Future[dict[str, Any]] | None" = None
    questions: "dict[str, tuple[dict[str, Any], asyncio.Future[dict[str, Any]]]]" = field(default_factory=dict)
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    expiry: asyncio.TimerHandle | None = None

    @property
    def input_requests(self) -> dict[str, Any]:
        return {key: {"method": wire.ELICIT, "params": params} for key, (params, _) in self.questions.items()}

    def answer(self, caller: Caller, responses: Any) -> None:
        self.caller.headers, self.caller.progress = caller.headers, caller.progress
        for key, response in as_object(responses).items():
            if (question := self.questions.pop(key, None)) and not question[1].done():
                question[1].set_result(as_object(response))


class HeldCalls:
    """The open calls of one connection, and whose question it is when the server asks."""

    def __init__(self) -> None:
        self._calls: dict[str, Call] = {}
        self._cancelled: dict[str, Call] = {}
        self._keys = map(str, itertools.count())
        self._unplaced = 0
        self._askers: set[str] = set()
        """Tools that have asked without a sign of the call. They take turns, so that their questions can be placed."""
        self._turn = asyncio.Lock()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def find(self, call_id: object, caller: Caller) -> Call | None:
        call = self._calls.get(str(call_id))
        return call if call and call.caller.owner == caller.owner else None

    async def start(self, caller: Caller, name: str, send: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        async with self._turn_of(name):
            call = self._calls[caller.call_id] = Call(caller.call_id, caller, name)
            call.request = asyncio.ensure_future(send())
            return await self._outcome(call)

    async def resume(self, call: Call, caller: Caller, responses: Any) -> dict[str, Any]:
        async with self._turn_of(call.name):
            call.answer(caller, responses)
            return await self._outcome(call)

    def add_task(self, task_id: str, caller: Caller) -> Call:
        """A task's questions name it."""
        call = self._calls[task_id] = Call(task_id, caller, "", is_task=True)
        self.keep(call)
        return call

    def keep(self, call: Call) -> None:
        if call.expiry:
            call.expiry.cancel()
        call.expiry = asyncio.get_running_loop().call_later(HOLD_S, self.drop, call)

    def drop(self, call: Call) -> None:
        self._calls.pop(call.id, None)
        if call.expiry:
            call.expiry.cancel()
        for _, answer in call.questions.values():
            if not answer.done():
                answer.set_result({"action": "cancel"})
        if call.request and not call.request.cancel():
            call.request.cancelled() or call.request.exception()  # taken, so that asyncio does not log it
        elif call.request and not call.is_task:
            self._cancelled[call.id] = call
            asyncio.get_running_loop().call_later(_CANCELLED_S, self._cancelled.pop, call.id, None)

    def close(self) -> None:
        """The requests that somebody waits for end by themselves, with the connection's error."""
        for call in [call for call in self._calls.values() if call.expiry]:
            self.drop(call)

    async def ask(self, params: dict[str, Any]) -> dict[str, Any]:
        """The user's answer to the server's request. Raises `RpcError` if it cannot be put to them."""
        meta = as_object(params.pop("_meta", None))
        named = as_object(meta.get(_RELATED_TASK)).get("taskId") or meta.get(wire.HELD)
        call = await self._named(str(named)) if named else await self._only_candidate()
        if not call or sum(bool(one.questions) for one in self._calls.values()) >= MAX_HELD:
            log.warning("mcp_question_refused", error="too many are open" if call else "its call is not known")
            raise RpcError(wire.INTERNAL_ERROR, "The user could not be asked just now. Try the call again.")
        key, answer = next(self._keys), asyncio.get_running_loop().create_future()
        call.questions[key] = params, answer
        call.asked.set()
        try:
            return dict(await answer)
        finally:
            call.questions.pop(key, None)

    def _turn_of(self, name: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._turn if name in self._askers else contextlib.nullcontext()

    async def _outcome(self, call: Call) -> dict[str, Any]:
        assert call.request
        try:
            while not (call.request.done() or call.questions):
                await until_news(call)
        except BaseException:
            self.drop(call)
            raise
        if call.request.done():
            self.drop(call)
            return call.request.result()
        self.keep(call)
        state = {"requestState": wire.HELD + call.id, "_meta": {wire.HELD: call.id}}
        return {"resultType": "input_required", "inputRequests": call.input_requests, **state}

    async def _named(self, call_id: str) -> Call | None:
        if call_id not in self._calls:
            await asyncio.sleep(0.1)  # a task's first question may follow right on the answer that names the task
        return self._calls.get(call_id)

    async def _only_candidate(self) -> Call | None:
        """On stdio and HTTP+SSE, nothing says which call a request belongs to. It must not go to another user."""
        running = [call for call in self._calls.values() if call.request and not call.is_task and _may_ask(call)]
        candidates = [*([call for call in running if not call.questions] or running), *self._cancelled.values()]
        deadline = time.monotonic() + _AMBIGUOUS_S
        self._unplaced += 1
        try:
            while True:
                candidates = [call for call in candidates if _may_ask(call)]
                live = [call for call in candidates if call.id in self._calls]
                if live and len({call.caller.owner for call in candidates}) == 1:
                    call = max(reversed(live), key=lambda call: (not call.questions, call.name in self._askers))
                    self._askers.add(call.name)
                    return call
                if self._unplaced >= len(live) == len(candidates):  # each of them waits for an answer
                    self._askers |= {call.name for call in live}
                    deadline = min(deadline, time.monotonic() + 0.1)  # once the other questions have seen that too
                if not live or time.monotonic() > deadline:
                    return None
                await asyncio.sleep(0.02)
        finally:
            self._unplaced -= 1


def _may_ask(call: Call) -> bool:
    return bool(call.request and (not call.request.done() or call.request.cancelled()))


async def until_news(call: Call, timeout_s: float | None = None) -> None:
    """Until the call's request ends, or the server asks something."""
    assert call.request
    call.asked.clear()
    asked = asyncio.ensure_future(call.asked.wait())
    try:
        await asyncio.wait([call.request, asked], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    finally:
        asked.cancel()
