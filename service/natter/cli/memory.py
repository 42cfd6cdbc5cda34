"""`natter memory`."""

from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import AgentError, ConfigError
from natter.cli.common import ConfigFile, NatsUrl, Prefix, audited, command_config, json_line, one_line
from natter.cli.sessions import Folder, SessionId, run_on_store

if TYPE_CHECKING:
    from natter.session.store import Store

memory = typer.Typer(
    name="memory", help="List and erase what is remembered of a sender.", no_args_is_help=True, rich_markup_mode=None
)


@memory.command("list")
def list_memories(
    sender_id: SessionId,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Print a sender's memories, oldest first."""
    from natter.session.store import checked_id

    async def work(store: "Store") -> None:
        for one in await store.memories.read(checked_id(sender_id)):
            print(json_line(one) if as_json else f"{one.id}\t{one.created_at}\t{one_line(one.text)}")

    run_on_store(work, folder, command_config(config, nats, prefix))


@memory.command()
def forget(
    sender_id: SessionId,
    memory_id: Annotated[str | None, typer.Argument(metavar="MEMORY_ID", help="As `list` prints it.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All of the sender's memories.")] = False,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Erase one memory, or all. It works whether or not a replica is running."""
    from natter.session.store import checked_id

    if everything == (memory_id is not None):
        raise ConfigError("give either a MEMORY_ID or --all")

    async def work(store: "Store") -> None:
        keeper, sender = store.memories, checked_id(sender_id)
        if not everything and memory_id not in [one.id for one in await keeper.read(sender)]:
            raise AgentError("not_found", f"{sender!r} has no memory {memory_id!r}")
        with audited("memory forget", "erasure", session_id=sender, folder=folder and str(folder)):
            if everything:
                await keeper.erase(sender)
            else:
                await keeper.update(sender, lambda memories: [one for one in memories if one.id != memory_id])
        print(f"forgot {'all' if everything else memory_id}")

    run_on_store(work, folder, command_config(config, nats, prefix))
