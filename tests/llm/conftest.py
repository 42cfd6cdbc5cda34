import os

import pytest

from natter.llm.models import ChatModel
from natter.testing import ScriptedModel
from tests.llm.wire import RawServer


@pytest.fixture(autouse=True)
def no_keys_or_proxies(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_API_TOKEN", "_PROXY", "_CA_BUNDLE", "SSL_CERT_FILE")):
            monkeypatch.delenv(name)


@pytest.fixture
async def server():
    async with RawServer() as server:
        yield server


@pytest.fixture
async def strict():
    """A model that refuses what providers refuse, and otherwise says "ok"."""
    async with ScriptedModel(lambda request: "ok") as scripted:
        yield scripted


@pytest.fixture
async def connect():
    """Makes a model for a server, with short waits between attempts."""
    models = []

    def connect(server, model="m", **settings):
        models.append(ChatModel(model, **{"base_url": server.url, "retry_wait_s": 0.001} | settings))
        return models[-1]

    yield connect
    for model in models:
        await model.aclose()
