"""`natter sessions`."""

import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from natter.agent.errors import AgentError, ConfigError, NatterError, UnreadableSession
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    audited,
    checked_sender,
    checked_thread,
    command_config,
    connected,
    one_line,
    run_until_signalled,
)

if TYPE_CHECKING:
    from natter.runtime.config import Config
    from natter.runtime.store import JetStreamStore
    from natter.session.session import Session
    from natter.session.store import Store

sessions = typer.Typer(
    name="sessions", help="Look at, copy and delete sessions.", no_args_is_help=True, rich_markup_mode=None
)

SessionId = Annotated[str, typer.Argument(metavar="ID", help="The sender's ID.")]
Folder = Annotated[Path | None, typer.Option("--folder", metavar="DIR", help="A folder of JSONL files, not NATS.")]
Thread = Annotated[
    str | None, typer.Option("--thread", metavar="NAME", help="One of the sender's threads.", callback=checked_thread)
]


@sessions.command("list")
def list_sessions(
    long: Annotated[bool, typer.Option("--long", help="Each thread, with its start, size and name.")] = False,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """List the senders' IDs."""
    from natter.runtime.store import JetStreamStore

    async def work(store: "Store") -> None:
        if long and isinstance(store, JetStreamStore):
            for one in await store.sessions():
                print(await _overview(store.thread(one.thread_id), one.sender_id, one.named_thread))
            return
        for session_id in await store.list():
            print(await _overview(store, session_id) if long else one_line(session_id))

    run_on_store(work, folder, command_config(config, nats, prefix))


@sessions.command()
def threads(session_id: SessionId, config: ConfigFile = None, nats: NatsUrl = None, prefix: Prefix = None) -> None:
    """List a sender's threads."""

    async def work(store: "Store") -> None:
        _print(one_line(one.thread_id) for one in await cast("JetStreamStore", store).sessions(session_id))

    run_on_store(work, None, command_config(config, nats, prefix))


@sessions.command()
def reindex(
    session_id: Annotated[str | None, typer.Argument(metavar="ID", callback=checked_sender)] = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Rebuild the timers, the lists of threads and approvals, and usage from the journals, for all senders or one."""

    async def work(store: "Store") -> None:
        done = await cast("JetStreamStore", store).reindex(session_id)
        print(f"indexed {done.sessions} sessions, with {done.timers} timers and {done.approvals} waiting approvals")
        for name, reason in done.skipped.items():
            print(one_line(f"natter: skipped {name.sender_id}, thread {name.thread_id}: {reason}"), file=sys.stderr)
        if done.skipped:
            raise NatterError("not every session was indexed")

    run_on_store(work, None, command_config(config, nats, prefix))


@sessions.command()
def show(
    session_id: SessionId,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Print the current branch in full, and what waits."""
    from natter.cli.session_text import pending, transcript

    async def work(store: "Store") -> None:
        _print(transcript(await store.open(session_id)))
        _print(pending((await _load(store, session_id)).state))

    run_on_store(work, folder, command_config(config, nats, prefix), thread)


@sessions.command()
def tree(
    session_id: SessionId,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Print every branch, an entry a line."""
    from natter.cli.session_text import outline

    async def work(store: "Store") -> None:
        _print(outline(await store.open(session_id)))

    run_on_store(work, folder, command_config(config, nats, prefix), thread)


@sessions.command()
def stats(
    session_id: SessionId,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Count messages, tokens and cost over all branches."""
    from natter.cli.session_text import figures

    async def work(store: "Store") -> None:
        _print(figures(await _load(store, session_id)))

    run_on_store(work, folder, command_config(config, nats, prefix), thread)


@sessions.command()
def export(
    session_id: SessionId,
    output: Annotated[Path | None, typer.Argument(metavar="FILE", help="A new file; by default stdout.")] = None,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Write a session as JSONL."""
    from natter.session.jsonl import create_whole

    async def work(store: "Store") -> None:
        with _audited_on_nats("sessions export", folder, session_id=session_id, thread_id=thread):
            if not (folder or thread):
                await _mention_other_threads(cast("JetStreamStore", store), session_id)
            data = await store.export_jsonl(session_id)
        if output is None or output == Path("-"):
            sys.stdout.buffer.write(data)
            return
        try:
            create_whole(output, data)
        except OSError as error:
            raise NatterError(f"cannot write {output}: {error.strerror}") from None

    run_on_store(work, folder, command_config(config, nats, prefix), thread)


@sessions.command("import")
def import_session(
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="FILE", help="An export, or - for stdin.")],
    session_id: Annotated[str | None, typer.Argument(metavar="ID", help="By default the one in the file.")] = None,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Make a new session from a JSONL file."""
    data = file.read()

    async def work(store: "Store") -> None:
        with _audited_on_nats("sessions import", folder, session_id=session_id, thread_id=thread) as line:
            imported = line["session_id"] = await store.import_jsonl(data, session_id)
        print(f"imported {one_line(imported)}")

    run_on_store(work, folder, command_config(config, nats, prefix), thread, may_make_folder=True)


@sessions.command()
def fork(
    session_id: SessionId,
    new_id: Annotated[str, typer.Argument(metavar="NEW_ID", help="An ID that has no session.")],
    at: Annotated[str | None, typer.Option(metavar="ENTRY", help="Only the branch down to this entry.")] = None,
    before: Annotated[str | None, typer.Option(metavar="ENTRY", help="Only what precedes this user message.")] = None,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Copy a session, or a part of it, into a new one."""

    async def work(store: "Store") -> None:
        with _audited_on_nats("sessions fork", folder, session_id=session_id, thread_id=thread, new_session_id=new_id):
            await store.fork(session_id, new_id, at=at, before=before)
        print(one_line(f"forked {session_id} into {new_id}"))

    run_on_store(work, folder, command_config(config, nats, prefix), thread)


@sessions.command()
def delete(
    session_id: SessionId,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    thread: Thread = None,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Erase all that is stored about a sender, or one thread."""
    configuration = command_config(config, nats, prefix)
    whom = one_line(session_id if thread is None else f"the thread {thread} of {session_id}")
    if not yes:
        typer.confirm(f"Erase all that is stored about {whom}?", abort=True)

    async def work(store: "Store") -> None:
        outcome = "deleted"
        try:
            await _load(store, session_id)
        except AgentError:
            if folder or thread or not await cast("JetStreamStore", store).sessions(session_id):
                outcome = "there is no such session, but any traces are erased:"
        except UnreadableSession:
            pass
        with audited(
            "sessions delete", "erasure", session_id=session_id, thread_id=thread, folder=folder and str(folder)
        ):
            await store.delete(session_id)
            # The environment's workspace is the service's, not that of a copy in a folder.
            if thread is None and (config or not folder):
                await _erase_workspace(configuration, session_id)
        print(f"{outcome} {whom}")

    run_on_store(work, folder, configuration, thread)


def _audited_on_nats(
    command: str, folder: Path | None, **names: object
) -> contextlib.AbstractContextManager[dict[str, object]]:
    """Copies within a folder are not the service's data."""
    return contextlib.nullcontext(names) if folder else audited(command, "command", **names)


def run_on_store(
    work: Callable[["Store"], Awaitable[None]],
    folder: Path | None,
    config: "Config",
    thread: str | None = None,
    *,
    may_make_folder: bool = False,
) -> None:
    async def run() -> None:
        async with _opened(folder, config, thread) as store:
            await work(store)

    if folder and thread:
        raise ConfigError("--thread: a folder has no threads, only a file for each session")
    if folder and not (folder.is_dir() or may_make_folder):
        raise ConfigError(f"--folder: there is no folder {folder}")
    if signal := run_until_signalled(run()):
        raise typer.Exit(128 + signal)


@contextlib.asynccontextmanager
async def _opened(folder: Path | None, config: "Config", thread: str | None) -> AsyncIterator["Store"]:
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
        yield JetStreamStore(js, names, thread)


async def _load(store: "Store", session_id: str) -> "Session":
    from natter.session.session import Session

    session = await Session.load(session_id, store.journal(session_id))
    if session.state.header is None:
        raise AgentError("not_found", f"there is no session {session_id!r}")
    return session


async def _overview(store: "Store", session_id: str, thread: str | None = None) -> str:
    from natter.cli.session_text import overview, row

    try:
        return overview(await _load(store, session_id), thread)
    except (UnreadableSession, AgentError) as error:
        return row(session_id, str(error), f"thread {thread}" if thread else "")


async def _mention_other_threads(store: "JetStreamStore", session_id: str) -> None:
    if count := sum(bool(one.named_thread) for one in await store.sessions(session_id)):
        advice = "list them with `natter sessions threads`, and export each with --thread"
        print(f"natter: this leaves out {count} of the sender's threads; {advice}", file=sys.stderr)


async def _erase_workspace(config: "Config", session_id: str) -> None:
    """A running service has done so already."""
    from natter.tools.workspace.folder import Folders

    if config.workspace.root and (root := Path(config.workspace.root).expanduser()).exists():
        await Folders(root.resolve(), config.workspace.max_file_bytes).erase(session_id)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
