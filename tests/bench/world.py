"""natter as processes, with a nats-server, the benchmark's model and a tool server around it."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import msgspec
import psutil

from natter.agent.stamps import new_id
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


def cpu_seconds(processes):
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def tool_definition(number, revision=0):
    value = {"type": "string"} | ({"maxLength": 100 + revision * 1000 + number} if revision else {})
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    return {"name": f"tool{number}", "description": "The weather in a city.", "inputSchema": schema}


class World:
    """Replicas have default settings, apart from the `NATTER_*` variables that a measure passes."""

    def __init__(self, model_url, replicas=1, **variables):
        self.tools = [tool_definition(number) for number in range(10)]
        self.listings = self.calls = 0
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
            self.server = stack.enter_context(NatsServer())
            self.connection = await Connection.open(self.server.url)
            stack.push_async_callback(self.connection.close)
            await self.connection.subscribe("mcp.bench", self._on_mcp)
            await self.connection.subscribe("natter.reply.*", self._on_reply)
            await self.connection.flush()
            for port in self._ports:
                self.replicas.append(stack.enter_context(self._start(port)))
                stack.callback(self.replicas[-1].kill)
            await until(self._is_settled, 60)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def turn(self, sender):
        """One standard turn. Returns its seconds from message to reply."""
        reply = self._waiting[sender] = asyncio.get_running_loop().create_future()
        sent_at = time.perf_counter()
        self.connection.publish(f"natter.chat.{sender}", msgspec.json.encode({"id": new_id(), "content": "weather?"}))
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
        with (self.server.folder / f"natter-{port}.log").open("wb") as log:
            return subprocess.Popen([sys.executable, "-m", "natter", "serve"], env=environment, stderr=log)

    async def _is_settled(self):
        await asyncio.sleep(0.2)
        with contextlib.suppress(aiohttp.ClientError):
            owned = await self.metric("natter_partitions_owned")
            return sum(owned) >= 19 and max(owned) - min(owned) <= 2
        return False

    async def _on_reply(self, message):
        reply = msgspec.json.decode(message.data)
        if waiting := self._waiting.pop(reply["sender_id"], None):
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
