"""natter as processes, with a nats-server, the benchmark's model and a tool server around it."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import msgspec
import psutil

from natter.agent.text import new_id
from natter.bus.connection import Connection
from natter.testing import NatsServer
from natter.testing.nats_server import free_port
from tests.rig import until

HERE = Path(__file__).parent
TOOLS_A_PAGE = 20


@contextlib.contextmanager
def model_server(pace_s=0.0):
    port = free_port()
    with subprocess.Popen([sys.executable, HERE / "model_server.py", str(port), str(pace_s)], stdout=-1) as process:
        try:
            process.stdout.readline()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def senders(count, stem="s"):
    return [f"{stem}{number}" for number in range(count)]


def cpu_seconds(processes):
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def tool_definition(number, revision=0):
    value = {"type": "string"} | ({"maxLength": 100 + revision * 1000 + number} if revision else {})
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    return {"name": f"tool{number}", "description": "The weather in a city.", "inputSchema": schema}


class World:
    """Replicas have default settings, apart from the `NATTER_*` variables that a measure passes.

    `source` is a folder with another version of the package.
    """

    def __init__(self, model_url, replicas=1, binary=None, source=None, **variables):
        self.tools = [tool_definition(number) for number in range(10)]
        self.listings = self.calls = self.answers = 0
        self._binary, self._source = binary, source
        self.replicas, self._ports = [], [free_port() for _ in range(replicas)]
        self._variables = {
            "LLM__BASE_URL": model_url,
            "LLM__MODEL": "m",
            "MCP__BENCH__SUBJECT": "mcp.bench",
        } | variables
        self._waiting = {}
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            self.server = stack.enter_context(self.new_server())
            self.connection = await Connection.open(self.server.url)
            stack.push_async_callback(self.connection.close)
            await self.connection.subscribe("mcp.bench", self._on_mcp)
            await self.connection.subscribe("natter.reply.*", self._on_reply)
            await self.connection.flush()
            stack.callback(self._kill)
            await self.start_and_settle()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def new_server(self):
        return NatsServer(binary=self._binary)

    def start(self):
        self.replicas = [self._start(port) for port in self._ports]

    async def start_and_settle(self):
        self.start()
        await until(self.is_settled, 60)

    async def stop(self):
        for replica in self.replicas:
            replica.terminate()
        await until(lambda: all(replica.poll() is not None for replica in self.replicas), 60)

    def send(self, sender, content, **fields):
        body = {"id": new_id(), "content": content} | fields
        self.connection.publish(f"natter.chat.{sender}", msgspec.json.encode(body))

    async def turn(self, sender, content="weather?"):
        """One standard turn. Returns its seconds from message to reply."""
        reply = self._waiting[sender] = asyncio.get_running_loop().create_future()
        sent_at = time.perf_counter()
        self.send(sender, content)
        async with asyncio.timeout(120):
            answer = await reply
        assert answer["status"] == "ok" and "word49" in answer["content"][0]["text"], answer
        return time.perf_counter() - sent_at

    async def talk(self, senders, turns, at_once=None):
        """Each sender takes its turns one after another."""
        line = iter(senders)

        async def one_after_another():
            return [await self.turn(sender) for sender in line for _ in range(turns)]

        lanes = await asyncio.gather(*(one_after_another() for _ in range(at_once or len(senders))))
        return [seconds for lane in lanes for seconds in lane]

    async def measure(self, senders, turns, at_once=None):
        calls, count = self.calls, len(senders) * turns
        cpu, server_cpu = cpu_seconds(self.replicas), cpu_seconds([self.server.process])
        latencies = await self.talk(senders, turns, at_once)
        assert self.calls - calls == count
        return {
            "cpu_ms": (cpu_seconds(self.replicas) - cpu) / count * 1000,
            "server_cpu_ms": (cpu_seconds([self.server.process]) - server_cpu) / count * 1000,
            "turn_ms": sum(latencies) / count * 1000,
            "memory_mb": self.memory_mb(),
        }

    def memory_mb(self):
        return sum(psutil.Process(replica.pid).memory_info().rss for replica in self.replicas) / 1e6

    def peak_mb(self):
        """The most that a replica has ever held, by Linux's own count."""
        statuses = [Path(f"/proc/{replica.pid}/status").read_text() for replica in self.replicas]
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) * 1024 / 1e6

    async def metric(self, name):
        """Its value on each replica."""
        values = []
        for port in self._ports:
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
                lines = (await response.text()).splitlines()
            values.append(sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", name + "{"))))
        return values

    def _start(self, port):
        keys = {"NATS__URL": self.server.url, "HTTP__LISTEN": f"127.0.0.1:{port}", "LLM__API_KEY_ENV": ""}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NATTER_")}
        environment |= {f"NATTER_{name}": str(value) for name, value in (keys | self._variables).items()}
        environment |= {"PYTHONPATH": self._source} if self._source else {}
        with (self.server.folder / f"natter-{port}.log").open("wb") as log:
            return subprocess.Popen([sys.executable, "-m", "natter", "serve"], env=environment, stderr=log)

    def _kill(self):
        for replica in self.replicas:
            replica.kill()
            replica.wait()

    async def is_settled(self):
        await asyncio.sleep(0.2)
        with contextlib.suppress(aiohttp.ClientError):
            owned = await self.metric("natter_partitions_owned")
            return sum(owned) >= 19 and max(owned) - min(owned) <= 2
        return False

    async def _on_reply(self, message):
        reply = msgspec.json.decode(message.data)
        self.answers += reply["status"] == "ok"
        if (waiting := self._waiting.pop(reply["sender_id"], None)) and not waiting.done():
            waiting.set_result(reply)

    async def _on_mcp(self, message):
        request = msgspec.json.decode(message.data)
        if request["method"] == "tools/call":
            self.calls += 1
            result = {"content": [{"type": "text", "text": f"Sunny in {request['params']['arguments']['value']}"}]}
        else:
            end = int(request["params"].get("cursor", 0)) + TOOLS_A_PAGE
            result = {"tools": self.tools[end - TOOLS_A_PAGE : end]}
            result |= {"nextCursor": str(end)} if end < len(self.tools) else {}
            self.listings += end >= len(self.tools)
        self.connection.publish(
            message.reply, json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()
        )
