"""The `[workspace]` section."""

from typing import Annotated

from msgspec import Meta

from natter.agent.settings import Count, Name, Seconds, Section


class WorkspaceSettings(Section, frozen=True, kw_only=True):
    """Without a `root` there are no workspace tools."""

    root: Name | None = None
    max_file_bytes: Annotated[int, Meta(ge=1024, le=1 << 30)] = 16 << 20
    bash_timeout_s: Seconds = 120
    max_commands: Count = 8
    allow_unsandboxed: bool = False
