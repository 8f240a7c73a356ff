"""How many batch lines each endpoint may have.

Alone, an endpoint's allowance doubles until its engine starts to queue. Beside live traffic it gets a few
lines, spaced out by their prompts, since it is prefill that delays a live request's first token. If a live
request has to wait all the same, the newest lines are stopped and run again later.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from extproc.config import LiveConfig
from extproc.config.tuning import MIB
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
NO_METRICS_LINES = 16
NO_METRICS_LINES_BESIDE_LIVE = 2
MAX_BYTES_IN_FLIGHT = 64 * MIB


@dataclass(eq=False)
class RunningLine:
    """A line that a model server is working on. `stop` interrupts it."""

    size: int
    pick: Pick
    stop: Callable[[], None]
    preempted: bool = False


@dataclass
class _EndpointBudget:
    """What is known of one endpoint's room for batch lines."""

    running: dict[RunningLine, None] = field(default_factory=dict)  # the oldest first
    allowance: int = FIRST_LINES
    peak: int = 0  # of running lines, since the last reading
    read_at: float = 0
    was_queueing: bool = False
    slots: float = math.inf  # how many requests the engine ran when it had a lasting queue
    live_at: float = -math.inf
    next_line_at: float = 0
    wanted_at: float = 0


class BatchThrottle:
    """Tells batch lines which endpoints have room, and preempts lines that delay live requests."""

    def __init__(
        self,
        config: LiveConfig,
        catalog: Catalog,
        router: Router,
        admission: Admission,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.lines = 0
        self._bytes = 0
        self._config = config
        self._catalog = catalog
        self._router = router
        self._admission = admission
        self._clock = clock
        self._budgets: dict[Endpoint, _EndpointBudget] = {}
        self._asked_at: dict[str, float] = {}  # by model; those that no pod lists budget the empty name
        self._changed = asyncio.Event()
        self._has_budgets = asyncio.Event()

    def note_arrival(self, request: Request, _body: bytes | None) -> None:
        """Remembers that a live request asked for a model."""
        if not request.batch and request.served_model and request.operation != "other":
            is_known = self._catalog.knows(request.served_model)
            self._asked_at[request.served_model if is_known else ""] = self._clock()

    async def wait_for_room(self, serving: Callable[[], Sequence[Endpoint]]) -> list[str]:
        """Waits until some of the endpoints can take a line, and gives them; none only if there are none."""
        while endpoints := serving():
            limit = self._config.current.batches.max_concurrent_lines
            if (
                self.lines < limit
                and self._bytes < MAX_BYTES_IN_FLIGHT
                and (available := self._available(endpoints))
            ):
                return available
            self._changed.clear()
            await self._changed.wait()
        return []

    @contextmanager
    def running(self, endpoint: Endpoint, line: RunningLine) -> Iterator[None]:
        """Counts a line on an endpoint while it runs."""
        budget = self._budget(endpoint)
        now = self._clock()
        budget.running[line] = None
        budget.peak = max(budget.peak, len(budget.running))
        uncached = line.pick.prompt_tokens - line.pick.matched_tokens
        gap = uncached / PROMPT_TOKENS_A_SECOND_BESIDE_LIVE
        # A longer prefill is both more likely to be in the way and longer to wait for.
        budget.next_line_at = now + gap * min(max(1, gap), MAX_SLOWDOWN_FOR_LONG_PROMPTS)
        self.lines = self.lines + 1
        self._bytes = self._bytes + line.size
        try:
            yield
        finally:
            del budget.running[line]
            self.lines = self.lines - 1
            self._bytes = self._bytes - line.size
            self._changed.set()

    async def run(self) -> None:
        while True:
            if not self._budgets:  # no batch is running, so only `_asked_at` needs tending
                self._has_budgets.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LIVE_FOR_SECONDS):
                        await self._has_budgets.wait()
            await asyncio.sleep(TICK_SECONDS)
            now = self._clock()
            self._asked_at = {
                model: at for model, at in self._asked_at.items() if now - at < LIVE_FOR_SECONDS
            }
            for endpoint, budget in list(self._budgets.items()):
                self._adjust(endpoint, budget, now)
                if not budget.running and now - budget.wanted_at > LIVE_FOR_SECONDS:
                    del self._budgets[endpoint]
            self._changed.set()

    def _budget(self, endpoint: Endpoint) -> _EndpointBudget:
        if endpoint not in self._budgets:
            self._budgets[endpoint] = _EndpointBudget()
            self._has_budgets.set()
            self._look_for_live(endpoint, self._budgets[endpoint], self._clock())
        self._budgets[endpoint].wanted_at = self._clock()
        return self._budgets[endpoint]

    def _available(self, endpoints: Sequence[Endpoint]) -> list[str]:
        now = self._clock()
        statuses = {each: self._router.status(each) for each in endpoints}
        usable = [each for each in endpoints if not statuses[each].is_out] or endpoints
        return [
            each.address
            for each in usable
            if not statuses[each].full and statuses[each].batch_requests < self._allowed(each, now)
        ]

    def _allowed(self, endpoint: Endpoint, now: float) -> float:
        """How many lines the endpoint may have now, from all replicas together."""
        budget = self._budget(endpoint)
        load = endpoint.fresh_load(now)
        has_no_metrics = load is None or load.waiting is None
        if now - budget.live_at > LIVE_FOR_SECONDS:
            return NO_METRICS_LINES if has_no_metrics else budget.allowance
        if now < budget.next_line_at:
            return 0
        slots = min(budget.slots, self._config.current.admission.max_requests_per_endpoint or math.inf)
        return max(1, min(NO_METRICS_LINES_BESIDE_LIVE if has_no_metrics else LINES_BESIDE_LIVE, slots / 2))

    def _look_for_live(self, endpoint: Endpoint, budget: _EndpointBudget, now: float) -> bool:
        """Says whether a live request is on the endpoint now. Other replicas' show only that way."""
        status = self._router.status(endpoint)
        asked = (
            at for model, at in self._asked_at.items() if model in endpoint.models or not endpoint.models
        )
        is_there = status.requests > status.batch_requests
        budget.live_at = now if is_there else max(budget.live_at, max(asked, default=-math.inf))
        return is_there

    def _adjust(self, endpoint: Endpoint, budget: _EndpointBudget, now: float) -> None:
        """Updates an endpoint's allowance from its latest load, and preempts the lines in the way."""
        has_live = self._look_for_live(endpoint, budget, now)
        load = endpoint.fresh_load(now)
        status = self._router.status(endpoint)
        in_the_way = 0
        if load and load.waiting is not None and load.read_at > budget.read_at:
            if load.waiting and budget.was_queueing:  # one reading may only have caught an arrival
                budget.slots = load.running or math.inf
                in_the_way = int(load.waiting) if has_live else 0
            budget.slots = max(budget.slots, load.running or 0)
            budget.peak = max(budget.peak, status.batch_requests)
            if not load.waiting:
                budget.allowance = max(FIRST_LINES, 2 * budget.peak)
            budget.read_at = load.read_at
            budget.was_queueing = bool(load.waiting)
            budget.peak = 0
        if status.full and now - budget.live_at < LIVE_FOR_SECONDS:
            in_the_way = max(in_the_way, self._admission.queued)
        for line in [each for each in reversed(budget.running) if not each.preempted][:in_the_way]:
            line.preempted = True
            line.stop()
