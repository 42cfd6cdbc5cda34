"""A thread's history and waiting calls, read the way a chat shows them."""

import base64
import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec

from natter.agent.messages import (
    NOT_APPROVED,
    PERSON,
    AssistantMessage,
    Content,
    CustomMessage,
    File,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    text_of,
)
from natter.agent.questions import Question
from natter.agent.state import CALL_RESULT
from natter.agent.text import new_id
from natter.client.client import Client
from natter.protocol.responses import PendingApproval, SessionState, WaitingCall
from natter.session.entries import CustomMessageEntry, Entry, MessageEntry

MAX_MESSAGES = 1000
_MAX_BYTES = 16 << 20
_FIRST_PAGE = 32
_REVISION = re.compile(r"~[0-9a-f]{8}\Z")
_QUESTION = re.compile(r"\?\d+\Z")
_HELPERS_CALL = re.compile(r"[0-9a-f]{24}\.")  # a dot alone does not tell: some models put one into their own IDs

Wait = PendingApproval | WaitingCall


class Attachment(NamedTuple):
    url: str
    media_type: str
    filename: str | None = None


class Record(NamedTuple):
    """A stored message. `message_id` is the sender's ID for one of theirs."""

    entry_id: str
    message: Message
    message_id: str | None = None
    parent_id: str | None = None

    @property
    def id(self) -> str:
        """The ID under which the frontend knows it."""
        return frontend_id(self.message_id) if self.message_id else self.entry_id

    @property
    def starts_exchange(self) -> bool:
        if isinstance(self.message, AssistantMessage):
            return self.message.api == PERSON
        return not isinstance(self.message, ToolMessage)


def revised_id(message_id: str) -> str:
    """For a message that is edited or asked again, since its own ID would only fetch the earlier reply."""
    return f"{message_id}~{new_id()[-8:]}"


def frontend_id(message_id: str) -> str:
    return _REVISION.sub("", message_id)


async def newest_first(client: Client, before: str | None = None) -> AsyncGenerator[Record]:
    """Reads ever larger pages, as most callers stop early."""
    limit = _FIRST_PAGE
    while True:
        page = await client.history(before=before, latest=not before, limit=limit)
        for record in reversed(_records(page.entries)):
            yield record
        if not page.has_more:
            return
        before, limit = page.entries[0].id, min(limit * 4, MAX_MESSAGES)


async def read_back(
    client: Client, until: Callable[[Record], bool] | None = None, before: str | None = None
) -> list[Record]:
    """The newest messages, oldest first: back to the first one that `until` accepts, or as many as the bounds allow."""
    records, size = [], 0
    async with contextlib.aclosing(newest_first(client, before)) as older:
        async for record in older:
            records.append(record)
            size += len(msgspec.json.encode(record.message))
            is_full = len(records) >= MAX_MESSAGES or size >= _MAX_BYTES
            if (until and until(record)) or (is_full and record.starts_exchange):
                break
    return records[::-1]


def _records(entries: Iterable[Entry]) -> list[Record]:
    return [
        Record(entry.id, entry.message, entry.message_id, entry.parent_id)
        if isinstance(entry, MessageEntry)
        else Record(entry.id, CustomMessage(entry.custom_type, entry.content, entry.details), None, entry.parent_id)
        for entry in entries
        if isinstance(entry, MessageEntry | CustomMessageEntry)
    ]


def calls_of(record: Record) -> list[ToolCall]:
    return record.message.calls if isinstance(record.message, AssistantMessage) else []


def said_in(message: AssistantMessage) -> dict[str, str]:
    """Its reasoning and its text, under the names that deltas have for them."""
    reasoning = "".join(part.text for part in message.content if isinstance(part, Reasoning))
    return {"reasoning": reasoning, "text": text_of(message.content)}


def result_in(message: Message) -> ToolMessage | None:
    """A call's result, which comes as a custom message if the call was left open."""
    if isinstance(message, CustomMessage) and message.custom_type == CALL_RESULT:
        facts = message.details
        return ToolMessage(facts["call_id"], facts["tool_name"], message.content[1:], facts["is_error"])
    return message if isinstance(message, ToolMessage) else None


def results_in(records: Iterable[Record]) -> dict[str, ToolMessage]:
    return {result.call_id: result for record in records if (result := result_in(record.message))}


def is_denial(result: ToolMessage) -> bool:
    return result.is_error and text_of(result.content).startswith(NOT_APPROVED)


def waits_for_user(state: SessionState) -> dict[str, Wait]:
    """By `prompt_id`. The other calls wait for an operator, a backend or a helper."""
    waits: list[Wait] = [one for one in state.pending_approvals if not one.operator]
    waits += [one for one in state.waiting_calls if one.waits_for in ("client", "input")]
    return {prompt_id(one): one for one in waits}


def prompt_id(wait: Wait) -> str:
    """What the user's answer names. A call may ask one question after another."""
    return f"{wait.call_id}?{question.number}" if (question := question_of(wait)) else wait.call_id


def question_of(wait: Wait) -> Question | None:
    return wait.question if isinstance(wait, WaitingCall) else None


def is_question(prompt_id: str) -> bool:
    return bool(_QUESTION.search(prompt_id))


def is_helpers(prompt_id: str) -> bool:
    return bool(_HELPERS_CALL.match(prompt_id))


def is_aside(prompt_id: str) -> bool:
    """A tool's question or a helper's call, neither of which is a call of the history."""
    return is_question(prompt_id) or is_helpers(prompt_id)


def reached(calls: Sequence[ToolCall], answered: Collection[str], waiting: Collection[str] = ()) -> list[ToolCall]:
    """The calls to show. Frontends hold back the user's answer while a call that they know of is unfinished."""
    current = next((call.id for call in calls if call.id not in answered), None)
    return [call for call in calls if call.id == current or call.id in answered or call.id in waiting]


def part_to_show(part: Content) -> str | Attachment:
    """Of most documents only the text is kept, and the history leaves out what is too large for a NATS message."""
    if isinstance(part, Text):
        return part.text
    filename = part.filename if isinstance(part, File) else None
    if part.url.startswith("data:"):
        return Attachment(part.url, part.url[5 : part.url.find(";")], filename)
    if isinstance(part, File):
        text = base64.b64encode(part.text.encode()).decode()
        return Attachment(f"data:text/plain;base64,{text}", "text/plain", filename)
    return Attachment(part.url, "image/*") if part.url.lower().startswith("http") else "[image]"
