"""Replicas and NATS clusters as real processes on loopback, and the ways to make them fail."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import psutil

from natter.agent.errors import BusError
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream, Response
from natter.bus.streams import read_inbox
from natter.cluster.ownership import read_claims
from natter.protocol.subjects import to_token
from natter.testing import NatsServer
from natter.testing.nats_binary import find_nats_server
from tests.rig import until

PATIENCE_S = 60
_ROOT = Path(__file__).parents[2]


class Process:
    """One `natter serve`, of this checkout unless another `natter` command is given."""

    def __init__(self, stem, sections, natter=None):
        config, self._log = stem.with_suffix(".toml"), stem.with_suffix(".log")
        config.write_text("".join(f"{name} = {_toml(value)}\n" for name, value in sections.items()))
        environment = os.environ | ({} if natter else {"PYTHONPATH": f"{_ROOT / 'service'}{os.pathsep}{_ROOT}"})
        with self._log.open("wb") as log:
            command = [*([natter] if natter else [sys.executable, "-m", "natter"]), "serve", "--config", str(config)]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self._port = None

    @property
    def is_running(self):
        return self._process.poll() is None

    @property
    def name(self):
        return self.logged("starting")[0]["replica"]

    def logged(self, value, key="event_type"):
        lines = self._log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"{key}":"{value}"' in line]

    async def status_of(self, path):
        """None until the process listens."""
        assert self.is_running, self._log.read_text()[-3000:]
        if not self._port:
            await asyncio.sleep(0.1)
            sockets = psutil.Process(self._process.pid).net_connections()
            self._port = next((one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN), None)
            return None
        await asyncio.sleep(0.04)
        async with aiohttp.request("GET", f"http://127.0.0.1:{self._port}{path}") as response:
            return response.status

    async def until_status(self, path, status):
        async def has_it():
            return await self.status_of(path) == status

        await until(has_it, PATIENCE_S)

    async def ready(self):
        await self.until_status("/readyz", 200)
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def terminate(self):
        self._process.terminate()

    async def exit_status(self):
        await until(lambda: not self.is_running, PATIENCE_S)
        return self._process.returncode


class Fleet(contextlib.AbstractContextManager):
    """The replicas of one deployment. `rig` gives their configuration, and a connection to look through."""

    def __init__(self, rig, folder):
        self.processes = []
        self._rig, self._folder = rig, folder

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def spawn(self, natter=None, /, **sections):
        stem = self._folder / f"replica{len(self.processes)}"
        self.processes.append(Process(stem, self._rig.sections(**sections), natter))
        return self.processes[-1]

    async def start(self, count, **sections):
        """So many replicas, once the partitions are spread over them."""
        started = [self.spawn(**sections) for _ in range(count)]
        for process in started:
            await process.ready()
        await self.spread_over(started)
        return started

    async def partitions_of(self, process):
        name = process.name
        return [claim.partition for claim in await read_claims(self._rig.js, self._rig.names) if claim.replica == name]

    async def spread_over(self, processes):
        js, names = self._rig.js, [process.name for process in processes]

        async def is_even():
            await asyncio.sleep(0.1)
            with contextlib.suppress(BusError):
                inbox, claims = await read_inbox(js, self._rig.names), await read_claims(js, self._rig.names)
                owners = [claim.replica for claim in claims if claim.partition < inbox.partitions]
                shares = [owners.count(name) for name in names]
                served = sorted(claim.partition for claim in claims if claim.replica in names)
                return served == list(inbox.numbers) and max(shares) - min(shares) <= 1

        await until(is_even, PATIENCE_S)

    async def sender_on(self, process, stem="ann"):
        return sender_in(min(await self.partitions_of(process)), stem)


def sender_in(partition, stem, partitions=16):
    candidates = (f"{stem}{number}" for number in range(10_000))
    return next(sender for sender in candidates if _fnv1a(to_token(sender)) % partitions == partition)


def _fnv1a(token):
    """The hash behind NATS's `partition()`."""
    value = 0x811C9DC5
    for byte in token.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return value


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@contextlib.asynccontextmanager
async def nats_servers(count, binary=None, more=""):
    """One server, or a cluster whose clients know only the addresses that they were given."""
    binary = binary or find_nats_server()
    for _ in range(6):
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(NatsServer(config=one + more, binary=binary)) for one in _configs(count)]
            if await can_place_a_stream(servers[0].url, count):
                yield servers
                return
    raise AssertionError("the servers form no cluster")


def account_with(max_file):
    """Configuration for the one account, in which a connection with no login lands."""
    account = f"accounts {{ APP {{ jetstream {{ max_file: {max_file} }}, users: [{{user: app, password: app}}] }} }}"
    return f"\n{account}\nno_auth_user: app"


def set_quota(servers, max_file):
    """For servers that were started with `account_with`."""
    for server in servers:
        config = server.folder / "nats.conf"
        config.write_text(re.sub(r"max_file: -?\d+", f"max_file: {max_file}", config.read_text()))
        server.process.send_signal(signal.SIGHUP)


def _configs(count):
    ports = list(itertools.islice(_route_ports(), count))
    routes = json.dumps([f"nats://127.0.0.1:{port}" for port in ports])
    cluster = "server_name: s{0}\ncluster {{ name: c, listen: 127.0.0.1:{0}, no_advertise: true, routes: {1} }}"
    return [cluster.format(port, routes) if count > 1 else "" for port in ports]


async def can_place_a_stream(url, copies):
    """Now and then, three new 2.10 servers that start together never come to place a stream on all three."""
    js, deadline = JetStream(await Connection.open(url)), time.monotonic() + 10
    try:
        while time.monotonic() < deadline:
            with contextlib.suppress(BusError):
                return await js.call("STREAM.CREATE.TRIAL", {"name": "TRIAL", "num_replicas": copies}, Response, 1)
            await asyncio.sleep(0.2)
    finally:
        await js.connection.close()


def _route_ports():
    """Free ones from below the ephemeral range, where no outgoing connection takes one before its server is up."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


class Link:
    """A network between a replica and the servers. What is sent during a stall arrives after it."""

    def __init__(self, servers):
        self.urls = []
        self._servers, self._listeners, self._writers = servers, [], set()
        self._flowing, self._is_down = asyncio.Event(), False
        self._flowing.set()

    async def __aenter__(self):
        for server in self._servers:
            listener = await asyncio.start_server(lambda *ends, to=server.port: self._join(to, *ends), "127.0.0.1", 0)
            self._listeners.append(listener)
            self.urls.append(f"nats://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        return self

    async def __aexit__(self, *_):
        self.resume()
        for end in (*self._listeners, *self._writers):
            end.close()

    def stall(self):
        self._flowing.clear()

    async def drop(self, seconds):
        """Closes the connections, and new ones for so long."""
        self._is_down = True
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.sleep(seconds)
        self._is_down = False

    def resume(self):
        self._flowing.set()

    async def _join(self, port, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            if self._is_down:
                return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError, RuntimeError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
