"""`natter mcp-bridge`, and the bridges that `natter dev` starts."""

import asyncio
import contextlib
import enum
import importlib.util
import json
import os
import string
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from natter.agent.errors import ConfigError, NatterError, missing_extra
from natter.cli.common import connected, one_line, run_until_signalled

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.mcp.servers import OAuth, Server
    from natter.runtime.config import Config

_DEV_FILES = ("mcp.json", ".mcp.json")
_DEV_WAIT_S = 20


class Transport(enum.StrEnum):
    HTTP = "http"
    SSE = "sse"


def _oauth(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=f"OAuth: {help}", metavar=metavar)


def mcp_bridge(
    subject: Annotated[str | None, typer.Option(help="The subject to serve on; with --servers, its start.")] = None,
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", help="A stdio MCP server.")] = None,
    url: Annotated[str | None, typer.Option(help="An HTTP MCP server, in place of a command.")] = None,
    nats: Annotated[str | None, typer.Option(help="The NATS server, in place of nats.url.")] = None,
    config: Annotated[Path | None, typer.Option(help="A configuration file, for its [nats] section.")] = None,
    env: Annotated[list[str] | None, typer.Option(help="NAME or NAME=VALUE: a variable for the command.")] = None,
    header: Annotated[list[str] | None, typer.Option(help="'Name: value' for --url; ${NAME} is a variable.")] = None,
    servers: Annotated[Path | None, typer.Option(metavar="FILE", help="An editor's mcpServers file.")] = None,
    transport: Annotated[Transport | None, typer.Option(help="For --url; by default whichever works.")] = None,
    login: Annotated[bool, typer.Option("--login", help="Log in with a browser, keep the tokens, and exit.")] = False,
    tokens: Annotated[Path | None, _oauth("where tokens are kept.", "FOLDER")] = None,
    client_credentials: Annotated[bool, typer.Option("--client-credentials", help="Log in as a program.")] = False,
    issuer: Annotated[str | None, _oauth("the login server.", "URL")] = None,
    client_id: Annotated[str | None, _oauth("a client that is registered with --issuer.")] = None,
    client_secret: Annotated[str | None, _oauth("its secret, best as '${NAME}'.")] = None,
    client_key: Annotated[str | None, _oauth("its private key in PEM, in place of a secret.", "FILE")] = None,
    client_metadata_url: Annotated[str | None, _oauth("your client ID metadata document.", "URL")] = None,
    redirect_uri: Annotated[str | None, _oauth("a loopback URL with a port, for --login.", "URL")] = None,
    scope: Annotated[list[str] | None, _oauth("a scope to ask for, in place of those that the server names.")] = None,
) -> None:
    """Put an ordinary MCP server, or all those of an mcpServers file, on NATS."""
    from natter.mcp.servers import OAuth
    from natter.protocol.subjects import is_publishable
    from natter.runtime.config import load_config
    from natter.runtime.observability.logs import configure_logging

    if not (subject or servers or login):
        raise ConfigError("give the --subject to serve on")
    if subject and not is_publishable(subject):
        raise ConfigError(f"--subject: {subject!r} is not a NATS subject without wildcards")
    if sum(map(bool, (command, url, servers))) != 1:
        raise ConfigError("give either --url or --servers or, after --, a command")
    oauth = OAuth(
        client_credentials=client_credentials,
        issuer=issuer,
        client_id=client_id,
        client_secret=_filled("--client-secret", client_secret) if client_secret else None,
        client_key=client_key,
        client_metadata_url=client_metadata_url,
        redirect_uri=redirect_uri,
        scopes=[one for given in scope for one in given.split()] if scope else None,
    )
    if (env and not command) or (header and not url):
        raise ConfigError("--env goes with a command, and --header with --url")
    if not url and (transport or oauth != OAuth() or (login and command)):
        raise ConfigError("--transport and the options of OAuth go with --url")
    if servers:
        chosen = {f"{subject or 'mcp'}.{name}": server for name, server in _read(servers).items()}
        if not chosen:
            raise ConfigError(f"{servers} has no server that can be started")
    else:
        chosen = {subject or "": _server(command or [], url, env or [], header or [], transport, oauth)}
    _require_extra()
    from natter.mcp.oauth import default_token_folder

    loaded = load_config(config, os.environ | {"NATTER_NATS__URL": nats} if nats else None)
    configure_logging(loaded.log)
    folder = tokens or default_token_folder()
    if login:
        run_until_signalled(_log_in(list(chosen.values()), folder, only_if_asked=bool(servers)))
    else:
        run_until_signalled(_serve(loaded.nats, chosen, folder, wait_for_server=not command))


def _require_extra() -> None:
    if not (importlib.util.find_spec("mcp") and importlib.util.find_spec("json5")):
        raise missing_extra("mcp-bridge needs the official MCP SDK", "bridge")


def _read(path: Path) -> dict[str, "Server"]:
    from natter.mcp.servers import read_servers

    _require_extra()
    servers, problems = read_servers(path)
    for name, problem in problems.items():
        print(one_line(f"natter: {path}: {name} is left out: {problem}"), file=sys.stderr)
    return servers


def _server(
    command: list[str], url: str | None, env: list[str], headers: list[str], transport: Transport | None, oauth: "OAuth"
) -> "Server":
    from natter.mcp.servers import Server, host_of

    if not url:
        return Server(command=command, env=dict(map(_variable, env)))
    if not url.startswith(("http://", "https://")):
        raise ConfigError("--url must start with http:// or https://")
    fields = dict(map(_header, headers))
    host_of(url)
    return Server(url=url, headers=fields, transport=transport.value if transport else None, oauth=oauth)


def _variable(option: str) -> tuple[str, str]:
    name, given, value = option.partition("=")
    if not name or not (given or name in os.environ):
        raise ConfigError(f"--env: the variable {name!r} is not set")
    return name, value if given else os.environ[name]


def _header(option: str) -> tuple[str, str]:
    name, colon, template = option.partition(":")
    value = _filled("--header", template)
    if not (colon and name.strip() and value.isascii() and value.isprintable()):
        raise ConfigError("--header must be 'Name: value', in printable ASCII")
    return name.strip(), value


def _filled(option: str, template: str) -> str:
    try:
        return string.Template(template).substitute(os.environ).strip()
    except KeyError as error:
        raise ConfigError(f"{option}: the variable {error} is not set") from None
    except ValueError:
        raise ConfigError(f"{option}: write a dollar sign as $$") from None


async def _log_in(servers: list["Server"], tokens: Path, *, only_if_asked: bool) -> None:
    from natter.mcp.launch import log_in

    failures = []
    for server in [server for server in servers if server.url]:
        has_own = server.oauth.client_credentials or "authorization" in map(str.lower, server.headers)
        try:
            if not has_own and await log_in(server, tokens, only_if_asked=only_if_asked):
                print(one_line(f"Logged in to {server.label}. The tokens are kept in {tokens}."))
            else:
                print(one_line(f"{server.label} needs no new login."))
        except NatterError as error:
            failures.append(error)
    if failures:
        raise failures[0] if len(failures) == 1 else NatterError("; ".join(map(str, failures)))


async def _serve(settings: "NatsSettings", servers: dict[str, "Server"], tokens: Path, wait_for_server: bool) -> None:
    import structlog

    from natter.mcp.launch import bridge_for

    log, usable = structlog.get_logger(), set(servers)
    async with connected(settings) as connection:

        async def run(subject: str, server: "Server") -> None:
            log.info("mcp_server_starting", subject=subject, server=server.label)
            try:
                await bridge_for(connection, subject, server, tokens).run(wait_for_server=wait_for_server)
            except ConfigError as error:
                usable.remove(subject)
                if not usable:
                    raise
                log.warning("mcp_server_down", subject=subject, error=str(error))  # the others go on

        try:
            async with asyncio.TaskGroup() as tasks:
                for subject, server in servers.items():
                    tasks.create_task(run(subject, server))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


@contextlib.asynccontextmanager
async def dev_bridges(
    given: Path | None, config_path: Path, config: "Config", environment: Mapping[str, str], log: Path
) -> AsyncIterator[dict[str, str]]:
    """Runs the servers of `natter dev`'s file, if there is one. Yields the variables that add them to `[[mcp]]`."""
    path = given or next(filter(Path.is_file, [config_path.with_name(name) for name in _DEV_FILES]), None)
    if not path or not (names := list(_read(path))):
        if path:
            print(one_line(f"{path} has no MCP server to start."), flush=True)
        yield {}
        return
    for entry in config.mcp:
        if entry.name in names and entry.subject != f"mcp.{entry.name}":
            raise ConfigError(f"mcp.subject: {entry.name} is also in {path}, so its subject must be mcp.{entry.name}")
    added = [name for name in names if name not in [entry.name for entry in config.mcp]]
    variables: dict[str, str] = {}
    for index, name in enumerate(added, len(config.mcp)):
        variables |= {f"NATTER_MCP__{index}__NAME": name, f"NATTER_MCP__{index}__SUBJECT": f"mcp.{name}"}
    print(one_line(f"Starting the MCP servers of {path}: {', '.join(names)}. Their log is {log}."), flush=True)
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "natter", "mcp-bridge", f"--servers={path}"),
            env={**environment, "NATTER_LOG__LEVEL": "info", "NATTER_LOG__FORMAT": "json"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is the chat's
        )
    try:
        await _wait_for_bridges(log, names, process)
        yield variables
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _wait_for_bridges(log: Path, names: list[str], process: asyncio.subprocess.Process) -> None:
    """Until each is up or has failed once, so that the first message has their tools. A slow one joins later."""
    deadline, late = time.monotonic() + _DEV_WAIT_S, {f"mcp.{name}": name for name in names}
    while late and process.returncode is None and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        for line in _log_lines(log):
            if line.get("event_type") in ("mcp_bridge_ready", "mcp_server_down") and line.get("subject") in late:
                name, why = late.pop(line["subject"]), [line[key] for key in ("error", "advice") if key in line]
                if why:
                    print(one_line(f"{name} did not start: {'; '.join(why)}"), flush=True)
    if late:
        print(f"Not up yet: {', '.join(late.values())}. The log says why.", flush=True)


def _log_lines(log: Path) -> Iterator[dict[str, Any]]:
    for line in log.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # the servers write there too
            if isinstance(fields := json.loads(line), dict):
                yield fields
