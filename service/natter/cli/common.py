"""What the commands share: options, the connection to NATS, audit lines and safe text."""

import contextlib
import getpass
import os
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from natter.bus.connection import Connection
    from natter.bus.settings import NatsSettings
    from natter.runtime.config import Config


ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The TOML configuration.")]
NatsUrl = Annotated[str | None, typer.Option("--nats", metavar="URL", help="Overrides nats.url.")]
Prefix = Annotated[str | None, typer.Option("--prefix", help="Overrides nats.prefix.")]
BaseUrl = Annotated[str | None, typer.Option("--base-url", metavar="URL", help="An OpenAI-compatible endpoint.")]
ModelName = Annotated[str | None, typer.Option("--model", metavar="NAME", help="The model's name there.")]
Web = Annotated[bool, typer.Option("--web", help="Chat in a browser instead of the terminal.")]
# Control characters but for tab and line feed, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def command_config(
    path: Path | None,
    nats: str | None = None,
    prefix: str | None = None,
    *,
    warnings: bool = False,
    overrides: Mapping[str, str] | None = None,
) -> "Config":
    """The configuration for a command other than `serve`. Only trouble is logged, and not among its output."""
    from natter.runtime.config import LogSettings, load_config
    from natter.runtime.observability.logs import configure_logging

    configure_logging(LogSettings(level="warning" if warnings else "error"))
    flags = {"NATTER_NATS__URL": nats, "NATTER_NATS__PREFIX": prefix, **(overrides or {})}
    return load_config(path, {**os.environ, **{name: value for name, value in flags.items() if value is not None}})


def model_overrides(base_url: str | None, model: str | None) -> dict[str, str]:
    """`--base-url` and `--model` as the variables that override `[llm]`."""
    flags = {"NATTER_LLM__BASE_URL": base_url, "NATTER_LLM__MODEL": model}
    return {name: value for name, value in flags.items() if value}


@contextlib.asynccontextmanager
async def connected(settings: "NatsSettings") -> AsyncIterator["Connection"]:
    from natter.bus.settings import connect

    connection = await connect(settings)
    try:
        yield connection
    finally:
        await connection.close()


@contextlib.contextmanager
def audited(
    command: str, action: Literal["command", "erasure"] = "command", **names: object
) -> Iterator[dict[str, object]]:
    """Yields the line's fields, and writes it at the end. A failure gets one too: part of the work may be done."""
    from natter.conversation.audit import audit

    user, outcome = None, "failed"
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    try:
        yield names
        outcome = "ok"
    finally:
        audit(action, "operator", outcome, command=command, user=user, **names)


def printable(text: str) -> str:
    return _UNSAFE.sub("\ufffd", text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def shortened(text: str, limit: int = 200) -> str:
    line = one_line(text)
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def image_note(url: str) -> str:
    """What stands for an image: its address, or only the type of one that is inline."""
    return f"[image: {url[:200].partition(';base64,')[0]}]"


def json_line(value: object) -> str:
    import msgspec

    return escaped(msgspec.json.encode(value).decode())


def escaped(json_text: str) -> str:
    """The same JSON value, spelt without what a terminal would act on."""
    return _UNSAFE.sub(lambda unsafe: f"\\u{ord(unsafe[0]):04x}", json_text)
