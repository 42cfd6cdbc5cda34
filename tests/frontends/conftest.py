"""The SDKs' own clients, in one Node.js process. Their packages are installed once, into the user's cache.

After a change to package.json: npm install --package-lock-only --omit-lockfile-registry-resolved
"""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.gateways.http.conftest import door, provider  # noqa: F401
from tests.programs import CACHE, node, npm

HERE = Path(__file__).parent


def installed_packages():
    folder = CACHE / "frontends" / hashlib.sha256((HERE / "package-lock.json").read_bytes()).hexdigest()[:16]
    if not (folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for manifest in HERE.glob("package*.json"):
            shutil.copy(manifest, folder)
        npm(folder, "ci")
        (folder / "installed").touch()
    return folder


@pytest.fixture(scope="session")
def clients():
    command, environment = [node(), HERE / "clients.cjs"], os.environ | {"PACKAGES": str(installed_packages())}
    with subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True) as process:
        yield process
        process.kill()


@pytest.fixture
async def js(clients):
    """Evaluates an expression in clients.cjs and awaits it. The keywords become global variables first."""

    def exchange(request):
        print(json.dumps(request), file=clients.stdin, flush=True)
        return json.loads(clients.stdout.readline())

    async def evaluate(code, **variables):
        answer = await asyncio.to_thread(exchange, {"code": code, "variables": variables})
        assert "error" not in answer, answer["error"]
        return answer.get("value")

    await evaluate("void (warnings.length = 0)")
    return evaluate
