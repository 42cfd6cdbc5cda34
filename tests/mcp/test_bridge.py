import asyncio
import json
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from aiohttp import test_utils, web
from structlog.testing import capture_logs

from natter.agent.errors import NatterError
from natter.mcp import transports
from natter.mcp.bridge import Bridge
from natter.testing.nats_server import free_port
from tests.rig import until
from tests.tools.support import by_name, run, says

SDK_SERVER = [sys.executable, str(Path(__file__).with_name("sdk_server.py"))]
HANDSHAKE_SERVER = [sys.executable, str(Path(__file__).with_name("handshake_server.py"))]


async def about(tools):
    """Asks until the server is back."""
    async with asyncio.timeout(60):
        while (result := await run(tools["about"])).is_error:
            await asyncio.sleep(0.05)
    return json.loads(result.content[0].text)


async def check_everything_is_passed_on(tools, catalogue, file):
    assert tools["add"].read_only and await says(tools["add"], {"a": 1, "b": "2"}) == "3"
    assert (await about(tools))["meta"]["natter/senderId"] == "ann"
    assert await asyncio.gather(*[says(tools["meet"], {"count": 5}) for _ in range(5)]) == ["met"] * 5

    seen = []
    call = asyncio.create_task(run(tools["wait_for"], {"file": str(file)}, progress=seen))
    await until(lambda: seen == [("waiting", 1, 2)])
    call.cancel()
    await until(file.exists)

    said = await says(tools["large"])
    assert said.startswith("x" * 500_000) and said.endswith("more characters]")

    await run(tools["learn"])
    await until(lambda: "learned" in by_name(catalogue.tools))


async def test_a_stdio_server_is_served_and_started_again_when_it_dies(bridged, catalogue, tmp_path):
    async with bridged(lambda: transports.stdio(SDK_SERVER, {})) as tools:
        await check_everything_is_passed_on(tools, catalogue, tmp_path / "file")
        first = (await about(tools))["pid"]
        assert "outcome unknown" in await says(tools["die"])
        second = (await about(tools))["pid"]
    assert first != second and not psutil.pid_exists(second)


async def test_an_http_server_is_served_and_found_again_after_a_restart(bridged, catalogue, tmp_path, monkeypatch):
    monkeypatch.setattr("natter.mcp.bridge._LAST_PAUSE_S", 0.2)
    port = free_port()
    children = [subprocess.Popen([*SDK_SERVER, str(port)])]
    try:
        async with bridged(lambda: transports.streamable_http(f"http://127.0.0.1:{port}/mcp", {"X-Key": "k"})) as tools:
            await check_everything_is_passed_on(tools, catalogue, tmp_path / "file")
            assert "outcome unknown" in await says(tools["die"])
            children[0].wait()
            children.append(subprocess.Popen([*SDK_SERVER, str(port)]))
            told = await about(tools)
            assert (told["pid"], told["headers"]["x-key"]) == (children[1].pid, "k")
    finally:
        for child in children:
            child.kill()
            child.wait()


async def test_a_sloppy_older_server_works_and_is_restarted_even_if_it_dies_idle(bridged, catalogue):
    async with bridged(lambda: transports.stdio(HANDSHAKE_SERVER, {})) as tools:
        assert list(tools) == ["learn"]
        assert await says(tools["learn"]) == "done"
        await until(lambda: len(catalogue.tools) == 2)
        (child,) = [child for child in psutil.Process().children() if child.cmdline() == HANDSHAKE_SERVER]
        child.kill()
        await until(lambda: len(catalogue.tools) == 1)


async def test_a_server_that_exits_unless_it_is_greeted_first_is_started_and_restarted_that_way(bridged, catalogue):
    command, starts = [*HANDSHAKE_SERVER, "--exit"], []
    async with bridged(lambda: starts.append(1) or transports.stdio(command, {})) as tools:
        assert (await says(tools["learn"]), len(starts)) == ("done", 2)
        await until(lambda: len(catalogue.tools) == 2)
        (child,) = [child for child in psutil.Process().children() if child.cmdline() == command]
        child.kill()
        await until(lambda: len(catalogue.tools) == 1)
        assert len(starts) == 3


async def test_a_server_that_hangs_unless_it_is_greeted_first_is_awaited_aloud_and_then_greeted(bridged, monkeypatch):
    limits = iter([0.2])

    def connect():
        monkeypatch.setattr("natter.mcp.bridge._START_S", next(limits, 60))
        return transports.stdio([*HANDSHAKE_SERVER, "--hang"], {})

    monkeypatch.setattr("natter.mcp.bridge._REMINDER_S", 0.001)
    with capture_logs() as logs:
        async with bridged(connect) as tools:
            assert await says(tools["learn"]) == "done"
    assert "the server's first answer" in [log.get("waiting_for") for log in logs]
    (retried,) = [log for log in logs if log["event"] == "mcp_handshake_retried"]
    assert (retried["error"], retried["first_request"]) == ("no answer in 0.2 s", "initialize")


@pytest.mark.parametrize(
    ("command", "cause"), [(["/no/such/server"], "No such file"), ([sys.executable, "-c", ""], "closed")]
)
async def test_a_command_that_never_worked_is_an_error(connection, prefix, command, cause):
    bridge = Bridge(connection, prefix, lambda: transports.stdio(command, {}))
    with pytest.raises(NatterError, match=f"did not start: .*{cause}"):
        await bridge.run(wait_for_server=False)


@pytest.mark.parametrize("status", [404, 400])
async def test_a_call_is_not_lost_when_an_older_http_server_forgets_the_session(bridged, status):
    sessions, ran = [], []

    async def post(request):
        message, headers = await request.json(), {}
        if message["method"] == "initialize":
            sessions.append(headers.setdefault("Mcp-Session-Id", uuid.uuid4().hex))
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "a", "version": "1"}}
        elif request.headers.get("Mcp-Session-Id") not in sessions:
            if status == 400:
                error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
                return web.json_response({"jsonrpc": "2.0", "error": error}, status=400)
            return web.Response(status=404 if "Mcp-Session-Id" in request.headers else 400)
        elif message["method"] == "tools/list":
            result = {"tools": [{"name": "buy"}]}
        elif message["method"] == "tools/call":
            ran.append(message)
            result = {"content": [{"type": "text", "text": "done"}]}
        else:
            return web.Response(status=202)
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result}, headers=headers)

    app = web.Application()
    app.router.add_post("/mcp", post)
    async with (
        test_utils.TestServer(app, host="127.0.0.1") as server,
        bridged(lambda: transports.streamable_http(str(server.make_url("/mcp")), {})) as tools,
    ):
        sessions.clear()
        assert (await says(tools["buy"]), len(ran)) == ("done", 1)
