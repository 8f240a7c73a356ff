"""Every endpoint's account. Our own requests and other replicas' are entered here in just the same way."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import takewhile

import structlog

from extproc.fleet.registry import Fleet
from extproc.routing.endpoint_state import EndpointState, OpenRequest
from extproc.routing.news import Finished, Placed
from extproc.routing.prefix import Prefix, PrefixCache

MAX_INDEX_BLOCKS = 500_000
MAX_ENDPOINT_BLOCKS = 32_768
# An account outlives its endpoint for this long: a pod may turn ready again, or be known to a peer first.
KEEP_ABSENT_SECONDS = 60

log = structlog.get_logger()


class _Accounts(dict[str, EndpointState]):
    """By endpoint key, opened on first use."""

    def __missing__(self, key: str) -> EndpointState:
        return self.setdefault(key, EndpointState(key))


class LoadTracker:
    def __init__(self, fleet: Fleet, clock: Callable[[], float]) -> None:
        self.accounts = _Accounts()
        self.sharers: Counter[int] = Counter()  # open requests, by block
        self._fleet, self._clock = fleet, clock
        self._failing: set[EndpointState] = set()
        self._serving: set[str] = set()
        self._absent_since: dict[str, float] = {}
        self._turns = 0
        fleet.subscribe(self._on_fleet_change)
        self._on_fleet_change()

    def sharers_of(self, prefix: Prefix) -> list[int]:
        """For each leading block that any open request has, how many do."""
        return list(takewhile(bool, map(self.sharers.get, prefix.blocks)))  # type: ignore[arg-type]

    def open(self, placed: Placed) -> OpenRequest:
        account = self.accounts[placed.endpoint_key]
        account.turn = self._turns = self._turns + 1
        if placed.prefix.blocks:
            self.sharers.update(placed.prefix.blocks)
        return account.open(placed, self._clock())

    def start(self, claim: OpenRequest) -> None:
        claim.account.start(claim, self._clock())
        self.trim(claim.account)

    def close(self, claim: OpenRequest, finished: Finished) -> None:
        account, now, sharers = claim.account, self._clock(), self.sharers
        account.close(claim, now)
        blocks = claim.placed.prefix.blocks
        for block in blocks:
            if (count := sharers.pop(block)) > 1:
                sharers[block] = count - 1
        if finished.verdict in ("failed", "refused") and not claim.has_started:
            account.cache.remove(blocks[claim.matched_blocks :])
        self.trim(account)
        if finished.seconds_per_token > 0:
            account.health.note_pace(finished.seconds_per_token, now)
        if finished.verdict in ("succeeded", "failed"):
            self._judge(claim, finished.verdict == "failed", now)

    def trim(self, account: EndpointState) -> None:
        """Not at placement: a huge prompt that the engine refuses evicts nothing there, nor must it here."""
        account.cache.trim(
            account.cache_tokens, min(MAX_ENDPOINT_BLOCKS, MAX_INDEX_BLOCKS // len(self.accounts))
        )

    def review(self) -> None:
        """Call about once a second."""
        now = self._clock()
        alike = defaultdict(list)
        for endpoint in self._fleet.endpoints:
            account = self.accounts[endpoint.key]
            alike[endpoint.pool, next(iter(endpoint.models), "")].append(account.health)
            if not endpoint.fresh_load(now):
                account.observe(None)
        for group in alike.values():
            paces = [pace for health in group if (pace := health.pace(now))]
            typical = statistics.median_low(paces) if paces else None
            for health in group:
                health.compare_pace(typical, now)

        absent = self.accounts.keys() - {endpoint.key for endpoint in self._fleet.endpoints}
        self._absent_since = {key: self._absent_since.get(key, now) for key in absent}
        for key, since in self._absent_since.items():
            if now - since > KEEP_ABSENT_SECONDS and not self.accounts[key].requests:
                self._failing.discard(self.accounts.pop(key))

    def _judge(self, claim: OpenRequest, failed: bool, now: float) -> None:
        account, placed = claim.account, claim.placed
        for other in self._failing:
            streak = other.health.streak
            if other is account or streak is None:
                continue
            if placed.model in streak.models and claim.placed_at >= streak.began_at:
                streak.others_failed += failed
                streak.others_succeeded += not failed
        if not failed:
            self._failing.discard(account)
            account.health.succeed(now)
            return
        self._failing.add(account)
        if account.health.fail(placed.tenant, placed.model, claim.placed_at, now):
            self._eject(account, now)

    def _eject(self, account: EndpointState, now: float) -> None:
        pool = next((pool for pool in self._fleet.pools.values() if account.key in pool), {})
        if any(key != account.key and self.accounts[key].health.ejected_until <= now for key in pool):
            account.cache = PrefixCache()  # it will most likely come back from a restart
            seconds = account.health.eject(now)
            log.warning("ejected a failing endpoint", endpoint=pool[account.key].address, seconds=seconds)

    def _on_fleet_change(self) -> None:
        """An endpoint ramps up when it begins to serve in a pool that is already at work."""
        serving = set()
        for pool in self._fleet.pools.values():
            at_work = any(self.accounts[key].requests for key in pool if key in self._serving)
            for key, endpoint in pool.items():
                account = self.accounts[key]
                if endpoint.probed and not endpoint.cordoned:
                    serving.add(key)
                    if at_work and key not in self._serving:
                        account.health.start_ramp(self._clock())
        self._serving = serving
