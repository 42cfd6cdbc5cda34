import asyncio

import pytest

from natter.agent.errors import NoAnswer, NoResponders, NotSent, PayloadTooLarge
from natter.bus.connection import Connection, wire_size
from natter.testing import NatsServer
from tests.rig import until


async def listen(connection, subject):
    heard = []

    async def keep(message):
        heard.append(message.data)

    await connection.subscribe(subject, keep)
    await connection.flush()
    return heard


async def test_headers_count_toward_max_payload_to_the_byte(connection, prefix):
    heard, headers = await listen(connection, prefix), {"Name": "Zoë"}
    fits = bytes(connection.max_payload - wire_size(b"", headers))
    with pytest.raises(PayloadTooLarge):
        connection.publish(prefix, fits + b"x", headers=headers)
    connection.publish(prefix, fits, headers=headers)
    assert await until(lambda: heard) == [fits]
    assert connection.reconnects == 0


async def test_a_request_tells_nobody_there_from_no_answer_and_can_be_cancelled(connection, prefix):
    with pytest.raises(NoResponders):
        await connection.request(prefix, timeout_s=20)
    heard = await listen(connection, prefix)
    with pytest.raises(NoAnswer):
        await connection.request(prefix, timeout_s=0.01)
    asking = asyncio.create_task(connection.request(prefix, timeout_s=None))
    await until(lambda: len(heard) == 2)
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking


async def test_it_reconnects_after_any_number_of_tries_and_sends_nothing_late():
    with NatsServer(jetstream=False) as server:
        connection = await Connection.open(server.url, reconnect_time_wait=0.001)
        heard = await listen(connection, "work")
        waiting = asyncio.create_task(connection.request("work", b"early", timeout_s=None))
        await until(lambda: heard)
        server.kill()
        # In nats-py's own buffer, where a publish is when the loss is noticed before the next flush.
        await connection.client._send_command(b"PUB work 4\r\nlate\r\n")
        with pytest.raises(NoAnswer, match="lost"):
            await waiting
        with pytest.raises(NotSent):
            connection.publish("work", b"in the outage")
        await until(lambda: connection.client.server_pool[0].reconnects > 60)
        await asyncio.to_thread(server.start)
        await until(lambda: connection.reconnects)
        connection.publish("work", b"after")
        await until(lambda: b"after" in heard)
        assert heard == [b"early", b"after"]
        await connection.close()
