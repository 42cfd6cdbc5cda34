import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from natter.agent.errors import ConfigError
from natter.agent.tool import ToolContext
from natter.cli.main import app
from natter.mcp.client import McpServer, McpSettings
from natter.testing import ToolServer
from tests.mcp.test_bridge import SDK_SERVER
from tests.rig import until
from tests.tools.support import by_name, run, says

NATTER = [sys.executable, "-c", "from natter.cli.main import main; main()"]


async def test_the_bridge_keeps_secrets_from_its_child_and_drains_on_sigterm(nats_url, connection, prefix, tmp_path):
    ready, seen = asyncio.Event(), []

    async def on_changed(_):
        ready.set()

    await connection.subscribe(f"{prefix}.changed", on_changed)
    await connection.flush()
    options = ["--nats", nats_url, "--subject", prefix, "--env", "WANTED", "--env", "GIVEN=a=b", "--", *SDK_SERVER]
    environment = os.environ | {"OPENAI_API_KEY": "secret", "NATTER_NATS__PREFIX": "secret", "WANTED": "yes"}
    network = dict.fromkeys(["HTTPS_PROXY", "https_proxy"], "http://127.0.0.1:9")
    network |= {"NO_PROXY": "localhost", "NODE_EXTRA_CA_CERTS": "/ca.pem", "SSL_CERT_DIR": "/certificates"}
    environment |= network | {"http_proxy": "secret"}
    bridge = subprocess.Popen([*NATTER, "mcp-bridge", "--env", "HTTP_PROXY=", *options], env=environment)
    try:
        await until(lambda: ready.is_set() or bridge.poll() is not None, 60)
        tools = by_name(await McpServer(connection, McpSettings(name="sdk", subject=prefix)).list_tools())
        child = json.loads(await says(tools["about"]))
        assert "secret" not in child["env"].values()
        assert (child["env"]["WANTED"], child["env"]["GIVEN"]) == ("yes", "a=b")
        assert network.items() <= child["env"].items()

        call = asyncio.create_task(says(tools["wait_for"], {"file": str(tmp_path / "file")}, progress=seen))
        await until(lambda: seen)
        bridge.terminate()
        async with asyncio.timeout(20):
            while not (await run(tools["add"], {"a": 1, "b": 1})).is_error:
                await asyncio.sleep(0.01)
        (tmp_path / "file").touch()
        assert await call == "there"
        assert await asyncio.to_thread(bridge.wait, 30) == 0
        assert not psutil.pid_exists(child["pid"])
    finally:
        bridge.kill()
        bridge.wait()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--subject", "a"], "either --url or"),
        (["--subject", "a.*", "--", "server"], "--subject"),
        (["--subject", "a", "--url", "127.0.0.1"], "http://"),
        (["--subject", "a", "--url", "http://127.0.0.1:port"], "host and port"),
        (["--subject", "a", "--env", "NOT_SET_ANYWHERE", "--", "server"], "NOT_SET_ANYWHERE"),
        (["--subject", "a", "--header", "A: b", "--", "server"], "--header with --url"),
        (["--subject", "a", "--url", "http://", "--header", "A: ${NOT_SET_ANYWHERE}"], "NOT_SET_ANYWHERE"),
        (["--subject", "a", "--url", "http://", "--header", "no colon"], "'Name: value'"),
    ],
)
def test_wrong_bridge_options_are_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        CliRunner().invoke(app, ["mcp-bridge", *options], catch_exceptions=False)


async def test_natter_tools_lists_shows_and_calls(nats_url, prefix, tmp_path):
    def greet(times: int, context: ToolContext):
        """Says hello."""
        context.progress("greeting", progress=1, total=2)
        return f"hello {context.sender_id}\x1b" * times

    config = tmp_path / "natter.toml"
    config.write_text(
        '[tools]\npython = ["natter.tools.clock"]\napproval = ["greet"]\n'
        f'[[mcp]]\nname = "up"\nsubject = "{prefix}.up"\n[[mcp]]\nname = "down"\nsubject = "{prefix}.down"\n'
    )

    def natter_tools(*arguments):
        command = [*NATTER, "tools", "--config", str(config), "--nats", nats_url, *arguments]
        return asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)

    async with ToolServer(nats_url, f"{prefix}.up", [greet]):
        listed, shown, called, refused = await asyncio.gather(
            natter_tools(),
            natter_tools("getTime"),
            natter_tools("greet", '{"times": 1}', "--sender", "ann"),
            natter_tools("greet", "{}"),
        )
    assert [line.split()[:2] for line in listed.stdout.splitlines()] == [
        ["getTime", "read_only"],
        ["greet", "needs_approval"],
        ["listTools", "read_only"],
    ]
    assert listed.returncode == 1 and "the tools of down are missing" in listed.stderr
    assert "timezone" in json.loads(shown.stdout)["parameters"]["properties"]
    assert (called.returncode, called.stdout) == (0, "hello ann\ufffd\n") and "[1/2] greeting" in called.stderr
    assert refused.returncode == 1 and '"times" is a required' in refused.stderr


@pytest.mark.parametrize("arguments", ["{", "[]", "[" * 100_000], ids=["cut off", "no object", "too deep"])
def test_natter_tools_names_what_is_wrong_with_its_arguments(arguments):
    error = CliRunner().invoke(app, ["tools", "greet", arguments]).exception
    assert isinstance(error, ConfigError) and "ARGUMENTS" in str(error)
