"""What the whole fleet of replicas has asked of one endpoint, and whether it has room for more."""

import math
from dataclasses import dataclass

from extproc.fleet.endpoint import EngineLoad
from extproc.routing.health import Health
from extproc.routing.news import Placed
from extproc.routing.prefix import PrefixCache

# Until the endpoint's own streams say otherwise.
DEFAULT_PREFILL_TOKENS_PER_SECOND = 20_000
MIN_TOKENS_TO_TIME, MIN_SECONDS_TO_TIME = 2048, 0.02
DEFAULT_CACHE_TOKENS = 500_000
DEFAULT_ADAPTER_SLOTS = 4
MAX_ADAPTER_SLOTS = 256
# While an engine that was queueing reports no queue, its room widens by these steps and then is unlimited.
FIRST_WIDENING, WIDENING_FACTOR, LAST_WIDENING = 2, 4, 128


@dataclass(slots=True)
class OpenRequest:
    placed: Placed
    account: "EndpointState"
    placed_at: float
    matched_blocks: int
    uncached: int
    pending_ahead: float
    has_started: bool = False


class EndpointState:
    def __init__(self, key: str) -> None:
        self.key = key
        self.cache = PrefixCache()
        self.cache_tokens = DEFAULT_CACHE_TOKENS
        self.health = Health()
        self.requests = self.batch_requests = self.held_tokens = 0
        self.foreign_requests = 0.0  # the engine's other clients', at the last reading
        self.adapters: dict[str, None] = {}  # those most recently sent here
        self.last_placed_at = -math.inf
        self.turn = 0  # of its latest request, among all requests
        self._started = 0  # streams that have had a first token
        self._peak_requests = 0  # since the last reading
        self._adapter_slots = DEFAULT_ADAPTER_SLOTS
        # Uncached tokens: of streams with no first token, and of open unstreamed requests.
        self._streamed_tokens = self._unstreamed_tokens = 0
        # An unstreamed request shows no first token, so all prefill is taken to drain at a measured rate.
        self._backlog, self._backlog_at = 0.0, 0.0
        self._prefill_rate: float = DEFAULT_PREFILL_TOKENS_PER_SECOND
        # How many of our requests the engine runs without queueing any.
        self._room: float = math.inf
        self._widening = FIRST_WIDENING

    def pending_tokens(self, now: float) -> float:
        backlog = self._backlog - (now - self._backlog_at) * self._prefill_rate
        return backlog if backlog > self._streamed_tokens else self._streamed_tokens

    def waiting(self) -> float:
        """The engine's queue: the last reading, moved by every request placed or finished since."""
        return self.requests - self._room if self.requests > self._room else 0

    def open(self, placed: Placed, now: float) -> OpenRequest:
        matched = self.cache.match(placed.prefix.blocks[::-1])
        uncached = placed.prompt_tokens - placed.prefix.tokens_in(matched)
        claim = OpenRequest(placed, self, now, matched, uncached, self.pending_tokens(now))
        self._backlog, self._backlog_at = claim.pending_ahead + uncached, now
        if placed.stream:
            self._streamed_tokens += uncached
        else:
            self._unstreamed_tokens += uncached
        self.requests += 1
        self.batch_requests += placed.batch
        self.held_tokens += placed.prompt_tokens
        self._peak_requests = max(self._peak_requests, self.requests)
        self.last_placed_at = now
        if placed.prefix.blocks:
            self.cache.add(placed.prefix)
        if placed.is_adapter:
            self.adapters.pop(placed.model, None)
            self.adapters[placed.model] = None
            while len(self.adapters) > self._adapter_slots:
                del self.adapters[next(iter(self.adapters))]
        return claim

    def start(self, claim: OpenRequest, now: float) -> None:
        if claim.has_started or not claim.placed.stream:
            return
        self._end_prefill(claim, now)
        claim.has_started = True
        self._started += 1
        self._room = max(self._room, self._started)
        tokens, seconds = claim.pending_ahead + claim.uncached, now - claim.placed_at
        if claim.uncached >= MIN_TOKENS_TO_TIME and seconds > MIN_SECONDS_TO_TIME:
            self._prefill_rate *= min(2, max(0.5, tokens / seconds / self._prefill_rate)) ** 0.1

    def close(self, claim: OpenRequest, now: float) -> None:
        if claim.has_started:
            self._started -= 1
        else:
            self._end_prefill(claim, now)
        self.requests -= 1
        self.batch_requests -= claim.placed.batch
        self.held_tokens -= claim.placed.prompt_tokens

    def observe(self, load: EngineLoad | None) -> None:
        peak, self._peak_requests = self._peak_requests, self.requests
        if load is None or load.waiting is None:
            self.foreign_requests, self._room = 0, math.inf
            return
        self.foreign_requests = max(0, load.waiting + (load.running or 0) - peak)
        self.cache_tokens = load.cache_tokens or self.cache_tokens
        self._adapter_slots = min(MAX_ADAPTER_SLOTS, load.max_adapters or self._adapter_slots)
        if load.waiting:
            self._room, self._widening = self.requests - load.waiting, FIRST_WIDENING
        elif self._widening > LAST_WIDENING:
            self._room = math.inf
        else:
            # Opening at once would move our queue, where priority counts, into the engine's.
            self._room = max(self._room, self.requests) + self._widening
            self._widening *= WIDENING_FACTOR

    def _end_prefill(self, claim: OpenRequest, now: float) -> None:
        if claim.placed.stream:
            self._streamed_tokens -= claim.uncached
        else:
            self._unstreamed_tokens -= claim.uncached
        ceiling = self._streamed_tokens + self._unstreamed_tokens
        self._backlog, self._backlog_at = min(self.pending_tokens(now), ceiling), now
