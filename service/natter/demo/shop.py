"""The wine shop's tools: what the model sees, whichever database is behind them."""

import contextlib
import importlib.util
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import structlog
from msgspec import Meta

from natter.agent.errors import ConfigError, ToolError, missing_extra
from natter.agent.tool import Tool, ToolContext
from natter.demo.cellar import Cellar, Filters, Order, Reservation, Unavailable, Wine, WineType
from natter.demo.embeddings import Embeddings
from natter.demo.sqlite import SqliteCellar
from natter.tools.python import tool

log = structlog.get_logger()

SUBJECT = "mcp.cellar"
MAX_WINES = 50

_Words = Annotated[str, Meta(max_length=200)]
_Euros = Annotated[float, Meta(ge=0, le=1e6)]
_Year = Annotated[int, Meta(ge=1000, le=9999)]
_Level = Annotated[int, Meta(ge=1, le=5)]


class Shop:
    def __init__(self, cellar: Cellar) -> None:
        self._cellar = cellar

    @property
    def tools(self) -> list[Tool]:
        """Either hint lets natter repeat a call that a crash cut short."""
        return [tool(self.search_wines, read_only=True), tool(self.reserve, idempotent=True)]

    async def search_wines(
        self,
        query: Annotated[_Words | None, "A dish, a taste, an occasion or a name, in English"] = None,
        type: WineType | None = None,
        country: Annotated[_Words | None, "In English, such as Italy"] = None,
        grape: _Words | None = None,
        min_price: Annotated[_Euros | None, "In euros a bottle"] = None,
        max_price: Annotated[_Euros | None, "In euros a bottle"] = None,
        min_stock: Annotated[int, Meta(ge=0, le=1_000_000), "Bottles needed; 0 also finds what is sold out"] = 1,
        limit: Annotated[int, Meta(ge=1, le=MAX_WINES)] = 5,
        winery: Annotated[_Words | None, "Its name, or a part of it"] = None,
        region: Annotated[_Words | None, "In English, such as Burgundy"] = None,
        min_vintage: Annotated[_Year | None, "For one year, give it as max_vintage too"] = None,
        max_vintage: _Year | None = None,
        min_sweetness: Annotated[_Level | None, "1 is dry, 3 off-dry, 5 very sweet"] = None,
        max_sweetness: _Level | None = None,
        min_tannin: Annotated[_Level | None, "1 is none, 5 very firm"] = None,
        max_tannin: _Level | None = None,
        min_acidity: Annotated[_Level | None, "1 is soft, 5 very crisp"] = None,
        max_acidity: _Level | None = None,
        min_body: Annotated[_Level | None, "1 is light, 5 full"] = None,
        max_body: _Level | None = None,
    ) -> list[Wine]:
        """Finds wines in the made-up catalogue: the best match for the query first, or without one the cheapest."""
        country, grape, winery, region = (_text(name) or None for name in (country, grape, winery, region))
        tastes = (min_sweetness, max_sweetness, min_tannin, max_tannin, min_acidity, max_acidity, min_body, max_body)
        filters = Filters(
            type,
            country,
            grape,
            min_price,
            max_price,
            min_stock,
            limit,
            winery,
            region,
            min_vintage,
            max_vintage,
            *tastes,
        )
        return await self._cellar.search(filters, _text(query))

    async def reserve(
        self,
        context: ToolContext,
        wine_id: Annotated[int, Meta(ge=1, lt=2**31), "The id from search_wines"],
        bottles: Annotated[int, Meta(ge=1, le=1000)] = 1,
    ) -> Reservation:
        """Sets bottles aside for the customer."""
        # The customer and the key come from natter, so the model can choose neither.
        order = Order(context.idempotency_key, context.sender_id.replace("\0", "\ufffd"), wine_id, bottles)
        reservation = await self._cellar.reserve(order)
        if (reservation.wine_id, reservation.bottles) != (wine_id, bottles):
            raise ToolError("The key of this call belongs to a different reservation. Nothing was reserved.")
        return reservation


@contextlib.asynccontextmanager
async def open_shop(database: str | Path, embeddings: Embeddings | None = None) -> AsyncIterator[Shop]:
    """`database` is a SQLite file or a PostgreSQL URL. A wrong setting stops the start; an outage does not."""
    async with contextlib.aclosing(await _cellar(str(database), embeddings)) as cellar:
        try:
            await cellar.prepare()
        except Unavailable as error:
            log.error("shop_unavailable", error=str(error))
        except ToolError as error:
            raise ConfigError(str(error)) from None
        yield Shop(cellar)


async def _cellar(database: str, embeddings: Embeddings | None) -> Cellar:
    if not re.match(r"[\w+]{2,}:/", database):
        if embeddings:
            raise ConfigError("--embeddings-url goes with a PostgreSQL database; SQLite searches by words")
        return SqliteCellar(Path(database))
    if not database.startswith(("postgres://", "postgresql://")):
        raise ConfigError("--database must be a file or a postgresql:// URL")
    if not embeddings:
        raise ConfigError("a PostgreSQL database needs --embeddings-url and --embeddings-model")
    if not importlib.util.find_spec("asyncpg"):
        raise missing_extra("PostgreSQL needs asyncpg", "postgres")
    from natter.demo.postgres import PostgresCellar
    from natter.demo.postgres_pool import Pool

    return PostgresCellar(await Pool.open(database), embeddings)


def _text(text: str | None) -> str:
    """Without stray spaces, or NUL, which PostgreSQL refuses."""
    return " ".join((text or "").replace("\0", " ").split())
