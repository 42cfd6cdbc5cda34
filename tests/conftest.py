import uuid

import hypothesis
import pytest

from natter.bus.connection import Connection
from natter.testing import NatsServer
from tests.rig import Rig

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def nats_url():
    """One server for all tests, which keep apart by `prefix`."""
    with NatsServer() as server:
        yield server.url


@pytest.fixture
def prefix():
    return "t" + uuid.uuid4().hex[:10]


@pytest.fixture
async def connection(nats_url):
    connection = await Connection.open(nats_url)
    yield connection
    await connection.close()


@pytest.fixture
async def rig(nats_url, prefix):
    async with Rig(nats_url, prefix) as rig:
        yield rig
