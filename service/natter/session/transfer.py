"""A session as JSONL: a header line, then an item a line. An export leaves out the notes of its runs."""

import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.errors import UnreadableSession
from natter.agent.messages import AssistantMessage, ToolMessage
from natter.agent.text import decode_json, decode_text
from natter.session.branch import message_in
from natter.session.entries import (
    FORMAT_VERSION,
    WITHHELD,
    Compaction,
    Custom,
    Entry,
    Label,
    Leaf,
    MessageEntry,
    Withheld,
)
from natter.session.journal import Deleted, Header, Item, describe_unreadable
from natter.session.tree import Tree

# JSON allows these as they are, but terminals act on them and some readers end a line there.
_HAZARD = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


class _AnyHeader(Struct):
    """What the first line has in every version."""

    type: str
    version: int
    id: str = ""


_ANY_HEADER = msgspec.json.Decoder(_AnyHeader)
_ITEM = msgspec.json.Decoder(Item)
_JSON = msgspec.json.Decoder(msgspec.Raw)


def encode_lines(items: Iterable[Item]) -> bytes:
    data = b"".join([msgspec.json.encode(item) + b"\n" for item in items])
    return _HAZARD.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)


def decode_lines(data: bytes) -> Iterator[tuple[int, int, Item]]:
    """Each item, after the number of its line and the offset at which that ends."""
    end, has_header = 0, False
    for number, line in enumerate(data.split(b"\n"), 1):
        end = min(end + len(line) + 1, len(data))
        try:
            line = _bare(line)
        except UnicodeDecodeError:
            raise UnreadableSession(f"line {number} is not UTF-8; save the file as UTF-8") from None
        if line:
            if not has_header:
                _check_header(line, number)
            item = _decode(line, number)
            if has_header and isinstance(item, Header):
                raise UnreadableSession(f"line {number} is a second header; a file holds one session")
            has_header = True
            yield number, end, item


def whole_length(data: bytes) -> int:
    """The length without a last line that a crash cut short. A header is written whole or not at all."""
    start = data.rfind(b"\n") + 1
    if start:
        try:
            _JSON.decode(data[start:])
        except (msgspec.DecodeError, RecursionError):
            return start
    return len(data)


def session_id_in(line: bytes) -> str | None:
    """None unless the line is a header, of whatever version."""
    header = _any_header(_bare(line, "replace"))
    return header.id if header else None


def _bare(line: bytes, errors: str = "strict") -> bytes:
    """A stored file is appended to by offset, so unlike an import it can only be UTF-8."""
    return line.decode("utf-8-sig", errors).encode().strip()


def _any_header(line: bytes) -> _AnyHeader | None:
    try:
        header = decode_json(line, _ANY_HEADER)
    except msgspec.DecodeError:
        return None
    return header if header.type == "session" else None


def _check_header(line: bytes, number: int) -> None:
    header = _any_header(line)
    if header is None:
        expected = '{"type": "session", "version": 1, ...} in UTF-8, on one line'
        raise UnreadableSession(f"line {number} is not a session header: expected {expected}")
    if header.version > FORMAT_VERSION:
        raise UnreadableSession(f"written by a newer natter (format {header.version}; this one reads {FORMAT_VERSION})")


def _decode(line: bytes, number: int) -> Item:
    try:
        item: Item = decode_json(line, _ITEM)
    except msgspec.DecodeError as error:
        raise UnreadableSession(f"line {number} {describe_unreadable(error)}") from None
    return item


def export_tree(tree: Tree) -> bytes:
    assert tree.header
    entries = tree.copied_entries()
    return encode_lines([replace(tree.header, version=max((one.format for one in entries), default=1)), *entries])


def import_tree(data: bytes) -> Tree:
    """Raises `UnreadableSession`, naming the line, for anything that would make a provider refuse the history."""
    try:  # bad bytes are kept for now, since a file that is cut off may end inside a character
        data = decode_text(data, "surrogateescape").encode(errors="surrogateescape")
    except ValueError as error:
        raise UnreadableSession(str(error)) from None
    if whole_length(data) < len(data.rstrip()):
        last = data.count(b"\n") + 1
        raise UnreadableSession(f"line {last} is cut off, so the file is incomplete; remove it to import the rest")
    numbered = [(number, item) for number, _, item in decode_lines(data)]
    if not numbered:
        raise UnreadableSession("the file is empty")
    checked = _CheckedTree({item.id for _, item in numbered if isinstance(item, Entry)})
    for number, item in numbered:
        if isinstance(item, Entry):
            try:
                checked.add(item)
            except ValueError as error:
                raise UnreadableSession(f"line {number}: {error}") from None
        elif not isinstance(item, Deleted):
            checked.tree.apply(item)
    return Tree([numbered[0][1], *checked.tree.copied_entries()])


class _CheckedTree:
    """Entries may refer only to earlier ones, which also rules out cycles."""

    def __init__(self, all_ids: set[str]) -> None:
        self.tree = Tree()
        self._all_ids = all_ids
        self._open_calls: dict[str | None, frozenset[str]] = {None: frozenset()}
        self._callers: dict[str, set[str]] = {}  # for each call ID, the entries that hold it

    def add(self, entry: Entry) -> None:
        if not entry.id:
            raise ValueError("the ID is empty")
        if entry.id in self.tree.entries:
            raise ValueError(f"the ID {entry.id!r:.100} is used twice")
        if entry.parent_id is not None:
            self._earlier("parent_id", entry.parent_id)
        match entry:
            case Leaf() | Label() if entry.target_id is not None:
                self._earlier("target_id", entry.target_id)
            case Compaction() if entry.first_kept_id is not None:
                self._check_first_kept(self._earlier("first_kept_id", entry.first_kept_id), entry)
            case Custom() if entry.custom_type == WITHHELD:
                self._check_withheld(entry)
            case MessageEntry(message=AssistantMessage(calls=calls)):
                for call in calls:
                    self._claim(call.id, entry)
        self._open_calls[entry.id] = _still_open(self._open_calls[entry.parent_id], entry)
        self.tree.apply(entry)

    def _earlier(self, field: str, entry_id: str) -> Entry:
        entry, named = self.tree.entries.get(entry_id), f"`{field}` {entry_id!r:.100}"
        if entry_id not in self._all_ids:
            raise ValueError(f"{named} is missing from the file")
        if entry is None:
            raise ValueError(f"{named} is not an earlier entry: the lines are out of order, or form a cycle")
        if isinstance(entry, Leaf):
            raise ValueError(f"{named} is a `leaf` entry, which is on no branch")
        return entry

    def _check_first_kept(self, kept: Entry, compaction: Compaction) -> None:
        if isinstance(message := message_in(kept), ToolMessage) or message is None:
            raise ValueError("`first_kept_id` must be a message other than a tool's result")
        if not self._lies_below(compaction, {kept.id}):
            raise ValueError("`first_kept_id` is on another branch")

    def _claim(self, call_id: str, entry: Entry) -> None:
        callers = self._callers.setdefault(call_id, set())
        if entry.id in callers or (callers and self._lies_below(entry, callers)):
            raise ValueError(f"two calls on one branch have the ID {call_id!r:.100}")
        callers.add(entry.id)

    def _lies_below(self, entry: Entry, entry_ids: set[str]) -> bool:
        above = entry.parent_id
        while above is not None and above not in entry_ids:
            above = self.tree.entries[above].parent_id
        return above is not None

    def _check_withheld(self, entry: Custom) -> None:
        try:
            withheld = msgspec.convert(entry.data, Withheld)
        except msgspec.ValidationError as error:
            raise ValueError(f"the data of {WITHHELD} is damaged: {error}") from None
        for entry_id in withheld.entry_ids:
            if isinstance(message_in(self._earlier("entry_ids", entry_id)), AssistantMessage):
                raise ValueError("an assistant message cannot be withheld")


def _still_open(calls: frozenset[str], entry: Entry) -> frozenset[str]:
    """Calls may be open at the tip of a branch."""
    message = message_in(entry)
    if isinstance(message, ToolMessage):
        if message.call_id not in calls:
            raise ValueError(f"the result for {message.call_id!r:.100} follows no such call")
        return calls - {message.call_id}
    if calls and (message or isinstance(entry, Compaction)):
        raise ValueError(f"the call {min(calls)!r:.100} has no result before this entry")
    if isinstance(message, AssistantMessage):
        return frozenset(call.id for call in message.calls)
    return calls
