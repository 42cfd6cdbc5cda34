"""Notices a model that goes round in circles: the same calls, for the same results."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.messages import AssistantMessage, Message, ToolCall, ToolMessage, since_last_prompt

_REPEATED = "The call was not run: it has given the same result each time. Do something else, or answer the user."
_WARNINGS = 2


def check_repeats(messages: Sequence[Message], max_repeats: int) -> None:
    """Ends a run that has not heeded its warnings."""
    if _repeats(messages)[0] >= max_repeats + _WARNINGS:
        raise AgentError("max_turns", "the model kept making the same calls, for the same results")


def flag_repeats(answer: AssistantMessage, messages: Sequence[Message], max_repeats: int) -> AssistantMessage:
    """The answer, with a `problem` on each call that has been repeated enough."""
    count, made = _repeats(messages)
    if count < max_repeats:
        return answer
    content = [
        replace(part, problem=_REPEATED) if isinstance(part, ToolCall) and _key(part) in made else part
        for part in answer.content
    ]
    return replace(answer, content=content)


def _repeats(messages: Sequence[Message]) -> tuple[int, set[bytes]]:
    """How many turns ago a call or a result was last new, counting that turn; and the calls that were made."""
    recent = since_last_prompt(messages)
    results = {message.call_id: message for message in recent if isinstance(message, ToolMessage)}
    count, seen = 0, set[tuple[bytes, bytes]]()
    for message in recent:
        if isinstance(message, AssistantMessage):
            calls = [call for call in message.calls if call.problem != _REPEATED and call.id in results]
            outcomes = {(_key(call), msgspec.json.encode(results[call.id].content)) for call in calls}
            count = count + 1 if outcomes <= seen else 1
            seen |= outcomes
    return count, {call for call, _ in seen}


def _key(call: ToolCall) -> bytes:
    return msgspec.json.encode([call.name, call.arguments], order="sorted")
