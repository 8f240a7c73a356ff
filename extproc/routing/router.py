"""Picks an endpoint for a request, from memory alone, and counts the request in the same step."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import chain, compress, islice

from msgspec import Struct

from extproc.config import LiveConfig
from extproc.domain.values import Candidate, Pick
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.cost import POLICIES
from extproc.routing.endpoint_state import EndpointState
from extproc.routing.health import State
from extproc.routing.lease import Lease, Leases
from extproc.routing.load import LoadTracker
from extproc.routing.news import Placed
from extproc.routing.ranking import CLOSED, EJECTED, OPEN, PAST_ITS_RAMP, RESTING, best_first
from extproc.routing.request import RoutingRequest
from extproc.routing.stored_responses import StoredResponses

CANDIDATES_SHOWN = 3


class EndpointStatus(Struct, frozen=True):
    """As this replica sees it. The counts are those of all replicas together."""

    requests: int
    batch_requests: int  # of those
    pending_tokens: int
    cached_tokens: int  # in our index
    health: State
    full: bool
    ejections: int


class Router:
    def __init__(self, config: LiveConfig, fleet: Fleet, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.responses = StoredResponses(clock)
        self.books = LoadTracker(fleet, clock)
        self.leases = Leases(self.books)
        self._config = config
        self._fleet = fleet

    def on_capacity_freed(self, callback: Callable[[], None]) -> None:
        """`callback` runs whenever an endpoint may have gained room."""
        self.leases.on_room = callback

    def place(self, demand: RoutingRequest, candidates: Sequence[Endpoint]) -> Lease:
        settings, now = self._config.current.routing, self.clock()
        reason: str = settings.policy
        if demand.pinned_to is not None and demand.pinned_to in candidates:
            candidates, reason = [demand.pinned_to], "stored response"
        accounts = [self.books.accounts[endpoint.key] for endpoint in candidates]
        sharers = self.books.sharers_of(demand.prefix())
        quote = POLICIES[settings.policy](demand, candidates, accounts, sharers, now)
        ranking = best_first(quote.floors(), self._ranker(demand, candidates, accounts, now), quote.terms)

        winner, *others = leaders = list(islice(ranking, CANDIDATES_SHOWN))
        best = candidates[winner.at]
        fallbacks = (
            candidates[other.at].address
            for other in chain(others, ranking)
            if candidates[other.at].pool == best.pool and (other.rank < EJECTED or winner.rank == EJECTED)
        )
        shown = tuple(
            Candidate(
                candidates[at].address,
                sum(terms),
                quote.matched_tokens(at),
                dict(compress(zip(quote.names, terms, strict=False), terms)),  # those that are not 0
            )
            for _, _, at, terms in leaders
        )
        pick = Pick(
            pool=best.pool,
            endpoint=best.address,
            reason=reason,
            fallbacks=tuple(islice(fallbacks, settings.fallbacks)),
            prompt_tokens=demand.prompt_tokens,
            matched_tokens=shown[0].matched_tokens,
            considered=len(candidates),
            candidates=shown,
        )
        return self._lease(demand, best, pick)

    def track(self, endpoint: Endpoint) -> Lease:
        """Counts a request that Envoy placed by itself."""
        return self._lease(RoutingRequest(), endpoint, Pick(endpoint.pool, endpoint.address, "not steered"))

    def has_room(self, candidates: Sequence[Endpoint]) -> bool:
        """Ejected endpoints do not count, unless they are all there is."""
        now, ejected_has_room, all_ejected = self.clock(), False, True
        for endpoint in candidates:
            account = self.books.accounts[endpoint.key]
            has_room = not self._is_full(endpoint, account, now)
            if now < account.health.ejected_until:
                ejected_has_room |= has_room
            elif has_room:
                return True
            else:
                all_ejected = False
        return all_ejected and ejected_has_room

    def observe(self, endpoint: Endpoint) -> None:
        """`endpoint.load` has been set."""
        self.books.accounts[endpoint.key].observe(endpoint.load)
        self.leases.on_room()

    def is_busy(self, endpoint: Endpoint) -> bool:
        """Whether its load is worth reading often. An engine that has a single request is queueing none."""
        account = self.books.accounts[endpoint.key]
        return account.requests + account.foreign_requests > 1 or account.waiting() > 0

    def inflight(self) -> dict[Endpoint, int]:
        """This replica's open requests on each endpoint, those that have left the fleet included."""
        return dict.fromkeys(self._fleet.endpoints, 0) | self.leases.counts

    def status(self, endpoint: Endpoint) -> EndpointStatus:
        account, now = self.books.accounts[endpoint.key], self.clock()
        return EndpointStatus(
            requests=account.requests,
            batch_requests=account.batch_requests,
            pending_tokens=round(account.pending_tokens(now)),
            cached_tokens=account.cache.tokens,
            health=account.health.state(now),
            full=self._is_full(endpoint, account, now),
            ejections=account.health.ejections,
        )

    def _ranker(
        self,
        demand: RoutingRequest,
        candidates: Sequence[Endpoint],
        accounts: list[EndpointState],
        now: float,
    ) -> Callable[[int], int]:
        cap, busiest = self._config.current.admission.max_requests_per_endpoint, None

        def rank_of(at: int) -> int:
            nonlocal busiest
            account, health = accounts[at], accounts[at].health
            if now < health.ejected_until:
                return EJECTED
            if (cap and account.requests >= cap) or (
                demand.batch and self._is_full(candidates[at], account, now)
            ):
                return CLOSED
            if health.streak and health.is_resting(demand.tenant, account.last_placed_at, now):
                return RESTING
            if now >= health.ramp_until:
                return OPEN
            if busiest is None:
                busiest = _busiest_with_room(accounts, now)
            return PAST_ITS_RAMP if account.requests > health.share(now) * busiest else OPEN

        return rank_of

    def _is_full(self, endpoint: Endpoint, account: EndpointState, now: float) -> bool:
        cap = self._config.current.admission.max_requests_per_endpoint
        return bool((cap and account.requests >= cap) or (account.waiting() and endpoint.fresh_load(now)))

    def _lease(self, demand: RoutingRequest, endpoint: Endpoint, pick: Pick) -> Lease:
        if not demand.generates:
            return Lease(self.leases, endpoint, pick, None)
        placed = Placed(
            id=next(self.leases.ids),
            endpoint_key=endpoint.key,
            prefix=demand.prefix(),
            prompt_tokens=demand.prompt_tokens,
            model=demand.model,
            tenant=demand.tenant,
            is_adapter=demand.is_adapter,
            stream=demand.stream,
            batch=demand.batch,
        )
        return Lease(self.leases, endpoint, pick, placed)


def _busiest_with_room(accounts: Sequence[EndpointState], now: float) -> float:
    """What a ramping endpoint's share is a share of. It is not held back while the others are queueing."""
    settled = (account for account in accounts if account.health.ramp_until <= now and not account.waiting())
    return max((account.requests for account in settled), default=math.inf)
