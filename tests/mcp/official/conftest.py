import os
import shutil
import subprocess
from pathlib import Path

import pytest

PINS = ["@modelcontextprotocol/conformance@0.2.0-alpha.12", "@modelcontextprotocol/server-everything@2026.8.31"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "natter"


def find_node():
    """The conformance suite needs Node.js 22."""
    own = CACHE / "node" / "bin" / "node"
    for node in filter(None, [shutil.which("node"), shutil.which(own)]):
        if int(subprocess.check_output([node, "--version"], text=True)[1:].partition(".")[0]) >= 22:
            return Path(node)
    if not shutil.which("micromamba"):
        pytest.fail("these tests need Node.js 22 or newer on PATH, or micromamba to install it")
    subprocess.run(["micromamba", "create", "-qy", "-p", CACHE / "node", "-c", "conda-forge", "nodejs=22"], check=True)
    return own


@pytest.fixture(scope="session")
def official():
    """Gives the command that runs one of the official programs, on loopback."""
    node, folder = find_node(), CACHE / "mcp" / "+".join(pin.rpartition("@")[2] for pin in PINS)
    if not (folder / "node_modules" / ".package-lock.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"PATH": f"{node.parent}{os.pathsep}{os.environ['PATH']}"}
        install = ["npm", "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", folder, *PINS]
        subprocess.run(install, check=True, env=environment)
    start = [str(node), "--require", str(Path(__file__).with_name("loopback.cjs"))]
    return lambda program: [*start, str(folder / "node_modules" / ".bin" / program)]
