"""A private nats-server on loopback."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from natter.testing.nats_binary import find_nats_server


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


class NatsServer:
    """A server with JetStream in a temporary folder. `config` is added to its configuration file.

    `kill` and `start` may alternate: the port and the stored data stay until `close`.
    """

    def __init__(self, *, config: str = "", jetstream: bool = True, binary: str | None = None) -> None:
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="natter-nats-"))
        self.process: subprocess.Popen[bytes] | None = None
        self._binary = binary
        store = f"jetstream {{ store_dir: {json.dumps(str(self.folder))} }}" if jetstream else ""
        (self.folder / "nats.conf").write_text(f"listen: 127.0.0.1:{self.port}\n{store}\n{config}\n")

    def start(self) -> None:
        log = self.folder / "nats.log"
        command = [self._binary or find_nats_server(), "-c", str(self.folder / "nats.conf")]
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        deadline = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
                return
            except OSError:
                time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"nats-server did not start: {log.read_text()[-1000:]}")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
