"""A thread's journal as a list of steps. Times are the distances between entries, so nothing is stored for them."""

import datetime
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from natter.agent.messages import (
    PERSON,
    AssistantMessage,
    File,
    Image,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
)
from natter.agent.state import CALL_RESULT, ApprovalAsked, ApprovalDecided, CallLeftOpen, Joined, ResultAwaited
from natter.session.entries import (
    NOTE,
    TOOL_USAGE,
    ActiveToolsChange,
    AgentChange,
    BranchSummary,
    Compaction,
    Custom,
    CustomMessageEntry,
    Entry,
    Feedback,
    Leaf,
    MessageEntry,
    ModelChange,
    ThinkingLevelChange,
    feedback_in,
    reported_usage,
)
from natter.session.journal import HelperChanged, HelperEnded, HelperStarted, Item, Replied, ends_run

StepKind = Literal["message", "model", "tool", "helper", "compaction", "handoff", "change", "reply"]


class Step(Struct):
    """What `name` names depends on `kind`: the role, the model, the tool, the agent, the change or the outcome."""

    kind: StepKind
    id: str
    at: str
    name: str
    text: str = ""
    seconds: float | None = None
    """For a call, it includes any wait. For a reply, it is the whole run."""
    run_id: str | None = None
    agent: str | None = None
    usage: Usage | None = None
    """A reply has its run's sum, and a helper its own."""
    arguments: dict[str, Any] | None = None
    is_error: bool = False
    waits_for: str | None = None
    by: str | None = None
    reasoning: str = ""
    feedback: Feedback | None = None
    steps: list["Step"] = []
    """A helper's own."""
    corrected_from: dict[str, Any] | None = None
    """The model's arguments, where `arguments` are an operator's correction."""


class Timeline(Struct):
    """Oldest first, over all branches. For earlier runs, pass `next` as `before`."""

    sender_id: str
    thread_id: str
    steps: list[Step]
    next: int | None


class Steps:
    """The fold. It may begin after any reply. `helpers` has the step of each helper, by the ID of its journal."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.steps: list[Step] = []
        self.helpers: dict[str, Step] = {}
        self._by_id: dict[str, Step] = {}
        self._left_open: set[str] = set()
        self._run: Joined | None = None
        self._run_began = self._last_at = ""
        for item in items:
            if isinstance(item, Entry):
                self._entry(item)
            else:
                self._note(item)

    def _entry(self, entry: Entry) -> None:
        match entry:
            case MessageEntry(message=AssistantMessage() as message) if message.api != PERSON:
                self._model_call(entry, message)
            case MessageEntry(message=ToolMessage() as result):
                step = self._result(result.call_id, result.tool_name, entry.timestamp, result.content)
                step.is_error, step.by, self._by_id[entry.id] = result.is_error, result.decided_by, step
            case MessageEntry():
                self._add("message", entry, entry.message.role, plain_text(entry.message.content)).by = entry.by
            case CustomMessageEntry():
                self._custom_message(entry)
            case Compaction() | BranchSummary():
                step = self._timed("compaction", entry, entry.request.model if entry.request else "", entry.summary)
                step.usage = entry.usage
            case AgentChange():
                self._add("handoff", entry, entry.agent)
            case Leaf():
                self._add("change", entry, "navigate" if entry.target_id else "reset", entry.target_id or "")
            case ModelChange():
                self._add("change", entry, "model", entry.model)
            case ThinkingLevelChange():
                self._add("change", entry, "thinking_level", entry.thinking_level)
            case ActiveToolsChange():
                self._add("change", entry, "tools", "all" if entry.tools is None else ", ".join(entry.tools))
            case Custom() if entry.custom_type == TOOL_USAGE and (usage := reported_usage(entry.data)):
                self._spend(entry.data.get("tool"), usage)
            case Custom() if (feedback := feedback_in(entry)) and (rated := self._by_id.get(feedback.entry_id)):
                rated.feedback = feedback if feedback.score else None

    def _note(self, note: Item) -> None:
        step = self._by_id.get(getattr(note, "call_id", ""))
        match note:
            case Joined():
                self._join(note)
            case Replied():
                self._reply(note)
            case ApprovalAsked() if step:
                step.waits_for = "approval"
            case ApprovalDecided() if step:
                step.waits_for, step.by = None, note.by or None
                if note.arguments not in (None, step.arguments):
                    step.corrected_from, step.arguments = step.arguments, note.arguments
            case ResultAwaited() if step:
                step.waits_for = note.waits_for
            case CallLeftOpen():
                self._left_open.add(note.call_id)
            case HelperStarted() if step:
                step.kind, step.name, self.helpers[note.helper_id] = "helper", note.agent, step
            case HelperChanged() if note.helper_id in self.helpers:
                self.helpers[note.helper_id].usage = note.usage
            case HelperEnded() if note.helper_id in self.helpers:
                self.helpers[note.helper_id].waits_for = None

    def _join(self, note: Joined) -> None:
        """The note follows the message that it tells of."""
        is_message = bool(self.steps) and not (note.is_command or note.cause)
        if is_message:
            self.steps[-1].run_id = note.run_id
        if not self._run:
            self._run, self._run_began = note, self.steps[-1].at if is_message else ""
            self._last_at = self._run_began

    def _reply(self, note: Replied) -> None:
        reply, ends = note.as_sent, self._run is not None and ends_run(note, self._run)
        if ends or note.has_failed:
            outcome, text = (reply.error.code, reply.error.message) if reply.error else (reply.status, "")
            step = Step("reply", reply.id, reply.timestamp, outcome, text or plain_text(reply.content))
            step.run_id, step.agent, step.usage, step.is_error = reply.run_id, reply.agent, reply.usage, note.has_failed
            step.seconds = _seconds(self._run_began, reply.timestamp) if ends else None
            self.steps.append(step)
        if ends:
            self._run, self._last_at = None, ""

    def _model_call(self, entry: MessageEntry, message: AssistantMessage) -> None:
        step = self._timed("model", entry, message.model, plain_text(message.content))
        step.usage, step.agent = message.usage, entry.request.agent if entry.request else None
        step.reasoning = "".join(part.text for part in message.content if isinstance(part, Reasoning))
        for call in message.calls:
            self._call(call, entry.timestamp).agent = step.agent

    def _call(self, call: ToolCall, at: str) -> Step:
        step = Step("tool", call.id, at, call.name, run_id=self._run_id, arguments=call.arguments)
        self.steps.append(step)
        self._by_id[call.id] = step
        return step

    def _result(self, call_id: str, tool_name: str, at: str, content: Sequence[object]) -> Step:
        step = self._by_id.get(call_id) or self._call(ToolCall(call_id, tool_name, {}), at)
        step.text, self._last_at = plain_text(content), at
        if call_id not in self._left_open:
            step.waits_for, step.seconds = None, _seconds(step.at, at)
        return step

    def _spend(self, tool_name: object, usage: Usage) -> None:
        """The entry comes before the result, and names the tool alone."""
        calls = (step for step in self.steps if step.kind == "tool" and step.name == tool_name)
        if step := next((one for one in calls if one.seconds is None and not one.usage), None):
            step.usage = usage

    def _custom_message(self, entry: CustomMessageEntry) -> None:
        details = entry.details if isinstance(entry.details, dict) else {}
        name = "note" if entry.custom_type == NOTE else entry.custom_type
        step = self._add("message", entry, name, plain_text(entry.content))
        step.by = str(details["by"]) if "by" in details else None
        if entry.custom_type == CALL_RESULT and (call := self._by_id.get(str(details.get("call_id")))):
            call.waits_for, call.seconds = None, _seconds(call.at, entry.timestamp)

    def _timed(self, kind: StepKind, entry: Entry, name: str, text: str) -> Step:
        """A step that began when the one before it in its run had ended."""
        began = self._last_at if self._run else ""
        step = self._add(kind, entry, name, text)
        step.at, step.seconds = began or step.at, _seconds(began, entry.timestamp)
        return step

    def _add(self, kind: StepKind, entry: Entry, name: str, text: str = "") -> Step:
        step = Step(kind, entry.id, entry.timestamp, name, text, run_id=self._run_id)
        self.steps.append(step)
        self._by_id[entry.id], self._run_began = step, self._run_began or entry.timestamp
        if kind != "change":  # a command may come in the middle of a call
            self._last_at = entry.timestamp
        return step

    @property
    def _run_id(self) -> str | None:
        return self._run.run_id if self._run else None


def plain_text(content: Iterable[object]) -> str:
    """With a word for each image and file."""
    pieces = []
    for part in content:
        if isinstance(part, Text):
            pieces.append(part.text)
        elif isinstance(part, Image | File):
            name = f"file {msgspec.json.encode(part.filename).decode()}" if isinstance(part, File) else "image"
            pieces.append(f"\n[{name}]\n")
    return "".join(pieces).strip()


def _seconds(start: str, end: str) -> float | None:
    """An imported session may have any text for a time."""
    try:
        span = datetime.datetime.fromisoformat(end) - datetime.datetime.fromisoformat(start)
    except (ValueError, TypeError):
        return None
    return max(0.0, span.total_seconds())
