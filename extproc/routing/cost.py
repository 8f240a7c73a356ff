"""The cache-aware rule: what sending a request to an endpoint would cost, in tokens of prefill.

docs/routing.md explains each term. The weights were chosen on the benchmark's tuning seeds.
"""

from collections.abc import Sequence
from itertools import accumulate

from extproc.fleet.endpoint import Endpoint, EngineLoad
from extproc.routing.account import Account
from extproc.routing.demand import Demand

TERMS = ("pending", "uncached", "recompute", "held", "requests", "queue", "adapter", "slow")

POPULAR_REQUESTS = 3
RECOMPUTE = 1.5
RECOMPUTE_PER_REQUEST = 0.1
PER_HELD_TOKEN = 0.06
PER_REQUEST = 50
PER_WAITING_REQUEST = 8000
LOAD_ADAPTER = 2000
WAIT_FOR_ADAPTER_SLOT = 10_000


class Quote:
    """Prices one request on any endpoint. `sharers` is how many open requests have each leading block."""

    def __init__(self, demand: Demand, sharers: list[int], now: float) -> None:
        self._demand, self._now = demand, now
        self._prefix = prefix = demand.prefix()
        self._tail_first = prefix.blocks[::-1]
        # A block that many requests share is worth copying: later ones will repay the cost.
        sizes = prefix.block_tokens() if sharers else ()
        discounts = (
            size / (1 + (POPULAR_REQUESTS / count) ** 2) for size, count in zip(sizes, sharers, strict=False)
        )
        self._discount_up_to = list(accumulate(discounts, initial=0))

    def matched_tokens(self, account: Account) -> int:
        return self._prefix.tokens_in(account.cache.match(self._tail_first))

    def terms(self, endpoints: Sequence[Endpoint], accounts: Sequence[Account]) -> list[tuple[float, ...]]:
        """For each endpoint, in the order of TERMS. This loop is most of what a pick costs."""
        demand, now, blocks = self._demand, self._now, self._prefix.blocks
        rows: list[tuple[float, ...]] = []
        uncached = self._uncached(0)
        last_hit, first_miss = None, blocks[0] if blocks else None
        for endpoint, account in zip(endpoints, accounts, strict=True):
            # Most endpoints hold just as much of the prompt as the one before, and two look-ups show that.
            cached = account.cache.blocks
            if first_miss in cached or not (last_hit is None or last_hit in cached):
                matched = account.cache.match(self._tail_first)
                uncached = self._uncached(matched)
                last_hit = blocks[matched - 1] if matched else None
                first_miss = blocks[matched] if matched < len(blocks) else None
            requests = account.requests + account.foreign_requests
            row = (
                account.pending_tokens(now),
                uncached,
                uncached * (RECOMPUTE + RECOMPUTE_PER_REQUEST * requests),
                PER_HELD_TOKEN * account.held_tokens,
                PER_REQUEST * requests,
                PER_WAITING_REQUEST * account.waiting(),
                _adapter_cost(demand.model, account, endpoint.fresh_load(now)) if demand.is_adapter else 0,
            )
            slowness = account.health.slowness
            rows.append((*row, (slowness - 1) * sum(row)) if slowness > 1 else row)
        return rows

    def _uncached(self, matched: int) -> float:
        discounts = self._discount_up_to
        discount = discounts[-1] - discounts[matched] if matched < len(discounts) else 0
        return self._demand.prompt_tokens - self._prefix.tokens_in(matched) - discount


def _adapter_cost(adapter: str, account: Account, load: EngineLoad | None) -> int:
    """The engine lists only busy adapters, so our recent picks stand for those that are loaded and idle."""
    if adapter in account.adapters or (load and adapter in load.adapters):
        return 0
    has_no_slot = load and load.max_adapters and len(load.adapters) >= load.max_adapters
    return WAIT_FOR_ADAPTER_SLOT if has_no_slot else LOAD_ADAPTER
