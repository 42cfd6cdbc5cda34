"""Guesses sizes in tokens, where the provider has not reported them yet."""

import functools

import msgspec

from natter.agent.messages import Image, Message, ToolCall
from natter.agent.tool import Tool

_PER_MESSAGE = 4
_PER_IMAGE = 1000


def text_tokens(text: str) -> int:
    # Other scripts take far more tokens a character than English does.
    return (len(text) + 3) // 4 if text.isascii() else (len(text.encode()) + 2) // 3


def message_tokens(message: Message) -> int:
    tokens = _PER_MESSAGE
    for part in message.content:
        if isinstance(part, Image):
            tokens += _PER_IMAGE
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
