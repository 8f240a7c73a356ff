"""What sending a request to an endpoint would cost, under each policy.

The cache-aware rule counts in tokens of prefill, and docs/routing.md explains each term. Its weights were
chosen on the benchmark's tuning seeds.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Protocol

from extproc.fleet.endpoint import Endpoint
from extproc.routing.endpoint_state import EndpointState
from extproc.routing.prefix_index import PrefixIndex
from extproc.routing.request import RoutingRequest

POPULAR_REQUESTS = 3
RECOMPUTE = 1.5
RECOMPUTE_PER_REQUEST = 0.1
PER_HELD_TOKEN = 0.06
PER_REQUEST = 50
PER_WAITING_REQUEST = 8000
LOAD_ADAPTER = 2000
WAIT_FOR_ADAPTER_SLOT = 10_000

Terms = tuple[float, ...]

_server_of: Callable[[Endpoint], str] = attrgetter("server")


class Choice:
    """One request and the endpoints that it may go to. A candidate is named by its position, `at`."""

    __slots__ = ("_matches", "_servers", "endpoints", "index", "now", "prefix", "request", "states")

    def __init__(
        self,
        request: RoutingRequest,
        endpoints: Sequence[Endpoint],
        states: dict[str, EndpointState],
        index: PrefixIndex,
        now: float,
    ) -> None:
        self._servers = list(map(_server_of, endpoints))
        self._matches: list[int] = []
        self.request = request
        self.prefix = request.prefix()
        self.endpoints = endpoints
        self.states = list(map(states.__getitem__, self._servers))
        self.index = index
        self.now = now

    def match_all(self) -> list[int]:
        """How many of the prompt's blocks each candidate has. Only a policy that needs this pays for it."""
        self._matches = self.index.match_all(self.prefix, self._servers)
        return self._matches

    def matched_tokens(self, at: int) -> int:
        blocks = self._matches[at] if self._matches else self.index.match(self.prefix, self._servers[at])
        return self.prefix.tokens_in(blocks)


class Policy(Protocol):
    """Prices one Choice."""

    term_names: tuple[str, ...]

    def lower_bounds(self) -> Sequence[float]:
        """For every candidate, a part of its cost that is quick to work out."""

    def terms(self, at: int) -> Terms:
        """The parts of one candidate's cost, in the order of `term_names`. The last may be left out."""


class CacheAwarePolicy:
    """Weighs the prefill that a cached prefix saves against the work that an endpoint already has."""

    term_names: tuple[str, ...] = (
        "pending",
        "uncached",
        "recompute",
        "held",
        "requests",
        "queue",
        "adapter",
        "slow",
    )

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._matches = choice.match_all()
        self._uncached = _uncached_by_match(choice, set(self._matches))

    def lower_bounds(self) -> Sequence[float]:
        uncached = self._uncached
        return [
            uncached[matched] * (1 + RECOMPUTE + RECOMPUTE_PER_REQUEST * state.requests)
            + state.prefill.streamed_tokens
            + PER_HELD_TOKEN * state.held_tokens
            + PER_REQUEST * state.requests
            if state.requests
            else uncached[matched] * (1 + RECOMPUTE)
            for matched, state in zip(self._matches, self._choice.states, strict=True)
        ]

    def terms(self, at: int) -> Terms:
        choice = self._choice
        state = choice.states[at]
        uncached = self._uncached[self._matches[at]]
        requests = state.requests + state.foreign_requests
        terms = (
            state.prefill.pending_tokens(choice.now),
            uncached,
            uncached * (RECOMPUTE + RECOMPUTE_PER_REQUEST * requests),
            PER_HELD_TOKEN * state.held_tokens,
            PER_REQUEST * requests,
            PER_WAITING_REQUEST * state.waiting(),
            _adapter_cost(choice, at) if choice.request.is_adapter else 0,
        )
        slowness = state.health.slowness
        return (*terms, (slowness - 1) * sum(terms)) if slowness > 1 else terms


class LeastRequestsPolicy:
    """Prefers the endpoint with the fewest open requests."""

    term_names: tuple[str, ...] = ("requests",)

    def __init__(self, choice: Choice) -> None:
        self._requests = [state.requests for state in choice.states]

    def lower_bounds(self) -> Sequence[float]:
        return self._requests

    def terms(self, at: int) -> Terms:
        return (self._requests[at],)


class RoundRobinPolicy:
    """Prefers the endpoint whose last turn was the longest ago."""

    term_names: tuple[str, ...] = ("turn",)

    def __init__(self, choice: Choice) -> None:
        self._turns = [state.turn for state in choice.states]

    def lower_bounds(self) -> Sequence[float]:
        return self._turns

    def terms(self, at: int) -> Terms:
        return (self._turns[at],)


POLICIES: dict[str, Callable[[Choice], Policy]] = {
    "cache-aware": CacheAwarePolicy,
    "least-requests": LeastRequestsPolicy,
    "round-robin": RoundRobinPolicy,
}


def _uncached_by_match(choice: Choice, matches: set[int]) -> dict[int, float]:
    """The tokens left to prefill after each number of matched blocks.

    A block that many requests share is worth copying, so it counts for less: later ones repay the cost.
    """
    prefix = choice.prefix
    if not prefix.blocks:
        return {0: choice.request.prompt_tokens}
    sharing = choice.index.open_requests_sharing(prefix)
    sizes = prefix.block_tokens() if sharing else ()
    discounts = [
        size / (1 + (POPULAR_REQUESTS / count) ** 2) for size, count in zip(sizes, sharing, strict=False)
    ]
    return {
        matched: choice.request.prompt_tokens - prefix.tokens_in(matched) - sum(discounts[matched:])
        for matched in matches
    }


def _adapter_cost(choice: Choice, at: int) -> int:
    """The cost of loading the request's adapter. Our recent picks stand for the idle, loaded ones."""
    adapter = choice.request.model
    load = choice.endpoints[at].fresh_load(choice.now)
    if adapter in choice.states[at].adapters or (load and adapter in load.adapters):
        return 0
    has_no_slot = load and load.max_adapters and len(load.adapters) >= load.max_adapters
    return WAIT_FOR_ADAPTER_SLOT if has_no_slot else LOAD_ADAPTER
