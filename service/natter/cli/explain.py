"""`natter explain`."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    Prefix,
    checked_sender,
    checked_thread,
    command_config,
    connected,
    json_line,
    one_line,
    printable,
    run_until_signalled,
    shortened,
)

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings
    from natter.reports.explain import ExplainedRequest, Explanation
    from natter.reports.timeline import Step


def explain(
    sender: Annotated[str, typer.Argument(metavar="SENDER", callback=checked_sender)],
    reply: Annotated[
        str | None, typer.Argument(metavar="ID", help="Of a reply, message, entry or run. By default the latest.")
    ] = None,
    thread: Annotated[str, typer.Option(metavar="NAME", callback=checked_thread)] = "default",
    turn: Annotated[int, typer.Option(min=1, metavar="N", help="Which of the run's requests to show.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="As JSON, with the tools' schemas.")] = False,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Show the request behind a reply, and each step after it."""
    from natter.reports.explain import Explanation

    found = run_until_signalled(_read(command_config(config, nats, prefix).nats, sender, thread, reply, turn))
    if not isinstance(found, Explanation):
        raise typer.Exit(128 + found)
    print(json_line(found) if as_json else "\n".join(lines_of(found)))


async def _read(settings: "NatsSettings", sender: str, thread: str, reply: str | None, turn: int) -> "Explanation":
    from natter.bus.jetstream import JetStream
    from natter.bus.streams import read_inbox
    from natter.protocol.subjects import Names
    from natter.reports.reader import Reports

    async with connected(settings) as connection:
        await read_inbox(JetStream(connection), Names(settings.prefix))
        return await Reports(connection, settings.prefix).explain(sender, thread, reply, turn)


def lines_of(found: "Explanation") -> Iterator[str]:
    """Only headings begin at the margin, so no stored text can pass for one."""
    yield one_line(f"Run {found.run_id} of {found.sender_id}, thread {found.thread_id}")
    if found.request:
        yield from _request(found.request)
    else:
        yield "\nNo request to a model is stored for this run."
    if found.caveats:
        yield "\nNot shown"
        yield from (f"  {one_line(caveat)}" for caveat in found.caveats)
    yield "\nSteps"
    yield from _steps(found.steps, 2)


def _request(request: "ExplainedRequest") -> Iterator[str]:
    from natter.agent.messages import AssistantMessage, ToolMessage
    from natter.reports.timeline import plain_text

    facts = {"model": request.model, "agent": request.agent, "thinking": request.thinking_level}
    named = ", ".join(f"{name} {value}" for name, value in (facts | {"version": request.version}).items() if value)
    yield "\n" + one_line(f"Request {request.turn} of {request.turns}: {named}")
    if request.system_prompt is not None:
        yield "  system"
        yield from _block(request.system_prompt, 4)
    for tool in request.tools:
        yield f"  offered {one_line(tool.name)}: {shortened(tool.description, 100)}"
    for message in request.messages:
        yield one_line(f"  tool {message.tool_name}" if isinstance(message, ToolMessage) else f"  {message.role}")
        yield from _block(plain_text(message.content), 4)
        for call in message.calls if isinstance(message, AssistantMessage) else ():
            yield from _block(f"[calls {call.name}] {json_line(call.arguments)}", 4)


def _steps(steps: list["Step"], indent: int) -> Iterator[str]:
    for step in steps:
        facts = [step.at[11:23], f"{step.kind} {step.name}"]
        facts += [f"{step.seconds:.3f} s"] if step.seconds is not None else []
        if (usage := step.usage) and usage.total_tokens:
            facts += [f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"]
            facts += [f"cost {usage.cost:.6f}"] if usage.cost else []
        facts += ["failed"] if step.is_error else []
        facts += [f"waits for {step.waits_for}"] if step.waits_for else []
        facts += [f"by {step.by}"] if step.by else []
        yield " " * indent + one_line("  ".join(facts))
        if step.arguments is not None:
            yield from _block(f"[arguments] {json_line(step.arguments)}", indent + 2)
        if step.corrected_from is not None:
            yield from _block(f"[corrected from] {json_line(step.corrected_from)}", indent + 2)
        yield from _steps(step.steps, indent + 4)
        yield from _block(step.reasoning and f"[reasoning] {step.reasoning}", indent + 2)
        yield from _block(step.text, indent + 2)
        if step.feedback:
            yield from _block(f"[feedback {step.feedback.score:+}] {step.feedback.comment}", indent + 2)


def _block(text: str, indent: int) -> Iterator[str]:
    if text.strip():
        yield textwrap.indent(printable(text.strip()), " " * indent + "| ", lambda _: True)
