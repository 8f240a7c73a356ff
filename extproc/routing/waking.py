"""Pools that scale from zero: how long a request waits for one, and how its first pods are eased in."""

import math
from collections.abc import Collection, Sequence

from extproc.config import LiveConfig
from extproc.config.upstreams import Wake
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.router import Router

# A woken pod may have this many requests at first, and twice as many after each step. That gives its
# probes time to show when it is full, so that the rest stay in our queue, where priority counts.
FIRST_REQUESTS = 8
STEP_SECONDS = 0.5
STEPS = 8


class PoolWaker:
    """Follows the pools that have `wake`."""

    def __init__(self, config: LiveConfig, fleet: Fleet, router: Router) -> None:
        self._config = config
        self._fleet = fleet
        self._router = router
        # For a pool that is at zero or has just left it, when its pods get their first requests.
        self._opens_at: dict[str, float] = {}
        self._wakes = self._wakes_by_pool()
        fleet.subscribe(self._on_change)
        config.subscribe(self._on_change)

    def wake_seconds(self, pools: Collection[str]) -> float:
        """How long a request for these pools may wait for a first pod. 0 if none of them wakes."""
        if self._wakes.keys().isdisjoint(pools):
            return 0
        return max(self._wakes[pool].max_wait_seconds for pool in pools if pool in self._wakes)

    def is_at_zero(self, pool: str) -> bool:
        """Whether this is a pool with `wake` that can take no request yet."""
        return self._opens_at.get(pool, -math.inf) > self._router.clock()

    def open_among(self, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Leaves out the endpoints of waking pools that must not get another request yet."""
        if not self._opens_at:
            return endpoints
        now = self._router.clock()
        eased_in = now - STEPS * STEP_SECONDS
        if min(self._opens_at.values()) <= eased_in:
            self._opens_at = {pool: at for pool, at in self._opens_at.items() if at > eased_in}
        if not any(self._fleet.pools.get(pool) for pool in self._opens_at):  # they are at zero
            return endpoints
        return [each for each in endpoints if each.pool not in self._opens_at or self._has_room(each, now)]

    def _has_room(self, endpoint: Endpoint, now: float) -> bool:
        open_seconds = now - self._opens_at[endpoint.pool]
        if open_seconds < 0:
            return False
        return self._router.status(endpoint).requests < FIRST_REQUESTS << int(open_seconds / STEP_SECONDS)

    def _wakes_by_pool(self) -> dict[str, Wake]:
        return {pool.name: pool.wake for pool in self._config.current.pools if pool.wake}

    def _on_change(self) -> None:
        self._wakes = self._wakes_by_pool()
        self._opens_at = {pool: at for pool, at in self._opens_at.items() if pool in self._wakes}
        for pool, endpoints in self._fleet.pools.items():
            if (wake := self._wakes.get(pool)) is None:
                continue
            if not any(endpoint.takes_requests for endpoint in endpoints.values()):
                self._opens_at[pool] = math.inf
            elif self._opens_at.get(pool) == math.inf:
                # Envoy hears of the pod by another way than we do, and may hear later.
                self._opens_at[pool] = self._router.clock() + wake.settle_seconds
