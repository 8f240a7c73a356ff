"""The one owner of routing's load state."""

import itertools
from collections import Counter
from collections.abc import Callable

from extproc.domain.values import Usage
from extproc.fleet.endpoint import Endpoint, of_rank, without_rank
from extproc.fleet.registry import Fleet
from extproc.routing.conversations import Conversations
from extproc.routing.endpoint_state import EndpointState
from extproc.routing.open_request import OpenRequest
from extproc.routing.outliers import OutlierDetector
from extproc.routing.prefix_index import PrefixIndex
from extproc.routing.request import RoutingRequest
from extproc.routing.verdict import PROMPT_UNREAD, Verdict

# A server's state outlives it for this long: a pod may turn ready again, or be known to a peer first.
KEEP_ABSENT_SECONDS = 60


class _States(dict[str, EndpointState]):
    """By server, made on first use. A data-parallel rank has a state of its own, and its pod's health."""

    def __init__(self, outliers: OutlierDetector) -> None:
        self._outliers = outliers

    def __missing__(self, server: str) -> EndpointState:
        return self.setdefault(server, EndpointState(self._outliers.health[without_rank(server)]))


class LoadTracker:
    """Counts each request against its server, and passes on what the index and the detector need of it.

    This replica's requests and other replicas' enter by the same three calls: open, first_token and close.
    """

    def __init__(
        self, fleet: Fleet, index: PrefixIndex, outliers: OutlierDetector, clock: Callable[[], float]
    ) -> None:
        self.states = _States(outliers)
        self.conversations = Conversations(index)
        # This replica's leases, those that take no engine slot included.
        self.local_leases: Counter[Endpoint] = Counter()
        self._fleet = fleet
        self._index = index
        self._outliers = outliers
        self._clock = clock
        self._turns = itertools.count(1)
        self._in_service: set[str] = set()
        self._absent_since: dict[str, float] = {}
        self._capacity_subscribers: list[Callable[[], None]] = []
        fleet.subscribe(self._start_ramps)
        self._start_ramps()

    def open(self, request: RoutingRequest, pod: str, rank: int | None = None) -> OpenRequest:
        server = of_rank(pod, rank)
        prefix = request.prefix()
        matched = self._index.open(prefix, server) if prefix.blocks else 0
        uncached = 0 if request.is_prefilled else request.prompt_tokens - prefix.tokens_in(matched)
        opened = OpenRequest(request, server, self._clock(), matched, uncached, rank=rank)
        if rank is not None:
            opened.on_pod = OpenRequest(request, pod, opened.placed_at, matched, uncached)
            self.states[pod].open(opened.on_pod, next(self._turns))
        self.states[server].open(opened, next(self._turns))
        if prefix.blocks:
            self.conversations.open(opened)
        self._outliers.record_open(opened.on_pod or opened)
        return opened

    def first_token(self, opened: OpenRequest) -> None:
        self.states[opened.server].first_token(opened, self._clock())
        self._index.trim(opened.server)
        if opened.on_pod:
            self.states[opened.on_pod.server].first_token(opened.on_pod, self._clock())
        self._outliers.record_answer(opened.on_pod or opened)

    def close(
        self, opened: OpenRequest, verdict: Verdict, seconds_per_token: float = 0, usage: Usage | None = None
    ) -> None:
        """`usage` is the server's own count, if it gave one."""
        now = self._clock()
        state = self.states[opened.server]
        state.close(opened, now)
        if opened.request.prefix().blocks:
            self._close_in_index(opened, verdict, usage, now)
        elif usage:  # its prompt is too short to have a block
            self._index.add_output(opened.server, usage.output)
        if opened.on_pod:
            opened = opened.on_pod
            state = self.states[opened.server]
            state.close(opened, now)
        self._outliers.record_end(opened, verdict, state.is_at_work, now)
        if seconds_per_token > 0:
            self._outliers.record_speed(opened.server, seconds_per_token, now)

    def add_lease(self, endpoint: Endpoint) -> None:
        self.local_leases[endpoint] += 1

    def remove_lease(self, endpoint: Endpoint) -> None:
        count = self.local_leases.pop(endpoint)
        if count > 1:
            self.local_leases[endpoint] = count - 1

    def observe(self, endpoint: Endpoint) -> None:
        """Takes an endpoint's latest probe."""
        load = endpoint.load
        state = self.states[endpoint.server]
        state.observe(load)
        if load and load.cache_tokens:
            self._index.caches[endpoint.server].size.state(load.cache_tokens)
        if endpoint.pod:
            return
        for rank in endpoint.ranks:
            self.observe(rank)
        was_unreachable = state.health.is_unreachable
        self._outliers.record_probe(endpoint, self._clock())
        if state.health.is_unreachable != was_unreachable:
            self._start_ramps()

    def restore_cache(self, server: str, blocks: dict[int, int], max_tokens: int) -> None:
        """Takes blocks from another replica's snapshot, as older than all that we know."""
        cache = self._index.caches[server]
        cache.add_as_oldest(blocks)
        cache.size.tokens = max_tokens
        self._index.trim(server)

    def on_capacity_freed(self, callback: Callable[[], None]) -> None:
        self._capacity_subscribers.append(callback)

    def announce_capacity(self) -> None:
        """Tells the subscribers that a server may have gained room. Call it once the state is whole again."""
        for callback in self._capacity_subscribers:
            callback()

    def tick(self) -> None:
        """Lets stale readings lapse, and forgets the servers that have long gone."""
        now = self._clock()
        present = [each for endpoint in self._fleet.endpoints for each in (endpoint, *endpoint.ranks)]
        for endpoint in present:
            if not endpoint.fresh_load(now):
                self.states[endpoint.server].observe(None)
        self.conversations.tick(now)
        known = self.states.keys() | self._index.caches.keys()
        absent = known - {endpoint.server for endpoint in present}
        self._absent_since = {server: self._absent_since.get(server, now) for server in absent}
        for server, since in self._absent_since.items():
            if now - since > KEEP_ABSENT_SECONDS and not self.states[server].requests:
                del self.states[server]
                self.conversations.forget(server)
                self._index.forget(server)
                self._outliers.forget(server)

    def _close_in_index(self, opened: OpenRequest, verdict: Verdict, usage: Usage | None, now: float) -> None:
        prefix = opened.request.prefix()
        self._index.close(prefix)
        is_cached = opened.has_started or verdict not in PROMPT_UNREAD
        self.conversations.close(opened, now, is_cached=is_cached)
        if is_cached and opened.server in self._index.full:
            self._index.caches[opened.server].add(prefix)
        if usage:
            self._index.correct(opened, usage)
        if not is_cached:
            self._index.caches[opened.server].remove(prefix.blocks[opened.matched_blocks :])
        self._index.trim(opened.server)

    def _start_ramps(self) -> None:
        """Ramps up each server that begins to serve in a pool that is already at work."""
        in_service = set()
        for pool in self._fleet.pools.values():
            states = {endpoint.server: self.states[endpoint.server] for endpoint in pool.values()}
            is_at_work = any(states[server].requests for server in states.keys() & self._in_service)
            serving = {each.server for each in pool.values() if each.probed and each.is_active}
            serving -= {server for server, state in states.items() if state.health.is_unreachable}
            if is_at_work:
                for server in serving - self._in_service:
                    self._outliers.start_ramp(server, self._clock())
            in_service |= serving
        self._in_service = in_service
