"""The steps that find a request a server: resolving its route, and admitting it to a target."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from extproc.exchange.exchange import Exchange
from extproc.exchange.headers import RANK
from extproc.exchange.placement import Placement
from extproc.exchange.resolver import Resolver
from extproc.exchange.route import Route
from extproc.exchange.targets import TargetChooser
from extproc.fleet.catalog import Catalog
from extproc.fleet.engines import engine_named
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.pool_demand import PoolDemand
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router
from extproc.routing.waking import PoolWaker

_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")


@dataclass(frozen=True, kw_only=True)
class Dispatcher:
    """Takes exchanges to routing, which knows nothing of HTTP, APIs or aliases."""

    fleet: Fleet
    catalog: Catalog
    resolver: Resolver
    router: Router
    admission: Admission
    waker: PoolWaker
    demand: PoolDemand
    providers: ProviderHealth

    def new_placement(self) -> Placement:
        return Placement(self.fleet, self.catalog, self.router, self.admission, self.demand, self.providers)

    async def resolve(self, exchange: Exchange) -> TargetChooser:
        """Finds where the request may go, and the first of those targets that can serve it."""
        api = exchange.api
        parsed = exchange.parsed
        response_id = exchange.head.path_id if api.kind == "stored_response" else parsed.previous_response_id
        route = await self.resolver.resolve(
            exchange.principal, api, parsed.model, response_id, batch=exchange.request.batch
        )
        exchange.stored_response = route.stored_response
        exchange.aim_at(route.targets[0].model)  # by whose rates the prompt's size is estimated
        return TargetChooser(exchange, route, self.resolver, self.router, self.waker, self.providers)

    async def admit(self, exchange: Exchange, chooser: TargetChooser, subset: Collection[str] | None) -> None:
        """Places the request with its target, waiting for room if it must, or else moves the chooser on."""
        placement = exchange.placement
        target = chooser.target
        is_live = not exchange.request.batch
        if is_live:
            placement.show_demand(target.pools, chooser.pools_passed_at_zero())
        if target.provider:
            placement.go_to_provider(target)
            return
        ticket = self.admission.submit(
            self._routing_request(exchange, chooser.route),
            partial(chooser.candidates, target, subset),
            wake_seconds=self.waker.wake_seconds(target.pools) if is_live else 0,
            waited_seconds=placement.queued_seconds,
        )
        await placement.acquire(ticket, chooser.move_on if chooser.can_move_on else None)
        if ticket.refusal and not chooser.move_on(placement.queued_seconds, is_refused=True):
            raise ticket.refusal

    def _routing_request(self, exchange: Exchange, route: Route) -> RoutingRequest:
        api = exchange.api
        parsed = exchange.parsed
        model = exchange.request.served_model
        return RoutingRequest(
            model=model,
            is_adapter=self.catalog.parent_of(model) is not None,
            prompt=parsed.prompt,
            cache_salt=parsed.cache_salt,
            prompt_tokens=exchange.estimate.prompt_tokens,
            max_output_tokens=parsed.max_tokens if api.generates_text else 0,
            stream=parsed.stream,
            generates=api.runs_model or (api.kind == "unknown" and bool(parsed.prompt)),
            body_bytes=exchange.request.body_bytes,
            tenant=exchange.principal.tenant,
            priority=exchange.principal.rules.priority,
            batch=exchange.request.batch,
            ranked_engines=self._ranked_engines(exchange) if self.fleet.engines_with_ranks else (),
            pinned_to=route.pinned_to,
        )

    def _ranked_engines(self, exchange: Exchange) -> list[str]:
        """Empty if the client names a rank itself and is allowed to."""
        screening = exchange.screening
        if exchange.head.names_rank and RANK not in screening.dropped_headers:
            return []
        kept = (each for each in exchange.parsed.engine_controls if each.path not in screening.dropped_fields)
        if any(each.name in _RANK_FIELDS for each in kept):
            return []
        dialect = exchange.api.dialect.name
        return [name for name in self.fleet.engines_with_ranks if dialect in engine_named(name).rank_dialects]
