"""What usage costs."""

from extproc.config.schema import ANY_MODEL, Config
from extproc.domain.values import NANOS_PER_UNIT, Usage
from extproc.fleet.catalog import Catalog

TOKENS_PER_PRICE = 1_000_000


def cost_of(usage: Usage, model: str, config: Config, catalog: Catalog) -> int:
    """The cost in nanos, rounded once for the request.

    A model without a price has its parent's, if it is an adapter, or else the one for any model.
    """
    prices = config.prices_by_model
    price = prices.get(model) or prices.get(catalog.parent_of(model) or "") or prices.get(ANY_MODEL)
    if price is None:
        return 0
    cached = usage.cached_input or 0
    cached_price = price.input if price.cached_input is None else price.cached_input
    total = (usage.input - cached) * price.input + cached * cached_price + usage.output * price.output
    return round(total * NANOS_PER_UNIT / TOKENS_PER_PRICE)
