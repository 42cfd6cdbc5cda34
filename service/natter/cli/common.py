"""What the commands share: options, the connection to NATS, signals, audit lines and safe text."""

import asyncio
import contextlib
import getpass
import json
import os
import re
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from natter.agent.errors import ConfigError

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

T = TypeVar("T")

_ENDING = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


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

    outcome = "failed"
    try:
        yield names
        outcome = "ok"
    finally:
        audit(action, "operator", outcome, command=command, user=os_user(), **names)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of what is done and the total. The bar is on stderr, and only in a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def os_user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def checked_sender(sender: str | None) -> str | None:
    from natter.protocol.subjects import to_token

    try:
        if sender is not None:
            to_token(sender)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return sender


def checked_thread(thread: str | None) -> str | None:
    from natter.protocol.subjects import check_thread

    try:
        return None if thread is None else check_thread(thread)
    except ValueError as error:
        raise ConfigError(f"--thread: {error}") from None


def json_object(parameter: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{parameter} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{parameter} must be a JSON object")
    return value


def printable(text: str) -> str:
    return _UNSAFE.sub("\ufffd", text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def shortened(text: str, limit: int = 200) -> str:
    line = one_line(text)
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[one_line(str(cell)) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def image_note(url: str) -> str:
    """What stands for an image: its address, or only the type of one that is inline."""
    return f"[image: {url[:200].partition(';base64,')[0]}]"


def json_line(value: object) -> str:
    import msgspec

    return escaped(msgspec.json.encode(value).decode())


def spaced_json(value: object) -> str:
    """`json_line` for a person to read, with a space after each colon and comma."""
    import msgspec

    return escaped(msgspec.json.format(msgspec.json.encode(value), indent=0).decode())


def escaped(json_text: str) -> str:
    """The same JSON value, spelt without what a terminal would act on."""
    return _UNSAFE.sub(lambda unsafe: f"\\u{ord(unsafe[0]):04x}", json_text)


def run_until_signalled(job: Coroutine[Any, Any, T]) -> T | signal.Signals:
    """The job's result, or the signal that cancelled it. Later signals do not interrupt the clean-up."""
    received: list[signal.Signals] = []

    async def run() -> T | signal.Signals:
        task, loop = asyncio.create_task(job), asyncio.get_running_loop()

        def cancel(number: int, _: object) -> None:
            received.append(signal.Signals(number))
            if len(received) == 1:
                loop.call_soon_threadsafe(task.cancel)

        for number in _ENDING:
            signal.signal(number, cancel)
        try:
            return await task
        except (asyncio.CancelledError, OSError):  # after a hang-up, writing to the terminal fails
            if not received:
                raise
            return received[0]
        finally:
            for number in _ENDING:
                signal.signal(number, signal.SIG_IGN)

    return asyncio.run(run())
