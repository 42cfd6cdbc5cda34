"""The `[synadia]` section."""

from typing import Annotated

from msgspec import Meta

from natter.agent.settings import Count, Seconds, Section

Token = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,63}\Z")]


class SynadiaSettings(Section, frozen=True):
    enabled: bool = False
    owner: Token = "default"
    name: Token | None = None
    stream: bool = True
    heartbeat_s: Annotated[int, Meta(ge=1, le=3600)] = 30  # Synadia's client drops a heartbeat with a fraction
    keep_alive_s: Seconds = 10
    timeout_s: Seconds = 900
    max_prompts: Count = 256
