"""Logins and an editor's file of servers, as a user gives them to `natter mcp-bridge` and `natter dev`."""

import json
import sys

import psutil

from natter.testing import ScriptedModel
from tests.cli.program import natter
from tests.mcp.official.test_everything import model
from tests.mcp.test_logins import crm  # noqa: F401
from tests.rig import until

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


class Tokens:
    def tool_headers(self, run, call):
        return {"Authorization": f"Bearer token-of-{run.sender_id}"} if run.sender_id != "eve" else None


async def test_a_bridge_logs_in_as_a_program_and_passes_each_users_token_on(rig, crm, monkeypatch):  # noqa: F811
    monkeypatch.setenv("CRM_SECRET", "a long secret")
    monkeypatch.setenv("NATTER_LOG__LEVEL", "debug")
    rig.model.script, subject = model, f"mcp.{rig.prefix}"
    service = await rig.start(mcp=[{"name": "crm", "subject": subject}], hooks=[Tokens()])
    where = [f"--nats={rig.connection.client.connected_url.geturl()}", f"--subject={subject}", f"--url={crm.base}/mcp"]
    login = ["--client-credentials", f"--issuer={crm.base}", "--client-id=natter", "--client-secret=${CRM_SECRET}"]

    async with natter("mcp-bridge", *where, *login) as bridge:
        await until(lambda: "who" in [tool.name for tool in service.catalogue.tools], 60)
        for sender, user in [("ann", "ann"), ("eve", "the bridge"), ("bob", "bob")]:
            assert await rig.answer(sender, "call who {}") == f"{user} in the session of {user}"
        assert "401" in await rig.answer("cat", "call who {}")
        bridge.process.terminate()
        assert await bridge.finish() == 0
    assert "mcp_call_failed" in bridge.output
    for secret in ["a long secret", "token-of", *crm.tokens]:
        assert secret not in bridge.output + str(rig.model.requests)
