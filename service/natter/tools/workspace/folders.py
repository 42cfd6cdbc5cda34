"""The senders' folders, and the order in which they are changed."""

import asyncio
import hashlib
import operator
import os
import re
import shutil
import subprocess
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from natter.agent.callbacks import Callback
from natter.agent.errors import AgentError, ConfigError, ToolError
from natter.tools.workspace.folder import Folder
from natter.tools.workspace.sandbox import HOME

T = TypeVar("T")

_ERASE_S = 60


def folder_name(sender_id: str) -> str:
    """The digest keeps senders apart, also where case does not count. The start is for people."""
    start = "-".join(re.findall(r"[a-z0-9]+", sender_id.lower()))[:32] or "sender"
    return f"{start}-{hashlib.sha256(sender_id.encode(errors='surrogatepass')).hexdigest()}"


class Folders:
    """Work on a folder runs on a thread."""

    def __init__(self, root: Path, max_file_bytes: int) -> None:
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"workspace.root: cannot make the folder {root}: {error.strerror}") from None
        if not os.access(root, os.W_OK | os.X_OK):
            raise ConfigError(f"workspace.root: cannot write to {root}")
        self._root, self._max_file_bytes = root, max_file_bytes
        self._in_thread = Callback(operator.call)
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def look(self, sender_id: str, work: Callable[[Folder], T]) -> T:
        result: T = await self._in_thread(work, self._folder(sender_id))
        return result

    async def change(self, sender_id: str, work: Callable[[Folder], T]) -> T:
        """Makes the folder first. A sender's changes take turns, since two paths may lead to one file."""
        return await self._in_turn(sender_id, lambda folder: work(_made(folder)))

    async def erase(self, sender_id: str) -> None:
        await self._in_turn(sender_id, lambda folder: _remove(folder.path))

    def _folder(self, sender_id: str) -> Folder:
        return Folder(self._root / folder_name(sender_id), self._max_file_bytes, HOME)

    async def _in_turn(self, sender_id: str, work: Callable[[Folder], T]) -> T:
        """An abort cannot stop a thread, so the turn lasts until the thread is done."""
        lock = self._locks.setdefault(sender_id, asyncio.Lock())
        await lock.acquire()
        task = asyncio.create_task(self.look(sender_id, work))
        task.add_done_callback(lambda _: lock.release())
        return await asyncio.shield(task)


def _made(folder: Folder) -> Folder:
    try:
        folder.path.mkdir(0o700, exist_ok=True)
        folder.path.chmod(0o700)  # a command may have locked its own sender out
    except OSError as error:
        raise ToolError(f"The workspace cannot be opened: {error.strerror}") from None
    return folder


def _remove(path: Path) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        if os.path.lexists(path):
            _remove_by_force(path)


def _remove_by_force(path: Path) -> None:
    """Commands can leave folders without permissions, or nested deeper than `rmtree` goes."""
    try:
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, path], stderr=subprocess.DEVNULL, timeout=_ERASE_S, check=command[0] == "rm")
    except (OSError, subprocess.SubprocessError):
        raise AgentError("internal", "the workspace could not be erased; send `delete` again") from None
