"""Runs the `natter` command as a person would: on pipes or in a terminal."""

import asyncio
import contextlib
import os
import pty
import sys
from asyncio.subprocess import PIPE

import pytest

from tests.rig import until

HOSTILE = "[red]a[/red] <b>b</b> \x1b]0;title\x07 \x9b2J &#x202e; \u202e end"


class Program:
    """A `natter` command whose output, with stderr, gathers in `output`."""

    def __init__(self):
        self.output = ""
        self._cues = {}

    async def listen(self, reader):
        received = b""
        with contextlib.suppress(OSError):  # a terminal ends with an error
            while data := await reader.read(65536):
                received += data
                self.output = received.decode(errors="replace")
                for cue in [cue for cue in self._cues if cue in self.output]:
                    self.type(self._cues.pop(cue))

    def type_on(self, cue, text):
        """Types the moment that the cue shows, before any more is read."""
        self._cues[cue] = text

    async def shows(self, text):
        try:
            await until(lambda: text in self.output, 60)
        except AssertionError:
            pytest.fail(f"no {text!r} in {self.output!r}")

    async def finish(self):
        if self.process.stdin:
            self.process.stdin.close()
        await asyncio.wait([self.listener], timeout=60)
        assert self.listener.done(), f"still running after {self.output[-2000:]!r}"
        return await self.process.wait()


@contextlib.asynccontextmanager
async def natter(*arguments, terminal=False, cwd=None, **variables):
    """In a process group of its own, and with nothing that names a real model."""
    inherited = {k: v for k, v in os.environ.items() if k != "OPENAI_API_KEY" and not k.startswith("NATTER_")}
    program = Program()
    ours, theirs = pty.openpty() if terminal else (None, PIPE)
    program.process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "natter", *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=asyncio.subprocess.STDOUT,
        env=inherited | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | variables,
        cwd=cwd,
        start_new_session=True,
    )
    if terminal:
        os.close(theirs)
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(ours, "rb", 0))
        program.type = lambda text: os.write(ours, text.encode())
    else:
        reader = program.process.stdout
        program.type = lambda text: program.process.stdin.write(text.encode())
    program.listener = asyncio.create_task(program.listen(reader))
    try:
        yield program
    finally:
        if program.process.returncode is None:
            program.process.terminate()
        await program.finish()
