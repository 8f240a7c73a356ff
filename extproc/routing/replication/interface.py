"""All that routing and the probes know of other replicas."""

from typing import TYPE_CHECKING

from extproc.domain.values import Usage
from extproc.fleet.endpoint import Endpoint, ModelCard
from extproc.routing.open_request import OpenRequest
from extproc.routing.verdict import Verdict

if TYPE_CHECKING:
    from extproc.routing.stored_responses import ResponseOwner


class Replication:
    """Is told what this replica does. This class is for a replica that is alone; `Outbox` overrides it."""

    def has_peers(self) -> bool:
        return False

    def is_ours_to_probe(self, endpoint: Endpoint) -> bool:
        return True

    def request_opened(self, opened: OpenRequest, endpoint: Endpoint) -> None:
        pass

    def request_started(self, opened: OpenRequest) -> None:
        pass

    def request_closed(
        self, opened: OpenRequest, verdict: Verdict, seconds_per_token: float, usage: Usage | None
    ) -> None:
        pass

    def response_stored(self, response_id: str, owner: "ResponseOwner") -> None:
        pass

    def load_read(self, endpoint: Endpoint) -> None:
        pass

    def models_read(self, endpoint: Endpoint, models: dict[str, ModelCard] | None) -> None:
        pass


NO_REPLICATION = Replication()
