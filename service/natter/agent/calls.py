"""Runs a batch of tool calls. Each goes through prepare, execute and finalize, and always gets a result."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from natter.agent.callbacks import within
from natter.agent.errors import TimedOut, ToolError
from natter.agent.events import ToolExecutionEnd, ToolExecutionStart, ToolExecutionUpdate
from natter.agent.hooks import Block
from natter.agent.messages import Content, Image, Text, ToolCall, ToolMessage, open_calls
from natter.agent.run import CallRules, Run
from natter.agent.text import cut, describe, plain, well_formed
from natter.agent.tool import Tool, ToolContext, ToolResult

log = structlog.get_logger()

_UNKNOWN = "outcome unknown: it may or may not have taken effect, and it was not tried again"
_EARLIER_ATTEMPT = Text("\nA restart cut an earlier attempt short, and that one's outcome is unknown.")
_CHECK_FAILED = Block("a check that it has to pass failed")
_NO_LIMIT = contextlib.nullcontext()
_MAX_PARTS = 1000
_MAX_DETAILS_BYTES = 256 << 10


async def run_calls(run: Run, calls: Sequence[ToolCall]) -> None:
    if len(calls) > 1 and _may_overlap(run, calls):
        await _run_together(run, calls)
        return
    for call in calls:
        run.add(run.kept_result(call) or await _run_call(run, call, _NO_LIMIT))


def close_calls(run: Run, why: str) -> None:
    """Gives every open call a result, for a run that ends early."""
    for call in open_calls(run.messages):
        if result := run.kept_result(call):
            run.add(result)
            continue
        if call.id in run.returned:
            fate = "the call had succeeded, but its result was not kept"
        else:
            fate = _fate(run.find_tool(call.name)) if run.was_started(call) else "it was not run"
        run.add(_report(run, call, ToolResult.error(f"{why}; {fate}.")))


def _fate(tool: Tool | None) -> str:
    """Of a call that was started, and gave no result."""
    return "it was stopped" if tool and tool.read_only else _UNKNOWN


def _may_overlap(run: Run, calls: Sequence[ToolCall]) -> bool:
    if run.rules.execution != "auto":
        return run.rules.execution == "parallel"
    tools = [run.find_tool(call.name) for call in calls if not call.problem]
    return all(tool and (tool.read_only or tool.parallel) for tool in tools)


async def _run_together(run: Run, calls: Sequence[ToolCall]) -> None:
    slots, waiting = asyncio.Semaphore(run.rules.max_parallel), list(calls)

    def add_kept_results() -> None:
        while waiting and (kept := run.kept_result(waiting[0])):
            run.add(kept)
            del waiting[0]

    async def run_one(call: ToolCall) -> None:
        result = await _run_call(run, call, slots)
        if call is waiting[0]:
            run.add(result)
            del waiting[0]
            add_kept_results()
        else:
            run.keep_result(result)
        if waiting:
            await run.save()

    add_kept_results()
    running = [run_one(call) for call in waiting if not run.kept_result(call)]
    # A pause or a failed write in one call must not cut the others short.
    for outcome in await asyncio.gather(*running, return_exceptions=True):
        if outcome is not None:
            raise outcome


async def _run_call(run: Run, call: ToolCall, slot: contextlib.AbstractAsyncContextManager[None]) -> ToolMessage:
    is_repeat = run.was_started(call)
    if is_repeat and not ((known := await run.wait_for_tool(call.name)) and known.repeatable):
        return _report(run, call, ToolResult.error(f"The call was interrupted by a restart; {_UNKNOWN}."))
    try:
        tool, call = await _prepare(run, call)
    except ToolError as refusal:
        result = ToolResult.error(str(refusal))
    else:
        async with slot:
            result = await _execute(run, tool, call)
        if "after_tool" in run.hooks:
            result = await run.hooks.pass_along("after_tool", run.info, call, value=result)
    message = _report(run, call, result)
    if is_repeat and message.is_error and known and not known.read_only:
        return replace(message, content=[*message.content, _EARLIER_ATTEMPT])
    return message


async def _prepare(run: Run, call: ToolCall) -> tuple[Tool, ToolCall]:
    """The tool and the call with checked arguments, or a `ToolError` that says why it will not run."""
    if call.problem:
        raise ToolError(call.problem)
    run.check_suspended()
    if shown := run.shown_for_approval(call):
        # The journal says what was asked and decided, whatever the rules and `prepare` would say today.
        call = replace(call, arguments=shown.arguments)
        tool = await _approved_tool(run, call, shown.server)
        await _check_hooks(run, call)
        return tool, call
    tool = await _find_tool(run, call, None)
    call = replace(call, arguments=await _checked_arguments(tool, call))
    await _check_hooks(run, call)
    return await _approved_tool(run, call, tool.server) if tool.needs_approval else tool, call


async def _approved_tool(run: Run, call: ToolCall, server: str | None) -> Tool:
    if denial := await run.wait_for_approval(call, server):
        raise ToolError(f"The call was not approved, and was not run: {denial}")
    return await _find_tool(run, call, server)


async def _find_tool(run: Run, call: ToolCall, server: str | None) -> Tool:
    tool = await run.wait_for_tool(call.name)
    if tool is None or server not in (None, tool.server):
        raise ToolError(f"The tool {call.name!r} is no longer available, and the call was not run.")
    return tool


async def _check_hooks(run: Run, call: ToolCall) -> None:
    if "before_tool" in run.hooks:
        await run.save()
        if block := await run.hooks.first("before_tool", run.info, call, of=Block, on_failure=_CHECK_FAILED):
            raise ToolError(f"The call was blocked: {block.reason}")


async def _checked_arguments(tool: Tool, call: ToolCall) -> dict[str, Any]:
    try:
        async with asyncio.timeout(tool.timeout_s):
            arguments: dict[str, Any] = plain(await tool.prepare(plain(call.arguments)))
            return arguments
    except ToolError:
        raise
    except Exception as error:
        raise ToolError(f"The arguments could not be checked: {describe(error)}") from error


async def _execute(run: Run, tool: Tool, call: ToolCall) -> ToolResult:
    run.check_suspended()
    run.mark_started(call)
    _announce(run, call, tool.label)
    await run.go_ahead()
    run.executing[call.id] = time.monotonic()
    try:
        result = await within(tool.timeout_s, tool.execute(plain(call.arguments), _context(run, call)))
    except ToolError as error:
        return ToolResult.error(str(error))
    except TimedOut as error:
        return ToolResult.error(f"The call timed out ({error}); {_fate(tool)}.")
    except Exception as error:
        log.warning("tool_raised", tool_name=tool.name, error=type(error).__name__)
        return ToolResult.error(describe(error))
    if not getattr(result, "is_error", True):  # an error may itself say that the outcome is unknown
        run.returned.add(call.id)
    return result


def _announce(run: Run, call: ToolCall, label: str = "") -> None:
    run.executing[call.id] = time.monotonic()
    run.emit(ToolExecutionStart(call.id, call.name, plain(call.arguments), label))


def _report(run: Run, call: ToolCall, result: ToolResult) -> ToolMessage:
    if call.id not in run.executing:
        _announce(run, call)
    message = to_message(call, result, run.rules)
    latency_ms = (time.monotonic() - run.executing.pop(call.id)) * 1000
    run.emit(ToolExecutionEnd(call.id, call.name, message.is_error, round(latency_ms, 3)))
    return message


def _context(run: Run, call: ToolCall) -> ToolContext:
    loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()

    def emit(update: ToolExecutionUpdate) -> None:
        if call.id in run.executing:
            run.emit(update)

    def report(message: str = "", *, progress: float | None = None, total: float | None = None) -> None:
        text = cut(well_formed(str(message)), run.rules.max_result_chars)
        update = ToolExecutionUpdate(call.id, call.name, text, plain(progress), plain(total))
        if threading.get_ident() == loop_thread:
            emit(update)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(emit, update)

    info = run.info
    key = f"{info.run_id}-{call.id}"
    return ToolContext(info.sender_id, call.id, key, report, plain(dict(info.metadata)), run.active_tools, run.go_ahead)


def to_message(call: ToolCall, result: ToolResult, rules: CallRules) -> ToolMessage:
    try:
        content, details = _bounded_content(result, rules), _bounded_details(result)
    except (AttributeError, TypeError) as error:
        return ToolMessage(call.id, call.name, [Text(f"The tool ran, but its result is malformed: {error}")], True)
    return ToolMessage(call.id, call.name, content, bool(result.is_error), details, bool(result.terminate))


def _bounded_content(result: ToolResult, rules: CallRules) -> list[Content]:
    chars_left, image_bytes_left = rules.max_result_chars, rules.max_result_image_bytes
    content: list[Content] = []
    for index, part in enumerate(result.content):
        if chars_left <= 0 or index == _MAX_PARTS:
            content.append(Text(f"\n[cut: {len(result.content) - index} more parts]"))
            break
        if not isinstance(part, Image):
            content.append(Text(well_formed(cut(part.text, chars_left))))
            chars_left -= len(part.text)
        elif (size := len(part.url) * 3 // 4) <= image_bytes_left:
            content.append(Image(well_formed(part.url)))
            image_bytes_left -= size
        else:
            content.append(Text(f"[cut: an image of {size} bytes]"))
    return content


def _bounded_details(result: ToolResult) -> object:
    if result.details is None:
        return None
    details = plain(result.details)
    size = len(msgspec.json.encode(details))
    return details if size <= _MAX_DETAILS_BYTES else f"[cut: details of {size} bytes]"
