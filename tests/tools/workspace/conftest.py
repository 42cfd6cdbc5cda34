import functools
import shutil
import subprocess

import pytest

from natter.agent.messages import text_of
from natter.agent.tool import ToolContext
from natter.tools.python import call_directly
from natter.tools.workspace.folder import folder_name
from natter.tools.workspace.settings import WorkspaceSettings
from natter.tools.workspace.workspace import WorkspaceTools


class Desk:
    """Calls the workspace's tools. `home` is ann's folder, and `secret` a file outside every workspace."""

    def __init__(self, folder, max_result_chars=50_000, **settings):
        self.root, self.secret = folder / "workspaces", folder / "secret.txt"
        self.workspace = WorkspaceTools(str(self.root), WorkspaceSettings(**settings), max_result_chars)
        self.home = self.root / folder_name("ann")
        self.home.mkdir(exist_ok=True)
        self.secret.write_text("classified")
        self.updates = []

    async def call(self, name, sender="ann", **arguments):
        tool = next(tool for tool in self.workspace.tools if tool.name == name)
        return await call_directly(tool, arguments, ToolContext(sender, "call", "key", self.updates.append))

    async def says(self, name, **arguments):
        result = await self.call(name, **arguments)
        assert not result.is_error, result.content
        return text_of(result.content)

    async def fails(self, name, **arguments):
        result = await self.call(name, **arguments)
        assert result.is_error, result.content
        return text_of(result.content)


@pytest.fixture
def make_desk(tmp_path):
    return functools.partial(Desk, tmp_path)


@pytest.fixture
def desk(make_desk):
    return make_desk()


@pytest.fixture(scope="session")
def bubblewrap():
    """Asks bubblewrap itself, so that a fault in natter's arguments fails the tests rather than skips them."""
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    arguments = "--unshare-all --unshare-user --ro-bind / / --proc /proc --size 4096 --tmpfs /tmp true"
    probe = subprocess.run(["bwrap", *arguments.split()], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"bubblewrap cannot make a sandbox here: {probe.stderr.strip()}")
