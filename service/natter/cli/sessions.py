"""`natter sessions`."""

import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import AgentError, ConfigError, NatterError, UnreadableSession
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

if TYPE_CHECKING:
    from natter.runtime.config import Config
    from natter.session.session import Session
    from natter.session.store import Store

sessions = typer.Typer(
    name="sessions", help="Look at, copy and delete sessions.", no_args_is_help=True, rich_markup_mode=None
)

SessionId = Annotated[str, typer.Argument(metavar="ID", help="The sender's ID.")]
Folder = Annotated[Path | None, typer.Option("--folder", metavar="DIR", help="A folder of JSONL files, not NATS.")]


@sessions.command("list")
def list_sessions(
    long: Annotated[bool, typer.Option("--long", help="Also the start, messages, tokens and name.")] = False,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """List the sessions' IDs."""
    from natter.cli.session_text import overview

    async def work(store: "Store") -> None:
        for session_id in await store.list():
            try:
                print(overview(await _load(store, session_id)) if long else one_line(session_id))
            except (UnreadableSession, AgentError) as error:
                print(f"{one_line(session_id)}\t{one_line(str(error))}")

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command()
def show(
    session_id: SessionId, folder: Folder = None, config: ConfigFile = None, nats: NatsUrl = None, prefix: Prefix = None
) -> None:
    """Print the current branch in full."""
    from natter.cli.session_text import transcript

    async def work(store: "Store") -> None:
        _print(transcript(await store.open(session_id)))

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command()
def tree(
    session_id: SessionId, folder: Folder = None, config: ConfigFile = None, nats: NatsUrl = None, prefix: Prefix = None
) -> None:
    """Print every branch, an entry a line."""
    from natter.cli.session_text import outline

    async def work(store: "Store") -> None:
        _print(outline(await store.open(session_id)))

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command()
def stats(
    session_id: SessionId, folder: Folder = None, config: ConfigFile = None, nats: NatsUrl = None, prefix: Prefix = None
) -> None:
    """Count messages, tokens and cost over all branches."""
    from natter.cli.session_text import figures

    async def work(store: "Store") -> None:
        _print(figures(await _load(store, session_id)))

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command()
def export(
    session_id: SessionId,
    output: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A new file; by default stdout.")] = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Write a session as JSONL."""
    from natter.session.jsonl import create_whole

    async def work(store: "Store") -> None:
        with _audited_on_nats("sessions export", folder, session_id=session_id):
            data = await store.export_jsonl(session_id)
        if output is None or output == Path("-"):
            sys.stdout.buffer.write(data)
            return
        try:
            create_whole(output, data)
        except OSError as error:
            raise NatterError(f"cannot write {output}: {error.strerror}") from None

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command("import")
def import_session(
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="FILE", help="An export, or - for stdin.")],
    session_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="By default the one in the file.")] = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Make a new session from a JSONL file."""
    data = file.read()

    async def work(store: "Store") -> None:
        with _audited_on_nats("sessions import", folder, session_id=session_id) as line:
            imported = line["session_id"] = await store.import_jsonl(data, session_id)
        print(f"imported {one_line(imported)}")

    run_on_store(work, folder, command_config(config, nats, prefix), may_make_folder=True)


@sessions.command()
def fork(
    session_id: SessionId,
    new_id: Annotated[str, typer.Argument(metavar="NEW_ID", help="An ID that has no session.")],
    at: Annotated[str | None, typer.Option(metavar="ENTRY", help="Only the branch down to this entry.")] = None,
    before: Annotated[str | None, typer.Option(metavar="ENTRY", help="Only what precedes this user message.")] = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Copy a session, or a part of it, into a new one."""

    async def work(store: "Store") -> None:
        with _audited_on_nats("sessions fork", folder, session_id=session_id, new_session_id=new_id):
            await store.fork(session_id, new_id, at=at, before=before)
        print(one_line(f"forked {session_id} into {new_id}"))

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command()
def delete(
    session_id: SessionId,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Erase all that is stored about a sender."""
    configuration = command_config(config, nats, prefix)
    if not yes:
        typer.confirm(f"Erase all that is stored about {one_line(session_id)}?", abort=True)

    async def work(store: "Store") -> None:
        outcome = "deleted"
        try:
            await _load(store, session_id)
        except AgentError:
            outcome = "there is no such session, but any traces are erased:"
        except UnreadableSession:
            pass
        with audited("sessions delete", "erasure", session_id=session_id, folder=folder and str(folder)):
            await store.delete(session_id)
            if config or not folder:  # the environment's workspace is the service's, not that of a copy in a folder
                await _erase_workspace(configuration, session_id)
        print(f"{outcome} {one_line(session_id)}")

    run_on_store(work, folder, configuration)


def _audited_on_nats(
    command: str, folder: Path | None, **names: object
) -> contextlib.AbstractContextManager[dict[str, object]]:
    """Copies within a folder are not the service's data."""
    return contextlib.nullcontext(names) if folder else audited(command, "command", **names)


def run_on_store(
    work: Callable[["Store"], Awaitable[None]], folder: Path | None, config: "Config", *, may_make_folder: bool = False
) -> None:
    async def run() -> None:
        async with _opened(folder, config) as store:
            await work(store)

    if folder and not (folder.is_dir() or may_make_folder):
        raise ConfigError(f"--folder: there is no folder {folder}")
    if signal := run_until_signalled(run()):
        raise typer.Exit(128 + signal)


@contextlib.asynccontextmanager
async def _opened(folder: Path | None, config: "Config") -> AsyncIterator["Store"]:
    from natter.bus.jetstream import JetStream
    from natter.bus.streams import read_inbox
    from natter.protocol.subjects import Names
    from natter.runtime.store import JetStreamStore
    from natter.session.jsonl import JsonlStore

    if folder:
        yield JsonlStore(folder)
        return
    async with connected(config.nats) as connection:
        js, names = JetStream(connection), Names(config.nats.prefix)
        await read_inbox(js, names)  # the journal would wait a minute for streams that are not there
        yield JetStreamStore(js, names)


async def _load(store: "Store", session_id: str) -> "Session":
    from natter.session.session import Session

    session = await Session.load(session_id, store.journal(session_id))
    if session.state.header is None:
        raise AgentError("not_found", f"there is no session {session_id!r}")
    return session


async def _erase_workspace(config: "Config", session_id: str) -> None:
    """A running service has done so already."""
    from natter.tools.workspace.folder import Folders

    if config.workspace.root and (root := Path(config.workspace.root).expanduser()).exists():
        await Folders(root.resolve(), config.workspace.max_file_bytes).erase(session_id)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
