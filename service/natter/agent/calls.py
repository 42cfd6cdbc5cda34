"""Runs a batch of tool calls. Each goes through prepare, execute and report, and gets a result or waits for one."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from natter.agent.callbacks import within
from natter.agent.errors import NotApproved, Parked, TimedOut, ToolError
from natter.agent.events import ToolExecutionEnd, ToolExecutionStart, ToolExecutionUpdate
from natter.agent.guards import checked_question, checked_result
from natter.agent.hooks import Ask, Block, HookChain, RunInfo
from natter.agent.messages import (
    Content,
    CustomMessage,
    File,
    Image,
    Text,
    ToolCall,
    ToolMessage,
    open_calls,
)
from natter.agent.questions import Resumption
from natter.agent.run import CallRules, Run
from natter.agent.state import CALL_RESULT, LEFT_OPEN, ApprovalAsked, CallFinished, CallLeftOpen, CallStarted, Wait
from natter.agent.text import cut, describe, plain, well_formed
from natter.agent.tool import HEADER_NAME, Tool, ToolContext, ToolResult

log = structlog.get_logger()

_FATES = {
    "succeeded": "the call had succeeded, but its result was not kept",
    "not_run": "it was not run",
    "stopped": "it was stopped",
    "unknown": "outcome unknown: it may or may not have taken effect, and it was not tried again",
}
_EARLIER_ATTEMPT = Text("\nA restart cut an earlier attempt short, and that one's outcome is unknown.")
_CHECK_FAILED = Block("a check that it has to pass failed")
_NO_LIMIT = contextlib.nullcontext()
_MAX_PARTS = 1000
_MAX_DETAILS_BYTES = 256 << 10
_MAX_HEADER_CHARS = 16 << 10

_Slot = contextlib.AbstractAsyncContextManager[None]


async def run_calls(run: Run, calls: Sequence[ToolCall]) -> None:
    """Adds the results in the order of the calls. Raises `Parked` if some have none yet."""
    unreported, waiting = list(calls), []
    overlap = len(calls) > 1 and _may_overlap(run, calls)
    slot = asyncio.Semaphore(run.rules.max_parallel) if overlap else _NO_LIMIT

    def add_kept_results() -> None:
        while unreported and (kept := run.state.finished.get(unreported[0].id)):
            run.add(kept)
            del unreported[0]

    async def run_one(call: ToolCall) -> None:
        if (result := await _run_call(run, call, slot)) is None:
            waiting.append(call.id)
        elif call is unreported[0]:
            run.add(result)
            del unreported[0]
            add_kept_results()
        else:
            run.stage(CallFinished(result))
        if overlap and unreported:
            await run.save()

    add_kept_results()
    unfinished = [call for call in unreported if call.id not in run.state.finished]
    if overlap:
        # A suspension or a failed write in one call must not cut the others short.
        for outcome in await asyncio.gather(*map(run_one, unfinished), return_exceptions=True):
            if outcome is not None:
                raise outcome
    else:
        for call in unfinished:
            await run_one(call)
            if call.id in run.state.asked:  # it has yet to run, and the later ones may build on it
                break
    if waiting:
        raise Parked(waiting)


async def finish_late_call(run: Run, call_id: str) -> None:
    """For a call that an earlier run left open. Its outcome enters the history as a message of its own."""
    call = run.state.call(call_id)
    if (result := await _run_call(run, call, _NO_LIMIT)) is None:
        raise Parked([call_id])
    run.add(_as_late(call, result))


def close_calls(run: Run, why: str) -> None:
    """Gives every open call a result, for a run that ends early."""

    def closed(call: ToolCall) -> ToolMessage:
        if call.id in run.live.returned or call.id in run.state.delivered:
            fate = "succeeded"
        elif call.id in run.state.awaited:
            fate = "unknown"
        else:
            fate = _fate(run.find_tool(call.name)) if call.id in run.state.started else "not_run"
        return _report(run, call, _cut_short(why, fate))

    if late_id := run.state.late_call_id:
        run.add(_as_late(late := run.state.call(late_id), closed(late)))
    for call in open_calls(run.messages):
        run.add(run.state.finished.get(call.id) or closed(call))


def _fate(tool: Tool | None) -> str:
    """Of a call that was started, and gave no result."""
    return "stopped" if tool and tool.read_only else "unknown"


def _cut_short(why: str, fate: str) -> ToolResult:
    return _without_result(f"{why}; {_FATES[fate]}.", fate)


def _without_result(text: str, outcome: str) -> ToolResult:
    """An error to the model. Frontends learn from `outcome` that the tool itself did not fail."""
    return ToolResult([Text(text)], is_error=True, details={"outcome": outcome})


def _may_overlap(run: Run, calls: Sequence[ToolCall]) -> bool:
    if run.rules.execution != "auto":
        return run.rules.execution == "parallel"
    tools = [run.find_tool(call.name) for call in calls if not call.problem]
    return all(tool and (tool.read_only or tool.parallel) for tool in tools)


async def _run_call(run: Run, call: ToolCall, slot: _Slot) -> ToolMessage | None:
    """None while the call waits."""
    state = run.state
    is_out = call.id in state.delivered or (call.id in state.awaited and call.id not in state.resumed)
    result = None if is_out else await _call_tool(run, call, slot)
    if delivered := state.delivered.get(call.id):  # it may even overtake the tool's own answer
        result = await _after_tool(run, call, ToolResult(delivered.content, delivered.is_error))
    elif result is None:
        wait = state.wait_of(call.id)
        return _leave_open(run, call, wait) if wait and run.waits.must_give_way(wait) else None
    return _report(run, call, result)


async def _call_tool(run: Run, call: ToolCall, slot: _Slot) -> ToolResult | None:
    continuation = wait.continuation if (wait := run.state.awaited.get(call.id)) else None
    is_repeat = call.id in run.state.started and not (continuation and continuation.poll_s)
    if is_repeat and not ((known := await run.wait_for_tool(call.name)) and known.repeatable):
        return _cut_short("The call was interrupted by a restart", "unknown")
    try:
        if not (prepared := await _prepare(run, call)):
            return None
        tool, call = prepared
        async with slot:
            given = await _execute(run, tool, call)
        result = given if call.id in run.state.delivered else await _after_tool(run, call, given)
        if getattr(given, "waits_for", None):
            run.waits.await_result(call, tool, await checked_question(run, call, given), result.content)
            return None
    except NotApproved as denial:
        result = _without_result(str(denial), "denied")
    except ToolError as refusal:
        result = await _checked(run, call, ToolResult.error(str(refusal)))
    if is_repeat and getattr(result, "is_error", False) and known and not known.read_only:
        return replace(result, content=[*result.content, _EARLIER_ATTEMPT])
    return result


async def _prepare(run: Run, call: ToolCall) -> tuple[Tool, ToolCall] | None:
    """The tool and the call with checked arguments; None while it awaits approval. A `ToolError` refuses it."""
    if call.problem:
        raise ToolError(call.problem)
    run.check_suspended()
    if wait := run.state.awaited.get(call.id):  # it is resumed, and was checked before its first step
        return await _find_tool(run, call, wait.server), run.state.call(call.id)
    if not (shown := run.state.shown.get(call.id)):
        tool = await _find_tool(run, call, None)
        call = replace(call, arguments=await checked_arguments(tool, call.arguments))
        ask = await _ask_hooks(run, call)
        if not (ask or tool.needs_approval):
            return tool, call
        run.waits.request_approval(call, tool, ask)
        return None
    # The journal says what was asked and decided, whatever the rules and `prepare` would say today.
    if not (decision := run.waits.decision(call)):
        return None
    if not decision.approved:
        raise NotApproved(decision.reason or "the user declined")
    call = replace(call, arguments=shown.arguments if decision.arguments is None else decision.arguments)
    tool = await _find_tool(run, call, shown.server)
    if (ask := await _ask_hooks(run, call)) and ask.operator and not shown.operator:
        raise ToolError(f"The call was blocked: it has come to need an operator's approval: {ask.reason}")
    return tool, call


async def _find_tool(run: Run, call: ToolCall, server: str | None) -> Tool:
    tool = await run.wait_for_tool(call.name)
    if tool is None or server not in (None, tool.server):
        raise ToolError(f"The tool {call.name!r} is no longer available, and the call was not run.")
    return tool


async def _ask_hooks(run: Run, call: ToolCall) -> Ask | None:
    """The strictest answer stands."""
    ask: Ask | None = None
    if "before_tool" in run.hooks:
        await run.save()
        async for answer in run.hooks.answers("before_tool", run.info, call, of=Block | Ask, on_failure=_CHECK_FAILED):
            if isinstance(answer, Block):
                raise ToolError(f"The call was blocked: {answer.reason}")
            ask = answer if ask is None or answer.operator > ask.operator else ask
    return ask


async def checked_arguments(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the tool will get them. Raises `ToolError`."""
    try:
        async with asyncio.timeout(tool.timeout_s):
            checked: dict[str, Any] = plain(await tool.prepare(plain(arguments)))
            return checked
    except ToolError:
        raise
    except Exception as error:
        raise ToolError(f"The arguments could not be checked: {describe(error)}") from error


async def tool_headers(hooks: HookChain, info: RunInfo, call: ToolCall) -> dict[str, str]:
    """Raises `ToolError` if a hook fails, since without its headers the call would be made as somebody else."""
    headers: dict[str, str] = {}
    async for given in hooks.answers("tool_headers", info, call, of=Mapping, on_failure=_CHECK_FAILED):
        if not isinstance(given, Mapping):
            raise ToolError("The call was not sent: the user's credentials could not be had.")
        for name, value in given.items():
            if not (isinstance(name, str) and HEADER_NAME.fullmatch(name)):
                raise ToolError("The call was not sent: `tool_headers` gave a header's name that it may not use.")
            if not (isinstance(value, str) and value.strip() and value.isascii() and value.isprintable()):
                raise ToolError(f"The call was not sent: the header {name} is empty, or not printable ASCII.")
            headers = {old: text for old, text in headers.items() if old.lower() != name.lower()} | {name: value}
    if sum(len(name + value) for name, value in headers.items()) > _MAX_HEADER_CHARS:
        raise ToolError(f"The call was not sent: its headers have more than {_MAX_HEADER_CHARS} characters.")
    return headers


async def _execute(run: Run, tool: Tool, call: ToolCall) -> ToolResult:
    headers = await tool_headers(run.hooks, run.info, call) if tool.server and "tool_headers" in run.hooks else {}
    run.check_suspended()
    run.stage(CallStarted(call.id))
    if call.id not in run.state.resumed:
        _announce(run, call, tool.label)
    await run.go_ahead()
    run.live.executing[call.id] = time.monotonic()
    try:
        result = await within(tool.timeout_s, tool.execute(plain(call.arguments), _context(run, call, headers)))
    except ToolError as error:
        return ToolResult.error(str(error))
    except TimedOut as error:
        return _cut_short(f"The call timed out ({error})", _fate(tool))
    except Exception as error:
        log.warning("tool_raised", tool_name=tool.name, error=type(error).__name__)
        return ToolResult.error(describe(error))
    if isinstance(result, ToolResult) and result.usage is not None:
        run.spend(tool, result.usage)  # here, where no hook can take it away
    if isinstance(result, ToolResult) and not (result.is_error or result.waits_for):
        run.live.returned.add(call.id)  # an error may itself say that the outcome is unknown
    return result


async def _after_tool(run: Run, call: ToolCall, result: ToolResult) -> ToolResult:
    result = await _with_files_read(run, result)
    if "after_tool" in run.hooks:
        result = await _with_files_read(run, await run.hooks.pass_along("after_tool", run.info, call, value=result))
    return await _checked(run, call, result)


async def _with_files_read(run: Run, result: ToolResult) -> ToolResult:
    content = getattr(result, "content", None)  # a malformed result is named later
    if isinstance(content, list | tuple) and any(isinstance(part, Image | File) for part in content):
        return replace(result, content=await run.files.read(content))
    return result


async def _checked(run: Run, call: ToolCall, result: ToolResult) -> ToolResult:
    if "check_output" not in run.hooks:
        return result
    return await checked_result(run, to_message(call, result, run.rules), result)


def _leave_open(run: Run, call: ToolCall, wait: Wait) -> ToolMessage:
    if isinstance(wait, ApprovalAsked):
        status = f"It has not run, and waits for {'an operator' if wait.operator else 'the user'} to approve it."
    else:
        status = f"Its result has not come yet. {wait.note}".rstrip()
    text = f"The call is still open. {status} You will be told its outcome in a later message, so do not repeat it."
    message = _report(run, call, ToolResult.text(text, details=LEFT_OPEN))
    run.stage(CallLeftOpen(call.id, dict(run.info.metadata) or None, run.state.output_schema))
    run.live.has_given_way = True
    return message


def _as_late(call: ToolCall, result: ToolMessage) -> CustomMessage:
    what = "error" if result.is_error else "output"
    intro = f"[Not from the user: the {what} of your earlier call {call.name} {_as_json(call.arguments)}]\n"
    details = {key: getattr(result, key) for key in ("call_id", "tool_name", "is_error", "details", "decided_by")}
    return CustomMessage(CALL_RESULT, [Text(intro), *result.content], details)


def _announce(run: Run, call: ToolCall, label: str = "") -> None:
    run.live.executing[call.id] = time.monotonic()
    run.emit(ToolExecutionStart(call.id, call.name, plain(call.arguments), label))


def _report(run: Run, call: ToolCall, result: ToolResult) -> ToolMessage:
    executing, message = run.live.executing, to_message(call, result, run.rules)
    if call.id not in executing and call.id not in run.state.awaited:
        _announce(run, call)
    if names := getattr(result, "activate_tools", None):
        run.activate(call, names)
    if decision := run.state.decided.get(call.id):
        message = replace(message, decided_by=decision.by or None)
        if decision.arguments is not None:
            correction = Text(f"\nAn operator corrected the arguments to {_as_json(decision.arguments)}.")
            message = replace(message, content=[*message.content, correction])
    latency_ms = (time.monotonic() - executing.pop(call.id)) * 1000 if call.id in executing else 0.0
    run.emit(ToolExecutionEnd(call.id, call.name, message.is_error, round(latency_ms, 3)))
    return message


def _as_json(arguments: dict[str, Any]) -> str:
    return cut(msgspec.json.encode(arguments).decode(), 2000)


def _context(run: Run, call: ToolCall, headers: dict[str, str]) -> ToolContext:
    loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()

    def emit(update: ToolExecutionUpdate) -> None:
        if call.id in run.live.executing:
            run.emit(update)

    def report(message: str = "", *, progress: float | None = None, total: float | None = None) -> None:
        text = cut(well_formed(str(message)), run.rules.max_result_chars)
        update = ToolExecutionUpdate(call.id, call.name, text, plain(progress), plain(total))
        if threading.get_ident() == loop_thread:
            emit(update)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(emit, update)

    info, step, resumption = run.info, "", None
    if (resumed := run.state.resumed.get(call.id)) and (wait := run.state.awaited[call.id]).continuation:
        step, resumption = f"-{wait.since}", Resumption(wait.continuation.state, resumed.answer)
    return ToolContext(
        info.sender_id,
        call.id,
        f"{info.run_id}-{call.id}{step}",
        report,
        plain(dict(info.metadata)),
        run.context.active_tools,
        run.go_ahead,
        info.thread_id,
        run.schedules,
        run.files,
        _headers=headers,
        _resumption=resumption,
    )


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
        if isinstance(part, File):  # it has been read within limits of its own
            content.append(part)
        elif not isinstance(part, Image):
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
