"""The fleet as the console shows it."""

from dataclasses import dataclass
from typing import Any

from extproc.config import LiveConfig
from extproc.exchange.outcomes import OutcomeBus
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.router import Router


@dataclass(frozen=True)
class FleetView:
    """Reads the pools, their endpoints and the queue into one JSON object."""

    config: LiveConfig
    fleet: Fleet
    router: Router
    admission: Admission
    outcomes: OutcomeBus

    def describe(self) -> dict[str, Any]:
        config = self.config.current
        return {
            "pools": [pool.name for pool in config.pools],
            "endpoints": [self._describe(endpoint) for endpoint in self.fleet.endpoints],
            "open_requests": self.outcomes.open_requests,
            "queued_requests": self.admission.queued,
            "config_ok": self.config.last_reload_ok,
            "currency": config.currency,
        }

    def _describe(self, endpoint: Endpoint) -> dict[str, Any]:
        status = self.router.status(endpoint)
        load = endpoint.fresh_load(self.router.clock())
        return {
            "pool": endpoint.pool,
            "name": endpoint.name,
            "address": endpoint.address,
            "models": list(endpoint.models),
            "simulated": any(card.get("owned_by") == "simulated" for card in endpoint.models.values()),
            "health": status.health,
            "problem": status.problem,
            "cordoned": endpoint.cordoned,
            "full": status.full,
            "requests": status.requests,
            "reports_load": load is not None,
            "waiting": load and load.waiting,
            "cache_use": load and load.cache_use,
        }
