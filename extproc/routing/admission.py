"""Decides when a request is placed.

It waits here while every endpoint that could serve it is full, while its pool wakes from zero or, with
`protectCache`, while it is a cold turn for which no cache has room. Batch lines are outside the queue's
bounds: their runner bounds them.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.fleet.endpoint import Endpoint
from extproc.routing.fair_queue import FairQueue, Ticket, by_order
from extproc.routing.refused_turns import RefusedTurns
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router

# The rest go at the next tick, so that a long queue never holds the event loop.
MAX_DECISIONS_AT_ONCE = 16
RETRY_AFTER = {"retry-after": "5"}


class Admission:
    """Gives each request a ticket, and decides it when there is room or a bound of the queue is passed."""

    def __init__(
        self, config: LiveConfig, router: Router, on_queued: Callable[[], None] = lambda: None
    ) -> None:
        """`on_queued` runs when a ticket has to wait. `tick` is then due until the queue is empty."""
        self.overflows: Counter[tuple[str, str]] = Counter()  # by bound and action
        self._config = config
        self._router = router
        self._cache_room = router.cache_room
        self._on_queued = on_queued
        self._queue = FairQueue()
        self._refused = RefusedTurns()
        router.on_capacity_freed(self._decide_due)

    @property
    def queued(self) -> int:
        """Live requests that are waiting. Batch lines never count."""
        return len(self._queue.live)

    @property
    def has_tickets(self) -> bool:
        """Whether anything waits, batch lines included."""
        return bool(self._queue)

    @property
    def queued_bytes(self) -> int:
        return self._queue.live_bytes

    def submit(
        self,
        request: RoutingRequest,
        candidates: Callable[[], Sequence[Endpoint]],
        *,
        wake_seconds: float = 0,
        waited_seconds: float = 0,
    ) -> Ticket:
        """`wake_seconds` is how long the request may wait with no candidate at all.

        `waited_seconds`, spent waiting for another target, comes off every wait here.
        """
        endpoints = candidates()
        ticket = Ticket(request, candidates, is_cold=self._cache_room.is_cold(request, endpoints))
        since = self._router.clock() - waited_seconds
        if wake_seconds:
            ticket.wake_until = since + wake_seconds
        needs_no_turn = not (self._queue and endpoints and request.generates)
        if needs_no_turn and not self._must_wait(ticket, endpoints):
            self._decide(ticket, endpoints)
            return ticket
        settings = self._config.current.admission
        if self._is_protected(ticket):
            expires_at = since + settings.max_cache_wait_seconds
            self._queue.add(ticket, endpoints, expires_at, self._refused.former_place(ticket))
        else:
            self._queue.add(
                ticket, endpoints, since + settings.max_wait_seconds if endpoints else ticket.wake_until
            )
        self._on_queued()
        self._decide_due()
        if ticket.lane and self._is_protected(ticket):
            self._cache_room.count_shortage(endpoints, "held")
        if ticket.lane and not request.batch:
            self._keep_within_bounds(ticket)
        return ticket

    def why_waiting(self, ticket: Ticket) -> str:
        """`waking`, `cache_room` or `full`, for a ticket that is in the queue."""
        endpoints = ticket.candidates()
        if not endpoints:
            return "waking"
        return "cache_room" if self._router.has_room(endpoints) and self._is_protected(ticket) else "full"

    def cancel(self, ticket: Ticket) -> None:
        """Gives up a place in the queue, if the ticket has one. Its holder releases any lease."""
        ticket.on_decided = None
        self._queue.remove(ticket)

    def tick(self) -> None:
        """Call often: time ends waits, ejections and the worth of a reading."""
        self._decide_due()
        now = self._router.clock()
        for ticket in self._queue.live[:MAX_DECISIONS_AT_ONCE]:
            if ticket.expires_at > now:
                break
            if ticket.wake_until > now and not ticket.candidates():  # its pool went to zero as it waited
                self._queue.postpone(ticket, ticket.wake_until)
            else:
                self._overflow(ticket, "time")

    def _must_wait(self, ticket: Ticket, endpoints: Sequence[Endpoint]) -> bool:
        if not endpoints:
            return ticket.wake_until > self._router.clock()
        if not ticket.request.generates:
            return False
        return not self._router.has_room(endpoints) or self._is_held(ticket, endpoints)

    def _is_protected(self, ticket: Ticket) -> bool:
        return ticket.is_cold and self._config.current.admission.protect_cache

    def _is_held(self, ticket: Ticket, endpoints: Sequence[Endpoint]) -> bool:
        """Whether it must wait for room in a cache. So that none starves, overdue turns go one by one."""
        if not self._is_protected(ticket) or self._cache_room.has_room(ticket.request, endpoints):
            return False
        is_overdue = ticket.request.priority >= 0 and self._refused.is_overdue(ticket)
        return not (is_overdue and self._cache_room.can_overflow(ticket.request, endpoints))

    def _decide_due(self) -> None:
        """Decides the tickets whose turn has come."""
        if not self._queue:
            return
        decisions = 0
        for ticket in self._queue.heads():
            endpoints = ticket.candidates()
            if self._must_wait(ticket, endpoints):
                continue
            self._queue.serve(ticket)
            self._decide(ticket, endpoints)
            decisions += 1
            if decisions == MAX_DECISIONS_AT_ONCE:
                return

    def _decide(self, ticket: Ticket, endpoints: Sequence[Endpoint]) -> None:
        if not endpoints:
            message = "No model server is ready for this request."
            self._refuse(ticket, Refusal(503, "no_ready_endpoint", message, RETRY_AFTER))
            return
        if ticket.is_cold:
            self._refused.forget(ticket)
        try:
            ticket.lease = self._router.place(ticket.request, endpoints)
        finally:  # after a fault too, or its holder would wait for ever
            if ticket.on_decided:
                ticket.on_decided()

    def _refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        ticket.refusal = refusal
        if ticket.on_decided:
            ticket.on_decided()

    def _keep_within_bounds(self, newcomer: Ticket) -> None:
        settings = self._config.current.admission
        if newcomer.expires_at <= self._router.clock():
            self._overflow(newcomer, "time")
        while newcomer.lane:
            too_many = self.queued > settings.max_queued
            if not too_many and self.queued_bytes <= settings.max_queued_bytes:
                return
            can_fit = newcomer.request.body_bytes <= settings.max_queued_bytes
            self._overflow(
                self._first_to_go(newcomer) if can_fit else newcomer, "count" if too_many else "bytes"
            )

    def _first_to_go(self, newcomer: Ticket) -> Ticket:
        """Who makes room in a full queue: the last in line that would be refused, or else the first."""
        last = max(self._queue.live, key=by_order)
        if self._would_be_refused(last):
            return last
        if cold := [ticket for ticket in self._queue.live if self._is_protected(ticket)]:
            return max(cold, key=by_order)
        lane = [ticket for ticket in self._queue.lane_of(newcomer) if not ticket.request.batch]
        return lane[0] if newcomer.candidates() else lane[-1]

    def _would_be_refused(self, ticket: Ticket) -> bool:
        return ticket.request.priority < 0 or self._config.current.admission.overflow == "reject"

    def _overflow(self, ticket: Ticket, bound: str) -> None:
        """Takes a ticket out of the queue, and sends its request anyway or refuses it."""
        self._queue.remove(ticket)
        endpoints = ticket.candidates()
        if endpoints and self._is_held(ticket, endpoints):
            self._end_hold(ticket, endpoints, bound)
            return
        is_refused = self._would_be_refused(ticket)
        self.overflows[bound, "sent" if endpoints and not is_refused else "rejected"] += 1
        if endpoints and is_refused:
            message = "Every server for this model is full."
            self._refuse(ticket, Refusal(429, "overloaded", message, RETRY_AFTER))
        else:
            self._decide(ticket, endpoints)

    def _end_hold(self, ticket: Ticket, endpoints: Sequence[Endpoint], bound: str) -> None:
        """Refuses a cold turn, and remembers it for its retry."""
        self._refused.add(ticket, has_waited_in_full=bound == "time")
        self._cache_room.count_shortage(endpoints, "refused")
        message = "No server for this model has room in its cache for this conversation."
        self._refuse(ticket, Refusal(429, "overloaded", message, RETRY_AFTER))
