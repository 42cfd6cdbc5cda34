"""What the shop asks of a database, and the made-up wines that a new one starts with."""

import csv
import importlib.resources
from typing import Literal, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from natter.agent.errors import ToolError

WineType = Literal["red", "white", "rose", "sparkling", "sweet"]

NOT_ENOUGH = "Not enough stock"
RANGES = ("vintage", "sweetness", "tannin", "acidity", "body")
PROFILE_COLUMNS = "winery, region, sweetness, tannin, acidity, body"
# A table of its own, so that servers and scripts which know only `wines` can share the database.
PROFILES = """
CREATE TABLE profiles (
    wine_id integer PRIMARY KEY REFERENCES wines ON DELETE CASCADE, winery text, region text,
    sweetness integer CHECK (sweetness BETWEEN 1 AND 5), tannin integer CHECK (tannin BETWEEN 1 AND 5),
    acidity integer CHECK (acidity BETWEEN 1 AND 5), body integer CHECK (body BETWEEN 1 AND 5)
)
"""
ADD_PROFILE = f"""
INSERT INTO profiles ({PROFILE_COLUMNS}, wine_id) SELECT $1, $2, $3, $4, $5, $6, id FROM wines
WHERE id = $7 AND name = $8
"""
_PROFILE_START = 10


class Wine(Struct, frozen=True):
    """The fields from `winery` on are its profile, which it may lack. The four tastes go from 1 to 5."""

    id: int
    name: str
    vintage: int
    type: WineType
    grape: str
    country: str
    price: float
    stock: int
    goes_with: str
    notes: str
    winery: str | None = None
    region: str | None = None
    sweetness: int | None = None
    tannin: int | None = None
    acidity: int | None = None
    body: int | None = None

    @property
    def row(self) -> tuple[object, ...]:
        """For the table `wines`."""
        return astuple(self)[:_PROFILE_START]

    @property
    def profile_row(self) -> tuple[object, ...]:
        """For `ADD_PROFILE`."""
        return (*astuple(self)[_PROFILE_START:], self.id, self.name)


class Filters(Struct, frozen=True):
    """None is no limit."""

    type: WineType | None
    country: str | None
    grape: str | None
    min_price: float | None
    max_price: float | None
    min_stock: int
    limit: int
    winery: str | None
    region: str | None
    min_vintage: int | None
    max_vintage: int | None
    min_sweetness: int | None
    max_sweetness: int | None
    min_tannin: int | None
    max_tannin: int | None
    min_acidity: int | None
    max_acidity: int | None
    min_body: int | None
    max_body: int | None

    def __post_init__(self) -> None:
        for name in RANGES:
            least, most = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if least is not None and most is not None and least > most:
                raise ToolError(f"Invalid arguments: min_{name} is above max_{name}.")


class Order(Struct, frozen=True):
    key: str
    customer: str
    wine_id: int
    bottles: int


class Reservation(Struct, frozen=True):
    id: int
    wine_id: int
    name: str
    bottles: int
    total: float


class Unavailable(ToolError):
    """Something that the shop depends on is down, and may come back."""


class Cellar(Protocol):
    """Each method raises a `ToolError` whose message is fit for the model, and so for the customer."""

    async def prepare(self) -> None:
        """Creates and fills the tables, unless they exist."""

    async def search(self, filters: Filters, query: str) -> list[Wine]:
        """The best match for the query first, or without one the cheapest."""

    async def reserve(self, order: Order) -> Reservation:
        """Takes the bottles from the stock once, however often and wherever the order's key arrives."""

    async def aclose(self) -> None: ...


def catalogue() -> list[Wine]:
    lines = importlib.resources.files("natter.demo").joinpath("catalogue.csv").read_text("utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return msgspec.convert(list(rows), list[Wine], strict=False)


def check_stock(order: Order, stock: int | None) -> None:
    """`stock` is None if there is no such wine."""
    if stock is None:
        raise ToolError(f"No wine has the id {order.wine_id}.")
    if stock < order.bottles:
        raise ToolError(f"{NOT_ENOUGH}: {stock} left, {order.bottles} wanted. Nothing was reserved.")
