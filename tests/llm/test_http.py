import asyncio
import gc
import shutil
import ssl
import subprocess
import tracemalloc

import pytest
from aiohttp import web

from natter.agent.errors import ConfigError, ModelRejected, ModelUnavailable
from natter.agent.messages import Text, text_of
from natter.llm import provider
from natter.llm.http import SharedTimer
from natter.testing import say
from tests.llm.wire import OK, RawServer, ask, error, user


@pytest.mark.parametrize(
    ("api", "given", "expected"),
    [
        *[("openai", path, "/v1/chat/completions") for path in ("", "/", "/v1", "/v1/", "/v1/chat/completions/")],
        ("openai", "/chat/completions", "/chat/completions"),
        ("openai", "/a%20b/openai?v=1", "/a%20b/openai/chat/completions?v=1"),
        *[("anthropic", path, "/v1/messages") for path in ("", "/v1/", "/v1/messages")],
        ("anthropic", "/anthropic", "/anthropic/v1/messages"),
    ],
)
async def test_a_base_url_works_in_any_of_its_usual_forms(server, connect, api, given, expected):
    await connect(server, api=api, base_url=server.url + given).complete(ask())
    assert server.seen[0].url == expected


async def test_extra_headers_query_and_body_are_sent(server, connect):
    model = connect(server, headers={"X-A": "1", "X-B": "2"}, query={"q": "a b&"}, body={"top_k": 3})
    await model.complete(ask(headers={"x-b": "3"}))
    await model.complete(ask())
    assert [(seen.headers["X-A"], seen.headers.getall("X-B")) for seen in server.seen] == [("1", ["3"]), ("1", ["2"])]
    assert (server.seen[0].url.partition("?")[2], server.body["top_k"]) == ("q=a+b%26", 3)
    with pytest.raises(ModelRejected, match="one line of ASCII"):
        await model.complete(ask(headers={"X-A": "1\r\nX-C: 2"}))


async def test_hooks_give_the_key_edit_the_payload_and_see_each_response(server, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "configured")
    server.answers = [error(503, "later", **{"X-Left": "0"})]
    given, responses = iter(["fresh", None]), []

    async def get_api_key(model):
        return next(given)

    async def edit_payload(payload):
        return payload | {"user": payload["messages"][0]["content"]}

    async def on_response(status, headers):
        responses.append((status, headers.get("x-left")))

    await connect(server).complete(ask(get_api_key=get_api_key, edit_payload=edit_payload, on_response=on_response))
    assert [seen.headers["Authorization"] for seen in server.seen] == ["Bearer fresh", "Bearer configured"]
    assert (responses, server.body["user"]) == ([(503, "0"), (200, None)], "hi")


@pytest.mark.parametrize("settings", [{"api_key_env": "UNSET_API_KEY"}, {"api_key_env": ""}, {"provider": "groq"}])
async def test_no_key_is_sent_unless_its_own_variable_is_set(server, connect, monkeypatch, settings):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    await connect(server, **settings).complete(ask())
    assert "Authorization" not in server.seen[0].headers


async def test_a_key_file_may_be_rotated(server, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(provider, "_REREAD_S", -1)
    (file := tmp_path / "key").write_text("first\n")
    model = connect(server, api_key_file=str(file), api_key_header="X-Key")
    for contents in ("", "second", ""):
        file.write_text(contents)
        await model.complete(ask())
    assert [seen.headers["X-Key"] for seen in server.seen] == ["first", "second", "second"]


@pytest.mark.parametrize("size", [10, 1_048_000, 1_049_000])
async def test_a_body_of_any_size_is_sent_with_its_length(server, connect, size):
    await connect(server).complete(ask(user("x" * size)))
    [seen] = server.seen
    assert (int(seen.headers["Content-Length"]), len(seen.body["messages"][0]["content"])) == (len(seen.raw), size)


async def test_a_connection_is_used_again(server, connect):
    model = connect(server)
    for _ in range(3):
        await model.complete(ask())
    assert len({seen.peer for seen in server.seen}) == 1


async def test_a_cookie_is_never_sent_back_and_a_redirect_is_not_followed(server, connect):
    server.answers = [error(503, "later", **{"Set-Cookie": "who=ann"}), error(307, "", Location="/elsewhere")]
    with pytest.raises(ModelRejected, match="a redirect"):
        await connect(server, base_url=server.url.replace("127.0.0.1", "localhost")).complete(ask())
    assert [seen.headers.get("Cookie") for seen in server.seen] == [None, None]


async def test_a_key_in_the_query_stays_out_of_httpxs_log(server, connect, caplog):
    with caplog.at_level("DEBUG", "httpx"):
        await connect(server, query={"key": "hunter2"}).complete(ask())
    assert "hunter2" in server.seen[0].url and "hunter2" not in caplog.text


async def test_a_requests_body_is_freed_without_the_garbage_collector(server, connect):
    model = connect(server)
    await model.complete(ask())
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            await model.complete(ask(user("x" * 500_000)))
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/llm/api.py")])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(trace.size for trace in held.traces) < 1_500_000


async def test_calls_do_not_queue_for_a_connection(server, connect):
    everyone = asyncio.Barrier(120)

    async def together(http):
        await everyone.wait()
        return web.Response(body=OK)

    server.answers, model = [together] * 120, connect(server)
    answers = await asyncio.gather(*(model.complete(ask()) for _ in range(120)))
    assert all(answer.content == [Text("ok")] for answer in answers)


async def test_cancelling_a_call_closes_its_request(strict, connect):
    strict.script = [say("word " * 100, pace_s=60), "ok"]
    model, began = connect(strict), asyncio.Event()
    task = asyncio.create_task(model.complete(ask(on_delta=lambda *_: began.set())))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    while not strict.disconnects:
        await asyncio.sleep(0.005)
    assert (await model.complete(ask())).content == [Text("ok")]


async def test_the_environments_proxy_is_used_but_not_for_loopback(server, connect, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.replace("//", "//ann:pw@"))
    await connect(server, base_url="http://model.localhost/v1").complete(ask())
    await connect(server).complete(ask())
    proxied, direct = server.seen
    assert proxied.headers["Host"] == "model.localhost"
    assert proxied.headers["Proxy-Authorization"] == "Basic YW5uOnB3"
    assert "Proxy-Authorization" not in direct.headers


async def test_a_proxy_that_cannot_be_used_stops_the_start_unless_it_is_bypassed(server, connect, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", server.url.replace("http", "socks5"))
    with pytest.raises(ConfigError, match="ALL_PROXY"):
        connect(server, base_url="http://model.localhost")
    monkeypatch.setenv("NO_PROXY", ".localhost")
    assert connect(server, base_url="http://model.localhost").name == "m"


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
async def test_a_private_certificate_is_trusted_only_when_the_environment_names_it(connect, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {subject}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    async with RawServer(context) as server:
        with pytest.raises(ModelUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await connect(server, attempts=1).complete(ask())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert (await connect(server).complete(ask())).content == [Text("ok")]


async def test_a_cancelled_sleeper_keeps_no_other_from_this_beat_or_the_next():
    beat, loop = SharedTimer(), asyncio.get_running_loop()
    for _ in range(2):
        cancelled, patient = beat.wait(loop), beat.wait(loop)
        cancelled.cancel()
        assert not patient.done()
        assert await patient is None


async def test_many_fast_streams_are_each_read_whole_and_in_order(strict, connect):
    text, model = " ".join(map(str, range(30))), connect(strict)
    strict.script, heard = lambda request: say(text, pace_s=0.005), [[] for _ in range(64)]
    await model.complete(ask())  # Streams are read once a beat only after one has ended cleanly.
    requests = [ask(on_delta=lambda _, piece, pieces=pieces: pieces.append(piece)) for pieces in heard]
    answers = await asyncio.gather(*map(model.complete, requests))
    assert {text_of(answer.content) for answer in answers} == {"".join(pieces) for pieces in heard} == {text}
