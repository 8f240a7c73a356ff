"""Decides when a request is placed."""

from collections.abc import Callable, Sequence

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.fleet.endpoint import Endpoint
from extproc.routing.demand import Demand
from extproc.routing.router import Lease, Router


class Ticket:
    """Decided once it has a lease or a refusal. If that is not at once, `on_decided` runs when it is."""

    def __init__(self) -> None:
        self.lease: Lease | None = None
        self.refusal: Refusal | None = None
        self.on_decided: Callable[[], None] | None = None

    def cancel(self) -> None:
        """Gives up a place in the queue, if there is one. The holder releases the lease."""
        self.on_decided = None


class Admission:
    def __init__(self, config: LiveConfig, router: Router) -> None:
        self._router = router

    def submit(self, demand: Demand, candidates: Callable[[], Sequence[Endpoint]]) -> Ticket:
        """`candidates` gives the uncordoned endpoints that may serve the request at the time of the call."""
        ticket = Ticket()
        if endpoints := candidates():
            ticket.lease = self._router.place(demand, endpoints)
        else:
            message = "No model server is ready for this request."
            ticket.refusal = Refusal(503, "no_ready_endpoint", message, {"retry-after": "5"})
        return ticket
