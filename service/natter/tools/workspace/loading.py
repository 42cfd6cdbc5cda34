"""Keeps the workspace's code out of a process that has none."""

from typing import TYPE_CHECKING

from natter.tools.workspace.settings import WorkspaceSettings

if TYPE_CHECKING:
    from natter.tools.workspace.workspace import Workspace


def load_workspace(settings: WorkspaceSettings, max_result_chars: int) -> "Workspace | None":
    if settings.root is None:
        return None
    from natter.tools.workspace.workspace import Workspace

    return Workspace(settings.root, settings, max_result_chars)
