"""The official nats-server image, through testcontainers. Needs the `docker` extra."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

_IMAGE = "nats:2"
_LISTEN = re.compile(r"""\b(listen\s*[:=]?\s*["']?)127\.0\.0\.1:(\d+)""")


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
