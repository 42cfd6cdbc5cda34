import pytest

from natter import JsonlStore, MemoryStore
from natter.bus.jetstream import JetStream, Response
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams
from natter.protocol.subjects import Names
from natter.runtime.store import JetStreamStore


@pytest.fixture
async def jetstream_store(connection, prefix):
    js, names = JetStream(connection), Names(prefix)
    await ensure_streams(js, NatsSettings(prefix=prefix, inbox_max_bytes=1 << 20))
    yield JetStreamStore(js, names)
    await js.call(f"STREAM.DELETE.{names.inbox_stream}", None, Response)


@pytest.fixture(params=["memory", "jsonl", "jetstream"])
def store(request, tmp_path):
    if request.param == "jetstream":
        return request.getfixturevalue("jetstream_store")
    return MemoryStore() if request.param == "memory" else JsonlStore(tmp_path / "sessions")
