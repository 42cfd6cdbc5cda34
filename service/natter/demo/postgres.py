"""The cellar in PostgreSQL, searched by meaning with pgvector."""

from msgspec.structs import astuple

from natter.demo import postgres_cache, postgres_index
from natter.demo.cellar import (
    ADD_PROFILE,
    PROFILE_COLUMNS,
    PROFILES,
    RANGES,
    Filters,
    Order,
    Reservation,
    Wine,
    catalogue,
    check_stock,
)
from natter.demo.embeddings import Embeddings
from natter.demo.postgres_pool import Pool

_SCHEMA = """
CREATE TABLE wines (
    id integer PRIMARY KEY, name text NOT NULL, vintage integer NOT NULL, type text NOT NULL, grape text NOT NULL,
    country text NOT NULL, price numeric(8, 2) NOT NULL, stock integer NOT NULL CHECK (stock >= 0),
    goes_with text NOT NULL, notes text NOT NULL
);
CREATE TABLE reservations (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY, idempotency_key text NOT NULL UNIQUE, customer text NOT NULL,
    wine_id integer NOT NULL REFERENCES wines, bottles integer NOT NULL, total numeric(12, 2) NOT NULL
);
"""
_HAS_TABLE = "SELECT true FROM pg_tables WHERE schemaname = current_schema AND tablename = $1"
_ADD_WINE = "INSERT INTO wines VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
_WINES = f"""
SELECT id, name, vintage, type, grape, country, price::float8, stock, goes_with, notes, {PROFILE_COLUMNS}
FROM wines LEFT JOIN profiles ON wine_id = id
"""
_UNACCENTED = r"regexp_replace(normalize(lower({}), NFD), '[\u0300-\u036f]', '', 'g')".format
_FILTERS = f"""
    ($1::text IS NULL OR type = $1)
    AND ($2::text IS NULL OR lower(country) = lower($2))
    AND ($3::text IS NULL OR lower(grape) = lower($3))
    AND ($4::float8 IS NULL OR price >= $4)
    AND ($5::float8 IS NULL OR price <= $5)
    AND stock >= $6
    AND ($8::text IS NULL OR strpos({_UNACCENTED("winery")}, {_UNACCENTED("$8")}) > 0)
    AND ($9::text IS NULL OR strpos({_UNACCENTED("region")}, {_UNACCENTED("$9")}) > 0)
""" + "".join(
    f" AND (${at}::integer IS NULL OR {name} >= ${at}) AND (${at + 1}::integer IS NULL OR {name} <= ${at + 1})"
    for at, name in zip(range(10, 20, 2), RANGES, strict=True)
)
_CHEAPEST = f"{_WINES} WHERE {_FILTERS} ORDER BY price, id LIMIT $7"
_NEAREST = f"""
{_WINES} JOIN unnest($20::integer[]) WITH ORDINALITY AS ranking (ranked_id, place) ON ranked_id = id
WHERE {_FILTERS} ORDER BY place LIMIT $7
"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))"
_RESERVATION = """
SELECT reservations.id, wine_id, name, bottles, total::float8
FROM reservations JOIN wines ON wines.id = wine_id WHERE idempotency_key = $1
"""
_RECORD = """
INSERT INTO reservations (idempotency_key, customer, wine_id, bottles, total)
SELECT $1, $2, id, $4::integer, price * $4::integer FROM wines WHERE id = $3
"""


class PostgresCellar:
    def __init__(self, pool: Pool, embeddings: Embeddings) -> None:
        self._pool = pool
        self._index = postgres_index.Index(pool, embeddings)
        self._has_tables = False

    async def prepare(self) -> None:
        """With a trial query, so that a wrong or changed embedding model shows at the start."""
        await self._ensure_tables()
        await self._index.update()
        await self._index.embed("wine")

    async def search(self, filters: Filters, query: str) -> list[Wine]:
        await self._ensure_tables()
        ranking = [await self._ranking(query)] if query else []
        async with self._pool.transaction() as db:
            rows = await db.fetch(_NEAREST if query else _CHEAPEST, *astuple(filters), *ranking)
        return [Wine(*row) for row in rows]

    async def reserve(self, order: Order) -> Reservation:
        await self._ensure_tables()
        async with self._pool.transaction() as db:
            await db.execute(_LOCK, order.key)  # a repeat waits here for the first call, then finds its reservation
            if not await db.fetchrow(_RESERVATION, order.key):
                stock = await db.fetchval("SELECT stock FROM wines WHERE id = $1 FOR NO KEY UPDATE", order.wine_id)
                check_stock(order, stock)
                await db.execute("UPDATE wines SET stock = stock - $1 WHERE id = $2", order.bottles, order.wine_id)
                await db.execute(_RECORD, *astuple(order))
            (row,) = await db.fetch(_RESERVATION, order.key)
        return Reservation(*row)

    async def aclose(self) -> None:
        self._pool.close()

    async def _ranking(self, text: str) -> list[int]:
        """No transaction is open while the endpoint works."""
        await self._index.update()
        async with self._pool.transaction() as db:
            query = await postgres_cache.known_query(db, text)
        query = query or await self._index.embed(text)
        async with self._pool.transaction() as db:
            return await postgres_cache.ranking(db, text, query)

    async def _ensure_tables(self) -> None:
        """Before each call, since the database may have been down at the start."""
        if self._has_tables:
            return
        async with self._pool.transaction() as db:
            await db.execute(_LOCK, "the shop's tables")
            if not await db.fetchval(_HAS_TABLE, "wines"):
                await db.execute(_SCHEMA + postgres_index.SCHEMA)
                await db.executemany(_ADD_WINE, [wine.row for wine in catalogue()])
            if not await db.fetchval(_HAS_TABLE, "profiles"):
                await db.execute(PROFILES)
                await db.executemany(ADD_PROFILE, [wine.profile_row for wine in catalogue()])
            if not await db.fetchval(_HAS_TABLE, "queries"):
                await db.execute(postgres_cache.SCHEMA)
        self._has_tables = True
