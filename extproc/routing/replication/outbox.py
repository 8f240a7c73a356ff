"""Turns what this replica does into events, and keeps them until they are sent."""

import itertools
from collections import deque
from collections.abc import Callable

import msgspec
from xxhash import xxh3_64_intdigest

from extproc.domain.membership import Membership
from extproc.domain.values import Usage
from extproc.fleet.endpoint import Endpoint, ModelCard
from extproc.routing.open_request import OpenRequest
from extproc.routing.replication import events
from extproc.routing.replication.events import Event
from extproc.routing.replication.interface import Replication
from extproc.routing.stored_responses import ResponseOwner
from extproc.routing.verdict import Verdict

MAX_EVENTS = 10_000


class Outbox(Replication):
    """The Replication of a replica that is one of several."""

    def __init__(
        self, membership: Membership, on_pending: Callable[[bool], None], clock: Callable[[], float]
    ) -> None:
        """`on_pending` runs when there is something to send, with True if it should not wait for a batch."""
        self.on_pending = on_pending
        self.overflows = 0
        self.open_requests: dict[OpenRequest, events.RequestOpened] = {}  # this replica's, as announced
        self._membership = membership
        self._clock = clock
        self._events: deque[Event] = deque()
        self._request_ids = itertools.count()
        self._sequence = itertools.count()

    @property
    def is_empty(self) -> bool:
        return not self._events

    def take(self, count: int) -> tuple[int, list[Event]]:
        """The next message's number, and up to so many events for it."""
        taken = [self._events.popleft() for _ in range(min(len(self._events), count))]
        return next(self._sequence), taken

    def has_peers(self) -> bool:
        return bool(self._membership.peers)

    def is_ours_to_probe(self, endpoint: Endpoint) -> bool:
        """By rendezvous hashing: when a replica comes or goes, only its own part of the probing moves."""
        us = self._membership.replica
        replicas = (us, *self._membership.peers)
        return max(replicas, key=lambda name: xxh3_64_intdigest(f"{name}/{endpoint.key}".encode())) == us

    def request_opened(self, opened: OpenRequest, endpoint: Endpoint) -> None:
        event = events.RequestOpened.of(next(self._request_ids), endpoint.key, opened.request, opened.rank)
        self.open_requests[opened] = event
        self._publish(event)

    def request_started(self, opened: OpenRequest) -> None:
        self._publish(events.RequestStarted(self.open_requests[opened].id))

    def request_closed(
        self, opened: OpenRequest, verdict: Verdict, seconds_per_token: float, usage: Usage | None
    ) -> None:
        id = self.open_requests.pop(opened).id
        self._publish(events.RequestClosed.of(id, verdict, seconds_per_token, usage))

    def response_stored(self, response_id: str, owner: ResponseOwner) -> None:
        # The client may name this response to another replica as soon as it has the reply.
        self._publish(events.ResponsesStored({response_id: events.WireOwner.of(owner)}), urgent=True)

    def load_read(self, endpoint: Endpoint) -> None:
        load = events.WireLoad.of(endpoint.load, self._clock()) if endpoint.load else None
        self._publish(events.LoadRead(endpoint.key, endpoint.engine, load, endpoint.is_reachable))

    def models_read(self, endpoint: Endpoint, models: dict[str, ModelCard] | None) -> None:
        self._publish(events.ModelsRead(endpoint.key, msgspec.json.encode(models)))

    def _publish(self, event: Event, urgent: bool = False) -> None:
        if len(self._events) >= MAX_EVENTS:
            self._events.clear()
            next(self._sequence)  # the gap makes the others ask for a snapshot
            self.overflows += 1
        self._events.append(event)
        self.on_pending(urgent)
