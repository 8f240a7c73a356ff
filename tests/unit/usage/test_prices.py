"""What usage costs."""

from types import SimpleNamespace

import pytest

from extproc.domain.values import Usage
from extproc.usage.prices import cost_of
from testkit.limits import config_of


@pytest.mark.parametrize(
    ("model", "usage", "nanos"),
    [
        ("base", Usage(1000, 100), 100_000 + 70_000),
        ("base", Usage(1000, 100, cached_input=800, reasoning=50), 20_000 + 24_000 + 70_000),
        ("adapter", Usage(1000, 100), 170_000),
        ("priced-adapter", Usage(1000, 100, cached_input=800), 2_000_000),
        ("free", Usage(1000, 100), 0),
        ("base", Usage(10**13 + 1), 10**15 + 100),
    ],
)
def test_prices_are_exact_integers(model, usage, nanos):
    base = {"model": "base", "input": 0.1, "output": 0.7, "cachedInput": 0.03}
    config = config_of(prices=[base, {"model": "priced-adapter", "input": 2}])
    catalog = SimpleNamespace(parent_of={"adapter": "base", "priced-adapter": "base"}.get)
    cost = cost_of(usage, model, config, catalog)
    assert (cost, type(cost)) == (nanos, int)


def test_the_price_for_any_model_comes_after_a_models_own_and_its_parents():
    config = config_of(prices=[{"model": "*", "input": 5}, {"model": "base", "input": 1}, {"model": "gift"}])
    catalog = SimpleNamespace(parent_of={"adapter": "base"}.get)
    costs = {
        model: cost_of(Usage(1), model, config, catalog) for model in ("base", "adapter", "gift", "new", "")
    }
    assert costs == {"base": 1000, "adapter": 1000, "gift": 0, "new": 5000, "": 5000}
