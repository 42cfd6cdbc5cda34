"""One sender's side of the conversation."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import msgspec

from natter.agent.errors import AgentError, ConfigError, JetStreamError, NoResponders, NotSent
from natter.agent.events import AnyEvent, Reply
from natter.agent.model import ThinkingLevel
from natter.agent.text import new_id, plain
from natter.bus.connection import Connection, Headers
from natter.bus.jetstream import JetStream
from natter.bus.storage import is_out_of_room
from natter.client.content import ImageSource, build_content
from natter.client.exchange import exchange
from natter.client.feed import Feed, LiveFeed, Update
from natter.client.follow import Follower
from natter.client.requests import ask_service, query, store
from natter.protocol.inputs import Mode
from natter.protocol.responses import History, SessionState, Stats
from natter.protocol.subjects import Names, check_native, is_publishable, to_token


class MessageOptions(TypedDict, total=False):
    images: Sequence[ImageSource]
    message_id: str
    mode: Mode
    metadata: Mapping[str, Any]


class Client:
    """Talks to natter as one sender. Use it with `async with`, or call `connect` and `close`.

    `timeout_s` bounds the wait for a reply. `nats_options` are those of `nats.connect`, such as `inbox_prefix`,
    and `jetstream_domain`.
    An error reply raises `AgentError`, except in a stream; trouble with NATS raises a `BusError`.
    """

    def __init__(
        self,
        sender_id: str | None,
        url: str | list[str] | Connection = "nats://127.0.0.1:4222",
        *,
        prefix: str = "natter",
        timeout_s: float = 600,
        **nats_options: Any,
    ) -> None:
        if not is_publishable(prefix):
            raise ConfigError(f"prefix: {prefix!r} is not a NATS subject")
        self.sender_id = "" if sender_id is None else _checked_sender(sender_id)
        self._headers: Headers = {}
        self._names = Names(prefix)
        self._timeout_s = timeout_s
        self._url = url
        self._nats_options = nats_options
        self._open_connection: Connection | None = None

    async def connect(self) -> None:
        """Connects to NATS, unless the client is connected or was given a connection."""
        if isinstance(self._url, Connection):
            self._open_connection = self._url
        elif not self._open_connection:
            self._open_connection = await Connection.open(self._url, **self._nats_options)

    async def close(self) -> None:
        """Closes the connection, unless it was given to the client."""
        connection, self._open_connection = self._open_connection, None
        if connection and connection is not self._url:
            await connection.close()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def send(self, text: str, **options: Unpack[MessageOptions]) -> str:
        """Returns the message's ID once NATS has stored it."""
        return await self.send_json(await self._message(text, options))

    async def ask(self, text: str, **options: Unpack[MessageOptions]) -> Reply:
        """The reply. With the `message_id` of an earlier message, that one's reply."""
        return await self._reply_to(await self._message(text, options))

    async def stream(self, text: str, **options: Unpack[MessageOptions]) -> AsyncGenerator[AnyEvent | Reply]:
        """The events and deltas of the run that answers the message, then the reply, whatever its status.

        With the `message_id` of an earlier message, the approvals that its run waits for and the rest of that run.
        """
        message, has_own_id = await self._message(text, options), bool(options.get("message_id"))
        async with contextlib.aclosing(self._stream(message, may_be_running=has_own_id)) as items:
            async for item in items:
                yield item

    def stream_resume(self) -> AsyncGenerator[AnyEvent | Reply]:
        """`resume` as a stream."""
        return self._stream(self._body({"type": "continue"}))

    def follow(self, cursor: str | None = None) -> Follower:
        """All events, deltas and replies from now on, or from after the `Update` that had this cursor.

        Use it with `async for`. Under `async with`, it has checked the cursor and is listening once the block starts.
        Raises `AgentError`: `invalid_message` for a text that is no cursor, `not_found` for one that has expired.
        """
        return Follower(self._connection, self._names, self._token, cursor)

    async def send_json(self, message: Mapping[str, Any]) -> str:
        """`send` for a message or a command in the protocol's own form. It gets an `id` if it has none."""
        body = self._body(message)
        await store(self._js, self._subject_for(body), _encoded(body), self._timeout_s, self._headers)
        return str(body["id"])

    async def resume(self) -> Reply:
        """Runs again from where the history ends: the `continue` command."""
        return await self._command("continue")

    async def abort(self) -> Reply:
        """Stops the run. Its messages, and all that wait, are answered as `aborted`."""
        return await self._command("abort")

    async def approve(self, call_id: str, approved: bool = True, *, reason: str | None = None) -> Reply:
        """Allows or refuses a tool call that waits for approval. The first decision holds."""
        return await self._command("approve", call_id=call_id, approved=approved, reason=reason)

    async def reset(self) -> Reply:
        """Aborts, and starts an empty context. The old one stays in the session's tree."""
        return await self._command("reset")

    async def compact(self, instructions: str | None = None) -> Reply:
        """Has older history summarised, after the run under way. `instructions` guide the summary."""
        return await self._command("compact", instructions=instructions)

    async def configure(
        self,
        *,
        model: str | None = None,
        thinking_level: ThinkingLevel | None = None,
        tools: Sequence[str] | Literal["all"] | None = None,
    ) -> Reply:
        """Changes only what is given. `result` holds what applies afterwards."""
        chosen = {} if tools is None else {"tools": None if tools == "all" else tools}
        return await self._command("configure", model=model, thinking_level=thinking_level, **chosen)

    async def navigate(self, entry_id: str, *, summarize: bool = False) -> Reply:
        """Goes on from another entry of the tree. With `summarize`, a summary of the branch it leaves comes along."""
        return await self._command("navigate", entry_id=entry_id, summarize=summarize)

    async def label(self, entry_id: str, label: str) -> Reply:
        """Marks an entry. A blank label removes the mark."""
        return await self._command("label", entry_id=entry_id, label=label)

    async def name(self, name: str) -> Reply:
        """Names the session."""
        return await self._command("name", name=name)

    async def delete(self) -> Reply:
        """Erases all that is stored about the sender."""
        return await self._command("delete")

    async def history(
        self, *, after: str | None = None, before: str | None = None, latest: bool = False, limit: int | None = None
    ) -> History:
        """A page of the current branch: from its start, after or before an entry, or its `latest` entries."""
        request = _without_none({"after": after, "before": before, "latest": latest or None, "limit": limit})
        return await query(self._connection, self._names.api("history", self._token), request, History)

    async def state(self) -> SessionState:
        """What is running or waits for approval, and the session's model, tools and context size."""
        return await query(self._connection, self._names.api("state", self._token), {}, SessionState)

    async def stats(self) -> Stats:
        """The session's messages, tokens and cost, over all branches."""
        return await query(self._connection, self._names.api("stats", self._token), {}, Stats)

    @property
    def _connection(self) -> Connection:
        if not self._open_connection:
            raise NotSent("the client is not connected: use `async with` or call `connect`")
        return self._open_connection

    @property
    def _js(self) -> JetStream:
        return JetStream(self._connection, fail_if_refused=True)

    @property
    def _token(self) -> str:
        if not self.sender_id:
            raise ConfigError("this client names no sender: use `client.sender(sender_id)`")
        return to_token(self.sender_id)

    def _body(self, message: Mapping[str, Any]) -> dict[str, Any]:
        return {**message, "id": new_id()} if message.get("id") is None else dict(message)

    def _subject_for(self, body: dict[str, Any]) -> str:
        return self._names.chat(self._token)

    def _live_feed(self, *, events: bool = True, deltas: bool = True) -> LiveFeed:
        return LiveFeed(self._connection, self._names, self._token, events=events, deltas=deltas)

    async def _message(self, text: str, options: MessageOptions) -> dict[str, Any]:
        if unknown := options.keys() - MessageOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        images, bucket = options.get("images", ()), self._names.files_bucket
        message = {
            "id": str(options.get("message_id") or new_id()),
            "content": await build_content(self._js, bucket, self._token, text, images),
            "mode": options.get("mode"),
            "metadata": dict(options.get("metadata") or {}) or None,
        }
        return _without_none(message)

    async def _command(self, command: str, **fields: object) -> Reply:
        return await self._reply_to({"id": new_id(), "type": command, **fields})

    async def _reply_to(self, body: dict[str, Any]) -> Reply:
        updates = self._exchange(body, self._live_feed(events=False, deltas=False))
        (reply,) = [update.item async for update in updates if isinstance(update.item, Reply)]
        if reply.error:
            raise AgentError(reply.error.code, reply.error.message)
        return reply

    async def _stream(self, body: dict[str, Any], *, may_be_running: bool = False) -> AsyncGenerator[AnyEvent | Reply]:
        async with contextlib.aclosing(self._exchange(body, self._live_feed(), may_be_running)) as updates:
            async for update in updates:
                yield update.item

    def _exchange(self, body: dict[str, Any], feed: Feed, may_be_running: bool = False) -> AsyncGenerator[Update]:
        send, read_state = functools.partial(self._deliver, body), self.state if feed.has_events else None
        return exchange(feed, str(body["id"]), send, read_state, self._timeout_s, may_be_running=may_be_running)

    async def _deliver(self, body: dict[str, Any], timeout_s: float) -> None:
        """Commands that free something have a way past a full inbox."""
        data = _encoded(body)
        try:
            await store(self._js, self._subject_for(body), data, timeout_s, self._headers)
        except JetStreamError as error:
            if not (is_out_of_room(error) and body.get("type") in ("abort", "approve", "delete")):
                raise
            try:
                await ask_service(self._connection, self._names.api("ask", self._token), data, timeout_s)
            except NoResponders:
                raise error from None


def _checked_sender(sender_id: str) -> str:
    try:
        to_token(sender_id)
        check_native(sender_id)
    except ValueError as error:
        raise ConfigError(f"sender_id: {error}") from None
    return sender_id


def _encoded(body: dict[str, Any]) -> bytes:
    return msgspec.json.encode(plain(body))


def _without_none(fields: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}
