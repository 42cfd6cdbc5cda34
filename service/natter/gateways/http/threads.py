"""A user's REST routes and streams. Each docstring is its route's description in the OpenAPI document."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any

from litestar import Request, Response, Router, delete, get, post
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, QueryParameter
from msgspec import Struct

from natter.client.follow import Follower
from natter.gateways.http import replies
from natter.gateways.http.bodies import CommandBody, Message, as_input
from natter.gateways.http.gateway import Caller, Calling
from natter.gateways.http.sse import MEDIA_TYPE, EventStream, frame
from natter.protocol.inputs import Delete
from natter.protocol.responses import History, MemoryList, Schedules, SessionState, Stats, Threads

Limit = Annotated[int | None, QueryParameter(ge=1, le=1000)]
Cursor = Annotated[str | None, HeaderParameter(name="Last-Event-ID")]


class Upload(Struct):
    """Put `{"type": "object", "name": name}` into a message's `content`."""

    name: str
    size: int


@get("/threads")
async def list_threads(caller: Calling, limit: Limit = None, before: FromQuery[str | None] = None) -> Threads:
    """The user's threads, newest first."""
    return await caller.client.threads(limit, before)


@get("/threads/{thread:str}")
async def read_state(caller: Calling, thread: FromPath[str]) -> SessionState:
    """What runs or waits in the thread."""
    return await caller.thread(thread).state()


@get("/threads/{thread:str}/history")
async def read_history(
    caller: Calling,
    thread: FromPath[str],
    after: FromQuery[str | None] = None,
    before: FromQuery[str | None] = None,
    latest: FromQuery[bool] = False,
    limit: Limit = None,
) -> History:
    """A page of the thread's entries: from its start, `after` or `before` an entry, or the `latest`."""
    return await caller.thread(thread).history(after=after, before=before, latest=latest, limit=limit)


@get("/threads/{thread:str}/stats")
async def read_stats(caller: Calling, thread: FromPath[str]) -> Stats:
    """The thread's messages, tokens and cost."""
    return await caller.thread(thread).stats()


@get("/threads/{thread:str}/schedules")
async def list_schedules(caller: Calling, thread: FromPath[str]) -> Schedules:
    """The thread's schedules, the next one first."""
    return await caller.thread(thread).schedules()


@get("/memory")
async def list_memories(caller: Calling) -> MemoryList:
    """What the model remembers of the user. The command `forget` erases it."""
    return await caller.client.memories()


@post("/threads/{thread:str}/messages", status_code=200, responses=replies.RESPONSES)
async def send_message(
    caller: Calling, request: Request[Any, Any, Any], thread: FromPath[str], data: JSONBody[Message]
) -> Response[Any]:
    """Answers with the reply. With `Accept: text/event-stream`, with the run's events and deltas before it.

    With `Prefer: respond-async`, with 202 as soon as the message is stored.
    """
    return await _respond(caller, request, thread, data)


@post("/threads/{thread:str}/commands", status_code=200, responses=replies.RESPONSES)
async def send_command(
    caller: Calling, request: Request[Any, Any, Any], thread: FromPath[str], data: JSONBody[CommandBody]
) -> Response[Any]:
    """Takes a command, with a sender's rights. It answers as a message does."""
    return await _respond(caller, request, thread, data)


@delete("/threads/{thread:str}", status_code=200, responses=replies.RESPONSES)
async def delete_thread(caller: Calling, thread: FromPath[str]) -> Response[Any]:
    """Erases the thread and its files."""
    return await replies.answer(caller, caller.thread(thread), as_input(Delete()))


@delete("/me", status_code=200, responses=replies.RESPONSES)
async def delete_user(caller: Calling) -> Response[Any]:
    """Erases all that is stored about the user."""
    return await replies.answer(caller, caller.client, as_input(Delete()))


@post("/threads/{thread:str}/files", request_max_body_size=None)  # `Uploads` counts the bytes
async def upload_file(caller: Calling, request: Request[Any, Any, Any], thread: FromPath[str]) -> Upload:
    """Stores the request's body as a file, until the thread is deleted."""
    return Upload(*await caller.gateway.uploads.store(caller.thread(thread), request.stream()))


@get("/threads/{thread:str}/events", media_type=MEDIA_TYPE)
async def follow_thread(caller: Calling, thread: FromPath[str], cursor: Cursor = None) -> EventStream:
    """The thread's events, deltas and replies, from now on or from after `Last-Event-ID`."""
    return follow(caller, caller.thread(thread).follow(cursor or None))


@get("/events", media_type=MEDIA_TYPE)
async def follow_user(caller: Calling, cursor: Cursor = None) -> EventStream:
    """The events, deltas and replies of all the user's threads, from now on or from after `Last-Event-ID`."""
    return follow(caller, caller.client.follow(cursor or None, all_threads=True))


def follow(caller: Caller, follower: Follower) -> EventStream:
    """It starts with a bare ID, so that a client which has had no event yet can resume too."""

    async def frames() -> AsyncGenerator[bytes]:
        async with follower:
            yield f"id: {follower.start}\n\n".encode()
            while True:
                if updates := await follower.read():
                    yield b"".join(frame(update.data, update.cursor) for update in updates)

    return EventStream(caller, frames())


async def _respond(caller: Caller, request: Request[Any, Any, Any], thread: str, data: Struct) -> Response[Any]:
    client, body = caller.thread(thread), as_input(data)
    if "respond-async" in request.headers.get("prefer", "").lower():
        return await replies.accept(caller, client, body)
    if MEDIA_TYPE in request.headers.get("accept", "").lower():
        return replies.stream(caller, client, body)
    return await replies.answer(caller, client, body)


router = Router(
    "/",
    tags=["Threads"],
    route_handlers=[
        list_threads,
        read_state,
        read_history,
        read_stats,
        list_schedules,
        list_memories,
        send_message,
        send_command,
        delete_thread,
        delete_user,
        upload_file,
        follow_thread,
        follow_user,
    ],
)
