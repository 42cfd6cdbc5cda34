"""The names of subjects and streams, and the token that stands for a sender in them."""

import re
import urllib.parse
from typing import NamedTuple, Self

from natter.agent.messages import DEFAULT_THREAD

MAX_SENDER_BYTES = 256
RESERVED_PREFIX = "synadia:"
"""Starts the IDs of Synadia callers, whose sessions take input on the control subject alone."""
TRACE_HEADERS = ("traceparent", "tracestate", "b3", "x-b3-traceid", "x-b3-spanid", "x-b3-sampled", "x-b3-flags")

_FLAG_GROUPS = 256
_UNSAFE = re.compile(rb"[^A-Za-z0-9_-]")
_LITERAL_SUBJECT = re.compile(r"[^\s.*>\x00-\x1f\x7f]+(\.[^\s.*>\x00-\x1f\x7f]+)*")


def to_token(sender_id: str) -> str:
    """Raises `ValueError` for an ID that is empty or too long."""
    raw = sender_id.encode()
    if not 1 <= len(raw) <= MAX_SENDER_BYTES:
        raise ValueError(f"a sender ID has 1 to {MAX_SENDER_BYTES} bytes, not {len(raw)}")
    return _UNSAFE.sub(lambda byte: b"%%%02X" % byte[0][0], raw).decode()


def check_native(sender_id: str) -> None:
    """Raises `ValueError` for an ID that no frontend may speak as."""
    if sender_id.startswith(RESERVED_PREFIX):
        raise ValueError(f"IDs that start with {RESERVED_PREFIX!r} are reserved")


def from_token(token: str) -> str:
    """Raises `ValueError` if the decoded bytes are not UTF-8."""
    return urllib.parse.unquote_to_bytes(token).decode() if "%" in token else token


class SessionId(NamedTuple):
    """Names a session. Two threads of a sender share nothing but the sender's limits."""

    sender_id: str
    thread_id: str = DEFAULT_THREAD

    @property
    def named_thread(self) -> str | None:
        """What replies and events say of the thread."""
        return None if self.thread_id == DEFAULT_THREAD else self.thread_id

    @property
    def token(self) -> str:
        """What stands for it in the subjects of the journal. The default thread has the sender's own."""
        sender = to_token(self.sender_id)
        return f"{sender}.t.{to_token(self.thread_id)}" if self.named_thread else sender

    @property
    def tokens(self) -> str:
        """The sender's token and the thread's, for the subjects that always have both."""
        return f"{to_token(self.sender_id)}.{to_token(self.thread_id)}"

    def helper_token(self, helper_id: str) -> str:
        """What stands for one of its helpers in the subjects of the journal."""
        return f"{to_token(self.sender_id)}.t.{to_token(self.thread_id)}.h.{helper_id}"

    @classmethod
    def from_token(cls, token: str) -> Self | None:
        """None for a token that natter would not write."""
        try:
            session = cls(*map(from_token, token.split(".t.", 1)))
            return session if session.token == token else None
        except ValueError:
            return None


def check_thread(thread_id: str) -> str:
    """Raises `ValueError` for an ID that is empty or too long."""
    if not 1 <= (size := len(thread_id.encode())) <= MAX_SENDER_BYTES:
        raise ValueError(f"`thread_id` has 1 to {MAX_SENDER_BYTES} bytes, not {size}")
    return thread_id


def partition_of(token: str, partitions: int) -> int:
    """Where the inbox's subject transform puts a sender: NATS hashes with 32-bit FNV-1a."""
    hashed = 0x811C9DC5
    for byte in token.encode():
        hashed = (hashed ^ byte) * 0x01000193 & 0xFFFFFFFF
    return hashed % partitions


def subject_of_topic(topic: str) -> str:
    """The subject that NATS makes of an MQTT topic."""
    return ".".join(level.replace(".", "//") or "/" for level in topic.split("/"))


def is_publishable(subject: str) -> bool:
    return len(subject.encode()) <= 1024 and bool(_LITERAL_SUBJECT.fullmatch(subject))


def is_allowed(subject: str, patterns: list[str]) -> bool:
    """Whether this is a subject one can publish to, and matches a NATS wildcard pattern."""
    return is_publishable(subject) and any(_matches(subject.split("."), pattern.split(".")) for pattern in patterns)


def _matches(tokens: list[str], pattern: list[str]) -> bool:
    fits = len(tokens) >= len(pattern) if pattern[-1] == ">" else len(tokens) == len(pattern)
    return fits and all(wanted in (token, "*", ">") for token, wanted in zip(tokens, pattern, strict=False))


class Names:
    """Everything that is named after the prefix."""

    def __init__(self, prefix: str = "natter") -> None:
        self.prefix = prefix
        stem = prefix.upper().replace(".", "_")
        self.inbox_stream = f"{stem}_INBOX"
        self.journal_stream = f"{stem}_JOURNAL"
        self.snapshot_stream = f"{stem}_SNAPSHOTS"
        self.outbox_stream = f"{stem}_OUTBOX"
        self.dead_stream = f"{stem}_DEAD"
        self.index_stream = f"{stem}_INDEX"
        self.files_bucket = f"{stem}_FILES"
        self.members_bucket = f"{stem}_MEMBERS"
        # Neither matches a sender's journal or its parts, so listings and retention pass over them.
        self.reserve = f"{prefix}.journal.storage.reserve"
        self.reserve_mark = f"{prefix}.journal.storage.reserved"

    def chat(self, token: str) -> str:
        return f"{self.prefix}.chat.{token}"

    def control(self, token: str) -> str:
        return f"{self.prefix}.control.{token}"

    def direct(self, channel: str, token: str) -> str:
        """Past the inbox. `channel` is `chat` or `control`, and gives the rights of that subject."""
        return f"{self.prefix}.direct.{channel}.{token}"

    def presence(self, replica: str) -> str:
        return f"{self.prefix}.presence.{replica}"

    def reply(self, token: str) -> str:
        return f"{self.prefix}.reply.{token}"

    def event(self, token: str, event_type: str) -> str:
        return f"{self.prefix}.event.{token}.{event_type}"

    def delta(self, token: str) -> str:
        return f"{self.prefix}.delta.{token}"

    def dead(self, token: str | None = None) -> str:
        return f"{self.prefix}.dead.{token}" if token else f"{self.prefix}.dead"

    def api(self, verb: str, token: str) -> str:
        return f"{self.prefix}.api.{verb}.{token}"

    def journal(self, token: str) -> str:
        return f"{self.prefix}.journal.{token}"

    def journal_part(self, token: str) -> str:
        return f"{self.prefix}.journal.{token}.part"

    def memories(self, token: str) -> str:
        """It matches no pattern of sessions or their parts, in any version."""
        return f"{self.prefix}.journal.{token}.memory"

    def snapshot(self, token: str) -> str:
        return f"{self.prefix}.snapshot.{token.replace('.t.', '~')}"

    def index(self, *tokens: object) -> str:
        return ".".join(map(str, (self.prefix, "index", *tokens)))

    def flag(self, kind: str, tokens: str) -> str:
        """`tokens` is `sender.thread`. The sender's group comes first, so that one group is a sample of a list."""
        sender = tokens.partition(".")[0]
        return self.index("flag", kind, "*" if sender == "*" else partition_of(sender, _FLAG_GROUPS), tokens)

    def partition(self, number: int) -> str:
        return f"{self.prefix}.in.{number}.>"
