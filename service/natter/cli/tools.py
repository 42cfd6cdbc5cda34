"""`natter tools`."""

import contextlib
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from natter.agent.errors import NatterError
from natter.cli.common import (
    ConfigFile,
    NatsUrl,
    command_config,
    connected,
    image_note,
    json_object,
    one_line,
    printable,
    run_until_signalled,
    shortened,
)

if TYPE_CHECKING:
    from natter.agent.tool import Tool
    from natter.runtime.config import Config

_FLAGS = ("read_only", "idempotent", "parallel", "needs_approval")


def tools(
    name: Annotated[str | None, typer.Argument(help="Show this tool, with its schema.")] = None,
    arguments: Annotated[str | None, typer.Argument(help="Call it with this JSON object, without approval.")] = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    sender: Annotated[str, typer.Option(help="The sender ID that the tool is told.")] = "operator",
) -> None:
    """List the tools that the model is offered, or call one by hand."""
    parsed = None if arguments is None else json_object("ARGUMENTS", arguments)
    if run_until_signalled(_run(command_config(config, nats, warnings=True), name, parsed, sender)) is not True:
        raise typer.Exit(1)


async def _run(config: "Config", name: str | None, arguments: dict[str, Any] | None, sender: str) -> bool:
    from natter.bus.connection import Connection
    from natter.resources.settings import load_resources
    from natter.runtime.service import build_catalogue

    async with contextlib.AsyncExitStack() as stack:
        connection = Connection()  # Python tools alone need no NATS
        if config.mcp:
            connection = await stack.enter_async_context(connected(config.nats))
        catalogue = await stack.enter_async_context(contextlib.aclosing(build_catalogue(config, connection)))
        load_resources(config.resources, catalogue, config.tools.max_result_chars)
        await catalogue.start()
        for server, problem in catalogue.problems.items():
            print(one_line(f"natter: the tools of {server} are missing: {problem}"), file=sys.stderr)
        if name is None:
            _list(catalogue.tools)
            return not catalogue.problems
        tool = next((tool for tool in catalogue.tools if tool.name == name), None)
        if tool is None:
            raise NatterError(f"there is no tool named {name!r}; `natter tools` lists them")
        if arguments is None:
            _show(tool)
            return True
        return await _call(tool, arguments, sender)


def _list(tools: tuple["Tool", ...]) -> None:
    from natter.tools.catalogue import summary

    rows = [(tool.name, ",".join([flag for flag in _FLAGS if getattr(tool, flag)]), summary(tool)) for tool in tools]
    widths = [max([len(row[column]) for row in rows], default=0) for column in (0, 1)]
    for name, flags, description in rows:
        print(f"{name:{widths[0]}}  {flags:{widths[1]}}  {shortened(description, 80)}".rstrip())
    if not rows:
        print("natter: there are no tools; see [[mcp]], tools.python and tools.allow", file=sys.stderr)


def _show(tool: "Tool") -> None:
    fields = ("name", "label", "description", *_FLAGS, "timeout_s", "parameters")
    print(printable(json.dumps({field: getattr(tool, field) for field in fields}, indent=2, ensure_ascii=False)))


async def _call(tool: "Tool", arguments: dict[str, Any], sender: str) -> bool:
    from natter.agent.messages import Text
    from natter.agent.text import new_id
    from natter.agent.tool import ToolContext
    from natter.tools.python import call_directly

    result = await call_directly(tool, arguments, ToolContext(sender, new_id(), new_id(), _print_progress))
    for part in result.content:
        text = part.text if isinstance(part, Text) else image_note(part.url)
        print(printable(text), file=sys.stderr if result.is_error else sys.stdout)
    return not result.is_error


def _print_progress(message: str = "", *, progress: float | None = None, total: float | None = None) -> None:
    amount = "/".join([f"{number:g}" for number in (progress, total) if number is not None])
    print(one_line(f"[{amount or '...'}] {message}").rstrip(), file=sys.stderr)
