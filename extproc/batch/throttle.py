"""How many batch lines each endpoint may have.

Alone, an endpoint's allowance doubles until its engine starts to queue. Beside live traffic it gets a few
lines, spaced out by their prompts, since it is prefill that delays a live request's first token. If a live
request has to wait all the same, the newest lines are stopped and run again later.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from extproc.config import LiveConfig
from extproc.config.schema import MIB
from extproc.domain.values import Pick, Request
from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint
from extproc.routing.admission import Admission
from extproc.routing.router import Router

TICK_SECONDS = 0.05
LIVE_FOR_SECONDS = 10
FIRST_LINES = 8
LINES_BESIDE_LIVE = 8
PROMPT_TOKENS_A_SECOND_BESIDE_LIVE = 4000
MAX_SLOWDOWN_FOR_LONG_PROMPTS = 4
# For an engine that does not report its queue.
BLIND_LINES, BLIND_LINES_BESIDE_LIVE = 16, 2
MAX_BYTES_IN_FLIGHT = 64 * MIB


@dataclass(eq=False)
class RunningLine:
    size: int
    pick: Pick
    stop: Callable[[], None]
    preempted: bool = False


@dataclass
class _EndpointBudget:
    flights: dict[RunningLine, None] = field(default_factory=dict)  # the oldest first
    allowance: int = FIRST_LINES
    peak: int = 0  # of flights, since the last reading
    read_at: float = 0
    was_queueing: bool = False
    slots: float = math.inf  # how many requests the engine ran when it had a lasting queue
    live_at: float = -math.inf
    next_line_at: float = 0
    wanted_at: float = 0


class BatchThrottle:
    def __init__(self, config: LiveConfig, catalog: Catalog, router: Router, admission: Admission) -> None:
        self.lines = self._bytes = 0
        self._config = config
        self._catalog = catalog
        self._router = router
        self._admission = admission
        self._shares: dict[Endpoint, _EndpointBudget] = {}
        self._asked_at: dict[str, float] = {}  # by model; those that no pod lists share the empty name
        self._changed = asyncio.Event()

    def note_arrival(self, request: Request, _body: bytes | None) -> None:
        if not request.batch and request.served_model and request.operation != "other":
            is_known = self._catalog.knows(request.served_model)
            self._asked_at[request.served_model if is_known else ""] = time.monotonic()

    async def room(self, serving: Callable[[], Sequence[Endpoint]]) -> list[str]:
        """Waits until some of the endpoints can take a line, and gives them; none only if there are none."""
        while endpoints := serving():
            limit = self._config.current.batches.max_concurrent_lines
            if self.lines < limit and self._bytes < MAX_BYTES_IN_FLIGHT and (roomy := self._roomy(endpoints)):
                return roomy
            self._changed.clear()
            await self._changed.wait()
        return []

    @contextmanager
    def flying(self, endpoint: Endpoint, flight: RunningLine) -> Iterator[None]:
        share, now = self._share(endpoint), time.monotonic()
        share.flights[flight] = None
        share.peak = max(share.peak, len(share.flights))
        uncached = flight.pick.prompt_tokens - flight.pick.matched_tokens
        gap = uncached / PROMPT_TOKENS_A_SECOND_BESIDE_LIVE
        # A longer prefill is both more likely to be in the way and longer to wait for.
        share.next_line_at = now + gap * min(max(1, gap), MAX_SLOWDOWN_FOR_LONG_PROMPTS)
        self.lines, self._bytes = self.lines + 1, self._bytes + flight.size
        try:
            yield
        finally:
            del share.flights[flight]
            self.lines, self._bytes = self.lines - 1, self._bytes - flight.size
            self._changed.set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            self._asked_at = {
                model: at for model, at in self._asked_at.items() if now - at < LIVE_FOR_SECONDS
            }
            for endpoint, share in list(self._shares.items()):
                self._adjust(endpoint, share, now)
                if not share.flights and now - share.wanted_at > LIVE_FOR_SECONDS:
                    del self._shares[endpoint]
            self._changed.set()

    def _share(self, endpoint: Endpoint) -> _EndpointBudget:
        if endpoint not in self._shares:
            self._shares[endpoint] = _EndpointBudget()
            self._look_for_live(endpoint, self._shares[endpoint], time.monotonic())
        self._shares[endpoint].wanted_at = time.monotonic()
        return self._shares[endpoint]

    def _roomy(self, endpoints: Sequence[Endpoint]) -> list[str]:
        now, statuses = time.monotonic(), {each: self._router.status(each) for each in endpoints}
        usable = [each for each in endpoints if statuses[each].health != "ejected"] or endpoints
        return [
            each.address
            for each in usable
            if not statuses[each].full and statuses[each].batch_requests < self._allowed(each, now)
        ]

    def _allowed(self, endpoint: Endpoint, now: float) -> float:
        """Of all replicas' lines together."""
        share, load = self._share(endpoint), endpoint.fresh_load(now)
        is_blind = load is None or load.waiting is None
        if now - share.live_at > LIVE_FOR_SECONDS:
            return BLIND_LINES if is_blind else share.allowance
        if now < share.next_line_at:
            return 0
        slots = min(share.slots, self._config.current.admission.max_requests_per_endpoint or math.inf)
        return max(1, min(BLIND_LINES_BESIDE_LIVE if is_blind else LINES_BESIDE_LIVE, slots / 2))

    def _look_for_live(self, endpoint: Endpoint, share: _EndpointBudget, now: float) -> bool:
        """Says whether a live request is on the endpoint now. Other replicas' show only that way."""
        status = self._router.status(endpoint)
        asked = (
            at for model, at in self._asked_at.items() if model in endpoint.models or not endpoint.models
        )
        is_there = status.requests > status.batch_requests
        share.live_at = now if is_there else max(share.live_at, max(asked, default=-math.inf))
        return is_there

    def _adjust(self, endpoint: Endpoint, share: _EndpointBudget, now: float) -> None:
        has_live, load = self._look_for_live(endpoint, share, now), endpoint.fresh_load(now)
        status, in_the_way = self._router.status(endpoint), 0
        if load and load.waiting is not None and load.read_at > share.read_at:
            if load.waiting and share.was_queueing:  # one reading may only have caught an arrival
                share.slots = load.running or math.inf
                in_the_way = int(load.waiting) if has_live else 0
            share.slots = max(share.slots, load.running or 0)
            share.peak = max(share.peak, status.batch_requests)
            if not load.waiting:
                share.allowance = max(FIRST_LINES, 2 * share.peak)
            share.read_at, share.was_queueing, share.peak = load.read_at, bool(load.waiting), 0
        if status.full and now - share.live_at < LIVE_FOR_SECONDS:
            in_the_way = max(in_the_way, self._admission.queued)
        for flight in [each for each in reversed(share.flights) if not each.preempted][:in_the_way]:
            flight.preempted = True
            flight.stop()
