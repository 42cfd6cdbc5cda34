"""The bridge's own logins and its users', against a server of 2025-06-18 that is its own login server."""

import asyncio
import contextlib
import dataclasses
import json
import stat
import uuid

import httpx2
import pytest
from aiohttp import test_utils, web
from structlog.testing import capture_logs

from natter.agent.messages import text_of
from natter.mcp import users
from natter.mcp.launch import bridge_for, log_in
from natter.mcp.servers import OAuth, Server
from tests.mcp.test_http import EVENTS, HELLO, rpc
from tests.rig import until
from tests.tools.support import by_name, context


class Crm:
    def __init__(self):
        self.tokens, self.grants, self.sessions = {"token-of-ann": "ann", "token-of-bob": "bob"}, [], {}
        self.stream = asyncio.Queue()

    async def post(self, request):
        token, message = request.headers.get("Authorization", "").removeprefix("Bearer "), await request.json()
        if not (user := self.tokens.get(token)):
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        if message["method"] == "initialize":
            self.sessions[session := uuid.uuid4().hex] = user
            return web.json_response(
                {"jsonrpc": "2.0", "id": message["id"], "result": HELLO}, headers={"Mcp-Session-Id": session}
            )
        if not (session := request.headers.get("Mcp-Session-Id")) or "id" not in message:
            return web.Response(status=400 if "id" in message else 202)
        if session not in self.sessions:
            return web.Response(status=404)
        return rpc(message, result=self.result(message, f"{user} in the session of {self.sessions[session]}"))

    def result(self, message, text):
        results = {"initialize": HELLO, "tools/list": {"tools": [{"name": "who"}]}}
        return results.get(message["method"], {"content": [{"type": "text", "text": text}]})

    async def not_allowed(self, request):
        return web.Response(status=405)

    async def token(self, request):
        form = await request.post()
        self.grants.append(form["grant_type"])
        self.tokens[token := uuid.uuid4().hex] = "the bridge"
        return web.json_response({"access_token": token, "token_type": "Bearer", "refresh_token": uuid.uuid4().hex})

    async def other(self, request):
        query, path = request.query, request.path
        if path == "/authorize":
            raise web.HTTPFound(f"{query['redirect_uri']}?code=c&state={query['state']}")
        if path == "/register":
            return web.json_response(await request.json() | {"client_id": "registered"}, status=201)
        if path.startswith("/.well-known/oauth-protected-resource"):
            return web.json_response({"resource": f"{self.base}/mcp", "authorization_servers": [self.base]})
        names = {"authorization": "authorize", "token": "token", "registration": "register"}
        endpoints = {f"{key}_endpoint": f"{self.base}/{name}" for key, name in names.items()}
        supported = {"code_challenge_methods_supported": ["S256"], "response_types_supported": ["code"]}
        return web.json_response({"issuer": self.base, **endpoints, **supported})

    async def events(self, request):
        if request.method != "GET":
            return web.Response(status=405)
        response, self.stream = web.StreamResponse(headers=EVENTS), (stream := asyncio.Queue())
        await response.prepare(request)
        await response.write(b"event: endpoint\ndata: /messages\n\n")
        while True:
            await response.write(f"data: {json.dumps(await stream.get())}\n\n".encode())

    async def message(self, request):
        message = await request.json()
        if message.get("params", {}).get("arguments"):
            return web.Response(status=500)
        if "id" in message and message["method"] != "server/discover":  # at which old servers fall silent
            self.stream.put_nowait({"jsonrpc": "2.0", "id": message["id"], "result": self.result(message, "by SSE")})
        return web.Response(status=202)


@pytest.fixture
async def crm():
    crm, app = Crm(), web.Application()
    app.router.add_post("/mcp", crm.post)
    app.router.add_route("*", "/mcp", crm.not_allowed)
    app.router.add_post("/token", crm.token)
    app.router.add_post("/messages", crm.message)
    app.router.add_route("*", "/sse", crm.events)
    app.router.add_route("*", "/{rest:.*}", crm.other)
    async with test_utils.TestServer(app, host="127.0.0.1") as server:
        crm.base = f"http://127.0.0.1:{server.port}"
        yield crm


@pytest.fixture
def serving(connection, prefix, catalogue, tmp_path):
    @contextlib.asynccontextmanager
    async def serving(server):
        running = asyncio.create_task(bridge_for(connection, prefix, server, tmp_path).run(wait_for_server=True))

        async def who(sender="eve", token=None, **arguments):
            tool = by_name(await until(lambda: catalogue.tools))["who"]
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            given = dataclasses.replace(context(), sender_id=sender, _headers=headers)
            return text_of((await tool.execute(arguments, given)).content)

        try:
            yield who
        finally:
            running.cancel()
            await asyncio.wait([running])

    return serving


async def browser(url):
    async with httpx2.AsyncClient(trust_env=False, follow_redirects=True) as http:
        await http.get(url)


async def test_an_operators_login_is_picked_up_kept_and_refreshed(crm, serving, tmp_path):
    server = Server(url=f"{crm.base}/mcp")
    with capture_logs() as logs:
        async with serving(server) as who:
            await until(lambda: any("--login" in log.get("advice", "") for log in logs))
            assert await log_in(server, tmp_path, only_if_asked=True, open_url=browser)
            assert await who() == "the bridge in the session of the bridge"
    assert not await log_in(server, tmp_path, only_if_asked=True, open_url=browser)
    crm.tokens.clear()
    async with serving(server) as who:
        assert await who() == "the bridge in the session of the bridge"
    assert crm.grants == ["authorization_code", "refresh_token"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")} == {0o600}


async def test_each_user_has_a_session_of_their_own_and_never_the_bridges_login(crm, serving, monkeypatch):
    monkeypatch.setattr(users, "MAX_USERS", 2)
    oauth = OAuth(client_credentials=True, issuer=crm.base, client_id="natter", client_secret="s3cret")
    with capture_logs() as logs:
        async with serving(Server(url=f"{crm.base}/mcp", oauth=oauth)) as who:
            senders = ["ann", "bob"] * 3
            said = await asyncio.gather(who(), *[who(name, f"token-of-{name}") for name in senders])
            assert said == [f"{name} in the session of {name}" for name in ["the bridge", *senders]]

            crm.tokens["renewed-for-ann"] = crm.tokens.pop("token-of-ann")
            assert await who("ann", "renewed-for-ann") == "ann in the session of ann" and len(crm.sessions) == 3
            for sender in ("ann", "cat"):
                assert "did not run" in (refused := await who(sender, "token-of-ann")) and "401" in refused
            crm.sessions.clear()
            assert await who("ann", "renewed-for-ann") == "ann in the session of ann"
            assert await who("bob", "token-of-bob") == "bob in the session of bob"
    assert crm.grants == ["client_credentials"] and "token-of" not in repr(logs)


@pytest.mark.parametrize("transport", [None, "sse"])
async def test_an_http_and_sse_server_is_reached_and_recovers_from_a_failed_post(crm, serving, transport):
    async with serving(Server(url=f"{crm.base}/sse", transport=transport)) as who:
        assert await who() == "by SSE"
        assert "outcome unknown" in await who(fail=True)

        async def is_back():
            return await who() == "by SSE"

        await until(is_back)
