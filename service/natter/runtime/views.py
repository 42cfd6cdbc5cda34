"""Builds the answers of `api.history`, `api.state` and `api.stats`."""

import msgspec
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.history import visible
from natter.agent.stamps import timestamp
from natter.agent.text import cut
from natter.bus.views import History, PendingApproval, RunView, SessionState, Stats
from natter.conversation.offer import offered_tools, system_prompt
from natter.conversation.setup import Setup
from natter.session.entries import Entry, MessageEntry
from natter.session.session import Session
from natter.session.tokens import fixed_tokens
from natter.session.tree import Tree


def history_view(
    sender_id: str, tree: Tree, after: str | None, limit: int, show_reasoning: bool, max_bytes: int
) -> History:
    path = tree.path(tree.leaf_id)
    if after:
        ids = [entry.id for entry in path]
        if after not in ids:
            raise AgentError("not_found", f"the current branch has no entry {cut(after, 100)!r}")
        path = path[ids.index(after) + 1 :]
    page: list[Entry] = []
    for entry in path[:limit]:
        shown = (
            replace(entry, message=visible(entry.message, show_reasoning)) if isinstance(entry, MessageEntry) else entry
        )
        max_bytes -= len(msgspec.json.encode(shown))
        if page and max_bytes < 0:
            break
        page.append(shown)
    labels = {entry.id: tree.labels[entry.id] for entry in page if entry.id in tree.labels}
    return History(sender_id, page, len(page) < len(path), labels)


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
        context_tokens=branch.tokens(fixed_tokens(system_prompt(setup), offered_tools(setup, branch))),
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
