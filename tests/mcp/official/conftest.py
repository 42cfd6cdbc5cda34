from pathlib import Path

import pytest

from tests.programs import CACHE, node, npm

PINS = ["@modelcontextprotocol/conformance@0.2.0-alpha.12", "@modelcontextprotocol/server-everything@2026.8.31"]


@pytest.fixture(scope="session")
def official():
    """Gives the command that runs one of the official programs, on loopback."""
    folder = CACHE / "mcp" / "+".join(pin.rpartition("@")[2] for pin in PINS)
    if not (folder / "node_modules" / ".package-lock.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        npm(folder, "install", *PINS)
    start = [str(node()), "--require", str(Path(__file__).with_name("loopback.cjs"))]
    return lambda program: [*start, str(folder / "node_modules" / ".bin" / program)]
