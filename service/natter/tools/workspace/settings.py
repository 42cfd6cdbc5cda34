"""The `[workspace]` section. The tools themselves are imported only if it is used."""

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from natter.agent.settings import Count, Name, Seconds, Section

if TYPE_CHECKING:
    from natter.tools.workspace.workspace import WorkspaceTools


class WorkspaceSettings(Section, frozen=True, kw_only=True):
    """Without a `root` there are no workspace tools."""

    root: Name | None = None
    max_file_bytes: Annotated[int, Meta(ge=1024, le=1 << 30)] = 16 << 20
    bash_timeout_s: Seconds = 120
    max_commands: Count = 8
    allow_unsandboxed: bool = False


def load_workspace(settings: WorkspaceSettings, max_result_chars: int) -> "WorkspaceTools | None":
    if settings.root is None:
        return None
    from natter.tools.workspace.workspace import WorkspaceTools

    return WorkspaceTools(settings.root, settings, max_result_chars)
