"""What sending a request to an endpoint would cost, under each policy.

The cache-aware rule counts in tokens of prefill, and docs/routing.md explains each term. Its weights were
chosen on the benchmark's tuning seeds.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from extproc.fleet.endpoint import Endpoint, EngineLoad
from extproc.routing.endpoint_state import EndpointState
from extproc.routing.prefix import match_all
from extproc.routing.ranking import Terms
from extproc.routing.request import RoutingRequest

POPULAR_REQUESTS = 3
RECOMPUTE = 1.5
RECOMPUTE_PER_REQUEST = 0.1
PER_HELD_TOKEN = 0.06
PER_REQUEST = 50
PER_WAITING_REQUEST = 8000
LOAD_ADAPTER = 2000
WAIT_FOR_ADAPTER_SLOT = 10_000


class Quote:
    """Prices one request on its candidates. `sharers` is how many open requests have each leading block."""

    names: tuple[str, ...] = (
        "pending",
        "uncached",
        "recompute",
        "held",
        "requests",
        "queue",
        "adapter",
        "slow",
    )

    def __init__(
        self,
        demand: RoutingRequest,
        endpoints: Sequence[Endpoint],
        accounts: Sequence[EndpointState],
        sharers: list[int],
        now: float,
    ) -> None:
        self._demand, self._endpoints, self._accounts, self._now = demand, endpoints, accounts, now
        self._prefix = demand.prefix()
        self._matches = match_all(self._prefix, [account.cache for account in accounts])
        self._uncached = _uncached_by_match(demand, sharers, set(self._matches))

    def matched_tokens(self, at: int) -> int:
        return self._prefix.tokens_in(self._matches[at])

    def floors(self) -> list[float]:
        """For every candidate, the part of its cost that is quick to work out."""
        uncached = self._uncached
        return [
            uncached[matched] * (1 + RECOMPUTE + RECOMPUTE_PER_REQUEST * account.requests)
            + PER_HELD_TOKEN * account.held_tokens
            + PER_REQUEST * account.requests
            for matched, account in zip(self._matches, self._accounts, strict=True)
        ]

    def terms(self, at: int) -> Terms:
        """In the order of `names`."""
        demand, account, uncached = self._demand, self._accounts[at], self._uncached[self._matches[at]]
        requests = account.requests + account.foreign_requests
        load = self._endpoints[at].fresh_load(self._now) if demand.is_adapter else None
        terms = (
            account.pending_tokens(self._now),
            uncached,
            uncached * (RECOMPUTE + RECOMPUTE_PER_REQUEST * requests),
            PER_HELD_TOKEN * account.held_tokens,
            PER_REQUEST * requests,
            PER_WAITING_REQUEST * account.waiting(),
            _adapter_cost(demand.model, account, load) if demand.is_adapter else 0,
        )
        slowness = account.health.slowness
        return (*terms, (slowness - 1) * sum(terms)) if slowness > 1 else terms


class _ByOneCount(Quote, ABC):
    """The whole cost is one of the account's counts, so it is its own floor."""

    @abstractmethod
    def _count(self, account: EndpointState) -> float: ...

    def floors(self) -> list[float]:
        return [self._count(account) for account in self._accounts]

    def terms(self, at: int) -> Terms:
        return (self._count(self._accounts[at]),)


class LeastRequests(_ByOneCount):
    names = ("requests",)

    def _count(self, account: EndpointState) -> float:
        return account.requests


class RoundRobin(_ByOneCount):
    names = ("turn",)

    def _count(self, account: EndpointState) -> float:
        return account.turn


POLICIES = {"cache-aware": Quote, "least-requests": LeastRequests, "round-robin": RoundRobin}


def _uncached_by_match(demand: RoutingRequest, sharers: list[int], matches: set[int]) -> dict[int, float]:
    """A block that many requests share is worth copying, so it counts for less: later ones repay the cost."""
    prefix = demand.prefix()
    sizes = prefix.block_tokens() if sharers else ()
    discounts = [
        size / (1 + (POPULAR_REQUESTS / count) ** 2) for size, count in zip(sizes, sharers, strict=False)
    ]
    return {
        matched: demand.prompt_tokens - prefix.tokens_in(matched) - sum(discounts[matched:])
        for matched in matches
    }


def _adapter_cost(adapter: str, account: EndpointState, load: EngineLoad | None) -> int:
    """The engine lists only busy adapters, so our recent picks stand for those that are loaded and idle."""
    if adapter in account.adapters or (load and adapter in load.adapters):
        return 0
    has_no_slot = load and load.max_adapters and len(load.adapters) >= load.max_adapters
    return WAIT_FOR_ADAPTER_SLOT if has_no_slot else LOAD_ADAPTER
