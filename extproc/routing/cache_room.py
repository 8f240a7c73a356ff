"""Where a conversation may go when caches are short, so that it does not evict those that are live.

Spread evenly, conversations that outgrow the fleet make every server thrash. So a turn goes only where it is
warm or has room, and those with no such place share a few servers.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from extproc.config import LiveConfig
from extproc.fleet.endpoint import Endpoint
from extproc.routing.conversations import FULL_SHARE
from extproc.routing.load import LoadTracker
from extproc.routing.prefix_index import PrefixIndex
from extproc.routing.request import RoutingRequest

# A turn is cold on a server that lacks this share of the turn before it.
COLD_SHARE = 0.25
# A conversation under both of these is quicker to compute again than to wait for.
CHEAP_TOKENS = 8192
CHEAP_SHARE_OF_CACHE = 0.02
# Turns with no room go to the fullest server, and also to the next once that has this many times what its
# cache holds, up to this share of the servers.
OVERFLOW_DEPTH = 2
OVERFLOW_SHARE_OF_SERVERS = 0.25
# An overdue turn waits for such a server to read what it has, but for no longer than this after the last one.
MAX_OVERFLOW_GAP_SECONDS = 10


class CacheRoom:
    """The rules. They cost a one-shot request nothing, nor any other while every cache is half empty."""

    def __init__(
        self, config: LiveConfig, load: LoadTracker, index: PrefixIndex, clock: Callable[[], float]
    ) -> None:
        self.shortages: Counter[tuple[str, str]] = Counter()  # cold turns with no room, by pool and action
        self._config = config
        self._states = load.states
        self._conversations = load.conversations
        self._index = index
        self._clock = clock
        self._overflowed_at: dict[str, float] = {}  # by pool

    def is_cold(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> bool:
        """Whether this is a turn that no candidate has cached, at a time when that may matter."""
        if not self._applies_to(request):
            return False
        servers = self._servers_in_service(request, candidates)
        return bool(servers) and not self._warm_among(request, servers)

    def has_room(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> bool:
        """Whether any candidate can cache this turn beside its live conversations."""
        return any(self._fits(request, server) for server in self._servers_in_service(request, candidates))

    def can_overflow(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> bool:
        """Whether a turn with no room can be sent now, and leave no queue for warm turns to stand in."""
        now = self._clock()
        if now - self._overflowed_at.get(candidates[0].pool, -math.inf) > MAX_OVERFLOW_GAP_SECONDS:
            return True
        overflow = self._overflow_among(self._servers_in_service(request, candidates))
        return any(self._states[each].prefill.pending_tokens(now) < CHEAP_TOKENS for each in overflow)

    def servers_to_avoid(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> Collection[str]:
        """For a request that is being placed: the servers on which it would evict live conversations."""
        if not self._applies_to(request):
            return ()
        servers = self._servers_in_service(request, candidates)
        full = [
            each
            for each in self._conversations.filling.intersection(servers)
            if not self._fits(request, each)
        ]
        crowded = set(full).difference(self._warm_among(request, full))
        if servers and len(crowded) == len(servers):
            self.count_shortage(candidates, "confined")
            self._overflowed_at[candidates[0].pool] = self._clock()
            crowded.difference_update(self._overflow_among(servers))
        return crowded

    def count_shortage(self, candidates: Sequence[Endpoint], action: str) -> None:
        self.shortages[candidates[0].pool, action] += 1

    def _applies_to(self, request: RoutingRequest) -> bool:
        prefix = request.prefix(self._conversations.endings)
        if not (self._conversations.filling and prefix.continued_blocks) or request.batch:
            return False
        return self._config.current.routing.policy == "cache-aware" and request.pinned_to is None

    def _servers_in_service(self, request: RoutingRequest, candidates: Sequence[Endpoint]) -> list[str]:
        """Those that are not out, unless all are. A server in two pools comes once."""
        now = self._clock()
        servers = dict.fromkeys(endpoint.server for endpoint in request.with_ranks(candidates))
        return [server for server in servers if not self._states[server].health.is_out(now)] or list(servers)

    def _warm_among(self, request: RoutingRequest, servers: Sequence[str]) -> list[str]:
        prefix = request.prefix()
        enough = (1 - COLD_SHARE) * prefix.tokens_in(prefix.continued_blocks)
        matches = zip(servers, self._index.match_all(prefix, servers), strict=True)
        return [server for server, blocks in matches if prefix.tokens_in(blocks) >= enough]

    def _fits(self, request: RoutingRequest, server: str) -> bool:
        if server not in self._conversations.filling:
            return True
        cache_tokens = self._index.caches[server].size.assured_tokens
        if request.prompt_tokens < min(CHEAP_TOKENS, CHEAP_SHARE_OF_CACHE * cache_tokens):
            return True
        tokens = self._conversations.tokens_with(request.prefix(), request.prompt_tokens, server)
        return tokens <= FULL_SHARE * cache_tokens

    def _overflow_among(self, servers: Sequence[str]) -> list[str]:
        ranked = sorted(((self._conversations.fill(server), server) for server in servers), reverse=True)
        too_deep = sum(fill > OVERFLOW_DEPTH for fill, _ in ranked)
        most = max(1, round(OVERFLOW_SHARE_OF_SERVERS * len(servers)))
        return [server for _, server in ranked[: min(most, too_deep + 1)]]
