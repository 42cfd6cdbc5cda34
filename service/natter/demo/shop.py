"""A wine shop over SQLite, and its tools."""

import contextlib
import csv
import importlib.resources
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from natter.agent.errors import ConfigError, ToolError
from natter.agent.tool import Tool, ToolContext
from natter.tools.python import tool

SUBJECT = "mcp.cellar"

WineType = Literal["red", "white", "rose", "sparkling", "sweet"]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS wines (
    id INTEGER PRIMARY KEY, name TEXT, vintage INTEGER, type TEXT, grape TEXT, country TEXT, price REAL,
    stock INTEGER CHECK (stock >= 0), goes_with TEXT
);
CREATE TABLE IF NOT EXISTS reservations (
    id INTEGER PRIMARY KEY, idempotency_key TEXT UNIQUE, customer TEXT, wine_id INTEGER REFERENCES wines,
    bottles INTEGER
);
"""
_SEARCH = """
SELECT * FROM wines
WHERE stock > 0
  AND (:type IS NULL OR type = :type)
  AND (:country IS NULL OR country = :country COLLATE NOCASE)
  AND (:grape IS NULL OR grape = :grape COLLATE NOCASE)
  AND (:food IS NULL OR instr(goes_with, lower(:food)))
  AND (:max_price IS NULL OR price <= :max_price)
ORDER BY price LIMIT 5
"""
_RESERVATION = """
SELECT reservations.id, name, bottles, round(bottles * price, 2) AS total
FROM reservations JOIN wines ON wines.id = wine_id WHERE idempotency_key = ?
"""


class Wine(Struct, frozen=True):
    id: int
    name: str
    vintage: int
    type: WineType
    grape: str
    country: str
    price: float
    stock: int
    goes_with: str


class Reservation(Struct, frozen=True):
    id: int
    name: str
    bottles: int
    total: float


def catalogue() -> list[Wine]:
    """The made-up wines that a new shop starts with."""
    lines = importlib.resources.files("natter.demo").joinpath("catalogue.csv").read_text("utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return msgspec.convert(list(rows), list[Wine], strict=False)


class Shop:
    def __init__(self, database: Path) -> None:
        self._database = database
        try:
            with self._transaction() as db:
                db.executescript(_SCHEMA)
                wines = map(msgspec.structs.astuple, catalogue())
                db.executemany("INSERT OR IGNORE INTO wines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", wines)
        except sqlite3.Error as error:
            raise ConfigError(f"cannot open the shop's database {database}: {error}") from None

    @property
    def tools(self) -> list[Tool]:
        return [tool(self.search_wines, read_only=True), tool(self.reserve, idempotent=True)]

    def search_wines(
        self,
        type: WineType | None = None,
        country: Annotated[str | None, "In English, such as Italy"] = None,
        grape: str | None = None,
        food: Annotated[str | None, "One word, such as fish or lamb"] = None,
        max_price: Annotated[float | None, "In euros a bottle"] = None,
    ) -> list[Wine]:
        """Finds up to five wines that are in stock, the cheapest first. The catalogue is made up."""
        wanted = {"type": type, "country": country, "grape": grape, "food": food, "max_price": max_price}
        with self._transaction() as db:
            return [Wine(**row) for row in db.execute(_SEARCH, wanted)]

    def reserve(
        self,
        context: ToolContext,
        wine_id: Annotated[int, Meta(ge=1, le=2**31), "The id from search_wines"],
        bottles: Annotated[int, Meta(ge=1, le=1000)] = 1,
    ) -> Reservation:
        """Sets bottles aside for the customer."""
        key = context.idempotency_key
        with self._transaction() as db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute(_RESERVATION, [key]).fetchone():
                _take_from_stock(db, wine_id, bottles)
                db.execute(
                    "INSERT INTO reservations VALUES (NULL, ?, ?, ?, ?)", [key, context.sender_id, wine_id, bottles]
                )
            return Reservation(**db.execute(_RESERVATION, [key]).fetchone())

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection of its own, since tools run on threads."""
        with contextlib.closing(sqlite3.connect(self._database)) as db, db:
            db.row_factory = sqlite3.Row
            yield db


def _take_from_stock(db: sqlite3.Connection, wine_id: int, bottles: int) -> None:
    wine = db.execute("SELECT name, stock FROM wines WHERE id = ?", [wine_id]).fetchone()
    if wine is None:
        raise ToolError(f"No wine has the id {wine_id}.")
    if wine["stock"] < bottles:
        raise ToolError(f"Only {wine['stock']} bottles of {wine['name']} are left.")
    db.execute("UPDATE wines SET stock = stock - ? WHERE id = ?", [bottles, wine_id])
