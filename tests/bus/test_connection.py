import asyncio
import signal
import time

import pytest

from natter.agent.errors import NoAnswer, NoResponders, NotSent, PayloadTooLarge
from natter.bus.connection import Connection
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
    fits = bytes(connection.max_payload - len("NATS/1.0\r\nName: Zoë\r\n\r\n".encode()))
    with pytest.raises(PayloadTooLarge):
        connection.publish(prefix, fits + b"x", headers=headers)
    connection.publish(prefix, fits, headers=headers)
    assert await until(lambda: heard) == [fits]
    assert connection.reconnects == 0


@pytest.mark.parametrize(
    "message",
    [
        *[{"subject": subject} for subject in ("", "a b", "a\tb", "a\r\nPUB b 0", "\ud800")],
        {"subject": "a", "reply": "b 0\r\n"},
        *[{"subject": "a", "headers": {name: "x"}} for name in ("", "A: B", "A\n", "Zoë")],
        {"subject": "a", "headers": {"A": "\ud800"}},
    ],
    ids=ascii,
)
async def test_what_would_break_the_protocol_is_refused_and_the_connection_lives(connection, prefix, message):
    heard = await listen(connection, prefix)
    with pytest.raises(NotSent, match=r"subject|header"):
        connection.publish(**message)
    connection.publish(prefix, b"next")
    assert (await until(lambda: heard), connection.reconnects) == ([b"next"], 0)


async def test_a_line_break_in_a_value_starts_no_other_header(connection, prefix):
    heard = []
    await connection.client.subscribe_inline(prefix, heard.append)
    connection.publish(prefix, b"body", headers={"A": "1\r\nB: 2\r\n\r\n"})
    [message] = await until(lambda: heard)
    assert (message.headers, message.data) == ({"A": "1  B: 2"}, b"body")


async def test_an_inline_handler_that_raises_gets_the_next_message(connection, prefix):
    heard = []
    await connection.client.subscribe_inline(prefix, lambda message: heard.append(int(message.data)))
    connection.publish(prefix, b"one")
    connection.publish(prefix, b"2")
    assert await until(lambda: heard) == [2]
    assert isinstance(connection.last_error, ValueError)


async def test_each_request_has_its_own_timeout(connection, prefix):
    heard = await listen(connection, prefix)
    patient = asyncio.create_task(connection.request(prefix, timeout_s=3600))
    await until(lambda: heard)
    hasty = [connection.request(prefix, timeout_s=timeout_s) for timeout_s in (0.1, 0.01, 0.05)]
    assert [type(outcome) for outcome in await asyncio.gather(*hasty, return_exceptions=True)] == [NoAnswer] * 3
    assert not patient.done()
    await connection.close()
    with pytest.raises(NoAnswer, match="connection"):
        await patient


async def test_a_request_still_buffered_when_the_connection_is_lost_is_known_to_be_unsent():
    with NatsServer(jetstream=False) as server:
        if not server.process:
            pytest.skip("needs a server that can be frozen")
        connection = await Connection.open(server.url)
        server.process.send_signal(signal.SIGSTOP)
        # More than the socket takes, so the flusher stops. In some Pythons its own `writelines` would not stop it.
        connection.client._transport.write(b"PONG\r\n" * 7_000_000)
        connection.publish("last.to.be.written")
        await until(lambda: not connection.client.pending_data_size)
        asking = asyncio.create_task(connection.request("work", timeout_s=None, survive_disconnect=True))
        await until(lambda: connection.client.pending_data_size)
        server.kill()
        with pytest.raises(NotSent, match="lost"):
            await asking
        await connection.close()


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


async def test_a_frozen_server_is_left_for_another_however_much_is_still_to_be_written():
    with NatsServer(jetstream=False) as frozen, NatsServer(jetstream=False) as other:
        if not frozen.process:
            pytest.skip("needs a server that can be frozen")
        connection = await Connection.open([frozen.url, other.url], dont_randomize=True, ping_interval=0.2)
        frozen.process.send_signal(signal.SIGSTOP)
        for _ in range(40):
            connection.publish("more.than.the.socket.takes", bytes(1_000_000))
        await until(lambda: connection.reconnects)
        await connection.close()


def test_a_reset_during_the_handshake_does_not_end_reconnecting_under_uvloop(nats_url):
    async def reconnect():
        connection = await Connection.open(nats_url, reconnect_time_wait=0.001)
        client = connection.client

        async def lose_the_socket_after_the_greeting(*_, **__):
            del client._process_info
            client._transport._io_writer.transport.abort()
            await client._transport.wait_closed()

        client._process_info = lose_the_socket_after_the_greeting
        await client.force_reconnect()
        await until(lambda: connection.reconnects)
        await connection.close()

    pytest.importorskip("uvloop").run(reconnect())


async def test_a_flush_ends_in_a_cancellation_at_whatever_moment_that_comes(connection):
    for passes in range(40):
        flushing = asyncio.create_task(connection.flush())
        for _ in range(passes):
            await asyncio.sleep(0)
            time.sleep(0.001)
        if flushing.cancel():
            with pytest.raises(asyncio.CancelledError):
                await flushing
