import base64
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from tests.rig import until

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.fixture
async def frontend(rig):
    """An older frontend with subjects of its own."""

    class Frontend:
        inbox, topic = f"shop{rig.prefix}.send", f"shop{rig.prefix}.receive"
        received = ()

        async def start(self, agent=None, **nats):
            self.received = await rig.collect(self.topic)
            nats |= {"inbox_subjects": [self.inbox], "reply_subjects": [self.topic]}
            await rig.start(nats=nats, agent={"name": "Sommelier"} | (agent or {}))

        async def ask(self, body):
            count = len(self.received)
            rig.connection.publish(self.inbox, json.dumps(body).encode())
            return (await until(lambda: self.received[count:]))[0]

        async def msg_meta(self, payload=None, **meta):
            defaults = {"msgId": f"e{len(self.received)}", "senderId": "0938", "replyTopic": self.topic}
            return await self.ask({"msgMeta": defaults | meta, "payload": payload})

        async def msghandler(self, *payloads):
            head = {"correlation_id": "corr", "msg_id": f"h{len(self.received)}", "sender_id": "0938"}
            answer = await self.ask(head | {"reply_to": self.topic, "payloads": payloads})
            return answer | {"text": base64.b64decode(answer["payloads"][0]["data"]).decode()}

    return Frontend()


def payload(payload_type, data):
    return {"payload_type": payload_type, "transport": "direct", "data": base64.b64encode(data).decode()}


def link(payload_type, url):
    return {"payload_type": payload_type, "transport": "link", "encoding": "none", "data": str(url)}


async def test_msg_meta_is_answered_in_kind_and_the_outbox_still_names_the_input(rig, frontend):
    await frontend.start()

    await frontend.msg_meta({"text": "one"})
    answer = await frontend.msg_meta({"txt": "two"}, msgId="e5c0", msgPurpose="updateStatus")

    meta = answer["msgMeta"]
    assert answer["payload"] == {"alias": "Sommelier", "text": "heard one|two"}
    assert (meta["replyToMsgId"], meta["sendTopic"], meta["senderName"]) == ("e5c0", frontend.topic, "Sommelier")
    assert meta["msgId"] != "e5c0" and meta["timestamp"]
    assert (await rig.reply("e5c0"))["payload"] == answer["payload"]


async def test_msg_meta_purposes_and_reset_phrases(rig, frontend):
    await frontend.start({"reset_phrases": ["new topic"]})

    await frontend.msg_meta(msgPurpose="initialize")
    await rig.event("session_start")
    assert not rig.model.requests

    for forget in ({"payload": {"text": "NEW Topic"}}, {"msgPurpose": "delete session"}):
        await frontend.msg_meta({"text": "old"})
        await frontend.msg_meta(**forget)
        assert (await frontend.msg_meta({"text": "new"}))["payload"]["text"] == "heard new"
    assert (await frontend.msg_meta({}))["payload"]["text"].startswith("Error (invalid_message)")


async def test_a_reply_topic_outside_the_list_is_refused(rig, frontend):
    await frontend.start()

    rig.publish("chat", {"msgMeta": {"msgId": "e", "senderId": "1", "replyTopic": "x.y"}, "payload": {"text": "hi"}})

    assert (await rig.reply("e"))["error"]["code"] == "invalid_message"


async def test_msghandler_carries_text_images_and_user_messages(rig, frontend):
    await frontend.start()

    first = await frontend.msghandler(payload("text", "café".encode()), payload("image", PNG))
    second = await frontend.msghandler(payload("dictionary", b'{"role": "user", "content": "two"}'))

    assert (first["correlation_id"], first["reply_to_msg_id"], first["receiver_id"]) == ("corr", "h0", "0938")
    assert rig.model.requests[0]["messages"][-1]["content"][1]["image_url"]["url"].startswith("data:image/png;")
    assert second["text"] == "heard café|two"


async def test_a_payload_that_cannot_be_read_is_named_in_the_refusal(frontend):
    await frontend.start()

    assert "arrowtable" in (await frontend.msghandler(payload("arrowtable", b"x")))["text"]
    assert "base64" in (await frontend.msghandler({"payload_type": "text", "data": "!!"}))["text"]
    assert "PNG" in (await frontend.msghandler(payload("image", b"no image")))["text"]


async def test_links_are_fetched_only_from_listed_servers_within_the_cap_and_without_redirects(rig, frontend):
    fetched = []

    async def serve(request):
        fetched.append(request.path)
        if request.path.endswith("moved"):
            raise web.HTTPFound("/private/secret")
        return web.Response(body=bytes(21 << 20) if request.path.endswith("huge") else b"from a file")

    app = web.Application()
    app.router.add_get("/{path:.*}", serve)
    async with HttpServer(app) as files:
        base = f"http://127.0.0.1:{files.port}"
        await frontend.start(file_servers=[f"{base}/files"])

        paths = [
            "files/a",
            "private/secret",
            "files/../private/secret",
            "files/%2e%2e/private/x",
            "files/moved",
            "files/huge",
        ]
        texts = [(await frontend.msghandler(link("text", f"{base}/{path}")))["text"] for path in paths]

    expected = ["heard from a file", "file_servers", "file_servers", "file_servers", "302", "too_large"]
    assert all(part in text for part, text in zip(expected, texts, strict=True)), texts
    assert fetched == ["/files/a", "/files/moved", "/files/huge"]
