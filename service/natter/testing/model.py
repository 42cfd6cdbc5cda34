"""An OpenAI-compatible model on loopback that answers from a script."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self

from aiohttp import web

from natter.agent.text import describe
from natter.testing.answers import Answer, Completion, Failure, fail, say
from natter.testing.objections import count_tokens, objection_to

Script = Iterable[Answer] | Callable[[dict[str, Any]], Answer | Awaitable[Answer]]

_EVENT_STREAM = {"Content-Type": "text/event-stream"}
_SCRIPT_FAULT = 424  # neither retried nor blamed on the sender's message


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
        self._note(self.requests, request)
        self._note(self.headers, http.headers)
        try:
            return await _send(http, request, self._refusal(request) or await self._answer(request))
        except asyncio.CancelledError:
            self.disconnects += 1
            raise
        except ConnectionError:
            self.disconnects += 1
            return web.Response()

    def _refusal(self, request: dict[str, Any]) -> Failure | None:
        if objection := objection_to(request):
            return self._refuse(objection)
        if self.context_window and (tokens := count_tokens(request)) > self.context_window:
            message = f"The maximum context length is {self.context_window} tokens, but the request has {tokens}."
            return Failure(400, message, code="context_length_exceeded")
        return None

    def _refuse(self, objection: str) -> Failure:
        self._note(self.refusals, objection)
        return fail(400, objection)

    async def _answer(self, request: dict[str, Any]) -> Answer:
        if not callable(self._script):
            return next(self._answers, fail(_SCRIPT_FAULT, "the script has no more answers"))
        try:
            answer = self._script(request)
            return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            return fail(_SCRIPT_FAULT, f"the script raised {describe(error)}")

    def _note(self, record: list[Any], item: Any) -> None:
        record.append(item)
        if len(record) > self._keep:
            del record[0]


async def _send(http: web.Request, request: dict[str, Any], answer: Answer) -> web.StreamResponse:
    match say(answer) if isinstance(answer, str) else answer:
        case Failure() as failure:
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


def _error(failure: Failure) -> web.Response:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    error = {"message": failure.message, "type": kind, "code": failure.code}
    return web.json_response({"error": error}, status=failure.status, headers=failure.headers)
