"""One request's dealings with routing: its place in the queue, and then its endpoint or its provider."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from extproc.config.upstreams import Provider
from extproc.domain.values import Outcome, Pick, Refusal, Usage
from extproc.exchange.prefill import RemotePrefill
from extproc.exchange.route import RouteTarget
from extproc.fleet.catalog import Catalog
from extproc.fleet.engine_queue import Turn
from extproc.fleet.progress import Progress
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.fair_queue import Ticket
from extproc.routing.lease import Lease
from extproc.routing.pool_demand import PoolDemand
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.router import Router
from extproc.routing.stored_responses import ResponseOwner

# How often a waiting request looks at whether another target could serve it.
RECONSIDER_SECONDS = 0.2


class Placement:
    """Holds the lease, and moves it if another endpoint answers. A provider takes no lease."""

    def __init__(
        self,
        fleet: Fleet,
        catalog: Catalog,
        router: Router,
        admission: Admission,
        demand: PoolDemand,
        providers: ProviderHealth,
    ) -> None:
        self.lease: Lease | None = None
        self.prefill: RemotePrefill | None = None
        self.provider: Provider | None = None
        self.turn: Turn | None = None  # in its engine, once it is sent
        self.queued_seconds = 0.0
        self.wait_reason = ""  # of its first wait
        self._fleet = fleet
        self._catalog = catalog
        self._router = router
        self._admission = admission
        self._demand = demand
        self._providers = providers
        self._provider_model = ""
        self._passed_at_zero: Collection[str] = ()
        self._served_by = ""

    @property
    def is_placed(self) -> bool:
        return self.lease is not None or self.provider is not None

    @property
    def pick(self) -> Pick | None:
        return self.lease.pick if self.lease else None

    @property
    def address(self) -> str:
        """Of the server that answered, or else of the pick."""
        return self._served_by or (self.lease.endpoint.address if self.lease else "")

    @property
    def pod_names(self) -> Mapping[str, str]:
        """By address, as they are now. Later, an address may be another pod's."""
        return self._fleet.pod_names if self.lease else {}

    @property
    def progress(self) -> Progress:
        """That of the endpoint at work on it. Of a server that is none of ours, nothing is known."""
        if self.prefill and not self.prefill.has_ended:
            return self.prefill.lease.endpoint.progress
        return self.lease.endpoint.progress if self.lease else Progress()

    def model_that_ran(self, named_in_response: str) -> str:
        """For a request that names no model. A response may name one that is not there, as SGLang does."""
        models = self.lease.endpoint.models if self.lease else {}
        if named_in_response in models:
            return named_in_response
        return next((name for name, card in models.items() if not card.get("parent")), named_in_response)

    @property
    def pool(self) -> str:
        """For a provider, this is provider/NAME."""
        if self.provider:
            return self.provider.route_name
        return self.lease.endpoint.pool if self.lease else ""

    def show_demand(self, pools: Collection[str], passed_at_zero: Collection[str]) -> None:
        """Counts a live request for the pools that it waits for or runs in, and those that it would wake."""
        self._passed_at_zero = passed_at_zero
        self._demand.count(self, (*pools, *passed_at_zero) if passed_at_zero else pools)
        for pool in passed_at_zero:
            self._demand.keep_wanted(pool)

    async def acquire(self, ticket: Ticket, moves_on: Callable[[float], bool] | None) -> None:
        """Waits for a ticket's decision, and takes its lease if it has one.

        `moves_on` takes the seconds waited so far, and ends the wait by saying True.
        """
        try:
            if not (ticket.lease or ticket.refusal):
                await self._wait(ticket, moves_on)
        finally:
            self.lease = ticket.lease  # even if cancelled: it may have been granted as the client left
        if self.lease and not ticket.request.batch:
            self._demand.count(self, (self.lease.endpoint.pool, *self._passed_at_zero))

    def go_to_provider(self, target: RouteTarget) -> None:
        self.provider = target.provider
        self._provider_model = target.model
        self._providers.note_sent(target.model)

    def note_served_by(self, address: str, attempts: int | None) -> None:
        """Counts the request against the endpoint that answered, which after a retry is not the pick."""
        self._served_by = address
        if self.provider or (self.lease and self.lease.endpoint.address == address):
            return
        if (endpoint := self._fleet.at(address)) is None:
            return
        if self.lease:
            self.lease.served_by(endpoint, attempts)
        else:
            self.lease = self._router.track(endpoint)
            self.show_demand([endpoint.pool], ())

    def check_served_by(self, address: str, model: str) -> None:
        """Refuses the response of a server that may be running other weights than those asked for."""
        if self.lease is None or address in (self.lease.pick.endpoint, *self.lease.pick.fallbacks):
            return
        if self._fleet.at(address) not in self._catalog.serving(model):
            raise Refusal(502, "wrong_endpoint", "A server that does not serve this model answered.")

    def remember_response(self, response_id: str, tenant: str, tokens: int, alias: str) -> None:
        """Notes where a response is stored, so that follow-ups go there."""
        if self.is_placed:
            where = self.lease.endpoint.key if self.lease else self._provider_model
            self._router.responses.remember(
                response_id, ResponseOwner(tenant, where, self.pool, tokens, alias)
            )

    def with_true_cached_count(self, usage: Usage | None) -> Usage | None:
        return self.prefill.correct(usage) if self.prefill and usage else usage

    def release(self, outcome: Outcome) -> None:
        if self.prefill:
            self.prefill.close()
        self._demand.forget(self)
        if self.turn:
            self.turn.is_over = True
        if self.lease:
            self.lease.release(outcome)
        elif self._provider_model:
            self._providers.note_outcome(self._provider_model, outcome)

    async def _wait(self, ticket: Ticket, moves_on: Callable[[float], bool] | None) -> None:
        decided = asyncio.Event()
        ticket.on_decided = decided.set
        self.wait_reason = self.wait_reason or self._admission.why_waiting(ticket)
        since = self._router.clock() - self.queued_seconds
        try:
            while not decided.is_set():
                if moves_on and moves_on(self._router.clock() - since):
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(RECONSIDER_SECONDS if moves_on else None):
                        await decided.wait()
        finally:
            self._admission.cancel(ticket)
            self.queued_seconds = self._router.clock() - since
