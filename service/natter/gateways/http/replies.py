"""Sends an input, and turns what comes of it into a response."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from litestar import MediaType, Response
from litestar.openapi import ResponseSpec
from msgspec import Struct

from natter.agent.errors import AgentError, NoAnswer
from natter.agent.events import Reply, ToolApprovalRequested, ToolCallWaiting
from natter.client.client import Client
from natter.client.feed import Update
from natter.gateways.http.errors import status_of
from natter.gateways.http.gateway import Caller, Interrupted
from natter.gateways.http.sse import EventStream, frame
from natter.protocol.responses import PendingApproval, WaitingCall

_RECEIPT_S = 5


class Accepted(Struct):
    """The input is stored and has no reply yet. Send it again with this `id` to wait once more."""

    id: str
    thread_id: str | None
    pending_approvals: list[PendingApproval] = []
    waiting_calls: list[WaitingCall] = []


RESPONSES = {
    200: ResponseSpec(Reply, generate_examples=False, description="The reply."),
    202: ResponseSpec(Accepted, generate_examples=False, description="Stored, and not answered yet."),
}


async def answer(caller: Caller, client: Client, body: dict[str, Any]) -> Response[Any]:
    """The reply, or 202 once the run waits for a call or the gateway cannot wait any longer."""
    gateway = caller.gateway
    try:
        async with gateway.hold(caller.user), asyncio.timeout(gateway.settings.reply_timeout_s):
            outcome = await _reply_or_wait(client, body, caller.trace)
    except (TimeoutError, Interrupted):
        outcome = await _stored(client, body, caller.trace)
    if isinstance(outcome, Accepted):
        return Response(outcome, status_code=202)
    assert isinstance(outcome.item, Reply)
    status = status_of(outcome.item.error.code) if outcome.item.error else 200
    return Response(outcome.data, status_code=status, media_type=MediaType.JSON)


async def accept(caller: Caller, client: Client, body: dict[str, Any]) -> Response[Any]:
    """202 as soon as the input is stored, for a client that follows the thread."""
    return Response(await _stored(client, body, caller.trace), status_code=202)


def stream(caller: Caller, client: Client, body: dict[str, Any]) -> EventStream:
    """The run's events and deltas, and then the reply. A refusal is an error response."""

    async def frames() -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(client.stream_json(body, headers=caller.trace)) as updates:
            async for update in updates:
                if isinstance(reply := update.item, Reply) and reply.kind == "refusal" and reply.error:
                    raise AgentError(reply.error.code, reply.error.message)
                yield frame(update.data, update.cursor)

    return EventStream(caller, frames())


async def _reply_or_wait(client: Client, body: dict[str, Any], trace: dict[str, str]) -> Update | Accepted:
    if body.get("type") not in (None, "continue"):  # no run answers it
        return await client.ask_json(body, headers=trace)
    async with contextlib.aclosing(client.stream_json(body, headers=trace)) as updates:
        async for update in updates:
            if isinstance(update.item, ToolApprovalRequested | ToolCallWaiting):
                state = await client.state()
                if state.pending_approvals or state.waiting_calls:
                    return Accepted(body["id"], client.thread_id, state.pending_approvals, state.waiting_calls)
    return update


async def _stored(client: Client, body: dict[str, Any], trace: dict[str, str]) -> Accepted:
    """The wait may have ended before NATS had the input. A receipt for a copy proves that it has."""
    try:
        async with asyncio.timeout(_RECEIPT_S):
            return Accepted(await client.send_json(body, headers=trace), client.thread_id)
    except TimeoutError:
        raise NoAnswer("NATS gave no receipt for an input") from None
