"""The `[agent]` and `[budget]` sections."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from natter.agent.model import ThinkingLevel
from natter.agent.settings import Count, Name, Seconds, Section
from natter.protocol.inputs import CommandName, Mode, SenderCommand

Drain = Literal["all", "one_at_a_time"]


class AgentSettings(Section, frozen=True):
    name: Name = "natter"
    system_prompt: str = "You are a helpful assistant."
    max_turns: Count = 25
    max_repeats: Count = 5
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
    drain_timeout_s: Annotated[float, Meta(ge=0, le=86400)] = 25
    max_attempts: Annotated[int, Meta(ge=3)] = 5


class Budget(Section, frozen=True):
    """Checked before each model call. None is no limit."""

    run_tokens: Count | None = None
    run_cost: Annotated[float, Meta(gt=0)] | None = None
    run_seconds: Seconds | None = None
    daily_tokens: Count | None = None
