"""Wires the sources of endpoints."""

from extproc.app.parts import Parts
from extproc.fleet.discovery import Discovery
from extproc.telemetry import export


def attach(parts: Parts) -> None:
    discovery = Discovery(parts.config, parts.gateway.fleet)
    parts.readiness.append(discovery.why_not_synced)
    export(
        parts.metrics,
        "extproc_discovery_staleness_seconds",
        "Time since the Kubernetes API last confirmed a pool's pods. Under 60 while the watch is healthy.",
        ("pool",),
        lambda: [((pool,), seconds) for pool, seconds in discovery.staleness().items()],
    )
    parts.spawn(discovery.run)
