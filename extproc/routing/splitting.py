"""Decides whether another pod should read a request's prompt, and which. docs/prefill-decode.md has the rule.

Costs are in tokens of prefill, like the pick's. The weights were chosen on the benchmark's tuning seeds.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from extproc.config import LiveConfig
from extproc.config.upstreams import Prefill
from extproc.domain.values import Split
from extproc.fleet.endpoint import Endpoint, of_rank
from extproc.fleet.registry import Fleet
from extproc.routing.lease import Lease
from extproc.routing.router import Router

# Reading a prompt stalls every request that the pod is decoding. This weighs their time against the wait
# for one first token.
PER_STALLED_REQUEST = 0.14
# The second call, and a margin that keeps whole the prompts whose stall nobody would notice.
HANDOFF = 2500
PER_MOVED_TOKEN = 0.14  # of those that the decoder lacks

_DEFAULTS = Prefill()


class PoolPrefill(NamedTuple):
    """How one pool splits, and its pods that can prefill now."""

    settings: Prefill
    prefillers: Sequence[Endpoint]


class SplitPlanner:
    """Follows each pool's prefillers, and takes a second lease for a request that is worth splitting."""

    def __init__(self, config: LiveConfig, fleet: Fleet, router: Router) -> None:
        self.pools: dict[str, PoolPrefill] = {}  # only those that split
        self._config = config
        self._fleet = fleet
        self._router = router
        fleet.subscribe(self._on_change)
        config.subscribe(self._on_change)
        self._on_change()

    def plan(
        self, decode: Lease, *, is_required: bool, shows_end: bool, max_seconds: float
    ) -> tuple[Split, Lease | None]:
        """Gives the decision, and the prefiller's lease if it is to split.

        `is_required` is for a decoder that cannot serve alone. `shows_end` says that we will see the prefill
        end. One that would take over `max_seconds` is not begun.
        """
        settings, prefillers = self.pools[decode.endpoint.pool]
        prompt = decode.request.prefix().without_ending()  # a conversation is counted on its decoder alone
        reason: Literal["required", "always", "cheaper"] = "required" if is_required else settings.when
        now = self._router.clock()
        states = self._router.load.states
        here = states[decode.server]
        missing = decode.uncached_tokens
        ahead = max(0, here.prefill.pending_tokens(now) - missing)
        whole_cost = ahead + missing * (1 + PER_STALLED_REQUEST * (here.requests - 1))
        if reason == "cheaper" and whole_cost <= HANDOFF:
            return Split("costlier", round(whole_cost)), None

        # Envoy's retry would carry a handle that the first decoder has spent, so the request must go whole.
        if not is_required and (here.health.streak or (here.health.turned_away and here.waiting())):
            return Split("may_retry"), None

        request = replace(decode.request, stream=shows_end, pinned_to=None, hashed_prompt=prompt)
        candidates = [
            each
            for each in prefillers
            if each is not decode.endpoint
            and each.engine in (decode.endpoint.engine, "")
            and (request.model in each.models or not (request.model and each.models))
        ]
        if not candidates or not (is_required or self._router.is_available(candidates, request.tenant)):
            return Split("no_prefiller"), None
        prefiller, pick = self._router.pick(request, candidates)
        there = states[of_rank(prefiller.server, pick.rank)]
        unread = pick.prompt_tokens - pick.matched_tokens
        tokens = there.prefill.pending_tokens(now) + unread
        stalled = there.requests if prefiller.role == "both" else 0
        split_cost = tokens + unread * PER_STALLED_REQUEST * stalled + HANDOFF + PER_MOVED_TOKEN * missing

        costs = (round(whole_cost), round(split_cost))
        if reason == "cheaper" and split_cost >= whole_cost:
            return Split("costlier", *costs), None
        if not is_required and tokens / there.prefill.tokens_per_second > max_seconds:
            return Split("too_slow", *costs), None
        decode.set_prefilled(True)
        split = Split(reason, *costs, prefiller=pick.endpoint, matched_tokens=pick.matched_tokens)
        return split, self._router.lease(request, prefiller, pick)

    def _on_change(self) -> None:
        self.pools = {}
        for pool in self._config.current.pools:
            members = self._fleet.pools.get(pool.name, {}).values()
            if pool.prefill or any(each.role == "prefill" for each in members):
                prefillers = [each for each in members if each.role != "decode" and each.is_active]
                self.pools[pool.name] = PoolPrefill(pool.prefill or _DEFAULTS, prefillers)
