"""`natter serve` as a process."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from natter.testing import call
from tests.rig import until

RULES = """
from natter import Block

def before_tool(run, call):
    return Block(f"{run.sender_id} is on the {run.metadata['plan']} plan")
"""


@pytest.fixture
def serve(rig, tmp_path):
    processes = []

    def serve(text="", stderr=None, **variables):
        (tmp_path / "natter.toml").write_text(f'[llm]\nbase_url = "{rig.model.url}"\nmodel = "scripted"\n{text}')
        environment = os.environ | variables | {"OPENAI_API_KEY": "sk-hunter2", "NATTER_HTTP__LISTEN": "127.0.0.1:0"}
        environment |= {"NATTER_NATS__URL": rig.nats_url, "NATTER_NATS__PREFIX": rig.prefix}
        command = [sys.executable, "-P", "-m", "natter", "serve", "--config", "natter.toml"]
        with (tmp_path / "log").open("wb") as log:
            processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=stderr or log))
        return processes[-1]

    yield serve
    for process in processes:
        process.kill()
        process.wait()


async def test_it_loads_tools_and_hooks_by_import_path_logs_json_and_exits_0_on_sigterm(rig, serve, tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    process = serve('[tools]\npython = ["natter.tools.clock"]\n[agent]\nhooks = ["rules"]')
    log = tmp_path / "log"
    await until(lambda: "serving" in log.read_text(), 60)
    rig.model.script = [call("getTime"), "confidential answer"]

    await rig.answer("ann", "confidential question", id="m1", metadata={"plan": "free"})
    process.send_signal(signal.SIGTERM)

    assert await asyncio.to_thread(process.wait, 20) == 0
    assert "ann is on the free plan" in str(rig.model.requests[1])
    lines = {line["event_type"]: line for line in map(json.loads, log.read_text().splitlines())}
    assert {"session_id": "ann", "message_id": "m1"}.items() <= lines["answer"].items()
    assert lines["answer"].keys() >= {"timestamp", "latency_ms", "level"}
    assert lines["tool_execution_end"]["tool_name"] == "getTime"
    assert "confidential" not in log.read_text() and "hunter2" not in log.read_text()


async def test_on_a_terminal_the_log_is_for_people(serve):
    ours, theirs = pty.openpty()
    serve(stderr=theirs)

    line = await asyncio.to_thread(os.read, ours, 4096)

    assert b"starting" in line and not line.startswith(b"{")
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("text", "named"), [("temprature = 1", "llm.temprature"), ('[agent]\nhooks = ["no.such"]', "agent.hooks")]
)
async def test_a_wrong_configuration_exits_2_and_names_the_key(serve, tmp_path, text, named):
    assert await asyncio.to_thread(serve(text).wait, 60) == 2

    [line] = (tmp_path / "log").read_text().splitlines()
    assert named in line
