"""A service in the test's own event loop, with a scripted model, on a real nats-server."""

import asyncio
import contextlib
import inspect
import json
import re
import time
import uuid

import aiohttp

from natter.agent.settings import to_section
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, Response
from natter.cluster.ownership import delete_consumer, read_claims
from natter.protocol.subjects import Names, to_token
from natter.runtime.config import Config
from natter.runtime.service import Service
from natter.testing import ScriptedModel, ToolServer, call


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def user_texts(request):
    return [text_of(message) for message in request["messages"] if message["role"] == "user"]


def echo(request):
    """`call TOOL VALUE` calls a tool and reports its result; anything else lists the user's messages."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return f"tool said {text_of(last)}"
    if found := re.fullmatch(r"call (\S+) (.*)", text_of(last)):
        return call(found[1], {"value": found[2]})
    return "heard " + "|".join(user_texts(request))


async def until(condition, seconds=20):
    """Waits for a sync or async condition, and returns its value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"not within {seconds} s"
        await asyncio.sleep(0.01)


class Rig:
    """With `watch`, `replies`, `events`, `deltas` and `dead` collect what is published, as dictionaries."""

    def __init__(self, nats_url, prefix, watch=True):
        self._watch = watch
        self.nats_url, self.prefix, self.names = nats_url, prefix, Names(prefix)
        self.model = ScriptedModel(echo)
        self.replies, self.events, self.deltas, self.dead = [], [], [], []
        self._mcp, self._running = [], {}
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        await self._stack.enter_async_context(self.model)
        self.connection = await Connection.open(self.nats_url)
        self.js = JetStream(self.connection)
        watched = {"reply.*": self.replies, "event.>": self.events, "delta.*": self.deltas}
        for subject, seen in (watched | {"dead": self.dead, "dead.*": self.dead}).items():
            if self._watch:
                await self.collect(f"{self.prefix}.{subject}", seen)
        return self

    async def __aexit__(self, *_):
        for service in list(self._running):
            await self.crash(service)
        await self._stack.aclose()
        with contextlib.suppress(Exception):  # frees the storage that the inbox reserves
            await self.js.call(f"STREAM.DELETE.{self.names.inbox_stream}", None, Response)
        await self.connection.close()

    async def collect(self, subject, seen=None):
        seen = [] if seen is None else seen

        async def keep(message):
            seen.append(json.loads(message.data) | {"_subject": message.subject})

        await self.connection.subscribe(subject, keep)
        await self.connection.flush()
        return seen

    async def serve_tools(self, *tools, **settings):
        """Puts the tools on NATS as an MCP server, for the replicas that start after this."""
        name = f"server{len(self._mcp)}"
        server = ToolServer(self.nats_url, f"mcp.{self.prefix}.{name}", tools)
        self._mcp.append({"name": name, "subject": server.subject} | settings)
        return await self._stack.enter_async_context(server)

    def sections(self, **sections):
        base = {
            "nats": {"url": self.nats_url, "prefix": self.prefix, "inbox_max_bytes": 16 << 20},
            "llm": {"base_url": self.model.url, "model": "scripted", "api_key_env": ""},
            "http": {"listen": "127.0.0.1:0"},
        }
        return {"mcp": self._mcp} | sections | {name: keys | sections.get(name, {}) for name, keys in base.items()}

    async def start(self, python_tools=(), hooks=(), wait=True, **sections):
        """Starts a replica. Each keyword adds keys to that section of its configuration."""
        service = Service(to_section(self.sections(**sections), Config), tools=python_tools, hooks=hooks)
        task = self._running[service] = asyncio.create_task(service.run())
        if wait:
            await until(lambda: task.done() or service.why_not_ready() is None)
            if task.done():
                self._running.pop(service).result()
        return service

    async def stop(self, service):
        service.stop()
        await self._running.pop(service)

    async def crash(self, service, *, forget=False):
        """With `forget`, the others need not wait for the replica's key to expire."""
        task = self._running.pop(service)
        task.cancel()
        await asyncio.wait([task])
        if forget:
            await self.forget(service.setup.replica)

    async def forget(self, replica):
        for claim in await read_claims(self.js, self.names):
            if claim.replica == replica:
                await delete_consumer(self.js, self.names, claim.consumer)
        bucket = self.names.members_bucket
        await self.js.purge(f"KV_{bucket}", f"$KV.{bucket}.*.{replica}")

    def publish(self, subject, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.connection.publish(f"{self.prefix}.{subject}", data, headers=headers)

    def send(self, sender, content=None, channel="chat", **fields):
        body = {"id": uuid.uuid4().hex} | ({} if content is None else {"content": content}) | fields
        self.publish(f"{channel}.{to_token(sender)}", body)
        return body["id"]

    async def reply(self, message_id, seconds=20):
        return await until(lambda: next((r for r in self.replies if message_id in r["in_reply_to"]), None), seconds)

    async def ask(self, sender, content=None, **fields):
        return await self.reply(self.send(sender, content, **fields))

    async def answer(self, sender, content, **fields):
        """The text of a reply that must succeed."""
        reply = await self.ask(sender, content, **fields)
        assert reply["status"] == "ok", (reply.get("error"), self.model.refusals)
        return text_of(reply)

    async def event(self, event_type, **fields):
        wanted = ({"type": event_type} | fields).items()
        return await until(lambda: next((e for e in self.events if wanted <= e.items()), None))

    async def api(self, verb, sender, **body):
        subject = self.names.api(verb, to_token(sender))
        return json.loads((await self.connection.request(subject, json.dumps(body).encode(), timeout_s=20)).data)

    async def get(self, service, path):
        async with aiohttp.request("GET", f"http://127.0.0.1:{service.http_port}{path}") as response:
            return response.status, await response.text()

    async def inbox_is_empty(self):
        return (await self.js.info(self.names.inbox_stream)).state.messages == 0
