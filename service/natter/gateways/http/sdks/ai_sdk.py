"""Vercel's AI SDK: the requests of `useChat`, and the UI message stream that answers them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from litestar import Response, Router, get, post
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter
from msgspec import Meta, Struct

from natter.agent.events import Reply
from natter.agent.messages import ToolCall, ToolMessage
from natter.client.client import Client
from natter.gateways.http.errors import HttpError, Problem
from natter.gateways.http.gateway import Calling
from natter.gateways.http.sdks.inputs import (
    MAX_BODY_BYTES,
    Decision,
    Inputs,
    MessageId,
    NewMessage,
    Output,
    bounding_bodies,
)
from natter.gateways.http.sdks.relay import Relay, Translator
from natter.gateways.http.sdks.transcript import (
    MAX_MESSAGES,
    Attachment,
    Record,
    Wait,
    calls_of,
    is_aside,
    is_denial,
    is_question,
    read_back,
)
from natter.gateways.http.sdks.ui_messages import Page, answer_id, call_for, outcome_of, read_page
from natter.gateways.http.sse import MEDIA_TYPE, frame
from natter.protocol.responses import PendingApproval, SessionState

_FINISH_REASONS = {"max_tokens": "length", "content_filter": "content-filter", "aborted": "other", "paused": "other"}

Version = Annotated[int, QueryParameter(ge=6, description="The major version of the package `ai`.")]


class UIApproval(Struct):
    approved: bool | None = None
    reason: str | None = None


class UIPart(Struct, rename="camel"):
    """The fields that natter reads, of any type of part."""

    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    provider_executed: bool | None = None
    output: Any = None
    error_text: str | None = None
    approval: UIApproval | None = None


class UIMessage(Struct):
    id: MessageId
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart]
    metadata: Any = None


class ChatRequest(Struct, rename="camel"):
    """`id` is the thread. Of `messages`, natter takes the user's last one and the answers to calls that wait."""

    id: str
    messages: Annotated[list[UIMessage], Meta(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    client_tools: list[dict[str, Any]] | None = None


@post("/", status_code=200, media_type=MEDIA_TYPE, request_max_body_size=MAX_BODY_BYTES, middleware=[bounding_bodies])
async def ai_sdk_chat(caller: Calling, data: JSONBody[ChatRequest], sdk: Version = 7) -> Response[Any]:
    """The `api` of `useChat`. The stream ends when the run does, or when a call waits for the user."""
    inputs, stream = _inputs(data), UIMessageStream(sdk)
    if not inputs.messages:
        continued = next((one for one in data.messages if one.id == data.message_id), data.messages[-1])
        parts = [part for part in continued.parts if part.type != "step-start"]
        if not (parts and parts[-1].tool_call_id):
            raise HttpError("invalid_message", "`messages` ends with neither a message of the user's nor a tool call")
        stream.continues(continued, inputs)
    return Relay(caller, caller.thread(data.id), stream, inputs).response()


@get("/{thread:str}/stream", media_type=MEDIA_TYPE, responses={204: ResponseSpec(None, description="Nothing runs.")})
async def ai_sdk_resume(caller: Calling, thread: FromPath[str], sdk: Version = 7) -> Response[Any]:
    """The answer that is under way, from its start."""
    client = caller.thread(thread)
    if not (await client.state()).run:
        return Response(b"", status_code=204)
    return Relay(caller, client, UIMessageStream(sdk), Inputs()).response()


@get("/{thread:str}/messages")
async def ai_sdk_messages(
    caller: Calling,
    thread: FromPath[str],
    before: FromQuery[str | None] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=MAX_MESSAGES)] = 50,
) -> Page:
    """The thread's latest messages, as `useChat` takes them. `limit` counts a question and its answer as one."""
    return await read_page(caller.thread(thread), before, limit)


router = Router("/ai-sdk", tags=["AI SDK"], route_handlers=[ai_sdk_chat, ai_sdk_resume, ai_sdk_messages])


def _inputs(request: ChatRequest) -> Inputs:
    inputs, last = Inputs(client_tools=request.client_tools), request.messages[-1]
    for part in (part for message in request.messages for part in message.parts):
        if part.tool_call_id and (answer := _answer(part)) is not None:
            inputs.answers[part.tool_call_id] = answer
    if last.role == "user":
        parts = [
            part.text if part.type == "text" else Attachment(part.url, part.media_type, part.filename)
            for part in last.parts
            if part.type in ("text", "file")
        ]
        inputs.messages = [NewMessage(last.id, parts)]
        inputs.replaces = request.trigger == "regenerate-message" or request.message_id == last.id
        inputs.metadata = last.metadata if isinstance(last.metadata, dict) else None
    return inputs


def _answer(part: UIPart) -> Decision | Output | None:
    if part.state == "approval-responded" and part.approval and part.approval.approved is not None:
        return Decision(part.approval.approved, part.approval.reason)
    if part.state == "output-available" and not part.provider_executed:
        return Output(part.output)
    if part.state == "output-error" and not part.provider_executed:
        return Output({"action": "cancel"}) if is_question(part.tool_call_id or "") else Output(part.error_text, True)
    return None


class UIMessageStream(Translator):
    """One UI message holds the whole answer, with a step for each of the model's messages.

    Calls are `providerExecuted` except while the frontend has to run them, so that it neither runs natter's tools nor
    sends their results back.
    """

    def __init__(self, version: int) -> None:
        super().__init__({"x-vercel-ai-ui-message-stream": "v1"})
        self._can_reset = version >= 7
        self._continued_id: str | None = None
        self._approvals: set[str] = set()
        self._asides: dict[str, Decision | Output] = {}
        self._is_in_step = self._is_step_empty = self._has_ended = False

    def continues(self, message: UIMessage, inputs: Inputs) -> None:
        """The frontend adds the stream to this message."""
        self._continued_id = message.id
        self.calls = {part.tool_call_id for part in message.parts if part.tool_call_id}
        self._approvals = {part.tool_call_id for part in message.parts if part.tool_call_id and part.approval}
        self._asides = {key: answer for key, answer in inputs.answers.items() if key in self.calls and is_aside(key)}

    def flush(self) -> bytes:
        return super().flush() + (frame(b"[DONE]") if self._has_ended else b"")

    def start(self, question_id: str | None) -> None:
        self.emit("start", messageId=self._continued_id or (question_id and answer_id(question_id)))

    async def restore(self, client: Client, state: SessionState) -> list[Record]:
        stored = {call_id for call_id in self.calls if not is_aside(call_id)}

        def is_known(record: Record) -> bool:
            """What a helper asks after its run has ended is in the latest message, which may have no other call."""
            return not stored or any(call.id in stored for call in calls_of(record))

        records = await read_back(client, is_known if self.calls else lambda record: record.starts_exchange)
        if self.calls and not (records and is_known(records[0])):
            raise HttpError("not_found", "the thread's history does not have the calls in `messages`")
        self.start(records[0].id if records else None)
        if self.calls:
            self._close_asides()
            self.entries.add(records[0].entry_id)
            # Later exchanges are in messages of their own.
            return records[: next((n for n, one in enumerate(records) if one.starts_exchange), None)]
        return records

    def begin_message(self) -> None:
        if not self._is_step_empty:
            self._end_step()
            self.emit("start-step")
            self._is_in_step = self._is_step_empty = True

    def open_part(self, entry_id: str, kind: str) -> None:
        self._is_step_empty = False
        self.emit(f"{kind}-start", id=entry_id)

    def write(self, entry_id: str, kind: str, delta: str) -> None:
        self.emit(f"{kind}-delta", id=entry_id, delta=delta)

    def close_part(self, entry_id: str, kind: str, *, is_void: bool) -> None:
        self.emit(f"{kind}-end", id=entry_id, providerMetadata={"natter": {"discarded": True}} if is_void else None)

    def take_back(self, entry_id: str) -> None:
        if self._can_reset:
            self.emit("reset-step")
            self._is_step_empty = True

    def call(self, entry_id: str, call: ToolCall) -> None:
        self._is_step_empty = False
        self._input(call, is_natters=True)

    def result(self, result: ToolMessage) -> None:
        call_id = result.call_id
        if not is_denial(result):
            state, fields = outcome_of(result)
            self.emit(f"tool-{state}", toolCallId=call_id, providerExecuted=True, **fields)
            return
        if call_id not in self._approvals:  # frontends expect a denied part to have an `approval`
            self.emit("tool-approval-request", approvalId=call_id, toolCallId=call_id)
        self.emit("tool-output-denied", toolCallId=call_id)

    async def pause(self, client: Client, waits: Sequence[Wait]) -> None:
        for wait in waits:
            call = call_for(wait)
            self._input(call, is_natters=isinstance(wait, PendingApproval))
            if isinstance(wait, PendingApproval):
                self.emit("tool-approval-request", approvalId=call.id, toolCallId=call.id, reason=wait.reason or None)
        self._end("tool-calls")

    async def finish(self, client: Client, reply: Reply | None) -> None:
        if reply is None:
            self._end("stop")
            return
        facts = {"stop_reason": reply.stop_reason, "entry_id": reply.entry_id, "usage": reply.usage}
        self._end(_FINISH_REASONS.get(reply.stop_reason or "", "stop"), facts)

    def fail(self, problem: Problem) -> None:
        """The error's text is what the body of an error response would be."""
        self._end_step()
        self.emit("error", errorText=msgspec.json.encode({"error": problem}).decode())
        self._end("error")

    def _input(self, call: ToolCall, *, is_natters: bool) -> None:
        fields = {"toolCallId": call.id, "toolName": call.name, "input": call.arguments}
        self.emit("tool-input-available", providerExecuted=is_natters, **fields)

    def _close_asides(self) -> None:
        """No result will come for these parts, and the frontend would keep sending their answers."""
        for key, answer in self._asides.items():
            if isinstance(answer, Decision) and not answer.approved:
                self.emit("tool-output-denied", toolCallId=key)
            else:
                output = answer.content if isinstance(answer, Output) else None
                self.emit("tool-output-available", toolCallId=key, output=output or "Allowed.", providerExecuted=True)

    def _end_step(self) -> None:
        if self._is_in_step:
            self._is_in_step = False
            self.emit("finish-step")

    def _end(self, reason: str, metadata: dict[str, Any] | None = None) -> None:
        self._end_step()
        self.emit("finish", finishReason=reason, messageMetadata=metadata)
        self._has_ended = True
