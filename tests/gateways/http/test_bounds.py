"""What one client can make a gateway hold."""

import asyncio
import contextlib
import json
import socket

from tests.gateways.http.door import read_until
from tests.rig import until

THREAD = "/v1/threads/t"


def metric(door, name):
    return door.gateway.metrics.registry.get_sample_value(f"natter_gateway_{name}")


async def in_pieces(size):
    for _ in range(size // 100):
        yield b" " * 100


@contextlib.contextmanager
def stalled(door, line, *headers, end="\r\n\r\n"):
    """A connection that sends this much of a request of ann's, and reads nothing."""
    head = [f"{line} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {door.token('ann')}", *headers]
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", int(door.url.rpartition(":")[2])))
        connection.sendall(("\r\n".join(head) + end).encode())
        yield connection


async def test_bodies_and_uploads_are_bounded_however_they_are_sent(rig, door):
    await rig.start()
    await door.start(limits={"message_bytes": 5000, "file_bytes": 20_000}, upload_bytes_per_hour=45_000)

    async def post(route, data, user="ann"):
        return await door.request("POST", f"{THREAD}/{route}", user, data=data)

    nested = b'{"content": "hi", "metadata": {"a": %b}}' % (b"[" * 2000 + b"]" * 2000)
    for data in json.dumps({"content": "a" * 5000}).encode(), in_pieces(5100), nested:
        assert (await post("messages", data)).refusal == (413, "too_large")
    for data in bytes(20_001), in_pieces(20_100):
        assert (await post("files", data)).refusal == (413, "too_large")
    for route, data in ("files", b""), ("messages", b""), ("messages", b"{"), ("messages", b'{"content": "\xff"}'):
        assert (await post(route, data)).refusal == (400, "invalid_message")
    uploads = [await post("files", bytes(20_000), user) for user in ("ann", "ann", "ann", "bob")]
    assert [answer.status for answer in uploads] == [201, 201, 429, 201]


async def test_streams_are_bounded_for_a_user_and_in_all_and_a_closed_one_is_given_back(rig, door):
    await rig.start()
    await door.start(streams_per_user=2, streams=3)

    async with contextlib.AsyncExitStack() as stack:
        for _ in range(2):
            await stack.enter_async_context(door.stream("GET", "/v1/events", "ann"))
        assert (await door.request("GET", "/v1/events", "ann")).refusal == (429, "rate_limited")
        assert (await door.request("GET", "/v1/threads", "ann")).status == 200
        await stack.enter_async_context(door.stream("GET", "/v1/events", "bob"))
        assert (await door.request("GET", "/v1/events", "cy")).refusal == (503, "busy")

    await until(lambda: metric(door, "streams") == 0)
    assert (await door.request("POST", f"{THREAD}/messages", "ann", {"content": "hi"})).status == 200


async def test_a_users_unfinished_requests_are_bounded(rig, door):
    await rig.start()
    await door.start(streams_per_user=1, requests_per_user=1)

    async def status_is(status, user="ann"):
        return (await door.request("GET", "/v1/threads", user)).status == status

    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(stalled(door, f"POST {THREAD}/messages", "Content-Length: 1000"))
        await until(lambda: status_is(429))
        assert await status_is(200, "bob")
    await until(lambda: status_is(200))
    assert (
        door.gateway.metrics.registry.get_sample_value(
            "natter_gateway_requests_total",
            {"route": "/v1/threads/{thread}/messages", "method": "POST", "status": "500"},
        )
        is None
    )


async def test_clients_that_stop_sending_or_reading_are_dropped_and_an_idle_stream_is_not(rig, door):
    await rig.start()
    await door.start(client_timeout_s=0.5)
    delta = {"type": "message_update", "entry_id": "e", "kind": "text", "offset": 0, "delta": "a" * 200_000}

    async def has_dropped_the_reader():
        rig.publish("delta.ann", delta)
        await rig.connection.flush()
        return metric(door, "streams") == 1

    async with door.stream("GET", "/v1/events", "bob") as frames:
        with (
            stalled(door, "GET /v1/threads", end=""),
            stalled(door, f"POST {THREAD}/files", "Content-Length: 1000"),
            stalled(door, "GET /v1/events"),
        ):
            await until(lambda: metric(door, "streams") == 2)
            await until(has_dropped_the_reader)
            await until(lambda: metric(door, "slow_clients_total") == 3)
        await rig.answer("bob", "hi")
        assert await read_until(frames, {"kind": "answer"})


async def test_a_message_that_nobody_answers_in_time_is_accepted(rig, door):
    await rig.stop(await rig.start())
    await door.start(reply_timeout_s=0.05)

    answer = await door.request("POST", f"{THREAD}/messages", body={"content": "hi"})

    assert answer.status == 202
    await rig.start()
    assert (await asyncio.wait_for(rig.reply(answer.body["id"]), 20))["status"] == "ok"
    assert len(rig.model.requests) == 1
