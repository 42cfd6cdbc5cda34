"""Runs a sync tool in a process of its own, where it cannot hold the event loop's interpreter lock."""

import asyncio
import contextlib
import importlib
import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from natter.agent.callbacks import Callback
from natter.agent.errors import ToolError
from natter.agent.text import describe
from natter.tools.returned import drain

# In its module a decorated function's name stands for the tool, so pickle cannot find the function.
_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


class Subprocess:
    """Starts a process for each call, so that a timeout or an abort can end it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        if is_async or not inspect.isfunction(function) or not function.__qualname__.isidentifier():
            raise TypeError("process=True needs a sync function at the top level of a module")
        if any("ToolContext" in str(one.annotation) for one in inspect.signature(function).parameters.values()):
            raise TypeError("a ToolContext cannot be passed to another process")
        self._name = function.__module__, function.__qualname__
        _FUNCTIONS[self._name] = function
        self._slots = asyncio.Semaphore(os.cpu_count() or 1)

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the function returns. Raises `ToolError` if it raises or its process dies."""
        async with self._slots:
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=_work, args=(self._name, theirs), daemon=True)
            with theirs:
                process.start()
            try:
                value, failure = await Callback(_exchange)(ours, args, kwargs)
            except (EOFError, ConnectionError):
                raise ToolError("The tool's process ended without a result.") from None
            finally:
                process.kill()
                threading.Thread(target=process.join, daemon=True).start()  # or it would stay as a zombie
        if failure is not None:
            raise ToolError(failure)
        return value


def _exchange(pipe: Connection, *arguments: Any) -> Any:
    with pipe:
        pipe.send(arguments)
        return pipe.recv()


def _work(name: tuple[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent drains
    with contextlib.suppress(AttributeError, OSError):
        os.nice(10)
    try:
        args, kwargs = pipe.recv()
        value = _FUNCTIONS[importlib.import_module(name[0]).__name__, name[1]](*args, **kwargs)
        pipe.send((drain(value) if isinstance(value, Iterator) else value, None))
    except Exception as error:
        pipe.send((None, str(error) if isinstance(error, ToolError) else describe(error)))
