"""How many live requests want each pool. An autoscaler reads this, from zero upwards."""

from collections import Counter
from collections.abc import Callable, Collection

from extproc.config import LiveConfig
from extproc.routing.waking import PoolWaker


class PoolDemand:
    """Counts this replica's requests, open and waiting, when it is asked."""

    def __init__(self, config: LiveConfig, waker: PoolWaker, clock: Callable[[], float]) -> None:
        self._config = config
        self._waker = waker
        self._clock = clock
        self._pools_by_request: dict[object, Collection[str]] = {}
        self._wanted_until: dict[str, float] = {}

    def count(self, request: object, pools: Collection[str]) -> None:
        """Counts a request for these pools, in place of any that it was counted for before."""
        self._pools_by_request[request] = pools

    def forget(self, request: object) -> None:
        self._pools_by_request.pop(request, None)

    def keep_wanted(self, pool: str) -> None:
        """Shows demand for a pool at zero for as long as a request would have waited for it.

        The request has gone to a fallback, and may well end between two scrapes.
        """
        self._wanted_until[pool] = self._clock() + self._waker.wake_seconds([pool])

    def by_pool(self) -> dict[str, int]:
        now = self._clock()
        counts = Counter(pool for pools in self._pools_by_request.values() for pool in set(pools))
        self._wanted_until = {
            pool: until
            for pool, until in self._wanted_until.items()
            if until > now and self._waker.is_at_zero(pool)
        }
        return {
            pool.name: counts[pool.name] or int(pool.name in self._wanted_until)
            for pool in self._config.current.pools
        }
