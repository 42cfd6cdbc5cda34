"""Runs a sender's command, and makes a result of its output."""

import asyncio
import contextlib

from natter.agent.errors import ToolError
from natter.agent.messages import Text
from natter.agent.text import new_id
from natter.agent.tool import ToolContext, ToolResult
from natter.tools.workspace.folder import Folder
from natter.tools.workspace.folders import Folders
from natter.tools.workspace.pages import count_lines, tail
from natter.tools.workspace.process import Outcome, run_process
from natter.tools.workspace.sandbox import Sandbox
from natter.tools.workspace.settings import WorkspaceSettings

_OUTPUTS_KEPT = 10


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

    async def _execute(self, command: str, timeout_s: float, context: ToolContext) -> Outcome:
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

    def _ending(self, outcome: Outcome, timeout_s: float) -> str:
        if outcome.flooded:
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
