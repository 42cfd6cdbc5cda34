"""Where the chat reads and writes: what it needs of a screen, and the screen for pipes."""

import asyncio
import io
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from natter.agent.callbacks import Callback
from natter.cli.common import printable

Tone = Literal["quiet", "question", "error"]


class Screen(Protocol):
    """Every text passed in is untrusted."""

    takes_turns: bool
    """Whether a line is read only when the agent is done or has a question."""
    status: str

    async def run(self, on_interrupt: Callable[[], None]) -> None:
        """Owns the keyboard until it is cancelled."""

    async def read(self) -> str | None:
        """The next line, or None at the end of the input."""

    def add_text(self, delta: str) -> None: ...

    def end_text(self) -> None: ...

    def drop_text(self) -> None: ...

    def note(self, text: str, tone: Tone = "quiet") -> None: ...


class PlainScreen:
    """A transcript with no styling. `script` is played if the input turns out to be empty."""

    takes_turns = True

    def __init__(self, script: Sequence[str] = ()) -> None:
        self.status = ""
        self._script = list(script)
        self._in_text = False
        # Unbuffered, since a thread that waits inside `sys.stdin` would hold its lock at exit.
        stdin = io.FileIO(sys.stdin.fileno(), closefd=False) if sys.stdin else io.BytesIO()
        self._is_typed = stdin.isatty()
        self._read_line = Callback(stdin.readline)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    async def run(self, on_interrupt: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        previous = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(on_interrupt))
        try:
            await loop.create_future()
        finally:
            signal.signal(signal.SIGINT, previous)

    async def read(self) -> str | None:
        if raw := await self._read_line():
            self._script.clear()
            line: str = raw.decode("utf-8-sig", errors="replace").rstrip("\r\n")
        elif self._script and not self._is_typed:
            line = self._script.pop(0)
        else:
            return None
        if line.strip():
            self._write(f"you> {line}\n")
        return line

    def add_text(self, delta: str) -> None:
        self._write(delta if self._in_text else f"agent> {delta}")
        self._in_text = True

    def end_text(self) -> None:
        if self._in_text:
            self._write("\n")
        self._in_text = False

    def drop_text(self) -> None:
        if self._in_text:
            self.note("(that was cut short; starting again)")

    def note(self, text: str, tone: Tone = "quiet") -> None:
        self.end_text()
        self._write("".join([f"  {line}\n" for line in text.splitlines()]))

    def _write(self, text: str) -> None:
        print(printable(text), end="", flush=True)
