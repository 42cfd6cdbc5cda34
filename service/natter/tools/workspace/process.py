"""Runs a process to its end, and leaves nothing of its process group behind."""

import asyncio
import codecs
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from natter.agent.callbacks import Callback

_UPDATE_S = 0.1
_UPDATE_BYTES = 8 << 10


class Launch(NamedTuple):
    arguments: Sequence[str]
    environment: Mapping[str, str]
    folder: Path


class Outcome(NamedTuple):
    """`exit_code` is None if the process was stopped: for its output if it `flooded`, or else for its time."""

    output: bytes
    exit_code: int | None
    flooded: bool


async def run_process(
    launch: Launch, timeout_s: float, max_bytes: int, on_output: Callable[[str], object] = lambda _: None
) -> Outcome:
    """Raises `OSError` if the process cannot be started."""
    with contextlib.closing(_Output(max_bytes, on_output)) as output:
        # Not asyncio's: an abort during its start would kill the process but not its group.
        process = subprocess.Popen(
            launch.arguments,
            stdin=subprocess.DEVNULL,
            stdout=output.inlet,
            stderr=output.inlet,
            env=launch.environment,
            cwd=launch.folder,
            start_new_session=True,
        )
        exited = asyncio.create_task(Callback(process.wait)())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not exited.done() and not output.is_full:
                        await asyncio.wait([exited], timeout=_UPDATE_S)
                        output.report()
            code = process.returncode
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.wait([exited], timeout=1)
        while output.take():
            pass
        output.report()
        # As a shell would give it.
        exit_code = None if code is None or output.is_full else 128 - code if code < 0 else code
        return Outcome(bytes(output.data[:max_bytes]), exit_code, output.is_full)


class _Output:
    """Collects what is written to `inlet`, and reports what is new."""

    def __init__(self, max_bytes: int, on_output: Callable[[str], object]) -> None:
        self.data = bytearray()
        self._outlet, self.inlet = os.pipe()
        self._max_bytes, self._on_output, self._reported = max_bytes, on_output, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._outlet, False)
        self._loop.add_reader(self._outlet, self.take)

    @property
    def is_full(self) -> bool:
        return len(self.data) > self._max_bytes

    def take(self) -> bool:
        """False if there is nothing more for now. The pipe never ends, since `inlet` stays open."""
        if self.is_full:
            self._loop.remove_reader(self._outlet)
            return False
        try:
            self.data += os.read(self._outlet, 1 << 16)
        except BlockingIOError:
            return False
        return True

    def report(self) -> None:
        start = max(self._reported, len(self.data) - _UPDATE_BYTES)
        gap = f"\n[{start - self._reported} bytes left out]\n" if start > self._reported else ""
        self._reported = len(self.data)
        if text := self._decoder.decode(self.data[start:]):
            self._on_output(gap + text)

    def close(self) -> None:
        self._loop.remove_reader(self._outlet)
        os.close(self._outlet)
        os.close(self.inlet)
