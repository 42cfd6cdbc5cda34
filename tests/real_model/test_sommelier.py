"""The wine shop on PostgreSQL with a real embedding model: the classes that SQLite passes, then its own tests."""

import asyncio
import contextlib
import os
import signal
import uuid

import asyncpg
import pytest

from natter.agent.errors import ConfigError, ToolError
from natter.demo.embeddings import Embeddings
from natter.demo.shop import open_shop
from tests.demo.support import SECRET, EmbeddingsEndpoint, found, stock, use
from tests.demo.test_customer import TestCustomers, nats_url, start_agent  # noqa: F401
from tests.demo.test_shop import TestOutage, TestReserve, TestSearch  # noqa: F401
from tests.postgres import Postgres
from tests.real_model.minilm import load_minilm
from tests.rig import until

pytestmark = pytest.mark.timeout(900)  # the first test waits for the downloads

MODEL = "all-MiniLM-L6-v2"
# Model-labelled: queries that share no word with the catalogue, and the wines that suit them.
FITTING = {
    "shellfish": {8, 11, 12, 14, 15},
    "getting married": {15},
    "spaghetti": {1},
    "pudding": {16},
    "vindaloo": {9},
    "calamari": {8, 12},
    "poultry": {3, 4, 11},
    "burgers": {2, 6},
    "celebration": {2, 14, 15},
    "veggies": {10, 13},
    "prawns": {8, 11, 12, 14, 15},
    "lasagne": {1},
    "tiramisu": {16},
    "mutton": {5},
    "ribeye": {2, 6},
    "thai takeaway": {9},
    "trout": {4, 8, 9, 11, 12},
    "lettuce": {10, 13},
    "fizzy": {14, 15},
    "heatwave": {3, 13},
}


class PostgresDatabase:
    def __init__(self, server, name, endpoint):
        self.server, self.url, self.endpoint = server, server.url(name), endpoint
        self.options = ["--database", self.url, "--embeddings-url", endpoint.url, "--embeddings-model", MODEL]

    @contextlib.asynccontextmanager
    async def open(self, model=MODEL, url=None):
        async with (
            contextlib.aclosing(Embeddings(self.endpoint.url, model)) as embeddings,
            open_shop(url or self.url, embeddings) as shop,
        ):
            yield shop

    async def execute(self, statement):
        db = await asyncpg.connect(self.url)
        try:
            return [tuple(row) for row in await db.fetch(statement)]
        finally:
            await db.close()

    async def forget_profiles(self):
        await self.execute("DROP TABLE profiles, queries")

    @contextlib.asynccontextmanager
    async def down(self):
        self.server.crash()
        try:
            yield
        finally:
            self.server.start()

    async def shop_connections(self, condition="true"):
        ours = "application_name = 'natter-shop' AND datname = current_database()"
        return [pid for (pid,) in await self.execute(f"SELECT pid FROM pg_stat_activity WHERE {ours} AND {condition}")]


@pytest.fixture(scope="module")
def minilm():
    return load_minilm()


@pytest.fixture(scope="module")
def postgres(minilm):
    with Postgres(SECRET) as server:
        yield server


@pytest.fixture
async def endpoint(minilm):
    endpoint = EmbeddingsEndpoint(minilm)
    await endpoint.start()
    yield endpoint
    await endpoint.stop()


@pytest.fixture
async def database(postgres, endpoint):
    name = f"shop_{uuid.uuid4().hex}"
    await PostgresDatabase(postgres, "postgres", endpoint).execute(f"CREATE DATABASE {name}")
    return PostgresDatabase(postgres, name, endpoint)


@pytest.fixture
async def shop(database):
    async with database.open() as shop:
        yield shop


async def test_it_finds_by_meaning_what_a_search_by_words_cannot(shop, tmp_path):
    async def hits(shop, limit):
        return sum([bool(ids & set(await found(shop, query=query, limit=limit))) for query, ids in FITTING.items()])

    async with open_shop(tmp_path / "shop.db") as by_words:
        assert await hits(by_words, 50) == 0
    first, among_three = await hits(shop, 1), await hits(shop, 3)
    print(f"of {len(FITTING)} queries, a fitting wine is first for {first} and among three for {among_three}")
    assert first >= 12 and among_three >= 16


async def test_the_most_recent_queries_are_not_embedded_again(shop, endpoint, monkeypatch):
    monkeypatch.setattr("natter.demo.postgres_cache.CACHED_QUERIES", 2)
    endpoint.requests.clear()
    for query in ["fish", "lamb", " fish ", "duck", "fish", "lamb"]:
        await found(shop, query=query)
    assert [request["input"][1:] for request in endpoint.requests] == [["fish"], ["lamb"], ["duck"], ["lamb"]]


async def test_servers_share_the_cache_and_stock_and_price_stay_fresh(shop, database, endpoint):
    async with database.open() as other:
        first, second = await found(shop, query="grilled fish", limit=2)
        await database.execute(f"UPDATE wines SET stock = 0 WHERE id = {first}")
        await database.execute(f"UPDATE wines SET price = 99 WHERE id = {second}")
        endpoint.requests.clear()
        (wine,) = await use(other, "search_wines", query="Some grilled FISH, please!", limit=1)
        assert (wine["id"], wine["price"], endpoint.requests) == (second, 99, [])
        assert len(await found(other, query="grilled fish", type="red", limit=50)) == 6


async def test_a_similar_query_gets_the_stored_ranking_until_a_wines_text_changes(shop, database):
    await found(shop, query="a wine for grilled fish")
    await database.execute("UPDATE queries SET ranking = '{16, 1}'")
    assert await found(shop, query="wine to go with grilled fish") == [16, 1]
    assert await found(shop, query="a wine for grilled steak") != [16, 1]
    await database.execute("UPDATE wines SET notes = '' WHERE id = 3")
    assert set(await found(shop, query="wine to go with grilled fish", limit=2)) == {8, 12}


async def test_searches_that_race_keep_the_cache_within_its_size(shop, database, monkeypatch):
    monkeypatch.setattr("natter.demo.postgres_cache.CACHED_QUERIES", 3)
    results = await asyncio.gather(*[found(shop, query=query) for query in [*FITTING] * 2])
    await found(shop, query="fish")
    assert results[: len(FITTING)] == results[len(FITTING) :]
    assert await database.execute("SELECT count(*) FROM queries") == [(3,)]


@pytest.mark.parametrize(
    ("change", "now"),
    [(lambda vector: vector[:256], r"\(256 dimensions\)"), (lambda vector: vector[::-1], "another model of that name")],
)
async def test_another_model_at_the_endpoint_is_refused_until_the_wines_are_embedded_again(
    shop, database, endpoint, minilm, change, now
):
    await found(shop, query="a wedding")
    endpoint.embed = lambda texts: [change(vector) for vector in minilm(texts)]
    with pytest.raises(ToolError, match=rf"has changed.*\(384 dimensions\).*{now}.*DELETE FROM embedding_model"):
        await found(shop, query="fish")
    await database.execute("DELETE FROM embedding_model")
    assert await found(shop, query="a wedding", limit=1) == [15]


async def test_another_models_name_stops_the_start(shop, database):
    with pytest.raises(ConfigError, match=f"has changed.*{MODEL}.*serves other"):
        async with database.open(model="other"):
            pass


async def test_without_the_endpoint_only_new_queries_fail_until_it_is_back(shop, endpoint):
    known = await found(shop, query="fish")
    await endpoint.stop()
    with pytest.raises(ToolError, match="embeddings endpoint is unavailable"):
        await found(shop, query="a wedding")
    await use(shop, "reserve", wine_id=1)
    assert (await found(shop, query="fish"), await stock(shop)) == (known, 23)
    await endpoint.start()
    assert await found(shop, query="a wedding", limit=1) == [15]


async def test_the_shop_may_start_before_its_database_and_its_endpoint(database, endpoint):
    async with contextlib.AsyncExitStack() as stack:
        await endpoint.stop()
        async with database.down():
            shop = await stack.enter_async_context(database.open())
        assert await stock(shop) == 24
        await endpoint.start()
        assert await found(shop, query="a wedding", limit=1) == [15]


async def test_a_database_that_hangs_gives_an_error_in_time(shop, database, monkeypatch):
    backends = await database.shop_connections()
    with monkeypatch.context() as patch:
        patch.setattr("natter.demo.postgres_pool._TIMEOUT_S", 0.5)
        try:
            for pid in backends:
                os.kill(pid, signal.SIGSTOP)
            with pytest.raises(ToolError, match="unavailable: TimeoutError"):
                await use(shop, "reserve", wine_id=1)
        finally:
            for pid in backends:
                os.kill(pid, signal.SIGCONT)
    assert await stock(shop) == 24


async def test_a_crash_while_committing_is_an_unknown_outcome_and_the_key_settles_it(shop, database):
    await database.execute(
        "CREATE FUNCTION nap() RETURNS trigger AS 'BEGIN PERFORM pg_sleep(60); END' LANGUAGE plpgsql"
    )
    await database.execute(
        "CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON reservations INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION nap()"
    )
    reserving = asyncio.create_task(use(shop, "reserve", wine_id=1))
    await until(lambda: database.shop_connections("wait_event = 'PgSleep'"))
    async with database.down():
        with pytest.raises(ToolError, match="outcome unknown"):
            await reserving
    await database.execute("DROP FUNCTION nap CASCADE")
    await use(shop, "reserve", wine_id=1)
    assert await stock(shop) == 23


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (SECRET, f"{SECRET}x", "login was refused"),
        ("/shop_", "/none_", "no database of that name"),
        ("/shop_", f"{SECRET}/shop_", "URL is malformed"),
    ],
)
async def test_a_wrong_url_stops_the_start_and_is_not_quoted(database, old, new, cause):
    with pytest.raises(ConfigError, match=cause) as failure:
        async with database.open(url=database.url.replace(old, new)):
            pass
    assert SECRET not in str(failure.value)
