"""msghandler links, with a stand-in for Plik that keeps to its routes, headers and field names."""

import base64
import json
import uuid

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from natter.testing import call
from tests.rig import text_of, until

LARGE = "x" * 1_100_000


class Plik:
    def __init__(self):
        self.uploads, self.is_down = {}, False
        self.app = web.Application(client_max_size=8 << 20)
        self.app.router.add_post("/upload", self.create)
        self.app.router.add_post("/file/{upload}", self.add)
        self.app.router.add_get("/file/{upload}/{file}/{name}", self.get)
        self.app.router.add_delete("/upload/{upload}", self.remove)

    async def create(self, request):
        if self.is_down or request.headers.get("X-PlikToken") != "of-natter":
            raise web.HTTPBadRequest(text="anonymous uploads are disabled")
        upload = {"id": uuid.uuid4().hex, "uploadToken": uuid.uuid4().hex, "downloadDomain": ""} | await request.json()
        self.uploads[upload["id"]] = upload
        return web.json_response(upload)

    async def add(self, request):
        upload, file = self._owned(request), (await request.post())["file"]
        with file.file:
            upload["f1", file.filename] = file.file.read()
        return web.json_response({"id": "f1", "fileName": file.filename, "status": "uploaded"})

    async def get(self, request):
        return web.Response(body=self.read(request.path))

    async def remove(self, request):
        del self.uploads[self._owned(request)["id"]]
        return web.Response(text="ok")

    def read(self, url):
        upload, file, name = url.split("/")[-3:]
        return self.uploads[upload][file, name]

    def data_of(self, envelope):
        [payload] = envelope["payloads"]
        return self.read(payload["data"]) if payload["transport"] == "link" else base64.b64decode(payload["data"])

    def linked(self, value):
        self.uploads["answer"] = {("f1", "a"): json.dumps(value).encode()}
        payload = {"payload_type": "dictionary", "transport": "link", "data": f"{self.url}/file/answer/f1/a"}
        return json.dumps({"payloads": [payload]}).encode()

    def _owned(self, request):
        upload = self.uploads[request.match_info["upload"]]
        if request.headers.get("X-UploadToken") != upload["uploadToken"]:
            raise web.HTTPForbidden
        return upload


@pytest.fixture
async def plik(tmp_path):
    plik = Plik()
    (tmp_path / "token").write_text("of-natter\n")
    async with TestServer(plik.app, host="127.0.0.1") as server:
        plik.url = f"http://127.0.0.1:{server.port}"
        plik.nats = {"plik_url": plik.url, "plik_token_file": str(tmp_path / "token"), "partitions": 1}
        plik.nats["file_servers"] = [f"{plik.url}/file/"]
        yield plik


async def serve(rig, plik, answer):
    """A msghandler service that answers everything with a link."""

    async def on_request(message):
        rig.connection.publish(message.reply, plik.linked(answer(json.loads(plik.data_of(json.loads(message.data))))))

    await rig.connection.subscribe(subject := f"old.{rig.prefix}", on_request)
    return subject


async def test_a_tool_server_gets_and_gives_links(rig, plik):
    sizes = []

    def answer(request):
        if request["method"] == "tools/list":
            return {"result": {"tools": [{"name": "measure"}]}}
        sizes.append(len(request["params"]["arguments"]["text"]))
        return {"result": {"content": [{"type": "text", "text": "measured"}]}}

    server = {"name": "old", "subject": await serve(rig, plik, answer), "envelope": "msghandler"}
    await rig.start(mcp=[server], nats=plik.nats, llm={"context_window": 10_000_000, "stream": False})
    rig.model.script = lambda r: (
        call("measure", {"text": LARGE}) if len(r["messages"]) == 2 else text_of(r["messages"][-1])
    )

    assert await rig.answer("ann", "go") == "measured"
    assert list(plik.uploads) == ["answer"]
    plik.is_down = True
    refused = await rig.answer("bob", "go")
    assert "did not run" in refused and "anonymous uploads are disabled" in refused
    assert sizes == [len(LARGE)]


async def test_a_model_gateway_gets_and_gives_links_and_a_long_reply_is_one(rig, plik):
    subject = await serve(rig, plik, lambda request: {"content": f"{len(request['messages'])}{LARGE}"})
    llm = {"api": "nats", "subject": subject, "base_url": None, "context_window": 10_000_000}
    await rig.start(nats=plik.nats, llm=llm)
    copies = await rig.collect(inbox := f"_INBOX.{rig.prefix}")
    envelope = {"reply_to": inbox, "payloads": [{"payload_type": "text", "encoding": "none", "data": "hi"}]}

    for count in (1, 2):  # the second request holds the first answer
        rig.publish("chat.ann", envelope)
        await until(lambda count=count: len(copies) == count)
    plik.is_down = True
    rig.publish("chat.bob", envelope)
    await until(lambda: len(copies) == 3)

    assert [plik.data_of(copy).decode() for copy in copies[:2]] == [f"2{LARGE}", f"4{LARGE}"]
    assert [upload.get("ttl") for upload in plik.uploads.values()] == [None, 86400, 86400]
    assert 200_000 < len(plik.data_of(copies[2])) < 300_000


@pytest.mark.parametrize(("folder", "cause"), [("other", "nats.file_servers"), ("file", "limits.file_bytes")])
async def test_a_link_outside_the_list_or_over_the_limit_is_not_read(rig, plik, folder, cause):
    subject = await serve(rig, plik, lambda _: {"content": "x" * 200})
    llm = {"api": "nats", "subject": subject, "base_url": None, "attempts": 1}
    nats = {"file_servers": [f"{plik.url}/{folder}/"], "partitions": 1}
    await rig.start(nats=nats, llm=llm, limits={"file_bytes": 100})

    assert cause in (await rig.ask("ann", "hi"))["error"]["message"]
