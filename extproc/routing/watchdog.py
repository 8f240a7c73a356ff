"""Finds the servers that hang or reset their streams, by asking them for a reply of our own: a canary.

Clients' requests cannot show it. Envoy reports a reset and a hang-up alike, and a long prefill or a long
unstreamed reply is as silent as a hang. So they only raise a doubt, and the canary settles it. It also
shows when the server has mended, so that no client's request is spent on finding out.
"""

from collections.abc import Callable, Iterator

from extproc.fleet.endpoint import Endpoint
from extproc.fleet.registry import Fleet
from extproc.routing.endpoint_state import EndpointState
from extproc.routing.health import CanaryWait, Health
from extproc.routing.load import LoadTracker
from extproc.routing.outliers import OutlierDetector

DOUBT_SECONDS = 3
MIN_UNANSWERED = 2
MIN_BREAKS = 3
BREAKS_TO_ASK_AT_ONCE = 8  # where traffic has somewhere else to go
WANTED_SECONDS = 60
CANARY_INTERVAL_SECONDS = 2

OVERDUE_SECONDS = 3  # from then on it gets no new requests
# It is ejected only after this long, and the time to read every prompt that may be ahead at a CPU's speed.
PATIENCE_SECONDS = 5
PATIENCE_ALONE_SECONDS = 30  # if no peer has shown that an answer can come sooner
SLOWEST_PREFILL_TOKENS_PER_SECOND = 100


class Watchdog:
    """Says which servers need a canary, and takes the results. It does no I/O."""

    def __init__(
        self, fleet: Fleet, load: LoadTracker, outliers: OutlierDetector, clock: Callable[[], float]
    ) -> None:
        self._fleet = fleet
        self._load = load
        self._outliers = outliers
        self._clock = clock

    def due(self) -> list[tuple[Endpoint, str]]:
        """The endpoints to send a canary now, each with its model. Call it several times a second.

        Each must be followed by `answered`, `broke` or `timed_out`.
        """
        now = self._clock()
        due = []
        for endpoint in self._fleet.endpoints:
            state = self._load.states[endpoint.server]
            health = state.health
            if health.canary_is_out:
                self._judge_wait(endpoint, state, now)
            elif self._needs_canary(endpoint, health, now):
                health.canary_is_out = True
                health.wait = health.wait or CanaryWait(now, state.held_tokens + health.breaks.prompt_tokens)
                due.append((endpoint, health.silence.model or next(iter(endpoint.models), "")))
        return due

    def answered(self, endpoint: Endpoint) -> None:
        self._end_canary(endpoint)
        self._outliers.record_whole_reply(endpoint.server, self._clock())
        self._load.announce_capacity()

    def broke(self, endpoint: Endpoint) -> None:
        if self._end_canary(endpoint).wait:  # or else a client's request has succeeded meanwhile
            self._outliers.eject_until_answered(endpoint.server, "resetting", self._clock())

    def timed_out(self, endpoint: Endpoint) -> None:
        """The next canary goes on with this one's wait."""
        self._end_canary(endpoint)

    def _end_canary(self, endpoint: Endpoint) -> Health:
        health = self._load.states[endpoint.server].health
        health.canary_is_out = False
        health.canary_ended_at = self._clock()
        return health

    def _needs_canary(self, endpoint: Endpoint, health: Health, now: float) -> bool:
        if not (health.silence.requests or health.breaks.count or health.wait or health.ejected_for):
            return False
        if not endpoint.is_active or now - health.canary_ended_at < CANARY_INTERVAL_SECONDS:
            return False
        if health.wait or health.ejected_for:
            return True
        silence = health.silence
        quiet_since = max(silence.since, endpoint.progress.worked_at)
        is_silent = silence.requests >= MIN_UNANSWERED and now - quiet_since >= DOUBT_SECONDS
        if is_silent and self._has_peer_answered(endpoint, silence.since):
            return True
        breaks = health.breaks
        is_wanted = now - health.wanted_at < WANTED_SECONDS
        if breaks.count >= MIN_BREAKS and breaks.last_at - breaks.first_at >= DOUBT_SECONDS:
            return is_wanted or any(self._peers(endpoint))
        return is_wanted and breaks.count >= BREAKS_TO_ASK_AT_ONCE

    def _judge_wait(self, endpoint: Endpoint, state: EndpointState, now: float) -> None:
        wait = state.health.wait
        if wait is None or now - wait.since < OVERDUE_SECONDS:
            return
        wait.is_overdue = True
        is_stepping = now - endpoint.progress.worked_at < PATIENCE_SECONDS
        if state.health.ejected_for or is_stepping or state.may_be_decoding:
            return  # a long reply may hold its only slot
        patience = (
            PATIENCE_SECONDS if self._has_peer_answered(endpoint, wait.since) else PATIENCE_ALONE_SECONDS
        )
        if now - wait.since >= patience + wait.tokens_ahead / SLOWEST_PREFILL_TOKENS_PER_SECOND:
            self._outliers.eject_until_answered(endpoint.server, "silent", now)

    def _has_peer_answered(self, endpoint: Endpoint, since: float) -> bool:
        """Whether a peer has answered a request that was placed after that time."""
        return any(peer.latest_answered >= since for peer in self._peers(endpoint))

    def _peers(self, endpoint: Endpoint) -> Iterator[Health]:
        """Those with a model in common. Where none is listed, those of the same pool."""
        models = endpoint.models.keys()
        for other in self._fleet.endpoints:
            is_alike = not models.isdisjoint(other.models) if models else other.pool == endpoint.pool
            if is_alike and other.server != endpoint.server:
                yield self._load.states[other.server].health
