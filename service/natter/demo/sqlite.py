"""The cellar in a SQLite file, searched by words with FTS5."""

import asyncio
import contextlib
import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict

from natter.agent.errors import ToolError
from natter.demo.cellar import (
    ADD_PROFILE,
    PROFILE_COLUMNS,
    PROFILES,
    RANGES,
    Filters,
    Order,
    Reservation,
    Unavailable,
    Wine,
    catalogue,
    check_stock,
)

_LOCK_WAIT_S = 10
_FILLERS = {"a", "an", "and", "at", "for", "from", "i", "in", "of", "or", "that", "the", "to", "wine", "with"}

_SCHEMA = """
CREATE TABLE IF NOT EXISTS wines (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, vintage INTEGER NOT NULL, type TEXT NOT NULL, grape TEXT NOT NULL,
    country TEXT NOT NULL, price REAL NOT NULL, stock INTEGER NOT NULL CHECK (stock >= 0), goes_with TEXT NOT NULL,
    notes TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS reservations (
    id INTEGER PRIMARY KEY, idempotency_key TEXT NOT NULL UNIQUE, customer TEXT NOT NULL,
    wine_id INTEGER NOT NULL REFERENCES wines, bottles INTEGER NOT NULL, total REAL NOT NULL
);
CREATE VIEW IF NOT EXISTS descriptions AS
    SELECT id, printf('%s %s %s %s %s %s', name, type, grape, country, goes_with, notes) AS description FROM wines;
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(description, tokenize = 'porter unicode61');
CREATE TRIGGER IF NOT EXISTS wine_added AFTER INSERT ON wines BEGIN
    REPLACE INTO words (rowid, description) SELECT * FROM descriptions WHERE id = new.id;
END;
CREATE TRIGGER IF NOT EXISTS wine_changed
AFTER UPDATE OF id, name, type, grape, country, goes_with, notes ON wines BEGIN
    REPLACE INTO words (rowid, description) SELECT * FROM descriptions WHERE id = new.id;
END;
"""
_FORGET_PROFILES = """
CREATE TRIGGER wine_removed AFTER DELETE ON wines BEGIN DELETE FROM profiles WHERE wine_id = old.id; END
"""
_FILTERS = """
    stock >= :min_stock
    AND (:type IS NULL OR type = :type)
    AND (:country IS NULL OR casefold(country) = casefold(:country))
    AND (:grape IS NULL OR casefold(grape) = casefold(:grape))
    AND (:min_price IS NULL OR price >= :min_price)
    AND (:max_price IS NULL OR price <= :max_price)
    AND (:winery IS NULL OR instr(unaccented(winery), unaccented(:winery)))
    AND (:region IS NULL OR instr(unaccented(region), unaccented(:region)))
""" + "".join(
    f" AND (:min_{name} IS NULL OR {name} >= :min_{name}) AND (:max_{name} IS NULL OR {name} <= :max_{name})"
    for name in RANGES
)
_WINES = f"SELECT wines.*, {PROFILE_COLUMNS} FROM wines LEFT JOIN profiles ON wine_id = id"
_CHEAPEST = f"{_WINES} WHERE {_FILTERS} ORDER BY price, id LIMIT :limit"
_BEST_MATCH = f"""
{_WINES} JOIN words ON id = words.rowid
WHERE words MATCH :words AND {_FILTERS} ORDER BY rank, price, id LIMIT :limit
"""
_RESERVATION = """
SELECT reservations.id, wine_id, name, bottles, total
FROM reservations JOIN wines ON wines.id = wine_id WHERE idempotency_key = ?
"""
_RECORD = """
INSERT INTO reservations (idempotency_key, customer, wine_id, bottles, total)
SELECT :key, :customer, id, :bottles, round(price * :bottles, 2) FROM wines WHERE id = :wine_id
"""


class SqliteCellar:
    """Each call has a thread and a connection of its own, so nothing needs mending after a failure."""

    def __init__(self, file: Path) -> None:
        self._file = file.absolute()

    async def prepare(self) -> None:
        try:
            await asyncio.to_thread(self._prepare)
        except Unavailable as error:
            raise ToolError(f"{self._file}: {error}") from None

    async def search(self, filters: Filters, query: str) -> list[Wine]:
        return await asyncio.to_thread(self._search, filters, query)

    async def reserve(self, order: Order) -> Reservation:
        return await asyncio.to_thread(self._reserve, order)

    async def aclose(self) -> None:
        pass

    def _prepare(self) -> None:
        with self._connection(mode="rwc") as db:
            db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
            if not db.execute("SELECT 1 FROM wines").fetchone():
                db.executemany(
                    "INSERT INTO wines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", [wine.row for wine in catalogue()]
                )
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'profiles'").fetchone():
                db.execute(PROFILES)
                db.execute(_FORGET_PROFILES)  # SQLite cascades only for a connection that asks for it
                db.executemany(ADD_PROFILE.replace("$", "?"), [wine.profile_row for wine in catalogue()])

    def _search(self, filters: Filters, query: str) -> list[Wine]:
        with self._connection() as db:
            rows = db.execute(_BEST_MATCH if query else _CHEAPEST, asdict(filters) | {"words": _any_word_of(query)})
            return [Wine(**row) for row in rows]

    def _reserve(self, order: Order) -> Reservation:
        with self._connection() as db:
            db.execute("BEGIN IMMEDIATE")  # one writer at a time, across processes, from before the first read
            if not db.execute(_RESERVATION, [order.key]).fetchone():
                wine = db.execute("SELECT stock FROM wines WHERE id = ?", [order.wine_id]).fetchone()
                check_stock(order, wine and wine["stock"])
                db.execute("UPDATE wines SET stock = stock - :bottles WHERE id = :wine_id", asdict(order))
                db.execute(_RECORD, asdict(order))
            return Reservation(**db.execute(_RESERVATION, [order.key]).fetchone())

    @contextlib.contextmanager
    def _connection(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        """Commits at the end of the block. In the mode `rw`, a file that has gone is not replaced by an empty one."""
        address = f"{self._file.as_uri()}?mode={mode}"
        try:
            with contextlib.closing(sqlite3.connect(address, timeout=_LOCK_WAIT_S, uri=True)) as db, db:
                db.row_factory = sqlite3.Row
                db.create_function("casefold", 1, lambda text: text and text.casefold(), deterministic=True)
                db.create_function("unaccented", 1, _unaccented, deterministic=True)
                yield db
        except sqlite3.Error as error:
            raise Unavailable(f"The shop's database is unavailable: {error}.") from None


def _unaccented(text: str | None) -> str | None:
    return text and re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFD", text.lower()))


def _any_word_of(query: str) -> str:
    """Even a bound parameter of MATCH is parsed, as FTS5's own language. In double quotes a word is only a word."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", query).lower())
    return " OR ".join(f'"{word}"' for word in words if word not in _FILLERS) or '""'
