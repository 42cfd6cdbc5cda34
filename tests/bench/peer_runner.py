"""Installs the peers into the user's cache when they are first needed, and runs them on the standard turn."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "natter" / "bench"

PI = "pi-agent-core"
PYTHON_PEERS = {
    "Agno": ["agno", "openai"],
    "OpenAI Agents SDK": ["openai-agents"],
    "LangGraph": ["langgraph", "langchain", "langchain-openai"],
    "Pydantic AI": ["pydantic-ai-slim[openai]"],
}


def run_peer(name, model_url, senders, turns):
    """`cpu_ms` and `turn_ms` for one turn, and the peer's `version`."""
    command, version = _pi() if name == PI else _python_peer(name)
    output = subprocess.check_output([*command, model_url, str(senders), str(turns)], timeout=900)
    return json.loads(output.splitlines()[-1]) | {"version": version}


@functools.cache
def _python_peer(name):
    home, packages = CACHE / name.lower().replace(" ", "-"), PYTHON_PEERS[name]
    python = home / "bin" / "python"
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uvloop", *packages], check=True)
        (home / "installed").touch()
    ask = f"import importlib.metadata as m; print(m.version({packages[0].partition('[')[0]!r}))"
    return [python, HERE / "peers" / "python.py", name], _output(python, "-c", ask)


@functools.cache
def _pi():
    node, home, package = _node(), CACHE / "pi", "@earendil-works/pi-agent-core"
    manifest = home / "node_modules" / package / "package.json"
    if not manifest.exists():
        environment = os.environ | {"PATH": f"{node.parent}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(["npm", "install", "--silent", "--prefix", home, package], check=True, env=environment)
    script = shutil.copy(HERE / "peers" / "pi.mjs", home)  # Node.js looks for packages beside the script
    return [node, script], f"{json.loads(manifest.read_text())['version']} on Node.js {_output(node, '--version')[1:]}"


def _node():
    if (found := shutil.which("node")) and int(_output(found, "--version")[1:].split(".")[0]) >= 22:
        return Path(found)
    node = CACHE / "node" / "bin" / "node"
    if not node.exists():
        if not shutil.which("micromamba"):
            sys.exit(f"{PI} needs Node.js 22 or newer on PATH, or micromamba to install it with")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", CACHE / "node", "-c", "conda-forge", "nodejs=22"], check=True
        )
    return node


def _output(*command):
    return subprocess.check_output(command, text=True).strip()
