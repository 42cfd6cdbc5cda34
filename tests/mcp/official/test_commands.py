"""An editor's file of servers, as a user gives it to `natter mcp-bridge --login` and `natter dev`."""

import json
import sys

import psutil

from natter.testing import ScriptedModel
from tests.cli.program import natter
from tests.mcp.official.test_everything import model
from tests.mcp.test_logins import crm  # noqa: F401

BROWSER = """import sys, urllib.request
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1])"""


async def test_dev_starts_the_servers_of_the_file_with_the_operators_login(official, crm, tmp_path, monkeypatch):  # noqa: F811
    node, *arguments = official("mcp-server-everything")
    servers = {"Every Thing": {"command": node, "args": arguments}, "crm": {"url": f"{crm.base}/mcp"}, "bad": {}}
    servers |= {"gone": {"command": "no-such-program"}}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    (tmp_path / "natter.toml").write_text('[llm]\nmodel = "scripted"\napi_key_env = ""\n')
    (tmp_path / "browser.py").write_text(BROWSER)
    monkeypatch.setenv("BROWSER", f"{sys.executable} {tmp_path / 'browser.py'} %s")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    async with natter("mcp-bridge", "--servers", ".mcp.json", "--login", cwd=tmp_path) as login:
        assert await login.finish() == 0 and "Logged in to 127.0.0.1" in login.output, login.output
    async with ScriptedModel(model) as scripted, natter("dev", "--base-url", scripted.url, cwd=tmp_path) as dev:
        await dev.shows("the log is")
        children = psutil.Process(dev.process.pid).children(recursive=True)
        dev.type('call who {}\n/args-prompt Rome\ncall trigger-url-elicitation {"url": "https://pay.example/"}\nn\n')
        assert await dev.finish() == 0, dev.output
    for shown in ("bad is left out", "the bridge in the session of", "weather in Rome", "Every-Thing asks", "declined"):
        assert shown in dev.output, dev.output
    assert "gone did not start" in dev.output and "Not up yet" not in dev.output, dev.output
    assert not psutil.wait_procs(children, timeout=5)[1]
