"""Files in a run: those in tools' results, and the tool with which the model reads a long one."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Annotated

from natter.agent.errors import ToolError
from natter.agent.messages import PAGE_CHARS, READ_FILE, Content, File, UserMessage, files_as_text
from natter.agent.text import cut
from natter.agent.tool import Tool, ToolContext
from natter.conversation.setup import Setup
from natter.session.session import Session
from natter.tools.python import tool

_LINE_CHARS = 300


class RunFiles:
    """The loop's `Attachments`."""

    def __init__(self, setup: Setup, session: Session) -> None:
        self._setup, self._session = setup, session

    async def read(self, content: Sequence[Content]) -> list[Content]:
        content = await self._setup.files.read(self._session.id, content, notes=True)
        return files_as_text(content) if self._setup.why_not_format_2(self._session.state) else content

    async def open(self, file_id: str) -> File:
        files = self._session.state.branch.long_files
        if file_id not in files:
            known = ", ".join(f"{one.id} ({one.filename})" for one in files.values())
            raise ToolError(f"No long file has that id. These do: {known}")
        (message,) = await self._session.read_images([UserMessage([files[file_id]])])
        if not isinstance(file := message.content[0], File):
            raise ToolError("The file is no longer stored.")
        return file


@functools.lru_cache(maxsize=64)  # providers encode a tuple of tools once, and know it by its identity
def with_file_tool(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    return (*(one for one in tools if one.name != READ_FILE), read_attachment)


@tool(name=READ_FILE, label="Read a file", read_only=True)
async def read_attachment(
    context: ToolContext,
    id: Annotated[str, "The file's id"],
    page: Annotated[int, "The page to read, or to search from"] = 1,
    search: Annotated[str, "Lists the lines that hold this text, with their pages, instead"] = "",
) -> str:
    """Reads or searches a long file that the user or a tool has attached, of which you were shown the first page."""
    assert context._files
    file = await context._files.open(id)
    pages = file.split()
    if not 1 <= page <= len(pages):
        raise ToolError(f"The file has the pages 1 to {len(pages)}.")
    if search.strip():
        return await asyncio.to_thread(_search, pages, page, search.strip().lower())
    return f"[Page {page} of {len(pages)} of {file.filename!r}]\n{pages[page - 1]}"


def _search(pages: list[str], first: int, wanted: str) -> str:
    found, room = [], PAGE_CHARS
    for number, page in enumerate(pages[first - 1 :], first):
        for line in page.splitlines():
            if (at := line.lower().find(wanted)) >= 0:
                found.append(f"page {number}: {cut(line[max(0, at - _LINE_CHARS // 2) :], _LINE_CHARS)}")
                if (room := room - len(found[-1])) < 0:
                    return "\n".join([*found, f"[There may be more, from page {number} on.]"])
    return "\n".join(found) or "No line holds that text."
