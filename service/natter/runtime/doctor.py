"""The checks of `natter doctor`. They change nothing in NATS, and none keeps another from running."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from natter.agent.callbacks import within
from natter.agent.errors import AgentError, ConfigError, NatterError, NoResponders, TimedOut
from natter.agent.hooks import HookChain, RunInfo
from natter.agent.loop import attach_hooks
from natter.agent.messages import Text, UserMessage
from natter.agent.model import DEFAULT_MODEL, ModelRequest
from natter.agent.text import describe, new_id, well_formed
from natter.agent.tool import Tool
from natter.bus.account import check_server, check_subscriptions
from natter.bus.connection import Connection, advice_on
from natter.bus.jetstream import JetStream
from natter.bus.settings import NatsSettings, connect_options, links_of, without_login
from natter.bus.storage import STORAGE_FULL, account_usage, is_reserve_spent, read_usage
from natter.bus.streams import duplicate_warning, ensure_index, plan_streams
from natter.llm.models import build_models
from natter.llm.schemas import is_simple
from natter.llm.settings import ModelSettings
from natter.llm.tool_selection import left_out_of
from natter.mcp.client import McpServer, McpSettings
from natter.protocol.subjects import Names
from natter.runtime.config import Config
from natter.runtime.observability.tracing import load_tracing
from natter.runtime.service import Service, build_catalogue, build_hooks

CONFIGURATION = "configuration"
FIX_THE_KEY = "correct that key in the file, or in its NATTER_<SECTION>__<KEY> variable"

_IMPORT_S = 30
_PROBE_TOKENS = 16
_FEW_TOOLS = 64
_SHORT_DESCRIPTION = 1024
_NEEDS_NATS = "not checked without NATS"
_ADVICE_BY_STATUS = {
    401: "check the key that `api_key_env` or `api_key_file` names",
    402: "check the account's credit",
    403: "check that the key in `api_key_env` or `api_key_file` may use this model",
    404: "check `model`, `base_url` and `api`",
    429: "check the account's rate limits and credit",
}


class Finding(Struct, frozen=True):
    """A failure is a finding with `advice`."""

    about: str
    detail: str
    advice: str | None = None
    skipped: bool = False


def check_configuration(config: Config) -> list[Finding]:
    """Builds what `serve` builds: the parts apart first, so that one mistake does not hide the next."""
    parts: list[Callable[[], object]] = [
        lambda: connect_options(config.nats),
        lambda: build_models(config.llm, config.models, Connection()),
        lambda: build_catalogue(config, Connection()),
        lambda: build_hooks(config),
        lambda: load_tracing(config.tracing),
    ]
    problems = list(filter(None, map(_problem_in, parts))) or list(filter(None, [_problem_in(lambda: Service(config))]))
    return problems or [Finding(CONFIGURATION, "valid; its hooks and Python tools load"), *_check_resources(config)]


async def check_surroundings(config: Config, timeout_s: float, *, with_tools: bool = True) -> AsyncIterator[Finding]:
    """Tries every NATS server at once, then everything else at once, and last the tools on each model that answers."""
    async with contextlib.AsyncExitStack() as stack:
        servers = [stack.enter_async_context(_connected(config, url, timeout_s)) for url in config.nats.urls]
        connection = None
        for finding, opened in await asyncio.gather(*servers):
            connection = connection or opened
            yield finding
        models = {"llm": config.llm} | {f"models.{name}": each for name, each in config.models.items()}
        checks = {"jetstream": _check_streams(config, connection)}
        checks |= {section: _check_model(config, section, each, connection) for section, each in models.items()}
        checks |= {f"mcp {each.name}": _check_tool_server(config, each, connection) for each in config.mcp}
        tasks = [asyncio.create_task(_bounded(about, check, timeout_s)) for about, check in checks.items()]
        for task in tasks:
            stack.callback(task.cancel)
        well = set()
        for task in tasks:
            finding = await task
            if not (finding.advice or finding.skipped):
                well.add(finding.about)
            yield finding
        if connection and "jetstream" in well:
            yield await _bounded("index", _check_index(config, connection), timeout_s)
        answering = {section: each for section, each in models.items() if section in well}
        if with_tools and answering:
            reachable = replace(config, mcp=[each for each in config.mcp if f"mcp {each.name}" in well])
            for finding in await _check_tools(reachable, answering, connection, timeout_s):
                yield finding


class _Failed(NatterError):
    def __init__(self, problem: object, advice: str) -> None:
        super().__init__(str(problem))
        self.advice = advice


class _Skipped(NatterError):
    pass


def _check_resources(config: Config) -> list[Finding]:
    """A skipped file is no failure, since `serve` runs without it."""
    if not (config.resources.skills or config.resources.templates):
        return []
    from natter.resources.library import read_folders

    found = read_folders(config.resources)
    return [
        Finding("resources", f"skills: {len(found.skills)}, templates: {len(found.templates)}"),
        *[
            Finding(well_formed(f"resource {path}"), well_formed(text), skipped=not text.startswith("loaded"))
            for path, text in found.diagnostics + found.left_out
        ],
    ]


def _problem_in(build: Callable[[], object]) -> Finding | None:
    try:
        with _alarm(_IMPORT_S):
            build()
    except ConfigError as error:
        imports = "install that module or run from its folder, and mend what it raises"
        return Finding(CONFIGURATION, str(error), imports if "cannot import" in str(error) else FIX_THE_KEY)
    except (Exception, SystemExit) as error:
        return Finding(CONFIGURATION, describe(error), "mend the module in agent.hooks or tools.python that raises it")
    return None


@contextlib.contextmanager
def _alarm(seconds: int) -> Iterator[None]:
    """Bounds the import of users' modules, which may need the main thread."""

    def ring(*_: object) -> None:
        raise TimedOut(f"still loading after {seconds} s")

    previous = signal.signal(signal.SIGALRM, ring)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


async def _bounded(about: str, check: Coroutine[Any, Any, str], timeout_s: float) -> Finding:
    try:
        return Finding(about, await within(timeout_s, check))
    except _Skipped as reason:
        return Finding(about, str(reason), skipped=True)
    except _Failed as failure:
        return Finding(about, str(failure), failure.advice)
    except TimedOut as error:
        return Finding(about, str(error), "check that it is up and within reach; if it is only slow, raise --timeout")
    except Exception as error:
        return Finding(about, describe(error), "check its section of the configuration")


@contextlib.asynccontextmanager
async def _connected(config: Config, url: str, timeout_s: float) -> AsyncIterator[tuple[Finding, Connection | None]]:
    about = f"nats {without_login(url)}"
    try:
        options = connect_options(config.nats)
    except ConfigError:
        yield Finding(about, "not checked until its files can be read", skipped=True), None
        return
    connection = Connection()
    try:
        await _try_once(connection, url, options, timeout_s)
        await connection.flush()
        if connection.is_connected and not connection.last_error:
            try:
                await check_subscriptions(connection, config.nats, len(config.mcp))
            except ConfigError as error:
                connection.last_error = error
        refusal = describe(connection.last_error) if connection.last_error else "TimeoutError"
        if connection.is_connected and "permissions violation" not in refusal:
            version = connection.client.connected_server_version
            yield Finding(about, f"connected; server {version.major}.{version.minor}.{version.patch}"), connection
        else:
            yield Finding(about, refusal, advice_on(refusal) or "check nats.url and the nats.tls_* keys"), None
    finally:
        await connection.close()


async def _try_once(connection: Connection, url: str, options: dict[str, Any], timeout_s: float) -> None:
    """`connect` would go on trying. The cause of a failure is left in `last_error`."""
    attempt = asyncio.create_task(within(timeout_s, connection.connect(url, **options)))
    try:
        # A reset names no cause; the next try may get to hear it.
        while not attempt.done() and isinstance(connection.last_error, ConnectionResetError | None):
            await asyncio.wait([attempt], timeout=0.02)
    finally:
        attempt.cancel()
        await asyncio.gather(attempt, return_exceptions=True)


async def _check_streams(config: Config, connection: Connection | None) -> str:
    if not connection:
        raise _Skipped(_NEEDS_NATS)
    js = JetStream(connection)
    try:
        return await _describe_streams(js, config.nats)
    except ConfigError as error:
        raise _Failed(error, "change the server or [nats] to match; `serve` stops on this") from None
    except NatterError as error:
        _check_permission(connection, "$JS.")
        if config.nats.jetstream_domain and isinstance(error, NoResponders):
            raise _Failed(error, "check the name, and that the leaf node is linked to that domain") from None
        raise _Failed(error, "check that most of the cluster's servers are up, and read their logs") from None


async def _describe_streams(js: JetStream, settings: NatsSettings) -> str:
    """Says what `serve` would do. Raises what it would raise, as far as reading can tell."""
    changes, server = await plan_streams(js, settings), js.connection.client.server_info
    streams: dict[str, list[str]] = {}
    for change in changes:
        if change.action:
            streams.setdefault(change.action, []).append(change.config["name"])
    is_own = server.get("jetstream") and settings.jetstream_domain in (None, server.get("domain"))
    if streams and settings.stream_replicas > 1 and is_own and not server.get("cluster"):
        raise ConfigError("nats.stream_replicas: above 1 it needs a cluster, and this server is alone")
    await _check_storage(js, settings, is_new="create" in streams)
    plan = "; ".join(f"{action} {', '.join(each)}" for action, each in streams.items())
    verdict = f"`serve` will {plan}" if plan else "the streams match the settings"
    warning = duplicate_warning([change.config for change in changes], Names(settings.prefix))
    return f"{verdict}; {warning}" if warning else verdict


async def _check_index(config: Config, connection: Connection) -> str:
    """`serve` runs without it, so that is a failure only for a configuration that needs it."""
    if not (problem := await ensure_index(JetStream(connection), config.nats, dry_run=True)):
        return "threads, schedules and calls that wait can be used"
    detail = f"{problem}, so threads, schedules, late results and operators' approvals are refused"
    if config.tools.operator_approval or config.agent.client_tools or "natter.tools.reminders" in config.tools.python:
        raise _Failed(detail, "grant what deploy/nats/service.conf has for the index, and allow one more stream")
    raise _Skipped(detail)


async def _check_storage(js: JetStream, settings: NatsSettings, *, is_new: bool) -> None:
    names, advice = Names(settings.prefix), "delete sessions, or give NATS, its account or the journal more storage"
    usage = account_usage(await check_server(js), settings.stream_replicas) if is_new else await read_usage(js, names)
    if usage.is_nearly_full:
        raise _Failed(f"{usage.used_bytes:,} bytes of the storage limit of {usage.limit_bytes:,} are used", advice)
    if not is_new and await is_reserve_spent(js, names):
        raise _Failed(STORAGE_FULL, advice)


async def _check_model(config: Config, section: str, settings: ModelSettings, connection: Connection | None) -> str:
    await _probe(config, section, settings, connection)
    return f"{settings.model} answers"


async def _check_tools(
    config: Config, models: dict[str, ModelSettings], connection: Connection | None, timeout_s: float
) -> list[Finding]:
    """Tools cost input tokens, so they are not sent if they are of the kind that every provider takes."""
    async with contextlib.aclosing(build_catalogue(config, connection or Connection())) as catalogue:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await catalogue.refresh()
                while catalogue.problems:  # These servers have just answered, so they are only slow.
                    await asyncio.sleep(0.2)
                    await catalogue.refresh()
        tools = catalogue.tools
    if len(tools) <= _FEW_TOOLS and all(map(_is_simple, tools)):
        return []

    async def check(section: str, settings: ModelSettings) -> str:
        left_out = left_out_of(await _probe(config, section, settings, connection, tools))
        if not left_out:
            return f"{settings.model} takes all {len(tools)} tools"
        names: dict[str, list[str]] = {}
        for name, reason in left_out.items():
            names.setdefault(reason, []).append(name)
        reasons = "; ".join(f"{', '.join(each)} ({reason})" for reason, each in names.items())
        advice = "mend what the provider refuses, or choose the tools with tools.allow and tools.deny"
        raise _Failed(f"{settings.model} is not offered {reasons}", advice)

    checks = [_bounded(f"{section} tools", check(section, each), timeout_s) for section, each in models.items()]
    return await asyncio.gather(*checks)


def _is_simple(tool: Tool) -> bool:
    return tool.name[0].isalpha() and len(tool.description) <= _SHORT_DESCRIPTION and is_simple(tool.parameters)


async def _probe(
    config: Config, section: str, settings: ModelSettings, connection: Connection | None, tools: tuple[Tool, ...] = ()
) -> ModelRequest:
    """Makes one small call, and returns the request that was answered."""
    if settings.api == "nats" and not connection:
        raise _Skipped(_NEEDS_NATS)
    try:
        links = links_of(config.nats, config.limits.file_bytes)
        model = build_models(replace(settings, fallback=(), attempts=1), {}, connection, links=links)[DEFAULT_MODEL]
    except ConfigError:
        raise _Skipped("not checked until its keys are right") from None
    statuses: list[int] = []

    async def note_status(status: int, _: Mapping[str, str]) -> None:
        statuses.append(status)

    request = ModelRequest("", [UserMessage([Text("Say OK.")])], tools, max_tokens=_PROBE_TOKENS)
    attach_hooks(_hooks(config), RunInfo("doctor", new_id(), [], {}), request)  # one of them may supply the key
    request.on_response = note_status
    try:
        await model.complete(request)
    except AgentError as error:
        raise _Failed(error, f"in [{section}], {_model_advice(settings, statuses)}") from None
    finally:
        await model.aclose()
    return request


def _model_advice(settings: ModelSettings, statuses: list[int]) -> str:
    if not statuses:
        return f"check `{'subject' if settings.api == 'nats' else 'base_url'}`, and that the model's server is up"
    if statuses[-1] >= 500:
        return "nothing may be wrong: read the log or the status page of the model's server"
    return _ADVICE_BY_STATUS.get(statuses[-1], "check `api`, `base_url`, `model` and any option that the error names")


def _hooks(config: Config) -> HookChain:
    try:
        return build_hooks(config)
    except (Exception, SystemExit):  # reported with the configuration
        return HookChain()


async def _check_tool_server(config: Config, settings: McpSettings, connection: Connection | None) -> str:
    if not connection:
        raise _Skipped(_NEEDS_NATS)
    links = links_of(config.nats, config.limits.file_bytes)
    async with contextlib.aclosing(McpServer(connection, settings, links)) as server:
        try:
            tools = await server.list_tools()
        except NoResponders as error:
            start = f"start the server, or `natter mcp-bridge --subject {settings.subject}`, in this NATS account"
            raise _Failed(error, start) from None
        except NatterError as error:
            _check_permission(connection, settings.subject)
            raise _Failed(error, "read the server's log, and check `subject` and `envelope` in [[mcp]]") from None
    return f"{len(tools)} tool{'' if len(tools) == 1 else 's'} on {settings.subject}"


def _check_permission(connection: Connection, subject: str) -> None:
    """NATS refuses apart from the request, which only times out."""
    complaint = str(connection.last_error)
    if f'"{subject}'.lower() in complaint.lower() and (advice := advice_on(complaint)):
        raise _Failed(complaint, advice)
