"""A command's connection to NATS."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from natter.bus.connection import Connection
    from natter.bus.settings import NatsSettings


@contextlib.asynccontextmanager
async def connected(settings: "NatsSettings") -> AsyncIterator["Connection"]:
    from natter.bus.settings import connect

    connection = await connect(settings)
    try:
        yield connection
    finally:
        await connection.close()
