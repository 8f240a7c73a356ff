"""The order of waiting requests: by priority, then fairly between tenants by tokens.

Fairness is self-clocked fair queueing. Cold turns come last within their priority, and batch lines after
every live request.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from extproc.domain.values import Refusal
from extproc.fleet.endpoint import Endpoint
from extproc.routing.lease import Lease
from extproc.routing.request import RoutingRequest

ASSUMED_OUTPUT_TOKENS = 256

_Level = tuple[bool, int, bool]  # sorts the first to be served first
# Requests that want the same endpoints share a lane, so that a full model holds up no other. Cold turns
# have their own, so that they hold up nothing else.
_LaneKey = tuple[str, frozenset[Endpoint], bool]

by_order = attrgetter("order")
_by_expiry = attrgetter("expires_at", "order")


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's turn. It is decided once it has a lease or a refusal."""

    request: RoutingRequest
    candidates: Callable[[], Sequence[Endpoint]]  # those that may serve it at the time of the call
    wake_until: float = -math.inf  # until then it waits even with no candidate, since its pool is waking
    is_cold: bool = False  # a turn of a conversation that no endpoint has cached, while caches are filling
    lease: Lease | None = None
    refusal: Refusal | None = None
    on_decided: Callable[[], None] | None = None  # for a holder that finds it undecided
    # Its place, while it is queued.
    lane: _LaneKey | None = None
    order: tuple[_Level, int, int] = ((False, 0, False), 0, 0)  # its level, virtual finish and arrival
    expires_at: float = math.inf


class FairQueue:
    """Holds tickets in order. It decides nothing, and knows no bounds."""

    def __init__(self) -> None:
        self.live: list[Ticket] = []  # all but batch lines, the first to expire first
        self.live_bytes = 0
        self._lanes: dict[_LaneKey, list[Ticket]] = {}
        self._virtual_time: dict[_Level, int] = {}
        self._tenant_finish: dict[tuple[_Level, str], int] = {}
        self._tenant_tickets: Counter[tuple[_Level, str]] = Counter()
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(
        self,
        ticket: Ticket,
        endpoints: Sequence[Endpoint],
        expires_at: float,
        former_finish: int | None = None,
    ) -> None:
        """`former_finish` gives a request that has waited before the place that it had."""
        request = ticket.request
        level = (request.batch, -request.priority, ticket.is_cold)
        tenant = (level, request.tenant)
        start = max(self._virtual_time.setdefault(level, 0), self._tenant_finish.get(tenant, 0))
        output = ASSUMED_OUTPUT_TOKENS if request.max_output_tokens is None else request.max_output_tokens
        finish = start + request.prompt_tokens + output if former_finish is None else former_finish
        self._tenant_finish[tenant] = max(start, finish)
        self._tenant_tickets[tenant] += 1
        ticket.lane = (request.model, frozenset(endpoints), ticket.is_cold)
        ticket.order = (level, finish, next(self._arrivals))
        ticket.expires_at = expires_at
        bisect.insort(self._lanes.setdefault(ticket.lane, []), ticket, key=by_order)
        if not request.batch:
            bisect.insort(self.live, ticket, key=_by_expiry)
            self.live_bytes += request.body_bytes

    def remove(self, ticket: Ticket) -> None:
        """Does nothing to a ticket that is not queued."""
        if ticket.lane is None:
            return
        lane = self._lanes[ticket.lane]
        del lane[bisect.bisect_left(lane, ticket.order, key=by_order)]
        if not lane:
            del self._lanes[ticket.lane]
        ticket.lane = None
        tenant = (ticket.order[0], ticket.request.tenant)
        self._tenant_tickets[tenant] -= 1
        if not self._tenant_tickets[tenant]:
            del self._tenant_tickets[tenant], self._tenant_finish[tenant]
        if not ticket.request.batch:
            self._remove_from_live(ticket)
            self.live_bytes -= ticket.request.body_bytes

    def serve(self, ticket: Ticket) -> None:
        """Removes a ticket whose turn has come, which moves its level's virtual time on."""
        level, finish, _ = ticket.order
        self._virtual_time[level] = max(self._virtual_time[level], finish)
        self.remove(ticket)

    def postpone(self, ticket: Ticket, expires_at: float) -> None:
        """Gives a live ticket longer to wait, in the same place."""
        self._remove_from_live(ticket)
        ticket.expires_at = expires_at
        bisect.insort(self.live, ticket, key=_by_expiry)

    def lane_of(self, ticket: Ticket) -> Sequence[Ticket]:
        return self._lanes[ticket.lane] if ticket.lane else ()

    def heads(self) -> Iterator[Ticket]:
        """The first of each lane, in order. If the caller removes one, the next of its lane takes part."""
        heads = sorted((lane[0] for lane in self._lanes.values()), key=by_order)
        while heads:
            ticket = heads.pop(0)
            lane = self.lane_of(ticket)
            yield ticket
            if lane and lane[0] is not ticket:
                bisect.insort(heads, lane[0], key=by_order)

    def _remove_from_live(self, ticket: Ticket) -> None:
        del self.live[bisect.bisect_left(self.live, _by_expiry(ticket), key=_by_expiry)]
