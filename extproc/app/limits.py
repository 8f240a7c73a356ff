"""Wires the limits to the ledger, to the other replicas and to their metrics."""

import asyncio

import structlog
from prometheus_client import Counter

from extproc.app.context import AppContext
from extproc.domain.ledger import Ledger
from extproc.domain.limits import SharedMeters
from extproc.telemetry import export_value
from extproc.usage.limits import Limiter
from extproc.usage.meters import Gauge, Meters

SWEEP_SECONDS = 30
# Replicas get this long to send Valkey what they counted alone. The ledger has that usage too.
CATCH_UP_SECONDS = 3
START_SECONDS = 10

log = structlog.get_logger()


def build_limiter(context: AppContext, ledger: Ledger | None) -> Limiter:
    help = "Requests that went past a limit. action is refused, or reported for a report-only limit."
    labels = ("tenant", "limit", "per", "action")
    breaches = Counter("extproc_limit_breaches_total", help, labels, registry=context.metrics)

    def count_breach(tenant: str, gauge: Gauge, refused: bool) -> None:
        action = "refused" if refused else "reported"
        breaches.labels(context.labels.tenant(tenant), gauge.kind, gauge.per or "", action).inc()

    async def sweep() -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await meters.forget_expired()

    meters = Meters(context.config)
    limiter = Limiter(context.config, meters, count_breach, _share(context, meters))
    context.lifecycle.spawn(sweep)
    if ledger:
        _follow_ledger(context, meters, ledger)
    return limiter


def _share(context: AppContext, meters: Meters) -> SharedMeters | None:
    if context.cluster is None:
        return None
    from extproc.cluster.limits import ValkeyMeters

    shared = ValkeyMeters(context.cluster, context.config.current.replicas)
    context.cluster.subscribe(lambda: shared.publish(meters))  # Valkey may have come back empty
    context.lifecycle.at_stop(shared.flush)
    context.lifecycle.spawn(shared.run)
    help = "Requests checked against this replica's share of a limit, because Valkey did not answer."
    export_value(context.metrics, "extproc_limit_local_decisions_total", help, lambda: shared.local_decisions)
    return shared


def _follow_ledger(context: AppContext, meters: Meters, ledger: Ledger) -> None:
    """The ledger knows what was used before a restart, before a limit was set, or before Valkey lost it."""
    behind, cluster = asyncio.Event(), context.cluster

    async def catch_up(timeout: float | None) -> None:
        try:
            await asyncio.wait_for(meters.catch_up(ledger), timeout)
        except OSError as error:
            log.warning("limits cannot read earlier usage from the ledger yet", error=repr(error))
            behind.set()

    async def follow() -> None:
        while await behind.wait():
            behind.clear()
            await asyncio.sleep(CATCH_UP_SECONDS)
            if not behind.is_set() and (cluster is None or cluster.is_up):
                await catch_up(None)

    context.lifecycle.at_start(lambda: catch_up(START_SECONDS))
    context.config.subscribe(behind.set)
    if cluster:
        cluster.subscribe(behind.set)
    context.lifecycle.spawn(follow)
