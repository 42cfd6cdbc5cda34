"""`natter usage`."""

import csv
import datetime
import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, cast

import typer

from natter.agent.errors import AgentError, ConfigError, NatterError
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    checked_sender,
    command_config,
    connected,
    json_line,
    one_line,
    progress_bar,
    run_until_signalled,
    table,
)

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.reports.usage import Dimension, UsageRow

_DIMENSIONS = ("day", "model", "agent", "sender")
_HEADINGS = ("TURNS", "ERRORS", "INPUT", "OUTPUT", "CACHE READ", "CACHE WRITE", "COST")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # spreadsheets for East Asia also take the full-width ones


def usage(
    by: Annotated[str, typer.Option(metavar="LIST", help="Of day, model, agent and sender.")] = "day,model,agent",
    since: Annotated[str | None, typer.Option(metavar="DAY", help="The first UTC day. By default 30 in all.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last UTC day. By default today.")] = None,
    sender: Annotated[str | None, typer.Option(metavar="ID", help="Only this one's.", callback=checked_sender)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Each row as a line of JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="For a spreadsheet.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Sum model calls, errors, tokens and cost."""
    if as_json and as_csv:
        raise ConfigError("give either --json or --csv")
    dimensions, last = _dimensions(by), _day("--until", until) or datetime.datetime.now(datetime.UTC).date()
    first = _day("--since", since) or datetime.date.fromordinal(max(1, last.toordinal() - 29))
    found = run_until_signalled(_read(command_config(config, nats, prefix).nats, first, last, dimensions, sender))
    if not isinstance(found, tuple):
        raise typer.Exit(128 + found)
    rows, unreadable = found
    if as_csv:
        sys.stdout.buffer.write(to_csv(rows, dimensions))
    elif as_json:
        sys.stdout.writelines(json_line(_cells(row, dimensions)) + "\n" for row in rows)
    elif rows:
        print(to_table(rows, dimensions))
    else:
        print(f"natter: nothing was used from {first} until {last}", file=sys.stderr)
    for token, reason in unreadable.items():
        print(one_line(f"natter: left out {token}: {reason}"), file=sys.stderr)
    if unreadable:
        raise NatterError("not every session was counted")


async def _read(
    settings: "NatsSettings", first: datetime.date, last: datetime.date, by: list["Dimension"], sender: str | None
) -> tuple[list["UsageRow"], dict[str, str]]:
    from natter.bus.jetstream import JetStream
    from natter.bus.streams import read_inbox
    from natter.protocol.subjects import Names
    from natter.reports.reader import Reports
    from natter.reports.recount import Recount
    from natter.reports.usage import days_between, grouped

    try:
        days = days_between(first, last)
    except AgentError as error:
        raise ConfigError(error.message) from None
    async with connected(settings) as connection:
        js, names = JetStream(connection), Names(settings.prefix)
        await read_inbox(js, names)
        if sender is None and "sender" not in by:
            return await Reports(connection, settings.prefix).usage(first, last, by), {}
        recount = Recount(js, names, sender)
        with progress_bar("Reading journals") as progress:
            return grouped(await recount.usage(days, progress), by), recount.unreadable


def _dimensions(text: str) -> list["Dimension"]:
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not names or not set(names) <= set(_DIMENSIONS):
        raise ConfigError(f"--by: {text!r} is not a list of {', '.join(_DIMENSIONS)}")
    return cast("list[Dimension]", names)


def _day(option: str, text: str | None) -> datetime.date | None:
    try:
        return None if text is None else datetime.date.fromisoformat(text.strip())
    except ValueError:
        raise ConfigError(f"{option}: {text!r} is not a day written as YYYY-MM-DD") from None


def _cells(row: "UsageRow", by: Sequence[str]) -> dict[str, str | float]:
    from natter.reports.usage import COUNTS

    return {name: getattr(row, name) for name in (*by, *COUNTS)}


def to_table(rows: list["UsageRow"], by: Sequence[str]) -> str:
    from natter.reports.usage import grouped

    totals = grouped(rows, ()) if len(rows) > 1 else []
    figures = [
        [f"{value:,.4f}" if name == "cost" else f"{value:,}" for name, value in _cells(row, ()).items()]
        for row in (*rows, *totals)
    ]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *figures, strict=True)]
    names = [[getattr(row, name) or "(unknown)" for name in by] for row in rows] + [["total", *[""] * len(by[1:])]]
    lines = [[*keys, *map(str.rjust, cells, widths)] for keys, cells in zip(names, figures, strict=False)]
    return table([*map(str.upper, by), *map(str.rjust, _HEADINGS, widths)], lines)


def to_csv(rows: list["UsageRow"], by: Sequence[str]) -> bytes:
    """With a BOM, without which Excel does not read UTF-8."""
    from natter.reports.usage import COUNTS

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*by, *COUNTS])
    for row in rows:
        cells = _cells(row, by) | {"cost": f"{row.cost:.6f}"}
        writer.writerow(_as_text(str(value)) if name in by else value for name, value in cells.items())
    return text.getvalue().encode("utf-8-sig")


def _as_text(cell: str) -> str:
    """Senders choose their IDs. A spreadsheet that splits at semicolons or tabs starts a cell after each of those."""
    parts = one_line(cell).replace("\t", " ").split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)
