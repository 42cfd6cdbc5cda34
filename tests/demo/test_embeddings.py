import contextlib

import pytest
from aiohttp import web

from natter.agent.errors import ConfigError, ToolError
from natter.demo.cellar import Unavailable
from natter.demo.embeddings import Embeddings, Fingerprint
from tests.demo.support import SECRET, EmbeddingsEndpoint


@pytest.fixture
async def endpoint():
    endpoint = EmbeddingsEndpoint(lambda texts: [[len(text), 1] for text in texts])
    await endpoint.start()
    yield endpoint
    await endpoint.stop()


@pytest.fixture
async def embeddings(endpoint, monkeypatch):
    monkeypatch.setenv("EMBEDDINGS_API_KEY", SECRET)
    async with contextlib.aclosing(Embeddings(endpoint.url + "/", "lengths")) as embeddings:
        yield embeddings


async def test_vectors_come_in_the_order_of_their_texts(embeddings, endpoint):
    model, vectors = await embeddings.embed(["a", "bbb"])
    assert (str(model), vectors) == ("lengths (2 dimensions)", [[1, 1], [3, 1]])
    assert endpoint.requests[0]["authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (lambda: web.Response(status=503, text=SECRET), Unavailable, "HTTP 503"),
        (lambda: web.Response(status=401, text=SECRET), ToolError, "HTTP 401"),
        (lambda: web.Response(text=SECRET), ToolError, "one vector for each"),
        (lambda: [[1]], ToolError, "one vector for each"),
        (lambda: [[1], [1, 2]], ToolError, "one vector for each"),
        (lambda: [[1], [0]], ToolError, "one vector for each"),
    ],
)
async def test_a_bad_answer_is_named_and_not_quoted(embeddings, endpoint, answer, kind, cause):
    endpoint.embed = lambda _: answer()
    with pytest.raises(ToolError, match=cause) as failure:
        await embeddings.embed(["a"])
    assert failure.type is kind and SECRET not in str(failure.value)


async def test_an_endpoint_that_was_down_is_used_again(embeddings, endpoint):
    await embeddings.embed(["a"])
    await endpoint.stop()
    with pytest.raises(Unavailable):
        await embeddings.embed(["a"])
    await endpoint.start()
    assert (await embeddings.embed(["a"]))[1] == [[1, 1]]


@pytest.mark.parametrize(
    ("name", "probe", "same"), [("m", [2, 0.01], True), ("n", [1, 0], False), ("m", [1], False), ("m", [1, 1], False)]
)
def test_a_model_is_known_by_its_name_its_size_and_its_vector_for_the_probe(name, probe, same):
    assert Fingerprint("m", [1, 0]).matches(Fingerprint(name, probe)) is same


@pytest.mark.parametrize("url", ["127.0.0.1/v1", "http://", "http://127.0.0.1:port/v1"])
def test_a_url_that_is_none_is_refused(url):
    with pytest.raises(ConfigError, match="--embeddings-url"):
        Embeddings(url, "m")
