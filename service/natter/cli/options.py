"""Options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from natter.runtime.config import Config

ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The TOML configuration.")]
NatsUrl = Annotated[str | None, typer.Option("--nats", metavar="URL", help="Overrides nats.url.")]
Prefix = Annotated[str | None, typer.Option("--prefix", help="Overrides nats.prefix.")]


def command_config(
    path: Path | None, nats: str | None = None, prefix: str | None = None, *, warnings: bool = False
) -> "Config":
    """The configuration for a command other than `serve`. Only trouble is logged, and not among its output."""
    from natter.runtime.config import load_config
    from natter.runtime.logs import configure_logging
    from natter.runtime.settings import LogSettings

    configure_logging(LogSettings(level="warning" if warnings else "error"))
    flags = {"NATTER_NATS__URL": nats, "NATTER_NATS__PREFIX": prefix}
    return load_config(path, {**os.environ, **{name: value for name, value in flags.items() if value is not None}})
