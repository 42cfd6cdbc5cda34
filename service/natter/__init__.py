"""Durable LLM agents for many people, on NATS.

The names here, `natter.events` and `natter.testing` are the public API. Each is imported on first use,
so the library loads no NATS and the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from natter.version import __version__ as __version__

if TYPE_CHECKING:
    from natter.agent.errors import AgentError as AgentError
    from natter.agent.errors import BusError as BusError
    from natter.agent.errors import ConfigError as ConfigError
    from natter.agent.errors import NatterError as NatterError
    from natter.agent.errors import NoAnswer as NoAnswer
    from natter.agent.errors import NotSent as NotSent
    from natter.agent.errors import StorageError as StorageError
    from natter.agent.errors import ToolError as ToolError
    from natter.agent.events import Reply as Reply
    from natter.agent.hooks import Ask as Ask
    from natter.agent.hooks import Block as Block
    from natter.agent.hooks import Hooks as Hooks
    from natter.agent.hooks import Request as Request
    from natter.agent.hooks import RunInfo as RunInfo
    from natter.agent.hooks import RunStart as RunStart
    from natter.agent.hooks import SummaryRequest as SummaryRequest
    from natter.agent.hooks import Turn as Turn
    from natter.agent.messages import AssistantMessage as AssistantMessage
    from natter.agent.messages import CustomMessage as CustomMessage
    from natter.agent.messages import File as File
    from natter.agent.messages import Image as Image
    from natter.agent.messages import Reasoning as Reasoning
    from natter.agent.messages import Text as Text
    from natter.agent.messages import ToolCall as ToolCall
    from natter.agent.messages import ToolMessage as ToolMessage
    from natter.agent.messages import Usage as Usage
    from natter.agent.messages import UserMessage as UserMessage
    from natter.agent.model import ModelRequest as ModelRequest
    from natter.agent.tool import Deferred as Deferred
    from natter.agent.tool import Tool as Tool
    from natter.agent.tool import ToolContext as ToolContext
    from natter.agent.tool import ToolResult as ToolResult
    from natter.client.client import Client as Client
    from natter.client.feed import Update as Update
    from natter.library.agent import Agent as Agent
    from natter.library.agent import AgentState as AgentState
    from natter.llm.function import FunctionModel as FunctionModel
    from natter.llm.models import ChatModel as ChatModel
    from natter.session.jsonl import JsonlStore as JsonlStore
    from natter.session.store import MemoryStore as MemoryStore
    from natter.tools.python import tool as tool

_EXPORTS = {
    "agent.errors": "AgentError BusError ConfigError NatterError NoAnswer NotSent StorageError ToolError",
    "agent.hooks": "Ask Block Hooks Request RunInfo RunStart SummaryRequest Turn",
    "agent.messages": "AssistantMessage CustomMessage File Image Reasoning Text ToolCall ToolMessage Usage UserMessage",
    "agent.model": "ModelRequest",
    "agent.events": "Reply",
    "agent.tool": "Deferred Tool ToolContext ToolResult",
    "client.client": "Client",
    "client.feed": "Update",
    "library.agent": "Agent AgentState",
    "llm.function": "FunctionModel",
    "llm.models": "ChatModel",
    "session.jsonl": "JsonlStore",
    "session.store": "MemoryStore",
    "tools.python": "tool",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # type checkers would take a module `__getattr__` to mean that every name exists
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'natter' has no attribute {name!r}")
        return getattr(importlib.import_module(f"natter.{_MODULES[name]}"), name)
