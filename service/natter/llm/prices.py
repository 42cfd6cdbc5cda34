"""What tokens cost, and what the library genai-prices lists for a hosted model. Its data is read with no network."""

import datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from msgspec.structs import replace

from natter.agent.messages import Usage
from natter.llm.settings import ModelSettings, Prices, base_url_of, dialect_of

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, TieredPrices

DEFAULT_WINDOW = 128_000

_PROVIDER_IDS = {"gemini": "google"}


def priced(usage: Usage, prices: Prices) -> Usage:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    cost = (
        max(0, usage.input_tokens - read - written) * prices.input
        + usage.output_tokens * prices.output
        + read * (prices.input if prices.cache_read is None else prices.cache_read)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
    )
    return replace(usage, cost=cost / 1e6)


def listing_of(settings: ModelSettings) -> "ModelInfo | None":
    """None if nothing is left to look up, or the model is not listed. Whoever runs a model has its own figures."""
    dialect, url = dialect_of(settings), base_url_of(settings)
    may_be_hosted = dialect.domains or (dialect.name == "other" and url.startswith("https://"))
    if settings.api == "nats" or not may_be_hosted or (settings.prices and settings.context_window):
        return None
    from genai_prices import Usage as Tokens
    from genai_prices import calc_price

    try:
        if dialect.domains:
            return calc_price(Tokens(), settings.model, provider_id=_PROVIDER_IDS.get(dialect.name, dialect.name)).model
        return calc_price(Tokens(), settings.model, provider_api_url=url).model
    except LookupError:
        return None


def listed_prices(listing: "ModelInfo", input_tokens: int) -> Prices:
    """Those in force now, for a request of this size. `calc_price` on each answer would cost ten times the CPU."""
    listed = listing.get_prices(datetime.datetime.now(datetime.UTC))
    return Prices(
        input=_rate(listed.input_mtok, input_tokens) or 0,
        output=_rate(listed.output_mtok, input_tokens) or 0,
        cache_read=_rate(listed.cache_read_mtok, input_tokens),
        cache_write=_rate(listed.cache_write_mtok, input_tokens),
    )


def _rate(price: "Decimal | TieredPrices | None", input_tokens: int) -> float | None:
    if price is None or isinstance(price, Decimal):
        return None if price is None else float(price)
    return float(next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base))
