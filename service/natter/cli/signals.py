"""Runs a command's coroutine so that a signal ends it with its clean-up done."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_ENDING = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run_until_signalled(job: Coroutine[Any, Any, T]) -> T | signal.Signals:
    """The job's result, or the signal that cancelled it. Later signals do not interrupt the clean-up."""
    received: list[signal.Signals] = []

    async def run() -> T | signal.Signals:
        task, loop = asyncio.create_task(job), asyncio.get_running_loop()

        def cancel(number: int, _: object) -> None:
            received.append(signal.Signals(number))
            if len(received) == 1:
                loop.call_soon_threadsafe(task.cancel)

        for number in _ENDING:
            signal.signal(number, cancel)
        try:
            return await task
        except (asyncio.CancelledError, OSError):  # after a hang-up, writing to the terminal fails
            if not received:
                raise
            return received[0]
        finally:
            for number in _ENDING:
                signal.signal(number, signal.SIG_IGN)

    return asyncio.run(run())
