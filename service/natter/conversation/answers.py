"""Structured answers: a run with an `output_schema` ends with data that fits it, or with `invalid_output`."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.events import Failure
from natter.agent.guards import checked_text
from natter.agent.loop import run_loop
from natter.agent.messages import AssistantMessage, CustomMessage, Message, Text, ToolMessage, last_batch, text_of
from natter.agent.model import Model, constrains
from natter.agent.run import Ending
from natter.agent.text import cut
from natter.agent.tool import FINAL_ANSWER, Tool
from natter.tools.answer import AnswerSchema, answer_schema
from natter.tools.dialects import Schema

if TYPE_CHECKING:
    from natter.conversation.run import AgentRun

RETRY = "natter.invalid_output"
"""The `custom_type` of the message that has the model answer again."""

_MAX_SCHEMA_BYTES = 64 << 10


def check_output_schema(schema: Schema) -> None:
    """Raises the `AgentError` that refuses the message."""
    if len(msgspec.json.encode(schema)) > _MAX_SCHEMA_BYTES:
        raise AgentError("too_large", f"`output_schema` has more than {_MAX_SCHEMA_BYTES} bytes")
    try:
        answer_schema(schema)
    except ValueError as error:
        raise AgentError("invalid_message", f"`output_schema`: {error}") from None


def with_answer_tool(tools: tuple[Tool, ...], model: Model, given: Schema) -> tuple[Tool, ...]:
    """It is offered only where the provider cannot hold the answer to the schema."""
    schema = answer_schema(given)
    return _with(tools, None if constrains(model, schema.schema, with_tools=bool(tools)) else schema.tool)


@functools.lru_cache(maxsize=64)  # providers encode a tuple of tools once, and know it by its identity
def _with(tools: tuple[Tool, ...], answer: Tool | None) -> tuple[Tool, ...]:
    others = tuple(one for one in tools if one.name != FINAL_ANSWER)
    return (*others, answer) if answer else others


def schema_to_send(tools: Sequence[Tool], given: Schema) -> Schema | None:
    """For a request, whose tools a hook may have changed."""
    return None if any(one.name == FINAL_ANSWER for one in tools) else answer_schema(given).schema


async def with_data(run: "AgentRun", ending: Ending, given: Schema) -> Ending:
    """Goes on with the run until its answer fits, or the model's tries are used up."""
    schema = answer_schema(given)
    while ending.stop_reason not in ("waiting", "paused"):
        try:
            return await _answered(run, schema, ending)
        except ValueError as error:
            problem = "it was cut off at the limit on its length" if ending.stop_reason == "max_tokens" else str(error)
        may_go_on = ending.stop_reason in ("end_turn", "max_tokens")
        if not may_go_on or len(_problems(run)) >= run.setup.settings.max_output_retries:
            reason = "content_filter" if ending.stop_reason == "content_filter" else "error"
            return Ending("error", stop_reason=reason, error=Failure("invalid_output", _explained(problem)))
        how = f"by calling {FINAL_ANSWER}" if run.find_tool(FINAL_ANSWER) else "as JSON alone"
        text = f"[Not from the user: your answer does not fit its schema: {problem}. Give it again, {how}.]"
        run.add(CustomMessage(RETRY, [Text(text)], {"problem": problem}))
        ending = await run_loop(run)
    return ending


def check_retries(run: "AgentRun") -> None:
    """Before a model call, since a call that does not fit gets an error result and the loop goes on by itself."""
    if len(problems := _problems(run)) > run.setup.settings.max_output_retries:
        raise AgentError("invalid_output", _explained(problems[0]))


async def _answered(run: "AgentRun", schema: AnswerSchema, ending: Ending) -> Ending:
    """Raises `ValueError` with what is wrong."""
    message, results = last_batch(run.messages)
    accepted = [one.call_id for one in results if one.tool_name == FINAL_ANSWER and not one.is_error]
    data: Any
    if message and accepted:
        data = schema.from_arguments(next(call for call in message.calls if call.id == accepted[-1]).arguments)
        ending = replace(ending, source=message)
    else:
        data = schema.from_text(text_of(ending.content))
    if "check_output" in run.hooks:  # JSON's escapes may have hidden text from the guards
        data = schema.from_text(await checked_text(run.hooks, run.info, schema.as_text(data)))
    return replace(ending, content=[Text(msgspec.json.encode(data).decode())], stop_reason="end_turn", data=data)


def _problems(run: "AgentRun") -> list[str]:
    """Of this run's answers so far, the latest first. They are read from the history, so a crash gives no new tries."""
    problems, turns = [], run.state.turns
    for message in reversed(run.messages):
        if not turns:
            break
        turns -= isinstance(message, AssistantMessage)
        if problem := _problem_in(message):
            problems.append(problem)
    return problems


def _problem_in(message: Message) -> str | None:
    match message:
        case CustomMessage(details={"problem": str(problem)}) if message.custom_type == RETRY:
            return problem
        case ToolMessage(is_error=True) if message.tool_name == FINAL_ANSWER:
            return text_of(message.content).removeprefix("Invalid arguments: ")
    return None


def _explained(problem: str) -> str:
    return f"the answer does not fit `output_schema`: {cut(problem, 2000)}"
