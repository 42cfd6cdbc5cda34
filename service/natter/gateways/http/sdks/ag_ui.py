"""AG-UI: a run's input, its events, and snapshots of the messages."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from litestar import Response, Router, post
from litestar.params import JSONBody
from msgspec import Struct

from natter.agent.events import Reply
from natter.agent.messages import (
    AssistantMessage,
    Content,
    Image,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
    text_of,
)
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
    Attachment,
    Record,
    Wait,
    calls_of,
    is_aside,
    is_question,
    part_to_show,
    prompt_id,
    question_of,
    reached,
    read_back,
    results_in,
    said_in,
    waits_for_user,
)
from natter.gateways.http.sse import MEDIA_TYPE
from natter.protocol.responses import PendingApproval, SessionState

Json = dict[str, Any]

_MAX_NEW_MESSAGES = 16
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class PartSource(Struct, rename="camel"):
    type: Literal["data", "url"]
    value: str
    mime_type: str = ""


class ContentPart(Struct):
    type: Literal["text", "image", "document"]
    text: str = ""
    source: PartSource | None = None
    metadata: Any = None


class _UserMessage(Struct):
    id: MessageId
    content: str | list[ContentPart]


class _ToolMessage(Struct, rename="camel"):
    tool_call_id: str
    content: str | list[ContentPart] = ""
    error: str | None = None


class _Approval(Struct):
    approved: bool
    reason: str | None = None


class FrontendTool(Struct):
    name: str
    description: str = ""
    parameters: Json | None = None


class ResumeEntry(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunAgentInput(Struct, rename="camel"):
    """Of `messages`, natter takes those of the user and of tools that come after the assistant's last."""

    thread_id: str
    run_id: str
    messages: list[Json] = []
    tools: list[FrontendTool] | None = None
    context: list[Json] | None = None
    forwarded_props: Any = None
    resume: list[ResumeEntry] | None = None


@post("/", status_code=200, media_type=MEDIA_TYPE, request_max_body_size=MAX_BODY_BYTES, middleware=[bounding_bodies])
async def ag_ui_run(caller: Calling, data: JSONBody[RunAgentInput]) -> Response[Any]:
    """The `url` of an `HttpAgent`. A run with nothing new loads the messages, and follows what is under way."""
    try:
        inputs = _inputs(data)
    except msgspec.ValidationError as error:
        raise HttpError("invalid_message", f"`messages` or `resume`: {error}") from None
    return Relay(caller, caller.thread(data.thread_id), RunEvents(data), inputs).response()


router = Router("/ag-ui", tags=["AG-UI"], route_handlers=[ag_ui_run])


def _inputs(run: RunAgentInput) -> Inputs:
    props = run.forwarded_props if isinstance(run.forwarded_props, dict) else {}
    inputs = Inputs(replaces=props.get("regenerate") is True)
    inputs.metadata = {key: value for key, value in {"context": run.context, "forwardedProps": props}.items() if value}
    inputs.client_tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters or {"type": "object"}}
        for tool in run.tools or ()
    ]
    for message in reversed([*itertools.takewhile(lambda one: one.get("role") != "assistant", run.messages[::-1])]):
        if message.get("role") == "user":
            said = msgspec.convert(message, _UserMessage)
            inputs.messages.append(NewMessage(said.id, _parts(said.content)))
        elif message.get("role") == "tool":
            result = msgspec.convert(message, _ToolMessage)
            inputs.answers[result.tool_call_id] = Output(result.error or _output(result.content), bool(result.error))
    if len(inputs.messages) > _MAX_NEW_MESSAGES:
        raise HttpError("too_large", f"a run may bring {_MAX_NEW_MESSAGES} new messages")
    for entry in run.resume or ():
        inputs.answers[entry.interrupt_id] = _answer(entry)
    return inputs


def _parts(content: str | list[ContentPart]) -> list[str | Attachment]:
    def attachment(part: ContentPart, source: PartSource) -> Attachment:
        url = source.value if source.type == "url" else f"data:{source.mime_type};base64,{source.value}"
        filename = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
        return Attachment(url, source.mime_type or part.type, str(filename or ""))

    if isinstance(content, str):
        return [content]
    return [attachment(part, part.source) if part.source else part.text for part in content]


def _output(content: str | list[ContentPart]) -> list[Json] | str:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in _parts(content)
    ]


def _answer(entry: ResumeEntry) -> Decision | Output:
    is_cancelled = entry.status == "cancelled"
    if is_question(entry.interrupt_id):
        return Output({"action": "cancel"} if is_cancelled else {"action": "accept", "content": entry.payload})
    if is_cancelled or isinstance(entry.payload, bool):
        return Decision(not is_cancelled and entry.payload)
    approval = msgspec.convert(entry.payload, _Approval)
    return Decision(approval.approved, approval.reason)


class RunEvents(Translator):
    """Keeps a copy of the frontend's messages, since only a snapshot of them all can remove one."""

    def __init__(self, run: RunAgentInput) -> None:
        super().__init__()
        self._run = {"threadId": run.thread_id, "runId": run.run_id}
        self._messages = {str(message.get("id")): message for message in run.messages}
        self._has_started = False

    def start(self, question_id: str | None) -> None:
        self._has_started = True
        self.emit("RUN_STARTED", **self._run)

    async def restore(self, client: Client, state: SessionState) -> list[Record]:
        self.start(None)
        records = await self._send_history(client, waits_for_user(state))
        self.entries = {record.entry_id for record in records}
        self.calls = {call["id"] for one in self._messages.values() for call in _own_calls(one)}
        return records[max((n for n, record in enumerate(records) if record.starts_exchange), default=0) :]

    def begin_message(self) -> None:
        """A message begins with its first part or call."""

    def open_part(self, entry_id: str, kind: str) -> None:
        message_id, role = _id_and_role(entry_id, kind)
        self._messages.setdefault(message_id, {"id": message_id, "role": role, "content": ""})
        if kind == "reasoning":
            self.emit("REASONING_START", messageId=message_id)
        self.emit(f"{kind.upper()}_MESSAGE_START", messageId=message_id, role=role)

    def write(self, entry_id: str, kind: str, delta: str) -> None:
        message_id, role = _id_and_role(entry_id, kind)
        text = f"{self._messages[message_id].get('content', '')}{delta}"
        self._messages[message_id] = {"id": message_id, "role": role, "content": text}
        self.emit(f"{kind.upper()}_MESSAGE_CONTENT", messageId=message_id, delta=delta)

    def close_part(self, entry_id: str, kind: str, *, is_void: bool) -> None:
        message_id, _ = _id_and_role(entry_id, kind)
        self.emit(f"{kind.upper()}_MESSAGE_END", messageId=message_id)
        if kind == "reasoning":
            self.emit("REASONING_END", messageId=message_id)

    def take_back(self, entry_id: str) -> None:
        self._messages.pop(entry_id, None)
        # Clients keep their reasoning if a snapshot has none, so it is emptied.
        if reasoning := self._messages.get(_id_and_role(entry_id, "reasoning")[0]):
            reasoning["content"] = ""
        self.emit("MESSAGES_SNAPSHOT", messages=list(self._messages.values()))

    def call(self, entry_id: str, call: ToolCall) -> None:
        message, shown = self._messages.setdefault(entry_id, {"id": entry_id, "role": "assistant"}), _tool_call(call)
        message["toolCalls"] = [*_own_calls(message), shown]
        self.emit("TOOL_CALL_START", toolCallId=call.id, toolCallName=call.name, parentMessageId=entry_id)
        self.emit("TOOL_CALL_ARGS", toolCallId=call.id, delta=shown["function"]["arguments"])
        self.emit("TOOL_CALL_END", toolCallId=call.id)

    def result(self, result: ToolMessage) -> None:
        message = _tool_message(result)
        if message["id"] not in self._messages:  # the last snapshot brings the result of a call that was left open
            self._messages[message["id"]] = message
            fields = {"messageId": message["id"], "toolCallId": result.call_id, "content": message["content"]}
            self.emit("TOOL_CALL_RESULT", role="tool", **fields)

    async def pause(self, client: Client, waits: Sequence[Wait]) -> None:
        await self._send_history(client, {prompt_id(wait): wait for wait in waits})
        outcome: Json = {"type": "success", "pendingToolCallIds": [wait.call_id for wait in waits]}
        if interrupts := [interrupt for wait in waits if (interrupt := _interrupt(wait))]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        self.emit("RUN_FINISHED", outcome=outcome, **self._run)

    async def finish(self, client: Client, reply: Reply | None) -> None:
        if not reply and (left_open := waits_for_user(await client.state())):
            await self.pause(client, list(left_open.values()))
            return
        if reply:
            # What a tool answered in the model's place is no message of the history.
            await self._send_history(client, {}, [one for one in [self._messages.get(reply.id)] if one])
        outcome = {"type": "cancelled" if reply and reply.status == "aborted" else "success"}
        self.emit("RUN_FINISHED", outcome=outcome, **self._run)

    def fail(self, problem: Problem) -> None:
        if not self._has_started:
            self.start(None)
        self.emit("RUN_ERROR", message=problem.message, code=problem.code)

    async def _send_history(self, client: Client, waits: Mapping[str, Wait], more: Sequence[Json] = ()) -> list[Record]:
        records = await read_back(client)
        own = [one for one in self._messages.values() if one.get("role") in ("system", "developer")]
        messages = {str(one.get("id")): one for one in (*own, *_snapshot(records, waits), *more)}
        # Clients leave the messages that they have in place, and put the others at the end.
        kept = [key for key in self._messages if key in messages]
        if kept != list(messages)[: len(kept)]:
            self.emit("MESSAGES_SNAPSHOT", messages=[])
        self._messages = messages
        self.emit("MESSAGES_SNAPSHOT", messages=list(messages.values()))
        return records


def _snapshot(records: Sequence[Record], waits: Mapping[str, Wait]) -> Iterator[Json]:
    results = results_in(records)
    for record in records:
        if isinstance(record.message, UserMessage):
            yield {"id": record.id, "role": "user", "content": _content(record.message.content)}
        elif isinstance(record.message, AssistantMessage):
            said, calls = said_in(record.message), reached(calls_of(record), results, waits)
            if said["reasoning"]:
                message_id, role = _id_and_role(record.id, "reasoning")
                yield {"id": message_id, "role": role, "content": said["reasoning"]}
            fields = {"content": said["text"], "toolCalls": [_tool_call(call) for call in calls]}
            if any(fields.values()):
                yield {"id": record.id, "role": "assistant"} | {key: value for key, value in fields.items() if value}
            yield from (_tool_message(results[call.id]) for call in calls if call.id in results)


def _id_and_role(entry_id: str, kind: str) -> tuple[str, str]:
    return (entry_id, "assistant") if kind == "text" else (f"{entry_id}-reasoning", "reasoning")


def _own_calls(message: Json) -> list[Json]:
    calls = message.get("toolCalls") if message.get("role") == "assistant" else None
    return calls if isinstance(calls, list) else []


def _tool_call(call: ToolCall) -> Json:
    arguments = msgspec.json.encode(call.arguments).decode()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _tool_message(result: ToolMessage) -> Json:
    message = {"id": f"{result.call_id}-result", "role": "tool", "toolCallId": result.call_id}
    return (
        message
        | {"content": _content(result.content)}
        | ({"error": text_of(result.content)} if result.is_error else {})
    )


def _content(content: Sequence[Content]) -> str | list[Json]:
    if all(isinstance(part, Text) for part in content):
        return text_of(content)
    return [_part(part) for part in content]


def _part(part: Content) -> Json:
    if isinstance(shown := part_to_show(part), str):
        return {"type": "text", "text": shown}
    url, media_type, filename = shown
    source = {"type": "url", "value": url}
    if url.startswith("data:"):
        source = {"type": "data", "value": url.partition(",")[2], "mimeType": media_type}
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "metadata": {"filename": filename}}


def _interrupt(wait: Wait) -> Json | None:
    """None for a frontend's tool, which its next run answers with a tool message."""
    interrupt: Json = {"id": prompt_id(wait), "expiresAt": wait.expires_at}
    interrupt |= {} if is_aside(wait.call_id) else {"toolCallId": wait.call_id}
    if isinstance(wait, PendingApproval):
        return interrupt | {
            "reason": "tool_call",
            "message": wait.reason or f"Allow {wait.tool_name}?",
            "responseSchema": _APPROVAL_SCHEMA,
            "metadata": {"tool_name": wait.tool_name, "arguments": wait.arguments},
        }
    if question := question_of(wait):
        interrupt |= {"reason": "input_required", "message": question.message, "metadata": {"question": question}}
        return interrupt | ({"responseSchema": question.schema} if question.schema else {})
    return None
