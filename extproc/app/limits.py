"""Wires the limits to the ledger, to the other replicas and to their metrics."""

import asyncio

from prometheus_client import Counter

from extproc.app.billing_gaps import add_billing_gaps
from extproc.app.context import AppContext
from extproc.domain.ledger import Ledger
from extproc.domain.limits import SharedCounters
from extproc.telemetry import export, export_value
from extproc.usage.limits import Limiter
from extproc.usage.limits.counters import WindowCounters
from extproc.usage.limits.restorer import LimitRestorer
from extproc.usage.limits.scopes import LimitScope
from extproc.usage.limits.watchlist import LABELS, LimitWatchlist
from extproc.usage.other_writers import OtherWriters

SWEEP_SECONDS = 30


def build_limiter(context: AppContext, ledger: Ledger | None) -> Limiter:
    help = "Requests that went past a limit. action is refused, or reported for a report-only limit."
    labels = ("tenant", "limit", "per", "action")
    breaches = Counter("extproc_limit_breaches_total", help, labels, registry=context.metrics)
    counters = WindowCounters(context.tenants)

    def count_breach(tenant: str, scope: LimitScope, refused: bool) -> None:
        action = "refused" if refused else "reported"
        breaches.labels(context.labels.tenant(tenant), scope.kind, scope.per or "", action).inc()

    async def sweep() -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await counters.forget_expired()

    context.lifecycle.spawn(sweep)
    add_billing_gaps(context, _build_watchlist(context, counters))
    shared = _build_shared_counters(context, counters)
    restorer = _build_restorer(context, counters, ledger) if ledger else None
    return Limiter(context.config, counters, count_breach, shared, restorer)


def _build_watchlist(context: AppContext, counters: WindowCounters) -> LimitWatchlist:
    watchlist = LimitWatchlist(context.config, context.tenants, counters, context.labels)
    context.lifecycle.spawn(watchlist.run)
    help = "A limit's size. Spend is in units of the currency."
    export(context.metrics, "extproc_limit_size", help, LABELS, watchlist.sizes)
    help = (
        "A limit's use in the current window, as this replica last heard. For concurrent, its own requests."
    )
    export(context.metrics, "extproc_limit_used", help, LABELS, watchlist.usage)
    help = "Limits that have no series, because too many others are fuller."
    export_value(context.metrics, "extproc_limits_not_shown", help, lambda: watchlist.left_out)
    return watchlist


def _build_shared_counters(context: AppContext, counters: WindowCounters) -> SharedCounters | None:
    if context.cluster is None:
        return None
    from extproc.cluster.limits import ValkeyCounters

    shared = ValkeyCounters(context.cluster, context.config.current.replicas)
    context.cluster.subscribe(lambda: shared.publish(counters))  # Valkey may have come back empty
    context.lifecycle.at_stop(shared.flush)
    context.lifecycle.spawn(shared.run)
    help = "Requests checked against this replica's share of a limit, because Valkey did not answer."
    export_value(context.metrics, "extproc_limit_local_decisions_total", help, lambda: shared.local_decisions)
    return shared


def _build_restorer(context: AppContext, counters: WindowCounters, ledger: Ledger) -> LimitRestorer:
    restorer = LimitRestorer(context.config, context.tenants, counters, ledger)
    context.lifecycle.spawn(restorer.run)
    # Once an attempt has failed, those without limits must not go on waiting for the database.
    context.lifecycle.add_readiness_check(lambda: "" if restorer.has_tried else "restoring limits")
    others = OtherWriters(ledger, restorer.reread_soon)
    if cluster := context.cluster:

        def on_cluster_change() -> None:
            """The ledger alone has what Valkey lost, or what a replica counted and died with."""
            if cluster.is_up:
                restorer.reread_soon()

        cluster.subscribe(on_cluster_change)
    else:
        context.lifecycle.spawn(others.run)
    help = "Other processes that have just written this ledger, and share no Valkey with this one."
    export_value(context.metrics, "extproc_ledger_other_writers", help, lambda: others.active)
    help = "1 while some limits wait for their earlier usage to be read from the ledger."
    export_value(context.metrics, "extproc_limits_restoring", help, lambda: restorer.is_behind)
    return restorer
