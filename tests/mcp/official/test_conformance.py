"""The client scenarios of MCP's conformance suite. The client is natter's, over NATS and through the bridge."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from aiohttp import test_utils, web

from natter.agent.errors import NatterError
from natter.agent.messages import text_of
from natter.agent.questions import Resumption
from natter.conversation.resuming import checked_answer
from natter.mcp.client import McpServer, McpSettings
from natter.mcp.launch import bridge_for, log_in
from natter.mcp.oauth import Login
from natter.mcp.servers import OAuth, Server
from natter.protocol.subjects import SessionId
from natter.testing.nats_server import free_port
from tests.rig import until
from tests.tools.support import by_name, context

OLDER, OLD, NEW = "2025-06-18", "2025-11-25", "2026-07-28"
BOTH = """tools_call json-schema-2020-12-preservation auth/metadata-default auth/metadata-var1 auth/metadata-var2
auth/metadata-var3 auth/basic-cimd auth/scope-from-www-authenticate auth/scope-from-scopes-supported
auth/scope-omitted-when-undefined auth/scope-step-up auth/scope-retry-limit auth/token-endpoint-auth-basic
auth/token-endpoint-auth-post auth/token-endpoint-auth-none auth/pre-registration"""
ALSO_OLDER = """initialize tools_call auth/token-endpoint-auth-basic auth/token-endpoint-auth-post
auth/token-endpoint-auth-none"""
ONLY_OLD = "initialize elicitation-sep1034-client-defaults sse-retry"
ONLY_NEW = """request-metadata sep-2322-client-request-state http-standard-headers http-custom-headers
http-invalid-tool-headers json-schema-ref-no-deref auth/resource-mismatch auth/offline-access-scope
auth/offline-access-not-supported auth/authorization-server-migration auth/iss-supported auth/iss-not-advertised
auth/iss-supported-missing auth/iss-wrong-issuer auth/iss-unexpected auth/iss-normalized
auth/metadata-issuer-mismatch"""
UNVERSIONED = """auth/client-credentials-jwt auth/client-credentials-basic auth/2025-03-26-oauth-metadata-backcompat
auth/2025-03-26-oauth-endpoint-fallback"""
RUNS = [
    (name, version)
    for version, names in {
        OLDER: ALSO_OLDER,
        OLD: f"{BOTH} {ONLY_OLD}",
        NEW: f"{BOTH} {ONLY_NEW}",
        None: UNVERSIONED,
    }.items()
    for name in names.split()
]

# The suite starts a command for each scenario. This one has the test's own process do the work.
RELAY = """import json, os, sys, urllib.request
body = json.dumps({"url": sys.argv[2], **json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT") or "{}")}).encode()
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1], body)"""
SAMPLES = {"string": "x", "integer": 1, "number": 1, "boolean": True, "object": {}, "array": []}


async def browser(url):
    """An operator who agrees to everything."""
    async with httpx2.AsyncClient(trust_env=False, follow_redirects=True) as http:
        await http.get(url)


async def configure(scenario, given, folder):
    """What an operator would have been told by the server's owner."""
    options = {}
    if scenario == "auth/basic-cimd":
        options["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"
        options["redirect_uri"] = f"http://127.0.0.1:{free_port()}/callback"
    if "client_id" in given:
        found = await Login(Server(url=given["url"]), folder / "probe").interactive(None).discover()
        options = {key: given.get(key) for key in ("client_id", "client_secret")}
        options |= {"issuer": found.authorization_server.issuer, "client_credentials": "credentials" in scenario}
    if "private_key_pem" in given:
        (folder / "key.pem").write_text(given["private_key_pem"])
        options["client_key"] = str(folder / "key.pem")
    return Server(url=given["url"], oauth=OAuth(**options))


def samples(schema):
    return {name: SAMPLES[schema["properties"][name].get("type", "object")] for name in schema.get("required", [])}


async def call(tool, arguments):
    """As a user who fills in no more than a form requires."""
    result = await tool.execute(arguments, context())
    while step := result.continuation:
        answer = checked_answer(step.question, {"action": "accept", "content": samples(step.question.schema)})
        result = await tool.execute(
            arguments, dataclasses.replace(context(), _resumption=Resumption(step.state, answer))
        )
    return text_of(result.content)


async def use_server(connection, subject, scenario, given, folder):
    server, logins = await configure(scenario, given, folder), iter(range(2))
    if scenario.startswith("auth/") and not server.oauth.client_credentials:
        await log_in(server, folder, only_if_asked=True, open_url=browser)
    source = McpServer(connection, McpSettings(name="suite", subject=subject))

    async def listed():
        with contextlib.suppress(NatterError):
            return [by_name(await source.list_tools())]
        if Login(server, folder).is_wanted and next(logins, None) is not None:
            await log_in(server, folder, only_if_asked=True, open_url=browser)
        return None

    bridge = asyncio.create_task(bridge_for(connection, subject, server, folder).run(wait_for_server=True))
    try:
        [tools] = await until(listed, 10)
        calls = [(one["name"], one["arguments"]) for one in given.get("toolCalls", [])]
        if "json_schema_echo" in tools:
            calls = [("json_schema_echo", {"schema": tools["json_schema_2020_12_tool"].parameters})]
        for name, arguments in calls or [(name, samples(tool.parameters)) for name, tool in tools.items()]:
            if "has to log in" in await call(tools[name], arguments) and next(logins, None) is not None:
                await log_in(server, folder, only_if_asked=True, open_url=browser)
                await call(tools[name], arguments)
        for prompt in source.offers.current.prompts:
            with contextlib.suppress(NatterError):  # the suite's prompts are empty
                await source.offers.get_prompt(prompt.name, {}, SessionId("ann"))
    finally:
        await source.aclose()
        bridge.cancel()
        await asyncio.wait([bridge])


@pytest.mark.parametrize(("scenario", "version"), RUNS)
async def test_scenario(official, connection, prefix, tmp_path, scenario, version):
    async def act(request):
        await use_server(connection, prefix, scenario, json.loads(await request.read()), tmp_path)
        return web.Response()

    app = web.Application()
    app.router.add_post("/", act)
    (tmp_path / "relay.py").write_text(RELAY)
    async with test_utils.TestServer(app, host="127.0.0.1") as client:
        command = [*official("conformance"), "client", "--scenario", scenario, "--output-dir", "results"]
        command += ["--command", f"{sys.executable} -S relay.py {client.make_url('/')}"]
        command += ["--spec-version", version] if version else []
        options = {"cwd": tmp_path, "env": os.environ | {"NO_COLOR": "1"}, "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, command, timeout=60, **options)
    [report] = tmp_path.glob("results/**/checks.json")
    checks = json.loads(report.read_text())
    assert not [(one["id"], one.get("errorMessage")) for one in checks if one["status"] in ("FAILURE", "WARNING")]
    assert done.returncode == 0 and any(one["status"] == "SUCCESS" for one in checks), done.stderr[-2000:]


def test_the_manual_names_every_scenario_that_is_not_run(official):
    listing = subprocess.check_output([*official("conformance"), "list", "--client"], text=True)
    left_out = set(re.findall(r"^  - (\S+)", listing, re.MULTILINE)) - {name for name, _ in RUNS}
    manual = (Path(__file__).parents[3] / "docs" / "mcp.md").read_text()
    assert left_out and not [name for name in left_out if f"`{name}`" not in manual]
