"""The `natter serve` process that `natter demo` and `natter dev` run."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import httpx

from natter.agent.errors import ConfigError, NatterError
from natter.testing.nats_server import free_port

_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 10
_POLL_S = 0.05


class ReplicaProcess:
    """`start` and `kill` may alternate."""

    def __init__(self, flags: list[str], log: Path, environment: Mapping[str, str], cwd: Path | None = None) -> None:
        self.log, self._flags, self._cwd = log, flags, cwd
        self._listen = f"127.0.0.1:{free_port()}"
        self._environment = {**environment, "NATTER_HTTP__LISTEN": self._listen}
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        """None unless it is running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    async def start(self) -> None:
        """Returns once it takes work."""
        with self.log.open("ab") as output:
            self._process = subprocess.Popen(
                # With -P, as under the `natter` command, a file in the working directory shadows no module.
                [sys.executable, "-P", "-m", "natter", "serve", *self._flags],
                cwd=self._cwd,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        await self._wait_until_ready()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def stop(self) -> None:
        """Lets it hand its partitions back, so that the next start need not wait for their leases to expire."""
        if self._process:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT_S)
        self.kill()

    async def watch(self) -> NoReturn:
        """Raises when the process ends."""
        while self.pid:
            await asyncio.sleep(_POLL_S)
        raise NatterError(f"the service has ended; its log is {self.log}")

    async def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:  # plain HTTP: skip loading certificates
            while self.pid and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(f"http://{self._listen}/readyz")).is_success:
                        return
                await asyncio.sleep(_POLL_S)
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("natter: ")
        raise ConfigError(f"the service did not start: {last_line or 'it is not ready in time'}")


async def offer_crashes(replica: ReplicaProcess) -> NoReturn:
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
