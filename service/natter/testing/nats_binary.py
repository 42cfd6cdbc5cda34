"""Finds a nats-server program."""

import os
import shutil

from natter.agent.errors import ConfigError


def find_nats_server() -> str:
    if path := os.environ.get("NATS_SERVER") or shutil.which("nats-server"):
        return path
    raise ConfigError("no nats-server found: put one on PATH or name it in NATS_SERVER")
