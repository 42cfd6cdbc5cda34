"""A session as lines for a terminal."""

import collections
from collections.abc import Iterator

import msgspec

from natter.agent.messages import File, Image, Reasoning, Text, ToolCall, ToolMessage
from natter.agent.state import ApprovalAsked
from natter.agent.text import timestamp
from natter.cli.common import image_note, one_line, printable, shortened
from natter.conversation.schedules import schedule_views
from natter.runtime.views import stats_view
from natter.session.entries import BranchSummary, Compaction, CustomMessageEntry, Entry, Leaf, MessageEntry
from natter.session.session import Session
from natter.session.state import State
from natter.session.tree import Tree

_COMMON_FIELDS = ("type", "id", "parent_id", "timestamp")


def overview(session: Session, thread_id: str | None = None) -> str:
    state, stats = session.state, stats_view(session)
    assert state.header
    cells = (session.id, state.header.timestamp, f"{stats.messages} messages", f"{stats.total_tokens} tokens")
    return row(*cells, state.name or "", f"thread {thread_id}" if thread_id else "")


def row(*cells: str) -> str:
    return "\t".join(one_line(cell).replace("\t", " ") for cell in cells).rstrip()


def pending(state: State) -> Iterator[str]:
    """What is still to happen, which no entry shows."""
    lines = ["paused"] if state.paused else []
    for wait in state.waits:
        what = "approval" if isinstance(wait, ApprovalAsked) else wait.waits_for
        call = f"{wait.call_id} {wait.tool_name} {_json(wait.arguments)}"
        lines.append(f"waiting for {what} until {timestamp(wait.expires)}: {call}")
    lines += [f"scheduled for {one.next_at}: {one.schedule_id} {one.content}" for one in schedule_views(state)]
    if lines:
        yield ""
    yield from map(one_line, lines)


def figures(session: Session) -> Iterator[str]:
    for name, value in msgspec.structs.asdict(stats_view(session)).items():
        yield f"{name:20}{one_line(str(round(value, 6) if isinstance(value, float) else value))}"


def transcript(tree: Tree) -> Iterator[str]:
    """What was said is indented, so that it cannot pass for a heading."""
    assert tree.header
    header = tree.header
    facts = {"session": header.id, "name": tree.name, "started": header.timestamp, "forked from": header.parent_session}
    yield from (f"{name}: {one_line(value)}" for name, value in facts.items() if value)
    for entry in tree.path(tree.leaf_id):
        yield "\n" + one_line(f"{entry.timestamp} {_heading(entry, tree)}")
        yield from (f"    {printable(line)}" for line in _body(entry).splitlines())


def outline(tree: Tree) -> Iterator[str]:
    """Only a fork in the road is indented, so that a long conversation stays on the screen."""
    children: dict[str | None, list[Entry]] = collections.defaultdict(list)
    for entry in tree.entries.values():
        if not isinstance(entry, Leaf):
            children[entry.parent_id].append(entry)
    ahead = _indented(children[None], "")
    while ahead:
        entry, lead, indent = ahead.pop()
        mark = "*" if entry.id == tree.leaf_id else " "
        yield f"{mark} {lead}{one_line(_heading(entry, tree))}: {shortened(_body(entry), 70)}"
        ahead += _indented(children[entry.id], indent)


def _indented(siblings: list[Entry], indent: str) -> list[tuple[Entry, str, str]]:
    """Last first: each with the start of its own line, and of those below it."""
    if len(siblings) < 2:
        return [(entry, indent, indent) for entry in siblings]
    last, *others = reversed(siblings)
    return [(last, f"{indent}`- ", f"{indent}   "), *((entry, f"{indent}|- ", f"{indent}|  ") for entry in others)]


def _heading(entry: Entry, tree: Tree) -> str:
    kind = entry.type
    if isinstance(entry, MessageEntry):
        message, kind = entry.message, entry.message.role
        if isinstance(message, ToolMessage):
            kind += f" {message.tool_name}{' (error)' if message.is_error else ''}"
    label = f" [{tree.labels[entry.id]}]" if entry.id in tree.labels else ""
    return f"{entry.id} {kind}{label}"


def _body(entry: Entry) -> str:
    match entry:
        case MessageEntry():
            return "\n".join(map(_part, entry.message.content))
        case CustomMessageEntry():
            return "\n".join(map(_part, entry.content))
        case Compaction() | BranchSummary():
            return entry.summary
    return _json({name: value for name, value in msgspec.to_builtins(entry).items() if name not in _COMMON_FIELDS})


def _part(part: Text | Image | File | Reasoning | ToolCall) -> str:
    match part:
        case Text():
            return part.text
        case Image():
            return image_note(part.url)
        case File():
            return f"[file {part.filename}]"
        case Reasoning():
            return f"[reasoning] {part.text}"
        case ToolCall():
            return f"[calls {part.name}] {_json(part.arguments)}"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
