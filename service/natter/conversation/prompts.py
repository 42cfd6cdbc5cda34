"""What is journaled of a model's request. An agent's prompt and tools are only named, by their version."""

import functools
import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.model import ThinkingLevel
from natter.agent.tool import Tool
from natter.session.entries import RequestInfo


class ToolDefinition(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class Prompt(Struct, frozen=True):
    """It is the operator's, and holds nothing of a sender: not even which of the tools they have chosen."""

    system_prompt: str
    tools: list[ToolDefinition]


@functools.lru_cache(maxsize=256)
def describe_request(
    system_prompt: str,
    own_tools: tuple[Tool, ...],
    offered: tuple[Tool, ...],
    agent: str,
    thinking_level: ThinkingLevel | None,
    changed: tuple[str, ...],
    memories: bool,
) -> tuple[RequestInfo, Prompt]:
    """Cached, so that a turn pays for a look-up alone."""
    version, prompt = _versioned(system_prompt, own_tools)
    own, given = set(own_tools), set(offered)
    names = None if given >= own else tuple(tool.name for tool in offered if tool in own)
    others = tuple(tool.name for tool in offered if tool not in own)
    return RequestInfo(version, agent, "", thinking_level, names, others, changed, memories), prompt


@functools.lru_cache(maxsize=64)
def _versioned(system_prompt: str, tools: tuple[Tool, ...]) -> tuple[str, Prompt]:
    prompt = Prompt(system_prompt, [ToolDefinition(tool.name, tool.description, tool.parameters) for tool in tools])
    return hashlib.blake2b(msgspec.json.encode(prompt), digest_size=8).hexdigest(), prompt
