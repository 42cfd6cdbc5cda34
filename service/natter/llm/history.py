"""A session's messages as JSON, each encoded once, with call IDs that the provider will take."""

import hashlib
import re
from collections.abc import Callable, Sequence

from natter.agent.messages import Image, ModelMessage, ToolCall

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,35}")
_SMALL_RUN_BYTES = 8 << 10


class CallIds:
    """The ID that each call has on the wire.

    A model gets its own IDs back, as signatures and chat templates depend on them, unless it has used one twice.
    Any other call gets an ID made from natter's own.
    """

    __slots__ = ("_short", "_taken", "_wire")

    def __init__(self, *, short: bool) -> None:
        self._short = short
        self._wire: dict[str, str] = {}
        self._taken: set[str] = set()

    def of_call(self, call: ToolCall, *, own: bool) -> str:
        if own and call.provider_id and call.provider_id not in self._taken and call.id not in self._wire:
            self._wire[call.id] = call.provider_id
            self._taken.add(call.provider_id)
        return self.of(call.id)

    def of(self, call_id: str) -> str:
        if call_id in self._wire:
            return self._wire[call_id]
        if not self._short and _PORTABLE_ID.fullmatch(call_id):
            return f"call_{call_id}"
        return hashlib.sha256(call_id.encode()).hexdigest()[: 9 if self._short else 32]

    def clear(self) -> None:
        self._wire.clear()
        self._taken.clear()


class EncodedHistory:
    """Messages are encoded in runs: `joins` says which neighbours cannot be encoded apart."""

    __slots__ = ("_encode_run", "_ends", "_ids", "_joins", "_messages", "_runs")

    def __init__(
        self,
        encode_run: Callable[[Sequence[ModelMessage], CallIds], bytes],
        joins: Callable[[ModelMessage, ModelMessage], bool],
        ids: CallIds,
    ) -> None:
        self._encode_run, self._joins, self._ids = encode_run, joins, ids
        self._messages: list[ModelMessage] = []
        self._runs: list[bytes] = []
        self._ends: list[int] = []

    def encode(self, messages: list[ModelMessage]) -> list[bytes]:
        """The JSON of each run. It keeps `messages` up to the first large image, and may keep the list it returns."""
        unchanged = _common_length(self._messages, messages)
        while self._ends and (self._ends[-1] > unchanged or not self._ends_run(messages, self._ends[-1])):
            del self._ends[-1], self._runs[-1]
        if not self._ends:
            self._ids.clear()
        self._messages = messages
        start = self._ends[-1] if self._ends else 0
        with_image: tuple[int, int] | None = None
        for end in range(start + 1, len(messages) + 1):
            if self._ends_run(messages, end):
                run = self._encode_run(messages[start:end], self._ids)
                if len(run) > _SMALL_RUN_BYTES and not with_image and _has_image(messages[start:end]):
                    with_image = len(self._runs), start
                self._runs.append(run)
                self._ends.append(start := end)
        runs = self._runs
        if with_image:  # images are in memory only for the request
            count, start = with_image
            self._messages, self._runs, self._ends = messages[:start], runs[:count], self._ends[:count]
        return runs

    def _ends_run(self, messages: list[ModelMessage], end: int) -> bool:
        return end == len(messages) or not self._joins(messages[end - 1], messages[end])


def _has_image(messages: list[ModelMessage]) -> bool:
    return any(isinstance(part, Image) for message in messages for part in message.content)


def _common_length(old: list[ModelMessage], new: list[ModelMessage]) -> int:
    # Lists compare by identity first, so a history that only grew costs no Python step for each message.
    if new[: len(old)] == old:
        return len(old)
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a is not b and a != b), len(new))
