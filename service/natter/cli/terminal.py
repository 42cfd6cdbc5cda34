"""The chat's screen in a terminal: Markdown that grows above a prompt which stays open."""

import asyncio
import contextlib
from collections.abc import Callable

from markdown_it import MarkdownIt
from prompt_toolkit import ANSI, PromptSession, print_formatted_text
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console, RenderableType
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.text import Text

from natter.cli.common import one_line, printable
from natter.cli.screens import Tone

_STYLES = {"quiet": "dim", "question": "bold yellow", "error": "red"}
_PARSER = MarkdownIt("js-default")  # tables and strikethrough; HTML stays text, where rich would hide it
_MAX_LIVE_CHARACTERS = 8000
_MAX_TYPED_AHEAD = 100


class TerminalScreen:
    takes_turns = False

    def __init__(self) -> None:
        self._status = ""
        self._text = ""
        self._lines: asyncio.Queue[str | None] = asyncio.Queue(_MAX_TYPED_AHEAD)
        self._console = Console(force_terminal=True, color_system="256", markup=False, highlight=False)
        self._session: PromptSession[str] = PromptSession(self._prompt, erase_when_done=True)
        self._session.default_buffer.accept_handler = self._accept
        self._session.app.min_redraw_interval = 0.05
        # Each print would leave raw mode for a moment, in which keys are echoed and Ctrl-D is lost.
        self._session.app.input.cooked_mode = contextlib.nullcontext  # type: ignore[method-assign]

    @property
    def status(self) -> str:
        return self._status

    @status.setter
    def status(self, status: str) -> None:
        self._status = status
        self._session.app.invalidate()

    async def run(self, on_interrupt: Callable[[], None]) -> None:
        keys = KeyBindings()

        @keys.add("c-c")
        @keys.add("<sigint>")
        def _(press: KeyPressEvent) -> None:
            if press.current_buffer.text and not self._status:
                press.current_buffer.reset()
            else:
                on_interrupt()

        try:
            await self._session.prompt_async(key_bindings=keys)
        except EOFError:
            await self._lines.put(None)

    async def read(self) -> str | None:
        return await self._lines.get()

    def add_text(self, delta: str) -> None:
        self._text += delta
        self._session.app.invalidate()

    def end_text(self) -> None:
        text, self._text = self._text, ""
        if text.strip():
            self._print(_markdown(text), end="\n")

    def drop_text(self) -> None:
        self._text = ""
        self._session.app.invalidate()

    def note(self, text: str, tone: Tone = "quiet") -> None:
        self._print(Text(printable(text), _STYLES[tone]))

    def _accept(self, buffer: Buffer) -> bool:
        """Says whether the line stays in the prompt."""
        if self._lines.full():
            return True
        self._print(Text.assemble(("> ", "bold cyan"), (printable(buffer.text), "bold")))
        self._lines.put_nowait(buffer.text)
        return False

    def _prompt(self) -> ANSI:
        """The end of the unfinished text, as much as fits. All of it is printed once it is whole."""
        lines = self._render(_markdown(self._text[-_MAX_LIVE_CHARACTERS:])).splitlines(True) if self._text else []
        status = self._render(Text(one_line(self._status), "italic dim")) if self._status else ""
        return ANSI("".join(lines[-max(self._console.height - 4, 1) :]) + status + "\x1b[1;36m> \x1b[0m")

    def _print(self, renderable: RenderableType, end: str = "") -> None:
        print_formatted_text(ANSI(self._render(renderable)), end=end)

    def _render(self, renderable: RenderableType) -> str:
        # Cleaned after parsing too, since Markdown can spell any character as an entity.
        segments = [Segment(printable(text), style) for text, style, _ in self._console.render(renderable)]
        with self._console.capture() as capture:
            self._console.print(Segments(segments), crop=False)
        return capture.get()


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = _PARSER.parse(printable(text))
    return markdown
