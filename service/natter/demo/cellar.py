"""What the shop asks of a database, and the made-up wines that a new one starts with."""

import csv
import importlib.resources
from typing import Literal, Protocol

import msgspec
from msgspec import Struct

from natter.agent.errors import ToolError

WineType = Literal["red", "white", "rose", "sparkling", "sweet"]

NOT_ENOUGH = "Not enough stock"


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
    notes: str


class Filters(Struct, frozen=True):
    """None is no limit."""

    type: WineType | None
    country: str | None
    grape: str | None
    min_price: float | None
    max_price: float | None
    min_stock: int
    limit: int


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
