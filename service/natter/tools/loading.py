"""Finds the Python tools that the configuration names."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import structlog

from natter.agent.callbacks import import_object
from natter.agent.errors import ConfigError
from natter.agent.text import describe
from natter.agent.tool import Tool
from natter.tools.python import MethodTool, tools_of
from natter.tools.settings import ToolSettings

log = structlog.get_logger()

_NAME_AN_INSTANCE = "name an instance of its class in tools.python, as module:name"


def load_tools(settings: ToolSettings) -> list[Tool]:
    """The tools of `python`, then those of `folders`, each once."""
    modules: list[ModuleType] = []
    tools = [tool for path in settings.python for tool in _from_import_path(path, modules)]
    tools += [tool for folder in settings.folders for tool in _from_folder(Path(folder).expanduser(), modules)]
    for module in modules:
        for method in _unbound_methods(module):
            log.warning("tool_left_out", tool_name=method.name, error=f"it is a method; {_NAME_AN_INSTANCE}")
    return list(dict.fromkeys(tools))


def _from_import_path(path: str, modules: list[ModuleType]) -> list[Tool]:
    found = import_object(path, "tools.python")
    try:
        tools = _tools_in(found)
    except TypeError as error:
        raise ConfigError(f"tools.python: {path!r}: {error}") from error
    if not tools:
        raise ConfigError(
            f"tools.python: {path!r} has no tool; decorate a function with @tool, or for a method, {_NAME_AN_INSTANCE}"
        )
    if isinstance(found, ModuleType):
        modules.append(found)
    return tools


def _from_folder(folder: Path, modules: list[ModuleType]) -> list[Tool]:
    if not folder.is_dir():
        raise ConfigError(f"tools.folders: {folder} is not a folder")
    package = _as_package(folder.resolve())
    tools = []
    for file in sorted(folder.glob("[!_.]*.py")):
        try:
            modules.append(importlib.import_module(f"{package}.{file.stem}"))
            tools += _tools_in(modules[-1])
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
        found = [value for name, value in vars(found).items() if isinstance(value, Tool) and not name.startswith("_")]
    return [tool for item in (found if isinstance(found, list | tuple) else [found]) for tool in tools_of(item)]


def _unbound_methods(module: ModuleType) -> list[MethodTool]:
    classes = [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__]
    return [one for kind in classes for one in vars(kind).values() if isinstance(one, MethodTool) and not one.bound]
