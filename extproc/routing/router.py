"""Picks the endpoint with the fewest requests in flight, and counts each request until it ends."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence

from extproc.config import LiveConfig
from extproc.domain.values import Outcome, Pick
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.affinity import ResponseHomes
from extproc.routing.demand import Demand


class Lease:
    """One request's claim on an endpoint."""

    def __init__(self, counts: Counter[Endpoint], endpoint: Endpoint, pick: Pick) -> None:
        self.endpoint = endpoint
        self.pick = pick
        self._counts = counts
        counts[endpoint] += 1

    def served_by(self, endpoint: Endpoint) -> None:
        """Envoy's retries took the request to another endpoint."""
        self._leave()
        self.endpoint = endpoint
        self._counts[endpoint] += 1

    def first_token(self) -> None:
        """A stream's first text arrived. Counting requests has no use for it."""

    def release(self, outcome: Outcome) -> None:
        """Called exactly once."""
        self._leave()

    def _leave(self) -> None:
        self._counts[self.endpoint] -= 1
        if not self._counts[self.endpoint]:
            del self._counts[self.endpoint]


class Router:
    def __init__(self, config: LiveConfig, fleet: Fleet, clock: Callable[[], float] = time.monotonic) -> None:
        self.responses = ResponseHomes()
        self._config = config
        self._fleet = fleet
        self._counts: Counter[Endpoint] = Counter()

    def place(self, demand: Demand, candidates: Sequence[Endpoint]) -> Lease:
        if demand.home is not None:
            candidates = [demand.home]
        best, *rest = sorted(candidates, key=lambda endpoint: (self._counts[endpoint], random.random()))
        fallbacks = [other.address for other in rest if other.pool == best.pool]
        wanted = self._config.current.routing.fallbacks
        pick = Pick(best.pool, best.address, "least-requests", tuple(fallbacks[:wanted]))
        return Lease(self._counts, best, pick)

    def track(self, endpoint: Endpoint) -> Lease:
        """Counts a request that Envoy placed by itself."""
        return Lease(self._counts, endpoint, Pick(endpoint.pool, endpoint.address, "not steered"))

    def inflight(self) -> dict[Endpoint, int]:
        """This replica's open requests on each endpoint, those that have left the fleet included."""
        return dict.fromkeys(self._fleet.endpoints, 0) | self._counts
