"""Decides when a request is placed. It waits here only while every endpoint that could serve it is full.

Waiting requests go by priority, then fairly between tenants by tokens (self-clocked fair queueing). Batch
lines come after all of them, and are outside the queue's bounds: their runner bounds them.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from extproc.config import LiveConfig
from extproc.domain.values import Refusal
from extproc.fleet.endpoint import Endpoint
from extproc.routing.lease import Lease
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router

# The rest go at the next tick, so that a long queue never holds the event loop.
MAX_DECISIONS_AT_ONCE = 16
ASSUMED_OUTPUT_TOKENS = 256
RETRY_AFTER = {"retry-after": "5"}

_Level = tuple[bool, int]  # sorts the first to be served first
_LaneKey = tuple[str, frozenset[Endpoint]]
_by_order = attrgetter("order")


class Ticket:
    """Decided once it has a lease or a refusal. If that is not at once, `on_decided` runs when it is."""

    def __init__(self) -> None:
        self.lease: Lease | None = None
        self.refusal: Refusal | None = None
        self.on_decided: Callable[[], None] | None = None
        self.leave_queue: Callable[[], None] | None = None

    def cancel(self) -> None:
        """Gives up a place in the queue, if there is one. The holder releases the lease."""
        self.on_decided = None
        if self.leave_queue:
            self.leave_queue()


@dataclass(eq=False, slots=True)
class _Waiter:
    ticket: Ticket
    demand: RoutingRequest
    candidates: Callable[[], Sequence[Endpoint]]
    lane: _LaneKey
    order: tuple[_Level, int, int]  # then its virtual finish, then its arrival
    since: float


class Admission:
    def __init__(self, config: LiveConfig, router: Router) -> None:
        self.queued_bytes = 0
        self.overflows: Counter[tuple[str, str]] = Counter()  # by bound and action
        self._config, self._router = config, router
        # Requests that want the same endpoints share a lane, so a full model holds up no other.
        self._lanes: dict[_LaneKey, list[_Waiter]] = {}
        self._live: dict[_Waiter, None] = {}  # the oldest first
        self._virtual_time: dict[_Level, int] = {}
        self._tenant_finish: dict[tuple[_Level, str], int] = {}
        self._tenant_waiters: Counter[tuple[_Level, str]] = Counter()
        self._arrivals = itertools.count()
        router.on_capacity_freed(self._dispatch)

    @property
    def queued(self) -> int:
        """Live requests that are waiting. Batch lines never count."""
        return len(self._live)

    def submit(self, demand: RoutingRequest, candidates: Callable[[], Sequence[Endpoint]]) -> Ticket:
        """`candidates` gives the uncordoned endpoints that may serve the request at the time of the call."""
        ticket, endpoints = Ticket(), candidates()
        if not (endpoints and demand.generates) or (not self._lanes and self._router.has_room(endpoints)):
            self._decide(ticket, demand, endpoints)
            return ticket
        waiter = self._enqueue(ticket, demand, candidates, (demand.model, frozenset(endpoints)))
        self._dispatch()
        if waiter in self._live:
            self._keep_within_bounds(waiter)
        return ticket

    def tick(self) -> None:
        """Call often: time ends waits, ejections and the worth of a reading."""
        self._dispatch()
        cutoff = self._router.clock() - self._config.current.admission.max_wait_seconds
        for waiter in list(itertools.islice(self._live, MAX_DECISIONS_AT_ONCE)):
            if waiter.since <= cutoff:
                self._overflow(waiter, "time")

    def _dispatch(self) -> None:
        if not self._lanes:
            return
        heads, decisions = sorted((lane[0] for lane in self._lanes.values()), key=_by_order), 0
        while heads and decisions < MAX_DECISIONS_AT_ONCE:
            waiter = heads.pop(0)
            endpoints = waiter.candidates()
            if endpoints and not self._router.has_room(endpoints):
                continue
            level, finish, _ = waiter.order
            self._virtual_time[level] = max(self._virtual_time[level], finish)
            self._remove(waiter)
            self._decide(waiter.ticket, waiter.demand, endpoints)
            decisions += 1
            if lane := self._lanes.get(waiter.lane):
                bisect.insort(heads, lane[0], key=_by_order)

    def _decide(self, ticket: Ticket, demand: RoutingRequest, endpoints: Sequence[Endpoint]) -> None:
        if endpoints:
            ticket.lease = self._router.place(demand, endpoints)
        else:
            message = "No model server is ready for this request."
            ticket.refusal = Refusal(503, "no_ready_endpoint", message, RETRY_AFTER)
        if ticket.on_decided:
            ticket.on_decided()

    def _keep_within_bounds(self, newcomer: _Waiter) -> None:
        settings = self._config.current.admission
        if not settings.max_wait_seconds:
            self._overflow(newcomer, "time")
        while newcomer in self._live:
            too_many = self.queued > settings.max_queued
            if not too_many and self.queued_bytes <= settings.max_queued_bytes:
                return
            # Refusing the last in line makes room. Sending it would put it ahead of everyone.
            last = max(self._live, key=_by_order)
            makes_room = self._is_refusable(last) and newcomer.demand.body_bytes <= settings.max_queued_bytes
            self._overflow(last if makes_room else newcomer, "count" if too_many else "bytes")

    def _is_refusable(self, waiter: _Waiter) -> bool:
        return waiter.demand.priority < 0 or self._config.current.admission.overflow == "reject"

    def _overflow(self, waiter: _Waiter, bound: str) -> None:
        self._remove(waiter)
        ticket, refuse = waiter.ticket, self._is_refusable(waiter)
        self.overflows[bound, "rejected" if refuse else "sent"] += 1
        if not refuse:
            self._decide(ticket, waiter.demand, waiter.candidates())
            return
        ticket.refusal = Refusal(429, "overloaded", "Every server for this model is full.", RETRY_AFTER)
        if ticket.on_decided:
            ticket.on_decided()

    def _enqueue(
        self,
        ticket: Ticket,
        demand: RoutingRequest,
        candidates: Callable[[], Sequence[Endpoint]],
        lane: _LaneKey,
    ) -> _Waiter:
        demand.prefix()  # lets go of the body
        level = (demand.batch, -demand.priority)
        tenant = (level, demand.tenant)
        start = max(self._virtual_time.setdefault(level, 0), self._tenant_finish.get(tenant, 0))
        output = ASSUMED_OUTPUT_TOKENS if demand.max_output_tokens is None else demand.max_output_tokens
        finish = self._tenant_finish[tenant] = start + demand.prompt_tokens + output
        self._tenant_waiters[tenant] += 1
        order = (level, finish, next(self._arrivals))
        waiter = _Waiter(ticket, demand, candidates, lane, order, self._router.clock())
        bisect.insort(self._lanes.setdefault(lane, []), waiter, key=_by_order)
        if not demand.batch:
            self._live[waiter] = None
            self.queued_bytes += demand.body_bytes
        ticket.leave_queue = lambda: self._remove(waiter)
        return waiter

    def _remove(self, waiter: _Waiter) -> None:
        waiter.ticket.leave_queue = None
        lane = self._lanes[waiter.lane]
        del lane[bisect.bisect_left(lane, waiter.order, key=_by_order)]
        if not lane:
            del self._lanes[waiter.lane]
        tenant = (waiter.order[0], waiter.demand.tenant)
        self._tenant_waiters[tenant] -= 1
        if not self._tenant_waiters[tenant]:
            del self._tenant_waiters[tenant], self._tenant_finish[tenant]
        if not waiter.demand.batch:
            del self._live[waiter]
            self.queued_bytes -= waiter.demand.body_bytes
