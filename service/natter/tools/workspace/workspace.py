"""The four tools. Their docstrings and annotations are what the model reads."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from natter.agent.text import cut
from natter.agent.tool import ToolContext, ToolResult
from natter.tools.python import tool
from natter.tools.workspace.bash import Sandbox, Shell
from natter.tools.workspace.edit import replace_once
from natter.tools.workspace.folder import Folder, Folders
from natter.tools.workspace.pages import MAX_LINES, Offset, Skip, page_bytes, show
from natter.tools.workspace.settings import WorkspaceSettings

FilePath = Annotated[str, Meta(min_length=1, max_length=1024), "Relative to the workspace"]

_SPARE_S = 15


class WorkspaceTools:
    def __init__(self, root: str, settings: WorkspaceSettings, max_result_chars: int) -> None:
        path = Path(root).expanduser().resolve()
        sandbox = Sandbox(settings, path)
        self._page_bytes = page_bytes(max_result_chars)
        self._folders = Folders(path, settings.max_file_bytes)
        self._shell = Shell(settings, self._folders, sandbox, self._page_bytes)
        self.tools = (
            tool(self._read, name="read", label="Read", read_only=True),
            tool(self._write, name="write", label="Write", idempotent=True),
            # Not idempotent: the new text may hold the old.
            tool(self._edit, name="edit", label="Edit"),
            # A command may wait for a slot as long as it may run.
            tool(self._bash, name="bash", label="Bash", timeout_s=2 * settings.bash_timeout_s + _SPARE_S),
        )

    async def erase(self, sender_id: str) -> None:
        await self._folders.erase(sender_id)

    async def _read(
        self,
        context: ToolContext,
        path: FilePath,
        offset: Offset = 1,
        limit: Annotated[int, Meta(ge=1), "How many lines to read"] = MAX_LINES,
        skip: Skip = 0,
    ) -> ToolResult:
        """Reads a text file or an image from the workspace. A long text is cut, with a note on how to go on."""
        return await self._folders.look(
            context.sender_id, lambda folder: show(folder.read(path), self._page_bytes, offset, skip, limit)
        )

    async def _write(self, context: ToolContext, path: FilePath, content: str) -> str:
        """Creates or replaces a file in the workspace, making its folders as needed."""
        data = content.encode()
        await self._folders.change(context.sender_id, lambda folder: folder.write(path, data))
        return f"Wrote {len(data)} bytes to {path}"

    async def _edit(
        self,
        context: ToolContext,
        path: FilePath,
        old_text: Annotated[str, Meta(min_length=1), "Must occur exactly once in the file, white space included"],
        new_text: str,
    ) -> ToolResult:
        """Replaces one passage of a file in the workspace, and returns the diff."""

        def edit(folder: Folder) -> str:
            edited, diff = replace_once(folder.read(path), old_text, new_text, path)
            folder.write(path, edited)
            return diff

        diff = await self._folders.change(context.sender_id, edit)
        if len(diff) > self._page_bytes:
            diff = f"{cut(diff, self._page_bytes)}\n[Read the file to see the rest of the change.]"
        return ToolResult.text(diff)

    async def _bash(
        self,
        context: ToolContext,
        command: Annotated[str, Meta(min_length=1)],
        timeout_s: Annotated[Annotated[float, Meta(gt=0)] | None, "Seconds after which to stop it"] = None,
    ) -> ToolResult:
        """Runs a bash command in the workspace, and returns its output and exit code.

        Expect no network. Only the workspace's files last from one command to the next; background jobs do not.
        """
        return await self._shell.run(command, timeout_s, context)
