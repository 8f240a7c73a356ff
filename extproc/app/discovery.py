"""Wires the sources of endpoints."""

from extproc.app.context import AppContext
from extproc.fleet.discovery import Discovery
from extproc.telemetry import export


def add_discovery(context: AppContext) -> None:
    discovery = Discovery(context.config, context.fleet)
    context.lifecycle.add_readiness_check(discovery.why_not_synced)
    export(
        context.metrics,
        "extproc_discovery_staleness_seconds",
        "Time since the Kubernetes API last confirmed a pool's pods. Under 60 while the watch is healthy.",
        ("pool",),
        lambda: [((pool,), seconds) for pool, seconds in discovery.staleness().items()],
    )
    context.lifecycle.spawn(discovery.run)
