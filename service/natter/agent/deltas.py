"""Turns the pieces of a streamed answer into `message_update` events."""

import asyncio
from collections.abc import Callable

from natter.agent.events import Event, MessageUpdate
from natter.agent.model import DeltaKind

BEAT_S = 0.048
_EARLY_S = 0.002


def next_beat(now: float) -> float:
    """All streams share one beat, so their deltas cost one wake-up and one write. A timer may fire a little early."""
    return ((now + _EARLY_S) // BEAT_S + 1) * BEAT_S


class Deltas:
    """Sends the first piece at once, and after that joins pieces for up to 50 ms."""

    def __init__(self, entry_id: str, emit: Callable[[Event], None], show_reasoning: bool) -> None:
        self.entry_id, self._emit, self._show = entry_id, emit, show_reasoning
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._kind: DeltaKind = "text"
        self._pieces: list[str] = []
        self._text: list[str] = []
        self._offsets: dict[DeltaKind, int] = {}
        self._quiet_at = 0.0

    @property
    def text(self) -> str:
        """The text that has been sent."""
        return "".join(self._text)

    def add(self, kind: DeltaKind, piece: str) -> None:
        if not piece:
            return
        if kind != self._kind:
            if kind == "reasoning" and not self._show:
                return
            self.flush()
            self._kind = kind
        self._pieces.append(piece)
        if self._timer is None:
            wait = self._quiet_at - self._loop.time()
            if wait > _EARLY_S:
                self._timer = self._loop.call_later(wait, self.flush)
            else:
                self.flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._pieces:
            return
        delta, offset = "".join(self._pieces), self._offsets.get(self._kind, 0)
        self._pieces.clear()
        self._offsets[self._kind] = offset + len(delta)
        self._quiet_at = next_beat(self._loop.time())
        if self._kind == "text":
            self._text.append(delta)
        self._emit(MessageUpdate(self.entry_id, self._kind, offset, delta))

    def start_over(self) -> None:
        self._pieces.clear()
        self._text.clear()
        self._offsets.clear()
        self._quiet_at = 0.0
        self.flush()
