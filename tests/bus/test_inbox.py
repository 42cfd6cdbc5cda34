from nats.aio.msg import Msg

from natter.bus.inbox import InputBudget, PartitionConsumer
from natter.protocol.subjects import Names
from tests.rig import until


async def test_the_late_status_of_a_finished_pull_starts_no_other(connection, prefix):
    """The test plays the consumer, since a real one's status is late only now and then."""
    names, pulls, delivered = Names(prefix), [], []
    await connection.client.subscribe_inline(f"$JS.API.CONSUMER.MSG.NEXT.{names.inbox_stream}.c", pulls.append)
    feed = PartitionConsumer(connection, names, 0, "c", InputBudget(1), delivered.append)
    await feed.start()
    await until(lambda: pulls)
    feed._on_message(Msg(connection.client, names.chat("ann"), "$JS.ACK.s.c.1.1.1.1.0"))
    await until(lambda: len(pulls) == 2)

    status = b"NATS/1.0 409 Batch Completed\r\n\r\n"
    connection.client.send(b"HPUB %s %d %d\r\n%s\r\n" % (pulls[0].reply.encode(), len(status), len(status), status))
    for _ in range(2):
        await connection.flush()
    await feed.stop()
    assert (len(delivered), len(pulls)) == (1, 2)
