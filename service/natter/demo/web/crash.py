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
    start_again = f"  kill -USR1 {os.getpid():<8} # has the demo start it again"
    while True:
        if pid := replica.pid:
            print(f"The replica is process {pid}. While an answer streams, try this in another terminal:")
            print(f"  kill -9 {pid:<11} # kills the replica\n{start_again}", flush=True)
        while replica.pid and not wanted.is_set():
            await asyncio.sleep(_POLL_S)
        replica.kill()
        print(
            f"\nThe replica is gone. NATS keeps the conversation, and what is sent meanwhile.\n{start_again}",
            flush=True,
        )
        await wanted.wait()
        print("\nStarting a replica.", flush=True)
        try:
            await replica.start()
        except ConfigError as error:
            replica.kill()
            print(error)
        wanted.clear()
