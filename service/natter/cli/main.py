"""The `natter` command. A command imports what is heavy inside its function, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from natter.agent.errors import ConfigError, NatterError
from natter.cli.approvals import approvals
from natter.cli.backup import backup, restore
from natter.cli.bridge import mcp_bridge
from natter.cli.chat import chat
from natter.cli.common import ConfigFile, one_line
from natter.cli.dead import dead
from natter.cli.demo import demo
from natter.cli.dev import dev, init
from natter.cli.doctor import doctor
from natter.cli.evals import case, evaluate
from natter.cli.explain import explain
from natter.cli.gateway import gateway
from natter.cli.memory import memory
from natter.cli.schema import schema
from natter.cli.sessions import sessions
from natter.cli.status import status
from natter.cli.tools import tools
from natter.cli.usage import usage
from natter.cli.watch import watch
from natter.version import __version__


def serve(config: ConfigFile = None) -> None:
    """Run one replica."""
    from natter.runtime import process
    from natter.runtime.config import load_config

    process.serve(load_config(config))


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True, rich_markup_mode=None)
app.command()(init)
app.command()(dev)
app.command()(serve)
app.command()(gateway)
app.command()(chat)
app.command()(watch)
app.command()(status)
app.command()(usage)
app.command()(explain)
app.command("eval")(evaluate)
app.add_typer(approvals)
app.add_typer(dead)
app.add_typer(demo)
app.command()(doctor)
sessions.command()(case)
app.add_typer(sessions)
app.add_typer(memory)
app.command()(schema)
app.command()(backup)
app.command()(restore)
app.command()(tools)
app.command()(mcp_bridge)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"natter {__version__}")
        raise typer.Exit


@app.callback()
def _natter(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Durable LLM agents for many people, on NATS."""


def main() -> None:
    try:
        app(prog_name="natter")
    except NatterError as error:
        print(f"natter: {one_line(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
