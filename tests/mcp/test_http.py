"""The bridge before HTTP servers, gateways and proxies that fail."""

import asyncio
import base64
import contextlib
import json
import os
import ssl

import pytest
import trustme
from aiohttp import test_utils, web
from structlog.testing import capture_logs

from natter.agent.errors import ConfigError
from natter.mcp import transports
from natter.mcp.bridge import Bridge
from natter.testing.nats_server import free_port
from tests.rig import until
from tests.tools.support import says

DONE = {"content": [{"type": "text", "text": "done"}]}
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "a", "version": "1"}}
EVENTS = {"Content-Type": "text/event-stream"}


def rpc(message, status=200, **fields):
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], **fields}, status=status)


class Shop:
    """A server of 2025-06-18. A call's arguments say how to answer it, unless `on` has a handler for the method."""

    def __init__(self):
        self.calls, self.on = [], {}

    async def post(self, request):
        message = await request.json()
        if message["method"] == "tools/call":
            self.calls.append(message["params"]["arguments"])
        if handler := self.on.get(message["method"]) or self.on.get("*"):
            return await handler(request, message)
        match message["method"], message.get("params", {}).get("arguments"):
            case "initialize", _:
                return rpc(message, result=HELLO)
            case "tools/list", _:
                return rpc(message, result={"tools": [{"name": "buy"}]})
            case "tools/call", {"status": status, "error": error}:
                return rpc(message, status, error=error)
            case "tools/call", {"status": _} as response:
                return web.Response(**response)
            case "tools/call", arguments:
                return rpc(message, result=arguments or DONE)
        return web.Response(status=400 if "id" in message else 202)

    @contextlib.asynccontextmanager
    async def serving(self, **options):
        app = web.Application()
        app.router.add_post("/mcp", self.post)
        self.server = test_utils.TestServer(app, host="127.0.0.1")
        await self.server.start_server(**options)
        self.url = f"{self.server.make_url('/mcp')}?key=secret"
        try:
            yield self
        finally:
            await self.server.close()


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE", "SSL_CERT_FILE")):
            monkeypatch.delenv(name)


@pytest.fixture
async def shop():
    async with Shop().serving() as shop:
        yield shop


@pytest.fixture
async def buy(shop, bridged):
    async with bridged(lambda: transports.streamable_http(shop.url, {})) as tools:
        yield tools["buy"]


@pytest.fixture
def complaint(connection, prefix):
    async def complaint(url):
        """What the log says of a server that cannot be used."""
        with capture_logs() as logs:
            bridge = Bridge(connection, prefix, lambda: transports.streamable_http(url, {}))
            running = asyncio.create_task(bridge.run(wait_for_server=True))
            await until(lambda: any(log["event"] == "mcp_server_down" for log in logs))
            running.cancel()
            await asyncio.wait([running])
        assert "secret" not in repr(logs)
        return next(f"{log['error']}; {log.get('advice')}" for log in logs if log["event"] == "mcp_server_down")

    return complaint


async def test_each_of_many_calls_at_once_is_told_its_own_status_and_what_that_means(shop, buy):
    not_run = [301, 400, 401, 402, 403, 404, 405, 407, 413, 422, 429, 501]
    unknown = [202, 204, 302, 303, 408, 409, 499, 500, 502, 503, 504, 524]
    statuses = not_run + unknown
    said = await asyncio.gather(*[says(buy, {"status": status}) for status in statuses])
    for status, text in zip(statuses, said, strict=True):
        assert f"HTTP {status}" in text and "secret" not in text
        assert ("did not run" in text, "outcome unknown" in text) == (status in not_run, status in unknown), text
    assert len(shop.calls) == len(statuses)


async def test_what_comes_with_a_status_is_passed_on(shop, buy):
    def error(status, code=-32000, message="no stock"):
        return {"status": status, "error": {"code": code, "message": message}}

    cases = [
        (error(200), "answered with an error: no stock (-32000)"),
        (error(400), "answered with an error: HTTP 400 Bad Request: no stock (-32000)"),
        (error(500), "answered with an error: HTTP 500 Internal Server Error: no stock (-32000)"),
        (error(400, -32021), "more input"),
        (error(403), "did not run: the tool server turned it away (HTTP 403 Forbidden: no stock)"),
        (error(504), "outcome unknown"),
        (error(200, message="Session not initialized"), "answered with an error: Session not initialized"),
        ({"status": 429, "headers": {"Retry-After": "30"}}, "retry after 30 s"),
        ({"status": 301, "headers": {"Location": "/new?key=secret"}}, "/new)"),
        ({"status": 200, "text": "<html>", "content_type": "text/html"}, "outcome unknown"),
        ({"status": 200, "text": '{"cut', "content_type": "application/json"}, "outcome unknown"),
        ({"status": 200, "text": "data: {\n\n", "headers": EVENTS}, "outcome unknown"),
        ({"status": 200, "text": ": nothing\n\n", "headers": EVENTS}, "outcome unknown"),
        ({"content": [{"type": "video", "id": 1}], "structuredContent": {"n": 1}}, '{"type":"video","id":1}\n{"n":1}'),
    ]
    for arguments, told in cases:
        assert told in await says(buy, arguments)
    assert shop.calls == [arguments for arguments, _ in cases]


async def test_a_call_that_began_is_not_denied_when_its_stream_cannot_be_resumed(shop, buy):
    async def begin_and_vanish(request, message):
        for site in shop.server.runner.sites:
            await site.stop()
        return web.Response(text="id: 1\nretry: 1\ndata:\n\n", headers=EVENTS | {"Connection": "close"})

    shop.on["tools/call"] = begin_and_vanish
    said = await says(buy)
    assert "ConnectError" in said and "outcome unknown" in said


async def test_a_large_result_in_an_event_stream_is_cut_and_not_lost(shop, buy):
    async def large(request, message):
        result = {"content": [{"type": "text", "text": "x" * 2_000_000}]}
        answer = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return web.Response(text=f"data: {answer}\n\n", headers=EVENTS)

    shop.on["tools/call"] = large
    assert (await says(buy)).startswith("x" * 500_000)


async def test_a_rate_limit_does_not_cut_a_running_call_short(shop, buy):
    refused, finish = [], asyncio.Event()

    async def slow(request, message):
        await finish.wait()
        return rpc(message, result=DONE)

    async def too_many(request, message):
        refused.append(message["method"])
        return web.Response(status=429)

    shop.on = {"tools/call": slow}
    running = asyncio.create_task(says(buy))
    await until(lambda: shop.calls)
    shop.on = {"*": too_many}
    while refused.count("tools/list") < 3:
        assert "HTTP 429" in await says(buy)
    finish.set()
    assert await running == "done"


@pytest.mark.parametrize(
    ("method", "status", "told"),
    [
        ("*", 401, "HTTP 401 Unauthorized; check the credentials"),
        ("*", 404, "HTTP 404 Not Found; check the path"),
        ("*", 503, "HTTP 503"),
        ("*", 200, "not with MCP"),
        ("tools/list", 403, "HTTP 403"),
    ],
)
async def test_the_log_names_the_status_at_the_start(shop, complaint, method, status, told):
    async def refuse(request, message):
        return web.Response(status=status, text="secret")

    shop.on[method] = refuse
    assert told in await complaint(shop.url)


async def test_the_log_says_that_nothing_listens(complaint):
    assert "Connection refused" in await complaint(f"http://127.0.0.1:{free_port()}/mcp?key=secret")


async def test_a_server_that_hangs_up_on_discover_is_greeted(shop, bridged):
    async def hang_up(request, message):
        request.transport.abort()
        return web.Response()

    shop.on["server/discover"] = hang_up
    async with bridged(lambda: transports.streamable_http(shop.url, {})) as tools:
        assert await says(tools["buy"]) == "done"


@contextlib.asynccontextmanager
async def tunnelling(port):
    """A proxy that wants a login, and takes every CONNECT to that port. Yields its address and what it was asked."""
    asked = []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def handle(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        asked.append(head.decode().partition(" HTTP/")[0])
        if base64.b64encode(b"ann:secret") not in head:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(handle, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", asked


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_a_server_with_a_private_ca_is_reached_through_a_proxy(
    bridged, complaint, monkeypatch, tmp_path, variable
):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("shop.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    url = "https://shop.test/mcp"
    async with Shop().serving(ssl=context) as shop, tunnelling(shop.server.port) as (proxy, asked):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy}")
        assert "407 Proxy Authentication Required; put the proxy's login" in await complaint(url)
        monkeypatch.setenv("HTTPS_PROXY", f"http://ann:secret@{proxy}")
        assert "SSL_CERT_FILE" in await complaint(url)
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        async with bridged(lambda: transports.streamable_http(url, {})) as tools:
            assert await says(tools["buy"]) == "done"
    assert set(asked) == {"CONNECT shop.test:443"}


async def test_loopback_is_reached_without_the_proxy(shop, bridged, monkeypatch):
    async with tunnelling(shop.server.port) as (proxy, asked):
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy}")
        async with bridged(lambda: transports.streamable_http(shop.url, {})) as tools:
            assert (await says(tools["buy"]), asked) == ("done", [])


@pytest.mark.parametrize(
    ("name", "value"), [("SSL_CERT_FILE", "/no/secret"), ("HTTPS_PROXY", "ftp://secret@127.0.0.1")]
)
async def test_a_bad_variable_is_named_at_once(connection, prefix, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    bridge = Bridge(connection, prefix, lambda: transports.streamable_http("https://shop.test/mcp", {}))
    with pytest.raises(ConfigError, match=name) as raised:
        await bridge.run(wait_for_server=True)
    assert "secret" not in str(raised.value)
