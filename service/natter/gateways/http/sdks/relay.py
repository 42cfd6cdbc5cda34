"""Streams one answer to a frontend, until its run ends or needs the user.

Events bring the answer as it happens, and the history fills in what came before the stream or was lost in a crash.
What the frontend has is tracked, so it does not matter which of the two tells of something first.
"""

import abc
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

import msgspec
import tenacity

from natter.agent.errors import AgentError, BusError
from natter.agent.events import (
    AgentStart,
    LlmRetry,
    MessageEnd,
    MessageUpdate,
    Reply,
    ToolApprovalRequested,
    ToolCallWaiting,
)
from natter.agent.messages import AssistantMessage, Text, ToolCall, ToolMessage, Usage, UserMessage
from natter.client.client import Client
from natter.client.feed import Item
from natter.gateways.http.errors import Problem
from natter.gateways.http.gateway import Caller
from natter.gateways.http.sdks.inputs import Inputs, prepare, settle
from natter.gateways.http.sdks.transcript import (
    Record,
    Wait,
    frontend_id,
    is_aside,
    is_helpers,
    reached,
    read_back,
    result_in,
    said_in,
    waits_for_user,
)
from natter.gateways.http.sse import EventStream, frame
from natter.protocol.responses import SessionState

_through_a_restart = tenacity.retry(
    retry=tenacity.retry_if_exception_type(BusError),
    wait=tenacity.wait_exponential(0.1, max=2),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)


class Translator(abc.ABC):
    """Writes an answer in one protocol. A `kind` is `text` or `reasoning`, and one part is open at a time."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.headers = headers
        self.entries: set[str] = set()
        """The stored messages that the frontend has."""
        self.calls: set[str] = set()
        """The calls that it has."""
        self._frames: list[bytes] = []

    def emit(self, type: str, **fields: Any) -> None:
        """Fields that are None are left out, since both protocols refuse a null for them."""
        given = {key: value for key, value in fields.items() if value is not None}
        self._frames.append(frame(msgspec.json.encode({"type": type, **given})))

    def flush(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    @abc.abstractmethod
    def start(self, question_id: str | None) -> None:
        """Comes first, and once."""

    @abc.abstractmethod
    async def restore(self, client: Client, state: SessionState) -> list[Record]:
        """Starts a stream that has no new message. Returns the end of the history, from where it has to go on."""

    @abc.abstractmethod
    def begin_message(self) -> None: ...

    @abc.abstractmethod
    def open_part(self, entry_id: str, kind: str) -> None: ...

    @abc.abstractmethod
    def write(self, entry_id: str, kind: str, delta: str) -> None: ...

    @abc.abstractmethod
    def close_part(self, entry_id: str, kind: str, *, is_void: bool) -> None: ...

    @abc.abstractmethod
    def take_back(self, entry_id: str) -> None:
        """Removes the message that was being written."""

    @abc.abstractmethod
    def call(self, entry_id: str, call: ToolCall) -> None: ...

    @abc.abstractmethod
    def result(self, result: ToolMessage) -> None: ...

    @abc.abstractmethod
    async def pause(self, client: Client, waits: Sequence[Wait]) -> None:
        """Ends the stream with calls that wait for the user."""

    @abc.abstractmethod
    async def finish(self, client: Client, reply: Reply | None) -> None:
        """Ends the stream. There is no reply if the run was over before the stream began."""

    @abc.abstractmethod
    def fail(self, problem: Problem) -> None:
        """Ends the stream, which may not have started."""


class Relay:
    def __init__(self, caller: Caller, client: Client, translator: Translator, inputs: Inputs) -> None:
        self._caller, self._client, self._out, self._inputs = caller, client, translator, inputs
        self._first_id: str | None = None
        """Of the message or entry with which this answer begins."""
        self._is_caught_up = self._is_over = False
        self._has_waits = self._must_look = False
        """Whether any call may wait, and whether to read the state to see if it is now the user's turn."""
        self._entry_id = self._open_kind = ""
        self._written: dict[str, str] = {}
        self._batch: tuple[str, list[ToolCall]] = "", []
        self._answered: set[str] = set()

    def response(self) -> EventStream:
        return EventStream(self._caller, self._frames(), headers=self._out.headers, on_error=self._last_frames)

    async def _frames(self) -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(self._ask() if self._inputs.messages else self._attach()) as items:
            async for item in items:
                if item:
                    await self._take(item)
                if self._must_look and not self._is_over:
                    await self._pause_for_user()
                if data := self._out.flush():
                    yield data
                if self._is_over:
                    return
        await self._out.finish(self._client, None)
        yield self._out.flush()

    def _last_frames(self, problem: Problem) -> bytes:
        self._close_part()
        self._out.fail(problem)
        return self._out.flush()

    async def _ask(self) -> AsyncGenerator[Item | None]:
        message = await prepare(self._caller, self._client, self._inputs)
        self._first_id = message["id"]
        self._out.start(frontend_id(message["id"]))
        async with contextlib.aclosing(self._client.stream_json(message, headers=self._caller.trace)) as updates:
            async for update in updates:
                yield update.item

    async def _attach(self) -> AsyncGenerator[Item | None]:
        """Listens before it reads, so that a run which the state shows cannot end unheard."""
        async with self._client.follow() as follower:
            state = await self._client.state()
            records = await self._out.restore(self._client, state)
            self._first_id, self._is_caught_up = records[0].entry_id if records else None, True
            for record in records:
                self._show(record)
            is_woken = await settle(self._caller, self._client, self._inputs, state) and not state.paused
            if state.run or is_woken:
                self._has_waits = self._must_look = True
                yield None
                run_id = state.run.id if state.run else None
                while True:
                    for item in (update.item for update in await follower.read()):
                        if run_id is None and isinstance(item, AgentStart):  # a call that was left open starts a run
                            run_id = item.run_id
                        if run_id and item.run_id == run_id:
                            yield item
                        elif run_id is None and isinstance(item, ToolApprovalRequested | ToolCallWaiting):
                            await self._pause_for_helper()
                            yield None

    async def _take(self, item: Item) -> None:
        match item:
            case Reply():
                await self._end(item)
            case MessageEnd(message=UserMessage()):
                self._is_caught_up |= item.message_id == self._first_id
            case AgentStart(resumed=True):
                self._take_back()
                await self._catch_up()
            case MessageUpdate() | MessageEnd() | ToolApprovalRequested() | ToolCallWaiting() if not self._is_caught_up:
                await self._catch_up()  # the message was sent before, and its run is well under way
                await self._take(item)
            case LlmRetry() | MessageEnd(message=None):
                self._take_back()
            case MessageUpdate(kind="text" | "reasoning") if item.entry_id not in self._out.entries:
                # After a gap, the rest waits for the stored message.
                known = self._written.get(item.kind, "") if item.entry_id == self._entry_id else ""
                if item.offset == len(known):
                    self._write(item.entry_id, item.kind, item.delta)
            case MessageEnd(message=message) if message:
                self._show(Record(item.entry_id, message))
            case ToolApprovalRequested() | ToolCallWaiting():
                self._has_waits = self._must_look = True

    async def _end(self, reply: Reply) -> None:
        if reply.kind == "refusal" and reply.error:
            raise AgentError(reply.error.code, reply.error.message)
        if not self._is_caught_up or self._open_calls or (reply.entry_id and reply.entry_id not in self._out.entries):
            await self._catch_up(reply)
        self._take_back()
        is_shown = reply.entry_id in self._out.entries and reply.stop_reason != "terminate"
        if reply.text and not is_shown:
            self._show(Record(reply.id, AssistantMessage([Text(reply.text)], "end_turn", Usage())))
        if reply.error:
            self._out.fail(Problem(reply.error.code, reply.error.message))
        else:
            await self._out.finish(self._client, reply)
        self._is_over = True

    @_through_a_restart
    async def _catch_up(self, reply: Reply | None = None) -> None:
        def is_first(record: Record) -> bool:
            return self._first_id in (record.entry_id, record.message_id)

        records, self._is_caught_up = await read_back(self._client, is_first), True
        self._must_look = self._has_waits
        if not (self._first_id and records and is_first(records[0])):
            return
        ids = [record.entry_id for record in records]
        for record in records[1 : ids.index(reply.entry_id) + 1 if reply and reply.entry_id in ids else None]:
            if reply and reply.entry_id not in ids and record.starts_exchange:
                break
            self._show(record)

    @_through_a_restart
    async def _pause_for_user(self) -> None:
        """Not while an earlier call of the batch still runs: its result comes first."""
        if not (calls := self._open_calls):
            self._must_look = False
            return
        state = await self._client.state()
        waiting = {one.call_id for one in state.pending_approvals} | {one.call_id for one in state.waiting_calls}
        own, self._must_look = waits_for_user(state), False
        waits = [own[call.id] for call in calls if call.id in own] + [own[key] for key in own if is_aside(key)]
        # The state does not list the call that waits for a helper.
        if waits and (calls[0].id in waiting or any(map(is_helpers, own))):
            if calls[0].id not in own:  # frontends answer only once all the calls of the last step can go on
                self._out.begin_message()
            self._show_calls(own)
            await self._out.pause(self._client, waits)
            self._is_over = True

    @_through_a_restart
    async def _pause_for_helper(self) -> None:
        """A helper may go on, and ask again, after the run that started it has ended."""
        if waits := [wait for key, wait in waits_for_user(await self._client.state()).items() if is_helpers(key)]:
            self._out.begin_message()
            await self._out.pause(self._client, waits)
            self._is_over = True

    @property
    def _open_calls(self) -> list[ToolCall]:
        return [call for call in self._batch[1] if call.id not in self._answered]

    def _show(self, record: Record) -> None:
        entry_id, message, is_new = record.entry_id, record.message, record.entry_id not in self._out.entries
        if isinstance(message, AssistantMessage):
            if is_new:
                self._complete(entry_id, message)
            if any(call.id not in self._answered for call in message.calls):
                self._batch = entry_id, message.calls
        elif (result := result_in(message)) and result.call_id in self._out.calls:
            self._answered.add(result.call_id)
            self._must_look = self._has_waits
            if is_new:
                self._out.result(result)
        self._out.entries.add(entry_id)
        self._show_calls()

    def _show_calls(self, waiting: Mapping[str, Wait] = {}) -> None:
        entry_id, calls = self._batch
        for call in reached(calls, self._answered, waiting):
            if call.id not in self._out.calls:
                self._out.calls.add(call.id)
                self._out.call(entry_id, call)

    def _complete(self, entry_id: str, message: AssistantMessage) -> None:
        said = said_in(message)
        if not all(said[kind].startswith(text) for kind, text in self._written.items()):
            self._take_back()
        self._begin(entry_id)
        for kind, text in said.items():
            self._write(entry_id, kind, text[len(self._written.get(kind, "")) :])
        self._close_part()
        self._entry_id, self._written = "", {}

    def _begin(self, entry_id: str) -> None:
        if entry_id != self._entry_id:
            self._take_back()
            self._entry_id = entry_id
            self._out.begin_message()

    def _write(self, entry_id: str, kind: str, delta: str) -> None:
        if not delta:
            return
        self._begin(entry_id)
        if kind != self._open_kind:
            self._close_part()
            self._open_kind = kind
            self._out.open_part(entry_id, kind)
        self._written[kind] = self._written.get(kind, "") + delta
        self._out.write(entry_id, kind, delta)

    def _close_part(self, *, is_void: bool = False) -> None:
        if self._open_kind:
            self._out.close_part(self._entry_id, self._open_kind, is_void=is_void)
            self._open_kind = ""

    def _take_back(self) -> None:
        if self._written:
            self._close_part(is_void=True)
            self._out.take_back(self._entry_id)
        self._entry_id, self._written = "", {}
