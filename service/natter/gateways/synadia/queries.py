"""Puts a call that needs approval to the caller as a query."""

import asyncio
import uuid

import msgspec
from nats.aio.msg import Msg

from natter.agent.events import ToolApprovalRequested
from natter.agent.text import new_id
from natter.bus.connection import Connection
from natter.gateways.synadia.chunks import Chunks
from natter.gateways.synadia.request import read_answer

_YES = frozenset({"y", "yes", "ok", "approve", "allow"})
_NO = frozenset({"n", "no", ""})
_MAX_REASON_CHARS = 500
_LOOK_EVERY_S = 0.2


async def ask_caller(connection: Connection, chunks: Chunks, call: ToolApprovalRequested) -> dict[str, object]:
    """Returns the `approve` command that the answer stands for. Anything but a plain yes is a no."""
    question = f"Allow {call.tool_name} with {msgspec.json.encode(call.arguments).decode()}? (yes/no)"
    answer = await _ask(connection, chunks, question)
    word = answer.strip().rstrip(".!").casefold()
    reason = None if word in _YES | _NO else f"the user answered: {answer[:_MAX_REASON_CHARS]}"
    return {"type": "approve", "call_id": call.call_id, "approved": word in _YES, "reason": reason}


async def _ask(connection: Connection, chunks: Chunks, question: str) -> str:
    """Asks again after a reconnect, which may have cost the query or its answer. The first answer counts."""
    answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def on_answer(message: Msg) -> None:
        if not answer.done():
            answer.set_result(read_answer(message.data))

    # Not under the service's own inbox, in which no caller should be allowed to publish.
    inbox, asked_on = f"_INBOX.queries.{new_id()}", None
    subscription = await connection.subscribe(f"{inbox}.*", on_answer)
    try:
        while not answer.done():
            number = connection.number
            if number != asked_on and chunks.query(str(uuid.uuid4()), f"{inbox}.{number}", question):
                asked_on = number
            await asyncio.wait([answer], timeout=_LOOK_EVERY_S)
        return answer.result()
    finally:
        await connection.unsubscribe(subscription)
