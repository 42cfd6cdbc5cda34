"""What all conversations of a process share, and what each needs from its surroundings."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from natter.agent.events import Event
from natter.agent.hooks import HookChain
from natter.agent.messages import Usage
from natter.agent.model import DEFAULT_MODEL, Model
from natter.agent.reply import Reply
from natter.agent.run import Ending
from natter.agent.stamps import new_id
from natter.agent.tool import Toolbox
from natter.conversation.inputs import Input, Prompt
from natter.conversation.settings import AgentSettings, Budget
from natter.session.compaction import CompactionSettings
from natter.tools.settings import ToolSettings


class Resources(Protocol):
    """Skills and prompt templates."""

    def extend_prompt(self, system_prompt: str) -> str: ...

    def expand(self, text: str) -> str:
        """The text with a leading `/command` replaced by what it stands for."""

    def describe_templates(self) -> list[tuple[str, str, str]]:
        """The name, description and argument hint of each."""


class RunWatch(Protocol):
    """Follows one run, for tracing."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def join(self, one: Input) -> None: ...

    def finish(self, input_ids: list[str], ending: Ending, usage: Usage) -> None:
        """Not called for a run that is left to another process."""


WatchRun = Callable[[str, str, Input | None], RunWatch]
"""Takes the sender's ID, the run's ID and, unless the run is resumed, its first input."""


@dataclass(slots=True)
class Setup:
    models: Mapping[str, Model]
    toolbox: Toolbox
    hooks: HookChain = field(default_factory=HookChain)
    agent: AgentSettings = field(default_factory=AgentSettings)
    tools: ToolSettings = field(default_factory=ToolSettings)
    budget: Budget = field(default_factory=Budget)
    compaction: CompactionSettings = field(default_factory=CompactionSettings)
    resources: Resources | None = None
    tools_may_come: Callable[[], bool] = lambda: False
    """Whether a tool server has yet to say what it offers."""
    can_show: Callable[[dict[str, Any]], bool] = lambda _: True
    """Whether a request for approval with these arguments reaches frontends uncut."""
    watch_run: WatchRun | None = None
    messages_per_minute: int | None = None
    replica: str = field(default_factory=new_id)
    quarantines: dict[int, asyncio.Semaphore] = field(default_factory=dict)
    """By how many runs each lets through at a time."""

    def model_name(self, chosen: str | None) -> str:
        """A stored choice may name a model that the operator has since removed."""
        return chosen if chosen and chosen in self.models else DEFAULT_MODEL


class Host(Protocol):
    """The service's actor, or the library's `Agent`."""

    def on_event(self, event: Event) -> None: ...

    async def on_reply(self, reply: Reply) -> None:
        """Hands over a reply that has been stored."""

    def on_rest(self, error: Exception | None) -> None:
        """The work has run out, been paused or, with an error, left the conversation unusable."""

    async def fetch(self, waiting: Input) -> Prompt:
        """The content of a message that was submitted without. Raises `AgentError` to refuse it."""

    async def wait_for_lease(self) -> bool:
        """Returns once this process may act. True if it had to wait, when another may have acted meanwhile."""

    async def erase_traces(self) -> None:
        """Erases what is kept about the sender outside the journal."""
