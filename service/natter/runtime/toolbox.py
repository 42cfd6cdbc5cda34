"""Builds the catalogue and the hooks that a configuration names."""

import sys
from collections.abc import Iterable
from pathlib import Path

from natter.agent.callbacks import import_object
from natter.agent.hooks import HookChain
from natter.agent.tool import Tool
from natter.bus.connection import Connection
from natter.mcp.client import McpServer
from natter.runtime.config import Config
from natter.tools.catalogue import Catalogue
from natter.tools.loading import load_tools
from natter.tools.workspace.loading import load_workspace


def build_catalogue(config: Config, connection: Connection, tools: Iterable[Tool] = ()) -> Catalogue:
    if config.tools.python:
        _import_from_working_directory()
    servers = [McpServer(connection, settings) for settings in config.mcp]
    workspace = load_workspace(config.workspace, config.tools.max_result_chars)
    return Catalogue(config.tools, [*load_tools(config.tools), *tools], servers, workspace=workspace)


def build_hooks(config: Config, hooks: Iterable[object] = ()) -> HookChain:
    if config.agent.hooks:
        _import_from_working_directory()
    named = [import_object(path, "agent.hooks") for path in config.agent.hooks]
    return HookChain([*named, *hooks], config.agent.hook_timeout_s)


def _import_from_working_directory() -> None:
    """Last on the path, so that a file there cannot shadow an installed package."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
