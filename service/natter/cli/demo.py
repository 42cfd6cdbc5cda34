"""`natter demo`, and its parts as commands of their own."""

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import ConfigError
from natter.cli.chat import converse, exit_after, login_name
from natter.cli.common import (
    BaseUrl,
    ConfigFile,
    ModelName,
    NatsUrl,
    Prefix,
    Web,
    command_config,
    connected,
    model_overrides,
    one_line,
    run_until_signalled,
)
from natter.cli.gateway import require_gateway

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.demo.stack import Stack

demo = typer.Typer(name="demo", rich_markup_mode=None)

_SCRIPT = ["A red under 30?", "And a white for grilled fish?", "Reserve two bottles of the first.", "y"]
_WEB_PACE_S = 0.2  # for each word: time enough to steer, to stop, or to kill the replica
_SCRIPTED = (
    "The model is SCRIPTED: keyword rules, no language model. The service, NATS and the tools are real.\n"
    "For a real model, set OPENAI_API_KEY or pass --base-url and --model."
)


@demo.callback(invoke_without_command=True)
def _demo(context: typer.Context, base_url: BaseUrl = None, model: ModelName = None, web: Web = False) -> None:
    """Chat with a wine shop, on a private nats-server."""
    if context.invoked_subcommand is None:
        command_config(None)
        if web:
            require_gateway()
            run_until_signalled(_run_web(model_overrides(base_url, model)))
        else:
            exit_after(_run(model_overrides(base_url, model)))


@demo.command()
def tools(
    database: Annotated[
        str | None, typer.Option(metavar="FILE|URL", help="SQLite, by default a temporary file; or postgresql://...")
    ] = None,
    embeddings_url: Annotated[str, typer.Option(metavar="URL", help="An OpenAI-compatible one, for PostgreSQL.")] = "",
    embeddings_model: Annotated[str, typer.Option(metavar="NAME", help="The embedding model's name there.")] = "",
    config: ConfigFile = None,
    nats: NatsUrl = None,
) -> None:
    """Serve only the wine shop's tools, on mcp.cellar."""
    if bool(embeddings_url) != bool(embeddings_model):
        raise ConfigError("--embeddings-url and --embeddings-model go together")
    settings = command_config(config, nats).nats
    with tempfile.TemporaryDirectory(prefix="natter-shop-") as folder:
        database = database or str(Path(folder, "shop.db"))
        run_until_signalled(_serve_tools(settings, database, embeddings_url, embeddings_model))


@demo.command()
def customers(
    conversations: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="How many to play.")] = 10,
    at_once: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many run together.")] = 4,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides what is said and approved.")] = 0,
    timeout: Annotated[int, typer.Option(min=1, metavar="SECONDS", help="The wait for each reply.")] = 120,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Send simulated customers to a running wine shop. Exits 1 if something is wrong."""
    exit_after(_send_customers(command_config(config, nats, prefix).nats, conversations, at_once, seed, timeout))


@demo.command()
def model(listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8080") -> None:
    """Serve only the scripted model, over HTTP."""
    from natter.runtime.config import HttpSettings

    try:
        address = HttpSettings(listen=listen).address
    except ValueError:
        raise ConfigError("--listen must be HOST:PORT") from None
    run_until_signalled(_serve_model(*address))


async def _run(overrides: dict[str, str]) -> bool:
    from natter.bus.settings import NatsSettings
    from natter.demo.stack import run_stack

    async with run_stack(overrides) as stack:
        _introduce(stack)
        print(f"Try: {_SCRIPT[0]}\n", flush=True)
        return await converse(NatsSettings(url=stack.nats_url), login_name(), _SCRIPT)


async def _run_web(overrides: dict[str, str]) -> None:
    from natter.demo.pages import serving_pages
    from natter.demo.replica import offer_crashes
    from natter.demo.stack import run_stack

    async with (
        run_stack(overrides, pace_s=_WEB_PACE_S) as stack,
        serving_pages(stack.nats_url, stack.replica.log) as site,
    ):
        _introduce(stack)
        print(f"\nOpen {site} in a browser. Ctrl-C ends the demo.")
        print(f"The operators' console is at {site}/console\n")
        await offer_crashes(stack.replica)


def _introduce(stack: "Stack") -> None:
    print(f"A wine shop with a made-up catalogue. NATS is at {stack.nats_url}; the log is {stack.replica.log}.")
    print(f"The model is {one_line(stack.model)}." if stack.model else _SCRIPTED)


async def _serve_tools(settings: "NatsSettings", database: str, embeddings_url: str, embeddings_model: str) -> None:
    from natter.bus.settings import connect_options
    from natter.demo.embeddings import Embeddings
    from natter.demo.shop import SUBJECT, open_shop
    from natter.testing import ToolServer

    embeddings = Embeddings(embeddings_url, embeddings_model) if embeddings_url else None
    async with (
        contextlib.aclosing(embeddings) if embeddings else contextlib.nullcontext(),
        open_shop(database, embeddings) as shop,
        ToolServer(settings.urls, SUBJECT, shop.tools, **connect_options(settings)),
    ):
        print(f"serving the wine tools on {SUBJECT}", flush=True)
        await asyncio.Event().wait()


async def _send_customers(settings: "NatsSettings", count: int, at_once: int, seed: int, timeout_s: float) -> bool:
    from natter.demo.customer import plan_visits, send_customers

    async with connected(settings) as connection:
        visits = plan_visits(count, seed)
        report = await send_customers(connection, settings.prefix, visits, at_once=at_once, timeout_s=timeout_s)
    print(*map(one_line, report.problems), f"{count} conversations: {report}", sep="\n")
    return not report.problems


async def _serve_model(host: str, port: int) -> None:
    from natter.demo.model import scripted_model

    async with contextlib.AsyncExitStack() as stack:
        try:
            served = await stack.enter_async_context(scripted_model(host, port))
        except OSError as error:
            raise ConfigError(f"--listen: {error.strerror}") from None
        print(f"serving the scripted model at {served.url}", flush=True)
        await asyncio.Event().wait()
