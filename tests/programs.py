"""Programs that are not Python packages. Those that a machine lacks come from conda-forge, into the user's cache."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "natter"


def from_conda(prefix, *packages, otherwise):
    """The folder with the packages' programs. `otherwise` says what to do without micromamba."""
    if not (prefix / "bin").exists():
        if not shutil.which("micromamba"):
            raise RuntimeError(f"{otherwise}, or install micromamba")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--override-channels"]
        subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)
    return prefix / "bin"


@functools.cache
def node():
    if (found := shutil.which("node")) and int(output_of(found, "--version")[1:].split(".")[0]) >= 22:
        return Path(found)
    return from_conda(CACHE / "node", "nodejs=22", otherwise="put Node.js 22 or newer on PATH") / "node"


def npm(folder, *arguments):
    environment = os.environ | {"PATH": f"{node().parent}{os.pathsep}{os.environ['PATH']}"}
    flags = "--prefix", folder, "--loglevel=error", "--no-audit", "--no-fund", "--ignore-scripts"
    subprocess.run(["npm", *arguments, *flags], check=True, env=environment)


def output_of(*command):
    return subprocess.check_output(command, text=True).strip()
