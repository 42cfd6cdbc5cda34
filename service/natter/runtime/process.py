"""Runs a replica or a gateway as a process: the event loop, signals and limits."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Coroutine

from natter.runtime.config import Config, LogSettings
from natter.runtime.observability.logs import configure_logging
from natter.runtime.service import Service


def serve(config: Config) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    # After each system call the event loop waits this long for a tool's thread that computes; by default 5 ms.
    sys.setswitchinterval(0.000001)
    run(_serve(config), config.log)


def run(main: Coroutine[None, None, None], log: LogSettings) -> None:
    configure_logging(log)
    _allow_many_connections()
    with asyncio.Runner(loop_factory=_loop_factory()) as runner:
        runner.run(main)


async def _serve(config: Config) -> None:
    service = Service(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, service.stop)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, service.reload)
    # A turn makes many short-lived objects and few cycles; by default the collector would keep walking all sessions.
    # A full collection still has to come before the sessions of lost partitions add up to much memory.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    await service.run()


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop
    return uvloop.new_event_loop


def _allow_many_connections() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))
