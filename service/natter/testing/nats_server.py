"""A private nats-server on loopback."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from natter.testing.nats_binary import debian_nats_server, installed_nats_server
from natter.testing.nats_container import docker_runs, start_container


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


class NatsServer:
    """A server with JetStream in a temporary folder. `config` is added to its configuration file.

    `kill` and `start` may alternate: the port and the stored data stay until `close`.
    Without a `binary` it is the one in `NATS_SERVER` or on PATH, else the official image where Docker runs
    (`process` is then None), else Debian's. A `detached` server does not get the terminal's Ctrl-C.
    """

    def __init__(
        self, *, config: str = "", jetstream: bool = True, binary: str | None = None, detached: bool = False
    ) -> None:
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="natter-nats-"))
        self.process: subprocess.Popen[bytes] | None = None
        self._binary = binary
        self._detached = detached
        self._kill_container: Callable[[], None] | None = None
        store = f"jetstream {{ store_dir: {json.dumps(str(self.folder))} }}" if jetstream else ""
        (self.folder / "nats.conf").write_text(f"listen: 127.0.0.1:{self.port}\n{store}\n{config}\n")

    def start(self) -> None:
        self._binary = self._binary or installed_nats_server()
        if not self._binary and docker_runs():
            self._kill_container = start_container(self.folder / "nats.conf")
        else:
            self._binary = self._binary or debian_nats_server()
            self._start_process(self._binary)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        if self._kill_container:
            self._kill_container()
            self._kill_container = None

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_process(self, binary: str) -> None:
        log = self.folder / "nats.log"
        command = [binary, "-c", str(self.folder / "nats.conf")]
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=self._detached)
        deadline = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
                return
            except OSError:
                time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"nats-server did not start: {log.read_text()[-1000:]}")
