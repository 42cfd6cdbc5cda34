"""The operators' routes, under `/v1/admin`. Each docstring is its route's description in the OpenAPI document."""

import contextlib
import datetime
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

import msgspec
from litestar import Response, Router, get, post
from litestar.params import FromPath, FromQuery, JSONBody, PathParameter, QueryParameter
from msgspec import Struct

from natter.agent.text import timestamp
from natter.client.admin import Letters, Status, record, recorded
from natter.client.client import Client
from natter.gateways.http import replies
from natter.gateways.http.bodies import CommandBody, as_input
from natter.gateways.http.errors import HttpError
from natter.gateways.http.gateway import Caller, Calling
from natter.gateways.http.sse import MEDIA_TYPE, EventStream, frame
from natter.gateways.http.threads import Cursor, Limit, follow
from natter.protocol.inputs import Append, Approve, Delete, Forget
from natter.protocol.responses import History, SessionState, Stats
from natter.protocol.subjects import SessionId
from natter.reports.conversations import Conversations
from natter.reports.explain import Explanation
from natter.reports.flags import FlagKind
from natter.reports.timeline import Timeline
from natter.reports.usage import UsageRow
from natter.reports.waiting import WaitingThreads

_THREAD = "/senders/{sender:str}/threads/{thread:str}"
_LAST_POSITION = 2**62
_USAGE_DAYS = 30
_NEVER = 2**37  # a Unix time that a date can still express

Size = Annotated[int, QueryParameter(ge=1, le=200)]
Next = Annotated[str | None, QueryParameter(description="The `next` of the page before.")]


class Operator(Struct):
    """`user` is what the audit log and `by` say."""

    user: str
    expires_at: str | None


class Replayed(Struct):
    """`id` is the input's new one."""

    sender_id: str
    id: str


class UsageReport(Struct):
    """Both days are included."""

    since: datetime.date
    until: datetime.date
    rows: list[UsageRow]


@get("/me")
async def read_operator(caller: Calling) -> Operator:
    """Whom the token names."""
    user = caller.user
    return Operator(user.sender_id, timestamp(user.expires_at) if user.expires_at < _NEVER else None)


@get("/inbox")
async def list_inbox(caller: Calling, limit: Size = 20, cursor: Next = None) -> WaitingThreads:
    """The threads that wait for an operator's approval, for a result, or to be handed back."""
    return await caller.admin.waiting(_position(cursor) or 0, limit)


@get("/inbox/events", media_type=MEDIA_TYPE)
async def follow_inbox(caller: Calling, limit: Size = 20, cursor: Next = None) -> EventStream:
    """A page of the inbox as server-sent events: at once, and again whenever it changes."""

    async def frames() -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(caller.admin.watch_waiting(_position(cursor) or 0, limit)) as pages:
            async for page in pages:
                yield frame(msgspec.json.encode(page))

    return EventStream(caller, frames())


@get("/conversations")
async def list_conversations(
    caller: Calling,
    sender: FromQuery[str | None] = None,
    thread: FromQuery[str | None] = None,
    flag: FromQuery[FlagKind | None] = None,
    limit: Size = 20,
    cursor: Next = None,
) -> Conversations:
    """Newest first: everyone's, one `sender`'s, that sender's `thread`, or those with an error or bad feedback."""
    if (thread and not sender) or (flag and sender):
        raise HttpError("invalid_message", "`thread` needs `sender`, and `flag` goes with neither")
    if sender and thread:
        return await caller.admin.conversation(sender, thread)
    if sender:
        return await caller.admin.conversations_of(sender, cursor or None, limit)
    if flag:
        return await caller.admin.reports.flagged(flag, before=_position(cursor), limit=limit)
    return await caller.admin.conversations(_position(cursor), limit)


@get(_THREAD)
async def read_senders_state(caller: Calling, sender: FromPath[str], thread: FromPath[str]) -> SessionState:
    """What runs or waits in the thread."""
    return await caller.operate(sender, thread).state()


@get(f"{_THREAD}/stats")
async def read_senders_stats(caller: Calling, sender: FromPath[str], thread: FromPath[str]) -> Stats:
    """The thread's messages, tokens and cost."""
    return await caller.operate(sender, thread).stats()


@get(f"{_THREAD}/history")
async def read_senders_history(
    caller: Calling,
    sender: FromPath[str],
    thread: FromPath[str],
    after: FromQuery[str | None] = None,
    before: FromQuery[str | None] = None,
    latest: FromQuery[bool] = False,
    limit: Limit = None,
) -> History:
    """A page of the thread's entries, as its sender sees them."""
    client = _to_read(caller, "history", sender, thread)
    return await client.history(after=after, before=before, latest=latest, limit=limit)


@get(f"{_THREAD}/timeline")
async def read_timeline(
    caller: Calling, sender: FromPath[str], thread: FromPath[str], limit: Size = 20, cursor: Next = None
) -> Timeline:
    """The steps of the latest `limit` runs, with times, tokens and cost. `next` leads to earlier ones."""
    _to_read(caller, "timeline", sender, thread)
    return await caller.admin.reports.timeline(sender, thread, before=_position(cursor), limit=limit)


@get(f"{_THREAD}/explanation")
async def explain_reply(
    caller: Calling,
    sender: FromPath[str],
    thread: FromPath[str],
    reply: FromQuery[str | None] = None,
    turn: FromQuery[int] = 1,
) -> Explanation:
    """What the model was asked in a `turn` of the run that gave a `reply`, or of the latest, and the run's steps."""
    _to_read(caller, "explanation", sender, thread)
    return await caller.admin.reports.explain(sender, thread, reply, turn)


@get(f"{_THREAD}/events", media_type=MEDIA_TYPE)
async def follow_senders_thread(
    caller: Calling, sender: FromPath[str], thread: FromPath[str], cursor: Cursor = None
) -> EventStream:
    """The thread's events, deltas and replies, from now on or from after `Last-Event-ID`."""
    return follow(caller, _to_read(caller, "events", sender, thread).follow(cursor or None))


@post(f"{_THREAD}/commands", status_code=200, responses=replies.RESPONSES)
async def send_operator_command(
    caller: Calling, sender: FromPath[str], thread: FromPath[str], data: JSONBody[CommandBody]
) -> Response[Any]:
    """Takes a command, with an operator's rights. `by` is always the operator whom the token names."""
    client, body, user = caller.operate(sender, thread), as_input(data), caller.user.sender_id
    if isinstance(data, Approve | Append):
        body["by"] = user
    # Before it is sent, so that no crash leaves a command without a name. The replica's line has the outcome.
    action: Literal["erasure", "command"] = "erasure" if isinstance(data, Delete | Forget) else "command"
    thread_id = SessionId(sender, thread).named_thread
    record(action, "sent", user, session_id=sender, thread_id=thread_id, command=body["type"], message_id=body["id"])
    return await replies.answer(caller, client, body)


@get("/status")
async def read_deployment(caller: Calling) -> Status:
    """Replicas with their tool servers, partitions, the backlog and storage."""
    return await caller.admin.status()


@get("/dead-letters")
async def list_dead_letters(caller: Calling, limit: Size = 20, cursor: Next = None) -> Letters:
    """Newest first, each with the start of its body."""
    return await caller.admin.dead_letters(_position(cursor), limit)


@post("/dead-letters/{number:int}/replay", status_code=200)
async def replay_dead_letter(
    caller: Calling,
    number: Annotated[int, PathParameter(ge=1, le=_LAST_POSITION)],
    sender: FromQuery[str | None] = None,
) -> Replayed:
    """Moves the letter to the inbox, under a new ID. `sender` is for a letter that has none."""
    with recorded("command", caller.user.sender_id, command="dead replay", letter=number) as line:
        replayed = Replayed(*await caller.admin.replay(number, sender))
        line.update(session_id=replayed.sender_id, message_id=replayed.id)
    return replayed


@get("/usage")
async def read_usage(
    caller: Calling,
    since: FromQuery[datetime.date | None] = None,
    until: FromQuery[datetime.date | None] = None,
    by: FromQuery[list[Literal["day", "model", "agent"]] | None] = None,
) -> UsageReport:
    """Turns, errors, tokens and cost. By default those of the last 30 days in UTC, by day, model and agent."""
    until = until or datetime.datetime.now(datetime.UTC).date()
    since = since or datetime.date.fromordinal(max(until.toordinal() - _USAGE_DAYS + 1, 1))
    return UsageReport(since, until, await caller.admin.reports.usage(since, until, by or ("day", "model", "agent")))


def _to_read(caller: Caller, view: str, sender: str, thread: str) -> Client:
    """Records who opens a conversation."""
    client = caller.operate(sender, thread)
    caller.admin.record_read(caller.user.sender_id, SessionId(sender, thread), view)
    return client


def _position(cursor: str | None) -> int | None:
    with contextlib.suppress(ValueError):
        if not cursor or 1 <= int(cursor) <= _LAST_POSITION:
            return int(cursor) if cursor else None
    raise HttpError("invalid_message", "`cursor` is not the `next` of a page of this list")


router = Router(
    "/",
    tags=["Operators"],
    route_handlers=[
        read_operator,
        list_inbox,
        follow_inbox,
        list_conversations,
        read_senders_state,
        read_senders_stats,
        read_senders_history,
        read_timeline,
        explain_reply,
        follow_senders_thread,
        send_operator_command,
        read_deployment,
        list_dead_letters,
        replay_dead_letter,
        read_usage,
    ],
)
