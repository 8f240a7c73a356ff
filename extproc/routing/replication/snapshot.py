"""This replica's state as events, for one that has missed some."""

from collections.abc import Iterator
from itertools import islice

from extproc.fleet.registry import Fleet
from extproc.routing.replication import events
from extproc.routing.replication.events import Event
from extproc.routing.replication.outbox import Outbox
from extproc.routing.router import Router

# These keep the work of one message to a millisecond or two.
EVENTS_PER_MESSAGE = 48
RESPONSES_PER_MESSAGE = 500
BLOCKS_PER_MESSAGE = 4096


def snapshot_parts(router: Router, fleet: Fleet, outbox: Outbox, seconds: float) -> Iterator[list[Event]]:
    """Our open requests, then the stored responses and caches that changed in the last so many seconds.

    Each part is read from live state as it is sent, so none is older than the events beside it.
    """
    since = router.clock() - seconds
    open_requests = outbox.open_requests
    listed = list(open_requests)
    yield [events.SnapshotBegins(frozenset(event.id for event in open_requests.values()), seconds)]
    for start in range(0, len(listed), EVENTS_PER_MESSAGE):
        still_open = [each for each in listed[start : start + EVENTS_PER_MESSAGE] if each in open_requests]
        started = [events.RequestStarted(open_requests[each].id) for each in still_open if each.has_started]
        if still_open:
            yield [*(open_requests[each] for each in still_open), *started]

    owners = router.responses.learned_since(since)
    while some := {id: events.WireOwner.of(owner) for id, owner in islice(owners, RESPONSES_PER_MESSAGE)}:
        yield [events.ResponsesStored(some)]

    for endpoint in {each.server: each for pod in fleet.endpoints for each in (pod, *pod.ranks)}.values():
        if router.load.states[endpoint.server].last_placed_at < since:
            continue
        cache = router.index.caches[endpoint.server]
        blocks = list(cache.blocks.items())
        for end in range(len(blocks), 0, -BLOCKS_PER_MESSAGE):  # the newest first
            part = dict(blocks[max(0, end - BLOCKS_PER_MESSAGE) : end])
            yield [events.BlocksCached(endpoint.key, cache.size.tokens, part)]
    yield [events.SnapshotEnds()]
