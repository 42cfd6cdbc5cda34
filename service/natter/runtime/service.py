"""One replica, from start to stop. This is where the parts are wired together."""

import asyncio
import contextlib
import functools
import re
import socket
import sys
import time
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nats.errors
import structlog

from natter.agent.callbacks import import_object
from natter.agent.errors import BusError, ConfigError, NatterError
from natter.agent.events import ResourcesUpdate
from natter.agent.hooks import HookChain
from natter.agent.text import describe, new_id
from natter.agent.tool import Tool
from natter.bus.account import check_subscriptions
from natter.bus.connection import Connection
from natter.bus.files import Files
from natter.bus.inbox import InputBudget
from natter.bus.index import Index
from natter.bus.jetstream import JetStream
from natter.bus.memories import JetStreamKeeper
from natter.bus.outbox import Outbox
from natter.bus.settings import connect_options, links_of
from natter.bus.storage import STORAGE_FULL, Storage
from natter.bus.streams import Inbox, check_index, ensure_index, ensure_streams, read_inbox, watch_streams
from natter.cluster.admission import Admission
from natter.cluster.ownership import Ownership
from natter.cluster.presence import Presence
from natter.cluster.timers import Timers
from natter.cluster.tool_servers import report_tool_servers
from natter.conversation.agents import check_tool_names, define_agents
from natter.conversation.memory import Memories
from natter.conversation.screening import input_guards
from natter.conversation.setup import AgentDefinition, Setup
from natter.files.reader import FileReader
from natter.llm.models import build_models
from natter.llm.settings import reads_pdf
from natter.mcp.client import McpServer
from natter.mcp.offers import ServerTexts
from natter.protocol.parser import Parser
from natter.protocol.responses import fits_with_room
from natter.protocol.subjects import Names
from natter.reports.recorder import Recorder
from natter.resources.settings import load_resources
from natter.runtime.actors import Actors
from natter.runtime.api import Api
from natter.runtime.config import Config
from natter.runtime.direct import Direct
from natter.runtime.observability.gauges import export_gauges, watch_backlog, watch_loop_lag
from natter.runtime.observability.http import start_http
from natter.runtime.observability.metrics import MeteredModel, Metrics
from natter.runtime.observability.tracing import load_tracing
from natter.runtime.replica import Replica
from natter.runtime.retention import keep_sweeping
from natter.session.images import ImageLimits
from natter.tools.catalogue import Catalogue
from natter.tools.loading import load_tools
from natter.tools.workspace.settings import load_workspace
from natter.version import __version__

if TYPE_CHECKING:
    from natter.resources.library import ResourceLibrary
    from natter.runtime.synadia import Synadia

log = structlog.get_logger()

_STUCK_S = 120
_RECHECK_STREAMS_S = 2.0
_RECHECK_INDEX_S = 30.0


class Service:
    """Constructing it checks the configuration; `run` serves until `stop`. Cancelling `run` is a crash."""

    def __init__(self, config: Config, *, tools: Iterable[Tool] = (), hooks: Iterable[object] = ()) -> None:
        tracing = self._tracing = load_tracing(config.tracing, config.agent.name)
        self.config, self.metrics, self.connection = config, Metrics(), tracing.connection()
        self._js, self._names = JetStream(self.connection), Names(config.nats.prefix)
        keeper = JetStreamKeeper(self._js, self._names, lambda: self.ownership.wait_for_lease())
        memories = Memories(keeper, config.memory, self._why_not_upgraded)
        self.catalogue = build_catalogue(config, self.connection, [*tools, *memories.tools])
        self._links = links_of(config.nats, config.limits.file_bytes)
        self._resources = load_resources(config.resources, self.catalogue, config.tools.max_result_chars)
        self.setup = Setup(
            build_models(
                config.llm,
                config.models,
                self.connection,
                lambda model: MeteredModel(tracing.model(model), self.metrics),
                config.limits.model_calls,
                self.metrics.watch_models,
                self._links,
            ),
            AgentDefinition(
                config.agent.system_prompt, tracing.toolbox(self.catalogue), build_hooks(config, hooks), self._resources
            ),
            config.agent,
            config.tools,
            config.budget,
            config.compaction,
            can_show=lambda arguments: fits_with_room(arguments, self.connection.max_payload),
            rank_tools=self.catalogue.rank,
            tools_may_come=lambda: bool(self.catalogue.problems),
            watch_run=tracing.watch_run,
            why_not_upgraded=self._why_not_upgraded,
            memories=memories,
            files=FileReader(
                config.files,
                keeps_pdfs=any(map(reads_pdf, [config.llm, *config.models.values()])),
                max_bytes=config.limits.file_bytes,
            ),
            replica=_replica_name(),
            servers=server_texts(self.catalogue, self._resources),
        )
        self.setup.agents = define_agents(self.setup, config.agents)
        if not config.mcp:
            check_tool_names(self.setup, config.agents)
        self.sessions: Actors | None = None
        self.http_port = 0
        self._connect_options = connect_options(config.nats)
        self._budget = InputBudget(config.limits.input_bytes)
        self.ownership = Ownership(self._js, self._names, self.setup.replica, self._budget)
        self.storage = Storage(self._js, self._names, config.nats.inbox_max_bytes)
        self.index = Index(self._js, self._names, self.storage)
        self.recorder = Recorder(self.index, self.setup.replica)
        self.setup.keep_prompt = self.recorder.keep_prompt
        self.ownership.membership.on_no_room = self.storage.note_refusal
        self._stopping, self._reload_wanted = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[Any]] = []
        self._ticked_at: float | None = None

    def stop(self) -> None:
        self._stopping.set()

    def reload(self) -> None:
        """Has the skills and templates read again."""
        self._reload_wanted.set()

    def why_not_ready(self) -> str | None:
        if self._stopping.is_set():
            return "draining"
        if not self.connection.is_connected:
            return "not connected to NATS"
        if self.ownership.has_lease:
            return None
        return STORAGE_FULL if self.storage.is_exhausted else "waiting for JetStream"

    def why_not_healthy(self) -> str | None:
        if self._ticked_at and time.monotonic() - self._ticked_at > _STUCK_S:
            return "the partition loop is stuck"
        return None

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            http = await start_http(self.config.http, self.metrics.registry, self.why_not_healthy, self.why_not_ready)
            self.http_port = http.addresses[0][1]
            stack.push_async_callback(http.cleanup)
            stack.push_async_callback(self._tracing.aclose)
            stack.push_async_callback(self._close)
            stopping = self._spawn(self._stopping.wait())
            starting = self._spawn(self._start())
            await asyncio.wait([stopping, starting], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                self._tasks.remove(starting)
                await self._serve(starting.result(), stack)

    async def _start(self) -> Replica:
        log.info("starting", version=__version__, replica=self.setup.replica, prefix=self._names.prefix)
        await self.connection.connect(self.config.nats.urls, **self._connect_options)
        inbox = await self._wait_for_streams()
        await check_subscriptions(self.connection, self.config.nats, len(self.config.mcp))
        await self.storage.look()
        await self.catalogue.start(tool for agent in self.setup.agents.values() for tool in agent.toolbox.tools)
        if self.config.mcp and not self.catalogue.problems:
            try:
                check_tool_names(self.setup, self.config.agents)
            except ConfigError as error:  # a server may add it at any time
                log.warning("agent_tool_unknown", error=str(error))
        config, js, names = self.config, self._js, self._names
        return Replica(
            js,
            names,
            inbox,
            Outbox(
                js,
                names,
                config.agent.name,
                self.storage,
                self._links,
                config.nats.mqtt_qos,
                guarded=bool(input_guards(self.setup)),
            ),
            Parser(config.limits, config.agent, config.nats.reply_subjects),
            Files(js, names, config.nats.file_servers, config.limits.file_bytes),
            self.ownership,
            Admission(config.limits.session_loads, config.limits.running_bytes),
            ImageLimits(config.limits.request_image_bytes, config.limits.image_bytes),
            self.setup,
            self.metrics,
            self._tracing.telemetry(self.metrics, [one.toolbox for one in self.setup.agents.values()]),
            self.storage,
            self.index,
            Timers(self.index, inbox, self.ownership),
            config.limits,
            self.recorder,
        )

    async def _wait_for_streams(self) -> Inbox:
        while True:
            self._check_open()
            try:
                return await self._ensure_streams()
            except BusError as error:
                log.warning("waiting_for_jetstream", error=str(error))
                await asyncio.sleep(0.5)

    async def _ensure_streams(self) -> Inbox:
        inbox = await ensure_streams(self._js, self.config.nats)
        await self._ensure_index()
        return inbox

    async def _ensure_index(self) -> None:
        known, self.index.problem = self.index.problem, await ensure_index(self._js, self.config.nats)
        if self.index.problem and self.index.problem != known:
            log.warning("index_unavailable", error=self.index.problem)

    async def _watch_index(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_INDEX_S)
            with contextlib.suppress(BusError):
                if self.index.problem or not await check_index(self._js, self.config.nats):
                    await self._ensure_index()

    def _why_not_upgraded(self) -> str | None:
        if self.ownership.members.older:
            return "a replica of an older version is still running"
        return self.index.problem

    async def _serve(self, replica: Replica, stack: contextlib.AsyncExitStack) -> None:
        sessions = self.sessions = Actors(replica, self.config.session)
        api = Api(replica, self.config.nats.reply_subjects, Direct(replica, sessions))
        stack.callback(sessions.close)
        stack.callback(api.close)
        export_gauges(replica, sessions, self._budget, lambda: self.why_not_ready() is None)
        await api.start()
        synadia = await self._start_synadia(replica, api, stack) if self.config.synadia.enabled else None
        await self.ownership.membership.beat()
        self._spawn(self.ownership.membership.send_heartbeats())
        self._spawn(self._reconcile(replica, sessions))
        self._spawn(Presence(self._js, self._names, self.setup.replica, self.ownership).run())
        self._spawn(reload_on_request(self._reload_wanted, self._resources, sessions))
        self._spawn(watch_backlog(replica, sessions))
        self._spawn(sessions.keep_room())
        self._spawn(replica.timers.run())
        self._spawn(self.recorder.run())
        self._spawn(self._watch_index())
        self._spawn(watch_streams(self._js, self.config.nats))
        if retention_days := self.config.session.retention_days:
            self._spawn(keep_sweeping(replica, retention_days))
        if servers := [server.name for server in self.config.mcp]:
            self._spawn(report_tool_servers(self._js, self._names, self.setup.replica, self.catalogue, servers))
        self._spawn(watch_loop_lag(self.metrics))
        log.info("serving", tools=len(self.catalogue.tools), http_port=self.http_port)
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()  # a task that ends takes the process with it, so nothing stays half alive
        await self._drain(sessions, api, synadia)

    async def _start_synadia(self, replica: Replica, api: Api, stack: contextlib.AsyncExitStack) -> "Synadia":
        from natter.runtime.synadia import Synadia

        synadia = Synadia(self.config, replica, api)
        stack.callback(synadia.gateway.close)
        await synadia.gateway.start(self.config.agent.name)
        self._spawn(synadia.gateway.send_heartbeats())
        self._spawn(synadia.keep_sweeping())
        return synadia

    async def _reconcile(self, replica: Replica, sessions: Actors) -> None:
        checked_at = time.monotonic()
        while True:
            self._check_open()
            try:
                # Another replica may have added a subject to the inbox, or made it anew after NATS lost its store.
                replica.inbox = await read_inbox(self._js, self._names)
                await self.ownership.tick(replica.inbox, sessions)
            except BusError as error:
                if self.connection.is_connected and time.monotonic() - checked_at > _RECHECK_STREAMS_S:
                    # NATS may have come back with an empty store.
                    log.warning("waiting_for_jetstream", error=str(error))
                    with contextlib.suppress(NatterError):
                        await self._ensure_streams()
                    checked_at = time.monotonic()
            self._ticked_at = time.monotonic()
            sessions.drop_idle()
            await self.ownership.settle()

    async def _drain(self, sessions: Actors, api: Api, synadia: "Synadia | None") -> None:
        log.info("draining")
        seconds, started = self.config.agent.drain_timeout_s, time.monotonic()
        steps = [self.ownership.start_leaving(), api.stop(), *([synadia.gateway.stop()] if synadia else [])]
        await asyncio.gather(*map(_briefly, steps), sessions.drain(seconds))
        if synadia:
            await synadia.drain(started + seconds)
        await self._cancel_tasks()
        await asyncio.gather(_briefly(self.ownership.leave()), _briefly(self.recorder.flush()))
        log.info("stopped")

    def _check_open(self) -> None:
        if self.connection.client.is_closed:
            raise BusError(f"NATS closed the connection: {self.connection.client.last_error}")

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=1)

    async def _close(self) -> None:
        await self._cancel_tasks()
        await self.ownership.close()
        await self.catalogue.aclose()
        await self.setup.agent.hooks.aclose()
        for model in self.setup.models.values():
            await model.aclose()
        await self.connection.close()


async def _briefly(work: Coroutine[Any, Any, None]) -> None:
    """For steps on the way out, which an unreachable NATS must not hold up."""
    with contextlib.suppress(TimeoutError, nats.errors.Error):
        async with asyncio.timeout(2):
            await work


def _replica_name() -> str:
    """New for each process, and fit for a consumer's name."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', socket.gethostname())[-40:]}-{new_id()[:8]}"


def server_texts(catalogue: Catalogue, resources: "ResourceLibrary | None") -> ServerTexts | None:
    offers = [source.offers for source in catalogue.sources if isinstance(source, McpServer)]
    return ServerTexts(offers, lambda: resources.templates if resources else ()) if offers else None


def build_catalogue(config: Config, connection: Connection, tools: Iterable[Tool] = ()) -> Catalogue:
    if config.tools.python or config.tools.embed:
        _import_from_working_directory()
    links = links_of(config.nats, config.limits.file_bytes)
    servers = [McpServer(connection, settings, links) for settings in config.mcp]
    workspace = load_workspace(config.workspace, config.tools.max_result_chars)
    return Catalogue(config.tools, [*load_tools(config.tools), *tools], servers, workspace=workspace)


def build_hooks(config: Config, hooks: Iterable[object] = ()) -> HookChain:
    if config.agent.hooks or any(agent.hooks for agent in config.agents.values()):
        _import_from_working_directory()
    named = [import_object(path, "agent.hooks") for path in config.agent.hooks]
    return HookChain([*named, *hooks], config.agent.hook_timeout_s, fail=config.agent.hook_failure == "fail")


def _import_from_working_directory() -> None:
    """Last on the path, so that a file there cannot shadow an installed package."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)


async def reload_on_request(wanted: asyncio.Event, library: "ResourceLibrary | None", sessions: Actors) -> None:
    while await wanted.wait():
        wanted.clear()
        if not library:
            log.info("nothing_to_reload")
            continue
        try:
            await library.reload()
        except Exception as error:
            log.error("resources_not_reloaded", error=describe(error))
            continue
        skills, templates = list(library.skills), list(library.templates)
        for actor in list(sessions.actors.values()):
            actor.tell(functools.partial(ResourcesUpdate, skills, templates))
            await asyncio.sleep(0)
