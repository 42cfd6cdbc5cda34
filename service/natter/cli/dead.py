"""`natter dead list` and `natter dead replay`."""

import contextlib
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import AgentError
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    audited,
    checked_sender,
    command_config,
    connected,
    json_line,
    one_line,
    run_until_signalled,
    shortened,
)

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.cluster.dead_letters import DeadLetters, Letter

dead = typer.Typer(name="dead", help="Input that was given up on, or had no usable sender.", no_args_is_help=True)


@dead.command("list")
def list_letters(
    sender: Annotated[str | None, typer.Option(help="Only this sender's.", callback=checked_sender)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Each one whole, as a line of JSON.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """List the dead letters, oldest first."""
    if run_until_signalled(_list(command_config(config, nats, prefix).nats, sender, as_json)):
        raise typer.Exit(1)


@dead.command()
def replay(
    numbers: Annotated[list[int], typer.Argument(min=1, max=2**63, help="As `natter dead list` shows them.")],
    sender: Annotated[str | None, typer.Option(help="For letters that have none.", callback=checked_sender)] = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Send letters to the inbox again, each under a new ID, and take them off the list."""
    if run_until_signalled(_replay(command_config(config, nats, prefix).nats, numbers, sender)) is not True:
        raise typer.Exit(1)


@contextlib.asynccontextmanager
async def _opened(settings: "NatsSettings") -> AsyncIterator["DeadLetters"]:
    from natter.bus.jetstream import JetStream
    from natter.bus.streams import read_inbox
    from natter.cluster.dead_letters import DeadLetters
    from natter.protocol.subjects import Names

    async with connected(settings) as connection:
        js, names = JetStream(connection), Names(settings.prefix)
        yield DeadLetters(js, names, await read_inbox(js, names))


async def _list(settings: "NatsSettings", sender: str | None, as_json: bool) -> None:
    found = False
    async with _opened(settings) as letters:
        async for letter in letters.read(sender):
            found = True
            print(json_line(letter) if as_json else _summary(letter))
    if not found:
        print("natter: there are no dead letters", file=sys.stderr)


def _summary(letter: "Letter") -> str:
    body = "(in base64: see --json)" if letter.body is None else shortened(letter.body, 100)
    whose = (letter.sender_id or "(no sender)") + (f", thread {letter.thread_id}" if letter.thread_id else "")
    heading = f"{letter.number}  {letter.timestamp}  {whose}  {letter.reason}"
    shown = "(withheld by a guard)" if letter.withheld else f"(truncated) {body}" if letter.truncated else body
    return f"{shortened(heading, 600)}\n    {shown}"


async def _replay(settings: "NatsSettings", numbers: list[int], sender: str | None) -> bool:
    all_sent = True
    async with _opened(settings) as letters:
        for number in dict.fromkeys(numbers):
            try:
                with audited("dead replay", letter=number) as line:
                    sender_id, new_id = await letters.replay(number, sender)
                    line.update(session_id=sender_id, message_id=new_id)
            except AgentError as error:
                all_sent = False
                print(one_line(f"natter: letter {number} was not replayed: {error}"), file=sys.stderr)
            else:
                print(one_line(f"{number}  sent as {new_id} from {sender_id}"))
    return all_sent
