"""How far a run has got: the notes that it journals, and their fold.

These types are stored, so a field is never renamed or removed.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from natter.agent.events import Cause
from natter.agent.messages import Content, ToolCall, ToolMessage, Usage, WaitsFor, has_file
from natter.agent.questions import Answer, Continuation, Question

CALL_RESULT = "natter.call_result"
"""The `custom_type` of the message that gives the outcome of a call which was left open."""
LEFT_OPEN = {"open": True}
"""The `details` of the result that such a call has until then."""

_POLLS_PER_INTERVAL = 20
_LONGEST_POLL_S = 300


class Stored(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """An item of a journal."""

    @property
    def type(self) -> str:
        """Its tag in JSON."""
        return str(self.__struct_config__.tag)

    @property
    def format(self) -> int:
        """The lowest format whose readers do right by it. They pass over fields that they do not know."""
        return 1


class StoredV2(Stored, frozen=True):
    @property
    def format(self) -> int:
        return 2


class Joined(Stored, frozen=True, tag="joined"):
    """An input is now part of this run. The first one starts it. `arrived` is in nanoseconds."""

    run_id: str
    input_id: str
    arrived: int
    metadata: dict[str, Any] | None = None
    is_command: bool = False
    inherited: dict[str, Any] | None = None
    """The metadata of the messages that the run goes on from."""
    cause: Cause | None = None
    """For a run that no message started. Nobody knows its `input_id`."""
    client_tools: list[dict[str, Any]] | None = None
    output_schema: dict[str, Any] | None = None

    @property
    def format(self) -> int:
        return 2 if self.cause or self.client_tools or self.output_schema is not None else 1


def merged_metadata(inputs: Iterable[Joined]) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for one in inputs:
        metadata |= (one.inherited or {}) | (one.metadata or {})
    return metadata


class Prepared(Stored, frozen=True, tag="prepared"):
    """The `before_run` hooks have had their say."""

    system_prompt: str | None


class CallStarted(Stored, frozen=True, tag="call_started"):
    """Written before a call goes out."""

    call_id: str


class CallFinished(Stored, frozen=True, tag="call_finished"):
    """A result that cannot enter the history until those before it have."""

    result: ToolMessage

    @property
    def format(self) -> int:
        return 2 if has_file(self.result.content) else 1


class ApprovalAsked(Stored, frozen=True, tag="approval_asked"):
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires: float
    server: str | None = None
    """Whose tool it is, as another server may come to offer one of that name."""
    reason: str = ""
    operator: bool = False
    outlasts_messages: bool = False

    @property
    def format(self) -> int:
        return 2 if self.operator else 1


class ApprovalDecided(Stored, frozen=True, tag="approval_decided"):
    call_id: str
    approved: bool
    reason: str = ""
    by: str = ""
    arguments: dict[str, Any] | None = None
    """An operator's correction."""

    @property
    def format(self) -> int:
        return 1 if self.arguments is None else 2


class ResultAwaited(StoredV2, frozen=True, tag="result_awaited"):
    """The call went out, and its result comes later."""

    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    expires: float
    waits_for: WaitsFor
    note: str = ""
    continuation: Continuation | None = None
    server: str | None = None
    run_id: str = ""
    since: float = 0.0

    @property
    def question(self) -> Question | None:
        return self.continuation.question if self.continuation else None

    def next_poll(self, after: float) -> float:
        """The times follow from the wait alone, so all replicas set the same timers. They thin out as it grows old."""
        if not self.continuation or not (step_s := self.continuation.poll_s) or self.question:
            return math.inf
        age_s = max(after - self.since, 0) + 0.01  # a timer's time is rounded
        while age_s > _POLLS_PER_INTERVAL * step_s and step_s * 2 <= _LONGEST_POLL_S:
            step_s *= 2
        return round(self.since + (age_s // step_s + 1) * step_s, 3)


class CallResumed(StoredV2, frozen=True, tag="call_resumed"):
    """The call's question has its answer, or its task has news, so it takes its next step."""

    call_id: str
    answer: Answer | None = None


class ResultDelivered(StoredV2, frozen=True, tag="result_delivered"):
    call_id: str
    content: Sequence[Content]
    is_error: bool = False


class CallLeftOpen(StoredV2, frozen=True, tag="call_left_open"):
    """The run goes on without this call. Once it is settled, a run of its own starts with these fields."""

    call_id: str
    metadata: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None


Wait = ApprovalAsked | ResultAwaited


def is_for_helper(wait: Wait) -> bool:
    return isinstance(wait, ResultAwaited) and wait.waits_for == "helper"


class ReturnAddress(Struct, frozen=True, omit_defaults=True):
    """What the reply needs of an input that is acknowledged before it is answered."""

    input_id: str
    arrived: int
    reply_to: list[str] = []
    envelope: dict[str, Any] | None = None


class Calls(Struct, kw_only=True, omit_defaults=True):
    """What calls wait for, and how that ended, by their IDs."""

    shown: dict[str, ApprovalAsked] = {}
    """Every request for approval, decided or not."""
    asked: dict[str, ApprovalAsked] = {}
    """Those that have no decision yet."""
    decided: dict[str, ApprovalDecided] = {}
    awaited: dict[str, ResultAwaited] = {}
    delivered: dict[str, ResultDelivered] = {}
    resumed: dict[str, CallResumed] = {}

    def wait_of(self, call_id: str) -> Wait | None:
        """What the call still waits for."""
        return self.asked.get(call_id) or (None if self._is_settled(call_id) else self.awaited.get(call_id))

    @property
    def waits(self) -> list[Wait]:
        return [*self.asked.values(), *(one for one in self.awaited.values() if not self._is_settled(one.call_id))]

    def _is_settled(self, call_id: str) -> bool:
        return call_id in self.delivered or call_id in self.resumed

    def call(self, call_id: str) -> ToolCall:
        """A call that has waited, with the arguments that it went out with or was shown with."""
        wait = self.awaited.get(call_id) or self.shown[call_id]
        return ToolCall(call_id, wait.tool_name, wait.arguments)

    def apply(self, note: Stored) -> None:
        match note:
            case ApprovalAsked():
                self.asked[note.call_id] = self.shown[note.call_id] = note
            case ApprovalDecided():
                self.asked.pop(note.call_id, None)
                self.decided[note.call_id] = note
            case ResultAwaited():
                self.awaited[note.call_id] = note
                self.resumed.pop(note.call_id, None)
            case CallResumed():
                self.resumed[note.call_id] = note
            case ResultDelivered():
                self.delivered[note.call_id] = note

    def move(self, call_id: str, to: "Calls") -> None:
        for name in Calls.__struct_fields__:
            if note := getattr(self, name).pop(call_id, None):
                getattr(to, name)[call_id] = note


class RunState(Calls):
    id: str
    inputs: list[Joined] = []
    turns: int = 0
    usage: Usage = Usage()
    prepared: Prepared | None = None
    started: set[str] = set()
    finished: dict[str, ToolMessage] = {}
    late_call_id: str | None = None
    """The call of an earlier run that this one was started to finish."""
    parked_on: list[str] = []
    returns: list[ReturnAddress] = []
    seconds: float = 0.0
    """How long it has worked, up to the last time it was parked."""
    handoffs: int = 0
    output_schema: dict[str, Any] | None = None

    @property
    def is_parked(self) -> bool:
        """Whether it has stopped at calls that wait, and all of them still do."""
        return bool(self.parked_on) and all(map(self.wait_of, self.parked_on))

    @property
    def input_ids(self) -> list[str]:
        return [one.input_id for one in self.inputs if not one.cause]

    def apply(self, note: Stored) -> None:
        match note:
            case CallStarted():
                self.started.add(note.call_id)
            case CallResumed():
                self.started.discard(note.call_id)  # its next step has not gone out
                super().apply(note)
            case CallFinished():
                self.finished[note.result.call_id] = note.result
            case Prepared():
                self.prepared = note
            case _:
                super().apply(note)

    def close_call(self, call_id: str) -> None:
        """Its result is in the history."""
        self.started.discard(call_id)
        for notes in (self.finished, self.asked, self.awaited, self.delivered, self.resumed):
            notes.pop(call_id, None)
