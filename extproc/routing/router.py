"""Picks an endpoint for a request, from memory alone, and counts the request in the same step."""

import math
import time
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import chain, compress, islice

from msgspec import Struct

from extproc.config import LiveConfig
from extproc.domain.values import Candidate, Pick
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.engines import engine_named
from extproc.fleet.registry import Fleet
from extproc.routing.availability import is_available
from extproc.routing.cache_room import CacheRoom
from extproc.routing.endpoint_state import EndpointState
from extproc.routing.health import Problem, State
from extproc.routing.lease import Lease
from extproc.routing.load import LoadTracker
from extproc.routing.outliers import OutlierDetector
from extproc.routing.policies import POLICIES, Choice, Policy
from extproc.routing.prefix_index import PrefixIndex
from extproc.routing.ranking import OPEN, OUT, Scored, Standing, best_first
from extproc.routing.replication.interface import NO_REPLICATION, Replication
from extproc.routing.request import RoutingRequest
from extproc.routing.stored_responses import StoredResponses
from extproc.routing.watchdog import Watchdog

CANDIDATES_SHOWN = 3


class EndpointStatus(Struct, frozen=True):
    """An endpoint as this replica sees it. The counts are those of all replicas together."""

    requests: int
    batch_requests: int  # of those
    pending_tokens: int
    cached_tokens: int  # in our index
    health: State
    problem: Problem
    is_out: bool  # it gets only the requests that no other endpoint can take
    full: bool
    ejections: int
    turned_away: int


class Router:
    """Routing's front door: it places requests, and answers questions about endpoints."""

    def __init__(
        self,
        config: LiveConfig,
        fleet: Fleet,
        clock: Callable[[], float] = time.monotonic,
        replication: Replication = NO_REPLICATION,
    ) -> None:
        self.clock = clock
        self.responses = StoredResponses(clock, replication)
        self.index = PrefixIndex()
        self.outliers = OutlierDetector(fleet, self.index)
        self.load = LoadTracker(fleet, self.index, self.outliers, clock)
        self.cache_room = CacheRoom(config, self.load, self.index, clock)
        self.watchdog = Watchdog(fleet, self.load, self.outliers, clock)
        self._config = config
        self._fleet = fleet
        self._replication = replication

    def place(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> Lease:
        """Takes a lease on the best of the candidates, whether or not it has room."""
        return self.lease(request, *self.pick(request, candidates))

    def pick(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> tuple[Endpoint, Pick]:
        """The best of the candidates. Take its lease in the same step, or not at all."""
        settings = self._config.current.routing
        reason: str = settings.policy
        if request.pinned_to is not None and request.pinned_to in candidates:
            candidates = [request.pinned_to]
            reason = "stored response"
        candidates = request.with_ranks(candidates)
        crowded = self.cache_room.servers_to_avoid(request, candidates)
        choice = Choice(request, candidates, self.load.states, self.index, self.clock())
        policy = POLICIES[settings.policy](choice)
        ranking = best_first(policy, self._standings(choice, crowded))
        leaders = list(islice(ranking, CANDIDATES_SHOWN))
        shown = _describe(leaders, choice, policy)
        winner = candidates[leaders[0].at]
        pick = Pick(
            pool=winner.pool,
            endpoint=winner.address,
            reason=reason,
            fallbacks=_fallbacks(leaders[0], chain(leaders[1:], ranking), candidates, settings.fallbacks),
            prompt_tokens=request.prompt_tokens,
            matched_tokens=shown[0].matched_tokens,
            considered=len(candidates),
            candidates=shown,
            rank=winner.rank,
        )
        return winner.pod or winner, pick

    def lease(self, request: RoutingRequest, endpoint: Endpoint, pick: Pick) -> Lease:
        return Lease(self.load, self._replication, request, endpoint, pick)

    def track(self, endpoint: Endpoint) -> Lease:
        """Counts a request that Envoy placed by itself."""
        pick = Pick(endpoint.pool, endpoint.address, "not steered")
        return self.lease(RoutingRequest(), endpoint, pick)

    def has_room(self, candidates: Sequence[Endpoint]) -> bool:
        """Whether a request need not wait. Those that are out do not count, unless they are all there is."""
        now = self.clock()
        all_out = True
        one_out_has_room = False
        for endpoint in candidates:
            state = self.load.states[endpoint.server]
            has_room = not self._is_full(endpoint, state, now)
            if state.health.is_out(now):
                one_out_has_room |= has_room
            elif has_room:
                return True
            else:
                all_out = False
        return all_out and one_out_has_room

    def is_available(self, candidates: Sequence[Endpoint], tenant: str) -> bool:
        """Whether a request that has somewhere else to go should stay with these endpoints."""
        return is_available(candidates, self.load.states, tenant, self.clock())

    def on_capacity_freed(self, callback: Callable[[], None]) -> None:
        """`callback` runs whenever an endpoint may have gained room."""
        self.load.on_capacity_freed(callback)

    def observe(self, endpoint: Endpoint) -> None:
        """Updates an endpoint's capacity from its latest probe, and wakes the queue."""
        self.load.observe(endpoint)
        self.load.announce_capacity()

    def tick(self) -> None:
        """Does what the passing of time calls for. Call it about once a second."""
        self.load.tick()
        self.outliers.compare_speeds(self.clock())

    def busy_among(self, endpoints: Iterable[Endpoint]) -> list[Endpoint]:
        """Those worth probing often: they may be queueing, or are failing and may soon restart."""
        busy = []
        for endpoint in endpoints:
            state = self.load.states[endpoint.server]
            if state.foreign_requests and engine_named(endpoint.engine).misses_hang_ups:
                continue  # they may be abandoned ones, which frequent probes would keep running
            may_queue = (
                state.requests + state.foreign_requests > 1 or state.requests > state.capacity.requests
            )
            if may_queue or (state.health.streak and state.health.state(self.clock()) == "failing"):
                busy.append(endpoint)
        return busy

    def inflight(self) -> dict[Endpoint, int]:
        """This replica's open requests on each endpoint, those that have left the fleet included."""
        return dict.fromkeys(self._fleet.endpoints, 0) | self.load.local_leases

    def status(self, endpoint: Endpoint) -> EndpointStatus:
        state = self.load.states[endpoint.server]
        health = state.health
        now = self.clock()
        return EndpointStatus(
            requests=state.requests,
            batch_requests=state.batch_requests,
            pending_tokens=round(state.prefill.pending_tokens(now)),
            cached_tokens=sum(self.index.caches[each.server].tokens for each in (endpoint, *endpoint.ranks)),
            health="asleep" if endpoint.asleep else health.state(now),
            problem="asleep" if endpoint.asleep else health.problem(now),
            is_out=health.is_out(now),
            full=self._is_full(endpoint, state, now),
            ejections=health.ejections,
            turned_away=health.turned_away,
        )

    def _standings(self, choice: Choice, crowded: Container[str]) -> Callable[[int], Standing]:
        request = choice.request
        now = choice.now
        cap = self._config.current.admission.max_requests_per_endpoint
        busiest = None  # worked out only if a candidate is ramping

        def standing_of(at: int) -> Standing:
            nonlocal busiest
            pod = choice.endpoints[at].pod
            state = self.load.states[pod.server] if pod else choice.states[at]
            health = state.health
            if health.is_out(now):
                return OUT
            if cap and state.requests >= cap:
                return Standing.FULL
            if request.batch and self._is_full(choice.endpoints[at], state, now):
                return Standing.FULL
            if health.streak or health.skips:
                if health.is_turning_away(state.last_placed_at, now):
                    return Standing.FULL
                if health.is_backing_off(request.tenant, state.last_placed_at, now):
                    return Standing.BACKING_OFF
            if choice.endpoints[at].server in crowded:
                return Standing.NO_CACHE_ROOM
            if now >= health.ramp_until:
                return OPEN
            if busiest is None:
                busiest = _busiest_with_room(choice.states, now)
            is_over_share = choice.states[at].requests > health.ramp_fraction(now) * busiest
            return Standing.OVER_RAMP_SHARE if is_over_share else OPEN

        return standing_of

    def _is_full(self, endpoint: Endpoint, state: EndpointState, now: float) -> bool:
        cap = self._config.current.admission.max_requests_per_endpoint
        if cap and state.requests >= cap:
            return True
        if state.waiting() and endpoint.fresh_load(now):
            queues = (self.load.states[each.server].waiting() for each in endpoint.ranks or (endpoint,))
            if all(queues):
                return True
        return state.health.streak is not None and state.health.is_turning_away(state.last_placed_at, now)


def _describe(leaders: Sequence[Scored], choice: Choice, policy: Policy) -> tuple[Candidate, ...]:
    shown = []
    for scored in leaders:
        endpoint = choice.endpoints[scored.at]
        terms = scored.terms
        nonzero_terms = dict(compress(zip(policy.term_names, terms, strict=False), terms))
        matched_tokens = choice.matched_tokens(scored.at) if choice.prefix.blocks else 0
        shown.append(Candidate(endpoint.address, sum(terms), matched_tokens, nonzero_terms, endpoint.rank))
    return tuple(shown)


def _fallbacks(
    winner: Scored, others: Iterable[Scored], candidates: Sequence[Endpoint], count: int
) -> tuple[str, ...]:
    """The next-best endpoints of the winner's pool, for Envoy to retry on."""
    first = candidates[winner.at]
    found: list[str] = []
    for other in others if count else ():
        each = candidates[other.at]
        if each.pool != first.pool or (other.standing is OUT and winner.standing is not OUT):
            continue
        if first.rank and first.rank >= len((each.pod or each).ranks):
            continue  # a retry has the same header
        if each.address != first.address and each.address not in found:
            found.append(each.address)
        if len(found) == count:
            break
    return tuple(found)


def _busiest_with_room(states: Sequence[EndpointState], now: float) -> float:
    """The highest request count among warm endpoints that are not queueing.

    With none it is infinite, so that a ramping endpoint is not held back while all the others queue.
    """
    warm = (state for state in states if state.health.ramp_until <= now and not state.waiting())
    return max((state.requests for state in warm), default=math.inf)
