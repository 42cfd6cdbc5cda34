"""Reads answers of the Responses API: a list of items, each of which is opened, streamed and then given whole."""

import re
from dataclasses import dataclass, field
from typing import Any

from natter.agent.errors import AgentError, ModelUnavailable
from natter.agent.messages import Reasoning, Text, ToolCall
from natter.agent.model import DeltaKind, ModelRequest
from natter.agent.text import cut, parse_json
from natter.llm.reader import AnswerReader, Part, argument_text, objects, string
from natter.llm.retry import FailedAttempt, from_answer
from natter.llm.settings import ModelSettings
from natter.llm.signatures import ModelIdentity
from natter.llm.think_tags import ThinkTags, split_whole

TEXTS = "texts"
"""The key in a message's `replay` that has the `id` and the `phase` of each of its texts."""
BREAK = "\n\n"
"""Stands between two texts of one answer, and between two summaries."""

_MAX_ITEMS = 2048
_KINDS: dict[str, DeltaKind] = {"message": "text", "reasoning": "reasoning", "function_call": "tool_call"}
_DELTAS: dict[str, DeltaKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
    "response.function_call_arguments.delta": "tool_call",
}
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_POLICY = re.compile(r"policy|content_filter")
_BAD_REQUEST = re.compile(r"invalid|image|unsupported|mismatch")
_STATUSES = {"insufficient_quota": 402, "model_not_found": 404, "rate_limit_exceeded": 429, "too_many_requests": 429}


@dataclass(slots=True)
class _Item:
    kind: DeltaKind
    fields: dict[str, Any] = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    summary_index: Any = None
    is_cut_off: bool = False
    replay: dict[str, Any] = field(default_factory=dict)


class ResponseReader(AnswerReader):
    """Items of other types, such as the calls of a provider's own tools, are passed over."""

    def __init__(self, request: ModelRequest, settings: ModelSettings, author: ModelIdentity, limit: int = 0) -> None:
        super().__init__(request, settings, author)
        self._limit = limit
        self._items: list[_Item] = []
        self._by_key: dict[tuple[DeltaKind, int | str], _Item] = {}
        self._shown: dict[DeltaKind, _Item] = {}
        self._tags = ThinkTags()

    @property
    def writes_unseen(self) -> bool:
        """A model goes on reasoning between the summaries that it sends."""
        return bool(self._items) and self._items[-1].kind != "text"

    def read_whole(self, answer: Any) -> None:
        if not isinstance(answer, dict) or not (isinstance(answer.get("output"), list) or answer.get("error")):
            raise FailedAttempt("the model's answer is not in the format of the Responses API")
        self._end(answer, "completed")

    def _read_event(self, data: bytes) -> None:
        for event in objects(parse_json(data)):
            name = string(event.get("type"))
            if kind := _DELTAS.get(name):
                self._read_delta(kind, name, event)
            elif name in ("response.output_item.added", "response.output_item.done"):
                for given in objects(event.get("item")):
                    self._read_item(given, event.get("output_index"), whole=name.endswith("done"))
            elif name in _ENDS:
                self._end(next(iter(objects(event.get("response"))), {}), name.removeprefix("response."))
            elif name in ("error", "response.error") or event.get("error"):
                self._fail(event.get("error") or event)

    def _read_delta(self, kind: DeltaKind, name: str, event: dict[str, Any]) -> None:
        item = self._item(kind, event.get("output_index"), event.get("item_id"), opens=False)
        piece = string(event.get("delta"))
        if kind == "reasoning" and piece:
            if item.pieces and event.get("summary_index") != item.summary_index:
                piece = BREAK + piece
            item.summary_index = event.get("summary_index")
        self._refused |= bool(piece) and name == "response.refusal.delta"
        self._write(item, piece)

    def _read_item(self, given: dict[str, Any], index: Any, *, whole: bool) -> None:
        if kind := _KINDS.get(string(given.get("type"))):
            item = self._item(kind, index, given.get("id") or given.get("call_id"), opens=not whole)
            if whole:
                self._settle(item, given)
            else:  # Encrypted reasoning may be incomplete as yet.
                self._label(item, given)

    def _item(self, kind: DeltaKind, index: Any, item_id: Any, *, opens: bool) -> _Item:
        """llama.cpp leaves the index out, and some gateways change the ID with each event."""
        key = index if type(index) is int else string(item_id)
        item = self._by_key.get((kind, key)) or self._by_key.get((kind, string(item_id) or key))
        if item is None and key == "":
            item = next((known for known in reversed(self._items) if known.kind == kind), None)
        if item is None or (opens and item.fields):
            item = self._open(kind)
            self._by_key[kind, key] = self._by_key[kind, string(item_id) or key] = item
        return item

    def _open(self, kind: DeltaKind) -> _Item:
        if len(self._items) >= _MAX_ITEMS:
            raise ModelUnavailable(f"the model's answer has more than {_MAX_ITEMS} items")
        self._items.append(_Item(kind))
        return self._items[-1]

    def _label(self, item: _Item, given: dict[str, Any]) -> None:
        for name in ("id", "call_id", "name", "phase", "namespace"):
            if value := string(given.get(name)):
                item.fields[name] = value[:4096]

    def _settle(self, item: _Item, given: dict[str, Any]) -> None:
        """The whole item wins over its pieces."""
        self._label(item, given)
        item.is_cut_off |= given.get("status") == "incomplete" and item.kind != "reasoning"
        content = objects(given.get("content"))
        if item.kind == "tool_call":
            whole = argument_text(given.get("arguments"))
        elif item.kind == "text":
            self._refused |= any(part.get("refusal") for part in content)
            whole = "".join([string(part.get("text") or part.get("refusal")) for part in content])
            whole = whole or string(given.get("content"))
        else:
            texts = [string(part.get("text")) for part in content or objects(given.get("summary"))]
            whole = BREAK.join(filter(None, texts))
            if given.get("encrypted_content") and "encrypted_content" not in item.replay:
                item.replay = self._opaque({k: v for k, v in given.items() if v and k not in ("type", "status")})
            elif content and not item.replay:
                item.replay = {"summary": [], **_pick(item.fields, "id")}
        streamed = "".join(item.pieces)
        if whole.startswith(streamed):
            self._write(item, whole[len(streamed) :])
        elif whole:
            self.size += max(0, len(whole) - len(streamed))
            item.pieces = [whole]

    def _write(self, item: _Item, piece: str) -> None:
        if not piece:
            return
        item.pieces.append(piece)
        if self._shown.setdefault(item.kind, item) is not item and item.kind != "tool_call":
            self._shown[item.kind], piece = item, BREAK + piece
        if item.kind != "text" or self._tags.passed:
            self._emit(item.kind, piece)
        else:
            for kind, part in self._tags.feed(piece):
                self._emit(kind, part)

    def _end(self, response: dict[str, Any], status: str) -> None:
        if isinstance(usage := response.get("usage"), dict):
            self._usage = usage
        status = status if status in ("failed", "incomplete") else string(response.get("status")) or status
        if response.get("error") or status not in ("completed", "incomplete", "done"):
            self._fail(response.get("error") or f"the response has the status {cut(status, 40)!r}")
            return
        self._read_output(objects(response.get("output")))
        self._emit(*self._tags.end())
        details = next(iter(objects(response.get("incomplete_details"))), {})
        if self._refused or details.get("reason") == "content_filter":
            self.finish_reason = "content_filter"
        else:
            # llama.cpp calls an answer completed even where the limit cut it off.
            at_limit = self._limit and self._usage.get("output_tokens") == self._limit
            cut_off = status == "incomplete" or at_limit or any(item.is_cut_off for item in self._items)
            self.finish_reason = "max_tokens" if cut_off else "stop"
            for item in self._items:
                if item.kind == "tool_call":
                    fields, item.replay = item.fields, _pick(item.fields, "id", "namespace")
                    call_id, name = fields.get("call_id", ""), fields.get("name", "")
                    self._calls.start(None, call_id, name, "".join(item.pieces), item.replay)
        self.done = True

    def _read_output(self, output: list[dict[str, Any]]) -> None:
        """The last event repeats every item. Some servers give an item, or its encrypted content, only there."""
        named = {string(given.get("id")) for given in output}
        by_id = {item.fields["id"]: item for item in self._items if item.fields.get("id") in named}
        others = [item for item in self._items if item.fields.get("id") not in named]
        for given in output:
            if kind := _KINDS.get(string(given.get("type"))):
                item = by_id.pop(string(given.get("id")), None)
                if item is None or item.kind != kind:
                    place = next((n for n, other in enumerate(others) if other.kind == kind), None)
                    item = self._open(kind) if place is None else others.pop(place)
                self._settle(item, given)

    def _fail(self, error: Any) -> None:
        """Ends the answer as refused if the provider's policy stopped it, and raises otherwise."""
        fields = next(iter(objects(error)), {})
        code = string(fields.get("code"))
        if _POLICY.search(code):
            self._error_message = cut(string(fields.get("message")), 2000) or code[:200]
            self.finish_reason, self.done = "content_filter", True
            return
        # These errors have a code in words where others have an HTTP status.
        status = _STATUSES.get(code) or (400 if _BAD_REQUEST.search(code or string(fields.get("type"))) else None)
        failure: FailedAttempt | AgentError = from_answer(
            self._opaque(fields | {"status": status} if status else error)
        )
        if status and isinstance(failure, FailedAttempt) and failure.verdict and not self._shown:
            raise failure.verdict
        raise failure

    def _content(self, calls: list[ToolCall]) -> list[Part]:
        if not self.finish_reason:  # A gateway's `[DONE]` does not make an answer whole.
            raise FailedAttempt("the model's answer broke off")
        content: list[Part] = []
        labels: list[dict[str, Any]] = []
        for item in self._items:
            text = "".join(item.pieces)
            if item.kind == "tool_call":
                content += [call for call in calls if call.replay is item.replay]
            elif item.kind == "reasoning":
                content.append(Reasoning(text, item.replay or None))
            elif self._is_constrained and not calls and item.fields.get("phase") == "commentary":
                content.append(Reasoning(text))  # The text must be the JSON alone.
            elif text:
                thought, text = ("", BREAK + text) if labels else split_whole(text)
                content += [Reasoning(thought)] if thought.strip() else []
                if text:
                    content.append(Text(text))
                    labels.append(_pick(item.fields, "id", "phase"))
        phases = {item.fields.get("phase") for item in self._items if item.kind == "text" and item.pieces}
        if phases == {"commentary"} and not calls and self.finish_reason == "stop":
            raise FailedAttempt("the model said what it would do, and then gave neither a call nor an answer")
        if any(labels):
            self._replay[TEXTS] = labels
        return [part for part in content if part != Reasoning("")]


def _pick(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}
