"""Runs a sender's command, under bubblewrap unless the operator waives that, and leaves no process behind."""

import asyncio
import codecs
import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import structlog

from natter.agent.callbacks import Callback
from natter.agent.errors import ConfigError, ToolError
from natter.agent.messages import Text
from natter.agent.text import new_id
from natter.agent.tool import ToolContext, ToolResult
from natter.tools.workspace.folder import HOME, Folder, Folders
from natter.tools.workspace.pages import count_lines, tail
from natter.tools.workspace.settings import WorkspaceSettings

_UPDATE_S = 0.1
_UPDATE_BYTES = 8 << 10

log = structlog.get_logger()

_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "TERM": "dumb"}
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_TEMPORARY_BYTES = str(64 << 20)
_PROBE_S = 10

_OUTPUTS_KEPT = 10


class Launch(NamedTuple):
    arguments: Sequence[str]
    environment: Mapping[str, str]
    folder: Path


class ProcessResult(NamedTuple):
    """`exit_code` is None if the process was stopped: for too much output, or else for its time."""

    output: bytes
    exit_code: int | None
    output_too_long: bool


async def run_process(
    launch: Launch, timeout_s: float, max_bytes: int, on_output: Callable[[str], object] = lambda _: None
) -> ProcessResult:
    """Raises `OSError` if the process cannot be started."""
    with contextlib.closing(_Output(max_bytes, on_output)) as output:
        # Not asyncio's: an abort during its start would kill the process but not its group.
        process = subprocess.Popen(
            launch.arguments,
            stdin=subprocess.DEVNULL,
            stdout=output.write_end,
            stderr=output.write_end,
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
        return ProcessResult(bytes(output.data[:max_bytes]), exit_code, output.is_full)


class _Output:
    """Collects what is written to `write_end`, and reports what is new."""

    def __init__(self, max_bytes: int, on_output: Callable[[str], object]) -> None:
        self.data = bytearray()
        self._read_end, self.write_end = os.pipe()
        self._max_bytes, self._on_output, self._reported = max_bytes, on_output, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._read_end, False)
        self._loop.add_reader(self._read_end, self.take)

    @property
    def is_full(self) -> bool:
        return len(self.data) > self._max_bytes

    def take(self) -> bool:
        """False if there is nothing more for now. The pipe never ends, since `write_end` stays open."""
        if self.is_full:
            self._loop.remove_reader(self._read_end)
            return False
        try:
            self.data += os.read(self._read_end, 1 << 16)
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
        self._loop.remove_reader(self._read_end)
        os.close(self._read_end)
        os.close(self.write_end)


class Sandbox:
    def __init__(self, settings: WorkspaceSettings, root: Path) -> None:
        for shared in _SYSTEM:
            if root.is_relative_to(os.path.realpath(shared)):
                raise ConfigError(f"workspace.root: {root} is under {shared}, which every sender's commands can read")
        self._settings = settings
        self._bubblewrap = shutil.which("bwrap")
        self._works = False
        self._logged: str | None = None

    async def launch(self, command: str, folder: Path) -> Launch:
        """Raises a `ToolError` if the command may not run."""
        limits = f"ulimit -c 0 -f {self._settings.max_file_bytes // 1024}"
        shell = ["bash", "-c", f'{limits} && exec bash -c -- "$0"', command]
        if not (problem := await self.problem()):
            mount = ["--bind", str(folder), HOME, "--chdir", HOME]
            return Launch(self._confined(mount, shell), _ENVIRONMENT | {"HOME": HOME}, folder)
        if problem != self._logged:
            self._logged = problem
            log.warning("no_sandbox", error=problem, runs_unsandboxed=self._settings.allow_unsandboxed)
        if not self._settings.allow_unsandboxed:
            raise ToolError(f"The command was not run: {problem}, and workspace.allow_unsandboxed is off.")
        return Launch(shell, _ENVIRONMENT | {"HOME": str(folder)}, folder)

    async def problem(self) -> str | None:
        """Why there is no sandbox. Once one has worked, no later failure leads to running without it."""
        if self._works:
            return None
        if not self._bubblewrap:
            return "bubblewrap is not installed"
        probe = await run_process(Launch(self._confined([], ["true"]), _ENVIRONMENT, Path("/")), _PROBE_S, 300)
        self._works = self._works or probe.exit_code == 0
        said = " ".join(probe.output.decode(errors="replace").split())
        return None if self._works else f"bubblewrap cannot make a sandbox here ({said or 'it gave no reason'})"

    def _confined(self, mounts: list[str], command: list[str]) -> list[str]:
        """No `--new-session`: there is no terminal to protect, and the sandbox must stay in the process group."""
        assert self._bubblewrap
        return [
            self._bubblewrap,
            *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--hostname", "sandbox"),
            *[word for path in _SYSTEM for word in ("--ro-bind-try", path, path)],
            *("--proc", "/proc", "--dev", "/dev"),
            *[word for path in ("/tmp", "/dev/shm") for word in ("--size", _TEMPORARY_BYTES, "--tmpfs", path)],
            *mounts,
            *[word for path in ("/proc", "/dev", "/") for word in ("--remount-ro", path)],
            "--",
            *command,
        ]


class Shell:
    def __init__(self, settings: WorkspaceSettings, folders: Folders, sandbox: Sandbox, page_bytes: int) -> None:
        self._settings, self._folders, self._sandbox, self._page_bytes = settings, folders, sandbox, page_bytes
        self._slots = asyncio.Semaphore(settings.max_commands)

    async def run(self, command: str, timeout_s: float | None, context: ToolContext) -> ToolResult:
        if "\0" in command:
            raise ToolError("command: it cannot hold a NUL character.")
        longest = self._settings.bash_timeout_s
        timeout_s = min(timeout_s or longest, longest)
        await self._take_slot()
        try:
            outcome = await self._execute(command, timeout_s, context)
        finally:
            self._slots.release()
        output = await self._shown(outcome.output, context.sender_id)
        text = f"{output}\n[{self._ending(outcome, timeout_s)}]"
        return ToolResult([Text(text)], is_error=outcome.exit_code != 0, details={"exit_code": outcome.exit_code})

    async def _take_slot(self) -> None:
        try:
            async with asyncio.timeout(self._settings.bash_timeout_s):
                await self._slots.acquire()
        except TimeoutError:
            raise ToolError("The command was not run: too many others are running.") from None

    async def _execute(self, command: str, timeout_s: float, context: ToolContext) -> ProcessResult:
        folder = await self._folders.change(context.sender_id, lambda folder: folder.path)
        try:
            launch = await self._sandbox.launch(command, folder)
            return await run_process(launch, timeout_s, self._settings.max_file_bytes, context.progress)
        except OSError as error:
            raise ToolError(f"The command could not be started: {error.strerror}") from None

    async def _shown(self, output: bytes, sender_id: str) -> str:
        end = tail(output, self._page_bytes)
        text = end.decode(errors="replace").replace("\0", "\ufffd").removesuffix("\n")
        if len(end) == len(output):
            return text or "(no output)"
        try:
            rest = await self._folders.change(sender_id, lambda folder: _keep(folder, output))
        except ToolError as error:
            rest = f"The rest could not be saved ({error}); send the output to a file."
        return f"{text}\n[This is the end of the output: {count_lines(end)} of {count_lines(output)} lines. {rest}]"

    def _ending(self, outcome: ProcessResult, timeout_s: float) -> str:
        if outcome.output_too_long:
            return f"Stopped: more than {self._settings.max_file_bytes} bytes of output"
        return (
            f"Stopped: timed out after {timeout_s:g} s"
            if outcome.exit_code is None
            else f"Exit code {outcome.exit_code}"
        )


def _keep(folder: Folder, output: bytes) -> str:
    path = f".output/{new_id()[:8]}.log"
    folder.write(path, output)
    with contextlib.suppress(ToolError):
        folder.prune(path, _OUTPUTS_KEPT)
    return f"All of it is in the file {path}"
