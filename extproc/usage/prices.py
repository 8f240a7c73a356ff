"""What usage costs."""

from extproc.config.models import ANY_MODEL, Price
from extproc.config.schema import Config
from extproc.domain.values import NANOS_PER_UNIT, Usage
from extproc.fleet.catalog import Catalog

TOKENS_PER_PRICE = 1_000_000


def price_of(model: str, parent: str | None, config: Config) -> Price | None:
    """A model without a price has its parent's, if it is an adapter, or else the one for any model."""
    prices = config.prices_by_model
    return prices.get(model) or prices.get(parent or "") or prices.get(ANY_MODEL)


def cost_of(usage: Usage, model: str, config: Config, catalog: Catalog) -> int:
    """The cost in nanos, rounded once for the request."""
    price = price_of(model, catalog.parent_of(model), config)
    if price is None:
        return 0
    cached = usage.cached_input or 0
    cached_price = price.input if price.cached_input is None else price.cached_input
    tokens = (usage.input - cached) * price.input + cached * cached_price + usage.output * price.output
    audio = (usage.audio_seconds or 0) * (price.audio_second or 0)
    return round((tokens / TOKENS_PER_PRICE + audio) * NANOS_PER_UNIT)
