"""`natter init` and `natter dev`, run as a newcomer runs them."""

import os
import re
import signal
import socket
import subprocess
import sys

import aiohttp
import psutil
import pytest

from natter.testing import ScriptedModel, call
from tests.cli.program import natter
from tests.rig import user_texts


async def run(*arguments, **options):
    async with natter(*arguments, **options) as program:
        return await program.finish(), program.output


@pytest.fixture
async def project(tmp_path):
    status, output = await run("init", "Zoë's notes", cwd=tmp_path)
    assert status == 0 and "  cd 'Zoë'\"'\"'s notes'\n  pytest" in output and "natter dev" in output
    return tmp_path / "Zoë's notes"


async def children_of(dev, cue="the log is"):
    await dev.shows(cue)
    children = psutil.Process(dev.process.pid).children(recursive=True)
    assert any("serve" in child.cmdline() for child in children)
    return children


def running(children):
    return [child for child in children if child.is_running()]


async def test_the_new_projects_tests_pass_with_no_key_and_a_second_init_overwrites_nothing(project):
    environment = {name: value for name, value in os.environ.items() if name != "OPENAI_API_KEY"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-P", "-m", "pytest"]
    assert "2 passed" in subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True).stdout
    (project / "tools.py").write_text("mine")
    (project / ".gitignore").unlink()
    status, output = await run("init", cwd=project)
    assert status == 0 and "kept tools.py" in output and "wrote .gitignore" in output and "cd " not in output
    assert (project / "tools.py").read_text() == "mine"
    assert await run("init", "tools.py", cwd=project) == (2, "natter: cannot write to tools.py: it is not a folder\n")


async def test_a_conversation_survives_ctrl_c_which_leaves_no_process(project):
    with (project / "natter.toml").open("a") as config:  # as for production; none of it fits the private server
        config.write('[nats]\nprefix = "mine"\nstream_replicas = 3\ncredentials_file = "absent"\ntls_first = true\n')
    async with ScriptedModel([call("add_note", {"text": "milk"}), "Noted.", "It was milk."]) as model:
        command = ["dev", "--base-url", model.url, "--sender", "ann"]
        async with natter(*command, cwd=project) as dev:
            children = await children_of(dev)
            dev.type("Note milk\ny\n/name last\n")
            await dev.shows("name: last")
            status, output = await run("sessions", "list", *re.search(r"--nats .*", dev.output)[0].split())
            assert status == 0 and "ann" in output
            status, output = await run(*command, cwd=project)
            assert status == 2 and "is in use by another nats-server" in output
            os.killpg(dev.process.pid, signal.SIGINT)
            await dev.process.wait()
        assert re.search(r"allow add_note.*Noted", dev.output, re.DOTALL) and running(children) == []
        async with natter(*command, "--config", "natter.toml", cwd=project) as dev:
            dev.type("What was it?\n")
            assert await dev.finish() == 0
    assert "It was milk." in dev.output
    assert user_texts(model.requests[-1]) == ["Note milk", "What was it?"]


async def test_web_serves_the_page_and_all_ends_if_the_service_does(project):
    async with natter("dev", "--web", "--sender", "ann b", cwd=project) as dev, aiohttp.ClientSession() as http:
        children = await children_of(dev, "in a browser")
        site = re.search(r"(http://\S+)/\?sender=ann\+b ", dev.output)[1]
        assert "web/chat/main.js" in await (await http.get(site)).text()
        threads = await http.get(f"{site}/v1/threads", headers={"Authorization": "Bearer ann%20b"})
        assert (await threads.json())["sender_id"] == "ann b"
        await dev.shows(f"{site}/console")
        await http.get(f"{site}/v1/admin/senders/ann/threads/t/history", headers={"Authorization": "Bearer kim"})
        assert '"user":"kim"' in (project / ".natter/natter/service.log").read_text() and "kim" not in dev.output
        next(child for child in children if "serve" in child.cmdline()).kill()
        assert await dev.finish() == 1
    assert "the service has ended; its log is .natter/natter/service.log" in dev.output and running(children) == []


async def test_what_stops_the_start_is_named(project):
    status, output = await run("dev", cwd=project.parent)
    assert status == 2 and "there is no natter.toml" in output and "natter init" in output
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, output = await run("dev", "--port", str(taken.getsockname()[1]), cwd=project)
    assert status == 2 and "Address already in use" in output
    (project / "tools.py").write_text("def broken(:\n")
    status, output = await run("dev", cwd=project)
    assert status == 2 and re.fullmatch(r"natter: the service did not start: .*SyntaxError.*tools.py.*\n", output)
