"""natter and its durable peers, each as processes with a store of its own, behind the same few methods.

A peer is a worker that prints `ready`, and then answers lines of JSON with lines of JSON, in any order:

    {"id", "text", "conversation", "orphaned_by"?}  ->  {"id", "text", "conversation", "calls"}

`conversation` is null for a new one, and `calls` counts the worker's tool calls. No peer has an inbox, so after a kill
the open requests are sent again, with the dead worker's ID in `orphaned_by`.
"""

import asyncio
import contextlib
import json
import secrets
import sqlite3
import tempfile
from pathlib import Path
from subprocess import PIPE

import psutil

import natter
from natter.agent.text import new_id
from natter.testing import NatsServer
from natter.testing.nats_server import free_port
from tests import postgres
from tests.bench.peer_runner import HERE, node_peer, package_version, python_with
from tests.bench.world import World
from tests.programs import output_of
from tests.rig import until


def tree_cpu_seconds(pid):
    """Of a process and its children, those that have ended too."""
    parent = psutil.Process(pid)
    seconds = sum(parent.cpu_times()[:4])
    for child in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


class Natter(World):
    name, can_have_spare = "natter", True

    def __init__(self, model_url, syncs):
        super().__init__(model_url)
        self.version, self._syncs, self._empty = natter.__version__, syncs, None

    def new_server(self):
        server = NatsServer(jetstream=False)
        keys = {"store_dir": str(server.folder)} | ({"sync_interval": "always"} if self._syncs else {})
        with (server.folder / "nats.conf").open("a") as config:
            config.write(f"jetstream {json.dumps(keys)}\n")
        return server

    @property
    def serving(self):
        """How many processes share the senders."""
        return len(self.replicas)

    def cpu_seconds(self):
        return tree_cpu_seconds(self.replicas[0].pid), tree_cpu_seconds(self.server.process.pid)

    async def stored(self):
        """Bytes since the first call: on disk, on disk without what expires, and before compression.

        The journal starts with megabytes of filler that compress to nothing, and must not count towards the ratio.
        """
        await asyncio.sleep(1)  # a block that has just filled up is still being compressed
        streams = await self.connection.client.jetstream().streams_info()
        self._empty = self._empty or {one.config.name: one.state.bytes for one in streams}
        raw = {one.config.name: one.state.bytes - self._empty[one.config.name] for one in streams}
        sizes = {name: self._on_disk(name, size) for name, size in raw.items()}
        total = sum(sizes.values())
        return {"all": total, "lasting": total - sizes["NATTER_OUTBOX"], "raw": sum(raw.values())}

    def _on_disk(self, stream, raw):
        """A block is compressed once it is full. The last one, much of a short run, counts at the others' ratio."""
        blocks = self.server.folder.glob(f"**/streams/{stream}/msgs/*.blk")
        *full, last = [path.stat().st_size for path in sorted(blocks, key=lambda path: int(path.stem))]
        return raw * sum(full) / (raw - last) if full and raw - last > 1e6 else raw

    async def add_spare(self):
        self._ports.append(free_port())
        self.replicas.append(self._start(self._ports[-1]))
        await until(self.is_settled, 60)

    async def kill_and_replace(self):
        killed = self.replicas.pop(0)
        killed.kill()
        killed.wait()
        if self.replicas:
            del self._ports[0]
        else:
            self.start()


class Peer:
    can_have_spare, serving = True, 1

    def __init__(self, model_url, syncs):
        self.calls, self._earlier_calls = 0, 0
        self._model_url, self._syncs = model_url, syncs
        self._conversations, self._open, self._spare = {}, {}, None
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as self._stack:
            self.open_store()
            self._use(*await self._start("first"))
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def turn(self, sender, content="weather?"):
        request = {"id": new_id(), "text": content, "conversation": self._conversations.get(sender)}
        reply = asyncio.get_running_loop().create_future()
        self._open[request["id"]] = request, reply
        self._send(request)
        async with asyncio.timeout(120):
            answer = await reply
        assert "word49" in answer["text"], answer
        self._conversations[sender] = answer["conversation"]

    async def add_spare(self):
        self._spare = await self._start(new_id())

    async def kill_and_replace(self):
        killed_id, self._earlier_calls = self._worker_id, self.calls
        self._reader.cancel()
        await _kill(self._worker)
        self._use(*(self._spare or await self._start(killed_id)))
        self._spare = None
        for request, _ in self._open.values():
            self._send(request | {"orphaned_by": killed_id})

    async def _start(self, worker_id):
        worker = await asyncio.create_subprocess_exec(*self.command(worker_id), stdin=PIPE, stdout=PIPE)
        self._stack.push_async_callback(_kill, worker)
        assert await asyncio.wait_for(worker.stdout.readline(), 60) == b"ready\n", f"{self.name} did not start"
        return worker_id, worker

    def _use(self, worker_id, worker):
        self._worker_id, self._worker, self._reader = worker_id, worker, asyncio.create_task(self._read(worker))
        self._stack.callback(self._reader.cancel)

    def _send(self, request):
        self._worker.stdin.write(json.dumps(request).encode() + b"\n")

    async def _read(self, worker):
        async for line in worker.stdout:
            answer = json.loads(line)
            self.calls = self._earlier_calls + answer["calls"]
            self._open.pop(answer["id"])[1].set_result(answer)
        for _, reply in self._open.values():
            reply.set_exception(RuntimeError(f"{self.name} has ended"))


async def _kill(worker):
    if worker.returncode is None:
        worker.kill()
    await worker.wait()


class PiDurable(Peer):
    """Only one process may write to a storage, and it reads what there is to resume as it opens it."""

    name, can_have_spare = "pi-durable", False

    def __init__(self, model_url, syncs):
        super().__init__(model_url, syncs)
        self._command, self.version = node_peer("pi-durable.mjs", "@earendil-works/pi-durable")

    def open_store(self):
        self._file = Path(self._stack.enter_context(tempfile.TemporaryDirectory())) / "sessions.sqlite"

    def command(self, _):
        node, script = self._command
        return node, "--no-warnings", script, self._model_url, self._file, "FULL" if self._syncs else "NORMAL"

    def cpu_seconds(self):
        return tree_cpu_seconds(self._worker.pid), 0

    async def stored(self):
        with contextlib.closing(sqlite3.connect(f"{self._file.as_uri()}?mode=ro", uri=True)) as database:
            (size,) = database.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
        return {"all": size, "lasting": size}


class OnPostgres(Peer):
    def __init__(self, model_url, syncs):
        super().__init__(model_url, syncs)
        self._python = python_with(f"{self.name} on PostgreSQL", *self.packages, "psycopg[binary,pool]", "uvloop")
        store = output_of(postgres.programs() / "postgres", "--version").split()[2]
        self.version = f"{package_version(self._python, self.packages[0])} on PostgreSQL {store}"

    def open_store(self):
        setting = f"synchronous_commit={'on' if self._syncs else 'off'}"
        self._server = self._stack.enter_context(postgres.Postgres(secrets.token_hex(), setting))
        self._url = self._server.url("postgres")

    def command(self, worker_id):
        return self._python, HERE / "peers" / "on_postgres.py", self.name, self._model_url, self._url, worker_id

    def cpu_seconds(self):
        return tree_cpu_seconds(self._worker.pid), tree_cpu_seconds(self._server.pid)

    async def stored(self):
        ask = "--no-psqlrc", "--tuples-only", "--command", "SELECT pg_database_size(current_database())"
        size = int(output_of(postgres.programs() / "psql", *ask, self._url))
        return {"all": size, "lasting": size}


class LangGraph(OnPostgres):
    name, packages = "LangGraph", ("langgraph", "langgraph-checkpoint-postgres", "langchain", "langchain-openai")


class Dbos(OnPostgres):
    name, packages = "DBOS", ("dbos", "openai")


SYSTEMS = Natter, PiDurable, Dbos, LangGraph
