"""A private nats-server on loopback: a process or, with the `docker` extra, the official image."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Self

from natter.agent.errors import ConfigError
from natter.testing.nats_binary import debian_nats_server, installed_nats_server

_IMAGE = "nats:2"
_LISTEN = re.compile(r"""\b(listen\s*[:=]?\s*["']?)127\.0\.0\.1:(\d+)""")


def free_port(wanted: int = 0) -> int:
    """Any free port on loopback, or the wanted one if it is free."""
    try:
        with socket.create_server(("127.0.0.1", wanted)) as probe:
            if not wanted:
                # This leaves it in TIME_WAIT: for a minute, only a server that asks for it by number gets it.
                with socket.create_connection(probe.getsockname()):
                    probe.accept()[0].close()
            return int(probe.getsockname()[1])
    except OSError as error:
        raise ConfigError(f"cannot listen on port {wanted}: {os.strerror(error.errno or 0)}") from None


class NatsServer:
    """A server with JetStream in a temporary folder. `config` is added to its configuration file.

    `kill` and `start` may alternate: the port and the stored data stay until `close`.
    With a `folder`, the data is stored there and outlasts `close`. By default the `port` is any free one.
    Without a `binary` it is the one in `NATS_SERVER` or on PATH, else the official image where Docker runs
    (`process` is then None), else Debian's. A `detached` server does not get the terminal's Ctrl-C.
    """

    def __init__(
        self,
        *,
        config: str = "",
        jetstream: bool = True,
        binary: str | None = None,
        detached: bool = False,
        folder: Path | str | None = None,
        port: int = 0,
    ) -> None:
        self.port = free_port(port)
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder = Path(folder or tempfile.mkdtemp(prefix="natter-nats-")).absolute()
        self._lock = _lock(self.folder) if folder else None
        self.process: subprocess.Popen[bytes] | None = None
        self._binary = binary
        self._detached = detached
        self._kill_container: Callable[[], None] | None = None
        store = f"jetstream {{ store_dir: {json.dumps(str(self.folder), ensure_ascii=False)} }}" if jetstream else ""
        (self.folder / "nats.conf").write_text(f"listen: 127.0.0.1:{self.port}\n{store}\n{config}\n", "utf-8")

    def start(self) -> None:
        """Starts the server, and returns once it takes connections."""
        self._binary = self._binary or installed_nats_server()
        if not self._binary and docker_runs():
            self._kill_container = start_container(self.folder / "nats.conf")
        else:
            self._binary = self._binary or debian_nats_server()
            self._start_process(self._binary)

    def kill(self) -> None:
        """Ends the server as a crash would. Its data stays, for the next `start`."""
        if self.process:
            self.process.kill()
            self.process.wait()
        if self._kill_container:
            self._kill_container()
            self._kill_container = None

    def close(self) -> None:
        """Ends the server, and removes its data unless a `folder` was given."""
        if self._lock and self.process:
            self.process.terminate()  # so that it writes out what it still holds in memory
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.kill()
        if self._lock:
            self._lock.close()
        else:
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
        with log.open("ab" if self.process else "wb") as output:
            # The server inherits the lock, which then holds even if this process is killed and the server is not.
            self.process = subprocess.Popen(
                command, stdin=self._lock, stdout=output, stderr=output, start_new_session=self._detached
            )
        if self._lock:
            Path(self._lock.name).write_text(f" (process {self.process.pid}, at {self.url})")
        deadline = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
                return
            except OSError:
                time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"nats-server did not start: {log.read_text()[-1000:]}")


def _lock(folder: Path) -> BinaryIO:
    """Two servers on one store would damage it. The lock file says which server has it."""
    import fcntl  # not on Windows

    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise ConfigError(f"{folder} is in use by another nats-server{Path(lock.name).read_text()}") from None
    lock.truncate(0)
    return lock


def docker_runs() -> bool:
    try:
        from testcontainers.core.docker_client import DockerClient

        with contextlib.closing(DockerClient(timeout=5).client) as engine:
            return bool(engine.ping())
    except Exception:  # no extra, no engine, no permission: each has exceptions of its own
        return False


def start_container(config: Path) -> Callable[[], None]:
    """Runs a server on this configuration, and returns the function that kills it.

    The file's folder has the same path inside, and each `listen: 127.0.0.1:PORT` is published on the host's loopback.
    """
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    text, inner_config = config.read_text(), config.with_name("container.conf")
    inner_config.write_text(_LISTEN.sub(r"\g<1>0.0.0.0:\2", text))
    container = DockerContainer(_IMAGE).with_command(["-c", str(inner_config)])
    container.with_volume_mapping(config.parent, str(config.parent), "rw")
    if hasattr(os, "getuid"):
        container.with_kwargs(user=os.getuid())  # so that the stored data can be removed afterwards
    for _, port in _LISTEN.findall(text):
        # `with_bind_ports` takes no address, and would publish on all of them.
        container.ports[port] = ("127.0.0.1", int(port))  # type: ignore[assignment]
    try:
        container.waiting_for(LogMessageWaitStrategy("Server is ready")).start()
    except BaseException:
        container.stop()
        raise
    return container.stop
