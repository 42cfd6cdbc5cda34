"""The `[tools]` section."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from natter.agent.settings import Count, Name, Seconds, Section


class ToolSettings(Section, frozen=True, kw_only=True):
    """The lists from `allow` to `parallel` hold case-sensitive glob patterns for tools' names."""

    discovery: Literal["eager", "lazy", "search"] = "eager"
    search_results: Annotated[int, Meta(ge=1, le=20)] = 5
    embed: Name | None = None
    allow: tuple[Name, ...] = ("*",)
    deny: tuple[Name, ...] = ()
    pinned: tuple[Name, ...] = ()
    approval: tuple[Name, ...] = ()
    operator_approval: tuple[Name, ...] = ()
    read_only: tuple[Name, ...] = ()
    idempotent: tuple[Name, ...] = ()
    parallel: tuple[Name, ...] = ()
    approval_on_message: Literal["deny", "wait"] = "deny"
    approval_timeout_s: Seconds = 3600
    operator_approval_timeout_s: Seconds = 7 * 86400
    result_timeout_s: Seconds = 30 * 86400
    execution: Literal["auto", "sequential", "parallel"] = "auto"
    max_parallel: Count = 10
    max_result_chars: Count = 50_000
    max_result_image_bytes: Count = 5 << 20
    python: tuple[Name, ...] = ()
    folders: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        # Two names run together would match nothing, and leave both tools unguarded.
        for key in ("deny", "approval", "operator_approval"):
            if spaced := [pattern for pattern in getattr(self, key) if re.search(r"[\s,]", pattern)]:
                raise ValueError(
                    f"`{key}` takes one pattern an entry, not {spaced[0]!r}; write ? for a space in a name"
                )
