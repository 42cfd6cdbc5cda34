"""`natter watch`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import ConfigError
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    command_config,
    connected,
    json_line,
    run_until_signalled,
    shortened,
)

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.client.feed import Item

_IDS = ("id", "run_id", "entry_id")


def watch(
    sender: Annotated[str | None, typer.Argument(help="Whose; by default everyone's.")] = None,
    deltas: Annotated[bool, typer.Option("--deltas", help="Also streamed text and tool progress.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Each one whole, as a line of JSON.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Follow events and replies as they happen."""
    from natter.protocol.subjects import to_token

    try:
        token = "*" if sender is None else to_token(sender)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    run_until_signalled(_watch(command_config(config, nats, prefix).nats, token, deltas, as_json))


async def _watch(settings: "NatsSettings", token: str, deltas: bool, as_json: bool) -> None:
    from natter.client.feed import LiveFeed
    from natter.protocol.subjects import Names

    names = Names(settings.prefix)
    async with connected(settings) as connection, LiveFeed(connection, names, token, None, deltas=deltas) as feed:
        print(f"watching {names.event(token, '*')}", file=sys.stderr, flush=True)
        async for update in feed:
            print(json_line(update.item) if as_json else _summary(update.item), flush=True)


def _summary(item: "Item") -> str:
    import msgspec

    fields = {"type": "reply"} | msgspec.to_builtins(item)
    heading = [fields.pop(key, "") for key in ("timestamp", "sender_id", "type")]
    details = [f"{key}={shortened(json_line(value), 120)}" for key, value in fields.items() if key not in _IDS]
    return " ".join([*map(shortened, heading), *details])
