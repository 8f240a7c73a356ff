"""The fleet as the console shows it."""

from collections import Counter
from dataclasses import dataclass

from extproc.config import LiveConfig
from extproc.config.upstreams import Provider
from extproc.exchange.outcomes import OutcomeBus
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.pool_demand import PoolDemand
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.router import EndpointStatus, Router
from extproc.routing.waking import PoolWaker
from extproc.web.replies import Json


@dataclass(frozen=True, kw_only=True)
class FleetView:
    """Reads the pools, their endpoints, the providers and the queue into JSON."""

    config: LiveConfig
    fleet: Fleet
    router: Router
    admission: Admission
    waker: PoolWaker
    demand: PoolDemand
    providers: ProviderHealth
    outcomes: OutcomeBus

    def summarise(self) -> Json:
        """What the top bar shows. Its size does not grow with the pods."""
        config = self.config.current
        endpoints = self.fleet.endpoints
        conditions = Counter((each.pool, _condition(each, self.router.status(each))) for each in endpoints)
        demand = self.demand.by_pool()
        pools = [
            {
                "name": pool.name,
                "pods": len(self.fleet.pools.get(pool.name, ())),
                "unreachable": conditions[pool.name, "unreachable"],
                "sick": conditions[pool.name, "sick"],
                "at_zero": self.waker.is_at_zero(pool.name),
                "demand": demand[pool.name],
            }
            for pool in config.pools
        ]
        return {
            "pools": pools,
            "providers": [self._describe_provider(provider) for provider in config.providers],
            "simulated": any(map(_is_simulated, endpoints)),
            "open_requests": self.outcomes.open_requests,
            "queued_requests": self.admission.queued,
            "config_ok": self.config.last_reload_ok,
            "currency": config.currency,
        }

    def describe(self) -> Json:
        return self.summarise() | {"endpoints": [self._describe(each) for each in self.fleet.endpoints]}

    def _describe(self, endpoint: Endpoint) -> Json:
        status = self.router.status(endpoint)
        return {
            "pool": endpoint.pool,
            "name": endpoint.name,
            "address": endpoint.address,
            "models": list(endpoint.models),
            "role": endpoint.role,
            "ranks": [self._load_of(rank, self.router.status(rank)) for rank in endpoint.ranks],
            "condition": _condition(endpoint, status),
            "health": status.health,
            "problem": status.problem,
            "is_out": status.is_out,
            "cordoned": endpoint.cordoned,
            "full": status.full,
            **self._load_of(endpoint, status),
        }

    def _load_of(self, endpoint: Endpoint, status: EndpointStatus) -> Json:
        load = endpoint.fresh_load(self.router.clock())
        return {
            "requests": status.requests,
            "reports_load": load is not None,
            "waiting": load and load.waiting,
            "cache_use": load and load.cache_use,
        }

    def _describe_provider(self, provider: Provider) -> Json:
        members = (each for alias in self.config.current.models for each in alias.members)
        models = {each.model: each.full_name for each in members if each.provider == provider.name}
        return {
            "name": provider.name,
            "host": provider.host,
            "apis": provider.apis,
            "models": list(models),
            "failing": [model for model, full_name in models.items() if self.providers.is_failing(full_name)],
        }


def _condition(endpoint: Endpoint, status: EndpointStatus) -> str:
    """A frozen server is unreachable here once a probe times out, though routing waits for more proof."""
    if status.problem == "unreachable" or (endpoint.probed and not endpoint.is_reachable):
        return "unreachable"
    is_sick = status.health in ("failing", "ejected", "slow") or status.problem == "unknown_to_envoy"
    return "sick" if is_sick else "sound"


def _is_simulated(endpoint: Endpoint) -> bool:
    return next(iter(endpoint.models.values()), {}).get("owned_by") == "simulated"
