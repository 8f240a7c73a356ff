"""Wires the splitting of prefill from decode, and its metrics."""

from prometheus_client import Counter

from extproc.app.context import AppContext
from extproc.domain.values import Outcome
from extproc.exchange.splitter import Splitter
from extproc.routing.router import Router
from extproc.routing.splitting import SplitPlanner
from extproc.telemetry import Samples, export


def build_splitter(context: AppContext, router: Router) -> Splitter:
    planner = SplitPlanner(context.config, context.fleet, router)
    registry = context.metrics
    help = "Requests in a pool with prefillers, by why they were split or not."
    decisions = Counter("extproc_split_decisions_total", help, ("pool", "reason"), registry=registry)
    help = "Prompts that a prefiller was asked to read, by how that ended."
    prefills = Counter("extproc_prefills_total", help, ("pool", "result"), registry=registry)

    def count(outcome: Outcome) -> None:
        if outcome.pick and (split := outcome.pick.split):
            decisions.labels(outcome.pick.pool, split.reason).inc()
            if split.prefiller:
                prefills.labels(outcome.pick.pool, split.result).inc()

    def prefillers() -> Samples:
        return [((name,), len(pool.prefillers)) for name, pool in planner.pools.items()]

    def start_at_zero() -> None:
        """So that a rate shows the first failure too."""
        for pool in planner.pools:
            decisions.labels(pool, "no_prefiller")
            for result in ("failed", "timed_out", "no_handle"):
                prefills.labels(pool, result)

    context.fleet.subscribe(start_at_zero)
    context.config.subscribe(start_at_zero)
    export(registry, "extproc_prefillers", "Endpoints that can prefill for a pool.", ("pool",), prefillers)
    context.outcomes.subscribe(count)
    return Splitter(planner, context.http)
