"""`natter mcp-bridge`."""

import importlib.util
import os
import string
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from natter.agent.errors import ConfigError
from natter.cli.common import connected, run_until_signalled

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.mcp.transports import Transport


def mcp_bridge(
    subject: Annotated[str, typer.Option(help="The subject to serve on.")],
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="A stdio MCP server.")] = None,
    url: Annotated[str | None, typer.Option(help="A Streamable HTTP MCP server, in place of a command.")] = None,
    nats: Annotated[str | None, typer.Option(help="The NATS server, in place of nats.url.")] = None,
    config: Annotated[Path | None, typer.Option(help="A configuration file, for its [nats] section.")] = None,
    env: Annotated[list[str] | None, typer.Option(help="NAME or NAME=VALUE: a variable for the command.")] = None,
    header: Annotated[list[str] | None, typer.Option(help="'Name: value' for --url; ${NAME} is a variable.")] = None,
) -> None:
    """Put an ordinary MCP server on a NATS subject."""
    from natter.protocol.subjects import is_publishable
    from natter.runtime.config import load_config
    from natter.runtime.observability.logs import configure_logging

    if not is_publishable(subject):
        raise ConfigError(f"--subject: {subject!r} is not a NATS subject without wildcards")
    transport = _transport(command or [], url, env or [], header or [])
    server = _host(url) if url else (command or [])[0]  # the rest of either may hold a key
    loaded = load_config(config, os.environ | {"NATTER_NATS__URL": nats} if nats else None)
    configure_logging(loaded.log)
    run_until_signalled(_serve(loaded.nats, subject, server, transport, wait_for_server=bool(url)))


def _transport(command: list[str], url: str | None, env: list[str], headers: list[str]) -> Callable[[], "Transport"]:
    if bool(command) == bool(url):
        raise ConfigError("give either --url or, after --, a command")
    if (url and env) or (command and headers):
        raise ConfigError("--env goes with a command, and --header with --url")
    if url and not url.startswith(("http://", "https://")):
        raise ConfigError("--url must start with http:// or https://")
    environment, fields = dict(map(_variable, env)), dict(map(_header, headers))
    if not importlib.util.find_spec("mcp"):
        raise ConfigError("mcp-bridge needs the official MCP SDK, from natter's extra: pip install '.[bridge]'")
    from natter.mcp.transports import stdio, streamable_http

    return lambda: streamable_http(url, fields) if url else stdio(command, environment)


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.hostname:
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        pass
    raise ConfigError("--url has no valid host and port")


def _variable(option: str) -> tuple[str, str]:
    name, given, value = option.partition("=")
    if not name or not (given or name in os.environ):
        raise ConfigError(f"--env: the variable {name!r} is not set")
    return name, value if given else os.environ[name]


def _header(option: str) -> tuple[str, str]:
    name, colon, template = option.partition(":")
    try:
        value = string.Template(template).substitute(os.environ).strip()
    except KeyError as error:
        raise ConfigError(f"--header: the variable {error} is not set") from None
    except ValueError:
        raise ConfigError("--header: write a dollar sign as $$") from None
    if not (colon and name.strip() and value.isascii() and value.isprintable()):
        raise ConfigError("--header must be 'Name: value', in printable ASCII")
    return name.strip(), value


async def _serve(
    settings: "NatsSettings", subject: str, server: str, transport: Callable[[], "Transport"], *, wait_for_server: bool
) -> None:
    import structlog

    from natter.mcp.bridge import Bridge

    async with connected(settings) as connection:
        structlog.get_logger().info("mcp_server_starting", subject=subject, server=server)
        await Bridge(connection, subject, transport).run(wait_for_server=wait_for_server)
