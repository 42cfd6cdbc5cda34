"""The demo's `natter serve` process."""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import httpx

from natter.agent.errors import ConfigError

_START_TIMEOUT_S = 60


class Replica:
    """`start` and `kill` may alternate."""

    def __init__(self, config: Path, listen: str, log: Path, environment: Mapping[str, str]) -> None:
        self._config, self._listen, self._log, self._environment = config, listen, log, environment
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        """None unless it is running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    async def start(self) -> None:
        """Returns once it takes work."""
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "natter", "serve", "--config", str(self._config)],
                cwd=self._config.parent,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        await self._wait_until_ready()

    def kill(self) -> None:
        """There is nothing to drain for: the data goes with the demo's folder."""
        if self._process:
            self._process.kill()
            self._process.wait()

    async def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:  # plain HTTP: skip loading certificates
            while self.pid and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(f"http://{self._listen}/readyz")).is_success:
                        return
                await asyncio.sleep(0.05)
        last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("natter: ")
        raise ConfigError(f"the service did not start: {last_words or 'it is not ready in time'}")
