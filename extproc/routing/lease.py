"""This replica's open requests, each counted from its pick until it settles."""

import itertools
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from extproc.domain.values import Outcome, Pick
from extproc.fleet.endpoint import Endpoint
from extproc.routing.endpoint_state import OpenRequest
from extproc.routing.load import LoadTracker
from extproc.routing.news import Finished, Placed, Started, Verdict

MIN_TOKENS_FOR_PACE = 16
# Server errors that the gateway itself raises.
_NOT_THE_ENDPOINTS_FAULT = ("deadline_exceeded", "wrong_endpoint", "internal_error", "unusable_body_mode")


class Leases:
    def __init__(self, books: LoadTracker) -> None:
        self.books = books
        self.ids = itertools.count()
        self.claims: dict[int, OpenRequest] = {}
        self.counts: Counter[Endpoint] = Counter()
        self.share: Callable[[Placed | Started | Finished], None] = lambda _: None
        self.on_room: Callable[[], None] = lambda: None


class Lease:
    """One request's claim on an endpoint. `placed` is None for one that takes no engine slot."""

    def __init__(self, leases: Leases, endpoint: Endpoint, pick: Pick, placed: Placed | None) -> None:
        self.pick = pick
        self._leases = leases
        self._claim: OpenRequest | None = None
        self._enter(endpoint, placed)

    def served_by(self, endpoint: Endpoint) -> None:
        """Envoy's retries took the request to another endpoint, so the pick refused it or was unreachable."""
        claim = self._claim
        self._leave("failed")
        moved = replace(claim.placed, id=next(self._leases.ids), endpoint_key=endpoint.key) if claim else None
        self._enter(endpoint, moved)
        self._leases.on_room()

    def first_token(self) -> None:
        if claim := self._claim:
            self._leases.books.start(claim)
            self._leases.share(Started(claim.placed.id))
            self._leases.on_room()

    def release(self, outcome: Outcome) -> None:
        """Called exactly once."""
        answered_here = outcome.endpoint in ("", self.endpoint.address)
        if answered_here:
            self._leave(_verdict(outcome), _seconds_per_token(outcome))
        else:
            self._leave("refused")
        self._leases.on_room()

    def _enter(self, endpoint: Endpoint, placed: Placed | None) -> None:
        leases = self._leases
        self.endpoint = endpoint
        leases.counts[endpoint] += 1
        if placed:
            self._claim = leases.claims[placed.id] = leases.books.open(placed)
            leases.share(placed)

    def _leave(self, verdict: Verdict, seconds_per_token: float = 0) -> None:
        leases, claim, self._claim = self._leases, self._claim, None
        if (count := leases.counts.pop(self.endpoint)) > 1:
            leases.counts[self.endpoint] = count - 1
        if claim:
            finished = Finished(claim.placed.id, verdict, seconds_per_token)
            leases.books.close(leases.claims.pop(finished.id), finished)
            leases.share(finished)


def _verdict(outcome: Outcome) -> Verdict:
    if outcome.result == "ok":
        return "succeeded"
    if outcome.result == "server_error":
        return "unknown" if outcome.error_code in _NOT_THE_ENDPOINTS_FAULT else "failed"
    return "unknown" if outcome.result == "aborted" else "refused"


def _seconds_per_token(outcome: Outcome) -> float:
    """0 if the request says too little. An unstreamed one's time has its prefill in it."""
    if outcome.result != "ok" or outcome.usage is None:
        return 0
    steps = outcome.usage.output / max(1, len(outcome.finish_reasons))
    if steps < MIN_TOKENS_FOR_PACE:
        return 0
    return (outcome.duration - (outcome.first_token or outcome.queued)) / steps
