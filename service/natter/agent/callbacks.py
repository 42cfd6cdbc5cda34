"""Loads and calls users' functions, sync or async, without letting them block the event loop."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import inspect
import pkgutil
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from natter.agent.errors import ConfigError, TimedOut
from natter.agent.text import describe

T = TypeVar("T")

_MAX_THREADS = 64
_THREADS_AT_ONCE = 4
_LOOK_S = 0.02
_BUSY_SHARE = 0.1  # of a core
_CLEAN_UP_S = 0.25


def import_object(path: str, key: str) -> Any:
    """What `package.module` or `package.module:name` names. `key` is the setting it came from."""
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise ConfigError(f"{key}: cannot import {path!r}: {describe(error)}") from error


def underlying(function: Any) -> Any:
    """The function as it was written, beneath partials, decorators, bindings and callable objects."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return underlying(function.func)
    if inspect.ismethod(function):
        return underlying(function.__func__)
    if callable(function) and not isinstance(function, type) and inspect.isfunction(type(function).__call__):
        return inspect.unwrap(type(function).__call__)
    return function


class Callback:
    """A user's function as a coroutine function.

    A sync one runs on a daemon thread. Each callback has its own allowance of threads,
    so one that hangs starves neither the others nor the exit of the process.
    With `may_compute`, threads are added a few at a time, and only while those that run leave the interpreter idle.
    """

    def __init__(self, function: Callable[..., Any], *, may_compute: bool = False) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = 0
        self._at_once = _THREADS_AT_ONCE if may_compute and hasattr(time, "pthread_getcpuclockid") else _MAX_THREADS
        self._clocks: set[int] = set()
        self._is_growing = False
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._lock = threading.Lock()

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._function(*args, **kwargs) if self._is_async else await self._in_thread(args, kwargs)
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:
            raise RuntimeError(f"tried to exit with {error.code!r}") from error
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and not task.cancelling():
                raise RuntimeError("was cancelled from within") from error
            raise

    async def _in_thread(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def job() -> None:
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = context.run(self._function, *args, **kwargs), None
            except BaseException as error:
                outcome = None, error
            with contextlib.suppress(RuntimeError):  # the loop may have closed meanwhile
                loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(outcome))

        with self._lock:
            self._waiting.append(job)
            if self._threads < self._at_once:
                self._add_thread()
            elif self._threads < _MAX_THREADS and not self._is_growing:
                threading.Thread(target=self._grow, daemon=True).start()
                self._is_growing = True
        try:
            result, failure = await done
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._waiting.remove(job)
        if failure:
            raise failure
        return result

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()
        self._threads += 1

    def _grow(self) -> None:
        """More threads that compute would finish no sooner, and each takes turns away from the event loop."""
        before: dict[int, float] = {}
        since, look_s = 0.0, _LOOK_S
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_growing = False
                    return
                now, used = time.monotonic(), {clock: time.clock_gettime(clock) for clock in self._clocks}
                spent = sum(seconds - before.get(clock, 0) for clock, seconds in used.items())
                if since and spent < (now - since) * _BUSY_SHARE:
                    for _ in range(min(self._threads, len(self._waiting), _MAX_THREADS - self._threads)):
                        self._add_thread()
                    look_s = _LOOK_S
                elif since:  # over a longer look, a moment without a core does not pass for idleness
                    look_s = min(2 * look_s, 0.5)
                before, since = used, now
            time.sleep(look_s)

    def _work(self) -> None:
        clocks = {time.pthread_getcpuclockid(threading.get_ident())} if self._at_once < _MAX_THREADS else set()
        while True:
            with self._lock:
                self._clocks |= clocks
                if not self._waiting:
                    self._clocks -= clocks
                    self._threads -= 1
                    return
                job = self._waiting.popleft()
            job()


async def within(seconds: float, work: Coroutine[Any, Any, T]) -> T:
    """Runs work that may ignore cancellation: it is left behind rather than waited for. Raises `TimedOut`."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise TimedOut(f"no result within {seconds:g} s")
        return task.result()
    finally:
        if not task.done():
            task.cancel()
            task.add_done_callback(lambda late: late.cancelled() or late.exception())
            await asyncio.wait([task], timeout=_CLEAN_UP_S)
