"""`natter approvals`: lists the calls that wait for a decision, and decides them as an operator."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from natter.agent.errors import AgentError, BusError, ConfigError
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    checked_sender,
    checked_thread,
    command_config,
    connected,
    json_line,
    json_object,
    one_line,
    os_user,
    run_until_signalled,
    shortened,
    table,
)

if TYPE_CHECKING:
    from natter.agent.events import ToolApprovalRequested
    from natter.bus.connection import Connection
    from natter.bus.settings import NatsSettings

approvals = typer.Typer(name="approvals", rich_markup_mode=None)

Sender = Annotated[str, typer.Argument(metavar="SENDER", callback=checked_sender)]
CallId = Annotated[str, typer.Argument(metavar="CALL", help="As `natter approvals` shows it.")]
Thread = Annotated[
    str | None, typer.Option(metavar="ID", help="By default the one where the call waits.", callback=checked_thread)
]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. By default your login name.")]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="The model is told.")]

_REPLY_WAIT_S = 30


@approvals.callback(invoke_without_command=True)
def list_approvals(
    context: typer.Context,
    sender: Annotated[str | None, typer.Option(help="Only this sender's.", callback=checked_sender)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Each one whole, as a line of JSON.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """List the tool calls that wait for approval, or decide one."""
    if context.invoked_subcommand:
        if sender or as_json or config or nats or prefix:
            raise ConfigError(f"options go after `{context.invoked_subcommand}`")
    elif run_until_signalled(_list(command_config(config, nats, prefix).nats, sender, as_json)):
        raise typer.Exit(1)


@approvals.command()
def allow(
    sender: Sender,
    call_id: CallId,
    thread: Thread = None,
    by: By = None,
    reason: Reason = None,
    arguments: Annotated[str | None, typer.Option(metavar="JSON", help="Run the call with these instead.")] = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Let a call run."""
    corrected = None if arguments is None else json_object("--arguments", arguments)
    decision = {"call_id": call_id, "approved": True, "by": by, "reason": reason, "arguments": corrected}
    if run_until_signalled(_decide(command_config(config, nats, prefix).nats, sender, thread, decision)):
        raise typer.Exit(1)


@approvals.command()
def deny(
    sender: Sender,
    call_id: CallId,
    thread: Thread = None,
    by: By = None,
    reason: Reason = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Refuse a call."""
    decision = {"call_id": call_id, "approved": False, "by": by, "reason": reason}
    if run_until_signalled(_decide(command_config(config, nats, prefix).nats, sender, thread, decision)):
        raise typer.Exit(1)


async def _list(settings: "NatsSettings", sender: str | None, as_json: bool) -> None:
    from natter.bus.index import Index
    from natter.bus.jetstream import JetStream
    from natter.protocol.subjects import Names

    rows = []
    async with connected(settings) as connection:
        index = await Index(JetStream(connection), Names(settings.prefix)).check()
        if index.problem:
            raise BusError(f"approvals cannot be listed: {index.problem}")
        async for one in index.approvals(sender):
            if as_json:
                print(json_line(one))
            else:
                rows.append(_row(one))
    if rows:
        print(table(("SENDER", "THREAD", "CALL", "FOR", "EXPIRES", "TOOL", "ARGUMENTS", "REASON"), rows))
    elif not as_json:
        print("natter: no call waits for approval", file=sys.stderr)


def _row(one: "ToolApprovalRequested") -> tuple[object, ...]:
    who, arguments = "operator" if one.operator else "sender", shortened(json_line(one.arguments), 80)
    return (
        one.sender_id,
        one.thread_id,
        one.call_id,
        who,
        one.expires_at,
        one.tool_name,
        arguments,
        shortened(one.reason),
    )


async def _decide(settings: "NatsSettings", sender: str, thread: str | None, decision: dict[str, Any]) -> None:
    from natter.client.client import Client

    call_id, decision = decision["call_id"], decision | {"by": decision["by"] or os_user()}
    async with (
        connected(settings) as connection,
        Client(None, connection, prefix=settings.prefix, timeout_s=_REPLY_WAIT_S, operator=True) as client,
    ):
        client.sender_id = sender  # an operator also decides for the senders that no frontend may speak as
        thread = thread or await _thread_of(connection, settings.prefix, sender, call_id)
        reply = await (client.thread(thread) if thread else client).approve(**decision)
    outcome = "allowed" if (approved := (reply.result or {})["approved"]) else "denied"
    if approved != decision["approved"]:
        raise AgentError("invalid_message", f"{call_id} had already been {outcome}, and the first decision stands")
    print(one_line(f"{outcome} {call_id}"))


async def _thread_of(connection: "Connection", prefix: str, sender: str, call_id: str) -> str | None:
    """None if the call is not listed: there may be no index, and then only the default thread."""
    from natter.bus.index import Index
    from natter.bus.jetstream import JetStream
    from natter.protocol.subjects import Names

    if (index := await Index(JetStream(connection), Names(prefix)).check()).problem:
        return None
    threads = [one.thread_id async for one in index.approvals(sender) if one.call_id == call_id]
    if len(threads) > 1:
        raise ConfigError(f"{call_id} waits in {len(threads)} threads; name one with --thread")
    return next(iter(threads), None)
