"""Turns the model that a request names into a route, and a route's target into endpoints."""

import asyncio
import random
from collections.abc import Collection, Sequence

from extproc.config import LiveConfig
from extproc.domain.address import split_address
from extproc.domain.values import Refusal
from extproc.exchange.route import Route, RouteTarget
from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.formats.apis import Api
from extproc.routing.stored_responses import StoredResponses
from extproc.tenants.principal import Principal

# A client's follow-up can outrun another replica's word of its stored response. Half a second in all.
REPLICATION_WAITS_SECONDS = [0.002 * 2**doubling for doubling in range(8)]


class Resolver:
    """Decides where a request may go. Which endpoint it then gets is routing's decision."""

    def __init__(
        self, config: LiveConfig, fleet: Fleet, catalog: Catalog, responses: StoredResponses
    ) -> None:
        self._config = config
        self._fleet = fleet
        self._catalog = catalog
        self._responses = responses

    async def resolve(self, principal: Principal, api: Api, model: str, response_id: str) -> Route:
        """`response_id` is the stored response that the request reads or continues, if any."""
        pinned_to = await self._find_holder(principal, response_id) if response_id else None
        served = self.served_models(api, model, pinned_to)
        api_keys = self._config.current.pool_api_keys
        targets = (RouteTarget(name, self._catalog.pools_of(name), api_keys) for name in served)
        return Route(tuple(targets), pinned_to)

    def served_models(self, api: Api, model: str, pinned_to: Endpoint | None = None) -> list[str]:
        """An alias's targets, in an order drawn by weight. Those that have an endpoint come first."""
        targets = self._catalog.expand(model) if api.takes_json else ()
        if len(targets) < 2:
            return [targets[0].model if targets else model]
        # A conversation stays where it is stored, even on a target whose weight has since been set to 0.
        eligible = [target for target in targets if pinned_to and target.model in pinned_to.models]
        eligible = eligible or [target for target in targets if target.weight]
        # Exponential clocks at these rates ring first in proportion to the weights.
        eligible.sort(key=lambda target: random.expovariate(target.weight) if target.weight else float("inf"))
        eligible.sort(key=lambda target: not self._catalog.serving(target.model))
        return [target.model for target in eligible]

    def candidates(
        self, api: Api, model: str, subset: Collection[str] | None, pinned_to: Endpoint | None
    ) -> Sequence[Endpoint]:
        """The endpoints that may take a request for a served model now.

        `subset` has the addresses, with or without a port, outside which we must not pick.
        """
        catalog = self._catalog
        if pinned_to and _can_continue(pinned_to, model, subset):
            return [pinned_to]  # cordoned or not, no other has the conversation
        if model and (api.takes_json or catalog.serving(model)):
            endpoints = catalog.serving(model)
        elif subset is None:
            endpoints = catalog.any_endpoints()
        else:
            endpoints = [endpoint for endpoint in self._fleet.endpoints if not endpoint.cordoned]
        return endpoints if subset is None else [each for each in endpoints if _is_in(subset, each)]

    async def _find_holder(self, principal: Principal, response_id: str) -> Endpoint | None:
        """The endpoint that stores a response, if it is still there. Another tenant's does not exist."""
        for seconds in REPLICATION_WAITS_SECONDS:
            if not self._responses.may_be_replicating(response_id, principal.tenant):
                break
            await asyncio.sleep(seconds)
        owner = self._responses.find(response_id)
        if self._config.current.identifies_tenants and (owner is None or owner.tenant != principal.tenant):
            raise Refusal(404, "response_not_found", f"The response `{response_id[:100]}` does not exist.")
        return self._fleet.pools.get(owner.pool, {}).get(owner.endpoint_key) if owner else None


def _can_continue(endpoint: Endpoint, model: str, subset: Collection[str] | None) -> bool:
    serves_model = not model or not endpoint.models or model in endpoint.models
    return serves_model and (subset is None or _is_in(subset, endpoint))


def _is_in(subset: Collection[str], endpoint: Endpoint) -> bool:
    return endpoint.address in subset or split_address(endpoint.address)[0] in subset
