import concurrent.futures

import pytest

from natter.agent.errors import ConfigError, ToolError
from natter.agent.tool import ToolContext
from natter.demo.shop import Shop


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "shop.db")


def context(key):
    return ToolContext("ann", key, key, lambda *_, **__: None)


def barbera_left(shop):
    return shop.search_wines(grape="barbera")[0].stock


def test_a_search_meets_every_wish_and_starts_with_the_cheapest(shop):
    wines = shop.search_wines(type="white", food="Fish", max_price=25)
    assert [(wine.grape, wine.price) for wine in wines] == [("Albariño", 17), ("Riesling", 21)]


def test_what_is_sold_out_is_not_offered(shop):
    assert shop.search_wines(grape="Shiraz") == []


@pytest.mark.parametrize("text", ["' OR '1'='1", "%", "x'; DROP TABLE wines; --"])
def test_a_wish_is_only_ever_text(shop, text):
    assert shop.search_wines(country=text) == shop.search_wines(food=text) == []
    assert len(shop.search_wines()) == 5


def test_a_repeated_reservation_takes_the_bottles_once(shop):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (reservation,) = set(pool.map(lambda _: shop.reserve(context("k1"), 1, 2), range(4)))
    assert (reservation.bottles, reservation.total, barbera_left(shop)) == (2, 37, 22)
    assert shop.reserve(context("k2"), 1, 2).id != reservation.id


@pytest.mark.parametrize(("wine_id", "bottles", "cause"), [(1, 25, "Only 24 bottles"), (99, 1, "No wine has the id")])
def test_a_reservation_that_cannot_be_met_changes_nothing(shop, wine_id, bottles, cause):
    with pytest.raises(ToolError, match=cause):
        shop.reserve(context("k"), wine_id, bottles)
    assert barbera_left(shop) == 24


def test_stock_is_not_refilled_by_a_restart(shop, tmp_path):
    shop.reserve(context("k"), 1, 4)
    assert barbera_left(Shop(tmp_path / "shop.db")) == 20


def test_a_database_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(ConfigError, match="missing"):
        Shop(tmp_path / "missing/shop.db")
