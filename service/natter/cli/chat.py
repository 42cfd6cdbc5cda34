"""`natter chat`."""

import os
import sys
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from natter.cli.common import ConfigFile, NatsUrl, Prefix, command_config, connected, os_user, run_until_signalled

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings

_RETRY_FOR_S = 24 * 3600  # a question may wait for the person


def chat(
    sender: Annotated[str | None, typer.Option(metavar="ID", help="Who you are; by default your login name.")] = None,
    thread: Annotated[str | None, typer.Option(metavar="NAME", help="Which of your conversations.")] = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Chat in the terminal, or on piped lines."""
    settings = command_config(config, nats, prefix).nats
    exit_after(converse(settings, login_name() if sender is None else sender, thread=thread))


async def converse(
    settings: "NatsSettings", sender: str, script: Sequence[str] = (), thread: str | None = None
) -> bool:
    """Says whether all went well, which only counts for piped lines: a person has seen the errors."""
    from natter.cli.chat_loop import Chat
    from natter.cli.screens import PlainScreen
    from natter.client.client import Client

    async with (
        connected(settings) as connection,
        Client(sender, connection, prefix=settings.prefix, timeout_s=_RETRY_FOR_S) as person,
    ):
        client = person if thread is None else person.thread(thread)
        if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
            return await Chat(client, PlainScreen(script)).run()
        from natter.cli.terminal import TerminalScreen

        screen = TerminalScreen()
        screen.note(f"You are {sender}. /help lists the commands; Ctrl-D leaves.")
        await Chat(client, screen).run()
        return True


def exit_after(job: Coroutine[Any, Any, bool]) -> NoReturn:
    """With status 0 or 1 as the job says, or with what shells report for the signal that ended it."""
    outcome = run_until_signalled(job)
    raise typer.Exit(int(not outcome) if isinstance(outcome, bool) else 128 + outcome)


def login_name() -> str:
    return os_user() or "me"
