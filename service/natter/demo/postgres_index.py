"""Keeps the wines' vectors in pgvector, all made by one model, and makes vectors of queries to match."""

from typing import NamedTuple

import asyncpg
import msgspec

from natter.agent.errors import ToolError
from natter.demo.cellar import Unavailable
from natter.demo.embeddings import Embeddings, Fingerprint, Vector
from natter.demo.postgres_pool import Pool, Transaction

_BATCH = 31  # with the probe, the 32 texts that some endpoints stop at

# A wine is as near as its nearest passage. In one text, its name and origin would drown the dish that was asked for.
SCHEMA = """
CREATE EXTENSION IF NOT EXISTS vector;
CREATE VIEW passages AS
    SELECT id AS wine_id, part, passage
    FROM wines, unnest(ARRAY[goes_with, notes, format('%s, %s %s from %s', name, type, grape, country)])
        WITH ORDINALITY AS parts (passage, part)
    WHERE passage <> '';
CREATE TABLE embedding_model (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text NOT NULL, probe double precision[] NOT NULL
);
CREATE UNIQUE INDEX only_one_model ON embedding_model ((true));
CREATE TABLE embeddings (
    wine_id integer REFERENCES wines ON DELETE CASCADE, part integer, passage text NOT NULL,
    model_id integer NOT NULL REFERENCES embedding_model ON DELETE CASCADE, embedding vector NOT NULL,
    PRIMARY KEY (wine_id, part)
);
"""
_STALE = "SELECT * FROM passages EXCEPT SELECT wine_id, part, passage FROM embeddings ORDER BY wine_id, part"
_STORE = """
INSERT INTO embeddings VALUES ($1, $2, $3, $4, $5::text::vector)
ON CONFLICT (wine_id, part) DO UPDATE SET passage = excluded.passage, embedding = excluded.embedding
"""


class Query(NamedTuple):
    """`vector` is in pgvector's text form, and comparable only with the vectors of that model."""

    model_id: int
    vector: str


class Index:
    def __init__(self, pool: Pool, embeddings: Embeddings) -> None:
        self._pool, self._embeddings = pool, embeddings

    async def update(self) -> None:
        """Embeds the wines that are new or changed."""
        async with self._pool.transaction() as db:
            stale = await db.fetch(_STALE)
        for start in range(0, len(stale), _BATCH):
            await self._add(stale[start : start + _BATCH])

    async def _add(self, passages: list[asyncpg.Record]) -> None:
        model, vectors = await self._embeddings.embed([row["passage"] for row in passages])
        async with self._pool.transaction() as db:
            model_id, pairs = await _id_of(db, model), zip(passages, vectors, strict=True)
            await db.executemany(_STORE, [(*row, model_id, _as_text(vector)) for row, vector in pairs])

    async def embed(self, text: str) -> Query:
        model, (vector,) = await self._embeddings.embed([text])
        async with self._pool.transaction() as db:
            return Query(await _id_of(db, model), _as_text(vector))


async def _id_of(db: Transaction, model: Fingerprint) -> int:
    """The first model to come is recorded. Any other is refused, as its distances would be nonsense."""
    await db.execute(
        "INSERT INTO embedding_model (name, probe) SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM embedding_model) "
        "ON CONFLICT DO NOTHING",
        model.name,
        model.probe,
    )
    if not (row := await db.fetchrow("SELECT id, name, probe FROM embedding_model")):
        raise Unavailable("The wines are being embedded again. Try once more.")
    if not (recorded := Fingerprint(row["name"], row["probe"])).matches(model):
        now = "another model of that name and size" if str(model) == str(recorded) else model
        raise ToolError(
            f"The embedding model has changed: the wines were embedded with {recorded}, and the endpoint serves {now}. "
            "The operator can go back to that model, or run DELETE FROM embedding_model to embed them again."
        )
    return int(row["id"])


def _as_text(vector: Vector) -> str:
    return msgspec.json.encode(vector).decode()
