"""Synadia's own client, and a look at the wire beneath it."""

import asyncio
import json

from synadia_ai.agents import Agents, DiscoverFilter, Envelope, Query, ResponseChunk

from natter import tool
from tests.rig import until

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"


def gated_tool():
    """A tool named `slow` that returns once `gate` is set, and notes its calls."""
    gate, calls = asyncio.Event(), []

    @tool
    async def slow(value: str) -> str:
        """Waits."""
        calls.append(value)
        await gate.wait()
        return value

    return slow, gate, calls


class Caller:
    def __init__(self, rig, client):
        self.rig, self.client, self.agents = rig, client, Agents(nc=client)
        self.subject = f"agents.prompt.natter.default.{rig.prefix}"
        self._agent = None

    async def start(self, synadia=(), nats=(), **options):
        """A replica that speaks the protocol."""
        nats = {"partitions": 2} | dict(nats)
        return await self.rig.start(synadia={"enabled": True} | dict(synadia), nats=nats, **options)

    async def discover(self):
        return await self.agents.discover(timeout=0.15, filter=DiscoverFilter(session_name=self.rig.prefix))

    async def stream(self, text, timeout=20, **fields):
        self._agent = self._agent or (await until(self.discover))[0]
        async for chunk in self._agent.prompt(Envelope(prompt=text, **fields), timeout=timeout):
            yield chunk

    async def ask(self, text, answer=None, **fields):
        """The whole text. Each query gets `answer`."""
        pieces = []
        async for chunk in self.stream(text, **fields):
            if isinstance(chunk, Query):
                await chunk.reply(answer)
            elif isinstance(chunk, ResponseChunk):
                pieces.append(chunk.text)
        return "".join(pieces)

    async def send(self, body, reply=None):
        wire = Wire()
        reply = reply or self.client.new_inbox()
        await self.client.subscribe(reply, cb=wire.keep)
        await self.client.publish(self.subject, body if isinstance(body, bytes) else json.dumps(body).encode(), reply)
        return wire


class Wire:
    """All that comes on one reply subject."""

    def __init__(self):
        self.messages = []

    async def keep(self, message):
        self.messages.append(message)

    def data_of(self, kind):
        chunks = [json.loads(message.data) for message in self.messages if message.data and not message.headers]
        return [chunk["data"] for chunk in chunks if chunk["type"] == kind]

    @property
    def text(self):
        return "".join(self.data_of("response"))

    async def ended(self):
        await until(lambda: self.messages and not self.messages[-1].data and not self.messages[-1].headers)
        return self

    async def error(self):
        """The status and the body of the message before the terminator."""
        failure = (await self.ended()).messages[-2]
        return int(failure.headers["Nats-Service-Error-Code"]), json.loads(failure.data)

    async def answer(self):
        assert not any(message.headers for message in (await self.ended()).messages), self.messages[-2].data
        return self.text
