"""The classes run on SQLite here, and on PostgreSQL in tests/real_model/test_sommelier.py."""

import asyncio
import collections
import contextlib
import json
import sqlite3

import pytest

from natter.agent.errors import ConfigError, ToolError
from natter.bus.connection import Connection
from natter.demo.shop import open_shop
from natter.testing import NatsServer
from tests.cli.program import natter
from tests.demo.support import SECRET, call_over_nats, found, stock, use


class SqliteDatabase:
    def __init__(self, file):
        self.file, self.options = file, ["--database", str(file)]

    def open(self):
        return open_shop(self.file)

    async def execute(self, statement):
        with contextlib.closing(sqlite3.connect(self.file)) as db, db:
            return db.execute(statement).fetchall()

    async def forget_profiles(self):
        await self.execute("DROP TRIGGER wine_removed")
        await self.execute("DROP TABLE profiles")

    @contextlib.asynccontextmanager
    async def down(self):
        away = self.file.rename(self.file.with_name("away"))
        yield
        away.rename(self.file)


@pytest.fixture
def database(tmp_path):
    return SqliteDatabase(tmp_path / "a shop?#.db")


@pytest.fixture
async def shop(database):
    async with database.open() as shop:
        yield shop


class TestSearch:
    @pytest.mark.parametrize(
        ("filters", "ids"),
        [
            ({}, [13, 10, 6, 14, 3]),
            ({"country": " italy "}, [1, 2]),
            ({"grape": "ALBARIÑO"}, [8]),
            ({"type": "sparkling"}, [14, 15]),
            ({"min_price": 18.5, "max_price": 23}, [1, 9, 5]),
            ({"min_stock": 36}, [10, 6]),
            ({"grape": "Shiraz"}, []),
            ({"grape": "Shiraz", "min_stock": 0}, [7]),
            ({"type": "red", "country": "France", "max_price": 20}, [3]),
            ({"region": "piedmont"}, [1, 2]),
            ({"region": "RIAS  BAIXAS"}, [8]),
            ({"winery": "slate owl"}, [9]),
            ({"min_vintage": 2017, "max_vintage": 2017}, [16, 15]),
            ({"min_sweetness": 2, "max_sweetness": 3}, [14, 9, 15]),
            ({"min_tannin": 3, "max_tannin": 4}, [6, 5]),
            ({"min_acidity": 3, "max_acidity": 3}, [13, 5, 11]),
            ({"min_body": 4, "max_body": 4}, [5, 16, 11]),
            ({"query": "beef", "min_tannin": 5}, [2]),
            ({"query": " ", "country": "", "limit": 1}, [13]),
        ],
    )
    async def test_it_meets_every_filter_and_starts_with_the_cheapest(self, shop, filters, ids):
        assert await found(shop, **filters) == ids

    @pytest.mark.parametrize(
        ("query", "best"),
        [("something for grilled fish", {8, 12}), ("spicy curries", {9}), ("a wedding", {15}), ("albarino", {8})],
    )
    async def test_a_query_puts_the_best_match_first(self, shop, query, best):
        assert set(await found(shop, query=query, limit=len(best))) == best

    async def test_filters_hold_against_a_query(self, shop):
        assert await found(shop, query="grilled fish", country="Greece") == [12]
        assert 7 not in await found(shop, query="peppery Shiraz for steak")

    @pytest.mark.parametrize(
        "text", ["' OR '1'='1", "%", "x'; DROP TABLE wines; --", '"', "NEAR(a b", "a:b", "*", "-x ^y", "AND", "a\0b"]
    )
    async def test_a_wish_is_only_ever_text(self, shop, text):
        assert await found(shop, country=text) == await found(shop, grape=text) == []
        assert await found(shop, region=text) == await found(shop, winery=text) == []
        assert await found(shop, query=text, country="Atlantis") == []
        assert 9 in await found(shop, query=f"curry {text}", country="Germany")

    async def test_wines_that_are_added_changed_or_removed_show_at_once(self, shop, database):
        await database.execute(
            "INSERT INTO wines VALUES (17, 'Tea House', 2020, 'white', 'Koshu', 'Japan', 9, 1, 'sushi', 'Delicate')"
        )
        await database.execute("UPDATE wines SET goes_with = 'chocolate', notes = 'Chocolate' WHERE id = 2")
        assert await found(shop, query="sushi", limit=1) == [17]
        assert await found(shop, query="chocolate", limit=1) == [2]
        await database.execute("DELETE FROM wines WHERE id = 17")
        assert 17 not in await found(shop, query="sushi")

    async def test_a_database_without_profiles_gets_those_of_its_sample_wines(self, shop, database):
        await database.forget_profiles()
        await database.execute("UPDATE wines SET name = 'Our own' WHERE id = 2")
        async with database.open() as upgraded:
            assert await found(upgraded, region="Piedmont") == [1]
            wines = await use(upgraded, "search_wines", country="Italy")
            assert [(wine["winery"], wine["tannin"]) for wine in wines] == [("Three Lanterns Estate", 2), (None, None)]
            await database.execute("DELETE FROM wines WHERE id = 1")
            assert await database.execute("SELECT count(*) FROM profiles") == [(14,)]

    @pytest.mark.parametrize(
        "wrong",
        [
            {"query": "x" * 201},
            {"type": "blue"},
            {"limit": 51},
            {"max_price": -1},
            {"min_body": 6},
            {"min_vintage": 19},
            {"min_tannin": 4, "max_tannin": 2},
        ],
    )
    async def test_a_wrong_argument_is_named(self, shop, wrong):
        with pytest.raises(ToolError, match=f"Invalid arguments.*{next(iter(wrong))}"):
            await found(shop, **wrong)


class TestReserve:
    async def test_a_repeat_gets_the_first_answer_even_after_a_restart_and_a_new_price(self, shop, database):
        first = await use(shop, "reserve", wine_id=1, bottles=24)
        await database.execute("UPDATE wines SET price = 99")
        async with database.open() as restarted:
            assert await use(restarted, "reserve", wine_id=1, bottles=24) == first
            assert (first["total"], await stock(restarted)) == (444, 0)

    async def test_each_key_is_a_reservation_in_the_senders_name(self, shop, database):
        await use(shop, "reserve", key="k1", wine_id=1)
        await use(shop, "reserve", key="k2", sender="o'\0x", wine_id=1)
        assert await database.execute("SELECT customer FROM reservations ORDER BY id") == [("ann",), ("o'\ufffdx",)]
        assert await stock(shop) == 22

    async def test_a_key_cannot_serve_a_different_order(self, shop):
        await use(shop, "reserve", wine_id=2)
        with pytest.raises(ToolError, match="different reservation"):
            await use(shop, "reserve", wine_id=1)
        assert await stock(shop) == 24

    @pytest.mark.parametrize(
        ("wine_id", "bottles", "cause"), [(1, 25, "24 left"), (99, 1, "No wine has the id"), (1, -1, "bottles")]
    )
    async def test_an_order_that_cannot_be_met_changes_nothing(self, shop, wine_id, bottles, cause):
        with pytest.raises(ToolError, match=cause):
            await use(shop, "reserve", wine_id=wine_id, bottles=bottles)
        assert await stock(shop) == 24

    async def test_repeats_that_race_get_one_reservation(self, shop):
        for key in "abcdefghijkl":
            first, *repeats = await asyncio.gather(*[use(shop, "reserve", key, wine_id=1, bottles=2) for _ in range(4)])
            assert repeats == [first] * 3
        assert await stock(shop) == 0

    async def test_servers_that_start_together_and_share_calls_never_oversell(self, database):
        with NatsServer(jetstream=False, config=f'authorization {{ user: shop, password: "{SECRET}" }}') as server:
            login = {"NATTER_NATS__USER": "shop", "NATTER_NATS__PASSWORD": SECRET}
            command = ["demo", "tools", "--nats", server.url, *database.options]
            async with natter(*command, **login) as one, natter(*command, **login) as other:
                await one.shows("serving")
                await other.shows("serving")
                keys = [f"k{number}" for number in range(20) for _ in range(4)]
                connection = await Connection.open(server.url, user="shop", password=SECRET)
                calls = [call_over_nats(connection, "reserve", key, wine_id=1, bottles=5) for key in keys]
                results = await asyncio.gather(*calls)
                await connection.close()
        made = collections.Counter(json.loads(text)["id"] for is_error, text in results if not is_error)
        assert list(made.values()) == [4, 4, 4, 4]
        assert all("4 left" in text for is_error, text in results if is_error)
        assert await database.execute("SELECT stock FROM wines WHERE id = 1") == [(4,)]
        assert await database.execute("SELECT count(*), sum(bottles) FROM reservations") == [(4, 20)]


class TestOutage:
    async def test_a_database_that_is_down_gives_error_results_until_it_is_back(self, shop, database):
        async with database.down():
            for name, arguments in [("search_wines", {"query": "fish"}), ("reserve", {"wine_id": 1})]:
                with pytest.raises(ToolError, match="database is unavailable") as failure:
                    await use(shop, name, **arguments)
                assert SECRET not in str(failure.value)
        await use(shop, "reserve", wine_id=1)
        assert await stock(shop) == 23


@pytest.mark.parametrize(
    ("query", "ids"), [("curry NOT pork", [9]), ("cur*", []), ("for the", []), ("notes:curry", [9])]
)
async def test_the_operators_of_full_text_search_are_plain_words(shop, query, ids):
    assert await found(shop, query=query) == ids


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("{folder}/missing/shop.db", "missing"),
        ("{folder}/text", "not a database"),
        (f"mysql://shop:{SECRET}@127.0.0.1/shop", "a file or a postgresql:// URL"),
        (f"postgresql://shop:{SECRET}@127.0.0.1/shop", "needs --embeddings-url"),
    ],
)
async def test_a_database_that_cannot_be_used_stops_the_start(tmp_path, address, cause):
    (tmp_path / "text").write_text("Not SQLite at all.")
    with pytest.raises(ConfigError, match=cause) as failure:
        async with open_shop(address.format(folder=tmp_path)):
            pass
    assert SECRET not in str(failure.value)
