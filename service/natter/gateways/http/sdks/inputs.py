"""What is new in a frontend's request, and how it reaches the thread."""

import binascii
import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from litestar.types import ASGIApp, Receive, ReceiveMessage, Scope, Send
from msgspec import Meta

from natter.agent.errors import AgentError
from natter.client.client import Client
from natter.gateways.http.errors import HttpError
from natter.gateways.http.gateway import Caller
from natter.gateways.http.sdks.transcript import Attachment, newest_first, revised_id, waits_for_user
from natter.protocol.responses import PendingApproval, SessionState

MAX_BODY_BYTES = 32 << 20
"""These clients send the whole conversation each time, with its files."""
_SMALL_BODY_BYTES = 1 << 20
_HELD_BYTES_PER_USER = 2 * MAX_BODY_BYTES
_HELD_BYTES = 4 * MAX_BODY_BYTES
_INLINE_CHARS = 128 << 10

MessageId = Annotated[str, Meta(min_length=1, max_length=240)]


class NewMessage(NamedTuple):
    """A message of the user's."""

    id: str
    parts: Sequence[str | Attachment]


class Decision(NamedTuple):
    approved: bool
    reason: str | None = None


class Output(NamedTuple):
    """What a frontend's tool gave, or the user's answer to a tool's question."""

    content: Any
    is_error: bool = False


@dataclass(slots=True)
class Inputs:
    """`answers` are by prompt ID. With `replaces`, the last message takes the place of the stored one with its ID."""

    messages: list[NewMessage] = field(default_factory=list)
    answers: dict[str, Decision | Output] = field(default_factory=dict)
    replaces: bool = False
    client_tools: list[dict[str, Any]] | None = None
    metadata: dict[str, Any] | None = None


async def settle(caller: Caller, client: Client, inputs: Inputs, state: SessionState) -> bool:
    """Passes on the answers for which calls still wait. False if there were none."""
    commands: list[dict[str, Any]] = []
    for key, wait in waits_for_user(state).items():
        call_id = wait.call_id
        match inputs.answers.get(key), isinstance(wait, PendingApproval):
            case Decision(approved, reason), True:
                commands.append({"type": "approve", "call_id": call_id, "approved": approved, "reason": reason})
            case Output(content, is_error), False:
                commands.append({"type": "resolve", "call_id": call_id, "content": content, "is_error": is_error})
    for command in commands:
        await _command(caller, client, command, unless=["not_found"])  # another tab was quicker
    return bool(commands)


async def prepare(caller: Caller, client: Client, inputs: Inputs) -> dict[str, Any]:
    """Does all that comes before the last message, and returns that one in the protocol's form."""
    options = {"client_tools": inputs.client_tools, "metadata": inputs.metadata}
    *earlier, last = [
        {"id": one.id, "content": await _content(caller, client, one.parts)} | {k: v for k, v in options.items() if v}
        for one in inputs.messages
    ]
    if inputs.replaces:
        await _rewind(caller, client, inputs.messages[-1].id)
        return last | {"id": revised_id(inputs.messages[-1].id)}
    if inputs.answers:
        await settle(caller, client, inputs, await client.state())
    for message in earlier:
        await client.send_json(message, headers=caller.trace)
    return last


def bounding_bodies(app: ASGIApp) -> ASGIApp:
    """Middleware. A body stays in memory as long as its stream, so the large ones of a route share a budget."""
    held: dict[object, tuple[str, int]] = {}

    async def bounded(scope: Scope, receive: Receive, send: Send) -> None:
        request, size = object(), 0

        async def receive_counted() -> ReceiveMessage:
            nonlocal size
            message = await receive()
            if message["type"] == "http.request" and (size := size + len(message["body"])) > _SMALL_BODY_BYTES:
                held[request] = (user := scope["user"].user.sender_id), size
                own = sum(count for name, count in held.values() if name == user)
                if own > _HELD_BYTES_PER_USER or sum(count for _, count in held.values()) > _HELD_BYTES:
                    raise HttpError("busy", "too many large requests are under way; try again")
            return message

        try:
            await app(scope, receive_counted, send)
        finally:
            held.pop(request, None)

    return bounded


async def _rewind(caller: Caller, client: Client, message_id: str) -> None:
    """Moves the thread's leaf to before the message. What follows it stays in the tree."""
    if (await client.state()).run:
        await _command(caller, client, {"type": "abort"})
    async with contextlib.aclosing(newest_first(client)) as older:
        found = await anext((record async for record in older if record.message_id and record.id == message_id), None)
    if found:  # one that was refused is not there
        parent = found.parent_id
        await _command(caller, client, {"type": "navigate", "entry_id": parent} if parent else {"type": "reset"})


async def _command(caller: Caller, client: Client, command: dict[str, Any], unless: Collection[str] = ()) -> None:
    reply = (await client.ask_json(command, headers=caller.trace)).item
    if (error := getattr(reply, "error", None)) and error.code not in unless:
        raise AgentError(error.code, error.message)


async def _content(caller: Caller, client: Client, parts: Sequence[str | Attachment]) -> list[dict[str, Any]]:
    """Files travel in the message while they are small, and through the Object Store beyond that."""
    content: list[dict[str, Any]] = []
    room = _INLINE_CHARS
    for part in parts:
        if isinstance(part, str):
            content += [{"type": "text", "text": part}] if part else []
        elif part.url.startswith("data:") and len(part.url) > room:
            name, _ = await caller.gateway.uploads.store(client, _decoded(part.url))
            content.append({"type": "object", "name": name} | ({"filename": part.filename} if part.filename else {}))
        elif part.media_type.lower().startswith("image"):
            room -= len(part.url)
            content.append({"type": "image_url", "image_url": {"url": part.url}})
        else:
            room -= len(part.url)
            content.append({"type": "file", "file": {"filename": part.filename or "file", "file_data": part.url}})
    return content


async def _decoded(url: str) -> AsyncIterator[bytes]:
    try:
        data = binascii.a2b_base64(url.partition(";base64,")[2], strict_mode=True)
    except ValueError:
        data = b""
    if not data:
        raise HttpError("invalid_message", "a file's `data:` URL is not base64")
    yield data
