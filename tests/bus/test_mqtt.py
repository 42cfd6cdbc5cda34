"""paho-mqtt as a frontend, through nats-server's MQTT listener."""

import asyncio
import contextlib
import json

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from natter import tool
from natter.testing import NatsServer
from natter.testing.nats_server import free_port
from tests.rig import Rig, text_of, until


@pytest.fixture(scope="module")
def server():
    port = free_port()
    with NatsServer(config=f"server_name: one\nmqtt {{ listen: 127.0.0.1:{port} }}") as server:
        yield server.url, port


@pytest.fixture
async def rig(server, prefix):
    async with Rig(server[0], prefix) as rig:
        rig.mqtt_port = server[1]
        yield rig


class Phone:
    def __init__(self, rig):
        self.seen, self._rig, self._acks = [], rig, []
        self._client = Client(CallbackAPIVersion.VERSION2, client_id=rig.prefix, clean_session=False)
        self._client.on_message = lambda _, __, one: self.seen.append((one.topic, one.qos, json.loads(one.payload)))
        self._client.on_subscribe = lambda *_: self._acks.append(True)

    @contextlib.asynccontextmanager
    async def online(self, *topics, qos=1):
        self._client.connect("127.0.0.1", self._rig.mqtt_port)
        self._client.loop_start()
        try:
            if topics:
                self._acks.clear()
                self._client.subscribe([(topic.replace("natter", self._rig.prefix), qos) for topic in topics])
                await until(lambda: self._acks)
            yield
        finally:
            self._client.disconnect()
            await asyncio.to_thread(self._client.loop_stop)

    def publish(self, topic, **body):
        self._client.publish(topic.replace("natter", self._rig.prefix), json.dumps(body), qos=1)

    def on(self, topic):
        return [(qos, body) for name, qos, body in self.seen if name == topic.replace("natter", self._rig.prefix)]


@tool
def buy(value: str) -> str:
    return f"bought {value}"


@pytest.mark.parametrize(("setting", "asked", "given"), [(0, 1, 0), (1, 0, 0), (1, 1, 1)])
async def test_a_turn_comes_once_at_its_qos_and_a_repeat_fetches_the_reply(rig, setting, asked, given):
    await rig.start(nats={"mqtt_qos": setting, "partitions": 1})
    phone = Phone(rig)
    async with phone.online("natter/reply/ann", "natter/event/ann/+", "natter/delta/ann", qos=asked):
        phone.publish("natter/chat/ann", id="m1", content="hello")
        await until(lambda: phone.on("natter/reply/ann") and phone.on("natter/event/ann/agent_end"))
        phone.publish("natter/chat/ann", id="m1", content="hello")
        phone.publish("natter/chat/ann", id="m2", type="abort")
        await until(lambda: phone.on("natter/reply/ann")[-1][1]["kind"] == "command")

    first, again, _ = phone.on("natter/reply/ann")
    assert first == again
    assert (first[0], text_of(first[1]), len(rig.model.requests)) == (given, "heard hello", 1)
    assert [qos for qos, _ in phone.on("natter/event/ann/agent_end")] == [given]
    assert {qos for qos, _ in phone.on("natter/delta/ann")} == {0}


async def test_a_session_gets_the_approval_request_and_the_reply_that_it_missed(rig):
    await rig.start([buy], nats={"mqtt_qos": 1, "partitions": 1}, tools={"approval": ["buy"]})
    phone, requests = Phone(rig), "natter/event/ann/tool_approval_requested"
    async with phone.online("natter/reply/ann", requests):
        pass
    rig.send("ann", "call buy wine")
    await rig.event("tool_approval_requested")

    async with phone.online():
        [(_, request)] = await until(lambda: phone.on(requests))
    rig.send("ann", type="approve", call_id=request["call_id"], approved=True)
    await until(lambda: len(rig.replies) == 2)
    await until(rig.inbox_is_empty)

    async with phone.online():
        await until(lambda: "tool said bought wine" in [text_of(body) for _, body in phone.on("natter/reply/ann")])


async def test_sender_ids_with_dots_and_reply_topics(rig):
    await rig.start(nats={"mqtt_qos": 1, "partitions": 1, "reply_subjects": ["/.shop.v1//0.*"]})
    phone, own = Phone(rig), "natter/reply/ann%40example%2Ecom"
    async with phone.online(own, "/shop/v1.0/ann"):
        phone.publish("natter/chat/ann@example.com", id="raw", content="raw")
        phone.publish("natter/chat/ann%40example%2Ecom", content="one")
        await until(lambda: phone.on(own))
        address = {"senderId": "ann@example.com", "replyTopic": "/shop/v1.0/ann"}
        phone.publish("natter/chat", msgMeta=address, payload={"text": "two"})
        [(qos, copy)] = await until(lambda: phone.on("/shop/v1.0/ann"))

    assert (qos, copy["payload"]["text"]) == (1, "heard one|two")
    assert (await rig.reply("raw"))["sender_id"] == "ann@example//com"
