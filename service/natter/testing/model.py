"""An OpenAI-compatible model on loopback that answers from a script, and refuses what real providers refuse."""

import asyncio
import base64
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from aiohttp import web

from natter.agent.messages import image_type
from natter.agent.text import describe, new_id

_EVENT_STREAM = {"Content-Type": "text/event-stream"}
_SCRIPT_FAULT = 424  # neither retried nor blamed on the sender's message

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_IMAGE_TOKENS = 800


@dataclass(frozen=True)
class Completion:
    """Made by `say` and `call`. Adding two gives one answer with the text and the calls of both."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    finish_reason: str | None = None
    pace_s: float = 0
    input_tokens: int | None = None
    output_tokens: int | None = None

    def __add__(self, other: "Completion") -> "Completion":
        return replace(
            self,
            text=self.text + other.text,
            reasoning=self.reasoning + other.reasoning,
            calls=self.calls + other.calls,
            finish_reason=other.finish_reason or self.finish_reason,
            pace_s=max(self.pace_s, other.pace_s),
        )

    def chunks(self, input_tokens: int) -> Iterator[dict[str, Any]]:
        for delta in self._deltas():
            yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish()}]}
        yield {"choices": [], "usage": self._usage(input_tokens)}

    def whole(self, input_tokens: int) -> dict[str, Any]:
        calls = [_tool_call(name, arguments) for name, arguments in self.calls]
        message = {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": self._finish()}
        return {"choices": [choice], "usage": self._usage(input_tokens)}

    def _deltas(self) -> Iterator[dict[str, Any]]:
        yield from ({"reasoning_content": word} for word in _words(self.reasoning))
        yield from ({"content": word} for word in _words(self.text))
        for index, (name, arguments) in enumerate(self.calls):
            yield {"tool_calls": [{"index": index, **_tool_call(name, "")}]}
            yield from ({"tool_calls": [{"index": index, "function": {"arguments": w}}]} for w in _words(arguments))

    def _finish(self) -> str:
        return self.finish_reason or ("tool_calls" if self.calls else "stop")

    def _usage(self, input_tokens: int) -> dict[str, int]:
        written = len(self.text) + len(self.reasoning) + sum(len(name + arguments) for name, arguments in self.calls)
        prompt = input_tokens if self.input_tokens is None else self.input_tokens
        completion = (written + 3) // 4 if self.output_tokens is None else self.output_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


@dataclass(frozen=True)
class ErrorAnswer:
    status: int
    message: str
    headers: Mapping[str, str] | None = None
    code: str | None = None


Answer = str | bytes | Completion | ErrorAnswer
Script = Iterable[Answer] | Callable[[dict[str, Any]], Answer | Awaitable[Answer]]


def say(
    text: str,
    *,
    reasoning: str = "",
    pace_s: float = 0,
    finish_reason: str | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
) -> Completion:
    """Text, streamed a word at a time with `pace_s` between the chunks."""
    return Completion(text, reasoning, (), finish_reason, pace_s, input_tokens, output_tokens)


def call(name: str, arguments: Mapping[str, Any] | str | None = None, *, text: str = "", **options: Any) -> Completion:
    """A tool call; `call(…) + call(…)` makes several. A string of arguments goes out as it is. Options are `say`'s."""
    encoded = arguments if isinstance(arguments, str) else json.dumps(dict(arguments or {}))
    return replace(say(text, **options), calls=((name, encoded),))


def fail(status: int, message: str = "scripted failure", headers: Mapping[str, str] | None = None) -> ErrorAnswer:
    """An HTTP error with a body like OpenAI's."""
    return ErrorAnswer(status, message, headers)


def _tool_call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": f"call_{new_id()}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


class ScriptedModel:
    """Serves `script` while it is entered: a list of answers given in turn, or a function of the request body.

    A request that a real provider would refuse gets a 400, uses up no answer, and is noted in `refusals`.
    `requests` and `headers` hold the last `keep` requests. `disconnects` counts those the client gave up on.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        context_window: int | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        keep: int = 1000,
    ) -> None:
        self.script = script
        self.context_window = context_window
        self.url = ""
        self.requests: list[dict[str, Any]] = []
        self.headers: list[Mapping[str, str]] = []
        self.refusals: list[str] = []
        self.disconnects = 0
        self._host, self._port, self._keep = host, port, keep

    @property
    def script(self) -> Script:
        """The answers to give. Setting it starts the new script from its beginning."""
        return self._script

    @script.setter
    def script(self, script: Script) -> None:
        self._script = script
        self._answers = iter(() if callable(script) else script)

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=256 << 20)
        app.router.add_post("/v1/chat/completions", self._serve)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, self._port, backlog=4096).start()
        self.url = f"http://{self._host}:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _serve(self, http: web.Request) -> web.StreamResponse:
        try:
            request = json.loads(await http.read())
        except ValueError:
            return _error(self._refuse("the body is not JSON"))
        self._record(self.requests, request)
        self._record(self.headers, http.headers)
        try:
            return await _send(http, request, self._refusal(request) or await self._answer(request))
        except asyncio.CancelledError:
            self.disconnects += 1
            raise
        except ConnectionError:
            self.disconnects += 1
            return web.Response()

    def _refusal(self, request: dict[str, Any]) -> ErrorAnswer | None:
        if problem := request_error(request):
            return self._refuse(problem)
        if self.context_window and (tokens := count_tokens(request)) > self.context_window:
            message = f"The maximum context length is {self.context_window} tokens, but the request has {tokens}."
            return ErrorAnswer(400, message, code="context_length_exceeded")
        return None

    def _refuse(self, problem: str) -> ErrorAnswer:
        self._record(self.refusals, problem)
        return fail(400, problem)

    async def _answer(self, request: dict[str, Any]) -> Answer:
        if not callable(self._script):
            return next(self._answers, fail(_SCRIPT_FAULT, "the script has no more answers"))
        try:
            answer = self._script(request)
            return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            return fail(_SCRIPT_FAULT, f"the script raised {describe(error)}")

    def _record(self, record: list[Any], item: Any) -> None:
        record.append(item)
        if len(record) > self._keep:
            del record[0]


async def _send(http: web.Request, request: dict[str, Any], answer: Answer) -> web.StreamResponse:
    match say(answer) if isinstance(answer, str) else answer:
        case ErrorAnswer() as failure:
            return _error(failure)
        case bytes() as body:
            return web.Response(body=body, headers=_EVENT_STREAM)
        case Completion() as completion if request.get("stream"):
            return await _stream(http, completion, count_tokens(request))
        case Completion() as completion:
            return web.json_response(completion.whole(count_tokens(request)))
    return _error(fail(_SCRIPT_FAULT, f"the script gave {type(answer).__name__}, which is no answer"))


async def _stream(http: web.Request, completion: Completion, input_tokens: int) -> web.StreamResponse:
    events = [b"data: %s\n\n" % json.dumps(chunk).encode() for chunk in completion.chunks(input_tokens)]
    events[-1] += b"data: [DONE]\n\n"
    if not completion.pace_s:
        return web.Response(body=b"".join(events), headers=_EVENT_STREAM)
    response = web.StreamResponse(headers=_EVENT_STREAM)
    await response.prepare(http)
    for event in events[:-2]:
        await response.write(event)
        await asyncio.sleep(completion.pace_s)
    await response.write_eof(b"".join(events[-2:]))
    return response


def _error(failure: ErrorAnswer) -> web.Response:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    error = {"message": failure.message, "type": kind, "code": failure.code}
    return web.json_response({"error": error}, status=failure.status, headers=failure.headers)


def request_error(request: Any) -> str | None:
    """Why a strict provider would answer 400, if it would."""
    try:
        return next(_request_errors(request), None)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return f"malformed request: {error!r}"


def count_tokens(request: dict[str, Any]) -> int:
    """About a token for 4 characters, and a flat rate for an image."""
    characters = len(json.dumps(request["tools"])) if "tools" in request else 0
    for message in request["messages"]:
        characters += sum(len(part["text"]) if "text" in part else 4 * _IMAGE_TOKENS for part in _parts(message))
        characters += sum(len(json.dumps(call["function"])) for call in message.get("tool_calls", ()))
    return (characters + 3) // 4


def _request_errors(request: dict[str, Any]) -> Iterator[str]:
    if not request["messages"]:
        yield "messages is empty"
    if request.get("tools") == []:
        yield "tools is an empty array"
    functions = [tool["function"] for tool in request.get("tools", ())]
    if len({function["name"] for function in functions}) < len(functions):
        yield "tool names must be unique"
    for function in functions:
        yield from _name_errors(function["name"])
        yield from _schema_errors(function["parameters"])
    yield from _pairing_errors(request["messages"])
    for message in request["messages"]:
        yield from _message_errors(message)


def _name_errors(name: str) -> Iterator[str]:
    if not _TOOL_NAME.fullmatch(name):
        yield f"invalid tool name {name!r}"


def _schema_errors(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if schema.get("type") == "object" and "properties" not in schema:
        yield "object schema missing properties"
    if schema.get("type") == "array" and "items" not in schema:
        yield "array schema missing items"
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in (*named, *schema.get("anyOf", ()), schema.get("items")):
        yield from _schema_errors(child)


def _pairing_errors(messages: list[dict[str, Any]]) -> Iterator[str]:
    seen: set[str] = set()
    unanswered: set[str] = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                yield "a tool message does not follow its call"
            unanswered.discard(message["tool_call_id"])
        elif unanswered:
            yield "a tool call is not followed by its result"
        for call in message.get("tool_calls", ()):
            if not call["id"] or call["id"] in seen:
                yield "tool call IDs must be present and unique"
            seen.add(call["id"])
            unanswered.add(call["id"])


def _message_errors(message: dict[str, Any]) -> Iterator[str]:
    role, parts = message["role"], _parts(message)
    if not (parts or message.get("tool_calls")) or any(part.get("text") == "" for part in parts):
        yield f"empty {role} message"
    for file in [part["file"] for part in parts if part["type"] == "file"]:
        if role != "user" or not (file["filename"] and file["file_data"].startswith("data:application/pdf;base64,")):
            yield "a file must be a named PDF in a user message"
    for url in [part["image_url"]["url"] for part in parts if part["type"] not in ("text", "file")]:
        if role != "user":
            yield f"an image in a {role} message"
        if url.startswith("data:") and not image_type(base64.b64decode(url.partition(",")[2][:24])):
            yield "invalid image data"
    for call in message.get("tool_calls", ()):
        yield from _name_errors(call["function"]["name"])
        if not isinstance(json.loads(call["function"]["arguments"]), dict):
            yield "tool call arguments must be a JSON object"


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
