"""What a client library would refuse to send, written straight to the socket of the test's own server."""

import asyncio
import json
import urllib.parse

import pytest

from tests.rig import text_of, until

TOKENS = [b"\xff\xfe", b"a\x0cb", b"a\x0bb", b"a\x00b", b"*", b">", b"a.*.>", b"%", b"%FF", b"%0D%0A", b"x" * 3900]
HEADERS = [
    b"NATS/1.0",
    b"x",
    b"NATS/1.0 \xff\xfe\xfd\r\n\r\n",
    b"NATS/1.0 503\r\n\r\n",
    b"NATS/1.0 100 Idle Heartbeat\r\nNats-Last-Consumer: x\r\n\r\n",
    b"NATS/1.0\r\n\xff: \xfe\r\nno colon\r\n\r\n",
    b"NATS/1.0\r\ntraceparent: \xff\nPUB x 0\r\n\r\n",
    b"NATS/1.0\r\nNatter-Origin: key soon\r\nNats-Msg-Id: {id}\r\n\r\n",
    b"NATS/1.0\r\nNatter-Reply-To: _INBOX.a b\n\xff\r\n\r\n",
]


async def send_raw(url, frames):
    address = urllib.parse.urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(b'CONNECT {"verbose": false, "headers": true}\r\n' + b"".join(frames) + b"PING\r\n")
    await reader.readuntil(b"PONG\r\n")
    writer.close()


def frame(subject, body, headers=b"", reply=b""):
    sizes = b"%d %d" % (len(headers), len(headers + body)) if headers else b"%d" % len(body)
    return b"%s %s %s %s\r\n%s%s\r\n" % (b"HPUB" if headers else b"PUB", subject, reply, sizes, headers, body)


async def test_any_subject_ends_in_a_reply_or_a_dead_letter(rig):
    service, prefix = await rig.start(), rig.prefix.encode()
    await send_raw(rig.nats_url, [frame(b"%s.chat.%s" % (prefix, token), b"hello") for token in TOKENS])
    await until(lambda: len(rig.replies) + len(rig.dead) == len(TOKENS))
    assert {reply["sender_id"] for reply in rig.replies} == {"a\fb", "a\vb", "a\0b", "*", ">", "a.*.>", "%", "\r\n"}
    assert {text_of(reply) for reply in rig.replies} == {"heard hello"}
    await until(rig.inbox_is_empty)
    assert service.connection.reconnects == 0


async def test_any_header_block_ends_in_a_reply(rig):
    service, frames, ids = await rig.start(), [], []
    for subject in (f"{rig.prefix}.chat.ann", f"{rig.prefix}.chat"):
        for headers in HEADERS:
            ids.append(f"m{len(ids)}")
            body = json.dumps({"id": ids[-1], "sender_id": "ann", "type": "name", "name": "x"}).encode()
            frames.append(frame(subject.encode(), body, headers.replace(b"{id}", ids[-1].encode())))
    await send_raw(rig.nats_url, frames)
    statuses = [(await rig.reply(one))["status"] for one in ids]
    assert statuses == (["ok"] * (len(HEADERS) - 1) + ["error"]) * 2
    await until(rig.inbox_is_empty)
    assert service.connection.reconnects == 0


async def test_the_api_outlives_any_subject_and_reply_subject(rig):
    service, prefix = await rig.start(), rig.prefix.encode()
    frames = [
        frame(b"%s.api.%s.%s" % (prefix, verb, token), b"", reply=reply)
        for verb in (b"state", b"ask")
        for token in TOKENS
        for reply in (b"_INBOX.\xff", b"_INBOX.a\x0cb")
    ]
    await send_raw(rig.nats_url, frames)
    assert text_of(await rig.api("ask", "ann", content="hello")) == "heard hello"
    assert service.connection.reconnects == 0


async def test_receipts_that_a_client_aims_at_natters_own_subjects_change_nothing(rig):
    service, names = await rig.start(), rig.names

    async def aim_receipts():
        before = (await rig.js.info(names.journal_stream)).state.messages
        for target in (names.snapshot("ann"), names.journal("ann"), names.journal_part("ann"), names.journal("ann")):
            rig.connection.publish(names.chat("mallory"), b"", reply=target)
        await rig.connection.flush()

        async def landed():
            return (await rig.js.info(names.journal_stream)).state.messages == before + 3

        await until(landed)

    await aim_receipts()
    assert await rig.answer("ann", "one") == "heard one"
    await aim_receipts()
    assert await rig.answer("ann", "two") == "heard one|two"
    await aim_receipts()
    await rig.crash(service, forget=True)
    await rig.start()
    assert await rig.answer("ann", "three") == "heard one|two|three"
    assert len(rig.model.requests) == 3


async def test_a_carriage_return_in_a_subject_holds_up_nobody(rig):
    service, prefix = await rig.start(nats={"partitions": 1}), rig.prefix.encode()
    frames = [frame(b"%s.chat.a\rb" % prefix, b"hello"), frame(b"%s.api.state.ann" % prefix, b"", reply=b"_INBOX.a\rb")]
    await send_raw(rig.nats_url, frames)
    assert await rig.answer("ann", "next") == "heard next"
    await until(lambda: any(reply["sender_id"] == "a\rb" for reply in rig.replies))
    assert service.connection.reconnects == 0


async def test_a_long_reply_subject_that_is_not_utf8_does_not_end_the_replica(rig):
    service, pongs = await rig.start(), await rig.collect("_INBOX.pong")
    replies = (b"_INBOX." + b"\xff" * 2000, b"_INBOX.pong")
    await send_raw(rig.nats_url, [frame(b"$SRV.PING.natter", b"", reply=reply) for reply in replies])
    await until(lambda: pongs)
    assert await rig.answer("ann", "hello") == "heard hello"
    assert service.connection.reconnects == 0


@pytest.mark.parametrize("verb", ["PING", "INFO", "STATS"])
@pytest.mark.parametrize("name", ["natter", "agents"])
async def test_discovery_is_answered_only_on_an_allowed_reply_subject(rig, verb, name):
    await rig.start(synadia={"enabled": True})
    elsewhere, inbox = await rig.collect(f"{rig.prefix}-elsewhere"), await rig.collect(f"_INBOX.{rig.prefix}")
    for reply in (f"{rig.prefix}-elsewhere", f"_INBOX.{rig.prefix}"):
        rig.connection.publish(f"$SRV.{verb}.{name}", reply=reply)
    await until(lambda: inbox)
    assert not elsewhere
