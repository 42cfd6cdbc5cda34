"""What servers and proxies do to a connection, played on bare sockets."""

import asyncio
import contextlib
import gzip
import re
import ssl
import types

import httpx
import pytest
import trustme

from natter.agent.errors import ModelRejected, ModelUnavailable
from natter.agent.messages import Text
from tests.llm.wire import OK, RawServer, ask, user

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(OK), OK)


@contextlib.asynccontextmanager
async def listening(converse):
    """Calls `converse` for each connection, and hangs up when it returns."""
    server = types.SimpleNamespace(connections=0)

    async def accept(reader, writer):
        server.connections += 1
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            await converse(reader, writer)

    listener = await asyncio.start_server(accept, "127.0.0.1", 0)
    server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    with contextlib.closing(listener):
        yield server


async def read_request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.lower().partition(b"content-length: ")[2].split()[0]))


def answering(response):
    async def converse(reader, writer):
        await read_request(reader)
        writer.write(response)

    return listening(converse)


@pytest.mark.parametrize(
    "response",
    [
        pytest.param(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + ANSWER, id="after early hints"),
        pytest.param(b"HTTP/1.1 100 Continue\r\n\r\n" + ANSWER, id="after a continue"),
        pytest.param(b"HTTP/1.0 200 OK\r\n\r\n" + OK, id="ended by hanging up"),
        pytest.param(b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(OK), id="compressed unasked"),
    ],
)
async def test_an_answer_is_read_in_any_framing(connect, response):
    async with answering(response) as server:
        assert (await connect(server, attempts=1).complete(ask())).content == [Text("ok")]


@pytest.mark.parametrize("response", [b"", b"SSH-2.0-OpenSSH\r\n\r\n", ANSWER[:20], ANSWER[:60]])
async def test_what_is_no_whole_response_is_a_failed_connection_and_tried_again(connect, response):
    async with answering(response) as server:
        with pytest.raises(ModelUnavailable, match="connection to the model failed"):
            await connect(server, attempts=2).complete(ask())
        assert server.connections == 2


async def test_a_connection_that_the_server_closed_after_its_answer_costs_no_call(connect):
    async with answering(ANSWER) as server:
        model = connect(server, attempts=2)
        assert [(await model.complete(ask())).content for _ in range(3)] == [[Text("ok")]] * 3


async def test_a_refusal_is_heard_while_the_request_is_still_being_sent(connect):
    finished = asyncio.Event()

    async def refuse_unread(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 7\r\n\r\nnot you")
        await finished.wait()

    async with listening(refuse_unread) as server:
        model = connect(server, attempts=1)
        for _ in range(2):
            with pytest.raises(ModelRejected, match="403"):
                await model.complete(ask(user("x" * 30_000_000)))
        await model.aclose()
        finished.set()
        assert server.connections == 2


async def test_https_goes_through_a_tunnel_whose_login_the_model_never_sees(connect, tmp_path, monkeypatch):
    authority, context, asked = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("model.localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca")

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        from_model, to_model = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(copy(reader, to_model), copy(from_model, writer))

    async with RawServer(context) as server, listening(tunnel) as proxy:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//ann:p%40ss@"))
        model = connect(server, base_url="https://model.localhost/v1", attempts=1)
        assert [(await model.complete(ask())).content for _ in range(2)] == [[Text("ok")]] * 2
        await model.aclose()
    [head] = asked
    assert head.startswith(b"CONNECT model.localhost:443 ")
    assert re.search(rb"(?i:Proxy-Authorization): Basic YW5uOnBAc3M=", head)
    assert [(seen.url, seen.headers.get("Proxy-Authorization")) for seen in server.seen] == [
        ("/v1/chat/completions", None)
    ] * 2


async def test_a_tunnel_that_is_refused_says_so_without_the_password(connect, monkeypatch):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")

    async with listening(refuse) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//ann:hunter2@"))
        with pytest.raises(ModelUnavailable, match="407") as failure:
            await connect(proxy, base_url="https://model.localhost/v1", attempts=1).complete(ask())
    assert "hunter2" not in str(failure.value)


async def test_a_header_with_a_line_break_is_never_sent(server, connect):
    with pytest.raises(ModelRejected, match="one line"):
        await connect(server).complete(ask(headers={"X-A": "1\r\nX-B: 2"}))
    assert not server.seen


async def test_a_whole_answer_counts_if_the_connection_breaks_before_it_is_read(connect):
    hung_up = asyncio.Event()

    async def leave_out_the_last_chunk(reader, writer):
        await read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(OK), OK))
        writer.write_eof()
        await reader.read()
        hung_up.set()

    async with listening(leave_out_the_last_chunk) as server:
        answer = await connect(server, attempts=1).complete(ask(on_response=lambda *_: hung_up.wait()))
    assert answer.content == [Text("ok")]


async def test_many_streams_are_answered_by_a_server_that_always_breaks_off_at_the_end(connect):
    everyone = asyncio.Barrier(40)

    async def leave_out_the_last_chunk(reader, writer):
        await read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        await everyone.wait()
        for piece in (b" ", b" ", b" ", OK):
            await asyncio.sleep(0.002)
            writer.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    async with listening(leave_out_the_last_chunk) as server:
        model = connect(server, attempts=1)
        answers = await asyncio.gather(*(model.complete(ask()) for _ in range(40)))
    assert all(answer.content == [Text("ok")] for answer in answers)
