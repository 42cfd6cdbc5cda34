"""Decides when to compact, and where to part the summarised past from the kept present."""

from msgspec import Struct

from natter.agent.messages import AssistantMessage, Message, ToolMessage
from natter.agent.settings import Count, Section
from natter.session.branch import Branch, summary_message
from natter.session.tokens import message_tokens

_FRAME_TOKENS = message_tokens(summary_message("é"))  # one character beyond ASCII raises the estimate for it all
_SMALLEST_SUMMARY = 32


class CompactionSettings(Section, frozen=True):
    enabled: bool = True
    reserve_tokens: Count = 16_384
    keep_tokens: Count = 20_000

    def reserve(self, window: int) -> int:
        return min(self.reserve_tokens, window // 4)

    def keep(self, window: int) -> int:
        return min(self.keep_tokens, window // 4)


class Plan(Struct, frozen=True):
    """Summarise `messages`, on top of any previous summary, in at most `summary_tokens`."""

    messages: list[Message]
    first_kept_id: str | None
    summary_tokens: int


def is_due(branch: Branch, fixed: int, window: int, settings: CompactionSettings) -> bool:
    # Where the system prompt and tools alone fill the window, compacting at every turn would not help.
    worthwhile = branch.estimated_tokens > window // 16
    return settings.enabled and worthwhile and branch.tokens(fixed) > window - settings.reserve(window)


def plan(branch: Branch, fixed: int, window: int, settings: CompactionSettings) -> Plan | None:
    """A plan that at least halves the messages and fits the window, or None if there is too little to summarise."""
    sizes = [message_tokens(message) for message in branch.messages]
    scale = branch.scale(fixed)
    space = int((window - settings.reserve(window)) / scale) - fixed
    room = min(sum(sizes) // 2, max(space * 3 // 4, window // 16)) - _FRAME_TOKENS
    if room < _SMALLEST_SUMMARY:
        return None
    summary_tokens = max(_SMALLEST_SUMMARY, min(settings.reserve(window) // 2, room // 3))
    first = 0 if branch.summary is None else 1
    wanted = min(int(settings.keep(window) / scale), room - summary_tokens)
    # The summary gives up to half of its share to what the model has yet to see.
    start = _first_kept(branch.messages, sizes, first, wanted, room - summary_tokens // 2)
    first_kept_id = branch.entry_ids[start] if start < len(sizes) else None
    return Plan(branch.messages[first:start], first_kept_id, min(summary_tokens, room - sum(sizes[start:])))


def _first_kept(messages: list[Message], sizes: list[int], first: int, wanted: int, at_most: int) -> int:
    """Keeps about `wanted` tokens, or more if the model has yet to see them. Never parts a call from its result."""
    start, tokens, unseen = len(messages), 0, True
    for index in range(len(messages) - 1, first - 1, -1):
        message = messages[index]
        tokens += sizes[index]
        unseen = unseen and not (isinstance(message, AssistantMessage) and not message.calls)
        if tokens > at_most or (tokens > wanted and not unseen):
            break
        if not isinstance(message, ToolMessage):
            start = index
        unseen = unseen and not isinstance(message, AssistantMessage)
    return start
