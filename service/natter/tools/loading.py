"""Finds the Python tools that the configuration names."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from natter.agent.callbacks import import_object
from natter.agent.errors import ConfigError
from natter.agent.text import describe
from natter.agent.tool import Tool
from natter.tools.python import as_tool
from natter.tools.settings import ToolSettings


def load_tools(settings: ToolSettings) -> list[Tool]:
    """The tools of `python`, then those of `folders`, each once."""
    tools = [tool for path in settings.python for tool in _from_import_path(path)]
    tools += [tool for folder in settings.folders for tool in _from_folder(Path(folder).expanduser())]
    return list(dict.fromkeys(tools))


def _from_import_path(path: str) -> list[Tool]:
    found = import_object(path, "tools.python")
    try:
        tools = _tools_in(found)
    except TypeError as error:
        raise ConfigError(f"tools.python: {path!r}: {error}") from error
    if not tools:
        raise ConfigError(f"tools.python: {path!r} has no tool; decorate a function with @tool")
    return tools


def _from_folder(folder: Path) -> list[Tool]:
    if not folder.is_dir():
        raise ConfigError(f"tools.folders: {folder} is not a folder")
    package = _as_package(folder.resolve())
    tools = []
    for file in sorted(folder.glob("[!_.]*.py")):
        try:
            tools += _tools_in(importlib.import_module(f"{package}.{file.stem}"))
        except (Exception, SystemExit) as error:
            raise ConfigError(f"tools.folders: cannot load {file}: {describe(error)}") from error
    return tools


def _as_package(folder: Path) -> str:
    """As a package of its own, the folder's files can import each other and shadow nothing."""
    name = f"natter_tools_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    importlib.invalidate_caches()
    return name


def _tools_in(found: Any) -> list[Tool]:
    if isinstance(found, ModuleType):
        return [value for name, value in vars(found).items() if isinstance(value, Tool) and not name.startswith("_")]
    return [as_tool(item) for item in found] if isinstance(found, list | tuple) else [as_tool(found)]
