"""The base of every frontend: one thread of one sender, as seen from outside the service."""

import contextlib
import copy
import datetime
import functools
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from natter.agent.errors import AgentError, ConfigError, NotSent
from natter.agent.events import AnyEvent, Reply
from natter.agent.messages import DEFAULT_THREAD
from natter.agent.model import ThinkingLevel
from natter.bus.connection import Connection, Headers
from natter.client.content import FileSource, ImageSource, build_content
from natter.client.exchange import exchange
from natter.client.feed import Feed, LiveFeed, Update
from natter.client.follow import Follower
from natter.client.requests import Body, Requests
from natter.protocol.inputs import Mode
from natter.protocol.responses import History, MemoryList, Schedules, SessionState, Stats, Threads
from natter.protocol.subjects import Names, check_native, check_thread, is_publishable, to_token
from natter.tools.output_type import OutputType

T = TypeVar("T")


class MessageOptions(TypedDict, total=False):
    """What may go with a message's text. Each of `client_tools` has a `name`, a `description` and `parameters`."""

    images: Sequence[ImageSource]
    files: Sequence[FileSource]
    message_id: str
    mode: Mode
    metadata: Mapping[str, Any]
    client_tools: Sequence[Mapping[str, Any]]
    output_schema: Mapping[str, Any]


class Client:
    """Talks to natter as one sender, in one thread. Use it with `async with`, or call `connect` and `close`.

    A backend gives None as `sender_id`, and gets a client for each of its users from `sender`.
    With `operator`, commands go on the control subject. `timeout_s` bounds the wait for a reply.
    `nats_options` are those of `nats.connect`, such as `inbox_prefix`, and `jetstream_domain`.
    An error reply raises `AgentError`, except in a stream; trouble with NATS raises a `BusError`.
    """

    def __init__(
        self,
        sender_id: str | None,
        url: str | list[str] | Connection = "nats://127.0.0.1:4222",
        *,
        prefix: str = "natter",
        timeout_s: float = 600,
        operator: bool = False,
        **nats_options: Any,
    ) -> None:
        self.sender_id = "" if sender_id is None else _checked_sender(sender_id)
        self.thread_id: str | None = None
        """None unless this client is from `thread`. It then speaks in the default thread."""
        if not is_publishable(prefix):
            raise ConfigError(f"prefix: {prefix!r} is not a NATS subject")
        self._names, self._timeout_s, self._is_operator = Names(prefix), timeout_s, operator
        self._url, self._nats_options = url, nats_options
        self._open_connection: Connection | None = None
        self._owner: Client | None = None
        self._fixed_metadata: Body = {}

    async def connect(self) -> None:
        """Connects to NATS, unless the client is connected or shares a connection. Raises `NotSent` if it cannot."""
        if isinstance(self._url, Connection):
            self._open_connection = self._url
        elif not (self._open_connection or self._owner):
            self._open_connection = await Connection.open(self._url, **self._nats_options)

    async def close(self) -> None:
        """Closes the connection, if this client opened it. Runs go on in the service."""
        connection, self._open_connection = self._open_connection, None
        if connection and connection is not self._url:
            await connection.close()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def sender(self, sender_id: str, *, operator: bool | None = None, metadata: Body | None = None) -> Self:
        """A client for another sender, over this one's connection. It needs no `connect` or `close`.

        `metadata` is laid over that of each message and command. A key whose value is None is taken out.
        """
        client = self._sharing_the_connection()
        client._fixed_metadata = dict(metadata or {})
        client.sender_id, client.thread_id = _checked_sender(sender_id), None
        client._is_operator = self._is_operator if operator is None else operator
        return client

    def thread(self, thread_id: str) -> Self:
        """A client for one of this sender's threads, over this one's connection. It needs no `connect` or `close`."""
        client = self._sharing_the_connection()
        try:
            client.thread_id = check_thread(thread_id)
        except ValueError as error:
            raise ConfigError(f"thread_id: {error}") from None
        return client

    async def send(self, text: str, **options: Unpack[MessageOptions]) -> str:
        """Returns the message's ID once NATS has stored it."""
        return await self.send_json(await self._message(text, options))

    @overload
    async def ask(self, text: str, **options: Unpack[MessageOptions]) -> Reply: ...

    @overload
    async def ask(self, text: str, *, output: type[T], **options: Unpack[MessageOptions]) -> T: ...

    async def ask(self, text: str, *, output: type[T] | None = None, **options: Unpack[MessageOptions]) -> Reply | T:
        """The reply, or with `output` the answer as that type. With an earlier `message_id`, that message's."""
        if output is None:
            return _successful(await self.ask_json(await self._message(text, options)))
        wanted = OutputType(output, options.get("output_schema"))
        options["output_schema"] = wanted.schema
        return wanted.read(await self.ask(text, **options))

    async def stream(self, text: str, **options: Unpack[MessageOptions]) -> AsyncGenerator[AnyEvent | Reply]:
        """The events and deltas of the run that answers the message, then the reply, whatever its status.

        With the `message_id` of an earlier message, the calls that its run waits for and the rest of that run.
        """
        async with contextlib.aclosing(self._stream(await self._message(text, options))) as items:
            async for item in items:
                yield item

    def stream_resume(self) -> AsyncGenerator[AnyEvent | Reply]:
        """`resume` as a stream."""
        return self._stream({"type": "continue"})

    async def send_json(self, message: Body, *, headers: Headers | None = None) -> str:
        """`send` for a message or a command in the protocol's own form, with NATS `headers` such as `traceparent`.

        It gets this client's thread, and an `id` if it has none. Its other fields, `reply_to` too, go as they are.
        """
        requests = self._requests(headers)
        body = requests.addressed(self._with_metadata(message))
        await requests.store(body, self._timeout_s)
        return str(body["id"])

    async def ask_json(self, message: Body, *, headers: Headers | None = None) -> Update:
        """`send_json`, and then the reply, whatever its status."""
        feed = LiveFeed(self._connection, self._names, self._token, self._thread, events=False, deltas=False)
        (reply,) = [update async for update in self._exchange(message, feed, headers)]
        return reply

    def stream_json(self, message: Body, *, headers: Headers | None = None) -> AsyncGenerator[Update]:
        """`send_json`, and then what `stream` yields, with the cursors and the permissions of `follow`."""
        feed = Follower(self._connection, self._names, self._token, self._thread, None, repeats=True)
        return self._exchange(message, feed, headers)

    async def upload(self, data: bytes) -> str:
        """Stores a file until the thread is deleted. Returns the `name` for an `object` part of a message."""
        return await self._requests().upload(data)

    def follow(self, cursor: str | None = None, *, all_threads: bool = False) -> Follower:
        """The thread's events, deltas and replies from now on, or from after the `Update` that had this cursor.

        Use it with `async for`. Under `async with`, it has checked the cursor and is listening once the block starts.
        Raises `AgentError`: `invalid_message` for a text that is no cursor, `not_found` for one that has expired.
        """
        return Follower(self._connection, self._names, self._token, None if all_threads else self._thread, cursor)

    def listen(self) -> Feed:
        """`follow` with no cursors, for a NATS user who may not read the outbox and so misses what an outage takes."""
        return LiveFeed(self._connection, self._names, self._token, self._thread)

    async def command(self, type: str, **fields: object) -> Reply:
        """Sends any command of the protocol. With the `id` of an earlier one, it only fetches that one's reply."""
        return _successful(await self.ask_json({"type": type, **fields}))

    async def resume(self) -> Reply:
        """Runs again from where the history ends: the `continue` command."""
        return await self.command("continue")

    async def abort(self) -> Reply:
        """Stops the run. Its messages, and all that wait, are answered as `aborted`."""
        return await self.command("abort")

    async def clear(self, mode: Literal["steer", "follow_up"] | None = None) -> Reply:
        """Answers the waiting messages of that mode, or all of them, as `aborted`. The run goes on."""
        return await self.command("clear", **_given(mode=mode))

    async def approve(
        self,
        call_id: str,
        approved: bool = True,
        *,
        reason: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        by: str | None = None,
    ) -> Reply:
        """Allows or refuses a call. The first decision holds. `arguments` and `by` are for operators."""
        given = _given(reason=reason, arguments=None if arguments is None else dict(arguments), by=by)
        return await self.command("approve", call_id=call_id, approved=approved, **given)

    async def resolve(self, call_id: str, content: object, *, is_error: bool = False) -> Reply:
        """Delivers the result of a call that waits for one. The first result stands."""
        return await self.command("resolve", call_id=call_id, content=content, is_error=is_error)

    async def schedule(
        self,
        content: str,
        *,
        at: datetime.datetime | str | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        schedule_id: str | None = None,
    ) -> Reply:
        """Has `content` start a run `at` a time with a UTC offset, or by `cron`. `result` has the `schedule_id`."""
        at = at.isoformat() if isinstance(at, datetime.datetime) else at
        given = _given(at=at, cron=cron, timezone=timezone, schedule_id=schedule_id)
        return await self.command("schedule", content=content, **given)

    async def unschedule(self, schedule_id: str) -> Reply:
        """Cancels a schedule."""
        return await self.command("unschedule", schedule_id=schedule_id)

    async def append(
        self, role: Literal["user", "assistant", "note"], content: object, *, by: str | None = None
    ) -> Reply:
        """Stores a message and calls no model. The sender gets one of the `assistant`, and never sees a `note`."""
        return await self.command("append", role=role, content=content, **_given(by=by))

    async def pause(self) -> Reply:
        """Until `unpause`, messages are stored and the model does not answer them."""
        return await self.command("pause")

    async def unpause(self) -> Reply:
        """Lets the model answer again."""
        return await self.command("unpause")

    async def reset(self) -> Reply:
        """Aborts, and starts an empty context. The old one stays in the session's tree."""
        return await self.command("reset")

    async def compact(self, instructions: str | None = None) -> Reply:
        """Has older history summarised, after the run under way. `instructions` guide the summary."""
        return await self.command("compact", instructions=instructions)

    async def configure(
        self,
        *,
        model: str | None = None,
        thinking_level: ThinkingLevel | None = None,
        tools: Sequence[str] | Literal["all"] | None = None,
    ) -> Reply:
        """Changes only what is given. `result` holds what applies afterwards."""
        chosen = {} if tools is None else {"tools": None if tools == "all" else tools}
        return await self.command("configure", model=model, thinking_level=thinking_level, **chosen)

    async def navigate(self, entry_id: str, *, summarize: bool = False) -> Reply:
        """Goes on from another entry of the tree. With `summarize`, a summary of the branch it leaves comes along."""
        return await self.command("navigate", entry_id=entry_id, summarize=summarize)

    async def label(self, entry_id: str, label: str) -> Reply:
        """Marks an entry. A blank label removes the mark."""
        return await self.command("label", entry_id=entry_id, label=label)

    async def feedback(self, entry_id: str, score: Literal[-1, 0, 1], comment: str | None = None) -> Reply:
        """Rates the answer with a reply's `entry_id`: 1 is good, -1 is bad, and 0 takes the rating back."""
        return await self.command("feedback", entry_id=entry_id, score=score, **_given(comment=comment))

    async def name(self, name: str) -> Reply:
        """Names the thread."""
        return await self.command("name", name=name)

    async def delete(self) -> Reply:
        """Erases the thread if this client is from `thread`, and otherwise all that is stored about the sender."""
        return await self.command("delete")

    async def history(
        self, *, after: str | None = None, before: str | None = None, latest: bool = False, limit: int | None = None
    ) -> History:
        """A page of the current branch: from its start, after or before an entry, or its `latest` entries."""
        return await self._query("history", History, after=after, before=before, latest=latest or None, limit=limit)

    async def state(self) -> SessionState:
        """What is running or waits, and the thread's model, tools and context size."""
        return await self._query("state", SessionState)

    async def stats(self) -> Stats:
        """The thread's messages, tokens and cost, over all branches."""
        return await self._query("stats", Stats)

    async def schedules(self) -> Schedules:
        """The thread's schedules."""
        return await self._query("schedules", Schedules)

    async def threads(self, limit: int | None = None, before: str | None = None) -> Threads:
        """A page of the sender's threads, newest first."""
        return await self._requests().query("threads", _given(limit=limit, before=before), Threads)

    async def memories(self) -> MemoryList:
        """What the model remembers of the sender, in every thread."""
        return await self._requests().query("memory", {}, MemoryList)

    async def forget(self, memory_id: str | None = None, *, all: bool = False) -> Reply:
        """Erases one of the sender's memories, or `all` of them."""
        return await self.command("forget", memory_id=memory_id, all=all)

    @property
    def _connection(self) -> Connection:
        if not (connection := (self._owner or self)._open_connection):
            raise NotSent("the client is not connected: use `async with` or call `connect`")
        return connection

    @property
    def _token(self) -> str:
        if not self.sender_id:
            raise ConfigError("this client names no sender: use `client.sender(sender_id)`")
        return to_token(self.sender_id)

    @property
    def _thread(self) -> str:
        return self.thread_id or DEFAULT_THREAD

    def _sharing_the_connection(self) -> Self:
        client = copy.copy(self)
        client._owner, client._open_connection = self._owner or self, None
        return client

    def _requests(self, headers: Headers | None = None) -> Requests:
        return Requests(self._connection, self._names, self._token, self.thread_id, self._is_operator, headers)

    def _with_metadata(self, message: Body) -> Body:
        fixed, given = self._fixed_metadata, message.get("metadata") or {}
        if not (fixed and isinstance(given, Mapping)):  # the service refuses what is no object
            return message
        metadata = {key: value for key, value in given.items() if key not in fixed} | _given(**fixed)
        return {**message, "metadata": metadata or None}

    async def _query(self, verb: str, result: type[T], **fields: object) -> T:
        return await self._requests().query(verb, _given(thread_id=self.thread_id, **fields), result)

    async def _message(self, text: str, options: MessageOptions) -> Body:
        if unknown := options.keys() - MessageOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return _given(
            id=str(options.get("message_id") or "") or None,
            content=await build_content(
                text, options.get("images", ()), options.get("files", ()), self._connection.max_payload, self.upload
            ),
            mode=options.get("mode"),
            metadata=dict(options.get("metadata") or {}) or None,
            client_tools=[dict(tool) for tool in options.get("client_tools") or ()] or None,
            output_schema=options.get("output_schema"),
        )

    async def _stream(self, message: Body) -> AsyncGenerator[AnyEvent | Reply]:
        async with contextlib.aclosing(self._exchange(message, self.listen())) as updates:
            async for update in updates:
                yield update.item

    def _exchange(self, message: Body, feed: Feed, headers: Headers | None = None) -> AsyncGenerator[Update]:
        requests = self._requests(headers)
        body, is_known = requests.addressed(self._with_metadata(message)), message.get("id") is not None
        send, read_state = functools.partial(requests.deliver, body), self.state if feed.has_events else None
        return exchange(feed, str(body["id"]), send, read_state, self._timeout_s, may_be_running=is_known)


def _checked_sender(sender_id: str) -> str:
    try:
        to_token(sender_id)
        check_native(sender_id)
    except ValueError as error:
        raise ConfigError(f"sender_id: {error}") from None
    return sender_id


def _successful(update: Update) -> Reply:
    reply = update.item
    assert isinstance(reply, Reply)
    if reply.error:
        raise AgentError(reply.error.code, reply.error.message)
    return reply


def _given(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}
