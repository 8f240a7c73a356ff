"""One request's dealings with routing: its place in the queue, and then its lease on an endpoint."""

import asyncio
from collections.abc import Callable, Sequence

from extproc.domain.values import Outcome, Refusal
from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.progress import Progress
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission, Ticket
from extproc.routing.lease import Lease
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router
from extproc.routing.stored_responses import ResponseOwner


class Placement:
    """Holds the lease, and moves it if another endpoint answers."""

    def __init__(self, fleet: Fleet, catalog: Catalog, router: Router, admission: Admission) -> None:
        self.lease: Lease | None = None
        self.queued_seconds = 0.0
        self._fleet = fleet
        self._catalog = catalog
        self._router = router
        self._admission = admission
        self._served_by = ""

    @property
    def address(self) -> str:
        """Of the endpoint that answered, or else of the pick."""
        return self._served_by or (self.lease.endpoint.address if self.lease else "")

    @property
    def progress(self) -> Progress:
        """The endpoint's. Of a server that is none of ours, nothing is known."""
        return self.lease.endpoint.progress if self.lease else Progress()

    @property
    def default_model(self) -> str:
        """What the endpoint runs for a request that names no model."""
        models = self.lease.endpoint.models if self.lease else {}
        return next((name for name, card in models.items() if not card.get("parent")), "")

    async def acquire(self, request: RoutingRequest, candidates: Callable[[], Sequence[Endpoint]]) -> None:
        """Takes a lease, waiting in the queue while every candidate is full. Raises Refusal."""
        ticket = self._admission.submit(request, candidates)
        try:
            if not (ticket.lease or ticket.refusal):
                await self._wait(ticket)
        finally:
            self.lease = ticket.lease  # even if cancelled: it may have been granted as the client left
        if ticket.refusal:
            raise ticket.refusal

    def note_served_by(self, address: str) -> None:
        """Counts the request against the endpoint that answered, which after a retry is not the pick."""
        self._served_by = address
        if self.lease and self.lease.endpoint.address == address:
            return
        if (endpoint := self._fleet.at(address)) is None:
            return
        if self.lease:
            self.lease.served_by(endpoint)
        else:
            self.lease = self._router.track(endpoint)

    def check_served_by(self, address: str, model: str) -> None:
        """Refuses the response of a server that may be running other weights than those asked for."""
        if self.lease is None or address in (self.lease.pick.endpoint, *self.lease.pick.fallbacks):
            return
        if self._fleet.at(address) not in self._catalog.serving(model):
            raise Refusal(502, "wrong_endpoint", "A server that does not serve this model answered.")

    def remember_response(self, response_id: str, tenant: str, tokens: int, alias: str) -> None:
        """Notes that the endpoint stores this response, so that follow-ups go there."""
        if self.lease:
            endpoint = self.lease.endpoint
            owner = ResponseOwner(tenant, endpoint.key, endpoint.pool, tokens, alias)
            self._router.responses.remember(response_id, owner)

    def release(self, outcome: Outcome) -> None:
        if self.lease:
            self.lease.release(outcome)

    async def _wait(self, ticket: Ticket) -> None:
        decided = asyncio.Event()
        ticket.on_decided = decided.set
        since = self._router.clock()
        try:
            await decided.wait()
        finally:
            ticket.cancel()
            self.queued_seconds += self._router.clock() - since
