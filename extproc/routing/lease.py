"""The handle by which one of this replica's requests tells routing how it is going."""

from extproc.domain.values import Outcome, Pick
from extproc.fleet.endpoint import Endpoint
from extproc.routing.load import LoadTracker
from extproc.routing.open_request import Ending, OpenRequest
from extproc.routing.replication.interface import Replication
from extproc.routing.request import RoutingRequest

MIN_TOKENS_FOR_SPEED = 16
# Server errors that the gateway itself raises.
_NOT_THE_ENDPOINTS_FAULT = ("deadline_exceeded", "wrong_endpoint", "internal_error", "unusable_body_mode")


class Lease:
    """One request's hold on one endpoint, from the pick until it ends.

    A request that needs two endpoints takes a lease on each, and each ends by itself.
    """

    def __init__(
        self,
        load: LoadTracker,
        replication: Replication,
        request: RoutingRequest,
        endpoint: Endpoint,
        pick: Pick,
    ) -> None:
        self.pick = pick
        self._load = load
        self._replication = replication
        self._request = request
        self._opened: OpenRequest | None = None  # stays None for a request that takes no engine slot
        self._has_ended = False
        self._enter(endpoint)

    def served_by(self, endpoint: Endpoint) -> None:
        """Moves the lease to the endpoint that answered, after Envoy found that the pick would not."""
        self._leave(Ending.FAILED)
        self._enter(endpoint)
        self._load.announce_capacity()

    def first_token(self) -> None:
        if self._opened:
            self._load.first_token(self._opened)
            self._replication.request_started(self._opened)
            self._load.announce_capacity()

    def release(self, outcome: Outcome) -> None:
        """Ends the lease by how the request settled."""
        if outcome.endpoint in ("", self.endpoint.address):
            self.end(_ending_of(outcome), outcome.seconds_per_token(MIN_TOKENS_FOR_SPEED) or 0)
        else:
            self.end(Ending.REFUSED)

    def end(self, ending: Ending, seconds_per_token: float = 0) -> None:
        """Frees the endpoint. Only the first call counts."""
        if not self._has_ended:
            self._has_ended = True
            self._leave(ending, seconds_per_token)
            self._load.announce_capacity()

    def _enter(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._load.add_lease(endpoint)
        if self._request.generates:
            self._opened = self._load.open(self._request, endpoint.server)
            self._replication.request_opened(self._opened, endpoint)

    def _leave(self, ending: Ending, seconds_per_token: float = 0) -> None:
        opened = self._opened
        self._opened = None
        self._load.remove_lease(self.endpoint)
        if opened:
            self._load.close(opened, ending, seconds_per_token)
            self._replication.request_closed(opened, ending, seconds_per_token)


def _ending_of(outcome: Outcome) -> Ending:
    if outcome.result == "ok":
        return Ending.SUCCEEDED
    if outcome.result == "server_error":
        return Ending.UNKNOWN if outcome.error_code in _NOT_THE_ENDPOINTS_FAULT else Ending.FAILED
    return Ending.UNKNOWN if outcome.result == "aborted" else Ending.REFUSED
