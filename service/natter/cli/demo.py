"""`natter demo`, and its parts as commands of their own."""

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from natter.agent.errors import ConfigError
from natter.cli.chat import converse, exit_after, login_name
from natter.cli.options import ConfigFile, NatsUrl, command_config
from natter.cli.printable import one_line
from natter.cli.signals import run_until_signalled

demo = typer.Typer(name="demo", rich_markup_mode=None)

_SCRIPT = ["A red under 30?", "And a white for grilled fish?", "Reserve two bottles of the first.", "y"]
_SCRIPTED = (
    "The model is SCRIPTED: keyword rules, no language model. The service, NATS and the tools are real.\n"
    "For a real model, set OPENAI_API_KEY or pass --base-url and --model."
)


@demo.callback(invoke_without_command=True)
def _demo(
    context: typer.Context,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible endpoint.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model's name there.")] = None,
) -> None:
    """Chat with a wine shop, on a private nats-server."""
    if context.invoked_subcommand is None:
        command_config(None)
        exit_after(_run(base_url, model))


@demo.command()
def tools(
    database: Annotated[Path | None, typer.Option(metavar="FILE", help="By default a temporary one.")] = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
) -> None:
    """Serve only the wine shop's tools, on mcp.cellar."""
    with tempfile.TemporaryDirectory(prefix="natter-shop-") as folder:
        run_until_signalled(
            _serve_tools(command_config(config, nats).nats.urls[0], database or Path(folder, "shop.db"))
        )


@demo.command()
def model(listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8080") -> None:
    """Serve only the scripted model, over HTTP."""
    from natter.runtime.settings import HttpSettings

    try:
        address = HttpSettings(listen=listen).address
    except ValueError:
        raise ConfigError("--listen must be HOST:PORT") from None
    run_until_signalled(_serve_model(*address))


async def _run(base_url: str | None, model: str | None) -> bool:
    from natter.bus.settings import NatsSettings
    from natter.demo.stack import run_stack

    async with run_stack(base_url, model) as stack:
        print(f"A wine shop with a made-up catalogue. NATS is at {stack.nats_url}; the log is {stack.log}.")
        print(f"The model is {one_line(stack.model)}." if stack.model else _SCRIPTED)
        print(f"Try: {_SCRIPT[0]}\n", flush=True)
        return await converse(NatsSettings(url=stack.nats_url), login_name(), _SCRIPT)


async def _serve_tools(nats_url: str, database: Path) -> None:
    from natter.demo.shop import SUBJECT, Shop
    from natter.testing import ToolServer

    async with ToolServer(nats_url, SUBJECT, Shop(database).tools):
        print(f"serving the wine tools on {SUBJECT}", flush=True)
        await asyncio.Event().wait()


async def _serve_model(host: str, port: int) -> None:
    from natter.demo.model import scripted_model

    async with contextlib.AsyncExitStack() as stack:
        try:
            served = await stack.enter_async_context(scripted_model(host, port))
        except OSError as error:
            raise ConfigError(f"--listen: {error.strerror}") from None
        print(f"serving the scripted model at {served.url}", flush=True)
        await asyncio.Event().wait()
