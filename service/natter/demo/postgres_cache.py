"""The cache of queries that all servers share: a query's vector, and the order in which the wines fit it.

It holds no more of a wine than its ID, so filters, stock and price are applied anew to every search.
"""

import hashlib
import re
import unicodedata

from natter.demo.postgres_index import Query
from natter.demo.postgres_pool import Transaction

CACHED_QUERIES = 1000
SIMILAR = 0.92  # the least cosine between two queries that share a ranking
_FILLERS = {"a", "an", "the", "some", "please"}

# Only a query that was ranked itself has a ranking, so that similarity cannot drift along a chain of queries.
SCHEMA = """
CREATE TABLE queries (
    key bytea PRIMARY KEY, model_id integer NOT NULL REFERENCES embedding_model ON DELETE CASCADE,
    embedding vector NOT NULL, catalogue text, ranking integer[], used_at timestamptz NOT NULL DEFAULT clock_timestamp()
)
"""
_CURRENT = "passages JOIN embeddings USING (wine_id, part, passage) WHERE model_id = $1"
_CATALOGUE = f"""
SELECT md5(string_agg((wine_id, part, passage)::text, '' ORDER BY wine_id, part)) FROM {_CURRENT}
"""
_NEAREST = f"""
SELECT key, ranking FROM queries
WHERE model_id = $1 AND catalogue = ({_CATALOGUE}) AND embedding <=> $2::text::vector <= 1 - $3::float8
ORDER BY embedding <=> $2::text::vector LIMIT 1
"""
_RANK = f"""
SELECT ({_CATALOGUE}),
    ARRAY(SELECT wine_id FROM {_CURRENT} GROUP BY wine_id ORDER BY min(embedding <=> $2::text::vector), wine_id)
"""
_STORE = """
INSERT INTO queries VALUES ($1, $2, $3::text::vector, $4, $5)
ON CONFLICT (key)
DO UPDATE SET embedding = excluded.embedding, catalogue = excluded.catalogue, ranking = excluded.ranking
"""
_EVICT = """
DELETE FROM queries WHERE key IN (
    SELECT key FROM queries WHERE used_at <= (SELECT used_at FROM queries ORDER BY used_at DESC OFFSET $1 LIMIT 1)
    FOR UPDATE SKIP LOCKED
)
"""


async def known_query(db: Transaction, text: str) -> Query | None:
    use = "UPDATE queries SET used_at = clock_timestamp() WHERE key = $1 RETURNING model_id, embedding::text"
    row = await db.fetchrow(use, _key(text))
    return Query(*row) if row else None


async def ranking(db: Transaction, text: str, query: Query) -> list[int]:
    """The IDs of all wines, the best first. A stored ranking serves only while no wine's text has changed."""
    key, nearest = _key(text), await db.fetchrow(_NEAREST, *query, SIMILAR)
    if nearest and nearest["key"] == key:
        return list(nearest["ranking"])
    ((catalogue, ids),) = [(None, None)] if nearest else await db.fetch(_RANK, *query)
    await db.execute(_STORE, key, *query, catalogue, ids)
    await db.execute(_EVICT, CACHED_QUERIES)
    return list(nearest["ranking"] if nearest else ids or [])


def _key(text: str) -> bytes:
    """The same whatever the letter case, punctuation and articles. It is a hash, since the words are a customer's."""
    words = re.findall(r"[^\s.,;:!?\"]+", unicodedata.normalize("NFKC", text).casefold())
    return hashlib.sha256((" ".join(word for word in words if word not in _FILLERS) or text).encode()).digest()
