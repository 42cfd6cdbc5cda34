"""Builds what providers send, and serves it."""

import collections
import json

from aiohttp import web

from natter.agent.messages import AssistantMessage, Text, ToolMessage, Usage, UserMessage
from natter.agent.model import ModelRequest
from natter.agent.tool import Tool
from natter.llm.chat_completions import CompletionReader
from natter.llm.settings import ModelSettings
from natter.llm.signatures import ModelIdentity

Seen = collections.namedtuple("Seen", "url headers raw body peer")


def user(text="hi"):
    return UserMessage([Text(text)])


def assistant(*content):
    return AssistantMessage(content, "end_turn", Usage(), "other", "elsewhere", "another-model")


def results(message, text="done"):
    return [ToolMessage(call.id, call.name, [Text(text)]) for call in message.calls]


def tool(name, parameters=None):
    return Tool(name, f"The {name} tool.", parameters or {"type": "object"}, None, None)


def ask(*messages, **options):
    return ModelRequest(options.pop("system_prompt", ""), list(messages or [user()]), **options)


def calls_of(message):
    return [(call.name, call.arguments) for call in message.calls]


def sse(*events, done=True):
    body = b"".join(b"data: %s\n\n" % json.dumps(event, ensure_ascii=False).encode() for event in events)
    return body + b"data: [DONE]\n\n" if done else body


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def anthropic_sse(*blocks, stop_reason="end_turn", usage=None):
    """Each block is its opening, then its deltas."""
    events = [{"type": "message_start", "message": {"usage": usage or {"input_tokens": 10, "output_tokens": 1}}}]
    for index, (opening, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 7}})
    return sse(*events, {"type": "message_stop"}, done=False)


OK = sse(chunk(content="ok"), chunk("stop"))
ANTHROPIC_OK = anthropic_sse([{"type": "text", "text": ""}, {"type": "text_delta", "text": "ok"}])


def said(text, item_id="msg_1", **fields):
    return {"type": "message", "id": item_id, "content": [{"type": "output_text", "text": text}], **fields}


def response(*items, status="completed", **fields):
    return {"object": "response", "status": status, "output": list(items), "error": None, **fields}


def response_events(*items, **fields):
    """The events of the Responses API. Text comes three characters at a time."""
    events = [{"type": "response.created", "response": response(status="in_progress")}]
    for index, item in enumerate(items):
        where = {"output_index": index, "item_id": item["id"]}
        opening = {key: item[key] for key in ("type", "id", "call_id", "name") if key in item}
        events.append({"type": "response.output_item.added", "output_index": index, "item": opening})
        streamed = [("function_call_arguments", item.get("arguments", ""), {})]
        streamed += [(part["type"], part.get("text") or part["refusal"], {}) for part in item.get("content", ())]
        for n, part in enumerate(item.get("summary", ())):
            streamed.append(("reasoning_summary_text", part["text"], {"summary_index": n}))
        for kind, text, more in streamed:
            events += [{"type": f"response.{kind}.delta", "delta": piece, **where, **more} for piece in split(text, 3)]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    whole = response(*items, **fields)
    return [*events, {"type": f"response.{whole['status']}", "response": whole}]


def responses_sse(*items, **fields):
    return sse(*response_events(*items, **fields), done=False)


def read(*packets, reader=CompletionReader, request=None, **settings):
    reading = reader(request or ask(), ModelSettings(**settings), ModelIdentity("openai", "test", "m"))
    for packet in packets:
        reading.feed(packet)
    return reading.finish()


def split(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class RawServer:
    """Answers any path with the next of `answers`: bytes, a response, or a handler. After them, it says "ok"."""

    def __init__(self, ssl_context=None):
        self.answers, self.seen = [], []
        self._ssl_context = ssl_context

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._serve, handler_cancellation=True), shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._ssl_context, backlog=512).start()
        self.url = f"{'https' if self._ssl_context else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def body(self):
        return self.seen[-1].body

    async def _serve(self, http):
        raw = await http.content.read()
        peer = http.transport.get_extra_info("peername")
        self.seen.append(Seen(http.raw_path, http.headers, raw, json.loads(raw), peer))
        usual = {"messages": ANTHROPIC_OK, "responses": responses_sse(said("ok"))}.get(http.url.name, OK)
        answer = self.answers.pop(0) if self.answers else usual
        if isinstance(answer, bytes):
            return web.Response(body=answer, content_type="text/event-stream")
        return answer if isinstance(answer, web.Response) else await answer(http)


def error(status, message, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)
