"""Makes a case of a stored conversation."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from natter.agent.errors import AgentError
from natter.agent.messages import (
    NOT_APPROVED,
    PERSON,
    READ_FILE,
    AssistantMessage,
    Text,
    ToolMessage,
    UserMessage,
    text_of,
)
from natter.agent.state import CALL_RESULT
from natter.agent.tool import FINAL_ANSWER
from natter.conversation.agents import HANDOFF_PREFIX, HELPER_PREFIX
from natter.conversation.prompts import Prompt
from natter.evals.cases import Case, Definition, Expect, ExpectedCall, Recording, Suite, Turn
from natter.evals.target import OWN_TOOLS
from natter.reports.timeline import Step, Steps
from natter.session.entries import CustomMessageEntry, Entry, MessageEntry
from natter.session.tree import Tree

_NOT_RECORDED = (*OWN_TOOLS, FINAL_ANSWER, READ_FILE)


class Recorded:
    """The current branch as a case. `helpers` has the step of each helper by its call's ID, where they are stored."""

    def __init__(self, tree: Tree, helpers: Mapping[str, Step]) -> None:
        self.left_out: set[str] = set()
        self._tree, self._helpers, self._path = tree, helpers, tree.path(tree.leaf_id)
        results = (entry.message for entry in self._path if isinstance(entry, MessageEntry))
        self._terminating = {one.call_id for one in results if isinstance(one, ToolMessage) and one.terminate}
        self._late = {
            str(entry.details.get("call_id")): entry
            for entry in self._path
            if isinstance(entry, CustomMessageEntry) and entry.custom_type == CALL_RESULT
            if isinstance(entry.details, dict)
        }

    @property
    def versions(self) -> list[str]:
        """Of the prompts that answered, oldest first."""
        requests = [entry.request for entry in self._path if isinstance(entry, MessageEntry)]
        return list(dict.fromkeys(request.version for request in requests if request and request.version))

    def suite(self, name: str, sender_id: str, prompts: Sequence[Prompt] | None) -> Suite:
        """With `prompts`, their tools become the definitions. Raises `AgentError`."""
        groups: list[list[Entry]] = []
        for entry in self._path:
            if isinstance(entry, MessageEntry) and isinstance(entry.message, UserMessage):
                groups.append([entry])
            elif groups:
                groups[-1].append(entry)
        if not (turns := [turn for group in groups if (turn := self._turn(group))]):
            raise AgentError("not_found", "the current branch has no message with text to make a case of")
        tools = {tool.name: tool for prompt in prompts or () for tool in prompt.tools}
        definitions = [
            Definition(tool.name, tool.description, tool.parameters)
            for tool in tools.values()
            if tool.name not in _NOT_RECORDED
        ]
        return Suite([Case(name, sender=sender_id, turns=turns)], definitions=None if prompts is None else definitions)

    def _turn(self, entries: list[Entry]) -> Turn | None:
        first, steps = entries[0], Steps(entries).steps
        assert isinstance(first, MessageEntry)
        self.left_out.update(_unplayable(entries))
        if not (said := text_of(first.message.content).strip()):
            return None
        calls = [call for call in self._calls(steps) if call.name not in _NOT_RECORDED]
        handoffs = {HANDOFF_PREFIX + step.name for step in steps if step.kind == "handoff"}
        answers = [step.text for step in steps if step.kind == "model" and step.text]
        complaints = [one for entry in entries if (one := self._tree.feedback.get(entry.id)) and one.score < 0]
        expect = Expect(calls=[ExpectedCall(call.name, call.arguments or {}) for call in calls if not call.is_error])
        if complaints:  # what was done then is no example
            fault = complaints[-1].comment or "it did not help the user"
            expect = Expect(judge=f"The answer does not have the fault that a user found in an earlier one: {fault}")
        joined = self._tree.inputs.get(first.id)
        return Turn(
            said,
            note=f"The answer was: {answers[-1]}" if answers else "",
            metadata=joined.metadata if joined else None,
            output_schema=joined.output_schema if joined else None,
            approve=False if any(map(_was_denied, calls)) else None,
            tools=[self._recording(call, calls) for call in calls if _has_result(call) and call.name not in handoffs],
            expect=expect,
        )

    def _calls(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if step.kind == "helper" or step.id in self._helpers:
                helper = self._helpers.get(step.id, step)
                yield Step("helper", step.id, step.at, HELPER_PREFIX + helper.name)
                yield from self._calls(helper.steps)
            elif step.kind == "tool":
                is_corrected = step.corrected_from is not None  # a case checks what the model asks for
                yield msgspec.structs.replace(step, arguments=step.corrected_from) if is_corrected else step

    def _recording(self, call: Step, calls: list[Step]) -> Recording:
        """A model may word a query differently next time, so arguments only tell the calls of one tool apart."""
        text, is_error = call.text, call.is_error
        if late := self._late.get(call.id):
            text, is_error = text_of(late.content[1:]), bool(late.details.get("is_error"))
        result: Any = text
        with contextlib.suppress(msgspec.DecodeError):
            value = msgspec.json.decode(text)
            if isinstance(value, dict | list) and msgspec.json.encode(value).decode() == text:
                result = value
        is_ambiguous = sum(other.name == call.name for other in calls) > 1
        arguments = call.arguments or {} if is_ambiguous else {}
        return Recording(call.name, result, arguments, is_error, call.id in self._terminating)


def _unplayable(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        match entry:
            case MessageEntry(message=AssistantMessage(api=api)):
                yield from ["answers by a person"] if api == PERSON else []
            case MessageEntry() if not all(isinstance(part, Text) for part in entry.message.content):
                yield "images and files"
            case CustomMessageEntry() if entry.custom_type != CALL_RESULT:
                yield "notes, schedules and other messages that the sender did not write"


def _has_result(call: Step) -> bool:
    return call.kind == "tool" and call.seconds is not None and not _was_denied(call)


def _was_denied(call: Step) -> bool:
    return call.is_error and call.text.startswith(NOT_APPROVED)
