"""Chooses the entries that a fork starts with."""

from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.messages import UserMessage
from natter.agent.stamps import new_id, timestamp
from natter.session.branch import message_in
from natter.session.entries import Entry, Label, MessageEntry, SessionInfo
from natter.session.tree import Tree


def forked_entries(source: Tree, at: str | None, before: str | None) -> list[Entry]:
    if at is not None and before is not None:
        raise AgentError("invalid_message", "a fork is made `at` an entry or `before` one, not both")
    if at is not None:
        return _branch(source, source.get(at).id)
    if before is None:
        return source.copied_entries()
    if not isinstance(message_in(entry := source.get(before)), UserMessage):
        raise AgentError("invalid_message", f"the entry {before!r} is not a user message")
    return _branch(source, entry.parent_id)


def _branch(source: Tree, leaf_id: str | None) -> list[Entry]:
    """Labels and the name are written anew, since their latest entries may lie on any branch."""
    fork = Tree()
    for entry in source.path(leaf_id):
        if not isinstance(entry, Label | SessionInfo):
            fork.apply(replace(entry, parent_id=fork.leaf_id))
    for result in source.missing_results(leaf_id):
        fork.apply(MessageEntry(new_id(), fork.leaf_id, timestamp(), result))
    for target_id, label in source.labels.items():
        if target_id in fork.entries:
            fork.apply(Label(new_id(), fork.leaf_id, timestamp(), target_id, label))
    if source.name:
        fork.apply(SessionInfo(new_id(), fork.leaf_id, timestamp(), source.name))
    return list(fork.entries.values())
