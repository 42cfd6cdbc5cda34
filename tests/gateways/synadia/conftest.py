import nats
import pytest

from tests.gateways.synadia.caller import Caller


@pytest.fixture
async def caller(rig):
    client = await nats.connect(rig.nats_url)
    caller = Caller(rig, client)
    yield caller
    await caller.agents.close()
    await client.close()
