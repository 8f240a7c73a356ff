"""Wires the probes and the routing metrics."""

from extproc.app.parts import Parts
from extproc.fleet.probes import Prober
from extproc.telemetry import Samples, export


async def attach(parts: Parts) -> None:
    fleet, router = parts.gateway.fleet, parts.gateway.router
    parts.spawn(Prober(parts.config, fleet, parts.http).run)
    parts.readiness.append(
        lambda: "" if all(endpoint.probed for endpoint in fleet.endpoints) else "endpoints are being probed"
    )

    def inflight() -> Samples:
        # A pod's successor may have its address while its last requests finish.
        totals: dict[tuple[str, str], int] = {}
        for endpoint, count in router.inflight().items():
            labels = (endpoint.pool, endpoint.address)
            totals[labels] = totals.get(labels, 0) + count
        return totals.items()

    help = "Requests that this replica has open on an endpoint."
    export(parts.metrics, "extproc_inflight_requests", help, ("pool", "endpoint"), inflight)
