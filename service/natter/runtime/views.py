"""Builds the answers of the requests that read a session."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.events import ToolApprovalRequested, ToolCallWaiting
from natter.agent.messages import DEFAULT_THREAD, visible
from natter.agent.text import cut
from natter.conversation.setup import Setup, offered_tools, system_prompt
from natter.conversation.waits import wait_events
from natter.protocol.responses import (
    History,
    PendingApproval,
    RunEnding,
    RunView,
    SessionState,
    Stats,
    TemplateView,
    WaitingCall,
)
from natter.protocol.subjects import check_thread
from natter.session.branch import fixed_tokens
from natter.session.entries import NOTE, BranchSummary, Compaction, CustomMessageEntry, Entry, MessageEntry
from natter.session.images import stored_size
from natter.session.session import Session
from natter.session.tree import Tree


class About(Struct):
    thread_id: str | int | None = None

    @property
    def thread(self) -> str:
        return DEFAULT_THREAD if self.thread_id is None else str(self.thread_id)

    def __post_init__(self) -> None:
        check_thread(self.thread)


class ThreadPage(Struct):
    before: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 20


class Page(About):
    """Pages go forwards from the start or from `after`, and backwards from the `latest` entry or from `before`."""

    after: str | None = None
    before: str | None = None
    latest: bool = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.after) + bool(self.before) + self.latest > 1:
            raise ValueError("give only one of `after`, `before` and `latest`")

    @property
    def goes_backwards(self) -> bool:
        return self.latest or bool(self.before)

    def lies_within(self, recent: Tree) -> bool:
        """Whether this much of the journal's end gives the same answer as all of it."""
        path = recent.path(recent.leaf_id)
        if recent.entries and (recent.leaf_id is None or (path and path[0].parent_id is None)):
            return True
        path = [entry for entry in path if not _is_note(entry)]
        if self.after:
            return self.after in recent.entries
        if self.before:
            return any(entry.id == self.before for entry in path[self.limit + 1 :])
        return self.latest and len(path) > self.limit


def history_view(sender_id: str, tree: Tree, page: Page, show_reasoning: bool, max_bytes: int) -> History:
    step = -1 if page.goes_backwards else 1
    ahead = [entry for entry in tree.path(tree.leaf_id)[::step] if not _is_note(entry)]
    if start := page.after or page.before:
        ids = [entry.id for entry in ahead]
        if start not in ids:
            raise AgentError("not_found", f"the current branch has no entry {cut(start, 100)!r}")
        ahead = ahead[ids.index(start) + 1 :]
    entries: list[Entry] = []
    for entry in ahead[: page.limit]:
        shown = _for_sender(entry, show_reasoning)
        max_bytes -= len(msgspec.json.encode(shown)) + stored_size([shown])
        if entries and max_bytes < 0:
            break
        entries.append(shown)
    labels = {entry.id: tree.labels[entry.id] for entry in entries if entry.id in tree.labels}
    feedback = {entry.id: tree.feedback[entry.id] for entry in entries if entry.id in tree.feedback}
    replies = {entry.id: tree.endings[entry.id] for entry in entries if entry.id in tree.endings}
    endings = msgspec.convert(replies, dict[str, RunEnding], from_attributes=True)
    return History(sender_id, entries[::step], len(entries) < len(ahead), labels, feedback=feedback, endings=endings)


def _is_note(entry: Entry) -> bool:
    return isinstance(entry, CustomMessageEntry) and entry.custom_type == NOTE


def _for_sender(entry: Entry, show_reasoning: bool) -> Entry:
    if isinstance(entry, Compaction | BranchSummary):
        return replace(entry, summary="" if entry.private else entry.summary, request=None)
    if isinstance(entry, MessageEntry):
        return replace(entry, message=visible(entry.message, show_reasoning), request=None)
    return entry


def state_view(session: Session, setup: Setup, thread_id: str = DEFAULT_THREAD) -> SessionState:
    state, branch, run = session.state, session.state.branch, session.state.run
    waits, resources = wait_events(state), setup.agent.resources
    templates = resources.describe_templates() if resources else []
    templates += setup.servers.describe_prompts() if setup.servers else []
    return SessionState(
        sender_id=session.id,
        running=run is not None,
        run=RunView(run.id, run.input_ids, run.turns) if run else None,
        pending_approvals=[
            msgspec.convert(one, PendingApproval, from_attributes=True)
            for one in waits
            if isinstance(one, ToolApprovalRequested)
        ],
        name=state.name,
        leaf_id=state.leaf_id,
        model=setup.model_name(branch),
        thinking_level=branch.thinking_level,
        tools=branch.active_tools,
        context_tokens=branch.tokens(fixed_tokens(system_prompt(setup, branch), offered_tools(setup, branch))),
        templates=[TemplateView(*one) for one in templates],
        thread_id=thread_id,
        waiting_calls=[
            msgspec.convert(one, WaitingCall, from_attributes=True) for one in waits if isinstance(one, ToolCallWaiting)
        ],
        paused=state.paused,
        agent=setup.agent_of(branch).name,
    )


def stats_view(session: Session) -> Stats:
    totals, usage = session.state.totals, session.state.totals.usage
    return Stats(
        sender_id=session.id,
        messages=totals.user_messages + totals.assistant_messages + totals.tool_results,
        user_messages=totals.user_messages,
        assistant_messages=totals.assistant_messages,
        tool_results=totals.tool_results,
        compactions=totals.compactions,
        input_tokens=usage.input_tokens,
        cached_tokens=usage.cache_read_tokens,
        uncached_tokens=usage.input_tokens - usage.cache_read_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        cost=usage.cost,
    )
