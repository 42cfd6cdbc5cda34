"""Lets a person kill the demo's replica and have it started again."""

import asyncio
import os
import signal
from typing import NoReturn

from natter.agent.errors import ConfigError
from natter.demo.replica import Replica

_POLL_S = 0.1


async def offer_crashes(replica: Replica) -> NoReturn:
    """SIGUSR1 starts the next replica. As the demo's own child, it has the same settings and key, and ends with it."""
    wanted = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, wanted.set)
    start_again = f"Start it again:\n  kill -USR1 {os.getpid()}"
    while True:
        if pid := replica.pid:
            print(f"The replica is process {pid}. While an answer streams, kill it from another terminal:")
            print(f"  kill -9 {pid}\n{start_again}", flush=True)
        while replica.pid and not wanted.is_set():
            await asyncio.sleep(_POLL_S)
        replica.kill()
        print(f"\nThe replica is gone, and NATS keeps the conversation. {start_again}", flush=True)
        await wanted.wait()
        print("\nStarting a replica.", flush=True)
        try:
            await replica.start()
        except ConfigError as error:
            replica.kill()
            print(error)
        wanted.clear()
