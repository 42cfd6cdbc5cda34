"""The context and settings at a leaf, and their size in tokens: a fold over the path that leads to it."""

import functools
from collections.abc import Iterable
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.messages import (
    PAGE_CHARS,
    PERSON,
    AssistantMessage,
    Content,
    CustomMessage,
    File,
    Image,
    Message,
    Text,
    ToolCall,
    ToolMessage,
    files_as_text,
    text_of,
)
from natter.agent.model import ThinkingLevel
from natter.agent.tool import LIST_TOOLS, Tool
from natter.session.entries import (
    FOUND_TOOLS,
    WITHHELD,
    ActiveToolsChange,
    AgentChange,
    BranchSummary,
    Compaction,
    Custom,
    CustomMessageEntry,
    Entry,
    MessageEntry,
    ModelChange,
    ThinkingLevelChange,
    Withheld,
)
from natter.session.images import stored_size

_COMPACTION_INTRO = "The conversation so far was shortened to this summary. Carry on from it."
_BRANCH_INTRO = "The conversation went down another path and came back. This is what happened there."
_RESULT_WITHHELD = Text("[The call finished, but the model's provider refused its result.]")
_IMAGE_WITHHELD = Text("[An image was here. The model's provider refused it.]")
_SLACK_TOKENS = 250  # a short request is mostly the provider's framing, and says little about the text
_MAX_SCALE = 3.0
_PER_MESSAGE = 4
_PER_IMAGE = 1000
_PER_PDF_PAGE = 2000  # its text, and a picture of it
_MAX_LONG_FILES = 50


class Branch(Struct):
    """`entry_ids` runs parallel to `messages`. With a `summary`, the first message is that summary."""

    messages: list[Message] = []
    entry_ids: list[str] = []
    summary: str | None = None
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    active_tools: list[str] | None = None
    tools_listed: bool = False
    refused_last: bool = False
    """The provider refused the latest request's content."""
    size_bytes: int = 0
    estimated_tokens: int = 0
    reported_tokens: int = 0
    """The provider's last count of the whole request, plus an estimate for what came since; or 0."""
    last_count: tuple[int, int] = (0, 0)
    """The provider's count of the latest request, and the estimate for its messages."""
    stored_image_bytes: int = 0
    """The size of the images that the messages only refer to."""
    agent: str | None = None
    found_tools: list[str] = []
    has_files: bool = False
    long_files: dict[str, File] = {}
    """By their IDs, the newest last. They can still be read after a compaction."""

    @classmethod
    def along(cls, path: Iterable[Entry]) -> Self:
        branch = cls()
        for entry in path:
            branch.apply(entry)
        return branch

    def tokens(self, fixed: int) -> int:
        """The size of a request whose system prompt and tools take `fixed` tokens."""
        # A server that truncates silently reports too little, so the estimate is a floor.
        return max(self.reported_tokens, int((self.estimated_tokens + fixed) * self.scale(fixed)))

    def scale(self, fixed: int) -> float:
        """How many of the provider's tokens make an estimated one, for this sender's text."""
        reported, estimated = self.last_count
        return min(max(1.0, (reported + _SLACK_TOKENS) / (estimated + fixed + _SLACK_TOKENS)), _MAX_SCALE)

    def entry_id_of(self, message: Message) -> str | None:
        pairs = zip(reversed(self.entry_ids), reversed(self.messages), strict=True)
        return next((entry_id for entry_id, one in pairs if one is message), None)

    def apply(self, entry: Entry) -> None:
        if message := message_in(entry):
            self._add(entry.id, message)
            return
        match entry:
            case ModelChange():
                self.model = entry.model
            case ThinkingLevelChange():
                self.thinking_level = entry.thinking_level
            case ActiveToolsChange():
                self.active_tools = entry.tools
            case AgentChange():
                self.agent = entry.agent
            case Compaction():
                self._compact(entry)
            case Custom(data=[*names]) if entry.custom_type == FOUND_TOOLS:
                self.found_tools = list(dict.fromkeys(map(str, names)))
            case Custom() if entry.custom_type == WITHHELD:
                self._withhold(msgspec.convert(entry.data, Withheld))

    def _add(self, entry_id: str, message: Message) -> None:
        if isinstance(message, AssistantMessage):
            self._drop_empty_answer()
            message = self._joined_to_last(message) if message.api == PERSON else message
            self.refused_last &= message.stop_reason == "content_filter"
        elif len(message.content) != 1 or type(message.content[0]) is not Text:
            self.stored_image_bytes += stored_size([message])
            self._note_files(message.content)
        tokens = message_tokens(message)
        self.messages.append(message)
        self.entry_ids.append(entry_id)
        self.size_bytes += len(msgspec.json.encode(message))
        self.estimated_tokens += tokens
        if isinstance(message, AssistantMessage) and message.usage.input_tokens:
            self.reported_tokens = message.usage.total_tokens
            self.last_count = (message.usage.input_tokens, self.estimated_tokens - tokens)
        elif self.reported_tokens:
            self.reported_tokens += tokens
        if isinstance(message, ToolMessage) and message.tool_name == LIST_TOOLS:
            self.tools_listed = True

    def _note_files(self, content: Iterable[Content]) -> None:
        for file in (part for part in content if isinstance(part, File)):
            self.has_files = True
            if file.is_long:
                self.long_files.pop(file.id, None)
                self.long_files[file.id] = replace(file, text="") if file._page_count else file
            if len(self.long_files) > _MAX_LONG_FILES:
                del self.long_files[next(iter(self.long_files))]

    def _drop_empty_answer(self) -> None:
        """The model was asked again. Many servers refuse two of its messages in a row."""
        if self.messages and isinstance(last := self.messages[-1], AssistantMessage) and last.is_empty:
            self._pop()

    def _joined_to_last(self, message: AssistantMessage) -> AssistantMessage:
        """For the same reason, what a person adds to an answer becomes part of it."""
        if not (self.messages and isinstance(self.messages[-1], AssistantMessage)):
            return message
        return replace(message, content=[Text(f"{text_of(self._pop().content)}\n\n{text_of(message.content)}")])

    def _pop(self) -> Message:
        last, _ = self.messages.pop(), self.entry_ids.pop()
        self.size_bytes -= len(msgspec.json.encode(last))
        self.estimated_tokens -= message_tokens(last)
        return last

    def _compact(self, entry: Compaction) -> None:
        ids = self.entry_ids
        start = ids.index(entry.first_kept_id) if entry.first_kept_id in ids else len(ids)
        self.summary = entry.summary
        head = (entry.id, summary_message(entry.summary))
        self._replace([head, *zip(ids[start:], self.messages[start:], strict=True)])

    def _withhold(self, withheld: Withheld) -> None:
        if self.entry_ids and self.entry_ids[0] in withheld.entry_ids:
            self.summary = None
        kept: list[tuple[str, Message]] = []
        in_withheld_answer = False
        for entry_id, message in zip(self.entry_ids, self.messages, strict=True):
            if not isinstance(message, ToolMessage):
                in_withheld_answer = entry_id in withheld.answer_ids
            if in_withheld_answer:
                continue
            if entry_id not in withheld.entry_ids:
                kept.append((entry_id, _without_images(message) if withheld.images else message))
            elif isinstance(message, ToolMessage):
                kept.append((entry_id, replace(message, content=[_RESULT_WITHHELD])))
        self._replace(kept)
        self.refused_last = True

    def _replace(self, context: list[tuple[str, Message]]) -> None:
        refused_last, last_count = self.refused_last, self.last_count
        self.messages, self.entry_ids = [], []
        self.size_bytes = self.estimated_tokens = self.stored_image_bytes = 0
        for entry_id, message in context:
            self._add(entry_id, message)
        self.reported_tokens, self.refused_last, self.last_count = 0, refused_last, last_count


def message_in(entry: Entry) -> Message | None:
    """What the entry adds to the context."""
    match entry:
        case MessageEntry():
            return entry.message
        case CustomMessageEntry():
            return CustomMessage(entry.custom_type, entry.content, entry.details)
        case BranchSummary():
            return CustomMessage("branch_summary", [_framed(_BRANCH_INTRO, entry.summary)])
    return None


def summary_message(summary: str) -> CustomMessage:
    return CustomMessage("compaction", [_framed(_COMPACTION_INTRO, summary)])


def _framed(intro: str, summary: str) -> Text:
    return Text(f"{intro}\n<summary>\n{summary}\n</summary>")


def _without_images(message: Message) -> Message:
    """A PDF stays as its text."""
    if isinstance(message, AssistantMessage) or all(isinstance(part, Text) for part in message.content):
        return message
    content = [_IMAGE_WITHHELD if isinstance(part, Image) else part for part in files_as_text(message.content)]
    return replace(message, content=content)


def text_tokens(text: str) -> int:
    # Other scripts take far more tokens a character than English does.
    return (len(text) + 3) // 4 if text.isascii() else (len(text.encode()) + 2) // 3


def message_tokens(message: Message) -> int:
    tokens = _PER_MESSAGE
    for part in message.content:
        if isinstance(part, Image):
            tokens += _PER_IMAGE
        elif isinstance(part, File):
            tokens += part.pdf_pages * _PER_PDF_PAGE or text_tokens(part.text[:PAGE_CHARS])
        elif isinstance(part, ToolCall):
            tokens += 2 * _PER_MESSAGE + (len(part.name) + len(msgspec.json.encode(part.arguments))) // 3
        else:
            tokens += text_tokens(part.text)
    return tokens


@functools.lru_cache(maxsize=32)
def fixed_tokens(system_prompt: str, tools: tuple[Tool, ...]) -> int:
    """The part of a request that no compaction can shrink."""
    described = [(tool.name, tool.description, tool.parameters) for tool in tools]
    return text_tokens(system_prompt) + len(msgspec.json.encode(described)) // 4 + 12 * len(tools)
