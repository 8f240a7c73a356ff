"""What all replicas together have asked of one server, and whether it has room for more.

The counts are exact and change in the same step as a pick, so a burst cannot herd. Probes come late, so
they add only what cannot be counted: the engine's capacity and its other clients' requests. Between two
probes, the engine's queue is our open requests less its capacity.
"""

import math

from extproc.fleet.endpoint import EngineLoad
from extproc.routing.engine_model import EngineCapacity, PrefillEstimate, RecentAdapters
from extproc.routing.health import Health
from extproc.routing.open_request import OpenRequest


class EndpointState:
    """The load on one server. Only the LoadTracker changes it."""

    def __init__(self, health: Health) -> None:
        self.health = health
        self.prefill = PrefillEstimate()
        self.capacity = EngineCapacity()
        self.adapters = RecentAdapters()
        self.requests = 0
        self.batch_requests = 0  # of those
        self.started_streams = 0  # of those
        self.unstreamed_requests = 0  # of those
        self.held_tokens = 0  # in their prompts
        self.foreign_requests = 0.0  # the engine's other clients', at the last reading
        self.engine_requests = 0.0  # running and waiting, at the last reading
        self.last_placed_at = -math.inf
        self.turn = 0  # the number of its latest request, among all servers' requests
        self._peak_requests = 0  # since the last reading

    @property
    def is_at_work(self) -> bool:
        """Whether the engine is known to be running requests. That we sent it some does not show it."""
        return bool(self.started_streams or self.engine_requests)

    @property
    def may_be_decoding(self) -> bool:
        return bool(self.started_streams or self.unstreamed_requests)

    def waiting(self) -> float:
        """The engine's queue: the last reading, moved by every request placed or finished since."""
        excess = self.requests - self.capacity.requests
        return excess if excess > 0 else 0

    def open(self, opened: OpenRequest, turn: int) -> None:
        request = opened.request
        opened.tokens_ahead = self.prefill.add(opened.uncached_tokens, request.stream, opened.placed_at)
        self.requests += 1
        self.batch_requests += request.batch
        self.unstreamed_requests += not request.stream
        self.held_tokens += request.prompt_tokens
        self.last_placed_at = opened.placed_at
        self.turn = turn
        if self.requests > self._peak_requests:
            self._peak_requests = self.requests
        if request.is_adapter:
            self.adapters.use(request.model)

    def first_token(self, opened: OpenRequest, now: float) -> None:
        if opened.has_started or not opened.request.stream:
            return
        opened.has_started = True
        self.started_streams += 1
        self.capacity.raise_to(self.started_streams)
        self.prefill.remove(opened.uncached_tokens, True, now)
        self.prefill.measure(opened.uncached_tokens, opened.tokens_ahead, now - opened.placed_at)

    def close(self, opened: OpenRequest, now: float) -> None:
        request = opened.request
        if opened.has_started:
            self.started_streams -= 1
        else:
            self.prefill.remove(opened.uncached_tokens, request.stream, now)
        self.requests -= 1
        self.batch_requests -= request.batch
        self.unstreamed_requests -= not request.stream
        self.held_tokens -= request.prompt_tokens

    def observe(self, load: EngineLoad | None) -> None:
        """Takes a probe's reading. None means that there is no fresh one."""
        peak = self._peak_requests
        self._peak_requests = self.requests
        if load is None or load.waiting is None:
            self.engine_requests = 0
            self.foreign_requests = 0
            self.capacity.forget()
            return
        self.engine_requests = load.waiting + (load.running or 0)
        self.foreign_requests = max(0, self.engine_requests - peak)
        self.capacity.observe(self.requests, load.waiting)
        if load.max_adapters:
            self.adapters.set_slots(load.max_adapters)
