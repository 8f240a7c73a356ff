"""Turns the model that a request names into a route, and a route's target into endpoints."""

import asyncio
import random
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from extproc.config import LiveConfig
from extproc.config.models import Alias, Fallback, Target
from extproc.domain.address import split_address
from extproc.domain.values import Refusal
from extproc.exchange.route import Route, RouteTarget
from extproc.fleet.catalog import Catalog, context_length
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.formats.apis import Api
from extproc.routing.stored_responses import ResponseOwner, StoredResponses
from extproc.tenants.principal import Principal

# A client's follow-up can outrun another replica's word of its stored response. Half a second in all.
REPLICATION_WAITS_SECONDS = [0.002 * 2**doubling for doubling in range(8)]
# A prompt may be this much longer than our estimate of it.
CONTEXT_MARGIN = 1.25


class Resolver:
    """Decides where a request may go. Which endpoint it then gets is routing's decision."""

    def __init__(
        self, config: LiveConfig, fleet: Fleet, catalog: Catalog, responses: StoredResponses
    ) -> None:
        self._config = config
        self._fleet = fleet
        self._catalog = catalog
        self._responses = responses

    async def resolve(
        self, principal: Principal, api: Api, model: str, response_id: str, *, batch: bool
    ) -> Route:
        """`response_id` is the stored response that the request reads or continues, if any."""
        owner = await self._find_owner(principal, response_id) if response_id else None
        alias = self._catalog.alias(model) if api.names_model else None
        if owner and (route := self._route_to_owner(principal, api, model, alias, owner)):
            return replace(route, stored_response=owner)
        if alias is None:
            return Route((self._pool_target(model),), stored_response=owner)
        # A batch line waits for its own pool, and no other server has a stored conversation.
        fallbacks = () if batch or response_id else alias.fallbacks
        members = [*_draw(alias.targets), *fallbacks]
        targets = [
            self._target(member)
            for member in members
            if not member.provider or (not batch and self._may_use_provider(principal, api, member.provider))
        ]
        if not targets:
            raise _no_usable_provider(principal, alias, batch)
        return Route(
            tuple(targets), fallback_after_seconds=alias.fallback_after_seconds, stored_response=owner
        )

    def served_model(self, api: Api, model: str) -> str:
        """For a request that has already gone to some pod: one of its alias's targets that a pod serves."""
        targets = _draw(self._catalog.expand(model)) if api.names_model else ()
        names = [target.model for target in targets if not target.provider]
        return min(names, key=lambda name: not self._catalog.serving(name), default=model)

    def candidates(
        self, api: Api, model: str, subset: Collection[str] | None, pinned_to: Endpoint | None
    ) -> Sequence[Endpoint]:
        """The endpoints that may take a request for a served model now.

        `subset` has the addresses, with or without a port, outside which we must not pick.
        """
        catalog = self._catalog
        if pinned_to and _may_serve(pinned_to, model) and (subset is None or _is_in(subset, pinned_to)):
            # No other has the conversation, so a cordon does not keep it away.
            return [pinned_to] if pinned_to.takes_requests or pinned_to.cordoned else []
        if model and (api.names_model or catalog.serving(model)):
            endpoints = catalog.serving(model)
        elif subset is None:
            endpoints = catalog.any_endpoints()
        else:
            endpoints = [endpoint for endpoint in self._fleet.endpoints if endpoint.takes_requests]
        return endpoints if subset is None else [each for each in endpoints if _is_in(subset, each)]

    def fitting(self, tokens: int, model: str, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Those whose context surely holds this many estimated tokens, or else those with the longest."""
        needed = tokens * CONTEXT_MARGIN
        shortest, longest = self._catalog.context_range(model)
        if not endpoints or needed <= shortest or shortest == longest:
            return endpoints
        lengths = [context_length(endpoint, model) for endpoint in endpoints]
        enough = min(needed, max(lengths))
        return [endpoint for endpoint, length in zip(endpoints, lengths, strict=True) if length >= enough]

    def _route_to_owner(
        self, principal: Principal, api: Api, model: str, alias: Alias | None, owner: ResponseOwner
    ) -> Route | None:
        """The route to where a response is stored. None if that is gone, or cannot serve this model."""
        members = [*_draw(alias.targets, include_idle=True), *alias.fallbacks] if alias else []
        if provider := self._config.current.providers_by_route.get(owner.pool):
            if not self._may_use_provider(principal, api, provider.name):
                raise _response_not_found(
                    "The response is stored at a provider that this tenant may not use."
                )
            if api.kind == "stored_response":
                return Route((RouteTarget("", provider=provider),))
            members = [member for member in members if member.provider == provider.name]
            members.sort(key=lambda member: member.full_name != owner.endpoint_key)
            return Route((self._target(members[0]),)) if members else None
        endpoint = self._fleet.pools.get(owner.pool, {}).get(owner.endpoint_key)
        if endpoint is None:
            return None
        if alias is None:
            return Route((self._pool_target(model),), endpoint)
        local = (each for each in members if not each.provider and _may_serve(endpoint, each.model))
        member = next(local, None)
        return Route((self._target(member),), endpoint) if member else None

    def _target(self, member: Fallback) -> RouteTarget:
        is_fallback = not isinstance(member, Target)
        if member.provider:
            provider = self._config.current.providers_by_name[member.provider]
            return RouteTarget(member.full_name, provider=provider, is_fallback=is_fallback)
        return self._pool_target(member.model, is_fallback)

    def _pool_target(self, model: str, is_fallback: bool = False) -> RouteTarget:
        api_keys = self._config.current.pool_api_keys
        return RouteTarget(model, self._catalog.pools_of(model), api_keys, is_fallback=is_fallback)

    def _may_use_provider(self, principal: Principal, api: Api, name: str) -> bool:
        provider = self._config.current.providers_by_name[name]
        return name in principal.rules.providers and api.provider_api in provider.apis

    async def _find_owner(self, principal: Principal, response_id: str) -> ResponseOwner | None:
        """Who stored a response, and where. Another tenant's does not exist."""
        for seconds in REPLICATION_WAITS_SECONDS:
            if not self._responses.may_be_replicating(response_id, principal.tenant):
                break
            await asyncio.sleep(seconds)
        owner = self._responses.find(response_id)
        if self._config.current.identifies_tenants and (owner is None or owner.tenant != principal.tenant):
            raise _response_not_found(f"The response `{response_id[:100]}` does not exist.")
        return owner


def _draw(targets: Sequence[Target], *, include_idle: bool = False) -> list[Target]:
    """Puts targets in a random order, by weight. Those of weight 0 are idle, and come last if at all."""
    drawn = [target for target in targets if target.weight]
    if len(drawn) > 1:
        # Of exponential clocks with these rates, each rings first in proportion to its weight.
        drawn.sort(key=lambda target: random.expovariate(target.weight))
    return drawn + [target for target in targets if include_idle and not target.weight]


def _may_serve(endpoint: Endpoint, model: str) -> bool:
    return not model or not endpoint.models or model in endpoint.models


def _response_not_found(message: str) -> Refusal:
    return Refusal(404, "response_not_found", message)


def _no_usable_provider(principal: Principal, alias: Alias, batch: bool) -> Refusal:
    if set(alias.providers).isdisjoint(principal.rules.providers):
        message = f"Only a provider serves `{alias.name}`, and this tenant has not been given its use."
        return Refusal(403, "provider_not_allowed", message)
    what = "batch lines" if batch else "this API"
    return Refusal(400, "api_not_supported", f"Only a provider serves `{alias.name}`, and not for {what}.")


def _is_in(subset: Collection[str], endpoint: Endpoint) -> bool:
    return endpoint.address in subset or split_address(endpoint.address)[0] in subset
