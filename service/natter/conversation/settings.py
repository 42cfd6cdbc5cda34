"""The `[agent]` and `[budget]` sections."""

import zoneinfo
from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from natter.agent.model import DEFAULT_MODEL, ThinkingLevel
from natter.agent.settings import Count, Name, Seconds, Section
from natter.protocol.inputs import CommandName, Mode, SenderCommand

Drain = Literal["all", "one_at_a_time"]
DEFAULT_AGENT = "default"


class NamedAgent(Section, frozen=True):
    """An `[agents.<name>]` section. `tools` and `skills` hold glob patterns."""

    description: str = ""
    system_prompt: str = "You are a helpful assistant."
    model: Name = DEFAULT_MODEL
    tools: tuple[Name, ...] = ()
    skills: tuple[Name, ...] = ()
    hooks: tuple[Name, ...] = ()
    handoffs: tuple[Name, ...] = ()
    helpers: tuple[Name, ...] = ()


class AgentSettings(Section, frozen=True):
    name: Name = "natter"
    system_prompt: str = "You are a helpful assistant."
    prompt_time: bool = False
    timezone: Name = "UTC"
    prompt_metadata: tuple[Name, ...] = ()
    max_turns: Count = 25
    max_repeats: Count = 5
    max_output_retries: Annotated[int, Meta(ge=0)] = 2
    show_reasoning: bool = False
    default_mode: Mode = "steer"
    steering: Drain = "all"
    follow_ups: Drain = "one_at_a_time"
    max_steering: Count = 16
    max_follow_ups: Count = 32
    max_waits: Count = 100
    max_schedules: Count = 100
    client_tools: bool = False
    chat_commands: list[CommandName] = field(default_factory=lambda: list(get_args(SenderCommand)))
    thinking_levels: list[ThinkingLevel] = field(default_factory=lambda: list(get_args(ThinkingLevel)))
    reset_phrases: list[Name] = field(default_factory=list)
    hooks: list[Name] = field(default_factory=list)
    hook_timeout_s: Seconds = 10
    hook_failure: Literal["skip", "fail"] = "skip"
    drain_timeout_s: Annotated[float, Meta(ge=0, le=86400)] = 25
    max_attempts: Annotated[int, Meta(ge=3)] = 5
    description: str = ""
    tools: tuple[Name, ...] = ("*",)
    skills: tuple[Name, ...] = ("*",)
    handoffs: tuple[Name, ...] = ()
    helpers: tuple[Name, ...] = ()
    max_handoffs: Count = 5
    max_helper_depth: Annotated[int, Meta(ge=1, le=8)] = 2

    def __post_init__(self) -> None:
        if self.prompt_time or self.timezone != "UTC":
            try:
                zoneinfo.ZoneInfo(self.timezone)
            except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
                raise ValueError(
                    f"`timezone` {self.timezone!r} is not an IANA time zone, such as Europe/Rome"
                ) from None


class Budget(Section, frozen=True):
    """Checked before each model call. None is no limit."""

    run_tokens: Count | None = None
    run_cost: Annotated[float, Meta(gt=0)] | None = None
    run_seconds: Seconds | None = None
    daily_tokens: Count | None = None
