"""`natter status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    command_config,
    connected,
    json_line,
    run_until_signalled,
    table,
)

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.cluster.status import Status


def status(
    as_json: Annotated[bool, typer.Option("--json", help="As one JSON object.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Show replicas, partitions, backlog and storage. Exits with 1 if a partition is unserved or storage is full."""
    if run_until_signalled(_show(command_config(config, nats, prefix).nats, as_json)) is not True:
        raise typer.Exit(1)


async def _show(settings: "NatsSettings", as_json: bool) -> bool:
    from natter.bus.jetstream import JetStream
    from natter.cluster.status import read_status
    from natter.protocol.subjects import Names

    async with connected(settings) as connection:
        found = await read_status(JetStream(connection), Names(settings.prefix))
    print(json_line(found) if as_json else _page(found))
    return found.storage != "full" and all(partition.owner for partition in found.partitions)


def _page(found: "Status") -> str:
    replicas = [(one.name, one.state, len(one.partitions)) for one in found.replicas]
    partitions = [
        (one.number, one.owner or "(none)", one.waiting, one.in_progress, f"{one.oldest_s:g} s", one.routes or "")
        for one in found.partitions
    ]
    sections = [
        table(("REPLICA", "STATE", "PARTITIONS"), replicas) if replicas else "No replica is running.",
        table(("PARTITION", "OWNER", "WAITING", "IN PROGRESS", "OLDEST WAITING", "ROUTES"), partitions),
        f"Unanswered: {found.inbox_messages}, in {found.inbox_bytes:,} of {found.inbox_max_bytes:,} bytes. "
        f"Dead letters: {found.dead_letters}.",
        _waits(found),
        _storage(found),
    ]
    if found.oldest_unanswered_s:
        sections.insert(-2, f"Oldest unanswered input, approvals aside: {found.oldest_unanswered_s:g} s.")
    return "\n\n".join(sections)


def _waits(found: "Status") -> str:
    index, refused = found.index, "Threads, schedules, late results, files, memory and handoffs are held back"
    if index.problem:
        return f"{refused}: {index.problem}."
    counts = f"Sessions awaiting approval: {index.sessions_awaiting_approval}. Timers: {index.timers}"
    older = f" {refused} while these older replicas run: {', '.join(found.older_replicas)}."
    overdue = f", and {index.timers_overdue} OVERDUE" if index.timers_overdue else ""
    return f"{counts}{overdue}.{older if found.older_replicas else ''}"


def _storage(found: "Status") -> str:
    limit = found.storage_limit_bytes
    used = f"{found.storage_used_bytes:,} " + (f"of {limit:,} bytes" if limit else "bytes, with no limit in sight")
    verdict = {
        "ok": "",
        "nearly_full": " It is nearly full.",
        "full": " It is FULL, and new messages are refused: delete sessions, or give NATS more storage.",
    }
    return f"Storage: {used}.{verdict[found.storage]}"
