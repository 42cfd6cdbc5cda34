"""Installs the peers into the user's cache when they are first needed, and runs them on the standard turn."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests import programs
from tests.programs import node, npm, output_of

HERE = Path(__file__).parent
CACHE = programs.CACHE / "bench"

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
    python, package = python_with(name, "uvloop", *PYTHON_PEERS[name]), PYTHON_PEERS[name][0].partition("[")[0]
    return [python, HERE / "peers" / "python.py", name], package_version(python, package)


@functools.cache
def _pi():
    return node_peer("pi.mjs", f"@earendil-works/{PI}")


def python_with(name, *packages):
    """The interpreter of an environment of that name."""
    home = CACHE / name.lower().replace(" ", "-")
    python = home / "bin" / "python"
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages], check=True
        )
        (home / "installed").touch()
    return python


def package_version(python, package):
    return output_of(python, "-c", f"import importlib.metadata as m; print(m.version({package!r}))")


def node_peer(script, package):
    """The command that runs a script of `peers`, and the package's version."""
    home = CACHE / Path(script).stem
    manifest = home / "node_modules" / package / "package.json"
    if not manifest.exists():
        npm(home, "install", package)
    for name in (script, "pi-model.mjs"):  # Node.js looks for packages beside the script
        shutil.copy(HERE / "peers" / name, home)
    version = json.loads(manifest.read_text())["version"]
    return [node(), home / script], f"{version} on Node.js {output_of(node(), '--version')[1:]}"
