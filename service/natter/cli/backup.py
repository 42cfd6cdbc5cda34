"""`natter backup` and `natter restore`."""

import signal
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from natter.agent.errors import NatterError, NoAnswer
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    audited,
    command_config,
    connected,
    one_line,
    run_until_signalled,
)

_REPORT_EVERY_S = 2.0


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")],
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Copy all that natter keeps in NATS to a file. The service can keep running."""
    from natter.bus.jetstream import JetStream
    from natter.protocol.subjects import Names
    from natter.runtime.backup.create import create_backup

    settings = command_config(config, nats, prefix, warnings=True).nats

    async def work() -> None:
        async with connected(settings) as connection:
            js, names = JetStream(connection), Names(settings.prefix)
            manifest = await create_backup(js, names, file, _Progress(), lambda why: _say(f"starting again: {why}"))
        print(one_line(f"backed up to {file}, as of {manifest.started}"))

    _run("backup", file, work(), "no backup was made")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `natter backup` wrote.")],
    start_over: Annotated[bool, typer.Option("--start-over", help="First remove what a killed restore left.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Put a backup on a NATS that has none of natter's streams."""
    from natter.bus.jetstream import JetStream
    from natter.runtime.backup.archive import Backup
    from natter.runtime.backup.restore import Restore

    settings = command_config(config, nats, prefix, warnings=True).nats

    async def work() -> None:
        with Backup(file) as opened:
            async with connected(settings) as connection:
                await Restore(JetStream(connection), settings, opened, _Progress()).run(start_over=start_over)
        print(one_line(f"restored {file}, as of {opened.manifest.started}"))

    _run("restore", file, work(), "nothing was restored")


def _run(command: str, file: Path, work: Coroutine[Any, Any, None], if_interrupted: str) -> None:
    with audited(command, file=str(file)):
        try:
            ending = run_until_signalled(work)
        except NoAnswer as error:
            raise NatterError(f"{error}; the login needs the permissions in deploy/nats/backup.conf") from None
        if isinstance(ending, signal.Signals):
            _say(f"interrupted: {if_interrupted}")
            raise typer.Exit(128 + ending)


class _Progress:
    """A line for each finished step, and one every few seconds within a long one."""

    def __init__(self) -> None:
        self._reported_at = time.monotonic()

    def __call__(self, step: str, size_bytes: int, is_done: bool) -> None:
        if is_done or time.monotonic() - self._reported_at >= _REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            _say(f"{step}: {size_bytes:,} bytes{'' if is_done else ' so far'}")


def _say(text: str) -> None:
    print(one_line(text), file=sys.stderr, flush=True)
