"""The handle by which one of this replica's requests tells routing how it is going."""

import dataclasses

from msgspec.structs import replace

from extproc.domain.values import Outcome, Pick, Usage
from extproc.fleet.endpoint import Endpoint
from extproc.routing.load import LoadTracker
from extproc.routing.open_request import OpenRequest
from extproc.routing.replication.interface import Replication
from extproc.routing.request import RoutingRequest
from extproc.routing.verdict import Verdict, verdict_of, without_blame

MIN_TOKENS_FOR_SPEED = 16
MAX_TOKENS = 10**8  # a larger count is a server's fault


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

    @property
    def request(self) -> RoutingRequest:
        return self._request

    @property
    def server(self) -> str:
        return self._opened.server if self._opened else self.endpoint.server

    @property
    def uncached_tokens(self) -> int:
        return self._opened.uncached_tokens if self._opened else 0

    def set_prefilled(self, is_prefilled: bool) -> None:
        """Counts the request anew, now that another server is to read its prompt, or has failed to."""
        self._leave(Verdict.REFUSED)
        self._request = dataclasses.replace(self._request, is_prefilled=is_prefilled)
        self._enter(self.endpoint)

    def served_by(self, endpoint: Endpoint, attempts: int | None = None) -> None:
        """Moves the lease to the endpoint that answered in place of the pick.

        `attempts` is how many Envoy made, if it says. The pick is blamed only if it must have had one.
        """
        fallbacks = self.pick.fallbacks
        ahead = 1 + fallbacks.index(endpoint.address) if endpoint.address in fallbacks else 1
        if attempts == 1:
            self.pick = replace(self.pick, was_ignored=True)
            self._leave(Verdict.SKIPPED)
        elif attempts is None or attempts > ahead:
            self._leave(Verdict.PASSED_OVER)
        else:
            self._leave(Verdict.REFUSED)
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
            seconds, tokens = outcome.decoding()
            speed = seconds / tokens if tokens >= MIN_TOKENS_FOR_SPEED else 0
            self.end(verdict_of(outcome), speed, self._reported_usage(outcome))
        else:
            self.end(Verdict.REFUSED)

    def end(self, verdict: Verdict, seconds_per_token: float = 0, usage: Usage | None = None) -> None:
        """Frees the endpoint. Only the first call counts."""
        if not self._has_ended:
            self._has_ended = True
            self._leave(verdict, seconds_per_token, usage)
            self._load.announce_capacity()

    def _enter(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._load.add_lease(endpoint)
        if self._request.generates:
            rank = self.pick.rank
            has_rank = rank is not None and rank < len(endpoint.ranks)  # after a retry it may not
            self._opened = self._load.open(self._request, endpoint.server, rank if has_rank else None)
            self._replication.request_opened(self._opened, endpoint)

    def _reported_usage(self, outcome: Outcome) -> Usage | None:
        """None unless it is the server's count of the prompt that we hashed, with no stored history."""
        usage = outcome.usage
        if not (usage and usage.source == "reported" and usage.input) or usage.total > MAX_TOKENS:
            return None
        if self._request.pinned_to is not None:
            return None
        if self.pick.split and self.pick.split.prefiller:
            return Usage(usage.input, usage.output)  # the hits are the prefiller's
        return usage

    def _leave(self, verdict: Verdict, seconds_per_token: float = 0, usage: Usage | None = None) -> None:
        opened = self._opened
        self._opened = None
        self._load.remove_lease(self.endpoint)
        if self._request.pinned_to is self.endpoint:
            verdict = without_blame(verdict)
        if opened:
            self._load.close(opened, verdict, seconds_per_token, usage)
            self._replication.request_closed(opened, verdict, seconds_per_token, usage)
