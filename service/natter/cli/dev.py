"""`natter init` and `natter dev`: start a project, and run it on this machine."""

import asyncio
import contextlib
import os
import shlex
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import ConfigError
from natter.cli.bridge import dev_bridges
from natter.cli.chat import converse, exit_after, login_name
from natter.cli.common import BaseUrl, ModelName, Web, command_config, model_overrides, one_line, run_until_signalled
from natter.cli.gateway import require_gateway

if TYPE_CHECKING:
    from natter.runtime.config import Config

_STARTER = Path(__file__).with_name("starter")
_STARTER_FILES = ("natter.toml", "tools.py", "test_agent.py", ".gitignore")
# What `[nats]` says about reaching a real server does not hold for the private one. An empty variable unsets a key.
_REMOTE_KEYS = (
    "credentials_file nkey_seed nkey_seed_file token token_file user password password_file "
    "tls_ca_file tls_cert_file tls_key_file tls_server_name jetstream_domain"
)
_OVERRIDES = {f"NATTER_NATS__{key.upper()}": "" for key in _REMOTE_KEYS.split()} | {
    "NATTER_NATS__TLS_FIRST": "false",
    "NATTER_NATS__STREAM_REPLICAS": "1",
    "NATTER_AGENT__DRAIN_TIMEOUT_S": "1",  # a run that takes longer goes on at the next start
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="By default the working directory.")] = Path(),
) -> None:
    """Write a small project to start from.

    It has a natter.toml, a tools.py with a read-only tool and one that needs approval, a test that needs no model,
    and a .gitignore. A file that is already there is kept as it is.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _STARTER_FILES:
            try:
                with (folder / name).open("xb") as file:
                    file.write((_STARTER / name.lstrip(".")).read_bytes())
                print(one_line(f"wrote {folder / name}"))
            except FileExistsError:
                print(one_line(f"kept {folder / name}, which was already there"))
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"cannot write to {folder}: {cause}") from None
    print("\nNext:")
    if not folder.samefile("."):
        print(one_line(f"  cd {shlex.quote(str(folder))}"))
    print("  pytest                       # needs no model; `pip install pytest` if you lack it")
    print("  export OPENAI_API_KEY=...    # or name another model in natter.toml")
    print("  natter dev                   # chat with the agent; add --web for a browser")


def dev(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The TOML configuration.")] = Path("natter.toml"),
    web: Web = False,
    sender: Annotated[str | None, typer.Option(metavar="ID", help="Who you are; by default your login name.")] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", show_default=False, help="NATS's port; by default a free one.")
    ] = 0,
    web_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", show_default=False, help="The HTTP gateway's port, likewise.")
    ] = 0,
    base_url: BaseUrl = None,
    model: ModelName = None,
    servers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="MCP servers to start; by default mcp.json or .mcp.json.")
    ] = None,
) -> None:
    """Run your agent: a private NATS, the service, an HTTP gateway and a chat.

    The conversations and the log are kept in .natter/ beside the configuration, so a conversation goes on after a
    restart. Delete that folder to start afresh. NATS listens on loopback with no login, in place of the server that
    [nats] names. Its address is printed, for other commands' --nats and for frontends.
    """
    if not config.exists():
        raise ConfigError(f"there is no {config}; name your configuration with --config, or run `natter init`")
    overrides = _OVERRIDES | model_overrides(base_url, model)
    settings = command_config(config, overrides=overrides)
    if web or web_port:
        require_gateway()
    job = _run(config, settings, overrides, sender or login_name(), port, web, web_port, servers)
    if web:
        run_until_signalled(job)
    else:
        exit_after(job)


async def _run(
    path: Path,
    config: "Config",
    overrides: dict[str, str],
    sender: str,
    port: int,
    web: bool,
    web_port: int,
    servers: Path | None,
) -> bool:
    from natter.bus.settings import NatsSettings
    from natter.demo.replica import ReplicaProcess
    from natter.testing import NatsServer

    folder, prefix = path.parent / ".natter" / path.stem, config.nats.prefix
    async with contextlib.AsyncExitStack() as parts:
        try:
            folder.parent.mkdir(mode=0o700, exist_ok=True)
            (folder.parent / ".gitignore").write_text("*\n")
            server = NatsServer(detached=True, folder=folder, port=port)
            url = parts.enter_context(server).url
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"cannot run NATS in {folder}: {getattr(error, 'strerror', error)}") from None
        environment = {**os.environ, **overrides, "NATTER_NATS__URL": url}
        environment |= await parts.enter_async_context(
            dev_bridges(servers, path, config, environment, folder / "mcp.log")
        )
        replica = ReplicaProcess([f"--config={path}"], folder / "service.log", environment)
        replica.log.write_bytes(b"")
        parts.callback(replica.stop)
        await replica.start()
        flags = f"--nats {url}" if prefix == NatsSettings().prefix else f"--nats {url} --prefix {prefix}"
        print(f"NATS is at {url}. Other commands reach it like this: natter status {flags}")
        print(one_line(f"The conversations are kept in {folder}, and the log is {replica.log}."), flush=True)
        print(await _start_pages(parts, url, replica.log, config, web_port, sender), flush=True)
        if web:
            print("Ctrl-C stops everything.", flush=True)
            await replica.watch()
        chat = asyncio.create_task(converse(NatsSettings(url=url, prefix=prefix), sender))
        tasks = [chat, asyncio.create_task(replica.watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _start_pages(
    parts: contextlib.AsyncExitStack, url: str, log: Path, config: "Config", port: int, sender: str
) -> str:
    """Returns what to tell the user. The terminal's chat works without the extra."""
    try:
        require_gateway()
    except ConfigError as error:
        return f"There are no pages for a browser: {error}"
    from natter.demo.pages import serving_pages

    site = await parts.enter_async_context(serving_pages(url, log, config, port))
    query = urllib.parse.urlencode({"sender": sender}, errors="replace")
    return f"Open {site}/?{query} in a browser to chat there.\nThe operators' console is at {site}/console"
