import uuid

import hypothesis
import pytest
import structlog

from natter import Agent, ChatModel
from natter.bus.connection import Connection
from natter.testing import NatsServer, ScriptedModel
from tests.rig import Rig, echo

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# By default each traceback is drawn with its locals, which takes seconds.
structlog.configure(
    processors=[
        *structlog.get_config()["processors"][:-1],
        structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
    ]
)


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


@pytest.fixture
async def scripted():
    """Fails the test if it was sent a request that a real provider would refuse."""
    async with ScriptedModel(echo) as model:
        yield model
    assert not model.refusals


@pytest.fixture
async def new_agent(scripted):
    agents = []

    def new_agent(llm=(), **options):
        agents.append(Agent(ChatModel("scripted", base_url=scripted.url, api_key_env="", **dict(llm)), **options))
        return agents[-1]

    yield new_agent
    for agent in agents:
        await agent.aclose()
