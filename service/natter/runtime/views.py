"""Builds the answers of `api.history`, `api.state` and `api.stats`."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.history import visible
from natter.agent.stamps import timestamp
from natter.agent.text import cut
from natter.bus.views import History, PendingApproval, RunView, SessionState, Stats, TemplateView
from natter.conversation.offer import offered_tools, system_prompt
from natter.conversation.setup import Setup
from natter.session.entries import Entry, MessageEntry
from natter.session.images import stored_size
from natter.session.session import Session
from natter.session.tokens import fixed_tokens
from natter.session.tree import Tree


class Page(Struct):
    """Pages go forwards from the start or from `after`, and backwards from the `latest` entry or from `before`."""

    after: str | None = None
    before: str | None = None
    latest: bool = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100

    def __post_init__(self) -> None:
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
        if self.after:
            return self.after in recent.entries
        if self.before:
            return any(entry.id == self.before for entry in path[self.limit + 1 :])
        return self.latest and len(path) > self.limit


def history_view(sender_id: str, tree: Tree, page: Page, show_reasoning: bool, max_bytes: int) -> History:
    step = -1 if page.goes_backwards else 1
    ahead = tree.path(tree.leaf_id)[::step]
    if start := page.after or page.before:
        ids = [entry.id for entry in ahead]
        if start not in ids:
            raise AgentError("not_found", f"the current branch has no entry {cut(start, 100)!r}")
        ahead = ahead[ids.index(start) + 1 :]
    entries: list[Entry] = []
    for entry in ahead[: page.limit]:
        shown = (
            replace(entry, message=visible(entry.message, show_reasoning)) if isinstance(entry, MessageEntry) else entry
        )
        max_bytes -= len(msgspec.json.encode(shown)) + stored_size([shown])
        if entries and max_bytes < 0:
            break
        entries.append(shown)
    labels = {entry.id: tree.labels[entry.id] for entry in entries if entry.id in tree.labels}
    return History(sender_id, entries[::step], len(entries) < len(ahead), labels)


def state_view(session: Session, setup: Setup) -> SessionState:
    state, branch, run = session.state, session.state.branch, session.state.run
    asked = run.asked.values() if run else ()
    return SessionState(
        sender_id=session.id,
        running=run is not None,
        run=RunView(run.id, [one.input_id for one in run.inputs], run.turns) if run else None,
        pending_approvals=[
            PendingApproval(one.call_id, one.tool_name, one.arguments, timestamp(one.expires)) for one in asked
        ],
        name=state.name,
        leaf_id=state.leaf_id,
        model=setup.model_name(branch.model),
        thinking_level=branch.thinking_level,
        tools=branch.active_tools,
        context_tokens=branch.tokens(fixed_tokens(system_prompt(setup, branch), offered_tools(setup, branch))),
        templates=[TemplateView(*one) for one in setup.resources.describe_templates()] if setup.resources else [],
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
