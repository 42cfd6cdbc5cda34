"""Replies and events for MQTT subscribers at QoS 1.

NATS gives them what a NATS client publishes at QoS 0, and has no documented way to raise that. So natter does what
the server does for an MQTT publisher: it marks the message, and stores a copy in the stream of MQTT's sessions.
"""

import structlog

from natter.agent.errors import JetStreamError, NoResponders, NotSent
from natter.bus.connection import Connection
from natter.bus.jetstream import JetStream

log = structlog.get_logger()

QOS_1 = {"Nmqtt-Pub": "1"}
"""A subscriber at QoS 1 gets the stored copy in place of a message with this header."""


def stored_subject(subject: str) -> str:
    return f"$MQTT.msgs.{subject}"


async def store(connection: Connection, subject: str, data: bytes) -> None:
    """It has no `Nats-Msg-Id`, since a frontend that asks again must get the reply again."""
    try:
        await JetStream(connection, fail_if_refused=True).publish(stored_subject(subject), data, QOS_1)
    except NoResponders:
        pass  # NATS makes the stream when the first MQTT client connects
    except (JetStreamError, NotSent) as error:
        if not connection.is_connected:
            raise
        log.warning("mqtt_reply_not_stored", error=str(error))
