"""The cellar in PostgreSQL, searched by meaning with pgvector."""

from msgspec.structs import astuple

from natter.demo import postgres_index
from natter.demo.cellar import Filters, Order, Reservation, Wine, catalogue, check_stock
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
_HAS_TABLES = "SELECT true FROM pg_tables WHERE schemaname = current_schema AND tablename = 'wines'"
_ADD_WINE = "INSERT INTO wines VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
_WINES = "SELECT id, name, vintage, type, grape, country, price::float8, stock, goes_with, notes FROM wines"
_FILTERS = """
    ($1::text IS NULL OR type = $1)
    AND ($2::text IS NULL OR lower(country) = lower($2))
    AND ($3::text IS NULL OR lower(grape) = lower($3))
    AND ($4::float8 IS NULL OR price >= $4)
    AND ($5::float8 IS NULL OR price <= $5)
    AND stock >= $6
"""
_CHEAPEST = f"{_WINES} WHERE {_FILTERS} ORDER BY price, id LIMIT $7"
_NEAREST = f"""
{_WINES} JOIN passages ON wine_id = id JOIN embeddings USING (wine_id, part, passage)
WHERE {_FILTERS} AND model_id = $8 GROUP BY id ORDER BY min(embedding <=> $9::text::vector), id LIMIT $7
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
        await self._index.query("wine")

    async def search(self, filters: Filters, query: str) -> list[Wine]:
        await self._ensure_tables()
        meaning = await self._index.query(query) if query else ()
        async with self._pool.transaction() as db:
            rows = await db.fetch(_NEAREST if query else _CHEAPEST, *astuple(filters), *meaning)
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

    async def _ensure_tables(self) -> None:
        """Before each call, since the database may have been down at the start."""
        if self._has_tables:
            return
        async with self._pool.transaction() as db:
            await db.execute(_LOCK, "the shop's tables")
            if not await db.fetchval(_HAS_TABLES):
                await db.execute(_SCHEMA + postgres_index.SCHEMA)
                await db.executemany(_ADD_WINE, map(astuple, catalogue()))
        self._has_tables = True
